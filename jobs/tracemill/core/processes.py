"""Spreads work over the cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

from tracemill.core.errors import TemporaryError

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[Any], Any]


def usable_cores() -> int:
    """A pod sees all of its node's cores, so its Job says how many it may use."""
    if stated := os.environ.get("TRACEMILL_CPUS", "").strip():
        return max(1, int(stated))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_processes(work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Result]:
    if count == 1:
        yield from map(work, items)
        return
    # Not forked: the storage client runs threads.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start, (work,))
    try:
        yield from pool.map(_call, items)
    except BrokenProcessPool:
        raise TemporaryError("a worker process was killed, perhaps for lack of memory; run again") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
