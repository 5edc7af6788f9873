"""How a handler's result is written out for the model."""

import dataclasses
import json
import random
from collections.abc import Mapping
from typing import Any

_LAYOUTS = (
    "{result}",
    "{tool} returned:\n{result}",
    "Result of {tool}:\n{result}",
    "[{tool}]\n{result}",
    "{result}\n(from {tool})",
    "Output:\n{result}",
)


class Variation:
    """Seeded variety in the frame around a result, since a model imitates a context that repeats itself."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed if isinstance(seed, int) else random.Random(seed).getrandbits(64)
        self.draws = 0  # with the seed, all that a saved conversation needs of it
        self._random = random.Random(self.seed)
        self._previous = ""

    def lay_out(self, tool: str, result: str) -> str:
        """`result`, unchanged, in another frame than the last one."""
        self.draws += 1
        self._previous = self._random.choice([each for each in _LAYOUTS if each != self._previous])
        return self._previous.format(tool=tool, result=result)


def as_text(result: Any) -> str:
    """Text as it is, an exception as its type and message, an MCP result as its text, and others as JSON."""
    try:
        text = _written(result)
    except Exception as error:  # the call has had its effect, so the model must still hear of it
        text = f"The result is a {type(result).__name__} that cannot be written out: {error!r}"
    # File names from the OS can hold lone surrogates, which no tokenizer takes.
    return text.encode(errors="backslashreplace").decode()


def as_data(result: Any) -> Any:
    """`result` as plain JSON, or else as its text. Of an MCP result, its structured content if it has any."""
    if mcp := _mcp_result(result):
        structured = mcp.get("structuredContent")
        return as_text(result) if structured is None else as_data(structured)
    text = as_text(result)
    if isinstance(result, str | bytes | bytearray | BaseException):
        return text
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def is_failure(result: Any) -> bool:
    return isinstance(result, BaseException) or bool((_mcp_result(result) or {}).get("isError"))


def _mcp_result(result: Any) -> Mapping[str, Any] | None:
    """The fields of MCP's `CallToolResult` as the protocol spells them, from the SDK's object or a dict."""
    if hasattr(result, "model_dump") and (hasattr(result, "is_error") or hasattr(result, "isError")):
        result = result.model_dump(by_alias=True)
    match result:
        case {"isError": bool(), "content": [*blocks]} if all(isinstance(each, Mapping) for each in blocks):
            return dict(result)
    return None


def _block_text(block: Mapping[str, Any]) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text
        case {"uri": uri} | {"resource": {"uri": uri}}:
            return f"[resource: {uri}]"
    return f"[{block.get('type')} content, which cannot be shown]"


def _written(result: Any) -> str:
    if mcp := _mcp_result(result):
        structured = mcp.get("structuredContent")
        return "\n".join(map(_block_text, mcp["content"])) or (
            "" if structured is None else _written(structured)
        )
    if isinstance(result, BaseException):
        return f"{type(result).__name__}: {result}"
    if isinstance(result, bytes | bytearray):
        return result.decode(errors="backslashreplace")
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return repr(result)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # a set's own order differs between processes
    return value.tolist() if hasattr(value, "tolist") else str(value)
