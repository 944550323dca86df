"""What every verifier provides."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from tracemill.core.model import Column, Model
from tracemill.core.records import Outcome


class Verifier(Model):
    """Compares an answer with the gold one. Its module must import quickly."""

    version: ClassVar[int] = 1  # raise it when verdicts can change, so that stored ones are not reused

    gold: Column
    """The column that holds the right answer."""

    @property
    def columns(self) -> list[str]:
        """Every column that a verdict depends on."""
        return [self.gold]

    def check_gold(self, row: Mapping[str, Any]) -> None:
        """Raises RowError, without quoting the row, if no answer could be compared with its gold."""

    @abstractmethod
    def verify(self, answer: str, row: Mapping[str, Any]) -> Outcome:
        """Called from any thread, several at once. It must return in bounded time."""
