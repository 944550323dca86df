"""An append-only set of records, kept as small Parquet files that are named for the buckets they span.

Any number of writers, readers and compactors may work at once. A record can be there twice, but is
never missing: a compactor writes before it deletes, and a reader lists `arrived` before `compacted`.
"""

import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from typing import Generic

from tracemill.store.place import Missing, Place
from tracemill.store.spans import Span, bucket_of
from tracemill.store.tables import Damaged, Record, Table

SEGMENT = re.compile(r"(?:arrived|compacted)/([0-9a-f]{3})-([0-9a-f]{3})-[0-9a-f]{32}\.parquet$")
COMPACT_FROM = 8  # fewer segments than this are not worth writing again
_DOWNLOADS = 8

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
        sizes = self._place.list(f"{self.folder}/arrived") | self._place.list(f"{self.folder}/compacted")
        names = filter(None, map(SEGMENT.search, sizes))
        self._spans = {name.string: Span(int(name[1], 16), int(name[2], 16)) for name in names}
        self.listed_bytes = sum(sizes.values())

    def read(self, span: Span, digests: Collection[str] | None, *, light: bool = False) -> list[Record]:
        """The records of these prompts in the span, or of any, at least as of the last listing."""
        wanted = span.holds if digests is None else digests.__contains__
        while True:
            paths = [path for path, held in list(self._spans.items()) if held.meets(span)]
            try:
                return [record for record in self._records(paths, light) if wanted(_digest(record))]
            except Missing:  # compacted since
                self.refresh()
                if all(path in self._spans for path in paths):
                    raise

    def append(self, records: Sequence[Record]) -> None:
        self._write("arrived", records)

    def compact(self, span: Span) -> None:
        arrived = f"{self.folder}/arrived/"
        paths = [
            path for path, held in list(self._spans.items()) if span.covers(held) and path.startswith(arrived)
        ]
        if len(paths) < COMPACT_FROM:
            return
        try:
            records = sorted(self._records(paths, light=False), key=_digest)
        except Missing:  # another compactor got there first
            return
        self._write("compacted", records)
        self._place.delete(paths)
        for path in paths:
            self._spans.pop(path, None)

    def _records(self, paths: list[str], light: bool) -> Iterator[Record]:
        with ThreadPoolExecutor(_DOWNLOADS) as threads:
            for start in range(0, len(paths), _DOWNLOADS):
                batch = paths[start : start + _DOWNLOADS]
                for path, content in zip(batch, threads.map(self._place.get, batch), strict=True):
                    try:
                        yield from self._table.decode(content, f"{self._place.uri}/{path}", light=light)
                    except Damaged:
                        if not self._table.expendable:
                            raise

    def _write(self, part: str, records: Sequence[Record]) -> None:
        if not records:
            return
        span = Span(bucket_of(min(map(_digest, records))), bucket_of(max(map(_digest, records))))
        # No other writer can pick this name, so the write replaces nothing.
        path = f"{self.folder}/{part}/{span.first:03x}-{span.last:03x}-{uuid.uuid4().hex}.parquet"
        self._place.put(path, self._table.encode(records))
        self._spans[path] = span
