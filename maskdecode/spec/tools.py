"""A catalog of tools, read from whatever the user has."""

import marshal
import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from maskdecode.errors import LimitError, ToolError
from maskdecode.spec.declared import Declared, if_it_pickles
from maskdecode.spec.definitions import checked_name, is_deferred, read_definition
from maskdecode.spec.listings import entries
from maskdecode.spec.recent import Recent

MAX_TOOLS = 50_000

_MARSHALLED = "_marshalled"


@dataclass(frozen=True)
class Tool:
    """One tool. `parameters` is a private JSON copy of its schema, as given.

    One that was made from Python also has the `declared` types that judge a call, and may have a `function`,
    which is run as `tool.function(**tool.convert(call.arguments))`. With `defer_loading` it is not in the
    prompt, and is masked, until a history loads it.
    """

    name: str
    description: str
    parameters: Any = field(hash=False)
    if TYPE_CHECKING:
        declared: Declared | None = None
        function: Callable[..., Any] | None = None
        defer_loading: bool = False
    else:  # not fields, so that `asdict` stays JSON; `replace` keeps them all the same
        declared: InitVar[Any] = None
        function: InitVar[Any] = None
        defer_loading: InitVar[bool] = False

    def __post_init__(self, *python: Any) -> None:
        vars(self)["declared"], vars(self)["function"], vars(self)["defer_loading"] = python

    def __reduce__(self) -> Any:
        function = if_it_pickles(self.function, f"The function of tool {self.name!r}", "need a handler")
        return Tool, (
            self.name,
            self.description,
            self.parameters,
            self.declared,
            function,
            self.defer_loading,
        )

    def __copy__(self) -> "Tool":
        return replace(self)

    def __deepcopy__(self, memo: Any) -> "Tool":
        return replace(self, parameters=deepcopy(self.parameters, memo))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A recalled tool gets its own copy of the schema only if somebody asks for it."""
            if name != "parameters" or _MARSHALLED not in vars(self):
                raise AttributeError(f"A Tool has no attribute {name!r}.")
            return vars(self).setdefault(name, marshal.loads(vars(self)[_MARSHALLED]))

    @property
    def marshalled(self) -> bytes:
        """`enforced`, in version 2, which writes equal data alike. Unlike ==, that tells 1 from true."""
        own = vars(self)
        return marshal.dumps(self.enforced, 2) if "parameters" in own else own[_MARSHALLED]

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
    for position, (prefix, entry) in enumerate(entries(tools), len(behind)):
        if position >= MAX_TOOLS:
            raise LimitError(f"A catalog holds at most {MAX_TOOLS:,} tools. Split it into several guides.")
        tool = _recall_or_read(entry, position)
        if prefix:
            tool = replace(tool, name=checked_name({"name": prefix + tool.name}, f"tools[{position}]"))
        if tool.name in found:
            raise ToolError(
                f"tools[{list(found).index(tool.name)}] and tools[{position}] are both named {tool.name!r}. "
                "Rename one, for example by putting its server's name in front."
            )
        found[tool.name] = tool
    return tuple(found.values())


_READ: Recent[bytes, dict[str, Any]] = Recent(8 << 20)
"""Marshalled plain definitions, and the fields of their tools. Agents send them with each request."""


def _recall_or_read(entry: Any, position: int) -> Tool:
    if isinstance(entry, Tool):
        plain = {"name": entry.name, "description": entry.description, "parameters": entry.parameters}
        plain["defer_loading"] = bool(entry.defer_loading)
        return replace(_recall_or_read(plain, position), declared=entry.declared, function=entry.function)
    try:
        given = marshal.dumps(entry)
    except ValueError:  # it holds more than plain data
        return _read(entry, position)
    if (fields := _READ.get(given)) is None:
        read = _read(entry, position)
        if read.declared:  # a custom tool, whose mask follows more than its parameters say
            return read
        fields = {"name": read.name, "description": read.description, "defer_loading": read.defer_loading}
        fields[_MARSHALLED] = marshal.dumps(read.parameters, 2)
        _READ.put(given, fields, 2 * len(given))
    tool = object.__new__(Tool)
    vars(tool).update(fields)
    return tool


def _read(entry: Any, position: int) -> Tool:
    where = f"tools[{position}]"
    return Tool(*read_definition(entry, where), defer_loading=is_deferred(entry, where))
