from collections.abc import Sequence
from typing import ClassVar

from tracemill.rules.base import Rule, Trace


class Correct(Rule):
    """The verifier accepts the answer."""

    needs_verifier: ClassVar[bool] = True

    def score(self, trace: Trace, parts: Sequence[str]) -> float:
        return trace.outcome == "correct"

    def describe(self, parts: Sequence[str]) -> str:
        return "the answer was wrong or missing, or its check timed out"
