"""From LangChain's messages to a history, and from a reply back to them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ChatMessage, ToolMessage
from langchain_core.messages.utils import convert_to_messages
from langchain_core.outputs import ChatGenerationChunk

import maskdecode as md
from maskdecode.hosts._shared.local import Deltas, History, Served

_INVALID = "invalid: "
"""Goes before a streamed call's arguments if it has errors. LangChain runs whatever it can read as JSON."""


def read_history(messages: Sequence[BaseMessage], instruction: str) -> History:
    """`instruction`, if there is one, joins the system prompt."""
    history, names = History(), {}
    for message in messages:
        if isinstance(message, ChatMessage):
            (message,) = convert_to_messages([{"role": message.role, "content": message.content}])
        if instruction and message.type != "system":
            history.system(instruction)
            instruction = ""
        if isinstance(message, AIMessage):
            history.assistant(reply := _reply(message))
            names = {call.id: call.name for call in reply.calls}
        elif isinstance(message, ToolMessage):
            call = md.Call(names.get(message.tool_call_id, message.name or ""), {}, message.tool_call_id)
            history.result([call], _text(message), failed=message.status == "error")
        elif message.type == "system":
            history.system(_text(message))
        else:
            history.user(_text(message), from_framework=message.type == "function")
    return history


def whole_message(outcome: Served, model_name: str) -> AIMessage:
    reply = outcome.reply
    valid = [
        {"name": call.name, "args": call.arguments, "id": call.id} for call in reply.calls if not call.errors
    ]
    invalid = [
        {"name": call.name, "args": _json(call), "id": call.id, "error": "; ".join(call.errors)}
        for call in (*reply.calls, *outcome.invalid)
        if call.errors
    ]
    return AIMessage(
        reply.text,
        additional_kwargs={"reasoning_content": reply.thinking} if reply.thinking else {},
        tool_calls=valid,
        invalid_tool_calls=invalid,
        **_metadata(outcome, model_name),
    )


def chunks(item: Deltas | Served, model_name: str) -> Iterator[ChatGenerationChunk]:
    """Calls come whole, in the last one: LangChain would close the JSON of an unfinished call, and run it."""
    if isinstance(item, Served):
        calls: list[Any] = [
            {"index": index, "name": call.name, "args": _marked(call), "id": call.id}
            for index, call in enumerate([*item.reply.calls, *item.invalid])
        ]
        last = AIMessageChunk(
            content="", tool_call_chunks=calls, chunk_position="last", **_metadata(item, model_name)
        )
        yield ChatGenerationChunk(message=last)
        return
    for delta in item:
        if delta.get("reasoning_content"):
            yield ChatGenerationChunk(message=AIMessageChunk(content="", additional_kwargs=delta))
        elif delta.get("content"):
            yield ChatGenerationChunk(message=AIMessageChunk(content=delta["content"]))


def _metadata(outcome: Served, model_name: str) -> dict[str, Any]:
    reply = outcome.reply
    reason = "length" if reply.truncated else "tool_calls" if reply.calls else "stop"
    return {
        "response_metadata": {"model_name": model_name, "finish_reason": reason, **outcome.details},
        "usage_metadata": {
            "input_tokens": outcome.prompt_tokens,
            "output_tokens": outcome.output_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
            "input_token_details": {"cache_read": outcome.cached_tokens},
        },
    }


def _json(call: md.Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _marked(call: md.Call) -> str:
    return _INVALID + _json(call) if call.errors else _json(call)


def _reply(message: AIMessage) -> md.Reply:
    thoughts = [
        block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning"
    ]
    calls = [_call(each) for each in (*message.tool_calls, *message.invalid_tool_calls)]
    return md.Reply(str(message.text), "".join(map(str, thoughts)), calls)


def _call(given: Mapping[str, Any]) -> md.Call:
    arguments = given["args"]
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments.removeprefix(_INVALID))
    return md.Call(given["name"] or "", arguments if isinstance(arguments, dict) else {}, given["id"] or "")


def _text(message: BaseMessage) -> str:
    if other := [block["type"] for block in message.content_blocks if block["type"] != "text"]:
        raise md.MaskdecodeError(f"MaskedModel reads text only: remove the {other[0]} from the messages.")
    return str(message.text)
