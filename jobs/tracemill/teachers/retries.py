"""What engines share when a try fails: a growing pause, a count, and a warning now and then."""

import random
import time

from tracemill.core.logs import log
from tracemill.teachers.base import Setting

FIRST_PAUSE_SECONDS = 0.2
_WARNING_SECONDS = 30


def pause_after(failures: int, longest: float) -> float:
    return min(longest, FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16)) * random.uniform(0.5, 1)


class Retries:
    def __init__(self, setting: Setting) -> None:
        self._counts = setting.retries
        self._next_warning = 0.0

    def note(self, cause: str, detail: str) -> None:
        self._counts[cause] += 1
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("retrying", cause=detail, retries=self._counts.total())
