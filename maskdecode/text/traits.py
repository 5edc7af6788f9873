"""What a chat template can write and what it needs, found by rendering short histories through it."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from maskdecode.errors import MaskdecodeError
from maskdecode.text.results import Message

Render = Callable[[list[Message], list[Any]], str]
"""From messages and tools to text. It raises MaskdecodeError where the template does."""

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "?",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Traits(NamedTuple):
    lists_tools: bool
    writes_calls: bool
    writes_results: bool
    result_close: str  # the tag behind a result, if there is one
    string_arguments: bool  # it needs them as JSON text
    short_ids: bool  # it needs nine letters or digits
    name_in_id: bool  # it writes a call's id and not its name, as Kimi's does
    parallel_calls: bool
    text_beside_calls: bool
    first_system: bool  # it writes a system message that comes first, whoever speaks last
    later_system: bool
    repeats_roles: bool  # it takes two messages of one role in a row
    user_after_result: bool
    text_as_parts: bool  # it needs each text as a list of parts, as some of models that see images do
    needs_reasoning: bool  # it refuses an assistant's message without that field


def as_needed(render: Render, text_as_parts: bool = False, needs_reasoning: bool = False) -> Render:
    """Gives each message the shape that these traits ask for."""

    def shaped(message: Message) -> Message:
        if needs_reasoning and message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
        if text_as_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return message

    return lambda messages, tools: render(list(map(shaped, messages)), tools)


def probe(render: Render, has_tools: bool) -> Traits:
    tools = [PROBE_TOOL] if has_tools else []
    question, other, answer = _said("user", 1), _said("user", 2), _said("assistant", 3)
    text_as_parts = _is_needed(render, as_needed(render, text_as_parts=True), [question], tools)
    render = as_needed(render, text_as_parts)
    needs_reasoning = _is_needed(render, as_needed(render, needs_reasoning=True), [question, answer], tools)
    render = as_needed(render, needs_reasoning=needs_reasoning)

    def text(*messages: Message, tools: list[Any] = tools) -> str:
        try:
            return render(list(messages), tools)
        except MaskdecodeError:
            return ""

    def writes(*messages: Message) -> bool:
        written = text(*messages)
        return all(message["content"] in written for message in messages)

    system, arguments = _said("system", 4), {"key": "probe_value"}

    # The first shape of a call in which the template writes its arguments, and not as Python would print them
    shapes = [
        (each, id)
        for id in ("call_with_a_long_id_", "nineChar")
        for each in (arguments, json.dumps(arguments))
    ]
    written = ((shape, text(question, *_exchange(*shape))) for shape in shapes)
    shape, turn = next(
        ((shape, turn) for shape, turn in written if "probe_value" in turn and repr(arguments) not in turn),
        (shapes[0], ""),
    )
    call, result = _exchange(*shape)
    two_calls = text(question, *_exchange(*shape, count=2))
    _, result_text, behind = text(question, call if turn else answer, result).partition(result["content"])
    closer = re.match(r"\s*(</[\w:]+>)", behind)
    with_text = call | {"content": "probe_text", "reasoning_content": "?"}
    return Traits(
        lists_tools="probe_tool" in text(question, tools=[PROBE_TOOL]),
        writes_calls=bool(turn),
        writes_results=bool(result_text),
        result_close=closer[1] if closer else "",
        string_arguments=isinstance(shape[0], str),
        short_ids=shape[1] == "nineChar",
        name_in_id=shape[1] in turn and "probe_name" not in turn,
        parallel_calls=two_calls.count("probe_value") >= 2 and two_calls.count("probe_result") >= 2,
        text_beside_calls=writes(question, with_text, result, answer, other),
        first_system=writes(system, question) and writes(system, question, answer),
        later_system=writes(question, answer, system, other),
        repeats_roles=writes(question, other, answer, _said("assistant", 5), _said("user", 6)),
        user_after_result=writes(question, call, result, other),
        text_as_parts=text_as_parts,
        needs_reasoning=needs_reasoning,
    )


def _is_needed(plain: Render, shaped: Render, messages: list[Message], tools: list[Any]) -> bool:
    """Whether only `shaped` writes the last of these messages."""

    def writes(render: Render) -> bool:
        try:
            return messages[-1]["content"] in render(messages, tools)
        except MaskdecodeError:
            return False

    return not writes(plain) and writes(shaped)


def _said(role: str, number: int) -> Message:
    return {"role": role, "content": f"probe_{number}"}


def _exchange(arguments: Any, id_start: str, count: int = 1) -> list[Message]:
    """A turn of calls, and their results."""
    ids, function = [f"{id_start}{n}" for n in range(count)], {"name": "probe_name", "arguments": arguments}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    result = {"role": "tool", "content": "probe_result", "name": "probe_name"}
    return [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(result | {"tool_call_id": each} for each in ids),
    ]
