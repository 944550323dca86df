"""A teacher in this process, through transformers."""

from contextlib import AbstractAsyncContextManager
from typing import ClassVar

from tracemill.core.model import SecretRef
from tracemill.teachers.base import Asking, Backend, Engine, Setting


class Local(Backend):
    """transformers in process. Needs the `local` extra."""

    holds_weights: ClassVar[bool] = True

    token: SecretRef | None = None
    """A Hub token, for a private or gated model."""

    @property
    def hub_token(self) -> SecretRef | None:
        return self.token

    def describe(self) -> str:
        return "transformers"

    def connect(self, asking: Asking, setting: Setting) -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError
