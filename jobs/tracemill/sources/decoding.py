"""A file's text, whatever its compression, encoding and line ends."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TextIO

from xopen import xopen

from tracemill.core import limits
from tracemill.core.logs import log
from tracemill.sources.file import TOO_LONG, SourceFile

# A row may hold an image as a data URL, which does not count towards its size.
LONGEST_ROW = limits.ROW_BYTES + limits.IMAGE_BYTES * 4 // 3
_SAMPLE_BYTES = 2**16
# With fewer different accented letters than this, chardet often takes Western text for Central European.
_TELLING_BYTES = 5
_LEAST_CONFIDENCE = 0.05


class _Unpacked(io.RawIOBase):
    """A file's bytes after any compression is undone, up to the limit."""

    def __init__(self, file: SourceFile, stream: IO[bytes]) -> None:
        self._file, self._stream, self._size = file, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            block = self._stream.read(len(buffer))
        except Exception:  # each of xopen's back ends has errors of its own
            raise self._file.error("it is cut short or damaged") from None
        self._size += len(block)
        self._file.check_unpacked(self._size)
        buffer[: len(block)] = block
        return len(block)


@contextmanager
def _open_bytes(file: SourceFile) -> Iterator[io.BufferedReader]:
    # Given no name, xopen goes by the content: a download is often unpacked and keeps its `.gz`.
    with (
        file.path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as packed,
        xopen(packed, "rb", threads=0) as stream,
    ):
        yield io.BufferedReader(_Unpacked(file, stream), limits.MIB)


@contextmanager
def open_text(file: SourceFile) -> Iterator[TextIO]:
    """Every line ends in `\\n`. Half a surrogate pair comes through, to be repaired and counted later."""
    encoding = file.source.encoding or _encoding(file)
    try:
        with _open_bytes(file) as stream:
            yield io.TextIOWrapper(stream, encoding, "surrogatepass")
    except UnicodeError:
        problem = f"it is not {encoding.removesuffix('-sig')} text; repair it, or set encoding"
        raise file.error(problem, f"line {_undecodable_line(file, encoding)}") from None


def check_length(file: SourceFile, row: str, line: int) -> None:
    if len(row) >= LONGEST_ROW or (len(row) > limits.ROW_BYTES and "data:image" not in row):
        raise file.error(TOO_LONG, f"line {line}")


def _encoding(file: SourceFile) -> str:
    with _open_bytes(file) as stream:
        block = stream.read(_SAMPLE_BYTES)
        if (marked := json.detect_encoding(block)) != "utf-8":  # by a byte order mark, or UTF-16's zeros
            return marked
        while block and block.isascii():  # the first accent may come late
            block = stream.read(_SAMPLE_BYTES)
        sample = block + stream.read(_SAMPLE_BYTES)
    text = sample.decode(errors="replace")
    invalid = text.count("\ufffd") - sample.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # UTF-8 with a few bad bytes is damaged. Taken for a code page, all of it would be garbled.
    return "utf-8" if valid >= invalid else _code_page(file, sample)


def _code_page(file: SourceFile, sample: bytes) -> str:
    import chardet

    telling = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    found = chardet.detect(telling, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    guess = found["encoding"] or "cp1252"
    if telling.decode(guess, "replace") == telling.decode("cp1252", "replace"):
        guess = "cp1252"
    elif len(set(telling).difference(range(128))) < _TELLING_BYTES or found["confidence"] < _LEAST_CONFIDENCE:
        raise file.error(
            f"it is not UTF-8, and might be cp1252 or {guess}; set encoding, or save it as UTF-8"
        )
    log.warning("a file is not UTF-8; set encoding if this guess is wrong", file=file.uri, guess=guess)
    return guess


def _undecodable_line(file: SourceFile, encoding: str) -> int:
    line = 1
    with _open_bytes(file) as stream, suppress(UnicodeError):
        text = io.TextIOWrapper(stream, encoding, "replace")
        while block := text.read(_SAMPLE_BYTES):
            before, bad, _ = block.partition("\ufffd")
            line += before.count("\n")
            if bad:
                break
    return line
