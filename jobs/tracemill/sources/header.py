"""Finds a table's header by the columns that the manifest names, and makes records of the rows below."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from tracemill.sources.file import Records, SourceFile

SEARCHED_ROWS = 50
_SPACING = re.compile(r"[\s_\-\ufeff\u200b]+")


def find_header(rows: Sequence[Sequence[str]], wanted: frozenset[str]) -> tuple[int, int]:
    """The index of the first row that has the most wanted names, and how many it has."""
    names = set(map(_folded, wanted)) - {""}
    scores = [len(names & set(map(_folded, row))) if any(map(str.strip, row)) else -1 for row in rows]
    best = max(scores, default=-1)
    return scores.index(best) if scores else 0, best


def records(
    file: SourceFile, rows: Iterator[tuple[int, list[str]]], unit: str, *, ragged: bool = False
) -> Records:
    """`rows` begin with the header, and their numbers count `unit`s. `ragged` rows may have any length."""
    number, header = next(rows, (0, []))
    names = _names(file, header, f"{unit} {number}")
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell.strip()]
    needed = max((count for count, name in enumerate(names, 1) if name in file.reading.wanted), default=0)
    for number, cells in rows:
        # Files that were joined end to end repeat their header.
        if not any(map(str.strip, cells)) or (cells == header and len(header) > 1):
            continue
        # A bare separator or line break in a cell would otherwise pass for a shorter prompt.
        if not ragged and (len(cells) < needed or any(map(str.strip, cells[len(names) :]))):
            problem = f"the header has {len(names)} cells and this row {len(cells)}; a cell may need quotes"
            raise file.error(problem, f"{unit} {number}")
        values = dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False))
        for name in unnamed:
            if not values[name]:
                del values[name]
        for position, cell in enumerate(cells[len(names) :], len(names) + 1):
            if cell.strip():
                values.setdefault(f"column_{position}", cell)
        yield number, values


def _names(file: SourceFile, header: Iterable[str], place: str) -> list[str]:
    written, wanted = [cell.strip().strip("\ufeff") for cell in header], file.reading.wanted
    spellings = {_folded(name): name for name in sorted(wanted.difference(written))}
    names: dict[str, None] = {}
    for position, cell in enumerate(written, 1):
        name = cell if cell in wanted or not cell else spellings.get(_folded(cell), cell)
        if name in names and name in wanted:
            raise file.error(f"two columns are called {name}", place)
        while not name or name in names:
            name = f"{name or 'column'}_{position}"
        names[name] = None
    return list(names)


def _folded(name: str) -> str:
    return _SPACING.sub("", unicodedata.normalize("NFC", name).casefold())
