"""The commands that read nothing but the manifest."""

import json
import sys
from collections.abc import Sequence

import yaml

from tracemill.cli import options
from tracemill.core.errors import ManifestError
from tracemill.spec.load import Manifest, load_manifests


def validate(files: options.Files) -> None:
    """Check manifests, offline."""
    manifests = load_manifests(files)
    check_together(manifests)
    for dataset, file in manifests:
        print(f"{file}: {dataset.name} is valid")


def check_together(manifests: Sequence[Manifest]) -> None:
    """What only one machine can check: that each `datasetRef` is at hand, and that plugins load."""
    names = {dataset.name for dataset, _ in manifests}
    for dataset, file in manifests:
        try:
            for name in sorted(set(dataset.spec.upstream_names) - names):
                raise ManifestError(f"datasetRef: there is no dataset named {name}; give its file too")
            dataset.spec.load_plugins()
        except ManifestError as error:
            raise ManifestError(f"{file}: {dataset.name}: {error}") from None
        for warning in dataset.spec.warnings:
            print(f"warning: {dataset.name}: {warning}", file=sys.stderr)


def render(files: options.Files) -> None:
    """Print the Jobs that the operator would create."""
    from tracemill_operator.render import render_jobs

    jobs = [job for dataset, _ in load_manifests(files) for job in render_jobs(dataset)]
    yaml.safe_dump_all(json.loads(json.dumps(jobs)), sys.stdout, sort_keys=False, allow_unicode=True)
