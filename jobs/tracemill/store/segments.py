"""An append-only set of records, kept as small Parquet files that are named for the buckets they span.

Any number of writers, readers and compactors may work at once. A record can be there twice, but is
never missing: a compactor writes before it deletes, and a reader lists `arrived` before `compacted`.
"""

import re
import uuid
from collections.abc import Sequence
from operator import attrgetter
from typing import Generic

from tracemill.store.place import Missing, Place
from tracemill.store.spans import Span, bucket_of
from tracemill.store.tables import Record, Table

SEGMENT = re.compile(r"(?:arrived|compacted)/([0-9a-f]{3})-([0-9a-f]{3})-[0-9a-f]{32}\.parquet$")
COMPACT_FROM = 8  # fewer segments than this are not worth writing again

_digest = attrgetter("digest")


class Segments(Generic[Record]):
    def __init__(self, place: Place, folder: str, table: Table[Record]) -> None:
        self.folder = folder
        self._place = place
        self._table = table
        self.refresh()

    @property
    def paths(self) -> list[str]:
        return sorted(self._spans)

    def refresh(self) -> None:
        paths = [path for part in ("arrived", "compacted") for path in self._place.list(f"{self.folder}/{part}")]
        names = filter(None, map(SEGMENT.search, paths))
        self._spans = {name.string: Span(int(name[1], 16), int(name[2], 16)) for name in names}

    def read(self, span: Span, *, light: bool = False) -> list[Record]:
        """At least the records in the span, as of the last listing."""
        while True:
            paths = [path for path, held in list(self._spans.items()) if held.meets(span)]
            try:
                return [record for path in paths for record in self._load(path, span, light)]
            except Missing:  # compacted since
                self.refresh()
                if all(path in self._spans for path in paths):
                    raise

    def append(self, records: Sequence[Record]) -> None:
        self._write("arrived", records)

    def compact(self, span: Span) -> None:
        arrived = f"{self.folder}/arrived/"
        paths = [path for path, held in list(self._spans.items()) if span.covers(held) and path.startswith(arrived)]
        if len(paths) < COMPACT_FROM:
            return
        try:
            records = [record for path in paths for record in self._load(path, span, light=False)]
        except Missing:  # another compactor got there first
            return
        self._write("compacted", sorted(records, key=_digest))
        self._place.delete(paths)
        for path in paths:
            self._spans.pop(path, None)

    def _load(self, path: str, span: Span, light: bool) -> list[Record]:
        records = self._table.decode(self._place.get(path), f"{self._place.uri}/{path}", light=light)
        return [record for record in records if span.holds(_digest(record))]

    def _write(self, part: str, records: Sequence[Record]) -> None:
        if not records:
            return
        span = Span(bucket_of(min(map(_digest, records))), bucket_of(max(map(_digest, records))))
        # No other writer can pick this name, so the write replaces nothing.
        path = f"{self.folder}/{part}/{span.first:03x}-{span.last:03x}-{uuid.uuid4().hex}.parquet"
        self._place.put(path, self._table.encode(records))
        self._spans[path] = span
