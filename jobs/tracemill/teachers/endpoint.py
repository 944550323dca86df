"""A teacher behind any OpenAI-compatible server."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

from pydantic import Field

from tracemill.core.model import SecretRef
from tracemill.teachers.base import Asking, Backend, Engine, Setting


class Endpoint(Backend):
    """An OpenAI-compatible server."""

    url: Annotated[str, Field(pattern=r"^https?://", max_length=2048)]
    """The base URL, usually ending in `/v1`."""
    api_key: SecretRef | None = None
    """Sent as a bearer token."""
    concurrency: Annotated[int, Field(ge=1, le=16384)] | None = None
    """Requests in flight."""

    def describe(self) -> str:
        return "an OpenAI-compatible server"

    def connect(self, asking: Asking, setting: Setting) -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError
