"""Renders a chat template so that only the template's own markup becomes control tokens and tags.

`render` hides each piece of markup that messages or tools spell behind a placeholder. `encode_rendered`
makes tokens of the markup that is left, and puts what was hidden back as ordinary text.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.formats import ID_CHARACTER, THINK_CLOSE, THINK_OPEN, Format, written_name
from maskdecode.spec.tools import Tool
from maskdecode.text.codec import Codec
from maskdecode.tokens.template import ChatTemplate
from maskdecode.tokens.vocabulary import Vocabulary

Message = dict[str, Any]

# Letters and digits pass through any template filter, and no message can guess these.
_SHIELD = secrets.token_hex(12)
_PLACEHOLDER = re.compile(f"{_SHIELD}([0-9a-f]+)x")

_RESULT_OPEN, _RESULT_CLOSE = "<tool_response>", "</tool_response>"
_FIXED_OPTIONS = ("tools", "tokenize", "return_tensors", "return_dict", "padding", "truncation", "max_length")

_TOOLS_PROMPT = """You are a function calling assistant. You may call these tools:
<tools>
{tools}
</tools>

To call a tool, write its name and arguments like this:
{example}"""


def render(codec: Codec, messages: Any, tools: Iterable[Tool] | None = None, /, **options: Any) -> str:
    """The chat template's text, for `encode_rendered`. `tools` are the guide's unless given.

    `options` go to the template, `add_generation_prompt` among them.
    """
    template, vocabulary = codec.template, codec.vocabulary
    if not (options.get("chat_template") or template.source):
        raise TokenizerError(
            f"{template.owner} has no chat template. Use an instruction-tuned model's tokenizer, compile "
            "with Vocabulary.from_tokenizer(tokenizer, chat_template=...), or write the prompt yourself: the "
            "processor needs no template."
        )
    if fixed := [option for option in _FIXED_OPTIONS if option in options]:
        raise MaskdecodeError(f"A prompt is a list of ids with all of the guide's tools: drop {fixed[0]}=.")
    options = {
        key: value if key == "chat_template" else _shield(value, vocabulary) for key, value in options.items()
    }
    history = [_shield_message(message, codec) for message in _read_messages(messages)]
    definitions = _shield(
        [_definition(tool) for tool in (codec.program.tools if tools is None else tools)], vocabulary
    )
    if _writes_tools(template, options):
        return _apply_template(template, history, definitions, options)
    return _apply_template(template, _with_tools_as_text(history, definitions, codec.wire), [], options)


def encode_rendered(codec: Codec, text: str, *, first: bool = True) -> list[int]:
    """The ids of what `render` returned, or of a part of it. `first`: this part starts the sequence."""
    vocabulary = codec.vocabulary
    pieces = vocabulary.markup_pattern.split(text)
    pieces[::2] = map(unshield, pieces[::2])
    return vocabulary.encode_template(pieces, first=first)


def unshield(text: str) -> str:
    """Rendered text as the model reads it."""
    return _PLACEHOLDER.sub(lambda hidden: bytes.fromhex(hidden[1]).decode(), text)


def _shield(value: Any, vocabulary: Vocabulary, keep: Collection[str] = ()) -> Any:
    """A copy of JSON-like data in which no string spells a markup token, but for those in `keep`."""
    if isinstance(value, str):
        return vocabulary.markup_pattern.sub(
            lambda found: found[0] if found[0] in keep else f"{_SHIELD}{found[0].encode().hex()}x", value
        )
    if isinstance(value, Mapping):
        return {_shield(key, vocabulary): _shield(item, vocabulary) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shield(item, vocabulary) for item in value]
    return value


def _shield_message(message: Message, codec: Codec) -> Message:
    vocabulary, content = codec.vocabulary, message["content"]
    if message["role"] == "tool" and _RESULT_CLOSE not in vocabulary.markup:
        # Where the wrapper is plain text too, no choice of tokens tells the two apart. JSON's escape does.
        content = content.replace(_RESULT_CLOSE, _RESULT_CLOSE.replace("/", "\\/"))
    own_tags = (*codec.wire.tags, THINK_OPEN, THINK_CLOSE) if message["role"] == "assistant" else ()
    return _shield(message | {"content": ""}, vocabulary) | {
        "content": _shield(content, vocabulary, own_tags)
    }


def _definition(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _apply_template(
    template: ChatTemplate, messages: list[Message], tools: list[Any], options: dict[str, Any]
) -> str:
    from jinja2 import TemplateError

    try:
        return template.render(messages, tools or None, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise MaskdecodeError(
            f"The chat template of {template.owner} failed: {unshield(str(error))}. "
            "Change the messages or options to suit it."
        ) from error


def _writes_tools(template: ChatTemplate, options: dict[str, Any]) -> bool:
    probe = _definition(Tool(_SHIELD, "?", {"type": "object", "properties": {}}))
    options = options | {"continue_final_message": False}
    return _SHIELD in _apply_template(template, [{"role": "user", "content": "?"}], [probe], options)


# Messages, in the shape that chat templates expect


def _read_messages(messages: Any) -> list[Message]:
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise MaskdecodeError(
            f'messages is {messages!r:.60}. Pass a list such as [{{"role": "user", "content": "..."}}].'
        )
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _read_message(given: Any, where: str) -> Message:
    given = _unwrapped(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise MaskdecodeError(f'{where} is {given!r:.60}. A message is a dict with "role" and "content".')
    if "content" not in given and given["role"] != "assistant":
        raise MaskdecodeError(f'{where} has no "content", only {list(given)!r:.60}. Put its text there.')
    message = {key: value for key, value in given.items() if value is not None and key != "tool_calls"}
    message["content"] = _read_content(given.get("content"), where)
    if message["role"] == "developer":  # OpenAI's newer word, which templates drop without a sign
        message["role"] = "system"
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise MaskdecodeError(f'The "tool_calls" of {where} are {calls!r:.60}. Pass a list of calls.')
        message["tool_calls"] = [_read_call(_unwrapped(call), where) for call in calls]
    return message


def _read_content(content: Any, where: str) -> str:
    match content:
        case None:
            return ""
        case str():
            return content
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case [*parts]:
            return "\n".join(_read_content(_unwrapped(part), where) for part in parts)
    raise MaskdecodeError(
        f"The content of {where} holds {content!r:.60}. Pass a string or text parts: serialise a tool's "
        'result first, and put calls under "tool_calls".'
    )


def _read_call(call: Any, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = function.get("arguments") or {}
        case _:
            raise MaskdecodeError(f'A call in {where} has no name. Write {{"function": {{"name": ...}}}}.')
    try:
        if isinstance(arguments, str):  # OpenAI's shape, which most templates would quote a second time
            arguments = json.loads(arguments)
        elif isinstance(arguments, Mapping):
            json.dumps(dict(arguments))
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskdecodeError(
            f"The arguments of {name!r} in {where} are not JSON ({error}). Pass a JSON object or a dict."
        ) from None
    if not isinstance(arguments, Mapping):
        raise MaskdecodeError(f"The arguments of {name!r} in {where} are {arguments!r:.60}. Pass an object.")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _unwrapped(value: Any) -> Any:
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


# For a template that knows nothing of tools, calls or results


def _with_tools_as_text(messages: list[Message], tools: list[Any], wire: Format) -> list[Message]:
    written: list[Message] = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"{_RESULT_OPEN}\n{message['content']}\n{_RESULT_CLOSE}" for message in group)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += (_with_calls_as_text(message, wire) for message in group)
    if not tools:
        return written
    example = {"function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}
    system = _TOOLS_PROMPT.format(tools="\n".join(map(_to_json, tools)), example=_calls_text([example], wire))
    if written[0]["role"] == "system":
        system = f"{written.pop(0)['content']}\n\n{system}"
    return [{"role": "system", "content": system}, *written]


def _with_calls_as_text(message: Message, wire: Format) -> Message:
    if "tool_calls" not in message:
        return message
    parts = (message["content"], _calls_text(message["tool_calls"], wire))
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _calls_text(calls: list[dict[str, Any]], wire: Format) -> str:
    texts = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        width = wire.tail.count(ID_CHARACTER)
        identity = re.sub("[^A-Za-z0-9]", "", str(call.get("id", ""))).rjust(width, "0")[-width:]
        tail = wire.tail.replace(ID_CHARACTER * width, identity) if width else wire.tail
        head = wire.head + written_name(name, wire.middle) + wire.middle
        texts.append(head + _arguments_text(arguments, wire) + tail)
    start = wire.opening + wire.lead
    return start + (wire.separator or "\n" + start).join(texts) + wire.closing


def _arguments_text(arguments: Mapping[str, Any], wire: Format) -> str:
    if (xml := wire.xml) is None:
        return _to_json(arguments)
    values = {key: value if isinstance(value, str) else _to_json(value) for key, value in arguments.items()}
    members = (f"{xml.key_open}{key}{xml.key_close}{value}{xml.value_close}" for key, value in values.items())
    return "".join(members) + xml.end


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
