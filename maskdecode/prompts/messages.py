"""Reads a history in any shape that OpenAI's and Anthropic's clients send, into that of chat templates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from maskdecode.errors import MaskdecodeError
from maskdecode.prompts.results import Message, with_results_in_place

# Templates drop OpenAI's newest and oldest words for these without a sign.
_ROLES = {"developer": "system", "function": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")
_READ_KEYS = ("content", "tool_calls", "function_call", "refusal", *_REASONING_KEYS)


def read_messages(messages: Any) -> list[Message]:
    """Each has a `role` and a text as its `content`. Reading them again changes nothing.

    An assistant's may have `reasoning_content` and `tool_calls`. A call has an id, and its `arguments` are a
    dict, or else the text that was no JSON object. Results follow their calls, in the same order.
    """
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise MaskdecodeError(
            f'messages is {messages!r:.60}. Pass a list such as [{{"role": "user", "content": "..."}}].'
        )
    read: list[tuple[str, Message]] = []
    for index, given in enumerate(map(_unwrapped, messages)):
        where = f"messages[{index}]"
        is_item = isinstance(given, Mapping) and "role" not in given
        for message in _read_message(_item_as_message(given, where) if is_item else given, where):
            if read and _continues(read[-1][1], message, is_item):
                read[-1] = read[-1][0], joined(read[-1][1], message)
            else:
                read.append((where, message))
    return with_results_in_place(read)


def joined(first: Message, second: Message) -> Message:
    """Two messages of one role as one."""
    message = first | second
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    if "tool_calls" in message:
        message["tool_calls"] = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return message


def _continues(last: Message, message: Message, is_item: bool) -> bool:
    """The Responses API sends one turn as several items: its reasoning, its text and each call."""
    if last["role"] != "assistant" or message["role"] != "assistant":
        return False
    only_thinks = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
    return only_thinks or (is_item and "tool_calls" in message)


def _item_as_message(item: Mapping[str, Any], where: str) -> Any:
    match item:
        case {"type": "function_call" | "custom_tool_call"}:
            return {"role": "assistant", "tool_calls": [{**item, "id": item.get("call_id")}]}
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
        case {"type": "reasoning"}:
            text = _text(item.get("content") or item.get("summary"), where)
            if not text and item.get("encrypted_content"):
                raise _unreadable("encrypted reasoning", where)
            return {"role": "assistant", "reasoning_content": text}
        case {"type": str(kind)}:
            raise MaskdecodeError(
                f'{where} is an item of type {kind!r}, with no "role". A prompt takes messages, function '
                "calls, their outputs and reasoning: write it as one of those, or leave it out."
            )
    return item


def _read_message(given: Any, where: str) -> list[Message]:
    """Several, where a user's message holds results."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise MaskdecodeError(f'{where} is {given!r:.60}. A message is a dict with "role" and "content".')
    if "content" not in given and given["role"] != "assistant":
        raise MaskdecodeError(f'{where} has no "content", only {list(given)!r:.60}. Put its text there.')
    message = {key: value for key, value in given.items() if value is not None and key not in _READ_KEYS}
    message["role"] = role = _ROLES.get(given["role"], given["role"])
    content = given.get("content")
    blocks: list[Any] = list(map(_unwrapped, content)) if isinstance(content, list | tuple) else [content]
    if role == "assistant" and "tool_search_tool_result" in (kinds := list(map(_kind, blocks))):
        at = kinds.index("tool_search_tool_result")  # the provider ran the search, in the middle of the turn
        rest = blocks[at + 1 :]
        later = _read_message({"role": role, "content": rest}, where) if rest else []
        return [message | _read_turn(given, blocks[:at], where), _read_result(blocks[at], where), *later]
    if role == "assistant":
        return [message | _read_turn(given, blocks, where)]
    if given.get("tool_calls") or given.get("function_call"):
        raise MaskdecodeError(f'{where} holds calls, and its role is {role!r}. Make that "assistant".')
    results = [_read_result(block, where) for block in blocks if _kind(block) == "tool_result"]
    rest = [block for block in blocks if _kind(block) != "tool_result"]
    if results and not rest:
        return results
    return [*results, _with_failure_in_words(message | {"content": _text(rest, where)})]


def _read_turn(given: Mapping[str, Any], blocks: list[Any], where: str) -> Message:
    if given.get("audio"):
        raise _unreadable("audio", where)
    calls = given.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        raise MaskdecodeError(f'The "tool_calls" of {where} are {calls!r:.60}. Pass a list of calls.')
    calls = [*calls] or ([given["function_call"]] if given.get("function_call") else [])
    thoughts = [given[key] for key in _REASONING_KEYS if given.get(key)][:1]
    said = []
    for block in blocks:
        if _kind(block) == "tool_use":
            calls.append(block)
        elif _kind(block) == "thinking":
            thoughts.append(block.get("thinking"))
        else:
            said.append(block)
    turn: Message = {"content": _text([*said, given.get("refusal")], where)}
    if reasoning := _text(thoughts, where):
        turn["reasoning_content"] = reasoning
    if calls:
        turn["tool_calls"] = [_read_call(_unwrapped(call), where) for call in calls]
    return turn


def _read_call(call: Any, where: str) -> Message:
    match call:
        case {"type": "custom", "custom": {"name": str(name)} as function} | (
            {"type": "custom_tool_call", "name": str(name)} as function
        ):
            given: Any = {"input": _text(function.get("input"), where)}
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            given = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), "")
        case _:
            raise MaskdecodeError(f'A call in {where} has no name. Write {{"function": {{"name": ...}}}}.')
    if namespace := function.get("namespace"):
        name = f"{namespace}.{name}"
    try:
        arguments = _read_arguments(given)
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskdecodeError(
            f"The arguments of {name!r} in {where} are not JSON ({error}). Pass a JSON object or a dict."
        ) from None
    return {"id": call.get("id"), "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_arguments(given: Any) -> dict[str, Any] | str:
    """A failed call stays in the history as it was written."""
    if not isinstance(given, str):
        given = dict(given) if isinstance(given, Mapping) else given
        written = json.dumps(given, ensure_ascii=False)
        return given if isinstance(given, dict) else written
    try:
        value = json.loads(given or "{}")
    except (ValueError, RecursionError):
        return given
    return value if isinstance(value, dict) else given


def _read_result(block: Mapping[str, Any], where: str) -> Message:
    result = {"role": "tool", "content": _text(block.get("content"), where)}
    fields = {"tool_call_id": block.get("tool_use_id"), "is_error": block.get("is_error")}
    return _with_failure_in_words(result | {key: value for key, value in fields.items() if value})


def _with_failure_in_words(message: Message) -> Message:
    """No template writes `is_error`."""
    if message.get("is_error") and not message["content"].lower().startswith("error"):
        return message | {"content": f"Error: {message['content']}".rstrip()}
    return message


def _text(content: Any, where: str) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case {
            "type": "text" | "input_text" | "output_text" | "summary_text" | "reasoning_text",
            "text": str(text),
        }:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case [*parts]:
            return "\n".join(_text(_unwrapped(part), where) for part in parts if part is not None)
    what = f"a part of type {_kind(content)!r}" if _kind(content) else f"{content!r:.60}"
    raise MaskdecodeError(
        f"The content of {where} holds {what}. Pass a string or text parts: serialise a tool's result "
        "first, and leave out what is not text."
    )


def _unreadable(what: str, where: str) -> MaskdecodeError:
    return MaskdecodeError(f"{where} holds {what}. A chat template cannot write that: leave it out.")


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, Mapping) else None


def _unwrapped(value: Any) -> Any:
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value
