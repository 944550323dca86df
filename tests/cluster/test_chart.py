"""The chart's monitoring objects and alert rules. They need Helm and promtool, but no cluster."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cluster.harness import CHART, NAMESPACE, rendered_chart

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(
        not (shutil.which("helm") and shutil.which("promtool")),
        reason="needs helm and promtool; scripts/cluster-tests.sh installs them",
    ),
]

ALERTS = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
CASES = Path(__file__).with_name("alert_cases.yaml")


def test_each_alert_fires_when_it_should_and_only_then():
    done = subprocess.run(["promtool", "test", "rules", CASES], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    tried = {(check["alertname"], bool(check.get("exp_alerts"))) for check in checks}
    assert tried == {
        (rule["alert"], fires) for rule in ALERTS["groups"][0]["rules"] for fires in (True, False)
    }


def test_by_default_no_monitoring_crd_is_needed():
    chart = rendered_chart()
    assert [kind for kind, (first, *_) in chart.items() if "monitoring" in first["apiVersion"]] == []
    (shipped,) = (
        each for each in chart["ConfigMap"] if each["metadata"]["labels"].get("grafana_dashboard") == "1"
    )
    assert (
        shipped["data"]["tracemill.json"].strip() == (CHART / "monitoring/dashboard.json").read_text().strip()
    )


@pytest.mark.parametrize(
    ("watch", "selected", "google"),
    [
        ("watch.namespaces={a,b}", {"matchNames": ["a", "b"]}, [NAMESPACE, "a", "b"]),
        ("watch.allNamespaces=true", {"any": True}, [NAMESPACE, None]),
    ],
)
def test_monitors_cover_the_watched_namespaces(watch, selected, google):
    both = "monitoring.prometheusOperator=true,monitoring.googleManagedPrometheus=true"
    chart = rendered_chart(both, watch, "monitoring.labels.release=stack")
    (monitor,) = chart["PodMonitor"]
    assert (monitor["spec"]["namespaceSelector"], monitor["metadata"]["labels"]["release"]) == (
        selected,
        "stack",
    )
    monitorings = chart["PodMonitoring"] + chart.get("ClusterPodMonitoring", [])
    assert [each["metadata"].get("namespace") for each in monitorings] == google
    same = {"selector": monitor["spec"]["selector"], "endpoints": monitor["spec"]["podMetricsEndpoints"]}
    assert monitorings[-1]["spec"] == same
    assert chart["PrometheusRule"][0]["spec"] == chart["ClusterRules"][0]["spec"] == ALERTS


def test_annotations_reach_the_operator_and_its_jobs():
    chart = rendered_chart("monitoring.annotations=true", "monitoring.dashboard.install=false")
    pod = chart["Deployment"][0]["spec"]["template"]
    port = {"name": "metrics", "containerPort": int(pod["metadata"]["annotations"]["prometheus.io/port"])}
    assert port in pod["spec"]["containers"][0]["ports"]
    (settings,) = chart["ConfigMap"]
    assert json.loads(settings["data"]["settings.json"])["scrapeAnnotations"] is True


@pytest.mark.parametrize(
    ("setting", "words"), [("jobs.retrys=1", "retrys"), ("defaults.storage.uri=bucket", "uri")]
)
def test_helm_refuses_bad_values(setting, words):
    with pytest.raises(AssertionError, match=words):
        rendered_chart(setting)
