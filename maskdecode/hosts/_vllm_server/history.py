"""Tools that a history loads, adds or removes. vLLM would fold them into the list at the top of the prompt.

So a mark takes the place of each change, and vLLM carries it through to the messages that it would render.
There it is turned into the library's words. No earlier token changes.
"""

import secrets
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import maskdecode as md
from maskdecode.hosts._vllm_server.tools import Definition, compiled, definitions
from maskdecode.prompts.tool_changes import ToolChanges
from maskdecode.spec.tools import read_tools

SIGNS = ("tool_reference", "tool_addition", "tool_removal", "additional_tools", "tool_search_output")


class _Change(NamedTuple):
    where: str  # in the request
    kind: Literal["add", "load", "remove"]
    names: Sequence[str] = ()
    tools: Sequence[Any] = ()  # that it defines


class MarkedHistory:
    """Of one request."""

    def __init__(self) -> None:
        self.changes: dict[str, _Change] = {}  # by their marks, in order

    def marked(self, entries: list[Any], field: str) -> list[Any]:
        """A request's `messages` or `input`. What is malformed is left for vLLM to refuse."""
        result, search_id, has_begun = [], None, False
        for index, entry in enumerate(entries):
            where = f"{field}[{index}]"
            match entry:
                case {"type": "tool_search_call"}:
                    search_id = entry.get("call_id") or entry.get("id") or f"search_{index}"
                    result.append(entry | {"call_id": search_id})
                # vLLM still gets the definitions, by which it tells the kind and the namespace of a call.
                case {"type": "additional_tools", "tools": [*tools]} if has_begun:
                    result += [entry, self._note(_Change(where, "add", tools=tools))]
                case {"type": "tool_search_output", "tools": [*tools]}:
                    mark = self._mark(_Change(where, "load", tools=tools))
                    output = {"type": "function_call_output", "call_id": entry.get("call_id") or search_id}
                    result += [{"type": "additional_tools", "tools": tools}, output | {"output": mark}]
                case {"role": "system", "content": [*blocks]}:
                    result += self._system_messages(entry, blocks, where)
                case {"role": "tool", "content": [*blocks]}:
                    result.append(entry | {"content": self._result(blocks, where)})
                case {"role": "user", "content": [*blocks]}:
                    result.append(entry | {"content": [self._block(block, where) for block in blocks]})
                case _:
                    result.append(entry)
            has_begun = has_begun or not _is_preamble(entry)
        return result

    def replay(self, declared: Sequence[Definition], guide: md.Guide) -> "Replayed":
        """`guide` has the `declared` tools."""
        changes, tools = ToolChanges(guide.engine.program), {tool["name"]: tool for tool in declared}
        words = {}
        for mark, change in self.changes.items():
            defined = definitions(change.tools)
            tell = {"add": changes.add, "load": changes.load, "remove": changes.remove}[change.kind]
            try:
                for tool in read_tools(list(map(compiled, defined))):
                    changes.define(tool)
                words[mark] = tell([*change.names, *(tool["name"] for tool in defined)])
            except md.MaskdecodeError as error:
                raise type(error)(f"In {change.where}: {error}") from None
            tools |= {tool["name"]: tool for tool in defined}
        standing = [tool | {"defer_loading": name in changes.masked} for name, tool in tools.items()]
        removed = [name for name, absence in changes.masked.items() if absence == "removed"]
        return Replayed(standing, removed, words)

    def _mark(self, change: _Change) -> str:
        mark = secrets.token_hex(16)  # so that no text of a user or a tool can pass for a change
        self.changes[mark] = change
        return mark

    def _note(self, change: _Change) -> dict[str, str]:
        """vLLM may move a system message to the top, and never a user's."""
        return {"role": "user", "content": self._mark(change)}

    def _system_messages(self, message: dict[str, Any], blocks: list[Any], where: str) -> list[Any]:
        rest, changes = [], []
        for block in blocks:
            match block:
                case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {**tool}}}:
                    function = tool | {"type": "function", "parameters": tool.get("input_schema")}
                    changes.append(_Change(where, "add", tools=[function]))
                case {"type": "tool_addition", "tool": {"name": str(name)}}:
                    changes.append(_Change(where, "add", [name]))
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    changes.append(_Change(where, "remove", [name]))
                case _:
                    rest.append(block)
        kept = [message | {"content": rest}] if rest or not changes else []
        return [*kept, *map(self._note, changes)]

    def _block(self, block: Any, where: str) -> Any:
        match block:
            case {"type": "tool_result", "content": [*blocks]}:
                return block | {"content": self._result(blocks, where)}
        return block

    def _result(self, blocks: list[Any], where: str) -> list[Any]:
        rest, names = [], []
        for block in blocks:
            match block:
                case {"type": "tool_reference", "tool_name": str(name)}:
                    names.append(name)
                case {"type": "tool_reference", "name": str(name)}:
                    names.append(name)
                case _:
                    rest.append(block)
        return [*rest, _text_part(self._mark(_Change(where, "load", names)))] if names else rest


class Replayed(NamedTuple):
    tools: list[Definition]  # all, as they stand behind the history
    removed: list[str]
    words: Mapping[str, str]  # by mark

    def written(self, messages: list[Any], *, appends_system: bool) -> list[Any]:
        """vLLM's messages with the words for their marks. A note is the system's, if that moves nothing."""
        result: list[Any] = []
        follows_note = False
        for message in messages:
            content = message.get("content")
            is_note = message.get("role") == "user" and isinstance(content, str) and content in self.words
            message = message | {"content": self._in_words(content)} if content else message
            if is_note and appends_system and result:
                message, is_note = message | {"role": "system"}, False
            is_second_question = bool(result) and result[-1].get("role") == message.get("role") == "user"
            if (is_note or follows_note) and is_second_question:  # the template may want roles to alternate
                message = message | {"content": [*_parts(result.pop()), *_parts(message)]}
            result.append(message)
            follows_note = is_note
        return result

    def _in_words(self, content: Any) -> Any:
        """A mark is a whole text, or the last line of one into which vLLM has joined a result's parts."""
        match content:
            case str():
                before, gap, last = content.rpartition("\n")
                return before + gap + self.words.get(last, last)
            case {"text": text}:
                return content | {"text": self._in_words(text)}
            case [*parts]:
                return list(map(self._in_words, parts))
        return content


def leading_tools(items: list[Any]) -> list[Any]:
    """Those that come before the chat has begun. They go to the top, where the model expects its tools."""
    leading = (item for item in takewhile(_is_preamble, items) if item.get("type") == "additional_tools")
    return [tool for item in leading if isinstance(item.get("tools"), list) for tool in item["tools"]]


def _is_preamble(entry: Any) -> bool:
    match entry:
        case {"type": "additional_tools"} | {"role": "system" | "developer"}:
            return True
    return False


def _parts(message: Any) -> list[Any]:
    content = message.get("content")
    return [_text_part(content)] if isinstance(content, str) else list(content or ())


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
