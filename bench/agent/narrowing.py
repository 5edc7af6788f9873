"""Ways to narrow a tool's schema around one call: some forbid that call, and others only just allow it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from maskdecode import Call

KINDS = ("range", "enum", "length or pattern", "required key", "removed key")


class Narrowing(NamedTuple):
    kind: str
    key: str  # the argument that it concerns
    parameters: dict[str, Any]


def forbidding(call: Call, parameters: dict[str, Any]) -> Iterator[Narrowing]:
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    for key, schema in properties.items():
        if key not in call.arguments:
            yield Narrowing("required key", key, parameters | {"required": [*required, key]})
            continue
        if key not in required:
            others = {other: each for other, each in properties.items() if other != key}
            closed = {"properties": others, "additionalProperties": False}
            yield Narrowing("removed key", key, parameters | closed)
        for kind, narrower in _against(call.arguments[key], schema):
            yield Narrowing(kind, key, parameters | {"properties": properties | {key: narrower}})


def allowing(call: Call, parameters: dict[str, Any]) -> dict[str, Any]:
    """Each argument is required, and hemmed in by bounds or near misses."""
    properties = dict(parameters.get("properties", {}))
    for key, value in call.arguments.items():
        if isinstance(value, str):
            properties[key] = {"enum": [value, *_near_misses(value)]}
        elif type(value) in (int, float):
            properties[key] = properties[key] | {"minimum": value - 1, "maximum": value}
        elif isinstance(value, list):
            properties[key] = properties[key] | {"minItems": len(value), "maxItems": len(value)}
    return parameters | {"properties": properties, "required": list(call.arguments)}


def _against(value: Any, schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, bool):
        yield "enum", {"enum": [not value]}
    elif isinstance(value, int | float):
        kind = {"type": "integer" if isinstance(value, int) else "number"}
        yield "range", kind | {"minimum": -1000 - abs(int(value)), "maximum": math.ceil(value * 0.4) - 1}
        yield (
            "range",
            kind | {"minimum": math.floor(abs(value)) * 2 + 1, "maximum": abs(int(value)) * 20 + 100},
        )
    elif isinstance(value, str):
        yield "enum", {"enum": _near_misses(value)}
        if len(value) > 1:
            yield "length or pattern", {"type": "string", "maxLength": len(value) * 2 // 3}
        if not value.isalpha() and value:
            yield "length or pattern", {"type": "string", "pattern": "^[A-Za-z]{1,12}$"}
    elif isinstance(value, list) and value:
        yield "length or pattern", schema | {"minItems": 0, "maxItems": len(value) - 1}


def _near_misses(text: str) -> list[str]:
    return [miss for miss in (text[: len(text) // 2] + "_old", text + " 2", "other") if miss != text]
