"""Asks a program. An exit status cannot tell a bad row from an outage, so a trivial prompt does."""

import asyncio
import errno
import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from tracemill.core.errors import ManifestError, RowError, TemporaryError
from tracemill.core.records import Reply, Turn
from tracemill.teachers.base import Asking, Engine, Question, Setting
from tracemill.teachers.command_process import Failure, run_program
from tracemill.teachers.open_files import fitting_concurrency
from tracemill.teachers.prompts import chat_messages, estimated_reply, schema_request
from tracemill.teachers.retries import Retries, pause_after

if TYPE_CHECKING:
    from tracemill.teachers.command import Command

_TRIES = 3
_LONGEST_PAUSE_SECONDS = 20
_SHORTAGES = {errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}
_PROBE = Question(None, [Turn("user", "Say OK.")], [], None)


@asynccontextmanager
async def open_command_engine(command: "Command", asking: Asking, setting: Setting) -> AsyncIterator[Engine]:
    yield _CommandEngine(command, asking, setting)


class _CommandEngine:
    def __init__(self, command: "Command", asking: Asking, setting: Setting) -> None:
        self.concurrency = fitting_concurrency(command.concurrency, files_each=2)
        self._field = f"{setting.field}.command"
        self._env = {item.name: item.read(f"{self._field}.env[{at}]") for at, item in enumerate(command.env)}
        folder = setting.folder.absolute()
        program, *arguments = (
            str(folder / word) if word.startswith(("./", "../")) else word for word in command.argv
        )
        found = shutil.which(folder / program if "/" in program else program, path=self._env.get("PATH"))
        if not found:
            raise ManifestError(f"{self._field}.argv[0]: no such program, or it is not executable")
        self._argv = [os.path.abspath(found), *arguments]  # noqa: PTH100 (a link may be a virtual environment)
        self._ending = schema_request(asking.schema)
        self._timeout_seconds = command.timeout_seconds
        self._retries = Retries(setting)
        self._probing = asyncio.Lock()
        self._has_answered = False
        self._fault: ManifestError | TemporaryError | None = None

    async def ask(self, question: Question) -> Reply:
        with suppress(Failure):
            return await self._persist(question, _TRIES)
        await self._rule_out_outage()
        try:
            return await self._persist(question, 1)  # an outage may have ended just before the probe
        except Failure as failure:
            raise RowError(f"the command {failure}") from None

    async def _persist(self, question: Question, tries: int) -> Reply:
        started, failures = time.monotonic(), 0
        while True:
            try:
                return await self._try(question)
            except Failure as failure:
                failures += 1
                if failure.cause != "rate-limit":
                    tries -= 1
                elif time.monotonic() - started >= self._timeout_seconds:
                    raise self._outage(failure) from None
                if not tries:
                    raise
                self._retries.note(failure.cause, f"the command {failure}")
            await asyncio.sleep(pause_after(failures, _LONGEST_PAUSE_SECONDS))

    async def _try(self, question: Question) -> Reply:
        prompt = _as_text(chat_messages(question, self._ending))
        watcher = question.watch() if question.watch else None
        try:
            text, finish = await run_program(self._argv, self._env, prompt, self._timeout_seconds, watcher)
        except OSError as error:
            problem = f"cannot start ({os.strerror(error.errno or 0).lower()})"
            if error.errno in _SHORTAGES:
                raise TemporaryError(f"{self._field}: the program {problem}; run again to resume") from None
            raise ManifestError(f"{self._field}.argv[0]: the program {problem}; check its #! line") from None
        self._has_answered = True
        return estimated_reply(question, text, None, finish)

    async def _rule_out_outage(self) -> None:
        async with self._probing:
            try:
                if not self._fault:
                    await self._persist(_PROBE, _TRIES)
            except Failure as failure:
                self._fault = self._outage(failure) if self._has_answered else self._misuse(failure)
            if self._fault:
                raise self._fault from None

    def _outage(self, failure: Failure) -> TemporaryError:
        return TemporaryError(f"{self._field}: the program keeps failing (it {failure}); run again to resume")

    def _misuse(self, failure: Failure) -> ManifestError:
        return ManifestError(
            f"{self._field}.argv: the program {failure}, even for a trivial prompt; to see why, run it under "
            "`env -i` in an empty folder (it gets only `env`, and a file beside the manifest needs ./)"
        )


def _as_text(messages: list[dict[str, str]]) -> str:
    """A system prompt and one turn go as they are. A longer conversation needs its speakers named."""
    labelled = sum(message["role"] != "system" for message in messages) > 1
    return "\n\n".join(
        f"{message['role'].title()}: {message['content']}" if labelled else message["content"]
        for message in messages
    )
