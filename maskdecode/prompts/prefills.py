"""Prefills. The choice only ever changes what comes after the assistant's role header."""

import os.path
from typing import NamedTuple

from maskdecode.compiler.program import Program
from maskdecode.formats.spelling import filled
from maskdecode.formats.writing import up_to_name
from maskdecode.spec.choice import Choice


class Prefill(NamedTuple):
    text: str
    pins: bool  # whether the tools whose calls can begin with `text` are exactly the allowed ones


def prefill(program: Program, choice: Choice) -> Prefill:
    """The text that starts a reply in the mode of `choice`."""
    format, allowed = program.format, program.allowed(choice)
    text, prefix = "", ""
    if choice.mode == "required":
        text = format.margin + format.opening + filled(format.lead)
    elif choice.mode == "specified":
        prefix = os.path.commonprefix(allowed)  # noqa: RUF071 - these are names, not paths
        text = format.margin + up_to_name(format, prefix)
    return Prefill(text, pins=sum(tool.name.startswith(prefix) for tool in program.listed) == len(allowed))
