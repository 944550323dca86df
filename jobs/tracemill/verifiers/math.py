from collections.abc import Mapping
from typing import Any

from tracemill.core.records import Outcome
from tracemill.verifiers.base import Verifier


class Math(Verifier):
    """Compares an answer."""

    def verify(self, answer: str, row: Mapping[str, Any]) -> Outcome:
        raise NotImplementedError
