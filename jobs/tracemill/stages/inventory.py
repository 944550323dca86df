"""What a storage holds, and which of it still serves a manifest."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tracemill.core.records import Blob
from tracemill.stages.ledger import open_ledgers
from tracemill.stages.prepare.revisions import pinned_revisions
from tracemill.stages.run import Run
from tracemill.store.place import Missing
from tracemill.store.storage import Storage

_DIGEST = "[0-9a-f]{32}"
# Only names that tracemill gives: a storage may share its folder with anything.
_OURS = re.compile(
    rf"(?P<folder>(?:rollouts|checks)/{_DIGEST})/"
    rf"(?:asking\.json|(?:arrived|compacted)/[0-9a-f]{{3}}-[0-9a-f]{{3}}-{_DIGEST}\.parquet)"
    rf"|(?:prompts|verdicts)/{_DIGEST}\.parquet|(?:prepared|filtered)/{_DIGEST}\.json|blobs/{_DIGEST}"
    r"|runs/[^/]+/\d{20}\.json"
)
KINDS = ("rollouts", "checks", "prompts", "blobs", "verdicts", "prepared", "filtered", "runs")


class Stored(NamedTuple):
    path: str
    size: int
    in_use: bool

    @property
    def kind(self) -> str:
        return self.path.partition("/")[0]


def take_inventory(run: Run) -> list[Stored]:
    """In use is what this manifest would reuse, and what the latest run of any dataset there relies on."""
    storage = run.storage
    # Listed first, so that nothing written from here on can be taken for unused.
    sizes = {path: size for kind in KINDS for path, size in storage.place.list(kind).items()}
    used = set(_used(storage, run.dataset.name))
    if sizes:
        used.update(
            folder
            for ledger in open_ledgers(storage, run.spec, pinned_revisions(run))
            for folder in ledger.folders
        )
    names = filter(None, map(_OURS.fullmatch, sizes))
    return [
        Stored(name.string, sizes[name.string], (name["folder"] or name.string) in used) for name in names
    ]


def _used(storage: Storage, name: str) -> Iterator[str]:
    # Another dataset's latest run may have been a trial, and its manifest is not at hand.
    for path in storage.place.list("runs"):
        if path.endswith(".json") and path.split("/")[1] != name:
            yield from (path, *storage.run_record(path).folders)
    prepared = set()
    for claim in storage.claims():
        prepared.add(claim.prepared)
        yield from claim.folders
    for path, record in storage.latest_runs().values():
        yield from (path, f"filtered/{record.filtered}.json", *record.folders)
        with suppress(Missing):
            verdict_set = storage.filtered(record.filtered)
            prepared.add(verdict_set.prepared)
            yield from (shard.path for shard in verdict_set.shards)
    has_blobs = bool(storage.blob_digests())
    for marker in prepared:
        yield f"prepared/{marker}.json"
        for shard in storage.prepared(marker).shards:
            yield shard.path
            for prompt in storage.prompts(shard) if has_blobs else ():
                yield from (f"blobs/{blob.digest}" for blob in _blobs_in(prompt.columns))


def _blobs_in(value: Any) -> Iterator[Blob]:
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _blobs_in(item)
