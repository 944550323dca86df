"""A user's folder, with a manifest and its sources, and the `tracemill` command run in it."""

import contextlib
import json
import subprocess
import sys
import time

import pyarrow.parquet as pq
import yaml

from tracemill.cli import app
from tracemill.spec.load import load_manifests
from tracemill.stages.run import Run


def manifest(spec, name="demo"):
    return {
        "apiVersion": "tracemill.dev/v1alpha1",
        "kind": "TraceDataset",
        "metadata": {"name": name},
        "spec": spec,
    }


def endpoint(teacher, name="t", concurrency=8, **fields):
    return {
        "name": name,
        "model": "fake",
        "endpoint": {"url": teacher.url, "concurrency": concurrency},
        **fields,
    }


def questions(count, start=0):
    return [{"id": f"q{n}", "question": f"Question {n}", "gold": str(n)} for n in range(start, start + count)]


def number_in(prompt):
    return int(prompt.split()[1])


def wait_until(holds, seconds=60):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def read_rows(folder, split="train", config="default"):
    """As a reader finds them: through the card."""
    front_matter = next(yaml.safe_load_all((folder / "README.md").read_text().split("\n---\n")[0]))
    configs = [each for each in front_matter.get("configs", []) if each["config_name"] == config]
    paths = [
        path
        for each in configs
        for files in each["data_files"]
        if files["split"] == split
        for path in files["path"]
    ]
    return [row for path in paths for row in _rows_in(folder / path)]


def _rows_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return [json.loads(line) for line in path.read_text().splitlines()]


def all_text(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return "\n".join(
        str(_rows_in(p)) if p.suffix == ".parquet" else p.read_text(errors="replace") for p in files
    )


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.file = folder / "recipe.yaml"
        self.out = folder / "out"
        self.storage = folder / ".tracemill/demo"
        folder.mkdir(exist_ok=True)

    def source(self, rows, name="prompts.jsonl"):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self

    def spec(self, teacher=None, **fields):
        """One source, one teacher and `out`, unless the fields say otherwise."""
        usual = {"sources": [{"uri": "prompts.jsonl"}], "prompt": {"user": "{{ question }}"}}
        usual |= {"teachers": [endpoint(teacher)]} if teacher else {}
        return usual | fields | {"publish": {"uri": "out"} | fields.get("publish", {})}

    def write(self, teacher=None, **fields):
        return self.write_all(manifest(self.spec(teacher, **fields)))

    def write_all(self, *documents):
        self.file.write_text(yaml.safe_dump_all(documents, sort_keys=False))
        return self

    def command(self, name, *arguments):
        """In this process. An error is raised, not printed."""
        with contextlib.chdir(self.folder):
            app([name, str(self.file), *arguments], standalone_mode=False)

    def run(self, teacher=None, **fields):
        """Returns the published rows."""
        self.write(teacher, **fields).command("run")
        return self.rows()

    def start(self, name, *arguments, **options):
        argv = [sys.executable, "-m", "tracemill", name, self.file.name, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(argv, cwd=self.folder, **pipes | options)

    def stage_run(self):
        return Run(load_manifests([self.file])[0].dataset, self.folder)

    def rows(self, split="train", config="default"):
        return read_rows(self.out, split, config)

    @property
    def stats(self):
        return json.loads((self.out / "stats.json").read_text())

    @property
    def card(self):
        return (self.out / "README.md").read_text()

    @property
    def segments(self):
        return sorted(self.storage.glob("rollouts/*/*/*.parquet"))
