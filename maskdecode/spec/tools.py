"""Tool definitions, read from each of the shapes that users have them in."""

import inspect
import marshal
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from maskdecode.errors import LimitError, ToolError
from maskdecode.spec.declared import Declared, read_arguments
from maskdecode.spec.json_copy import json_copy
from maskdecode.spec.recent import Recent

MAX_TOOLS = 50_000
MAX_NAME_LENGTH = 1_024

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


@dataclass(frozen=True)
class Tool:
    """One tool. `parameters` is a private JSON copy of its schema, as given."""

    name: str
    description: str
    parameters: Any = field(hash=False)
    if TYPE_CHECKING:
        declared: Declared | None = None
        function: Callable[..., Any] | None = None
    else:  # not fields, so that `asdict` stays JSON; `replace` keeps them all the same
        declared: InitVar[Any] = None
        function: InitVar[Any] = None

    def __post_init__(self, *python: Any) -> None:
        vars(self)["declared"], vars(self)["function"] = python

    @property
    def enforced(self) -> Any:
        """The schema that the mask follows. The prompt shows `parameters`."""
        declared = self.declared
        return declared.enforced if declared and declared.shown == self.parameters else self.parameters

    def convert(self, arguments: dict[str, Any]) -> Any:
        """A call's arguments in their declared types: a class's instance, or a function's keywords.

        >>> guide.tools[0].convert({})
        {}
        """
        return self.declared.convert(arguments) if self.declared else arguments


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
    if isinstance(entry, Tool):
        plain = _read_tool({key: getattr(entry, key) for key in ("name", "description", "parameters")}, where)
        return Tool(plain.name, plain.description, plain.parameters, entry.declared, entry.function)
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
        schema = read_arguments(schema, where)
    if isinstance(schema, Declared):
        function = None if isinstance(schema.source, type) else schema.source
        return Tool(name, description or "", json_copy(schema.shown, where), schema, function)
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
    return Tool(name, description or "", json_copy(schema, where))


def _fields(entry: Any, where: str) -> Mapping[str, Any]:
    if isinstance(entry, Mapping):
        return entry
    if _is_model(entry):  # the MCP, OpenAI and Anthropic SDKs use pydantic
        return vars(entry)
    if isinstance(entry, type) or inspect.isroutine(entry):
        if entry.__name__ == "<lambda>":
            raise ToolError(f"{where} is a lambda, which has no name or types. Define it with `def`.")
        if inspect.isfunction(entry) and next(iter(inspect.signature(entry).parameters), None) == "self":
            raise ToolError(f"{where} ({entry.__name__!r}) takes `self`. Pass the method of an instance.")
        description = inspect.cleandoc(entry.__doc__ or "")
        schema = read_arguments(entry, f"{where} ({entry.__name__!r})")
        schema.shown.pop("description", None)  # the docstring again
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
