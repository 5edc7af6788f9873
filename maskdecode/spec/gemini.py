"""Gemini's declarations, whose schemas are protocol buffers and spell some keywords their own way."""

from collections.abc import Mapping
from typing import Any

from maskdecode.errors import ToolError
from maskdecode.spec.json_copy import json_copy

DECLARATIONS_KEYS = ("functionDeclarations", "function_declarations")

_COUNTS = {
    f"{end}_{counted}": f"{end}{counted.title()}"
    for end in ("min", "max")
    for counted in ("items", "length", "properties")
}
_KEYWORDS = _COUNTS | {
    "additional_properties": "additionalProperties",
    "any_of": "anyOf",
    "defs": "$defs",
    "ref": "$ref",
}


def declarations_in(group: Mapping[str, Any]) -> list[Any]:
    """The functions of one of Gemini's `Tool`s, which may also switch built-in tools on."""
    declarations: list[Any] = []
    for key, value in group.items():
        if value is None:
            continue
        if key not in DECLARATIONS_KEYS:
            raise ToolError(
                f"{key!r} stands beside Gemini's function declarations. Only those can be masked."
            )
        if not isinstance(value, list | tuple):
            raise ToolError(f"{key!r} is of type {type(value).__name__}. Give a list of declarations.")
        declarations += map(_with_json_schema, value)
    return declarations


def as_json_schema(schema: Any) -> Any:
    """`schema` is plain JSON. Type names in capitals and `nullable` stay: the mask reads them."""
    if not isinstance(schema, dict):
        return schema
    written = {_KEYWORDS.get(key, key): value for key, value in schema.items() if value is not None}
    for keyword, value in written.items():
        if keyword in ("items", "additionalProperties"):
            written[keyword] = as_json_schema(value)
        elif keyword == "anyOf" and isinstance(value, list):
            written[keyword] = list(map(as_json_schema, value))
        elif keyword in ("properties", "$defs") and isinstance(value, dict):
            written[keyword] = {name: as_json_schema(item) for name, item in value.items()}
        elif keyword == "$ref" and isinstance(value, str):
            written[keyword] = value.replace("#/defs/", "#/$defs/")
        elif keyword in _COUNTS.values() and isinstance(value, str) and value.isdecimal() and len(value) < 20:
            written[keyword] = int(value)  # a 64-bit integer is sent as a string
    return written


def _with_json_schema(declaration: Any) -> Any:
    if not isinstance(declaration, Mapping) or not isinstance(declaration.get("parameters"), Mapping):
        return declaration
    schema = json_copy(declaration["parameters"], f"the declaration {declaration.get('name')!r:.60}")
    return {**declaration, "parameters": as_json_schema(schema)}
