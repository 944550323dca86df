"""Live Prometheus metrics of the workers in this process. docs/metrics.md lists them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tracemill.core.errors import ManifestError
from tracemill.spec.dataset import TraceDataset
from tracemill.stages.generate.progress import Progress
from tracemill.teachers.vllm import Vllm

_PREFIX = "tracemill_generate_"
_LABELS = ["dataset_namespace", "dataset", "teacher"]
_REPLY_SECONDS = (0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1200, 2400)

# By the metric's name: the field of Progress, and the help text.
_GAUGES = {
    "planned_rollouts": ("planned", "Rollouts that the manifest asks of this worker."),
    "settled_rollouts": ("settled", "Planned rollouts that are stored or need no drawing."),
    "requests_in_flight": ("in_flight", "Requests that wait for the teacher."),
    "concurrency": ("concurrency", "The most requests that this worker keeps in flight."),
}
_COUNTERS = {
    "drawn_rollouts": ("drawn", "Replies received."),
    "failed_rollouts": ("failed", "Prompts that the teacher refused."),
    "cut_rollouts": ("cut", "Looping replies that were cut short."),
    "avoided_rollouts": ("avoided", "Rollouts not drawn because their prompt could no longer pass."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens of the replies received."),
    "completion_tokens": ("completion_tokens", "Completion tokens received."),
}


@contextmanager
def serve_metrics(
    dataset: TraceDataset, workers: Mapping[str, Progress], host: str, port: int
) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Live(dataset, workers))
    seconds = Histogram(
        f"{_PREFIX}reply_seconds",
        "Time from asking to the whole reply, retries included.",
        _LABELS,
        buckets=_REPLY_SECONDS,
        registry=registry,
    )
    for teacher, progress in workers.items():
        progress.judging, progress.on_reply = True, seconds.labels(*_labels(dataset, teacher)).observe
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ManifestError(f"--metrics-port {port}: {error.strerror}") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _labels(dataset: TraceDataset, teacher: str) -> list[str]:
    return [dataset.metadata.namespace or "", dataset.name, teacher]


class _Live(Collector):
    def __init__(self, dataset: TraceDataset, workers: Mapping[str, Progress]) -> None:
        self._workers = [(_labels(dataset, teacher), progress) for teacher, progress in workers.items()]
        self._chips = GaugeMetricFamily(
            f"{_PREFIX}accelerator_chips", "TPU chips or GPUs that this worker's vLLM holds.", labels=_LABELS
        )
        for teacher in workers:
            backend = dataset.spec.teacher(teacher).backend
            chips = backend.chips if isinstance(backend, Vllm) and backend.hardware else 0
            self._chips.add_metric(_labels(dataset, teacher), chips)
        # Each series starts at zero, or `rate` would miss its first step.
        rules = [("dropped", item.name) for item in dataset.spec.filters if not item.observe]
        self._no_verdicts = dict.fromkeys([("kept", None), ("failed", None), *rules], 0)

    def collect(self) -> Iterator[Metric]:
        yield self._chips
        for kind, metrics in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in metrics.items():
                family = kind(_PREFIX + name, text, labels=_LABELS)
                for labels, progress in self._workers:
                    family.add_metric(labels, getattr(progress, field))
                yield family

        retries = CounterMetricFamily(
            f"{_PREFIX}retries", "Requests tried again.", labels=[*_LABELS, "cause"]
        )
        for labels, progress in self._workers:
            for cause, count in dict(progress.retries).items():
                retries.add_metric([*labels, cause], count)
        yield retries

        for unit, field in (("rollouts", "judged"), ("tokens", "judged_tokens")):
            text = f"Provisional verdicts in {unit}, by status and by the rule that dropped them."
            judged = CounterMetricFamily(f"{_PREFIX}judged_{unit}", text, labels=[*_LABELS, "status", "rule"])
            for labels, progress in self._workers:
                for (status, rule), count in (self._no_verdicts | dict(getattr(progress, field))).items():
                    judged.add_metric([*labels, status, rule or ""], count)
            yield judged
