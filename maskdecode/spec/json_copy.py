"""A private copy of a schema, made of plain JSON values and within the limits."""

import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from maskdecode.errors import LimitError, ToolError

MAX_SCHEMA_VALUES = 500_000
MAX_SCHEMA_DEPTH = 256

_ARRAYS = (list, tuple)
_CONTAINERS = (dict, *_ARRAYS, Mapping)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def json_copy(schema: Any, where: str) -> Any:
    """Not `json.dumps`, which never returns from a small structure that shares its parts exponentially."""
    room = MAX_SCHEMA_VALUES

    def copy(value: Any, depth: int) -> Any:
        nonlocal room
        if not isinstance(value, _CONTAINERS):
            return _json_scalar(value, where)
        room -= len(value)
        if room < 0:
            raise LimitError(f"The schema of {where} has over {MAX_SCHEMA_VALUES:,} values. Simplify it.")
        if depth > MAX_SCHEMA_DEPTH:
            raise LimitError(
                f"The schema of {where} is nested over {MAX_SCHEMA_DEPTH} deep, or contains itself. "
                "Write recursion with $ref."
            )
        if isinstance(value, _ARRAYS):
            return [item if type(item) in _SCALARS else copy(item, depth + 1) for item in value]
        members = {}
        for key, item in value.items():
            if not isinstance(key, str):
                raise ToolError(f"The schema of {where} has the key {key!r:.60}. JSON keys are strings.")
            members[str.__str__(key)] = item if type(item) in _SCALARS else copy(item, depth + 1)
        return members

    return copy(schema, 1)


def _json_scalar(value: Any, where: str) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Decimal) and value.is_finite() and math.isfinite(value):
        return int(value) if value == value.to_integral_value() else float(value)
    for kind, plain in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return plain(value)
    raise ToolError(f"The schema of {where} holds {value!r:.60}, which is not JSON. Use JSON values.")
