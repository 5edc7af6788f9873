"""Tool definitions, read from each of the shapes that users have them in."""

import inspect
import marshal
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, get_type_hints

from maskdecode.errors import LimitError, ToolError
from maskdecode.spec.recent import Recent

MAX_TOOLS = 50_000
MAX_NAME_LENGTH = 1_024
MAX_SCHEMA_VALUES = 500_000
MAX_SCHEMA_DEPTH = 256

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_RESULT_SCHEMA_KEYS = ("outputSchema", "output_schema", "response", "returns", "return")
_MISPLACED_KEY = re.compile(r"properties|param\w*|arg(ument)?s|inputs|(args|input|json)?[_-]?schema", re.I)
_OBJECT_KEYWORDS = frozenset(
    {"properties", "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
    | {"$schema", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"}
)
_TYPE_NAMES = ("string", "integer", "number", "boolean", "array", "object", "str", "int", "float", "bool")
_UNWRITABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ARRAYS = (list, tuple)
_CONTAINERS = (dict, *_ARRAYS, Mapping)
_SCALARS = frozenset({str, int, float, bool, type(None)})


@dataclass(frozen=True)
class Tool:
    """One tool. `parameters` is a private JSON copy of its schema, as given."""

    name: str
    description: str
    parameters: Any = field(hash=False)


def read_tools(tools: Any, behind: tuple[Tool, ...] = ()) -> tuple[Tool, ...]:
    """Reads a list of tools, an MCP `tools/list` result or a single tool, and appends them to `behind`."""
    if isinstance(tools, str | bytes | os.PathLike):
        raise ToolError("The tools are a string or a path. Load the JSON first, and pass the list it holds.")
    found = {tool.name: tool for tool in behind}
    for position, entry in enumerate(_entries(tools), len(behind)):
        if position >= MAX_TOOLS:
            raise LimitError(f"A catalog holds at most {MAX_TOOLS:,} tools. Split it into several guides.")
        tool = _recall_or_read(entry, f"tools[{position}]")
        if tool.name in found:
            raise ToolError(
                f"tools[{list(found).index(tool.name)}] and tools[{position}] are both named {tool.name!r}. "
                "Rename one, for example by putting its server's name in front."
            )
        found[tool.name] = tool
    return tuple(found.values())


_READ: Recent[bytes, bytes] = Recent(8 << 20)
"""Marshalled plain definitions, and the fields of their tools. Agents send them with each request."""


def _recall_or_read(entry: Any, where: str) -> Tool:
    try:
        given = marshal.dumps(entry)
    except ValueError:  # it holds more than plain data
        return _read_tool(entry, where)
    if fields := _READ.get(given):
        return Tool(*marshal.loads(fields))
    tool = _read_tool(entry, where)
    fields = marshal.dumps((tool.name, tool.description, tool.parameters))
    _READ.put(given, fields, len(given) + len(fields))
    return tool


def _entries(tools: Any) -> Iterator[Any]:
    """The single definitions in `tools`. A list may hold the whole results of several servers."""
    is_list = isinstance(tools, Iterable) and not isinstance(tools, Mapping) and not _is_model(tools)
    for entry in tools if is_list else [tools]:
        listing = _listing(entry)
        yield from listing if isinstance(listing, _ARRAYS) else [entry]


def _listing(entry: Any) -> Any:
    """The `tools` of `entry`, unless that is only a field of one tool."""
    if isinstance(entry, dict | Mapping):
        is_tool = "tools" not in entry or any(key in entry for key in ("function", *_SCHEMA_KEYS))
        return None if is_tool else entry["tools"]
    return None if isinstance(entry, type) else getattr(entry, "tools", None)


def _read_tool(entry: Any, where: str) -> Tool:
    fields = _fields(entry, where)
    kind = fields.get("type", "function")
    levels = [fields]
    if "function" in fields:
        fields = _fields(fields["function"], where)
        levels.append(fields)
    schemas = [level[key] for level in levels for key in _SCHEMA_KEYS if level.get(key) is not None]
    if not schemas and kind not in ("function", "object", None):
        raise ToolError(
            f"{where} is of type {kind!r} and has no schema. Only function tools can be masked: "
            "leave it out, or describe it as a function."
        )

    name = _checked_name(fields, where)
    where = f"{where} ({name!r})"
    description = fields.get("description")
    if not isinstance(description, str | None):
        raise ToolError(f"The description of {where} must be a string, not {type(description).__name__}.")
    if any(schema != schemas[0] for schema in schemas[1:]):
        raise ToolError(f"{where} has two different schemas for its arguments. Keep one.")
    if not schemas:
        for level in levels:
            _refuse_misplaced_schema(level, where)
    schema = schemas[0] if schemas else {"type": "object", "properties": {}}
    if isinstance(schema, type):
        schema = _schema_of(schema, where)
    if not isinstance(schema, Mapping | bool):
        raise ToolError(
            f"The parameters of {where} are of type {type(schema).__name__}. Give a JSON Schema object, "
            'such as {"type": "object", "properties": {...}}.'
        )
    if isinstance(schema, Mapping) and (key := _unwrapped_key(schema)):
        raise ToolError(
            f"The parameters of {where} have {key!r:.60}, which is no JSON Schema keyword, and no "
            '"properties". Write {"type": "object", "properties": {...}}, with a schema for each argument.'
        )
    return Tool(name, description or "", _json_copy(schema, where))


def _fields(entry: Any, where: str) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        return entry
    if isinstance(entry, Tool) or _is_model(entry):  # the MCP, OpenAI and Anthropic SDKs use pydantic
        return vars(entry)
    if isinstance(entry, type) or inspect.isroutine(entry):
        if entry.__name__ == "<lambda>":
            raise ToolError(f"{where} is a lambda, which has no name or types. Define it with `def`.")
        if inspect.isfunction(entry) and next(iter(inspect.signature(entry).parameters), None) == "self":
            raise ToolError(f"{where} ({entry.__name__!r}) takes `self`. Pass the method of an instance.")
        description = inspect.cleandoc(entry.__doc__ or "")
        schema = _schema_of(entry, f"{where} ({entry.__name__!r})")
        schema.pop("description", None)  # the docstring again
        return {"name": entry.__name__, "description": description, "parameters": schema}
    raise ToolError(
        f'{where} is {entry!r:.60}, not a tool. Pass {{"name": ..., "parameters": ...}}, an OpenAI, '
        "Anthropic or MCP definition, a typed function or a pydantic model."
    )


def _is_model(value: Any) -> bool:
    return hasattr(value, "model_dump") and not isinstance(value, type)


def _checked_name(fields: Mapping[str, Any], where: str) -> str:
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


def _refuse_misplaced_schema(fields: Mapping[str, Any], where: str) -> None:
    """A schema under a misspelt key would otherwise leave a tool that silently takes no arguments."""
    for key, value in fields.items():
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


def _schema_of(target: Any, where: str) -> dict[str, Any]:
    """The JSON Schema of a function's signature, or of a class's fields."""
    import pydantic  # slow to import, and only Python tools need it
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        """A title that repeats the key only lengthens the prompt."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        adapter = pydantic.TypeAdapter(target if isinstance(target, type) else _with_resolved_types(target))
        schema = adapter.json_schema(schema_generator=WithoutTitles)
    except Exception as error:  # a quoted annotation is evaluated, and so can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ToolError(
            f"{where} has no JSON Schema: {cause}. Annotate it with JSON types or pydantic models."
        ) from error
    if schema.get("type", "object") != "object":
        raise ToolError(
            f"{where} does not take named arguments. Use a function without positional-only parameters "
            "or *args, or a model with fields."
        )
    return schema


def _with_resolved_types(function: Any) -> Any:
    """A stand-in with the same parameters. pydantic would look a method's quoted types up in this module."""

    def stand_in() -> None: ...

    signature = inspect.signature(function)
    vars(stand_in)["__signature__"] = signature
    typed = (each for each in signature.parameters.values() if each.annotation is not each.empty)
    stand_in.__annotations__ = {each.name: each.annotation for each in typed}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    stand_in.__annotations__ = get_type_hints(stand_in, scope, include_extras=True)
    return stand_in


def _json_copy(schema: Any, where: str) -> Any:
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
    for kind, plain in ((str, str.__str__), (int, int), (float, float)):
        if isinstance(value, kind):
            return plain(value)
    raise ToolError(f"The schema of {where} holds {value!r:.60}, which is not JSON. Use JSON values.")
