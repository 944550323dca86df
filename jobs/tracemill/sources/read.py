"""Reads any source's rows."""

from collections.abc import Iterator

import msgspec
import pyarrow.parquet as pq

from tracemill.sources.base import Reading, Row, Source
from tracemill.sources.patterns import matches


def read_rows(source: Source, reading: Reading) -> Iterator[Row]:
    """The source's rows as they are stored, in a stable order."""
    field = f"{reading.field}.uri"
    for match in matches(source.uri or "", reading.folder, field):
        with match.on_disk(field) as path:
            if match.name.endswith(".parquet"):
                rows = (row for batch in pq.ParquetFile(path).iter_batches(64) for row in batch.to_pylist())
            else:
                rows = (msgspec.json.decode(line) for line in path.read_bytes().splitlines() if line.strip())
            for number, values in enumerate(rows, 1):
                yield Row(values | match.columns, match.uri, number)
