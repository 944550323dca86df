from collections.abc import Sequence

from tracemill.rules.base import Rule, Trace


class ReasoningClosed(Rule):
    """Thinking ended, whether or not the server kept the closing tag."""

    def score(self, trace: Trace, parts: Sequence[str]) -> float:
        return trace.reply.closed

    def describe(self, parts: Sequence[str]) -> str:
        return "thinking never ended"
