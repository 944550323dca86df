"""Reads a chat completion, whole or streamed. Anything short of a finished reply is raised."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from tracemill.core import limits
from tracemill.core.records import CUT, Reply
from tracemill.core.text import repaired
from tracemill.teachers.base import Question
from tracemill.teachers.prompts import estimated_reply

T = TypeVar("T")

_FINISHES = {"eos": "stop", "end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length"}
_ABANDONED = {None, "", "abort", "error"}  # the server gave up, not the model
_QUOTA_CODES = {"insufficient_quota", "credit_balance_exhausted", "project_spend_limit_exceeded"}


class Trouble(Exception):
    """A try failed in a way that may pass. It holds nothing that the server wrote."""

    def __init__(self, cause: str, detail: str, *, status: int | None = None, wait: float = 0) -> None:
        super().__init__(detail)
        self.cause = cause
        self.status = status
        self.wait = wait


class Refusal(Exception):
    """The server said no. Its message may quote the prompt or the key, so it is kept out of `args`."""

    def __init__(self, status: int, error: Any) -> None:
        super().__init__(f"HTTP {status}")
        fields = error if isinstance(error, dict) else {"message": error}
        self.status = status
        self.message = str(fields.get("message") or fields.get("detail") or "")
        self.param = str(fields.get("param") or "")
        self.codes = {str(fields.get("code")), str(fields.get("type"))}

    @property
    def is_of_quota(self) -> bool:
        return self.status == 402 or bool(self.codes & _QUOTA_CODES)

    @property
    def is_of_length(self) -> bool:
        return self.param in ("input_tokens", "input_text") or "context_length_exceeded" in self.codes


class _Text(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    message: _Text | None = None
    delta: _Text | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Completion(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_COMPLETION = msgspec.json.Decoder(_Completion)
_ANYTHING = msgspec.json.Decoder()


async def read_refusal(response: aiohttp.ClientResponse) -> Refusal:
    body = None
    with suppress(Trouble):  # a proxy's page: the status says enough
        body = _decode(_ANYTHING, await _read_body(response))
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    return Refusal(response.status, body.get("error", body) if isinstance(body, dict) else None)


async def read_whole(response: aiohttp.ClientResponse, question: Question) -> Reply:
    completion = _decode(_COMPLETION, await _read_body(response))
    if completion.error:
        raise _late_error(completion.error)
    if not completion.choices:
        raise Trouble("unreadable", "a reply that is not a chat completion")
    choice = completion.choices[0]
    text = choice.message or _Text()
    reasoning = text.reasoning or text.reasoning_content
    return _reply(question, text.content or "", reasoning, choice.finish_reason, completion.usage)


class Stream:
    """One streamed reply. `read` runs for every token, so it stays flat."""

    def __init__(self, question: Question, on_tokens: Callable[[], None]) -> None:
        self._question = question
        self._on_tokens = on_tokens
        self._watcher = question.watch() if question.watch else None
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._size = 0
        self._finish: str | None = None
        self._usage: _Usage | None = None

    async def read(self, response: aiohttp.ClientResponse) -> Reply:
        with suppress(aiohttp.ClientError):  # the finish reason tells whether the reply is whole
            await self._read_events(response)
        content, reasoning = "".join(self._content), "".join(self._reasoning)
        return _reply(self._question, content, reasoning, self._finish, self._usage)

    async def _read_events(self, response: aiohttp.ClientResponse) -> None:
        unfinished, bytes_since_token = b"", 0
        while received := await response.content.readany():
            *lines, unfinished = (unfinished + received).split(b"\n")
            size = self._size
            for line in lines:
                if not line.startswith(b"data:"):
                    continue
                if payload := line[5:].strip():
                    if payload == b"[DONE]":
                        return await _await_end(response)
                    self._take(_decode(_COMPLETION, payload))
                    if self._finish == CUT:
                        return response.close()
            bytes_since_token += len(received)
            if self._size > size:
                bytes_since_token = len(unfinished)
                self._on_tokens()
            if self._size + bytes_since_token > limits.REPLY_BYTES:
                raise _endless()
        return None

    def _take(self, event: _Completion) -> None:
        if event.error:
            raise Trouble("broken", "an error in mid-stream") if self._size else _late_error(event.error)
        self._usage = event.usage or self._usage
        if not event.choices:
            return
        choice = event.choices[0]
        self._finish = choice.finish_reason or self._finish
        if delta := choice.delta:
            if thought := delta.reasoning or delta.reasoning_content:
                self._keep(self._reasoning, thought)
            if delta.content:
                self._keep(self._content, delta.content)

    def _keep(self, pieces: list[str], piece: str) -> None:
        pieces.append(piece)
        self._size += len(piece)
        if self._watcher and not self._finish and self._watcher(piece):
            self._finish, self._usage = CUT, None


async def _await_end(response: aiohttp.ClientResponse) -> None:
    """A connection can be used again only once its response has ended."""
    if not response.content.is_eof():
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await response.content.wait_eof()


async def _read_body(response: aiohttp.ClientResponse) -> bytearray:
    body = bytearray()
    while received := await response.content.readany():
        body += received
        if len(body) > limits.REPLY_BYTES:
            raise _endless()
    return body


def _late_error(error: Any) -> Trouble | Refusal:
    """vLLM and some gateways make checks after they have sent status 200."""
    refusal = Refusal(400, error)
    if "400" in refusal.codes or refusal.is_of_quota or refusal.is_of_length:
        return refusal
    return Trouble(
        "server-error", "an error in place of a reply", status=500 if "500" in refusal.codes else None
    )


def _endless() -> Trouble:
    return Trouble("broken", f"a reply of over {limits.REPLY_BYTES // limits.MIB} MiB")


def _decode(decoder: msgspec.json.Decoder[T], raw: bytes | bytearray) -> T:
    try:
        return decoder.decode(raw)
    except (ValueError, RecursionError):
        pass
    try:
        # Unlike msgspec, this takes half a surrogate pair and bytes that are not UTF-8.
        value: T = msgspec.convert(json.loads(raw.decode(errors="replace")), decoder.type)
    except (ValueError, RecursionError):
        raise Trouble("unreadable", "a reply that is not a chat completion") from None
    return value


def _reply(
    question: Question, content: str, reasoning: str | None, finish: str | None, usage: _Usage | None
) -> Reply:
    if finish is None or finish in _ABANDONED:
        raise Trouble("broken", "a reply that ended before the model did")
    finish = _FINISHES.get(finish, repaired(finish))
    content, reasoning = repaired(content), repaired(reasoning) if reasoning else None
    if usage is None or not usage.prompt_tokens or usage.completion_tokens is None:
        return estimated_reply(question, content, reasoning, finish)
    # xAI counts reasoning in the total alone.
    completion_tokens = max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens)
    return Reply(content, reasoning, finish, usage.prompt_tokens, completion_tokens)
