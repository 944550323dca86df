"""Records on local disk that can be read back in any order, so that sorting needs little memory."""

import os
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def append(self, record: bytes) -> None:
        self._file.write(record)
        self._offsets.append(self.size + len(record))

    def __getitem__(self, index: int) -> bytes:
        self._file.flush()
        start = self._offsets[index]
        return os.pread(self._file.fileno(), self._offsets[index + 1] - start, start)


@contextmanager
def open_spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile(buffering=2**20) as file:
        yield Spool(file)
