from collections.abc import Collection, Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from tracemill.core.records import Outcome
from tracemill.rules.base import Bounds, Rule, Trace


class Agreement(Rule):
    """Correct rollouts of one prompt and teacher, whatever other rules say of them.
    A prompt that can no longer pass stops drawing."""

    needs_verifier: ClassVar[bool] = True

    min_correct: Annotated[int, Field(ge=0)] | None = None
    """The fewest that pass."""
    max_correct: Annotated[int, Field(ge=0)] | None = None
    """The most that pass, to drop prompts that are too easy."""

    @property
    def bounds(self) -> Bounds:
        return self.min_correct, self.max_correct

    def score(self, trace: Trace, parts: Sequence[str]) -> float:
        return trace.correct_rollouts

    def draws_to_reject(self, outcomes: Collection[Outcome], rollouts: int) -> int:
        """The fewest further draws that could reject the prompt: 0 if it is rejected already."""
        misses = sum(outcome in ("wrong", "no-answer") for outcome in outcomes)
        hits = sum(outcome == "correct" for outcome in outcomes)
        too_few = rollouts - (self.min_correct or 0) + 1 - misses
        too_many = too_few if self.max_correct is None else self.max_correct + 1 - hits
        return max(0, min(too_few, too_many))

    def describe(self, parts: Sequence[str]) -> str:
        return f"the prompt had {self.outside()} correct rollouts"
