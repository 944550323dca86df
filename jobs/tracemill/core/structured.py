"""Reads an answer that should be JSON."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from tracemill.core import limits
from tracemill.core.json_schema import Schema

# Teachers that cannot be held to a schema often fence their JSON.
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def parse_answer(answer: str) -> Any:
    fenced = _FENCED.fullmatch(answer.strip())
    return msgspec.json.decode(fenced[1] if fenced else answer)


def schema_check(schema: Schema) -> Callable[[str], bool]:
    from jsonschema.validators import validator_for

    validator = validator_for(schema)(schema)

    def fits(answer: str) -> bool:
        try:
            value = parse_answer(answer)
            return isinstance(value, dict) and _depth(value) <= limits.ROW_DEPTH and validator.is_valid(value)
        except (msgspec.DecodeError, RecursionError):
            return False

    return fits


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)
