"""Renders made-up turns through a chat template, and compares the texts that come out."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from maskdecode.formats.spelling import MARKER, SLOT

Message = dict[str, Any]

Render = Callable[..., str]
"""Takes messages, tools and a template's options. It may raise anything."""

Calls = Sequence[tuple[str, Mapping[str, Any]]]

# Words that no template holds, and that pass through any filter.
QUESTION, RESULT, TEXT, THOUGHT = "zqask", "zqresult", "zqtext", "zqthought"
TOOL, DESCRIPTION = "zqtool", "A probe."
KEYS = ("zqka", "zqkb", "zqkc", "zqkd", "zqke", "zqkf")
ID_STEM = "zqidzqid"  # with a digit, the nine characters that Mistral's templates demand

ASKED = {"role": "user", "content": QUESTION}
_PARAMETERS = {
    "type": "object",
    "properties": {KEYS[0]: {"type": "string", "description": "A key."}},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": TOOL, "description": DESCRIPTION, "parameters": _PARAMETERS}}
]

THINKING_ON: dict[str, Any] = {"enable_thinking": True, "thinking": True}
THINKING_OFF: dict[str, Any] = dict.fromkeys(THINKING_ON, False)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_SWITCH = re.compile(r"\A ?/\w+")  # such as /nothink, which some templates add to the question


class Underivable(Exception):
    """The template's calls have a shape that no Format describes."""


class Manner(NamedTuple):
    """How a template wants its calls."""

    no_content: str | None = ""
    as_json_text: bool = False
    name_in_id: bool = False  # Kimi's templates write the id alone, and count on it to hold the name
    needs_reasoning: bool = False
    id_stem: str = ID_STEM

    def exchange(self, calls: Calls, text: str | None = "", thought: str = "") -> list[Message]:
        """An assistant's turn, and the result of each call."""
        turn: Message = {"role": "assistant", "content": self.no_content if text == "" else text}
        if thought or self.needs_reasoning:
            turn |= dict.fromkeys(_REASONING_KEYS, thought)
        results = []
        for index, (name, arguments) in enumerate(calls):
            given = json.dumps(arguments, ensure_ascii=False) if self.as_json_text else arguments
            identity = f"functions.{name}:{index}" if self.name_in_id else f"{self.id_stem}{index}"
            call = {"id": identity, "type": "function", "function": {"name": name, "arguments": given}}
            turn.setdefault("tool_calls", []).append(call)
            results.append({"role": "tool", "tool_call_id": identity, "name": name, "content": RESULT})
        return [turn, *results]


_MANNERS = (
    Manner(),
    Manner(as_json_text=True),
    Manner(no_content=None),
    Manner(no_content=None, as_json_text=True),
    Manner(name_in_id=True),
    Manner(needs_reasoning=True),
)


class Prober:
    """Asks a template how it writes made-up chats. A text is empty where the template refused."""

    def __init__(self, render: Render, tools: list[Any] | None = TOOLS) -> None:
        self._render, self._tools = render, tools
        self._manner = Manner()
        self.error: Exception | None = None  # the first refusal

    def chat(self, *messages: Message, **options: Any) -> str:
        try:
            return self._render(list(messages), self._tools, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            self.error = self.error or error
            return ""

    def writes(self, *messages: Message) -> bool:
        """Whether the text of each of these comes out."""
        written = self.chat(*messages)
        return all(message["content"] in written for message in messages)

    def find_a_call(self) -> str | None:
        """Settle how the template wants calls, and return one. None if it writes none."""
        for self._manner in _MANNERS:
            text = self.turn([(TOOL, {KEYS[0]: 1})])
            if TOOL in text and shows_arguments(text):
                return text
        return None

    def prompt(self, *messages: Message, opened: bool = True, **options: Any) -> str:
        """What follows the user's question, with `messages` behind that."""
        text = self.chat(ASKED, *messages, add_generation_prompt=opened, **options)
        return _SWITCH.sub("", text.rpartition(QUESTION)[2])

    def turn(
        self,
        calls: Calls = (),
        *,
        text: str | None = "",
        thought: str = "",
        id_stem: str = ID_STEM,
        followed: bool = False,
        **options: Any,
    ) -> str:
        """`followed`: by a result if there are calls and else by the user, and then by a turn's header."""
        turn, *results = self._manner._replace(id_stem=id_stem).exchange(calls, text, thought)
        if not followed:
            return self.prompt(turn, opened=False, **options)
        return self.prompt(turn, *(results or [said("user", RESULT)]), **options)


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def shows_arguments(text: str, key: str = KEYS[0]) -> bool:
    """Whether `key` was written, and not as Python would print a dict."""
    return key in text and f"{{'{key}'" not in text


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
        while 0 < len(shared) < len(first) and _is_bracket(shared[-1], ">", ("Pe", "Pf")):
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
