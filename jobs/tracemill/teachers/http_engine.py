"""Asks an OpenAI-compatible server, and sorts its failures: the row's, the moment's or the manifest's."""

import asyncio
import io
import random
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from tracemill.core.errors import ManifestError, RowError, TemporaryError
from tracemill.core.logs import log
from tracemill.core.records import Reply, Turn
from tracemill.teachers.base import Asking, Engine, Question, Setting
from tracemill.teachers.http_client import QUOTA_CODES, Client
from tracemill.teachers.http_reply import Refusal, Trouble
from tracemill.teachers.http_request import Requests
from tracemill.teachers.pacing import Pace
from tracemill.teachers.providers import PROVIDERS

FIRST_CONTACT_SECONDS = 15
FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 20
_MOST_BROKEN_REPLIES = 8  # for one rollout: each of them is paid for
_REFUSALS_BETWEEN_PROBES = 16
_WARNING_SECONDS = 30
_SPARE_FILES = 256
_REQUEST_FAULTS = (400, 413, 422)


@asynccontextmanager
async def open_http_engine(
    url: str,
    asking: Asking,
    setting: Setting,
    *,
    provider: str,
    concurrency: int,
    api_key: str | None = None,
    timeout_seconds: float = 600,
    pace: Pace | None = None,
) -> AsyncIterator[Engine]:
    """An engine for the server whose base URL, usually ending in `/v1`, is `url`."""
    requests = Requests(asking, PROVIDERS[provider], setting.field)
    client = Client(url, api_key, timeout_seconds)
    async with client.opened():
        yield _HttpEngine(client, requests, setting, _allow_sockets(concurrency), timeout_seconds, pace)


class _HttpEngine:
    def __init__(
        self,
        client: Client,
        requests: Requests,
        setting: Setting,
        concurrency: int,
        timeout_seconds: float,
        pace: Pace | None,
    ) -> None:
        self.concurrency = concurrency
        self._client = client
        self._requests = requests
        self._setting = setting
        self._timeout_seconds = timeout_seconds
        self._pace = pace
        self._probing = asyncio.Lock()
        self._refusals_until_probe = 0
        self._fault: str | None = None
        self._next_warning = 0.0

    async def ask(self, question: Question) -> Reply:
        seeded = question.seed is not None and self._requests.sends_seed
        try:
            return await self._persist(question)
        except Refusal as refusal:
            reason = self._client.quote(refusal)
            names_setting = bool(refusal.param == "seed" or self._requests.field_of(refusal.param))
        await self._rule_out_settings(question, suspect=names_setting)
        if seeded and not self._requests.sends_seed:
            return await self.ask(question)
        raise RowError(reason)

    async def _persist(self, question: Question) -> Reply:
        """Tries until there is a reply. The only Refusal that it raises is of this request's body."""
        failures = broken = 0
        failing_since = 0.0
        while True:
            try:
                return await self._try(question)
            except Trouble as trouble:
                failing_since = failing_since or time.monotonic()
                failures += 1
                broken += trouble.cause == "broken"
                self._give_up_if_lasting(trouble, failing_since, broken)
                self._report(trouble)
                # Whole replies from a very slow server look like silence; streamed ones cannot.
                self._requests.streams |= trouble.cause == "silence"
                pause = max(trouble.wait, self._pause(failures))
            await asyncio.sleep(pause)

    async def _try(self, question: Question) -> Reply:
        if self._pace:
            await self._pace.wait(question)
        try:
            reply = await self._client.post(self._requests.body(question), question)
        except Refusal as refusal:
            if refusal.status in _REQUEST_FAULTS and not refusal.codes & QUOTA_CODES:
                raise
            raise ManifestError(_explain(refusal, self._setting.field)) from None
        self._refusals_until_probe = _REFUSALS_BETWEEN_PROBES
        if self._pace:
            self._pace.settle(question, reply)
        return reply

    def _give_up_if_lasting(self, trouble: Trouble, failing_since: float, broken: int) -> None:
        seconds = time.monotonic() - max(failing_since, self._client.progress_at)
        if not self._client.reached and seconds >= min(FIRST_CONTACT_SECONDS, self._timeout_seconds):
            problem = f"no model server answers at its URL ({trouble}); check the URL, and that it is running"
        elif seconds >= self._timeout_seconds:
            problem = f"the server has failed for {seconds:.0f} s ({trouble}); run again to resume"
        elif broken >= _MOST_BROKEN_REPLIES:
            problem = f"one rollout broke off {broken} times ({trouble}); run again to resume"
        else:
            return
        raise TemporaryError(f"{self._setting.field}: {problem}") from None

    def _pause(self, failures: int) -> float:
        longest = min(_LONGEST_PAUSE_SECONDS, self._timeout_seconds / 4) if self._client.reached else 1
        return min(longest, FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 16)) * random.uniform(0.5, 1)

    def _report(self, trouble: Trouble) -> None:
        self._setting.retries[trouble.cause] += 1
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning("retrying", cause=str(trouble), retries=self._setting.retries.total())

    async def _rule_out_settings(self, question: Question, *, suspect: bool) -> None:
        """Raises ManifestError if the server refuses a trivial prompt too.

        A long run of refusals is probed again: some providers report spent credit with a 400.
        """
        async with self._probing:
            if not self._fault and (suspect or self._refusals_until_probe <= 0):
                self._fault = await self._find_fault(_trivial(question))
            if self._fault:
                raise ManifestError(self._fault)
            self._refusals_until_probe -= 1

    async def _find_fault(self, probe: Question) -> str | None:
        try:
            await self._persist(probe)
        except Refusal as refusal:
            field = self._requests.field_of(refusal.param) or self._setting.field
            fault = f"{field}: the server refuses even a trivial prompt ({self._client.quote(refusal)})"
        else:
            return None
        if probe.seed is None or not self._requests.sends_seed:
            return fault
        if fault_without_seed := await self._find_fault(replace(probe, seed=None)):
            return fault_without_seed
        self._requests.sends_seed = False
        log.warning("the server refuses a seed, so rollouts are drawn without one")
        return None


def _trivial(question: Question) -> Question:
    """A question of the same form that holds nothing of the row, and ends at its first token."""
    images = [("image/png", _blank_png())] if question.images else []
    system = "Be brief." if question.system else None
    return Question(system, [Turn("user", "Say OK.")], images, question.seed, lambda: lambda _: True)


def _blank_png() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "PNG")
    return file.getvalue()


def _explain(refusal: Refusal, field: str) -> str:
    """In our own words: the server's may quote a restricted prompt."""
    if refusal.status == 402 or refusal.codes & QUOTA_CODES:
        return f"{field}.endpoint.apiKey: the account's quota or credit is spent ({refusal})"
    if refusal.status == 401:
        return f"{field}.endpoint.apiKey: the key is missing or wrong ({refusal})"
    if refusal.status == 403:
        return f"{field}.endpoint.apiKey: the key may not use this model, or has no credit ({refusal})"
    if refusal.param == "model" or "model_not_found" in refusal.codes:
        return f"{field}.model: the server has no such model ({refusal})"
    if 300 <= refusal.status < 400:
        return f"{field}.endpoint.url: the server redirects ({refusal}); give the final URL"
    return f"{field}.endpoint.url: no such path or model there ({refusal}); a base URL usually ends in /v1"


def _allow_sockets(concurrency: int) -> int:
    """Raises the limit on open files, often 1024. Returns how many requests fit under it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Several teachers may share this process, so each adds its own sockets.
    wanted = soft + concurrency if hard == resource.RLIM_INFINITY else min(hard, soft + concurrency)
    if soft == resource.RLIM_INFINITY:
        return concurrency
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    fitting = max(1, min(concurrency, wanted - _SPARE_FILES))
    if fitting < concurrency:
        log.warning("the limit on open files lowers concurrency", concurrency=fitting)
    return fitting
