import re
from collections.abc import Sequence
from typing import Annotated, Self

import regex
from pydantic import AfterValidator, Field, model_validator

from tracemill.core.patterns import compiled, matches
from tracemill.rules.base import TextRule, where

# Compiling writes out every counted repeat, at about 300 bytes each, and the operator compiles too.
_MOST_UNROLLED = 100_000
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])+\]|\{(?P<count>\d+)(?:,\d*)?\}|.", re.S)


def _unrolled_size(expression: str) -> int:
    sizes, last = [0], 0  # of each open group, and of what a count would repeat
    for token in _TOKEN.finditer(expression):
        if token[0] == "(":
            sizes.append(0)
        elif token["count"]:
            sizes[-1] += last * max(0, int(token["count"]) - 1)
        else:
            last = sizes.pop() if token[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _checked(expression: str) -> str:
    if _unrolled_size(expression) > _MOST_UNROLLED:
        raise ValueError(f"its counted repeats come to over {_MOST_UNROLLED:,} characters")
    try:
        compiled(expression)
    except (regex.error, RecursionError, ValueError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return expression


Expression = Annotated[str, Field(min_length=1, max_length=8192), AfterValidator(_checked)]


class Pattern(TextRule):
    """A regular expression, in Python's syntax, that is searched for anywhere in the text."""

    forbid: Expression | None = None
    """Drops text that matches."""
    require: Expression | None = None
    """Drops text that does not match."""

    @model_validator(mode="after")
    def _one(self) -> Self:
        self.one_of(["forbid", "require"])
        return self

    def measure(self, text: str) -> float:
        return matches(self.forbid or self.require or "", text) != (self.require is None)

    def describe(self, parts: Sequence[str]) -> str:
        return f"{where(parts)} " + (
            f"matches {self.forbid}" if self.forbid else f"does not match {self.require}"
        )
