"""One file of a source, as its reader sees it."""

import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracemill.core import limits
from tracemill.core.errors import ManifestError
from tracemill.core.text import repaired
from tracemill.sources.base import Reading, Source

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line, row or page

# A compressed file may unpack to this much, and to so many times its size on top.
UNPACKED_BYTES = 256 * limits.MIB
UNPACKED_RATIO = 200
TOO_LONG = f"the row is over {limits.ROW_BYTES:,} bytes"


@dataclass(frozen=True)
class SourceFile:
    path: Path  # on this machine
    uri: str  # where it came from
    name: str  # without the folders that the manifest spells out, so that it may be published
    source: Source
    reading: Reading

    def error(self, problem: str, place: str | None = None) -> ManifestError:
        """`problem` never quotes the file, nor a library's message that might: rows can be restricted."""
        where = f"{self.uri}, {place}" if place else self.uri
        return ManifestError(repaired(f"{self.reading.field}: {where}: {problem}"))

    def skip(self, cause: str) -> None:
        self.reading.skipped.setdefault(repaired(self.name), cause)

    @property
    def most_unpacked(self) -> int:
        return UNPACKED_BYTES + UNPACKED_RATIO * self.path.stat().st_size

    def check_unpacked(self, size: int) -> None:
        if size > UNPACKED_BYTES and size > self.most_unpacked:
            raise self.error(f"it unpacks to over {UNPACKED_RATIO} times its size; store it uncompressed")

    def check_archive(self, members: Iterable[zipfile.ZipInfo]) -> None:
        """The declared sizes can be trusted, as `zipfile` reads no further."""
        self.check_unpacked(sum(member.file_size for member in members))
