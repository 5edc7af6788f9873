"""Refuses the schemas of a choice that would limit nothing. JSON Schema ignores what does not apply."""

from collections.abc import Iterator
from typing import Any

from maskdecode.errors import ChoiceError
from maskdecode.schema.read.dialects import KEYWORDS
from maskdecode.schema.shapes import Array, Literals, Object, Shape, Strings, Text, Value
from maskdecode.spec.patterns import hint

LIMITED_KIND = {
    keyword: kind
    for kind, keywords in {
        "numbers": "exclusiveMaximum exclusiveMinimum maximum minimum multipleOf",
        "strings": "format maxLength minLength pattern",
        "arrays": "contains items maxItems minItems prefixItems uniqueItems",
        "objects": "additionalProperties maxProperties minProperties properties propertyNames required",
    }.items()
    for keyword in keywords.split()
}

_ANNOTATIONS = frozenset({"$comment", "default", "description", "examples", "title"})
_IN_DOCUMENTS = ("$", "x-", "content", "definitions", "deprecated", "readOnly", "writeOnly")
_HOLD_NAMED_SCHEMAS = frozenset({"dependentSchemas", "patternProperties", "properties"})
_HOLD_DATA = _ANNOTATIONS | {"const", "dependencies", "dependentRequired", "enum"}


def refuse_unknown_keywords(place: str, schema: dict[str, Any]) -> None:
    """A misspelt limit, or a dict of values."""
    for keyword in _keywords_within(schema):
        if keyword not in KEYWORDS and keyword not in _ANNOTATIONS:
            raise ChoiceError(
                f"The values for {place} are a dict, which is read as a JSON Schema, but {keyword!r} is no "
                f"keyword.{hint(keyword, KEYWORDS) or ' To allow its keys, pass list(...).'}"
            )


def refuse_other_kinds(place: str, values: list[Value], schema: dict[str, Any]) -> None:
    """Such as a maximum for a string, or a pattern for an array of strings."""
    keywords, kinds = sorted(schema.keys() - _ANNOTATIONS), kinds_of(values)
    if keywords and all(key in LIMITED_KIND and LIMITED_KIND[key] not in kinds for key in keywords):
        hint = ' For the items of an array, write {"items": {...}}.' if "arrays" in kinds else ""
        raise ChoiceError(
            f"The values for {place} would narrow nothing: {keywords[0]!r} limits "
            f"{LIMITED_KIND[keywords[0]]}, and none can stand there.{hint}"
        )


def refuse_non_schema(answer: Any) -> None:
    """A sample of the answer, or an API's `response_format` around its schema."""
    if not isinstance(answer, dict):
        return
    strays = [
        key for key in answer if key not in KEYWORDS | _ANNOTATIONS and not key.startswith(_IN_DOCUMENTS)
    ]
    if strays and (KEYWORDS.isdisjoint(answer) or answer.get("type") == "json_schema"):
        raise ChoiceError(
            f"The answer's {strays[0]!r} is no JSON Schema keyword, so any value would pass. Give the schema "
            'itself, such as {"type": "object", "properties": {...}}, with nothing around it.'
        )


def kinds_of(values: list[Value]) -> set[str]:
    return {_kind(shape) for value in values for shape in value.shapes}


def _kind(shape: Shape) -> str:
    match shape:
        case Strings() | Text():
            return "strings"
        case Array():
            return "arrays"
        case Object():
            return "objects"
        case Literals() if shape.spellings <= {"true", "false", "null"}:
            return "constants"
    return "numbers"


def _keywords_within(schema: Any) -> Iterator[str]:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        yield keyword
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            value = list(value.values())
        if keyword not in _HOLD_DATA:
            for child in value if isinstance(value, list) else [value]:
                yield from _keywords_within(child)
