"""Asks generate pods how much they have left."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException

from prometheus_client.parser import text_string_to_metric_families

from tracemill_operator import names
from tracemill_operator.observed import Pod

_PLANNED = "tracemill_generate_planned_rollouts"
_SETTLED = "tracemill_generate_settled_rollouts"
_TIMEOUT_SECONDS = 1
_PAGE_BYTES = 2**20
_AT_ONCE = 32


def ask_remaining(pods: Sequence[Pod]) -> dict[str, int]:
    """By UID. A pod that is silent, as behind a NetworkPolicy, is left out: only the percentage suffers."""
    drawing = [pod for pod in pods if pod.label(names.TEACHER_LABEL) and pod.worker.running]
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        answers = threads.map(remaining_at, (pod.state.get("podIP") for pod in drawing))
        return {pod.uid: left for pod, left in zip(drawing, answers, strict=True) if left is not None}


def remaining_at(host: str | None, port: int = names.METRICS_PORT) -> int | None:
    if not host:
        return None
    connection = HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read(_PAGE_BYTES).decode()
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        planned, settled = (
            int(sum(s.value for s in samples if s.name == name)) for name in (_PLANNED, _SETTLED)
        )
    except (OSError, HTTPException, ValueError, OverflowError):
        return None
    finally:
        connection.close()
    return max(0, planned - settled) if planned else None
