"""For models behind an API, whose cache we cannot hold: mark it, route to it, and see why it missed.

A prompt here is a list of messages, or a whole request with `messages` and perhaps `system` and `tools`.
"""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from maskdecode.errors import MaskdecodeError
from maskdecode.models.backends.interface import shared_length

_SYSTEM_ROLES = ("system", "developer")
_UNCACHEABLE_BLOCKS = ("thinking", "redacted_thinking")
_TIMESTAMP = re.compile(
    r"\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
    r"|\d\d?[./]\d\d?[./]\d{4}"
    r"|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
    r"|(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?(?:\d\d? )?"
    r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* (?:\d\d?,? )?\d{4}"
    r"|\b1\d{9}(?:\d{3}|\.\d+)?\b"  # Unix time
)
_RANDOM_ID = re.compile(r"\b[0-9a-f]{8}(?:-?[0-9a-f]{4}){2,6}\b", re.IGNORECASE)
_EXCERPT = 30
# Fields of a request that the cache depends on, with the values that mean the same as leaving one out.
_SETTINGS = {"model": (), "tool_choice": ("auto", {"type": "auto"}), "thinking": ({"type": "disabled"},)}

Cause = Literal[
    "timestamp", "random id", "key order", "tool order", "tool list", "whitespace", "setting", "edit"
]
_FIXES: dict[Cause, str] = {
    "timestamp": "Move the time to the latest message, or offer it as a tool.",
    "random id": "Keep per-request ids out of the prompt, or put them last.",
    "key order": "Serialise JSON with sorted keys.",
    "tool order": "Sort the tools by name.",
    "tool list": "Send every tool each time, and restrict the choice instead.",
    "whitespace": "Send earlier text back exactly as it was.",
    "setting": "Keep this field the same from one request to the next.",
    "edit": "Append a new message instead of changing or dropping an earlier one.",
}


@dataclass(frozen=True)
class Difference:
    """Where a prompt stops matching the one before it, the text there in each, and the likely cause."""

    where: str
    before: str
    after: str
    cause: Cause

    def __str__(self) -> str:
        return (
            f"The prompts first differ in {self.where}: {self.before!r} became {self.after!r}. "
            f"Likely cause: {self.cause}. {_FIXES[self.cause]}"
        )


def with_breakpoints(prompt: Any) -> Any:
    """A copy with `cache_control` at the end of the system prompt and of the last two user or tool turns.

    The earlier of those two is where the previous request ended. Of the breakpoints already there, only
    one on the tools or on the request itself stays, so there are never more than the provider's four.
    Whatever was cached for an hour still is.

        response = client.messages.create(**with_breakpoints(request))
    """
    marked = copy.deepcopy(prompt)
    request = _as_request(marked)
    messages = request["messages"]
    system = _system_messages(messages)
    marked_tools = [tool for tool in _blocks(request.get("tools")) if tool.get("cache_control")]
    # A mark for an hour may not follow a shorter one, so each part lasts at least as long as the next.
    automatic = request.get("cache_control")
    in_messages = _longest([automatic, *_take_marks(messages[len(system) :])])
    in_system = _longest([in_messages, *_take_marks(request.get("system")), *_take_marks(system)])
    in_tools = _longest([in_system, *_take_marks(marked_tools)])
    if automatic:
        request["cache_control"] = in_messages
    if marked_tools and not (automatic and (system or request.get("system"))):
        marked_tools[-1]["cache_control"] = in_tools
    elif automatic:
        in_system = in_tools
    if request.get("system"):
        _mark(request, "system", in_system)
    elif system:
        _mark(system[-1], "content", in_system)
    ends_of_requests = [
        message
        for message, following in zip(messages, [*messages[1:], None], strict=False)
        if following is None or following.get("role") == "assistant"
    ]
    for message in ends_of_requests[-2:]:
        _mark(message, "content", in_system if message in system else in_messages)
    return marked


def routing_key(prompt: Any) -> str:
    """A digest of the tools and the system prompt: requests that share it belong on one worker.

    It is the same in every process and at every step, whatever the order of tools and keys.

        response = client.chat.completions.create(**request, prompt_cache_key=routing_key(request))
    """
    request = _as_request(prompt)
    system = [request.get("system"), *(each.get("content") for each in _system_messages(request["messages"]))]
    prefix = (
        sorted(_dump(_unmarked(tool), sort_keys=True) for tool in request.get("tools") or ()),
        [_text_of(content) for content in system if content],
    )
    return hashlib.sha256(json.dumps(prefix).encode()).hexdigest()[:32]


def first_difference(before: Any, after: Any) -> Difference | None:
    """Why `after` cannot reuse all that was cached for `before`; None if it only appends to it.

    Both are prompts as above, or both are rendered text.

        if difference := first_difference(last_request, request):
            print(difference)
    """
    if isinstance(before, str) and isinstance(after, str):
        return None if after.startswith(before) else _in_text("the text", before, after)
    old, new = _as_request(before), _as_request(after)
    tools = (request.get("tools") or () for request in (old, new))
    if difference := _in_setting("model", old, new) or _in_tools(*tools):
        return difference
    new_parts = _parts(new)
    for where, old_text in _parts(old):
        _, new_text = next(new_parts, (where, ""))
        if old_text != new_text:
            return _in_text(where, old_text, new_text)
        if where == "system" and (
            difference := _in_setting("tool_choice", old, new) or _in_setting("thinking", old, new)
        ):
            return difference
    return None


def _as_request(prompt: Any) -> Any:
    request = prompt if isinstance(prompt, Mapping) else {"messages": prompt}
    messages = request.get("messages")
    if not isinstance(messages, list | tuple) or not all(isinstance(each, Mapping) for each in messages):
        raise MaskdecodeError(
            "A prompt is a list of message dicts, or a request dict that has one under 'messages'. "
            "Convert an SDK's objects with model_dump(), and decode token ids to text."
        )
    for content in (request.get("system"), *(message.get("content") for message in messages)):
        if not isinstance(content, str | list | tuple | None):
            raise MaskdecodeError(f"Content is a string or a list of blocks, not {content!r:.60}.")
    if not isinstance(request.get("tools"), list | tuple | None):
        raise MaskdecodeError(f"A request's tools are a list, not {request['tools']!r:.60}.")
    return request


def _system_messages(messages: Sequence[Any]) -> Sequence[Any]:
    others = (index for index, message in enumerate(messages) if message.get("role") not in _SYSTEM_ROLES)
    return messages[: next(others, len(messages))]


def _blocks(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in content or () if isinstance(block, dict)]


def _take_marks(content: Any) -> list[Any]:
    """Removes the marks of these messages, tools or blocks, and of the blocks inside them."""
    marks = []
    for block in _blocks(content) if isinstance(content, list | tuple) else ():
        marks += [block.pop("cache_control", None), *_take_marks(block.get("content"))]
        marks += _take_marks([block.get("source")])  # a document that is made of blocks
    return marks


def _longest(marks: Sequence[Any]) -> dict[str, str]:
    hour = any(isinstance(mark, Mapping) and mark.get("ttl") == "1h" for mark in marks)
    return {"type": "ephemeral", "ttl": "1h"} if hour else {"type": "ephemeral"}


def _mark(holder: dict[str, Any], key: str, mark: Mapping[str, str]) -> None:
    blocks = _blocks(holder.get(key))
    for block in reversed(blocks):
        if block.get("type") not in _UNCACHEABLE_BLOCKS and block.get("text") != "":
            block["cache_control"] = dict(mark)
            if isinstance(holder[key], str):
                holder[key] = blocks
            return


def _unmarked(entry: Any) -> Any:
    if not isinstance(entry, Mapping):
        return entry
    return {key: value for key, value in entry.items() if key != "cache_control"}


def _dump(value: Any, sort_keys: bool = False) -> str:
    def plain(other: Any) -> Any:
        if not hasattr(other, "model_dump"):
            raise MaskdecodeError(f"A request holds JSON only, and this has a {type(other).__name__} in it.")
        return other.model_dump(mode="json", exclude_none=True)

    return json.dumps(value, ensure_ascii=False, sort_keys=sort_keys, default=plain)


def _text_of(content: Any) -> str:
    """The same for a string and for its text block, with or without a breakpoint."""
    blocks = [content] if isinstance(content, str) else content or ()
    return "\n".join(map(_text_of_block, blocks))


def _text_of_block(block: Any) -> str:
    match block:
        case str(text) | {"text": str(text)}:
            return text
    return _dump(_unmarked(block))


def _parts(request: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What follows the tools, in the order that providers cache it."""
    yield "system", _text_of(request.get("system"))
    for index, message in enumerate(request["messages"]):
        yield f"messages[{index}].role", str(message.get("role"))
        yield f"messages[{index}].content", _text_of(message.get("content"))
        rest = {
            key: value
            for key, value in sorted(_unmarked(message).items())
            if key not in ("role", "content") and value is not None
        }
        yield f"messages[{index}]", _dump(rest)


def _in_setting(field: str, *requests: Mapping[str, Any]) -> Difference | None:
    values = (request.get(field) for request in requests)
    before, after = (_dump(None if each in _SETTINGS[field] else each, sort_keys=True) for each in values)
    return None if before == after else Difference(field, before, after, "setting")


def _in_tools(before: Sequence[Any], after: Sequence[Any]) -> Difference | None:
    old, new = ([_dump(_unmarked(tool)) for tool in tools] for tools in (before, after))
    if old == new:
        return None
    index = shared_length(old, new)
    old_names, new_names = ([_name(json.loads(tool)) for tool in tools] for tools in (old, new))
    if old_names == new_names:
        return _in_text(f"tools[{index}]", old[index], new[index], otherwise="tool list")
    cause: Cause = "tool order" if sorted(old_names) == sorted(new_names) else "tool list"
    was, now = ("".join(names[index : index + 1]) for names in (old_names, new_names))
    return Difference(f"tools[{index}]", was, now, cause)


def _name(tool: Any) -> str:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return str(name)
    return "" if isinstance(tool, dict) else str(tool)


def _in_text(where: str, before: str, after: str, otherwise: Cause = "edit") -> Difference:
    at = shared_length(before, after)
    excerpt = slice(max(at - _EXCERPT, 0), at + _EXCERPT)
    cause = _cause(before, after, at) or otherwise
    return Difference(f"{where}, at character {at}", before[excerpt], after[excerpt], cause)


def _cause(before: str, after: str, at: int) -> Cause | None:
    if _spans(_TIMESTAMP, before, at) and _spans(_TIMESTAMP, after, at):
        return "timestamp"
    if _spans(_RANDOM_ID, before, at) and _spans(_RANDOM_ID, after, at):
        return "random id"
    rests = [text[at : at + 10 * _EXCERPT] for text in (before, after)]
    old_rest, new_rest = ("".join(rest.split())[:_EXCERPT] for rest in rests)
    if (all(rests) and old_rest == new_rest) or before.split() == after.split():
        return "whitespace"
    old, new = _object_at(before, at), _object_at(after, at)
    if old is not None and old == new:
        return "key order"
    old_tools, new_tools = _rendered_tools(before), _rendered_tools(after)
    if old_tools != new_tools and "<tools>" in before[:at] and "</tools>" in before[at:] + after[at:]:
        return "tool order" if sorted(old_tools) == sorted(new_tools) else "tool list"
    return None


def _spans(pattern: re.Pattern[str], text: str, at: int) -> bool:
    nearby = pattern.finditer(text, max(at - 2 * _EXCERPT, 0), at + 2 * _EXCERPT)
    return any(found.start() <= at <= found.end() for found in nearby)


def _object_at(text: str, at: int) -> Any:
    """The innermost JSON object that holds position `at`, also one inside a JSON string, or None."""
    start = at
    while (start := text.rfind("{", max(at - 10_000, 0), start)) >= 0:
        for candidate in (text[start:], text[start:].replace('\\"', '"')):
            try:
                value, length = json.JSONDecoder().raw_decode(candidate)
            except (ValueError, RecursionError):
                continue
            if start + length > at:
                return value
    return None


def _rendered_tools(text: str) -> list[str]:
    """The lines of the tool list in a rendered Hermes or Qwen system prompt."""
    return [
        line
        for listing in re.findall(r"<tools>(.*?)</tools>", text, re.DOTALL)
        for line in listing.split("\n")
    ]
