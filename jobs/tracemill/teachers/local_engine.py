"""Runs a local model on a thread of its own, so that storing and signals go on meanwhile."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future, InvalidStateError
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tracemill.core.errors import ManifestError
from tracemill.core.records import Reply
from tracemill.teachers.base import Asking, Engine, Question, Setting

if TYPE_CHECKING:
    from tracemill.teachers.local import Local

Order = tuple[Question, Future[Reply]]

_BATCH, _BATCH_WITH_IMAGES = 16, 4


@asynccontextmanager
async def open_local_engine(local: "Local", asking: Asking, setting: Setting) -> AsyncIterator[Engine]:
    if not all(map(find_spec, ("torch", "transformers", "llguidance"))):
        raise ManifestError(f"{setting.field}.local: needs the local extra, as in `pip install '.[local]'`")
    engine = _LocalEngine(local, asking, setting)
    try:
        await engine.start()
        yield engine
    finally:
        await engine.stop()


class _LocalEngine:
    def __init__(self, local: "Local", asking: Asking, setting: Setting) -> None:
        self.concurrency = local.concurrency or (_BATCH_WITH_IMAGES if setting.has_images else _BATCH)
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._closing = threading.Event()
        self._loaded: Future[None] = Future()
        self._unanswered: set[Future[Reply]] = set()
        self._fault: Exception | None = None
        # A daemon, as nothing can interrupt a download.
        self._thread = threading.Thread(target=self._serve, args=(local, asking, setting), daemon=True)

    async def start(self) -> None:
        self._thread.start()
        await asyncio.wrap_future(self._loaded)

    async def stop(self) -> None:
        self._closing.set()
        self._orders.put(None)
        if not self._loaded.cancelled():
            await asyncio.to_thread(self._thread.join)

    async def ask(self, question: Question) -> Reply:
        reply: Future[Reply] = Future()
        self._unanswered.add(reply)
        try:
            if self._fault:
                raise self._fault
            self._orders.put((question, reply))
            return await asyncio.wrap_future(reply)
        finally:
            self._unanswered.discard(reply)

    def _serve(self, local: "Local", asking: Asking, setting: Setting) -> None:
        try:
            from tracemill.teachers.local_batches import Batches
            from tracemill.teachers.local_model import LocalModel, free_memory

            batches = Batches(
                LocalModel(local, asking, setting), self.concurrency, self._orders, self._closing
            )
            self._loaded.set_result(None)
            batches.run()
            del batches
            free_memory()
        except Exception as error:
            self._fault = error
            waiting: list[Future[Any]] = [self._loaded, *self._unanswered.copy()]
            for future in waiting:
                with suppress(InvalidStateError):
                    future.set_exception(error)
