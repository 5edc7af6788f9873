"""Renders made-up turns through a chat template, and compares the texts that come out."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from maskdecode.formats.spelling import MARKER, SLOT

Render = Callable[..., str]
"""Takes messages, tools and a template's options. It may raise anything."""

Calls = Sequence[tuple[str, Mapping[str, Any]]]

# Words that no template holds, and that pass through any filter.
QUESTION, RESULT, TEXT, THOUGHT = "zqask", "zqresult", "zqtext", "zqthought"
TOOL, KEYS, ID_STEM = "zqtool", ("zqka", "zqkb", "zqkc", "zqkd", "zqke", "zqkf"), "zqidzqid"

THINKING_ON: dict[str, Any] = {"enable_thinking": True, "thinking": True}
THINKING_OFF: dict[str, Any] = dict.fromkeys(THINKING_ON, False)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_SWITCH = re.compile(r"\A ?/\w+")  # such as /nothink, which some templates add to the question
_ASKED = {"role": "user", "content": QUESTION}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": TOOL,
            "description": "A probe.",
            "parameters": {
                "type": "object",
                "properties": {KEYS[0]: {"type": "string", "description": "A key."}},
                "required": [],
            },
        },
    }
]


class Underivable(Exception):
    """The template's calls have a shape that no Format describes."""


class _Manner(NamedTuple):
    """How a template wants its calls."""

    no_content: str | None = ""
    as_json_text: bool = False
    name_in_id: bool = False  # Kimi's templates write the id alone, and count on it to hold the name
    no_reasoning: str | None = None


_MANNERS = (
    _Manner(),
    _Manner(as_json_text=True),
    _Manner(no_content=None),
    _Manner(no_content=None, as_json_text=True),
    _Manner(name_in_id=True),
    _Manner(no_reasoning=""),
)


class Prober:
    """Each text is what follows the user's question. None: the template refused."""

    def __init__(self, render: Render) -> None:
        self._render, self._manner = render, _MANNERS[0]
        self.error: Exception | None = None  # the first refusal

    def find_a_call(self) -> str | None:
        """Settle how the template wants calls, and return one. None if it writes none."""
        for self._manner in _MANNERS:
            text = self.turn([(TOOL, {KEYS[0]: 1})]) or ""
            if TOOL in text and KEYS[0] in text and f"{{'{KEYS[0]}'" not in text:
                return text
        return None

    def prompt(self, *, opened: bool = True, **options: Any) -> str | None:
        return self._tail([], add_generation_prompt=opened, **options)

    def turn(
        self,
        calls: Calls = (),
        *,
        text: str | None = "",
        thought: str = "",
        id_stem: str = ID_STEM,
        followed: bool = False,
        **options: Any,
    ) -> str | None:
        """`followed`: by a result if there are calls and else by the user, and then by a turn's header."""
        manner = self._manner
        message: dict[str, Any] = {"role": "assistant", "content": manner.no_content if text == "" else text}
        if thought or manner.no_reasoning is not None:
            message |= dict.fromkeys(_REASONING_KEYS, thought)
        written = []
        for index, (name, arguments) in enumerate(calls):
            given = json.dumps(arguments, ensure_ascii=False) if manner.as_json_text else arguments
            identity = f"functions.{name}:{index}" if manner.name_in_id else f"{id_stem}{index}"
            written.append(
                {"id": identity, "type": "function", "function": {"name": name, "arguments": given}}
            )
        if written:
            message["tool_calls"] = written
            after = {"role": "tool", "tool_call_id": written[0]["id"], "name": TOOL, "content": RESULT}
        else:
            after = {"role": "user", "content": RESULT}
        return self._tail(
            [message, after] if followed else [message], add_generation_prompt=followed, **options
        )

    def _tail(self, messages: list[dict[str, Any]], **options: Any) -> str | None:
        try:
            text = self._render([_ASKED, *messages], _TOOLS, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            self.error = self.error or error
            return None
        return _SWITCH.sub("", text.rpartition(QUESTION)[2])


class Pieces:
    """Compares texts so that no token, marker or word is ever cut in two."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._token = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
        self._piece = re.compile(rf"{MARKER.pattern}|{self._token.pattern}|{SLOT.pattern}|\w+|(?s:.)")

    def of(self, text: str) -> list[str]:
        return [found[0] for found in self._piece.finditer(text)]

    def tokens(self, text: str) -> list[str]:
        return self._token.findall(text)

    def common_start(self, texts: Iterable[str]) -> str:
        """Less any bracket that the texts open and then fill differently."""
        first, *others = map(self.of, texts)
        shared = _shared(first, others)
        while shared and _is_bracket(shared[-1], "<", ("Ps", "Pi")):
            shared.pop()
        return "".join(shared)

    def common_end(self, texts: Iterable[str]) -> str:
        first, *others = (self.of(text)[::-1] for text in texts)
        shared = _shared(first, others)
        while shared and len(shared) < len(first) and _is_bracket(shared[-1], ">", ("Pe", "Pf")):
            shared.pop()
        return "".join(reversed(shared))


def _shared(first: list[str], others: list[list[str]]) -> list[str]:
    count = 0
    with suppress(IndexError):
        while all(other[count] == first[count] for other in others):
            count += 1
    return first[:count]


def _is_bracket(piece: str, angle: str, categories: tuple[str, str]) -> bool:
    return piece == angle or (len(piece) == 1 and unicodedata.category(piece) in categories)


def between(text: str, start: str, end: str) -> str:
    """What stands behind the first `start`, up to the next `end`."""
    _, found, rest = text.partition(start)
    inside, closed, _ = rest.partition(end)
    if not (found and closed):
        raise Underivable
    return inside
