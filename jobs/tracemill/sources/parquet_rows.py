"""Parquet, a few rows at a time however large its row groups are."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracemill.core import limits
from tracemill.sources.file import Records, SourceFile

_BATCH_ROWS = 128
_BATCH_BYTES = 4 * limits.MIB


def read(file: SourceFile) -> Records:
    number = 0
    try:
        # By default a whole row group is fetched before its first row is decoded.
        with pq.ParquetFile(file.path, buffer_size=limits.MIB, pre_buffer=False) as parquet:
            groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
            file.check_unpacked(sum(group.total_byte_size for group in groups))
            for index, group in enumerate(groups):
                for batch in parquet.iter_batches(_batch_rows(group), [index], use_threads=False):
                    for values in batch.to_pylist(maps_as_pydicts="lossy"):
                        number += 1
                        yield number, values
    except (pa.ArrowException, OSError, ValueError, OverflowError):
        place = f"after row {number}" if number else None
        raise file.error("it is cut short, damaged or not Parquet", place) from None


def _batch_rows(group: Any) -> int:
    fitting: int = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    return max(1, min(_BATCH_ROWS, fitting))
