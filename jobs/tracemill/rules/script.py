from collections.abc import Sequence
from functools import cache
from typing import Annotated

import regex
from pydantic import Field, field_validator

from tracemill.core.model import Share
from tracemill.rules.base import Bounds, TextRule, where

_ASCII = bytes(range(128))
_GROUPS = {"cjk": ("Han", "Hiragana", "Katakana", "Hangul")}


@cache
def _runs(name: str) -> regex.Pattern[str]:
    scripts = "".join(rf"\p{{Script={script}}}" for script in _GROUPS.get(name.lower(), (name,)))
    return regex.compile(f"[{scripts}]+")


@cache
def _bytes_outside(name: str) -> bytes:
    """Every byte of UTF-8 but the script's ASCII characters. Empty if it has none."""
    inside = "".join(_runs(name).findall(_ASCII.decode())).encode()
    return bytes(range(256)).translate(None, inside) if inside else b""


class Script(TextRule):
    """The share of all characters that are in a Unicode script."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z_]+$", max_length=40)]
    """A script such as `latin` or `sinhala`, or `cjk` for Han, kana and Hangul."""
    min_share: Share | None = None
    """The least share that passes."""
    max_share: Share | None = None
    """The greatest share that passes."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        try:
            _runs(name)
        except regex.error:
            raise ValueError(f"{name!r} is not a Unicode script, such as latin, han or sinhala") from None
        return name

    @property
    def bounds(self) -> Bounds:
        return self.min_share, self.max_share

    def measure(self, text: str) -> float:
        outside = _bytes_outside(self.name)
        if not text or (text.isascii() and not outside):
            return 0
        # Bytes are counted and deleted far faster than a pattern is matched, and most text is mostly ASCII.
        raw = text.encode(errors="replace")
        count = len(raw.translate(None, outside)) if outside else 0
        beyond_ascii = raw.translate(None, _ASCII).decode()
        return (count + sum(map(len, _runs(self.name).findall(beyond_ascii)))) / len(text)

    def describe(self, parts: Sequence[str]) -> str:
        return f"{self.outside(lambda share: f'{100 * share:g}%')} {self.name} characters in {where(parts)}"
