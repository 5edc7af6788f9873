"""Finds the single definitions in lists, MCP results, OpenAI namespaces and Gemini's groups."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from maskdecode.errors import ToolError
from maskdecode.spec.definitions import SCHEMA_KEYS, checked_name, is_model
from maskdecode.spec.frameworks import reader_for
from maskdecode.spec.gemini import DECLARATIONS_KEYS, declarations_in

_LISTING_KEYS = frozenset({"tools", *DECLARATIONS_KEYS})


def entries(tools: Any) -> Iterator[tuple[str, Any]]:
    """Each definition, behind the prefix for its name. A list may hold the results of several servers."""
    is_list = isinstance(tools, Iterable) and not isinstance(tools, Mapping | type) and not is_model(tools)
    for entry in tools if is_list else [tools]:
        if type(entry) is dict and _LISTING_KEYS.isdisjoint(entry):  # the usual case
            yield "", entry
        else:
            yield from _members(entry, "")


def _members(entry: Any, prefix: str, may_nest: bool = True) -> Iterator[tuple[str, Any]]:
    fields = _listing_fields(entry)
    if any(fields.get(key) is not None for key in DECLARATIONS_KEYS):
        yield from ((prefix, declaration) for declaration in declarations_in(fields))
    elif not isinstance(fields.get("tools"), list | tuple):
        yield prefix, entry
    elif fields.get("type") == "namespace":
        prefix = checked_name(fields, "a namespace") + "."
        yield from ((prefix, member) for member in fields["tools"])
    elif not may_nest:
        raise ToolError('A list of tools holds another under "tools". Pass one flat list.')
    else:
        if fields.get("nextCursor") or fields.get("next_cursor"):
            raise ToolError(
                "An MCP listing has a `nextCursor`, so its server has more tools than these. Pass the "
                "`tools` of all pages as one list, which `maskdecode.agent.mcp_tools(client)` fetches."
            )
        for member in fields["tools"]:  # a whole request has its namespaces and groups here
            yield from _members(member, prefix, may_nest=False)


def _listing_fields(entry: Any) -> Mapping[str, Any]:
    """Nothing if `entry` is one tool, even one with a field called `tools`."""
    if isinstance(entry, Mapping):
        return {} if any(key in entry for key in ("function", *SCHEMA_KEYS)) else entry
    if isinstance(entry, type) or reader_for(entry):
        return {}
    return vars(entry) if is_model(entry) else {"tools": getattr(entry, "tools", None)}
