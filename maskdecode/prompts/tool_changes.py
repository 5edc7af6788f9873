"""Tools that are loaded, added or removed in the middle of a chat.

Each change is told to the model in words, where it happens, so no earlier token changes.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from maskdecode.compiler.program import Absence, Program
from maskdecode.errors import MaskdecodeError, ToolError
from maskdecode.formats import write_calls
from maskdecode.spec.definitions import SEARCH_TOOL, is_model
from maskdecode.spec.patterns import hint
from maskdecode.spec.tools import Tool, read_tools

NOTHING_FOUND = "No tool was found."

_GO_ON = "Now call the one that fits, or search again."  # without it, a small model makes up an answer
_CHANGES = ("tool_reference", "tool_addition", "tool_removal")


class ToolChanges:
    """What becomes of a program's tools. Each method notes a change, and returns what the model reads."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.defined: dict[str, Tool] = {}  # those that are new, or take the place of one of the program's
        self.masked: dict[str, Absence] = dict(program.masked)

    def define(self, tool: Tool) -> None:
        """A new tool is masked until it is added. A search's output repeats definitions that are known."""
        known = self._find(tool.name)
        if known is None:
            self.masked[tool.name] = "deferred"
        elif tool.function is None and definition_text(tool) == definition_text(known):
            return
        self.defined[tool.name] = tool

    def add(self, names: Iterable[str]) -> str:
        tools = [self._declared(name) for name in dict.fromkeys(names)]
        if not tools:
            return ""
        has_others = len(self.masked) < len(self._program.indices.keys() | self.defined.keys())
        for tool in tools:
            self.masked.pop(tool.name, None)
        listing = "\n".join(["<tools>", *(_json(shown(tool)) for tool in tools), "</tools>"])
        if has_others:  # laid out as many templates list tools: a small model passes over bare definitions
            return f"You may now also call these tools, in the same way as the others:\n{listing}"
        example = write_calls(self._program.format, [("tool_name", {"argument_name": "value"}, "")])
        return f"You may now call these tools:\n{listing}\nWrite a call like this:\n{example}"

    def load(self, names: Iterable[str]) -> str:
        """What a search found. A result has no say over the caller, so a removed tool stays removed."""
        definitions = self.add(name for name in names if self.masked.get(name) != "removed")
        return f"{definitions}\n{_GO_ON}" if definitions else NOTHING_FOUND

    def remove(self, names: Iterable[str]) -> str:
        removed = [self._declared(name).name for name in dict.fromkeys(names)]
        self.masked.update(dict.fromkeys(removed, "removed"))
        return "\n".join(f"The tool {name} was removed. Do not call it any more." for name in removed)

    def replay(self, messages: Any) -> Any:
        """The history, message for message, with its changes as text. `read_messages` judges all else."""
        if not isinstance(messages, Sequence) or isinstance(messages, str | bytes):
            return messages
        replayed = []
        for index, message in enumerate(messages):
            try:
                replayed.append(self._message(_plain(message)))
            except MaskdecodeError as error:
                raise type(error)(f"In messages[{index}]: {error}") from None
        return replayed

    def _message(self, message: Any) -> Any:
        match message:
            case {"type": "additional_tools"}:
                return {"role": "system", "content": self.add(self._define_all(message.get("tools")))}
            case {"type": "tool_search_call"}:
                return {**message, "type": "function_call", "name": SEARCH_TOOL}
            case {"type": "tool_search_output"}:
                output = self.load(self._define_all(message.get("tools")))
                return {"type": "function_call_output", "call_id": message.get("call_id"), "output": output}
            case {"role": "tool" | "function", "content": [*blocks]}:
                return {**message, "content": self._result(blocks)}
            case {"role": role, "content": [*blocks]}:
                return {**message, "content": [self._block(_plain(block), role) for block in blocks]}
        return message

    def _result(self, blocks: Sequence[Any]) -> list[Any]:
        """A result's blocks, with the definitions of all that it refers to as one text at the end."""
        rest, names = split_references(blocks)
        return [*rest, _text_block(self.load(names))] if names else rest

    def _block(self, block: Any, role: Any) -> Any:
        is_system = role in ("system", "developer")
        match block:
            case {"type": "tool_result", "content": [*blocks]}:
                return {**block, "content": self._result(blocks)}
            case {"type": "tool_addition", "tool": tool} if is_system:
                return _text_block(self.add(self._added_names(_plain(tool))))
            case {"type": "tool_removal", "tool": tool} if is_system:
                return _text_block(self.remove([_referred_name(_plain(tool))]))
            case {"type": "server_tool_use", "name": str(name)} if name.startswith(SEARCH_TOOL):
                return {**block, "type": "tool_use"}
            case {"type": "tool_search_tool_result", "content": {"tool_references": [*found]}}:
                return {**block, "content": self.load(_referred_name(_plain(each)) for each in found)}
            case {"type": "tool_search_tool_result", "content": {"error_code": str(code)}}:
                return {**block, "content": code, "is_error": True}
            case {"type": kind} if kind in _CHANGES:
                raise MaskdecodeError(
                    f"This {kind} block is misplaced or incomplete. A tool_reference goes in a result. "
                    'A tool_addition or tool_removal goes in a system message, and has a "tool".'
                )
        return block

    def _added_names(self, tool: Any) -> list[str]:
        match tool:
            case {"type": "tool_definition", "definition": definition}:
                return self._define_all([definition])
        return [_referred_name(tool)]

    def _define_all(self, definitions: Any) -> list[str]:
        tools = read_tools(definitions)
        for tool in tools:
            self.define(tool)
        return [tool.name for tool in tools]

    def _find(self, name: str) -> Tool | None:
        index = self._program.indices.get(name)
        return self.defined.get(name, None if index is None else self._program.tools[index])

    def _declared(self, name: str) -> Tool:
        if (tool := self._find(name)) is None:
            nearest = hint(name, [*self._program.indices, *self.defined])
            advice = nearest or " Put it in the catalog, or add its definition first."
            raise ToolError(f"The tool {name!r:.80} was never declared.{advice}")
        return tool


def split_references(blocks: Sequence[Any]) -> tuple[list[Any], list[str]]:
    """A result's other blocks, and the names of the tools that it refers to."""
    rest = [block for block in blocks if not is_reference(block)]
    return rest, [_referred_name(_plain(block)) for block in blocks if is_reference(block)]


def is_reference(block: Any) -> bool:
    kind = block.get("type") if isinstance(block, Mapping) else getattr(block, "type", None)
    return isinstance(kind, str) and kind == "tool_reference"


def shown(tool: Tool) -> dict[str, Any]:
    """As chat templates take a tool."""
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def definition_text(tool: Tool) -> str:
    """For comparing two definitions. Unlike ==, it tells 1 from true, and takes a NaN for itself."""
    return json.dumps(shown(tool), sort_keys=True)


def _referred_name(reference: Any) -> str:
    match reference:
        case {"type": "tool_reference", "tool_name": str(name)} | {
            "type": "tool_reference",
            "name": str(name),
        }:
            return name
    raise ToolError(f'{reference!r:.80} names no tool. Write {{"type": "tool_reference", "name": "..."}}.')


def _text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _plain(value: Any) -> Any:
    return value.model_dump(exclude_none=True) if is_model(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
