"""Tools that a history loads, adds or removes. vLLM would fold them into the list at the top of the prompt.

So `marked` puts a text in the place of each change, which vLLM carries through to the messages that it would
render. There `replay` turns it into the library's words. No earlier token changes.
"""

import json
import re
import secrets
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import maskdecode as md
from maskdecode.hosts._vllm_server.tools import Definition, compiled, definitions
from maskdecode.prompts.tool_changes import ToolChanges
from maskdecode.spec.tools import read_tools

SIGNS = ("tool_reference", "tool_addition", "tool_removal", "additional_tools", "tool_search_output")

_SECRET = secrets.token_hex(16)  # so that no text of a user or a tool can pass for a change
_MARK = re.compile(rf"{_SECRET}:([\w+/=]+):")


def marked(history: list[Any], field: str) -> list[Any]:
    """A request's `messages` or `input`. What is malformed is left for vLLM to refuse."""
    result, search_id = [], None
    for index, entry in enumerate(history):
        where = f"{field}[{index}]"
        match entry:
            case {"type": "tool_search_call"}:
                search_id = entry.get("call_id") or entry.get("id") or f"search_{index}"
                result.append(entry | {"call_id": search_id})
            # vLLM still gets the definitions, by which it tells the kind and the namespace of a call.
            case {"type": "additional_tools", "tools": [*tools]}:
                result += [entry, _note(_mark(where, "add", tools=tools))]
            case {"type": "tool_search_output", "tools": [*tools]}:
                output = {
                    "call_id": entry.get("call_id") or search_id,
                    "output": _mark(where, "load", tools=tools),
                }
                result += [
                    {"type": "additional_tools", "tools": tools},
                    {"type": "function_call_output", **output},
                ]
            case {"role": "system", "content": [*blocks]}:
                result += _system_messages(entry, blocks, where)
            case {"role": "tool", "content": [*blocks]}:
                result.append(entry | {"content": _result(blocks, where)})
            case {"role": "user", "content": [*blocks]}:
                result.append(entry | {"content": [_block(block, where) for block in blocks]})
            case _:
                result.append(entry)
    return result


def has_changes(messages: list[Any]) -> bool:
    return any(_MARK.search(text) for message in messages for text in _texts(message))


def replay(
    messages: list[Any], declared: Sequence[Definition], guide: md.Guide, appends_system: bool
) -> tuple[list[Any], list[Definition], list[str]]:
    """The messages in words, all tools as they stand behind them, and the names of those that were removed.

    `guide` has the `declared` tools.
    """
    changes, tools = ToolChanges(guide.engine.program), {tool["name"]: tool for tool in declared}

    def in_words(found: re.Match[str]) -> str:
        where, kind, names, given = json.loads(b64decode(found[1]))
        try:
            defined = definitions(given)
            for tool in read_tools(list(map(compiled, defined))):
                changes.define(tool)
            tools.update({tool["name"]: tool for tool in defined})
            act = {"add": changes.add, "load": changes.load, "remove": changes.remove}[kind]
            return act([*names, *(tool["name"] for tool in defined)])
        except md.MaskdecodeError as error:
            raise type(error)(f"In {where}: {error}") from None

    replayed: list[Any] = []
    follows_note = False
    for message in messages:
        is_note = message.get("role") == "user" and any(map(_MARK.fullmatch, _texts(message)))
        match content := message.get("content"):
            case str():
                message = message | {"content": _MARK.sub(in_words, content)}
            case [*parts] if any(map(_MARK.search, _texts(message))):
                parts = [
                    part | {"text": _MARK.sub(in_words, part["text"])} if "text" in part else part
                    for part in parts
                ]
                message = message | {"content": parts}
        if is_note and appends_system and replayed:
            message, is_note = message | {"role": "system"}, False
        if (
            (is_note or follows_note)
            and replayed
            and replayed[-1].get("role") == message.get("role") == "user"
        ):
            # The template may want roles to alternate.
            message = message | {"content": [*_parts(replayed.pop()), *_parts(message)]}
        replayed.append(message)
        follows_note = is_note
    standing = [tool | {"defer_loading": name in changes.masked} for name, tool in tools.items()]
    return replayed, standing, [name for name, absence in changes.masked.items() if absence == "removed"]


def _mark(where: str, kind: str, *, names: Any = (), tools: Any = ()) -> str:
    return f"{_SECRET}:{b64encode(json.dumps([where, kind, names, tools]).encode()).decode()}:"


def _note(mark: str) -> dict[str, str]:
    """vLLM may move a system message to the top, and never a user's."""
    return {"role": "user", "content": mark}


def _system_messages(message: dict[str, Any], blocks: list[Any], where: str) -> list[Any]:
    rest, marks = [], []
    for block in blocks:
        match block:
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {**tool}}}:
                function = tool | {"type": "function", "parameters": tool.get("input_schema")}
                marks.append(_mark(where, "add", tools=[function]))
            case {"type": "tool_addition", "tool": {"name": str(name)}}:
                marks.append(_mark(where, "add", names=[name]))
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                marks.append(_mark(where, "remove", names=[name]))
            case _:
                rest.append(block)
    kept = [message | {"content": rest}] if rest or not marks else []
    return [*kept, *map(_note, marks)]


def _block(block: Any, where: str) -> Any:
    match block:
        case {"type": "tool_result", "content": [*blocks]}:
            return block | {"content": _result(blocks, where)}
    return block


def _result(blocks: list[Any], where: str) -> list[Any]:
    rest, names = [], []
    for block in blocks:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_reference",
                "name": str(name),
            }:
                names.append(name)
            case _:
                rest.append(block)
    return [*rest, {"type": "text", "text": _mark(where, "load", names=names)}] if names else rest


def _parts(message: Any) -> list[Any]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def _texts(message: Any) -> Iterator[str]:
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, str | list):  # anything else may be an iterator, which can be read only once
        yield from (part["text"] for part in _parts(message) if isinstance(part, dict) and "text" in part)
