"""Where each byte of a turn stands: in which call, and at which key or value.

The machine tells which member of each open array or object a byte belongs to, whatever the format's syntax.
The parsed value then gives those members their names.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, NamedTuple

from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher, Part
from maskdecode.schema.references import pointer
from maskdecode.spec.choice import Choice
from maskdecode.spec.per_turn import Answer
from maskdecode_kernels.layout import Frame, Phase, State

Word = Literal["name", "key", "string", "bare"]

_FREE_TEXT = ("text", "thinking")

_UNLIKE_ANY_CALL = Answer.of({"const": 0})
"""A call that begins like the answer is read as one up to the end of its name. Beside this, none is."""


class Spot(NamedTuple):
    """The place before a byte."""

    part: Part
    call: int = 0  # how many calls have all their arguments
    members: tuple[int, ...] = ()  # how many are complete in each open array or object
    word: Word | None = None  # what is being read; a number, true, false and null are bare
    since: int = 0  # the offset at which that word began

    @property
    def in_scalar(self) -> bool:
        return self.word in ("string", "bare")


class Course:
    """A turn from its very start, as far as `choice` allows it, with no limit on thinking."""

    def __init__(self, engine: Engine, choice: Choice, tokens: Sequence[int]) -> None:
        if choice.answer and _holds_call(engine, choice, tokens):
            choice = replace(choice, answer=_UNLIKE_ANY_CALL)
        start = engine.start(choice).with_free_thinking()
        self._by_token, self._by_byte = Matcher(engine, start), Matcher(engine, start)
        self._engine, self._keywords = engine, engine.codec.wire.keywords
        self.text = bytearray()
        self.spots = [Spot(self._by_byte.part)]  # one for each byte, and one behind the last
        self.offsets = [0]  # likewise for the tokens that were legal
        self.names = int(self.spots[0].part == "name")  # how many have been begun
        for token in tokens:
            if self._by_token.finished or not self._take(token):
                break

    @property
    def length(self) -> int:
        """The number of tokens that were legal, with the end token."""
        return len(self.offsets) - 1

    def spots_of(self, position: int) -> list[Spot]:
        """Those of one token. An end token spells nothing, and has the spot behind the text."""
        first, end = self.offsets[position : position + 2]
        return self.spots[first : max(end, first + 1)]

    def begins_answer(self, offset: int) -> bool:
        """Whether this byte is the answer's first. The spot before it is still in the markup."""
        parts = [spot.part for spot in self.spots[offset : offset + 2]]
        return not self.names and parts == ["markup", "arguments"]

    def _take(self, token: int) -> bool:
        if not (0 <= token < self._engine.vocab_size and self._by_token.accept(token)):
            return False
        if not self._by_token.finished:
            spelling = self._engine.codec.vocabulary.spellings[token]
            pieces = [self._engine.index.byte_tokens.get(byte, -1) for byte in spelling]
            stays_free = self.spots[-1].part == self._by_token.part in _FREE_TEXT
            if stays_free or -1 in pieces:
                self.spots += [self.spots[-1]] * (len(spelling) - 1)
                pieces = [token]
            for piece, byte in zip(pieces, spelling[-len(pieces) :], strict=False):
                self._by_byte.accept(piece)
                self.spots.append(self._next_spot(bytes([byte])))
            self.text += spelling
        self.offsets.append(len(self.text))
        return True

    def _next_spot(self, taken: bytes) -> Spot:
        last, part = self.spots[-1], self._by_byte.part
        if part not in ("name", "arguments"):
            return Spot(part, max(self.names, 1) if last.part == "arguments" else last.call)
        state = self._by_byte.position.state
        word, depth = self._word(state, taken), state[State.DEPTH]
        self.names += part == "name" != last.part
        members = [*last.members[:depth], *[0] * (depth - len(last.members))]
        ends_scalar = depth == len(last.members) and last.in_scalar and word not in ("string", "bare")
        if members and (ends_scalar or depth < len(last.members)):
            members[-1] += 1
        since = last.since if word == last.word else len(self.spots) - self._begins_with(word, state)
        return Spot(part, max(self.names - 1, 0), tuple(members), word, since)

    def _word(self, state: Sequence[int], taken: bytes) -> Word | None:
        phase, last = state[State.PHASE], self.spots[-1]
        if phase == Phase.AFTER_VALUE and taken.isalnum():
            return "bare"  # the machine knows that it cannot go on, but the model does not
        if phase in (Phase.NAME, Phase.FIRST_KEY):
            return "name" if phase == Phase.NAME else "key"
        if not state[State.LEXEME]:
            return None
        if not state[state[State.FRAME] + Frame.MEMBER] and state[State.DEPTH]:
            return "key"
        if phase == Phase.RAW_VALUE and self._keywords:
            is_string = (
                last.word == "string" if last.in_scalar else self._keywords.quote.encode()[:1] == taken
            )
            return "string" if is_string else "bare"
        return "bare" if phase == Phase.BARE else "string"

    def _begins_with(self, word: Word | None, state: Sequence[int]) -> bool:
        """Whether the byte that was just taken is part of `word`. Other words begin behind some markup."""
        return word == "bare" or bool(self._keywords and state[State.PHASE] == Phase.RAW_VALUE)


def _holds_call(engine: Engine, choice: Choice, tokens: Sequence[int]) -> bool:
    known = [token for token in tokens if 0 <= token < engine.vocab_size]
    return choice.mode == "auto" and any("tool_calls" in delta for delta in engine.stream(choice).feed(known))


def answer_in(text: str) -> tuple[bool, Any]:
    """Whether `text` begins with a whole JSON value, and that value."""
    try:
        return True, json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):
        return False, None


def steps_in(value: Any, members: Sequence[int]) -> list[str | int]:
    """The keys and indices of these members of `value`, as far as it has them. Keys count as written."""
    steps = []
    for number in members:
        if not isinstance(value, dict | list) or number >= len(value):
            break
        steps.append(list(value)[number] if isinstance(value, dict) else number)
        value = value[steps[-1]]
    return steps


def path_in(value: Any, members: Sequence[int]) -> str:
    """The same as a JSON pointer."""
    return reduce(pointer, steps_in(value, members), "")
