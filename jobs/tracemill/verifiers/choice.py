from collections.abc import Mapping
from typing import Any

from tracemill.core.records import Outcome
from tracemill.verifiers.base import Verifier


class Choice(Verifier):
    """Compares an answer."""

    choices: str | None = None
    first_index: int = 0

    def verify(self, answer: str, row: Mapping[str, Any]) -> Outcome:
        raise NotImplementedError
