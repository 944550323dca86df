"""A rule and a verifier of your own. A class's fields are its `options` in the manifest."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from tracemill.core.errors import RowError
from tracemill.core.records import Outcome
from tracemill.rules import Bounds, TextRule
from tracemill.verifiers import Verifier
from tracemill.verifiers.quantities import final_value, plain_number, quantity


class Hesitation(TextRule):
    """How often the text starts over."""

    max_count: int = 3

    @property
    def bounds(self) -> Bounds:
        return None, self.max_count

    def measure(self, text: str) -> float:
        return len(re.findall(r"\b(?:Wait|Hmm)\b", text))

    def describe(self, parts: Sequence[str]) -> str:
        return f"hesitated over {self.max_count} times"


class Estimate(Verifier):
    """The final number is near the gold one."""

    tolerance: float = 0.05

    def check_gold(self, row: Mapping[str, Any]) -> None:
        self._gold(row)

    def verify(self, answer: str, row: Mapping[str, Any]) -> Outcome:
        gold, given = self._gold(row), plain_number(quantity(final_value(answer) or "").formula)
        if given is None:
            return "no-answer"
        return "correct" if abs(given.value - gold) <= self.tolerance * abs(gold) else "wrong"

    def _gold(self, row: Mapping[str, Any]) -> Fraction:
        if number := plain_number(str(row.get(self.gold))):
            return number.value
        raise RowError(f"the column {self.gold} holds no number")
