"""A teacher behind any OpenAI-compatible server."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from tracemill.core.errors import ManifestError
from tracemill.core.model import SecretRef
from tracemill.teachers.base import Asking, Backend, Engine, Setting
from tracemill.teachers.providers import PROVIDERS, ProviderName, provider_at


class Endpoint(Backend):
    """An OpenAI-compatible server."""

    url: Annotated[str, Field(pattern=r"^https?://", max_length=2048)]
    """The base URL, usually ending in `/v1`."""
    api_key: SecretRef | None = None
    """Sent as a bearer token."""
    provider: ProviderName | None = None
    """Whose dialect the server speaks. By default the URL's host tells, and any other host is `vllm`."""
    concurrency: Annotated[int, Field(ge=1, le=16384)] | None = None
    """Requests in flight. By default 2048 for `vllm` and `vllm-tpu`, and 16 for a hosted provider."""
    requests_per_minute: Annotated[int, Field(ge=1)] | None = None
    """The most requests a minute, retries included. No limit by default."""
    tokens_per_minute: Annotated[int, Field(ge=1)] | None = None
    """The most prompt and completion tokens a minute. No limit by default."""
    timeout_seconds: Annotated[int, Field(ge=1)] = 600
    """How long the server may go without a token for any request, 600 by default. A request's time
    in a queue that moves does not count."""

    @property
    def provider_name(self) -> str:
        return self.provider or provider_at(urlsplit(self.url).hostname)

    def unsupported(self, model: str) -> frozenset[str]:
        return PROVIDERS[self.provider_name].unsupported

    def check(self, asking: Asking) -> None:
        provider, thinking = PROVIDERS[self.provider_name], asking.thinking
        if thinking is not None and thinking not in provider.thinking:
            raise ValueError(f"{provider.title} does not return a model's reasoning; leave thinking out")
        if thinking is not None and provider.thinking[thinking].keys() & asking.sampling.keys():
            raise ValueError(f"for {provider.title}, thinking sets reasoningEffort; give one of the two")
        if asking.sampling.get("temperature", 0) > provider.max_temperature:
            raise ValueError(f"{provider.title} takes no temperature above {provider.max_temperature}")

    def shareable(self) -> dict[str, Any]:
        return {"url": "https://your-server.example/v1", "provider": self.provider_name}

    def describe(self) -> str:
        return PROVIDERS[self.provider_name].title

    def connect(self, asking: Asking, setting: Setting) -> AbstractAsyncContextManager[Engine]:
        from tracemill.teachers.http_engine import open_http_engine
        from tracemill.teachers.pacing import Pace

        limits = self.requests_per_minute, self.tokens_per_minute
        return open_http_engine(
            self.url,
            asking,
            setting,
            provider=self.provider_name,
            concurrency=self.concurrency or PROVIDERS[self.provider_name].concurrency,
            api_key=self._read_key(f"{setting.field}.endpoint.apiKey"),
            timeout_seconds=self.timeout_seconds,
            pace=Pace(*limits) if any(limits) else None,
        )

    def _read_key(self, field: str) -> str | None:
        key = self.api_key.read(field) if self.api_key else None
        if key and not (key.isascii() and key.isprintable()):
            raise ManifestError(f"{field}: the key holds a line break or another character that no key has")
        return key

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            sound = parts.hostname and parts.hostname.encode("idna") and parts.port != 0
        except ValueError:  # its text may quote a password
            sound = False
        if not sound or any(map(str.isspace, url)) or "\\" in url:
            raise ValueError("must have the form http://HOST:PORT/v1")
        if parts.path.rstrip("/").endswith("/chat/completions"):
            raise ValueError("must be the base URL, without /chat/completions")
        return url

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.api_key and "@" in urlsplit(self.url).netloc:
            raise ValueError("takes apiKey or a login in url, not both")
        return self
