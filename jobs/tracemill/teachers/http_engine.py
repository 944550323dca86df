"""Asks an OpenAI-compatible server, and sorts its failures: the row's, the moment's or the manifest's."""

import asyncio
import io
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

from tracemill.core.errors import ManifestError, RowError, TemporaryError
from tracemill.core.logs import log
from tracemill.core.records import Reply, Turn
from tracemill.teachers.base import Asking, Engine, Question, Setting
from tracemill.teachers.http_client import Client
from tracemill.teachers.http_reply import Refusal, Trouble
from tracemill.teachers.http_request import Requests
from tracemill.teachers.open_files import fitting_concurrency
from tracemill.teachers.pacing import Pace
from tracemill.teachers.providers import PROVIDERS
from tracemill.teachers.retries import Retries, pause_after

FIRST_CONTACT_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 20
_MOST_BROKEN_REPLIES = 8  # for one rollout: each of them is paid for
_MOST_CRASHES = 12  # 500s in a row for one rollout, before asking whether its prompt is the cause
_REQUEST_FAULTS = (400, 403, 413, 422)  # moderation and firewalls refuse single prompts with a 403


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
    tokens_per_event: int | None = None,
) -> AsyncIterator[Engine]:
    """An engine for the server whose base URL, usually ending in `/v1`, is `url`."""
    requests = Requests(asking, PROVIDERS[provider], setting.field, tokens_per_event)
    client = Client(url, api_key, timeout_seconds)
    async with client.opened():
        yield _HttpEngine(client, requests, setting, fitting_concurrency(concurrency), timeout_seconds, pace)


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
        self._field = setting.field
        self._retries = Retries(setting)
        self._timeout_seconds = timeout_seconds
        self._pace = pace
        self._probing = asyncio.Lock()
        self._probed_at = 0.0
        self._fault: str | None = None

    async def ask(self, question: Question) -> Reply:
        seeded = question.seed is not None and self._requests.sends_seed
        try:
            return await self._persist(question)
        except Refusal as refusal:
            reason, too_long = self._client.quote(refusal), refusal.is_of_length
        if not too_long:
            await self._rule_out_manifest(question)
        if seeded and not self._requests.sends_seed:
            return await self.ask(question)
        raise RowError(reason)

    async def _persist(self, question: Question, *, is_probe: bool = False) -> Reply:
        """Tries until there is a reply. The only Refusal that it raises may be of this request's body."""
        failures = broken = crashes = 0
        failing_since = 0.0
        while True:
            try:
                return await self._try(question)
            except Trouble as trouble:
                failing_since = failing_since or time.monotonic()
                failures += 1
                broken += trouble.cause == "broken"
                crashes = crashes + 1 if trouble.status == 500 and not is_probe else 0
                if crashes > _MOST_CRASHES:
                    raise RowError(
                        f"HTTP 500, {crashes} times, from a server that answers other prompts"
                    ) from None
                self._give_up_if_lasting(trouble, failing_since, broken)
                self._retries.note(trouble.cause, str(trouble))
                # Whole replies from a very slow server look like silence; streamed ones cannot.
                self._requests.streams |= trouble.cause == "silence"
                longest = (
                    min(_LONGEST_PAUSE_SECONDS, self._timeout_seconds / 4) if self._client.reached else 1
                )
                pause = max(trouble.wait, pause_after(failures, longest))
            await asyncio.sleep(pause)
            if crashes == _MOST_CRASHES:
                await self._rule_out_manifest(question)  # which waits out an outage, too

    async def _try(self, question: Question) -> Reply:
        if self._pace:
            await self._pace.wait(question)
        try:
            reply = await self._client.post(self._requests.body, question)
        except Refusal as refusal:
            if refusal.status in _REQUEST_FAULTS and not refusal.is_of_quota:
                raise
            raise ManifestError(_explain(refusal, self._field)) from None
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
        raise TemporaryError(f"{self._field}: {problem}") from None

    async def _rule_out_manifest(self, question: Question) -> None:
        """Returns once a trivial prompt, sent from now on, has been answered.

        An earlier success proves nothing: some providers report spent credit with a 400.
        """
        refused_at = time.monotonic()
        async with self._probing:
            if not self._fault and self._probed_at < refused_at:
                started = time.monotonic()
                self._fault = await self._find_fault(_trivial(question, self._requests.is_streamed(question)))
                self._probed_at = started
            if self._fault:
                raise ManifestError(self._fault)

    async def _find_fault(self, probe: Question) -> str | None:
        try:
            await self._persist(probe, is_probe=True)
        except Refusal as refusal:
            if refusal.status == 403:
                return _explain(refusal, self._field)
            field = self._requests.field_of(refusal.param) or self._field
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


def _trivial(question: Question, streamed: bool) -> Question:
    """A question of the same form that holds nothing of the row. A stream ends at its first token."""
    images = [("image/png", _blank_png())] if question.images else []
    system = "Be brief." if question.system else None
    watch = (lambda: lambda _: True) if streamed else None
    return Question(system, [Turn("user", "Say OK.")], images, question.seed, watch)


def _blank_png() -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "PNG")
    return file.getvalue()


def _explain(refusal: Refusal, field: str) -> str:
    """In our own words: the server's may quote a restricted prompt."""
    if refusal.is_of_quota:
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
