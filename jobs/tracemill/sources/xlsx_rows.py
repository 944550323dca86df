"""Excel workbooks. Every cell is text, as it would be in the sheet's CSV export."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from tracemill.core.errors import TracemillError
from tracemill.core.text import one_line
from tracemill.sources.file import Records, SourceFile
from tracemill.sources.header import SEARCHED_ROWS, find_header, records

_FIXED_DIGITS = re.compile(r"(0+)(?:\.(0+))?")  # number formats such as 000 and 0.00


def read(file: SourceFile) -> Records:
    try:
        with zipfile.ZipFile(file.path) as archive:
            file.check_archive(archive.infolist())
        with file.path.open("rb") as stream, closing(_load(stream)) as book:
            sheet, start = _chosen_sheet(file, book.worksheets)
            rows = islice(enumerate(_rows(sheet), 1), start, None)
            yield from records(file, rows, "row", ragged=True)
    except TracemillError:
        raise
    except Exception:  # openpyxl passes on whatever its zip and XML parsers raise
        raise file.error("it is damaged, has a password or is not an xlsx workbook") from None


def _load(stream: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
        return openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)


def _chosen_sheet(file: SourceFile, sheets: list[Any]) -> tuple[Any, int]:
    """The sheet that has the manifest's columns, and the index of its header."""
    name = file.source.sheet
    open_to = [each for each in sheets if (each.title == name if name else each.sheet_state == "visible")]
    if not open_to:
        raise file.error(f"it has no sheet {name}, only {_titles(sheets)}")
    headers = {
        sheet: find_header(list(islice(_rows(sheet), SEARCHED_ROWS)), file.reading.wanted)
        for sheet in open_to
    }
    most = max(score for _, score in headers.values())
    best = [sheet for sheet, (_, score) in headers.items() if score == most]
    if len(best) > 1 and most > 0:
        raise file.error(f"the sheets {_titles(best)} all have the columns; set sheet to one of them")
    return best[0], headers[best[0]][0]


def _titles(sheets: list[Any]) -> str:
    return one_line(", ".join(sheet.title for sheet in sheets))


def _rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some writers declare too few rows
    return ([_shown(cell) for cell in row] for row in sheet.iter_rows())


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if fixed := _FIXED_DIGITS.fullmatch(cell.number_format):
        padded = f"{value:0{len(fixed[0])}.{len(fixed[2] or '')}f}"
        if float(padded) == value:  # a format may add zeros, but never round an answer
            return padded
    if cell.number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
