"""What vLLM's renderer does with tools. It is asked once, at the start, since it may not use the template."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.renderers.hf import HfRenderer

import maskdecode as md
from maskdecode.hosts._request import Catalog, Guides

_NAME, _ARGUMENTS, _ID = "probe_4e1f", {"key": "value"}, "probe0000"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "?", "parameters": _SCHEMA}}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": json.dumps(_ARGUMENTS)}}
_QUESTION = {"role": "user", "content": "?"}
_TURN = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "?"}
_ANSWER = {"role": "assistant", "content": "?"}
_NOTE = {"role": "system", "content": "note_4e1f"}


class Habits(NamedTuple):
    shows_tools: bool
    appends_system: bool  # a later system message is written where it stands


async def probe(renderer: Any, guides: Guides) -> Habits:
    """Raises if the prompt would teach the model another format than the mask has."""

    async def render(*messages: dict[str, Any]) -> list[int]:
        request = ChatCompletionRequest(messages=list(messages))
        _, (prompt,) = await renderer.preprocess_chat(request, list(messages), _TOOLS)
        return list(prompt["prompt_token_ids"])

    decode = renderer.renderer.tokenizer.decode
    guide = guides.of(Catalog(json.dumps(_TOOLS), ()))
    question = await render(_QUESTION)
    if not isinstance(renderer.renderer, HfRenderer):  # the guide's format is proved on the chat template
        _require_readable(guide, question, await render(_QUESTION, _TURN, _RESULT), renderer.renderer)
    appends_system = False
    with suppress(Exception):  # templates raise what they like
        before = decode(await render(_QUESTION, _ANSWER, _QUESTION))
        behind = decode(await render(_QUESTION, _ANSWER, _QUESTION, _NOTE))
        appends_system = _NOTE["content"] in behind and behind.startswith(before.rpartition("?")[0])
    return Habits(_NAME in decode(question), appends_system)


def _require_readable(guide: md.Guide, question: list[int], chat: list[int], renderer: Any) -> None:
    shared = next(
        (at for at, pair in enumerate(zip(question, chat, strict=False)) if pair[0] != pair[1]), None
    )
    start = len(question) if shared is None else shared
    stream = guide.stream(after=chat[:start])
    stream.feed(chat[start:])
    stream.finish()
    if [(call.name, call.arguments, call.errors) for call in stream.reply.calls] != [(_NAME, _ARGUMENTS, [])]:
        raise md.TokenizerError(
            f"vLLM's {type(renderer).__name__} does not write calls in the {guide.format!r} format, which "
            "the mask would enforce. Start with --tokenizer-mode hf and a --chat-template that writes the "
            "model's calls."
        )
