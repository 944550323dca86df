"""What makes two prompts the same, for `duplicate` and `overlap`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tracemill.core.records import Blob
from tracemill.core.text import normalised
from tracemill.rules.base import as_text

_OPTION = re.compile(r"\s*\(?(?:[A-Ja-j]|\d{1,2})[.)]\s+(.*)")


def comparable(value: Any) -> str:
    """The same text whatever the case, the spacing and the order of options, in a list or on labelled lines."""
    if isinstance(value, Blob):
        return value.digest
    if isinstance(value, list):
        return " \x1f ".join(sorted(map(comparable, value)))
    lines, options = [], []
    for line in as_text(value).splitlines():
        if option := _OPTION.fullmatch(line):
            options.append(normalised(option[1]))
        else:
            lines.append(line)
    return " \x1f ".join([normalised(" ".join(lines)), *sorted(options)])


def comparable_columns(row: Mapping[str, Any], columns: Sequence[str]) -> list[str]:
    return [comparable(row.get(column)) for column in columns]
