"""How a handler's result is written out for the model."""

import dataclasses
import json
import random
from collections import deque
from collections.abc import AsyncIterator, Iterator, KeysView, Mapping, ValuesView
from itertools import islice
from typing import Any

MAX_ITEMS = 100_000  # of a generator, which may never end

_MCP_KEYS = frozenset({"content", "structuredContent", "isError", "resultType", "_meta", "meta"})
_MCP_SPELLINGS = {
    "structured_content": "structuredContent",
    "is_error": "isError",
    "result_type": "resultType",
}
_MCP_BLOCKS = ("text", "image", "audio", "resource", "resource_link")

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


def collected(result: Any) -> Any:
    """The items of a generator, whose work is not done until they are asked for. Anything else as it is."""
    if not isinstance(result, Iterator):
        return result
    items = list(islice(result, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise OverflowError(f"the result has more than {MAX_ITEMS:,} items")
    return items


async def collected_async(result: Any) -> Any:
    if not isinstance(result, AsyncIterator):
        return result
    items = []
    async for item in result:
        items.append(item)
        if len(items) > MAX_ITEMS:
            break
    return collected(iter(items))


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
    return _parsed(text)


def is_failure(result: Any) -> bool:
    return isinstance(result, BaseException) or bool((_mcp_result(result) or {}).get("isError"))


def _mcp_result(result: Any) -> Mapping[str, Any] | None:
    """The fields of MCP's `CallToolResult` as the protocol spells them, from the SDK's object or a dict."""
    if hasattr(result, "model_dump") and (hasattr(result, "is_error") or hasattr(result, "isError")):
        result = result.model_dump(by_alias=True)
    if not isinstance(result, Mapping) or not isinstance(blocks := result.get("content", []), list | tuple):
        return None
    fields = {"content": blocks} | {_MCP_SPELLINGS.get(key, key): value for key, value in result.items()}
    if "content" in result and isinstance(fields.get("isError"), bool):
        return fields if all(isinstance(each, Mapping) for each in blocks) else None
    # `isError` is optional. Without it, only a dict that has nothing but the protocol's fields is one.
    has_content = bool(blocks) or "structuredContent" in fields
    return fields if has_content and fields.keys() <= _MCP_KEYS and all(map(_is_block, blocks)) else None


def _is_block(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in _MCP_BLOCKS


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Most servers send their data twice. Their SDKs wrap a value, or the blocks themselves, in one key."""
    values = [structured]
    if isinstance(structured, Mapping) and len(structured) == 1:
        (inner,) = structured.values()
        if isinstance(inner, list) and len(inner) == len(texts) and all(map(_is_block, inner)):
            return True
        values.append(inner)
    parsed = list(map(_parsed, texts))
    return any(value in (texts, parsed, *texts, *parsed) for value in values)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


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
        texts = list(map(_block_text, mcp["content"]))
        if structured is not None and not (texts and _repeats(structured, texts)):
            texts.append(_written(structured))
        return "\n".join(texts)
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
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, ValuesView | KeysView | deque):
        return list(value)
    return str(value)
