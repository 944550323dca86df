"""Argo CD's health script, on statuses that `kubectl get --watch` recorded during the cluster tests."""

import json
from pathlib import Path

import pytest

from support.argocd import health

RECORDED = json.loads(Path(__file__).with_name("recorded_statuses.json").read_text())
HEALTH = {
    "Preparing: Preparing": "Progressing",
    "Generating: Generating": "Progressing",
    "Generating: Unschedulable": "Progressing",
    "Generating: Crashed": "Progressing",
    "Generating: SecretMissing": "Degraded",
    "Publishing: Publishing": "Progressing",
    "Ready: Published": "Healthy",
    "Suspended: Suspended": "Suspended",
    "Failed: VllmCrashed": "Degraded",
    "Failed: GateClosed": "Degraded",
    "Waiting: WaitingForUpstream": "Progressing",
    "Waiting: UpstreamCycle": "Degraded",
}


@pytest.mark.parametrize(("moment", "expected"), HEALTH.items())
def test_health_follows_the_conditions(moment, expected):
    body = RECORDED[moment]
    assert health(body) == (expected, body["status"]["conditions"][0]["message"])


@pytest.mark.parametrize("moment", ["new", "edited while Ready"])
def test_what_the_operator_has_not_seen_is_not_healthy(moment):
    assert health(RECORDED[moment]) == ("Progressing", "Waiting for the operator.")
