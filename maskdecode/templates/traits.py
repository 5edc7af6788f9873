"""What a chat template can write and what it needs, found by rendering short histories through it."""

import json
import re
from typing import NamedTuple

from maskdecode.formats.spelling import without_spaces
from maskdecode.templates.prober import (
    ASKED,
    DESCRIPTION,
    KEYS,
    RESULT,
    TEXT,
    TOOL,
    TOOLS,
    Manner,
    Message,
    Prober,
    Render,
    said,
    shows_arguments,
)
from maskdecode.tokens.template import ChatTemplate

_NAME, _KEY = "zqname", KEYS[1]  # the list of tools holds neither
_CALL = _NAME, {_KEY: "zqvalue"}
_LONG_ID_STEM = "call_with_a_long_id_"
_MANNERS = (
    Manner(id_stem=_LONG_ID_STEM),
    Manner(id_stem=_LONG_ID_STEM, as_json_text=True),
    Manner(),
    Manner(as_json_text=True),
)
_UNUSUAL_SCHEMA = {
    "$defs": {"Part": {"enum": [1, None]}},
    "description": "All of it.",
    "properties": {"type": {"anyOf": [{"$ref": "#/$defs/Part"}, {"const": "a"}], "default": 1}},
    "required": ["type"],
    "type": "object",
}


class Traits(NamedTuple):
    lists_tools: bool
    dumps_tools: bool  # it writes their schemas as JSON, and so hides nothing of them
    writes_calls: bool
    writes_results: bool
    result_close: str  # the tag behind a result, if there is one
    string_arguments: bool  # it needs them as JSON text
    short_ids: bool  # it needs nine letters or digits
    name_in_id: bool  # it writes a call's id and not its name, as Kimi's does
    parallel_calls: bool
    text_beside_calls: bool
    first_system: bool  # it writes a system message that comes first, whoever speaks last
    later_system: bool  # it writes a later one where it stands, and changes nothing before it
    repeats_roles: bool  # it takes two messages of one role in a row
    user_after_result: bool
    opens_without_user: bool  # the assistant may speak before the user does
    needs_user: bool  # it refuses a chat in which the user never speaks, or leaves something out of it
    lone_results: bool  # it writes a result that follows no call
    empty_turns: bool  # it takes an assistant's message that has nothing in it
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
    tools = TOOLS if has_tools else None
    system, answer, other = said("system", "zqsystem"), said("assistant", "zqanswer"), said("user", "zqother")

    def is_needed(shaped: Render, *messages: Message) -> bool:
        last = messages[-1]["content"]
        if last in Prober(render, tools).chat(*messages):
            return False
        return last in Prober(shaped, tools).chat(*messages)

    text_as_parts = is_needed(as_needed(render, text_as_parts=True), ASKED)
    render = as_needed(render, text_as_parts)
    needs_reasoning = is_needed(as_needed(render, needs_reasoning=True), ASKED, answer)
    render = as_needed(render, needs_reasoning=needs_reasoning)

    prober = Prober(render, tools)
    manner, turn = _first_manner(prober)
    call, result = manner.exchange([_CALL])
    with_text = call | {"content": TEXT, "reasoning_content": "?"}
    two_calls = prober.chat(ASKED, *manner.exchange([_CALL, _CALL]))
    _, found_result, behind = prober.chat(ASKED, call if turn else answer, result).partition(RESULT)
    closer = re.match(r"\s*(</[\w:]+>)", behind)
    top = prober.chat(ASKED, answer, other).partition(answer["content"])[0]
    top_with_system = prober.chat(ASKED, answer, system, other).partition(answer["content"])[0]
    listing = Prober(render).chat(ASKED)
    lists_tools = TOOL in listing and DESCRIPTION in listing
    lone_result = said("tool", RESULT)  # a client may give it neither a name nor an id
    exchange = [call, result] if turn and found_result else []

    def is_whole(*messages: Message) -> bool:
        words = [TOOL] if has_tools and lists_tools else []
        words += [_KEY if each is call else each["content"] for each in messages if each is not system]
        written = prober.chat(*messages)
        return bool(written) and all(word in written for word in words)

    return Traits(
        lists_tools=lists_tools,
        dumps_tools=_dumps_tools(render),
        writes_calls=bool(turn),
        writes_results=bool(found_result),
        result_close=closer[1] if closer else "",
        string_arguments=manner.as_json_text,
        short_ids=manner.id_stem != _LONG_ID_STEM,
        name_in_id=manner.id_stem in turn and _NAME not in turn,
        parallel_calls=two_calls.count(_KEY) >= 2 and two_calls.count(RESULT) >= 2,
        text_beside_calls=prober.writes(ASKED, with_text, result, answer, other),
        first_system=prober.writes(system, ASKED) and prober.writes(system, ASKED, answer),
        later_system=prober.writes(ASKED, answer, system, other) and top_with_system == top,
        repeats_roles=prober.writes(ASKED, other, answer, said("assistant", TEXT), said("user", "zqlast")),
        user_after_result=prober.writes(ASKED, call, result, other),
        opens_without_user=all(is_whole(*start, other) for start in ([answer], [*exchange, answer])),
        needs_user=not all(is_whole(system, *rest) for rest in ([], [answer], exchange)),
        lone_results=prober.writes(ASKED, answer, lone_result) and prober.writes(ASKED, lone_result),
        empty_turns=prober.writes(ASKED, said("assistant", ""), other),
        text_as_parts=text_as_parts,
        needs_reasoning=needs_reasoning,
    )


def _dumps_tools(render: Render) -> bool:
    function = {"name": TOOL, "description": DESCRIPTION, "parameters": _UNUSUAL_SCHEMA}
    listing = Prober(render, [{"type": "function", "function": function}]).chat(ASKED)
    return without_spaces(json.dumps(_UNUSUAL_SCHEMA)) in without_spaces(listing)


def behind_a_turn(template: ChatTemplate) -> str:
    """What stands between the text of an assistant's turn and that of the next question."""
    for text_as_parts in (False, True):
        prober = Prober(as_needed(template.render, text_as_parts, needs_reasoning=True), tools=None)
        chat = prober.chat(ASKED, said("assistant", TEXT), said("user", RESULT))
        if found := re.search(f"(?s){TEXT}(.*){RESULT}", chat):
            return found[1]
    return ""


def generation_prompt(template: ChatTemplate) -> str:
    """What the template adds to open an assistant's turn. Empty if it fails, which `prompt` reports."""
    prober = Prober(template.render, tools=None)
    closed = prober.chat(ASKED, add_generation_prompt=False)
    opened = prober.chat(ASKED, add_generation_prompt=True)
    if prober.error:
        return ""
    # Some templates end a closed conversation with an end token that an open one lacks.
    for prefix in (closed, closed.removesuffix(template.eos_token)):
        if opened.startswith(prefix):
            return opened.removeprefix(prefix)
    return ""


def _first_manner(prober: Prober) -> tuple[Manner, str]:
    """The first in which the template writes a call's arguments, and that chat. It is empty if none does."""
    for manner in _MANNERS:
        turn = prober.chat(ASKED, *manner.exchange([_CALL]))
        if shows_arguments(turn, _KEY):
            return manner, turn
    return _MANNERS[0], ""
