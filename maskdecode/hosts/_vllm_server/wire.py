"""Edits a request's JSON so that it passes vLLM's validation with all that vLLM would refuse or drop."""

import json
from typing import Any

EXTRA_FIELD = "maskdecode"
CARRIED = "carried_for_maskdecode"
"""The key in `vllm_xargs` under which such fields travel, as JSON."""

_SIGNS = (EXTRA_FIELD, "allowed_tools")


def carry(raw: bytes) -> bytes:
    if not any(f'"{sign}"'.encode() in raw for sign in _SIGNS):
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
        case {"messages": _, "tool_choice": {"type": "allowed_tools"} as choice}:
            carried["tool_choice"], body["tool_choice"] = choice, "auto"
    if carried:
        body["vllm_xargs"] = xargs | {CARRIED: json.dumps(carried)}
    return json.dumps(body).encode()
