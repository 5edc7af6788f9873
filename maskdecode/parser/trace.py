"""How the machine read a text: for each byte its part of the turn, its call, and its key or value.

Steering, `explain` and the parser all ask here, so none of them can read a turn otherwise than the mask did.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from maskdecode.compiler.markup import Body
from maskdecode.compiler.program import Program
from maskdecode.compiler.tables import bit_set
from maskdecode.spec.pointers import pointer_to
from maskdecode_kernels.cpu.spans import Progress, SpanRow, write_spans
from maskdecode_kernels.machine.layout import (
    UNBOUNDED,
    Allowed,
    Frame,
    Header,
    Lexeme,
    Node,
    Role,
    State,
    set_words,
)
from maskdecode_kernels.machine.lexemes import TOOL_WORDS
from maskdecode_kernels.machine.machine import leave_markup, may_end

Part = Literal["markup", "text", "thinking", "name", "arguments", "end"]
Word = Literal["name", "key", "string", "bare"]

PARTS: tuple[Part, ...] = ("markup", "text", "thinking", "name", "arguments", "end")  # by PartKind
_WORDS: tuple[Word | None, ...] = (None, "name", "key", "string", "bare")  # by WordKind

_FIRST_SPANS = 64


class Position(NamedTuple):
    """The place before a byte. An answer's part is "arguments"."""

    part: Part
    call: int = 0  # how many calls have all their arguments
    members: tuple[int, ...] = ()  # how many are complete in each open array or object
    word: Word | None = None  # what is being read; a number, true, false and null are bare
    word_start: int = 0  # an offset

    @property
    def in_scalar(self) -> bool:
        return self.word in ("string", "bare")

    def behind_scalar(self) -> "Position":
        """Where it would stand if the scalar that is being read ended here."""
        members = (*self.members[:-1], self.members[-1] + 1) if self.members else ()
        return self._replace(members=members, word=None)


class Trace:
    """Feed it bytes, in any chunks. `text` has those before the first that the machine refuses."""

    def __init__(self, program: Program, state: array, allowed: Sequence[int]) -> None:
        """`allowed` is an Allowed record. Thinking has no limit here, since that counts tokens."""
        self.text = bytearray()
        self._tables = program.tables
        self._allowed = np.array(allowed, np.int64)
        self._state = np.array(state, np.int64)
        if self._state[State.CALLS_LEFT] < 0:
            self._state[State.CALLS_LEFT] = UNBOUNDED
        self._spans = np.empty((_FIRST_SPANS, SpanRow.SIZE), np.int64)
        self._progress = np.zeros(Progress.SIZE, np.int64)
        self._found: dict[int, Position] = {}  # by offset
        self._step(np.empty(0, np.uint8))

    @classmethod
    def of_turn(cls, program: Program, tools: Iterable[str]) -> Self:
        """From the start of a turn that may call these tools, and otherwise has its answer or text."""
        body: Body = "answer or calls" if program.answer else "text or calls"
        if program.has_bare_answer:
            body = "bare text"
        return cls(program, program.first_state(body, may_think=True), _allowing(program, tools))

    @classmethod
    def of_arguments(cls, program: Program, tool: str) -> Self | None:
        """From the first byte of a call's arguments. None if the tables lack that tool."""
        tables = program.tables.data
        names = tables[Header.NAMES]
        leaves = tables[names + tables[names + Lexeme.START] + Node.END_LEAF]  # none, beside an answer alone
        leaf = program.leaves.get(tool, leaves)
        if leaf >= leaves:
            return None
        state = program.first_state("calls", may_think=False)
        state[State.SIZE + Frame.MEMBER] = tables[Header.TOOLS] + leaf * TOOL_WORDS
        leave_markup(tables, state, Role.ARGUMENTS_FOLLOW)
        return cls(program, state, _allowing(program, [tool]))

    def feed(self, data: bytes) -> bool:
        """Whether the machine has taken this, and all before it."""
        self._found.clear()  # later bytes may show that an answer was a call
        rest = np.frombuffer(bytearray(data), np.uint8)
        while len(rest) and not self.refused:
            taken = self._step(rest)
            self.text += rest[:taken].data
            rest = rest[taken:]
            if len(rest) and not self.refused:
                self._spans = np.concatenate([self._spans, np.empty_like(self._spans)])
        return not self.refused

    @property
    def refused(self) -> bool:
        return bool(self._progress[Progress.REFUSED])

    @property
    def may_end(self) -> bool:
        """Whether all that was fed is a whole turn."""
        return not self.refused and bool(may_end(self._tables, self._state))

    @property
    def is_answer(self) -> bool:
        """Whether it stands in an answer, which can no longer turn out to be a call."""
        return self.end.part == "arguments" and not self.names and not self._state[State.OPENING]

    @property
    def names(self) -> int:
        """How many calls have their whole name."""
        return int(self._spans[self._count - 1, SpanRow.NAMES])

    @property
    def calls(self) -> int:
        """How many calls have been begun."""
        end = self.end
        return end.call + 1 if end.part == "name" else self.names

    @property
    def end(self) -> Position:
        """The position behind `text`."""
        return self.at(len(self.text))

    def at(self, offset: int) -> Position:
        """The position before this byte. Behind the last byte it is `end`."""
        if offset not in self._found:
            self._found[offset] = self._position(self._index_at(offset))
        return self._found[offset]

    def spans(self, word: Word, offset: int = 0) -> Iterator[tuple[Position, int, int]]:
        """Each word of this kind from `offset` on, with the start and the stop of its positions."""
        spans = self._spans[self._index_at(offset) : self._count]
        for index in np.flatnonzero(spans[:, SpanRow.WORD] == _WORDS.index(word)):
            start = int(spans[index, SpanRow.START])
            is_last = index + 1 == len(spans)
            stop = len(self.text) + 1 if is_last else int(spans[index + 1, SpanRow.START])
            yield self.at(start), start, stop

    def whole_words(self, offset: int) -> Iterator[tuple[Position, int]]:
        """Each word that ends behind `offset` and before the text does, with its stop."""
        for index in range(self._index_at(offset), self._count - 1):
            if self._spans[index, SpanRow.WORD]:
                yield self._position(index), int(self._spans[index + 1, SpanRow.START])

    def _index_at(self, offset: int) -> int:
        return bisect_right(self._spans[: self._count, SpanRow.START], offset) - 1

    @property
    def _count(self) -> int:
        return int(self._progress[Progress.SPANS])

    def _step(self, text: np.ndarray) -> int:
        tables = self._tables
        return write_spans(
            tables.ctypes.data, len(tables), self._allowed, self._state, text, self._spans, self._progress
        )

    def _position(self, index: int) -> Position:
        span = level = self._spans[index].tolist()
        members = []
        while level[SpanRow.DEPTH]:
            members.append(level[SpanRow.MEMBERS])
            level = self._spans[level[SpanRow.PARENT]].tolist()
        return Position(
            part=PARTS[span[SpanRow.PART]],
            call=span[SpanRow.CALLS],
            members=tuple(reversed(members)),
            word=_WORDS[span[SpanRow.WORD]],
            word_start=span[SpanRow.WORD_START],
        )


def _allowing(program: Program, tools: Iterable[str]) -> list[int]:
    leaves = [program.leaves[name] for name in tools]
    return [0] * Allowed.SIZE + bit_set(leaves, set_words(len(program.leaves)))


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
    return pointer_to(steps_in(value, members))
