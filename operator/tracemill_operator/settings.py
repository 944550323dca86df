"""What the chart tells the operator."""

from typing import Annotated, Any

from pydantic import Field

from tracemill import __version__
from tracemill.core.model import EnvVar, Model, SecretRef
from tracemill.spec.dataset import Storage
from tracemill.spec.pod import Pod

VLLM_VERSION = "v0.32.0"


class VllmDefaults(Model):
    tpu_image: str = f"docker.io/vllm/vllm-tpu:{VLLM_VERSION}"
    gpu_image: str = f"docker.io/vllm/vllm-openai:{VLLM_VERSION}"
    args: list[str] = []
    env: list[EnvVar] = []
    token: SecretRef | None = None
    cache: dict[str, Any] | None = None
    resources: dict[str, Any] | None = None
    run_as_root: bool | None = None


class Settings(Model):
    namespaces: list[str] = []  # none means all
    image: str = f"tracemill:{__version__}"
    image_pull_policy: str = "IfNotPresent"
    storage: Storage = Storage()
    pod: Pod = Pod()
    vllm: VllmDefaults = VllmDefaults()
    scrape_annotations: bool = False
    retries: Annotated[int, Field(ge=0)] = 6
    keep_seconds: Annotated[int, Field(ge=0)] = 86400
    stuck_seconds: Annotated[int, Field(ge=1)] = 600
