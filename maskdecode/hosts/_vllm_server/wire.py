"""Edits a request's JSON so that it passes vLLM's validation with all that vLLM would refuse or drop."""

import json
from typing import Any

from maskdecode.hosts._vllm_server import history

EXTRA_FIELD = "maskdecode"
CARRIED = "carried_for_maskdecode"
"""The key in `vllm_xargs` under which such fields travel, as JSON."""

_SIGNS = [f'"{sign}"'.encode() for sign in (EXTRA_FIELD, "allowed_tools", "custom", *history.SIGNS)]


def carry(raw: bytes) -> bytes:
    if not any(sign in raw for sign in _SIGNS):
        return raw
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return raw  # vLLM says what is wrong with it
    if not isinstance(body, dict) or not isinstance(xargs := body.get("vllm_xargs") or {}, dict):
        return raw
    carried: dict[str, Any] = {}
    if (extra := body.pop(EXTRA_FIELD, None)) is not None:
        carried[EXTRA_FIELD] = extra
    match body:
        case {"messages": [*messages]}:
            body["messages"] = history.marked(list(map(_with_function_calls, messages)), "messages")
            carried |= _take_from_chat(body)
        case {"input": [*items]}:
            body["input"] = history.marked(items, "input")
            if len(body["input"]) > len(items):  # each change has become two
                carried["tools"] = body.get("tools") or []  # vLLM merges the later ones into them
    if carried:
        body["vllm_xargs"] = xargs | {CARRIED: json.dumps(carried)}
    return json.dumps(body).encode()


def _take_from_chat(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM's chat completions know neither `allowed_tools` nor custom tools."""
    carried = {}
    match body:
        case {"tool_choice": {"type": "allowed_tools" | "custom"} as choice}:
            carried["tool_choice"], body["tool_choice"] = choice, "auto"
    match body:
        case {"tools": [*tools]} if (functions := list(map(_as_function, tools))) != tools:
            carried["tools"], body["tools"] = tools, functions
    return carried


def _as_function(tool: Any) -> Any:
    match tool:
        case {"type": "custom", "custom": {"name": name}}:
            return {"type": "function", "function": {"name": name}}
    return tool


def _with_function_calls(message: Any) -> Any:
    match message:
        case {"tool_calls": [*calls]}:
            return message | {"tool_calls": list(map(_as_function_call, calls))}
    return message


def _as_function_call(call: Any) -> Any:
    match call:
        case {"type": "custom", "id": identity, "custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": json.dumps({"input": text})}
            return {"type": "function", "id": identity, "function": function}
    return call
