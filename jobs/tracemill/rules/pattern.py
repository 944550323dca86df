from collections.abc import Sequence
from functools import cache
from typing import Annotated, Self

import regex
from pydantic import AfterValidator, Field, model_validator

from tracemill.core import limits
from tracemill.core.errors import ManifestError
from tracemill.rules.base import TextRule, where


@cache
def _compiled(expression: str) -> regex.Pattern[str]:
    return regex.compile(expression)


def _checked(expression: str) -> str:
    try:
        _compiled(expression)
    except (regex.error, RecursionError) as error:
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
        try:
            found = _compiled(self.forbid or self.require).search(text, timeout=limits.PATTERN_SECONDS)
        except TimeoutError:
            raise ManifestError(
                f"the pattern {self.forbid or self.require!r} ran for over {limits.PATTERN_SECONDS} s on one text"
            ) from None
        return (found is None) == (self.require is None)

    def describe(self, parts: Sequence[str]) -> str:
        return f"{where(parts)} " + (
            f"matches {self.forbid}" if self.forbid else f"does not match {self.require}"
        )
