"""Rewrites a history so that a chat template writes all of it. What the template can write is left alone."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import count, groupby
from typing import Any

from maskdecode.formats import Format, write_calls
from maskdecode.formats.spelling import ID_MEMBER
from maskdecode.prompts.messages import joined
from maskdecode.prompts.results import Message
from maskdecode.templates.traits import Traits

RESULT_OPEN, RESULT_CLOSE = "<tool_response>", "</tool_response>"

_TOOLS_PROMPT = """You are a function calling assistant. You may call these tools:
<tools>
{tools}
</tools>

To call a tool, write its name and arguments like this:
{example}"""

_BETWEEN_RESULT_AND_USER = {"role": "assistant", "content": "OK."}
_BETWEEN_TEXT_AND_CALL = {"role": "user", "content": "Go on."}
_IN_PLACE_OF_NOTHING = {"content": "OK."}
_BEFORE_THE_ASSISTANT = {"role": "user", "content": "Begin."}


def fitted(messages: list[Message], tools: list[Any], traits: Traits, format: Format) -> list[Message]:
    """`messages` are as `read_messages` gives them, and every call's arguments are a dict."""
    if not traits.empty_turns:
        messages = [each | _IN_PLACE_OF_NOTHING if _is_empty_turn(each) else each for each in messages]
    if traits.writes_calls:
        indexes = count()  # Kimi numbers its calls through the whole chat
        messages = [part for turn in _turns(messages) for part in _fitted_turn(turn, indexes, traits, format)]
    else:
        messages = [_with_calls_as_text(message, format) for message in messages]
    if not traits.writes_results or not (traits.writes_calls or traits.lists_tools):
        messages = _with_results_as_text(messages)
    if tools and not traits.lists_tools:
        messages = _with_tools_as_text(messages, tools, format)
    messages = _with_user_first(_with_system_fitted(messages, traits), traits)
    return _with_roles_alternating(messages, traits)


def _is_empty_turn(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _turns(messages: list[Message]) -> Iterator[list[Message]]:
    """Each message, with the results of its calls."""
    turn: list[Message] = []
    for message in messages:
        if turn and not (message["role"] == "tool" and "tool_calls" in turn[0]):
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _fitted_turn(
    turn: list[Message], indexes: Iterator[int], traits: Traits, format: Format
) -> list[Message]:
    message, *results = turn
    if "tool_calls" not in message:
        return turn if traits.lone_results else _with_results_as_text(turn)
    calls = [_fitted_call(call, next(indexes), traits, format) for call in message["tool_calls"]]
    results = [result | {"tool_call_id": call["id"]} for call, result in zip(calls, results, strict=False)]
    written, blank = [], {"role": "assistant", "content": ""}
    if message["content"] and not traits.text_beside_calls:
        written, message = [blank | {"content": message["content"]}], message | blank
    if traits.parallel_calls:
        return [*written, message | {"tool_calls": calls}, *results]
    for index, call in enumerate(calls):
        written += [(blank if index else message) | {"tool_calls": [call]}, *results[index : index + 1]]
    return written


def _fitted_call(call: Message, index: int, traits: Traits, format: Format) -> Message:
    function, identity = call["function"], call["id"]
    if traits.string_arguments:
        function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    if traits.name_in_id:
        identity = f"functions.{function['name']}:{index}"
    elif (traits.short_ids or ID_MEMBER.match(format.tail)) and not re.fullmatch("[A-Za-z0-9]{9}", identity):
        identity = hashlib.sha256(ascii(identity).encode()).hexdigest()[:9]
    return call | {"id": identity, "function": function}


def _with_calls_as_text(message: Message, format: Format) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        (call["function"]["name"], call["function"]["arguments"], call["id"])
        for call in message["tool_calls"]
    ]
    content = "\n".join(filter(None, (message["content"], write_calls(format, calls))))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{RESULT_OPEN}\n{message['content']}\n{RESULT_CLOSE}" for message in group)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += group
    return written


def _with_tools_as_text(messages: list[Message], tools: list[Any], format: Format) -> list[Message]:
    text = _TOOLS_PROMPT.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools),
        example=write_calls(format, [("tool_name", {"argument_name": "value"}, "")]),
    )
    system = {"role": "system", "content": text}
    if messages[0]["role"] == "system":
        return [joined(messages[0], system), *messages[1:]]
    return [system, *messages]


def _with_system_fitted(messages: list[Message], traits: Traits) -> list[Message]:
    """Those at the start become one. One that the template has no place for is said by the user."""
    if not traits.later_system:
        while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
            messages = [joined(*messages[:2]), *messages[2:]]
    written = []
    for index, message in enumerate(messages):
        has_place = traits.later_system if index else traits.first_system
        is_misplaced = message["role"] == "system" and not has_place
        written.append((message | {"role": "user"}) if is_misplaced else message)
    return written


def _with_user_first(messages: list[Message], traits: Traits) -> list[Message]:
    """Many templates list the tools beside a question, and so not at all where there is none."""
    roles = [message["role"] for message in messages]
    first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    if "user" in roles:
        is_lacking = roles[first] != "user" and not traits.opens_without_user
    else:
        is_lacking = traits.needs_user or (first < len(roles) and not traits.opens_without_user)
    return [*messages[:first], _BEFORE_THE_ASSISTANT, *messages[first:]] if is_lacking else messages


def _with_roles_alternating(messages: list[Message], traits: Traits) -> list[Message]:
    written = messages[:1]
    for message in messages[1:]:
        roles = written[-1]["role"], message["role"]
        if roles == ("tool", "user") and traits.writes_calls and not traits.user_after_result:
            written.append(_BETWEEN_RESULT_AND_USER)
        after_text = roles[0] == "assistant" and "tool_calls" not in written[-1]
        if after_text and "tool_calls" in message and not traits.repeats_roles:
            written.append(_BETWEEN_TEXT_AND_CALL)
        has_calls = "tool_calls" in message or "tool_calls" in written[-1]
        is_repeated = roles in (("user", "user"), ("assistant", "assistant"))
        if is_repeated and not traits.repeats_roles and not has_calls:
            message = joined(written.pop(), message)
        written.append(message)
    return written
