"""Prefills. The choice only ever changes what comes after the assistant's role header."""

from __future__ import annotations

import os.path
import warnings
from typing import NamedTuple

from maskdecode.compiler.program import Program
from maskdecode.errors import MaskdecodeWarning
from maskdecode.formats import Format, written_name
from maskdecode.spec.choice import Choice
from maskdecode.tokens.template import ChatTemplate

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


def prefill(program: Program, choice: Choice) -> Prefill:
    """The text that starts a reply in the mode of `choice`."""
    wire, allowed = program.wire, program.allowed(choice)
    text = wire.opening + wire.lead if choice.mode in ("required", "specified") else ""
    prefix = ""
    if choice.mode == "specified":
        prefix = os.path.commonprefix(allowed)  # noqa: RUF071 - these are names, not paths
        text += wire.head + written_name(prefix, wire.middle)
    return Prefill(text, pins=sum(tool.name.startswith(prefix) for tool in program.tools) == len(allowed))


def template_format(template: ChatTemplate) -> str | None:
    """The name of the format that the chat template plainly writes, if there is one."""
    source = template.source.replace('\\"', '"')
    return next((name for name, signs in _TEMPLATE_SIGNS.items() if all(s in source for s in signs)), None)


def warn_of_other_format(template: ChatTemplate, wire: Format) -> None:
    if (written := template_format(template)) not in (None, wire.name):
        warnings.warn(
            f"The chat template of {template.owner} writes calls in the {written!r} format, but "
            f"the guide is compiled for {wire.name!r}. Pass format={written!r}.",
            MaskdecodeWarning,
            stacklevel=3,
        )
