"""Reads an answer that should be JSON."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from tracemill.core import limits
from tracemill.core.json_schema import Schema
from tracemill.core.patterns import matches

# Teachers that cannot be held to a schema often fence their JSON.
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def parse_answer(answer: str) -> Any:
    fenced = _FENCED.fullmatch(answer.strip())
    return msgspec.json.decode(fenced[1] if fenced else answer)


def schema_check(schema: Schema) -> Callable[[str], bool]:
    from jsonschema import ValidationError
    from jsonschema.validators import extend, validator_for

    def pattern(_validator: object, expression: str, value: object, _schema: Schema) -> list[ValidationError]:
        fits = not isinstance(value, str) or matches(expression, value)
        return [] if fits else [ValidationError("no match")]

    # jsonschema's own `pattern` has no time limit.
    validator = extend(validator_for(schema), {"pattern": pattern})(schema)  # type: ignore[no-untyped-call]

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
