"""Prompts and prefills. The choice only ever changes what comes after the assistant's role header."""

from __future__ import annotations

import os.path
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

from maskdecode.errors import MaskdecodeWarning
from maskdecode.formats import THINK_CLOSE, THINK_OPEN, Format, written_name
from maskdecode.spec.choice import Choice, as_choice
from maskdecode.text.chat import encode_rendered, render
from maskdecode.text.turns import open_turn
from maskdecode.tokens.vocabulary import tokenizer_name

if TYPE_CHECKING:
    from maskdecode.guide import Guide

# What a chat template holds if it writes each format. The first that fits is the one.
_TEMPLATE_SIGNS = {
    "qwen-xml": ("<tool_call>", "<function=", "<parameter="),
    "mistral-v13": ("[TOOL_CALLS]", "[ARGS]"),
    "mistral": ("[TOOL_CALLS]",),
    "hermes": ("<tool_call>", '"name'),
    "llama3": ("<|start_header_id|>", '"parameters": '),
}


class Prefill(NamedTuple):
    text: str
    pins: bool  # whether the tools whose calls can begin with `text` are exactly the allowed ones


def prefill(guide: Guide, choice: Any) -> Prefill:
    """The text that starts a reply in the mode of `choice`."""
    choice, wire = as_choice(choice), guide._wire
    allowed = guide.allowed(choice)
    text = wire.opening + wire.lead if choice.mode in ("required", "specified") else ""
    prefix = ""
    if choice.mode == "specified":
        prefix = os.path.commonprefix(allowed)  # noqa: RUF071 - these are names, not paths
        text += wire.head + written_name(prefix, wire.middle)
    return Prefill(text, pins=sum(tool.name.startswith(prefix) for tool in guide.tools) == len(allowed))


def prompt(guide: Guide, messages: Any, choice: Any, **options: Any) -> list[int]:
    """The chat template with every tool, and then as much of the prefill as is safe to fix in tokens."""
    choice = as_choice(choice)
    guide.allowed(choice)  # a choice that does not fit is refused even where no prefill follows
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    ids = encode_rendered(guide, render(guide, messages, **options))
    return ids + _prefill_ids(guide, choice, ids) if options["add_generation_prompt"] else ids


def _prefill_ids(guide: Guide, choice: Choice, ids: list[int]) -> list[int]:
    text = prefill(guide, choice).text
    if not text or _may_think(guide, choice, ids):
        return []
    # The forced tokens hold back any that the model might rather spell as part of a longer one.
    kept, rest = [], text.encode().replace(b" ", b"")  # a format's spaces are optional
    for token in guide.matcher(choice, after=ids).forced():
        spelling = guide._vocabulary.spellings[token].replace(b" ", b"")
        if not rest or not rest.startswith(spelling):
            break
        kept.append(token)
        rest = rest[len(spelling) :]
    # A prefill that the processor could not find again, for want of a role header, would be written twice.
    return kept if open_turn(guide, ids + kept) == open_turn(guide, ids) + kept else []


def _may_think(guide: Guide, choice: Choice, ids: list[int]) -> bool:
    vocabulary = guide._vocabulary
    if not vocabulary.thinks:
        return False
    turn = b"".join(vocabulary.spellings[token] for token in open_turn(guide, ids))
    return THINK_CLOSE.encode() not in turn and (choice.max_thinking != 0 or THINK_OPEN.encode() in turn)


def template_format(tokenizer: Any) -> str | None:
    """The name of the format that the chat template plainly writes, if there is one."""
    template = tokenizer.chat_template or ""
    source = "".join(template.values()) if isinstance(template, dict) else template
    source = source.replace('\\"', '"')
    return next((name for name, signs in _TEMPLATE_SIGNS.items() if all(s in source for s in signs)), None)


def warn_of_other_format(tokenizer: Any, wire: Format) -> None:
    if (written := template_format(tokenizer)) not in (None, wire.name):
        warnings.warn(
            f"The chat template of {tokenizer_name(tokenizer)} writes calls in the {written!r} format, but "
            f"the guide is compiled for {wire.name!r}. Pass format={written!r}.",
            MaskdecodeWarning,
            stacklevel=3,
        )
