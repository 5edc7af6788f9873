"""What a model must be shown of a schema: its keys, listed values, alternatives and descriptions."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from maskdecode.schema.read.references import References, Unresolved
from maskdecode.spec.pointers import pointer_to

Schema = dict[str, Any]

UNIONS = ("anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")

# How a path goes on into each keyword that holds schemas. {} is a key or an index.
_IN_MAPS = {"properties": ".{}", "patternProperties": "./{}/", "dependentSchemas": " (with {})"}
_IN_LISTS = {"prefixItems": "[{}]", "items": "[{}]", "allOf": ""} | dict.fromkeys(UNIONS, " (form {})")
_ALONE = {"items": "[]", "additionalItems": "[]", "additionalProperties": ".*", "unevaluatedProperties": ".*"}
_ALONE |= {"unevaluatedItems": "[]"}
_ALONE |= {keyword: f" ({keyword})" for keyword in ("propertyNames", "contains", "not", "if", "then", "else")}

_MOST_COPIED = 20_000  # characters, past which a reference that was written out once is only named
_SUBSCHEMA_CHARACTERS = 40  # about what one takes beside its texts


class SchemaPlace(NamedTuple):
    """A subschema, and the way to it."""

    schema: Any
    path: str  # for a model to read, as in `stops[].city`
    pointer: str = ""
    parent: Any = None
    keyword: str = ""  # of the parent
    step: Any = None  # the key or index within that keyword


def places(root: Any) -> Iterator[SchemaPlace]:
    """Each subschema that the root leads to, once, with parents first."""
    references = References(root, draft=2020)
    pending, seen = [SchemaPlace(root, "")], set()
    while pending:
        place = pending.pop()
        if place.pointer not in seen:
            seen.add(place.pointer)
            yield place
            pending += reversed([*_children(place), *filter(None, [_target(place, references)])])


def _children(place: SchemaPlace) -> Iterator[SchemaPlace]:
    def child(schema: Any, way: str, keyword: str, *step: Any) -> SchemaPlace:
        below = place.pointer + pointer_to([keyword, *step])
        return SchemaPlace(schema, place.path + way.format(*step), below, place.schema, keyword, *step)

    for keyword, value in place.schema.items() if isinstance(place.schema, dict) else ():
        if keyword in _IN_MAPS and isinstance(value, dict):
            yield from (child(each, _IN_MAPS[keyword], keyword, key) for key, each in value.items())
        elif keyword in _IN_LISTS and isinstance(value, list):
            yield from (child(each, _IN_LISTS[keyword], keyword, index) for index, each in enumerate(value))
        elif keyword in _ALONE and isinstance(value, dict):
            yield child(value, _ALONE[keyword], keyword)


def _target(place: SchemaPlace, references: References) -> SchemaPlace | None:
    if isinstance(place.schema, dict) and isinstance(reference := place.schema.get("$ref"), str):
        with suppress(Unresolved):
            target, where = references.resolve(reference, place.pointer, dynamic=False)
            return SchemaPlace(target, place.path, where)
    return None


def label(place: SchemaPlace) -> str:
    return place.path.removeprefix(".") if place.path.startswith(".") else f"arguments{place.path}"


def note(place: SchemaPlace, hidden: set[str]) -> str:
    """A line that tells what a template hides there: some keywords, or with "", the place itself."""
    schema = place.schema if isinstance(place.schema, dict) else {}
    nested = {child.keyword for child in _children(place)}
    own = schema.keys() - (nested - hidden) - {"description", "title", "$schema", *DEFINITIONS}
    if "" in hidden and _names_only_its_keys(schema):
        own -= {"required"}  # the line of each key says so
    told = {keyword: schema[keyword] for keyword in schema if keyword in own and hidden & {"", keyword}}
    is_required = "" in hidden and place.keyword == "properties" and place.step in required(place.parent)
    parts = [f"- {label(place)}{' (required)' if is_required else ''}:"]
    if told:
        parts.append(json.dumps(told, ensure_ascii=False))
    if hidden & {"", "description"} and schema.get("description"):
        parts.append(str(schema["description"]))
    return " ".join(parts).removesuffix(":" if len(parts) == 1 else "")


def required(schema: Schema) -> list[Any]:
    keys = schema.get("required")
    return keys if isinstance(keys, list) else []


def _names_only_its_keys(schema: Schema) -> bool:
    keys = schema.get("properties")
    return all(isinstance(keys, dict) and isinstance(key, str) and key in keys for key in required(schema))


def needs_showing(schema: Schema) -> list[str]:
    """Those of its own keywords, beside the ones that hold subschemas."""
    kinds = {"description": str, "$ref": str, "enum": list, "const": object, "pattern": str}
    kinds |= dict.fromkeys(("patternProperties", "dependentRequired", "dependencies"), dict)
    keywords = [key for key, kind in kinds.items() if key in schema and isinstance(schema[key], kind)]
    keywords = [key for key in keywords if schema[key] or key == "const"]
    return keywords if _names_only_its_keys(schema) else [*keywords, "required"]


def needs_its_definitions(root: Any) -> bool:
    """Whether it says something through their names, which no copy without references can."""
    found = [place for place in places(root) if isinstance(place.schema, dict)]
    listed = [place.step for place in found if place.schema.keys() & {"enum", "const"}]
    for place in found:
        tag = place.schema.get("discriminator")
        key = tag.get("propertyName") if isinstance(tag, dict) else tag
        if (key and key not in listed) or place.schema.keys() & {"$dynamicRef", "$recursiveRef"}:
            return True
    return False


def simplified(root: Any) -> Schema:
    """The same in the few keywords that all templates know: with no references, and few unions."""
    return _Simplifier(root).copy(SchemaPlace(root, ""))


class _Simplifier:
    def __init__(self, root: Any) -> None:
        self._references = References(root, draft=2020)
        self._first: dict[str, SchemaPlace] = {}  # where each subschema was first written, by its pointer
        self._open: set[str] = set()
        self._copied = 0

    def copy(self, place: SchemaPlace) -> Schema:
        if not isinstance(place.schema, dict):
            return {} if place.schema else {"not": {}}
        is_repeated = place.pointer in self._first
        first = self._first.setdefault(place.pointer, place)
        if is_repeated:
            texts = (place.schema.get(keyword, "") for keyword in ("description", "enum", "const", "default"))
            self._copied += _SUBSCHEMA_CHARACTERS + sum(len(str(text)) for text in texts)
        is_target = place.parent is None
        if place.pointer in self._open or (is_repeated and is_target and self._copied > _MOST_COPIED):
            kind = {"type": place.schema["type"]} if "type" in place.schema else {}
            return kind | {"description": f"Of the same form as `{label(first)}`."}

        self._open.add(place.pointer)
        schema = {key: value for key, value in place.schema.items() if key not in DEFINITIONS}
        for child in _children(place):
            if child.step is None:
                schema[child.keyword] = self.copy(child)
                continue
            if schema[child.keyword] is place.schema[child.keyword]:
                schema[child.keyword] = schema[child.keyword].copy()
            schema[child.keyword][child.step] = self.copy(child)
        if target := _target(place, self._references):
            del schema["$ref"]
            schema = _merged(schema, self.copy(target))
        self._open.remove(place.pointer)
        return _typed(_without_unions(schema))


def _merged(outer: Schema, inner: Schema) -> Schema:
    """One schema that says what both do."""
    merged = inner | outer
    if "description" in outer and "description" in inner and outer["description"] != inner["description"]:
        merged["description"] = f"{outer['description']} {inner['description']}"
    if "required" in outer:
        merged["required"] = [*required(outer), *(k for k in required(inner) if k not in required(outer))]
    own, other = outer.get("properties"), inner.get("properties")
    if isinstance(own, dict) and isinstance(other, dict):
        merged["properties"] = other | own | {k: _merged(own[k], other[k]) for k in own.keys() & other.keys()}
    settled = ("description", "required", "properties", "title", "default")
    if rest := {key: value for key, value in inner.items() if key not in settled and merged[key] != value}:
        earlier = merged.get("allOf")
        merged["allOf"] = [*(earlier if isinstance(earlier, list) else ()), rest]
    return merged


def _without_unions(schema: Schema) -> Schema:
    if isinstance(schema.get("allOf"), list):
        for part in schema.pop("allOf"):
            schema = _merged(schema, part)
    for keyword in UNIONS:
        if not isinstance(forms := schema.get(keyword), list):
            continue
        others = [form for form in forms if form != {"type": "null"}]
        are_lists = all(
            isinstance(form.get("enum"), list) and form.keys() <= {"enum", "type"} for form in others
        )
        if are_lists and len(others) > 1:
            only = _typed({"enum": [value for form in others for value in form["enum"]]})
        elif len(others) == 1:
            only = others[0]
        else:
            continue
        del schema[keyword]
        schema = _merged(schema, only | ({"nullable": True} if len(others) < len(forms) else {}))
    return schema


def _typed(schema: Schema) -> Schema:
    """Templates look for keys, items and values only under a single `type` that has them."""
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    kinds, values = schema.get("type"), schema.get("enum")
    if isinstance(kinds, list) and len(others := [kind for kind in kinds if kind != "null"]) == 1:
        schema |= {"type": others[0]} | ({"nullable": True} if len(kinds) > 1 else {})
    elif kinds is None and isinstance(values, list):
        for kind, name in ((str, "string"), (int, "integer"), (float, "number"), (bool, "boolean")):
            if {type(value) for value in values} == {kind}:
                schema["type"] = name
    elif kinds is None and schema.keys() & {"properties", "items"}:
        schema["type"] = "object" if "properties" in schema else "array"
    if schema.keys() & {"enum", "oneOf"} and not isinstance(schema.get("default", ""), str):
        default = json.dumps(schema.pop("default"), ensure_ascii=False)  # gpt-oss's takes it for a string
        schema["description"] = f"{schema.get('description') or ''} (default: {default})".lstrip()
    return schema
