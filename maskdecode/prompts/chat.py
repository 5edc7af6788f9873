"""Renders a chat template so that only the template's own markup becomes control tokens and tags.

`render` hides each piece of markup that messages or tools spell behind a placeholder. `encode_rendered`
makes tokens of the markup that is left, and puts what was hidden back as ordinary text.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.parser.codec import Codec
from maskdecode.prompts.fitting import RESULT_CLOSE, fitted
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.results import Message
from maskdecode.prompts.shield import shielded, unshield, with_arguments_unwrapped, wrapped_arguments
from maskdecode.prompts.tool_changes import ToolChanges, shown
from maskdecode.spec.recent import Recent
from maskdecode.spec.tools import Tool
from maskdecode.templates.prober import TOOLS, Render
from maskdecode.templates.traits import Traits, as_needed, probe
from maskdecode.tokens.template import ChatTemplate

_FIXED_OPTIONS = ("tools", "tokenize", "return_tensors", "return_dict", "padding", "truncation", "max_length")
_ENDING_OPTIONS = ("add_generation_prompt", "continue_final_message")

_traits: Recent[tuple[str, str, bool], Traits] = Recent(capacity=1 << 22)  # characters of their keys


def render(codec: Codec, messages: Any, tools: Iterable[Tool] | None = None, /, **options: Any) -> str:
    """The chat template's text, for `encode_rendered`. `tools` are those that the guide lists, unless given.

    `options` go to the template, `add_generation_prompt` among them.
    """
    tools = codec.program.listed if tools is None else tools
    definitions = shielded([shown(tool) for tool in tools], codec.vocabulary)
    traits = traits_of(codec, bool(definitions), options)
    options = _read_options(codec, options)
    history = read_messages(ToolChanges(codec.program).replay(messages))
    history = [_shielded_message(message, codec, traits) for message in history]
    history = fitted(history, definitions, traits, codec.format)
    listed = definitions if traits.lists_tools else []
    needs = traits.text_as_parts, traits.needs_reasoning
    as_asked = as_needed(partial(_apply_template, codec.template, options), *needs)
    closed = as_needed(_closed_render(codec.template, options), *needs)
    text = as_asked(history, listed)
    _require_all_written(closed, history, bool(listed), codec.template.owner)
    return with_arguments_unwrapped(text)


def encode_rendered(codec: Codec, text: str, *, first: bool = True) -> list[int]:
    """The ids of what `render` returned, or of a part of it. `first`: this part starts the sequence."""
    vocabulary = codec.vocabulary
    pieces = vocabulary.markup_pattern.split(text)
    pieces[::2] = map(unshield, pieces[::2])
    return vocabulary.encode_template(pieces, first=first)


def traits_of(codec: Codec, has_tools: bool, options: Mapping[str, Any]) -> Traits:
    """Some tokenizers keep a second template for chats with tools, and options may switch to another."""
    options = _read_options(codec, options)
    options = {key: value for key, value in options.items() if key not in _ENDING_OPTIONS}
    key = codec.template.source, repr(options), has_tools
    if (traits := _traits.get(key)) is None:
        traits = probe(_closed_render(codec.template, options), has_tools)
        _traits.put(key, traits, len(key[0]) + len(key[1]))
    return traits


def _read_options(codec: Codec, options: Mapping[str, Any]) -> dict[str, Any]:
    if not (options.get("chat_template") or codec.template.source):
        raise TokenizerError(
            f"{codec.template.owner} has no chat template. Use an instruction-tuned model's tokenizer, "
            "compile with Vocabulary.from_tokenizer(tokenizer, chat_template=...), or write the prompt "
            "yourself: the processor needs no template."
        )
    if fixed := [option for option in _FIXED_OPTIONS if option in options]:
        raise MaskdecodeError(f"A prompt is a list of ids with all of the guide's tools: drop {fixed[0]}=.")
    markup = ("chat_template", "bos_token", "eos_token")
    return {
        key: value if key in markup else shielded(value, codec.vocabulary) for key, value in options.items()
    }


def _shielded_message(message: Message, codec: Codec, traits: Traits) -> Message:
    vocabulary, role, content = codec.vocabulary, message["role"], message["content"]
    if role == "tool":
        # Where the wrapper is plain text too, no choice of tokens tells the two apart. JSON's escape does.
        for closer in {RESULT_CLOSE, traits.result_close} - vocabulary.markup.keys():
            content = content.replace(closer, closer.replace("/", "\\/"))
    if "tool_calls" in message:
        message = message | {"tool_calls": list(map(_with_arguments_as_dict, message["tool_calls"]))}
    own_tags = codec.tags if role == "assistant" else ()
    fields = shielded(message | {"content": ""}, vocabulary)
    return fields | {"content": shielded(content, vocabulary, own_tags)}


def _with_arguments_as_dict(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call | {"function": call["function"] | {"arguments": wrapped_arguments(arguments)}}
    return call


def _closed_render(template: ChatTemplate, options: Mapping[str, Any]) -> Render:
    return partial(_apply_template, template, {**options, **dict.fromkeys(_ENDING_OPTIONS, False)})


def _apply_template(
    template: ChatTemplate, options: dict[str, Any], messages: list[Message], tools: list[Any]
) -> str:
    from jinja2 import TemplateError

    try:
        return template.render(messages, tools or None, **options)
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise MaskdecodeError(
            f"The chat template of {template.owner} failed: {unshield(str(error))}. "
            "Change the messages or options to suit it."
        ) from error


def _require_all_written(render: Render, messages: list[Message], has_tools: bool, owner: str) -> None:
    """Renders the history again with a number for each text, since templates trim and escape texts."""
    marked = [each | {"content": each["content"] and f"~{index}~"} for index, each in enumerate(messages)]
    written = {each["content"].strip("~") for each in marked}
    with suppress(MaskdecodeError):  # a template that reads the texts cannot be checked so
        written = set(render(marked, TOOLS if has_tools else []).split("~"))
    for index, message in enumerate(messages):
        if message["content"] and str(index) not in written:
            raise MaskdecodeError(
                f"The chat template of {owner} leaves out the message {unshield(message['content'])!r:.60}, "
                f"whose role is {message['role']!r}. Give it a role and a place that the template knows."
            )
