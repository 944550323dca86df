"""A PDF's text, with what is set in Sinhala's legacy FM fonts turned into Unicode."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium
from pandukabhaya import Converter

from tracemill.core.text import one_line
from tracemill.sources.file import Records, SourceFile
from tracemill.sources.passages import Pieces, passages_of
from tracemill.sources.pdf_clusters import true_characters

# FMAbhaya, FM-Bindumathi, ABCDEF+FMMalithi. A subset's random tag may itself begin with FM.
_FM_FONT = re.compile(rb"(?:[A-Z]{6}\+)?(?![A-Z]{6}\+)(?i:FM)(?!ono)")
_SINHALA = re.compile("[\u0d80-\u0dff]")
# A font that calls itself symbolic gives its codes from U+F000 up.
_FROM_SYMBOLS = {0xF000 + code: bytes([code]).decode("cp1252", "ignore") for code in range(32, 256)}
_LINE_END_HYPHEN = "\x02"  # PDFium's mark for it
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)


def read(file: SourceFile) -> Records:
    return passages_of(file, _pages(file))


def _pages(file: SourceFile) -> Pieces:
    try:
        document = pdfium.PdfDocument(file.path)
    except pdfium.PdfiumError as error:
        file.skip("it is encrypted" if error.err_code in _LOCKED else "it is damaged, or not a PDF")
        return
    unread = []
    with closing(document):
        total = len(document)
        for number in range(1, total + 1):
            text = _page_text(document, number)
            if text is None:
                unread.append(number)
            else:
                yield number, text
    if len(unread) == total:
        file.skip("it has no text, and may be a scan")
    elif unread:
        pages = one_line(", ".join(map(str, unread)), 80)
        file.skip(f"{len(unread)} of {total} pages have no text, and may be scans: {pages}")


def _page_text(document: Any, number: int) -> str | None:
    """None if the page shows something, yet has no words: a scanner may stamp a number on it."""
    try:
        with closing(document[number - 1]) as page, closing(page.get_textpage()) as characters:
            text = "".join(_spans(page, characters.raw))
            text = text.replace("\r\n", "\n").replace(_LINE_END_HYPHEN, "-\n")
            if any(map(str.isalpha, text)):
                return text.strip() + "\n"
            drawn = (part.type != pdfium.raw.FPDF_PAGEOBJ_TEXT for part in page.get_objects())
            return None if any(drawn) else text.strip() and text.strip() + "\n"
    except pdfium.PdfiumError:
        return None


def _spans(page: Any, characters: Any) -> Iterator[str]:
    for legacy, run in groupby(_characters(page, characters), key=lambda each: each[0]):
        # PDFium gives a character outside the basic plane in two halves.
        halves = "".join(character for _, character in run).encode("utf-16", "surrogatepass")
        text = halves.decode("utf-16", "surrogatepass")
        # Some PDFs already map an FM font to Unicode.
        yield from_fm(text.translate(_FROM_SYMBOLS)) if legacy and not _SINHALA.search(text) else text


def _characters(page: Any, characters: Any) -> Iterator[tuple[bool, str]]:
    """Each with whether its font is an FM one. The spaces and line ends that PDFium infers have no font."""
    name, legacy = ctypes.create_string_buffer(256), False
    for index in true_characters(page, characters):
        if 0 < pdfium.raw.FPDFText_GetFontInfo(characters, index, name, len(name), None) <= len(name):
            legacy = bool(_FM_FONT.match(name.value))
        code = pdfium.raw.FPDFText_GetUnicode(characters, index)
        yield legacy, chr(code) if 0 < code <= 0x10FFFF else "\ufffd"


def from_fm(text: str) -> str:
    return str(_converter().convert(text))


@cache
def _converter() -> Any:
    return Converter("fm_abhaya")
