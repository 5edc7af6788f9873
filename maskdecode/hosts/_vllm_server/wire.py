"""Edits a request's JSON so that it passes vLLM's validation with all that vLLM would refuse or drop."""

import json
from dataclasses import dataclass, field
from typing import Any

from maskdecode.hosts._vllm_server.history import SIGNS, MarkedHistory, leading_tools

EXTRA_FIELD = "maskdecode"

_SIGNS = [f'"{sign}"'.encode() for sign in (EXTRA_FIELD, "allowed_tools", "custom", *SIGNS)]


@dataclass
class Carried:
    """What was taken out of one request. None stands for what vLLM has as the client sent it."""

    extra: Any = None
    tool_choice: Any = None
    tools: list[Any] | None = None
    history: MarkedHistory = field(default_factory=MarkedHistory)

    def take_from(self, raw: bytes) -> bytes:
        """Returns the body for vLLM."""
        if not any(sign in raw for sign in _SIGNS):
            return raw
        try:
            body = json.loads(raw)
        except (ValueError, RecursionError):
            return raw  # vLLM says what is wrong with it
        if not isinstance(body, dict):
            return raw
        self.extra = body.pop(EXTRA_FIELD, None)
        match body:
            case {"messages": [*messages]}:
                body["messages"] = self.history.marked(list(map(_with_function_calls, messages)), "messages")
                self._take_from_chat(body)
            case {"input": [*items]}:
                body["input"] = self.history.marked(items, "input")
                if self.history.changes and isinstance(declared := body.get("tools") or [], list):
                    self.tools = declared + leading_tools(items)  # vLLM merges the later ones into them
        return json.dumps(body).encode()

    def _take_from_chat(self, body: dict[str, Any]) -> None:
        """vLLM's chat completions know neither `allowed_tools` nor custom tools."""
        match body:
            case {"tool_choice": {"type": "allowed_tools" | "custom"} as choice}:
                self.tool_choice, body["tool_choice"] = choice, "auto"
        match body:
            case {"tools": [*tools]} if (functions := list(map(_as_function, tools))) != tools:
                self.tools, body["tools"] = tools, functions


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
