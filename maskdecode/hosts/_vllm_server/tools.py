"""A request's `tools` and `tool_choice`, in any API's shapes, under the names that the model calls."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import maskdecode as md
from maskdecode.prompts import tool_changes
from maskdecode.spec.tools import read_tools

Definition = dict[str, Any]

SEARCH = "tool_search"
SEPARATOR = "__"  # vLLM's, between a namespace and its member

_SEARCH_DEFAULTS = {
    "description": "Search for tools that are not loaded yet.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
}
_BUILT_IN = (
    "apply_patch",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "web_search",
    SEARCH,
)


def definitions(tools: Sequence[Mapping[str, Any]]) -> list[Definition]:
    """Flat, and each once. Built-in tools are left out, as vLLM leaves them out of the prompt."""
    # Nobody here runs a hosted search, so what waits for one could never be called.
    can_defer = all(tool.get("execution") == "client" for tool in tools if tool.get("type") == SEARCH)
    found: dict[str, list[Definition]] = {}
    for definition in _flattened(tools, ""):
        if not can_defer:
            definition.pop("defer_loading", None)
        if definition not in (namesakes := found.setdefault(str(definition.get("name")), [])):
            namesakes.append(definition)
    return [definition for namesakes in found.values() for definition in namesakes]


def compiled(tool: Definition) -> Definition:
    """What `md.compile` gets. It is the same under every `strict`."""
    keys = ("type", "name", "description", "format" if tool.get("type") == "custom" else "parameters")
    deferral = {"defer_loading": True} if tool.get("defer_loading") else {}
    return {key: tool[key] for key in keys if key in tool} | deferral


def shown(tools: Sequence[Definition]) -> list[dict[str, Any]]:
    """For the top of the prompt. A template prints all that it gets, so `strict` would cost the cache."""
    listed = []
    for tool in tools:
        if tool.get("defer_loading"):
            continue
        if tool.get("type") == "custom":
            listed.append(tool_changes.shown(*read_tools([compiled(tool)])))
        else:
            function = {key: tool.get(key) for key in ("name", "description", "parameters")}
            listed.append({"type": "function", "function": function})
    return listed


def read_choice(tool_choice: Any, tools: Sequence[Definition]) -> md.Choice:
    """A choice of only built-in tools, which nobody here runs, allows no call."""
    if hasattr(tool_choice, "model_dump"):
        tool_choice = tool_choice.model_dump(exclude_none=True)
    match tool_choice:
        case {"type": "allowed_tools", "allowed_tools": {**subset}} | {"type": "allowed_tools", **subset}:
            references, mode = subset.get("tools"), subset.get("mode")
        case {"type": str(kind)} if kind in ("function", "custom") or kind.startswith(_BUILT_IN):
            references, mode = [tool_choice], "required"
        case _:
            return md.as_choice(tool_choice)
    if (
        mode not in ("auto", "required")
        or not isinstance(references, list)
        or (mode, references) == ("required", [])
    ):
        raise md.ChoiceError(
            'allowed_tools needs a "mode" ("auto" or "required") and a list of "tools", which "required" '
            "cannot leave empty."
        )
    known = {tool["name"]: tool.get("namespace", "") for tool in tools}
    names = [name for reference in references for name in _names(reference, known)]
    if not names:
        return md.none()
    return md.auto(*names) if mode == "auto" else md.specified(*names)


def _flattened(tools: Iterable[Mapping[str, Any]], namespace: str) -> Iterator[Definition]:
    prefix = namespace + SEPARATOR if namespace else ""
    for tool in tools:
        kind = tool.get("type") or "function"
        fields = {**tool, **tool[kind]} if isinstance(tool.get(kind), Mapping) else tool
        fields = {key: value for key, value in fields.items() if value is not None and key != kind}
        if kind == "namespace":
            yield from _flattened(tool.get("tools") or (), str(tool.get("name")))
        elif kind == SEARCH and tool.get("execution") == "client":
            yield _SEARCH_DEFAULTS | fields | {"type": "function", "name": SEARCH}
        elif kind in ("function", "custom"):
            yield fields | {
                "type": kind,
                "name": prefix + str(fields.get("name", "")),
                "namespace": namespace,
            }


def _names(reference: Any, known: Mapping[str, str]) -> list[str]:
    """`known` has each tool's namespace. A name that is no tool's stays as it is: it may be a pattern."""
    match reference:
        case {"type": "namespace", "name": str(namespace)}:
            return [name for name in known if known[name] == namespace] or [namespace + SEPARATOR]
        case {"type": str(kind)} if kind.startswith(_BUILT_IN):
            return [SEARCH] if kind == SEARCH and SEARCH in known else []
        case {"namespace": str(namespace), "name": str(name)}:
            return [namespace + SEPARATOR + name]
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return [name if name in known else _member(name, known)]
    raise md.ChoiceError(f'In tool_choice, {reference!r:.120} names no tool. Give it a "name".')


def _member(name: str, known: Mapping[str, str]) -> str:
    """The tool of a namespace that `name` stands for, with the namespace and a dot before it or without."""
    found = []
    for full, namespace in known.items():
        member = full.removeprefix(namespace + SEPARATOR)
        if namespace and name in (member, f"{namespace}.{member}"):
            found.append(full)
    if len(found) > 1:
        raise md.ChoiceError(f'In tool_choice, {name!r:.80} is in several namespaces. Give its "namespace".')
    return found[0] if found else name
