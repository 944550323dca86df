"""The ways to reach a model, by the manifest's name for each."""

from tracemill.teachers.base import Backend
from tracemill.teachers.command import Command
from tracemill.teachers.endpoint import Endpoint
from tracemill.teachers.local import Local
from tracemill.teachers.vllm import Vllm

BACKENDS: dict[str, type[Backend]] = {
    "vllm": Vllm,
    "endpoint": Endpoint,
    "local": Local,
    "command": Command,
}
