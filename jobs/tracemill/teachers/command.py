"""A teacher behind a command line: the prompt on stdin, the answer on stdout."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

from pydantic import Field

from tracemill.core.model import EnvVar
from tracemill.teachers.base import Asking, Backend, Engine, Setting


class Command(Backend):
    """A program that is run once for each rollout."""

    argv: Annotated[list[str], Field(min_length=1, max_length=128)]
    """The program and its arguments. No shell reads them."""
    image: str | None = None
    """On a cluster, the image that holds both the program and tracemill."""
    env: list[EnvVar] = []
    """The program's whole environment."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 1
    """Copies running at once."""

    def describe(self) -> str:
        return "a command-line program"

    def connect(self, asking: Asking, setting: Setting) -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError
