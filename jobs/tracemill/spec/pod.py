"""Settings of the Jobs' pods. One machine ignores them, and none changes a row."""

from typing import Any

from tracemill.core.model import Model


class Pod(Model):
    """Where and how Jobs run on a cluster. The chart's values give the defaults."""

    image: str | None = None
    """The tracemill image, for one that adds plugins."""
    service_account_name: str | None = None
    """The service account, as for Workload Identity."""
    labels: dict[str, str] = {}
    """Labels for the Jobs and their pods, such as a Kueue queue."""
    annotations: dict[str, str] = {}
    """Annotations for the Jobs and their pods."""
    node_selector: dict[str, str] = {}
    """As in a pod."""
    tolerations: list[dict[str, Any]] = []
    """As in a pod."""
    affinity: dict[str, Any] | None = None
    """As in a pod."""
    priority_class_name: str | None = None
    """As in a pod."""
    resources: dict[str, Any] | None = None
    """The tracemill container's requests and limits."""
