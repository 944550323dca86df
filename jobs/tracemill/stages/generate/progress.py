"""What one teacher's worker has done since it started. The progress bar and the metrics read it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Progress:
    planned: int = 0  # all the rollouts that the manifest asks of this worker
    settled: int = 0  # of those, the ones that are stored or need no drawing
    drawn: int = 0
    failed: int = 0
    cut: int = 0
    avoided: int = 0  # by stopping hopeless prompts
    prompt_tokens: int = 0
    completion_tokens: int = 0
    in_flight: int = 0
    concurrency: int = 0  # until the engine is up
    started: float = 0  # on the monotonic clock
    ended: float | None = None
    retries: Counter[str] = field(default_factory=Counter)
    on_reply: Callable[[float], None] | None = None  # is told each reply's seconds

    # Provisional verdicts cost a second pass of the rules, so they are made only for someone who looks.
    judging: bool = False
    judged: Counter[tuple[str, str | None]] = field(default_factory=Counter)  # by status and rule
    judged_tokens: Counter[tuple[str, str | None]] = field(default_factory=Counter)
