"""A teacher on vLLM: a sidecar on a cluster, a child process on one machine."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any, ClassVar

from pydantic import Field

from tracemill.core.model import EnvVar, SecretRef
from tracemill.teachers.base import Asking, Backend, Engine, Setting


class Vllm(Backend):
    """A vLLM server that tracemill starts and stops."""

    holds_weights: ClassVar[bool] = True

    accelerator: str | None = None
    """The hardware of one pod, such as `v6e-8` or `nvidia-h100-80gb`."""
    tensor_parallel: Annotated[int, Field(ge=1, le=8)] | None = None
    """Devices for each copy of the model. The rest of the pod's devices run more copies."""
    pods: Annotated[int, Field(ge=1, le=1024)] = 1
    """How many pods share the prompts."""
    spot: bool = False
    """Runs on spot nodes."""
    dtype: str | None = None
    """vLLM's `--dtype`."""
    max_model_len: Annotated[int, Field(ge=1)] | None = None
    """The context length. Raising it draws again what the old one refused or cut short."""
    image: str | None = None
    """The vLLM image."""
    args: list[str] = []
    """More arguments for `vllm serve`."""
    env: list[EnvVar] = []
    """The server's environment."""
    token: SecretRef | None = None
    """A Hub token, for a private or gated model."""
    cache: dict[str, Any] | None = None
    """A volume source for the weights and the compile cache."""
    resources: dict[str, Any] | None = None
    """The server's requests and limits, beside the accelerator."""
    concurrency: Annotated[int, Field(ge=1, le=16384)] | None = None
    """Requests in flight for each pod."""
    startup_seconds: Annotated[int, Field(ge=1)] = 1800
    """How long the server may take to start."""

    @property
    def context_length(self) -> int | None:
        return self.max_model_len

    @property
    def shard_count(self) -> int:
        return self.pods

    @property
    def hub_token(self) -> SecretRef | None:
        return self.token

    def describe(self) -> str:
        return "vLLM"

    def connect(self, asking: Asking, setting: Setting) -> AbstractAsyncContextManager[Engine]:
        raise NotImplementedError
