"""Reads one tool's definition, from each of the shapes that users have them in."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from maskdecode.errors import LimitError, ToolError
from maskdecode.spec.declared import Declared, read_arguments
from maskdecode.spec.frameworks import reader_for
from maskdecode.spec.gemini import as_json_schema
from maskdecode.spec.grammars import custom_tool
from maskdecode.spec.json_copy import json_copy
from maskdecode.spec.signatures import is_function, unbound

MAX_NAME_LENGTH = 1_024
SEARCH_TOOL = "tool_search"  # OpenAI's has a type and no name

SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_RESULT_SCHEMA_KEYS = frozenset(
    {"outputSchema", "output_schema", "returns", "return"}
    | {"response", "responseJsonSchema", "response_json_schema"}
)
_MISPLACED_KEY = re.compile(r"properties|param\w*|arg(ument)?s|inputs|(args|input|json)?[_-]?schema", re.I)
_OBJECT_KEYWORDS = frozenset(
    {"properties", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
    | {"$schema", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"}
)
_TYPE_NAMES = ("string", "integer", "number", "boolean", "array", "object", "str", "int", "float", "bool")
_UNWRITABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ARRAYS = (list, tuple)
_WAYS_TO_RUN = ("__call__", "func", "fn", "invoke", "run", "_run")


class Definition(NamedTuple):
    """The checked fields of a `Tool`."""

    name: str
    description: str
    parameters: Any
    declared: Declared | None = None
    function: Callable[..., Any] | None = None


def read_definition(entry: Any, where: str) -> Definition:
    fields, function = _fields(entry, where)
    kind = fields.get("type", "function")
    levels = [fields]
    if (inner := "custom" if kind == "custom" and "custom" in fields else "function") in fields:
        fields, function = _fields(fields[inner], where)
        levels.append(fields)
    schemas = [level[key] for level in levels for key in SCHEMA_KEYS if level.get(key) is not None]
    if not schemas and kind not in ("function", "custom", "object", None):
        raise ToolError(
            f"{where} is of type {kind!r} and has no schema. Only function and custom tools can be masked: "
            "leave it out, or describe it as a function."
        )

    name = SEARCH_TOOL if kind == SEARCH_TOOL else checked_name(fields, where)
    where = f"{where} ({name!r})"
    description = fields.get("description")
    if not isinstance(description, str | None):
        raise ToolError(f"The description of {where} must be a string, not {type(description).__name__}.")
    if any(schema != schemas[0] for schema in schemas[1:]):
        raise ToolError(f"{where} has two different schemas for its arguments. Keep one.")
    if not schemas:
        _refuse_hidden_arguments(entry, levels, where)
    if not schemas and kind == "custom":
        description, declared = custom_tool(description or "", fields.get("format"), where)
        return Definition(name, description, json_copy(declared.shown, where), declared)
    schema = schemas[0] if schemas else {"type": "object", "properties": {}}
    if isinstance(schema, type):
        schema = read_arguments(schema, where)
    if isinstance(schema, Declared):
        return Definition(name, description or "", json_copy(schema.shown, where), schema, function)
    return Definition(name, description or "", _checked_schema(schema, where), None, function)


def is_deferred(entry: Any, where: str) -> bool:
    """Both vendors write `defer_loading`. In a chat completion's tool it may stand on either level."""
    if is_model(entry):
        entry = vars(entry) | (getattr(entry, "model_extra", None) or {})
    if not isinstance(entry, Mapping):
        return False
    flag = entry.get("defer_loading")
    if not isinstance(flag, bool | None):
        raise ToolError(f'The "defer_loading" of {where} is {flag!r:.60}. Write true or false.')
    return flag or is_deferred(entry.get("function") or entry.get("custom"), where)


def is_model(value: Any) -> bool:
    """The SDKs of MCP, OpenAI, Anthropic and Gemini all use pydantic."""
    return hasattr(value, "model_dump") and not isinstance(value, type)


def _fields(entry: Any, where: str) -> tuple[Mapping[str, Any], Callable[..., Any] | None]:
    """The definition as a mapping, and the function that runs the tool."""
    if isinstance(entry, Mapping):
        return entry, None
    if reader := reader_for(entry):
        return _framework_fields(reader, entry, where)
    if is_model(entry):
        return vars(entry), None
    if isinstance(entry, type):
        return _python_fields(entry, where), None
    if is_function(entry):
        return _python_fields(entry, where), entry
    raise ToolError(
        f'{where} is {entry!r:.60}, not a tool. Pass {{"name": ..., "parameters": ...}}, a provider\'s or a '
        "framework's definition, a typed function or a pydantic model."
    )


def _framework_fields(reader: Any, entry: Any, where: str) -> tuple[Mapping[str, Any], Any]:
    if isinstance(entry, type):
        raise ToolError(f"{where} is the class {entry.__name__}. Pass an instance of it.")
    where = f"{where} ({getattr(entry, 'name', None)!r:.60})"
    try:
        name, description, parameters, function = reader(entry, where)
    except ToolError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise ToolError(f"The framework of {where} has no JSON Schema for it: {cause}") from error
    return {"name": name, "description": description, "parameters": parameters}, function


def _python_fields(entry: Any, where: str) -> Mapping[str, Any]:
    """A partial has the name and the docstring of its function, unless it was given its own."""
    inner, own = unbound(entry), vars(entry) if isinstance(entry, partial) else {}
    name = own.get("__name__", getattr(inner, "__name__", "<lambda>"))
    if name == "<lambda>":
        raise ToolError(
            f"{where} is a lambda, or something else with no name or types. Define it with `def`."
        )
    if inspect.isfunction(entry) and next(iter(inspect.signature(entry).parameters), None) == "self":
        raise ToolError(f"{where} ({name!r}) takes `self`. Pass the method of an instance.")
    declared = read_arguments(entry, f"{where} ({name!r})")
    declared.shown.pop("description", None)  # the docstring again
    description = inspect.cleandoc(own.get("__doc__", inner.__doc__) or "")
    return {"name": name, "description": description, "parameters": declared}


def _checked_schema(schema: Any, where: str) -> Any:
    if is_model(schema) and hasattr(schema, "any_of"):  # Gemini's `Schema`
        return as_json_schema(json_copy(schema.model_dump(mode="json", exclude_none=True), where))
    if not isinstance(schema, Mapping | bool):
        raise ToolError(
            f"The parameters of {where} are of type {type(schema).__name__}. Give a JSON Schema object, "
            'such as {"type": "object", "properties": {...}}.'
        )
    if isinstance(schema, bool):
        return schema
    if key := _unwrapped_key(schema):
        raise ToolError(
            f"The parameters of {where} have {key!r:.60}, which is no JSON Schema keyword, and no "
            '"properties". Write {"type": "object", "properties": {...}}, with a schema for each argument.'
        )
    copy = json_copy(schema, where)
    return as_json_schema(copy) if copy.get("type") == "OBJECT" else copy


def checked_name(fields: Mapping[str, Any], where: str) -> str:
    name = fields.get("name")
    if name is None:
        keys = ", ".join(map(repr, list(fields)[:8])) or "none"
        raise ToolError(f'{where} has no "name" (its keys: {keys}). Pass a list of tools, each with a name.')
    if not isinstance(name, str) or not name.strip():
        raise ToolError(f"The name of {where} is {name!r:.60}. Give it a non-empty string.")
    if len(name) > MAX_NAME_LENGTH:
        raise LimitError(f"The name of {where} is over {MAX_NAME_LENGTH:,} characters long. Shorten it.")
    if character := _UNWRITABLE.search(name):
        raise ToolError(f"The name of {where}, {name!r}, holds the character {character[0]!r}. Remove it.")
    return str.__str__(name)


def _refuse_hidden_arguments(entry: Any, levels: list[Mapping[str, Any]], where: str) -> None:
    """A misspelt key, or an unknown framework's object, would leave a tool that silently takes none."""
    if any(callable(getattr(entry, way, None)) for way in _WAYS_TO_RUN):
        raise ToolError(
            f'{where} can be run, but its arguments cannot be read. Pass {{"name": ..., "parameters": ...}} '
            "with the JSON Schema that its framework exports, or the typed function itself."
        )
    for key, value in (field for level in levels for field in level.items()):
        if key in _RESULT_SCHEMA_KEYS or not value:
            continue
        looks_like_schema = isinstance(value, Mapping) and "properties" in value
        if looks_like_schema or _MISPLACED_KEY.fullmatch(str(key)):
            raise ToolError(f'{where} has {key!r} but no "parameters". Put its JSON Schema under that key.')


def _unwrapped_key(schema: Mapping[Any, Any]) -> Any:
    """An argument's name that stands where keywords do. JSON Schema ignores it, and so would the mask."""
    if isinstance(schema.get("type"), (str, *_ARRAYS)) or not _OBJECT_KEYWORDS.isdisjoint(schema):
        return None
    for key, value in schema.items():
        kind = value.get("type") if isinstance(value, Mapping) else value
        if kind in _TYPE_NAMES:
            return key
    return None
