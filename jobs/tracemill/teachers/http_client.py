"""One try at a chat completion, and the clock that tells a dead server from a long queue."""

import asyncio
import base64
import ipaddress
import os
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

import aiohttp
from yarl import URL

from tracemill import __version__
from tracemill.core.records import Reply
from tracemill.core.text import one_line
from tracemill.teachers.base import Question
from tracemill.teachers.http_reply import Refusal, Stream, Trouble, read_refusal, read_whole

_CONNECT_SECONDS = 20
_IDLE_SECONDS = 4  # vLLM closes an idle connection after 5
_LONGEST_RETRY_AFTER = 120
_UPLOADS = 64  # bodies with images that are built and not yet sent


class Client:
    """No request has a deadline, as that would count its time in the server's queue. Instead, all
    are given up once none has had a token for `timeout_seconds`."""

    def __init__(self, base_url: str, api_key: str | None, timeout_seconds: float) -> None:
        base = URL(base_url)
        self._url = (base.with_user(None) / "chat/completions").with_query(base.query)
        self._headers = {"Content-Type": "application/json", "User-Agent": f"tracemill/{__version__}"}
        self._secrets = [api_key, base.password or base.user, *base.query.values()]
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        elif base.user or base.password:
            login = base64.b64encode(f"{base.user or ''}:{base.password or ''}".encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
            self._secrets.append(login)
        self._timeout_seconds = timeout_seconds
        self._in_flight: set[asyncio.Timeout] = set()
        self._uploads = asyncio.Semaphore(_UPLOADS)
        self._busy_since = 0.0
        self.progress_at = 0.0
        self.reached = False  # whether anything at the URL has behaved like a model server

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers,
            proxy=_proxy_for(self._url),
        ) as self._session:
            watchdog = asyncio.create_task(self._end_silences())
            try:
                yield
            finally:
                watchdog.cancel()

    async def post(self, make_body: Callable[[Question], bytes], question: Question) -> Reply:
        """Raises Trouble or Refusal. The text of aiohttp's errors can hold the key, and is dropped."""
        if not self._in_flight:
            self._busy_since = time.monotonic()
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._in_flight.add(deadline)
                if question.images:
                    reply = await self._post_large(make_body, question)
                else:
                    reply = await self._post(make_body(question), None, question)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            if deadline.expired():
                raise Trouble("silence", f"no token for {self._timeout_seconds:g} s") from None
            raise Trouble("connection", _connection_fault(error)) from None
        finally:
            self._in_flight.discard(deadline)
        self._note_progress()
        return reply

    def quote(self, refusal: Refusal) -> str:
        """The server's words, without any credential that it echoes."""
        message = refusal.message
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            message = message.replace(secret, "***")
        return one_line(f"{refusal}: {message}") if message else str(refusal)

    async def _post(
        self, body: bytes | AsyncIterator[bytes], headers: dict[str, str] | None, question: Question
    ) -> Reply:
        async with self._session.post(
            self._url, data=body, headers=headers, allow_redirects=False
        ) as response:
            return await self._read(response, question)

    async def _post_large(self, make_body: Callable[[Question], bytes], question: Question) -> Reply:
        """aiohttp would hold the body until the reply ends: gigabytes, with thousands in flight."""
        async with AsyncExitStack() as turn:
            await turn.enter_async_context(self._uploads)
            unsent = [make_body(question)]

            async def body() -> AsyncIterator[bytes]:
                yield unsent.pop()
                await turn.aclose()

            return await self._post(body(), {"Content-Length": str(len(unsent[0]))}, question)

    async def _read(self, response: aiohttp.ClientResponse, question: Question) -> Reply:
        status = response.status
        if status == 200:
            if response.content_type == "text/event-stream":
                return await Stream(question, self._note_progress).read(response)
            return await read_whole(response, question)
        self.reached = True
        refusal = await read_refusal(response)
        if (status in (408, 409, 429) or status >= 500) and not refusal.is_of_quota:
            cause = "rate-limit" if status == 429 else "server-error"
            raise Trouble(cause, str(refusal), status=status, wait=_retry_after(response.headers))
        raise refusal

    def _note_progress(self) -> None:
        self.reached = True
        self.progress_at = time.monotonic()

    async def _end_silences(self) -> None:
        while True:
            await asyncio.sleep(self._timeout_seconds / 10)
            if time.monotonic() - max(self.progress_at, self._busy_since) >= self._timeout_seconds:
                while self._in_flight:
                    self._in_flight.pop().reschedule(0)


def _proxy_for(url: URL) -> str | None:
    """Read once: aiohttp's `trust_env` would look again, in a thread, for every request."""
    host = url.host or ""
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_loopback:
            return None
    if host == "localhost" or urllib.request.proxy_bypass(host):
        return None
    proxy = urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _connection_fault(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "unknown host"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed, or the certificate is not trusted"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return f"connection lost, {type(error).__name__}"


def _retry_after(headers: Mapping[str, str]) -> float:
    return min(_LONGEST_RETRY_AFTER, max(0, _seconds_asked(headers)))


def _seconds_asked(headers: Mapping[str, str]) -> float:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["Retry-After"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time()
    return 0
