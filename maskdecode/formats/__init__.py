"""Wire formats. Each is a description that the one machine and the one parser both follow."""

import json
import re
from dataclasses import dataclass

from maskdecode.errors import MaskdecodeError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

ID_CHARACTER = "#"
"""Stands for one ASCII letter or digit in a format's text."""

ID_MEMBER = re.compile(f'(, "\\w+": ")({ID_CHARACTER}+)"')
"""How a `tail` starts if the model writes an id for each call."""


@dataclass(frozen=True)
class XmlArguments:
    """Arguments as `key_open KEY key_close VALUE value_close`, repeated, and then `end`."""

    key_open: str
    key_close: str
    value_close: str
    end: str


@dataclass(frozen=True)
class Format:
    """A turn's calls are `opening lead CALL (separator CALL)* closing`.

    A CALL is `head NAME middle ARGUMENTS tail`. The texts are as the model's template writes them,
    but a space is optional everywhere except in `opening`.
    """

    name: str
    opening: str
    lead: str
    head: str
    middle: str
    tail: str
    separator: str | None  # None: one call a turn
    closing: str = ""
    tags: tuple[str, ...] = ()  # control tokens that this format reads as their text
    prose_first: bool = True  # False: `opening` opens a call only at the very start of a turn
    xml: XmlArguments | None = None  # None: the arguments are a JSON object

    def __post_init__(self) -> None:
        """Refuse what the mask and the parser could not read alike."""
        member = ID_MEMBER.match(self.tail)
        tail = self.tail[member.end() :] if member else self.tail
        if not self.opening[:1].strip():
            fault = "start `opening` with a visible character"
        elif not self.middle[:1].strip(" "):
            fault = "start `middle` with what ends a name, which cannot be an optional space"
        elif self.separator is not None and not (self.separator + self.head).strip():
            fault = "give `separator` or `head` a visible character, to tell a further call from text"
        elif ID_CHARACTER in f"{self.lead}{self.head}{self.middle}{tail}{self.separator}{self.closing}":
            fault = f'use {ID_CHARACTER} only for an id, in a `tail` that starts like \', "id": "####"\''
        else:
            return
        raise MaskdecodeError(f"Format {self.name!r} cannot be followed: {fault}.")


HERMES = Format(
    "hermes",
    opening="<tool_call>",
    lead="\n",
    head='{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
    tags=("<tool_call>", "</tool_call>"),
)

QWEN_XML = Format(
    "qwen-xml",
    opening="<tool_call>",
    lead="\n",
    head="<function=",
    middle=">\n",
    tail="\n</tool_call>",
    separator="\n<tool_call>\n",
    tags=("<tool_call>", "</tool_call>"),
    xml=XmlArguments(
        key_open="<parameter=", key_close=">\n", value_close="\n</parameter>\n", end="</function>"
    ),
)

MISTRAL = Format(
    "mistral",
    opening="[TOOL_CALLS]",
    lead="[",
    head='{"name": "',
    middle='", "arguments": ',
    tail=f', "id": "{ID_CHARACTER * 9}"}}',
    separator=", ",
    closing="]",
    tags=("[TOOL_CALLS]",),
)

MISTRAL_V13 = Format(
    "mistral-v13",
    opening="[TOOL_CALLS]",
    lead="",
    head="",
    middle="[ARGS]",
    tail="",
    separator="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[ARGS]"),
)

LLAMA3 = Format(
    "llama3",
    opening='{"name":',
    lead=' "',
    head="",
    middle='", "parameters": ',
    tail="}",
    separator=None,
    prose_first=False,
)

FORMATS = {wire.name: wire for wire in (HERMES, QWEN_XML, MISTRAL, MISTRAL_V13, LLAMA3)}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise MaskdecodeError(f"Unknown format {name!r}: pass one of {', '.join(map(repr, FORMATS))}.")
    return FORMATS[name]


def written_name(name: str, middle: str) -> str:
    """A tool's name as it stands before a format's `middle`: escaped if it is in a JSON string."""
    return json.dumps(name, ensure_ascii=False)[1:-1] if middle.startswith('"') else name
