from collections.abc import Sequence
from typing import ClassVar

from tracemill.rules.base import Rule, Trace


class MatchesSchema(Rule):
    """The answer is JSON that fits `prompt.schema`."""

    needs_schema: ClassVar[bool] = True

    def score(self, trace: Trace, parts: Sequence[str]) -> float:
        return trace.fits_schema

    def describe(self, parts: Sequence[str]) -> str:
        return "the answer did not fit the schema"
