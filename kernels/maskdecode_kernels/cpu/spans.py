"""Steps the machine through a turn's bytes, and writes down how it read them.

A *position* is the place before a byte, or behind the last. A *span* is a run of positions that are alike: in
one part of the turn, one call, one member of its arguments, and one word.
"""

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, kernel, shared, word
from maskdecode_kernels.cpu.memory import clear, copy, tail, view
from maskdecode_kernels.machine.characters import is_letter_or_digit
from maskdecode_kernels.machine.containers import open_style
from maskdecode_kernels.machine.layout import Frame, Header, Markup, Phase, Role, State, Style
from maskdecode_kernels.machine.lexemes import follow
from maskdecode_kernels.machine.machine import step

MINUS = ord("-")
SPANS_PER_BYTE = 2  # at most


@constants
class PartKind:
    MARKUP = 0
    TEXT = 1
    THINKING = 2
    NAME = 3
    ARGUMENTS = 4  # or an answer
    END = 5


@constants
class WordKind:
    NONE = 0
    NAME = 1
    KEY = 2
    STRING = 3  # in elements, every raw scalar: the machine follows `5` as a number and as a string
    BARE = 4


@constants
class SpanRow:
    """A span, which lasts until the next one starts."""

    START = 0
    PART = 1
    WORD = 2
    WORD_START = 3  # START, or the byte before it if only that byte showed which word this is
    CALLS = 4  # how many have all their arguments
    NAMES = 5  # how many have their whole name
    DEPTH = 6
    MEMBERS = 7  # how many are complete in the innermost array or object
    PARENT = 8  # the index of the span in which that was opened
    SIZE = 9


@constants
class Progress:
    """What one call of the kernel leaves for the next."""

    BYTES = 0
    SPANS = 1
    NAME_START = 2  # in an answer that may yet be a call: where its name would start
    REFUSED = 3
    SIZE = 4


@shared
def part_of(tables: Words, state: Words) -> int:
    """What the next byte belongs to."""
    phase = state[State.PHASE]
    if phase < Phase.MARKUP:
        return PartKind.END
    if phase == Phase.NAME:
        return PartKind.NAME
    if phase != Phase.MARKUP or state[State.DEPTH]:
        return PartKind.ARGUMENTS
    role = tables[state[State.NODE] + Markup.ROLE]
    if role == Role.PROSE:
        return PartKind.TEXT
    return PartKind.THINKING if role == Role.THINKING else PartKind.MARKUP


@shared
def _is_scalar(kind: int) -> bool:
    return kind in (WordKind.STRING, WordKind.BARE)


@shared
def _word_of(tables: Words, state: Words, earlier: int, byte: int) -> int:
    """What is being read behind `byte`. Before it, that was `earlier`."""
    phase = state[State.PHASE]
    if phase == Phase.NAME:
        return WordKind.NAME
    if phase == Phase.FIRST_KEY:
        return WordKind.KEY
    if phase == Phase.AFTER_VALUE and is_letter_or_digit(byte):
        return WordKind.BARE  # the machine knows that it cannot go on, but the model does not
    if not state[State.LEXEME]:
        return WordKind.NONE
    if not state[state[State.FRAME] + Frame.MEMBER]:
        return WordKind.KEY
    if phase == Phase.RAW_VALUE and state[State.DEPTH] and not open_style(tables, state) & Style.XML:
        if _is_scalar(earlier):
            return earlier
        is_quote = not is_letter_or_digit(byte) and byte != MINUS
        return WordKind.STRING if is_quote else WordKind.BARE
    return WordKind.BARE if phase == Phase.BARE else WordKind.STRING


@shared
def _last_span(spans: Words, progress: Words) -> Words:
    return tail(spans, (progress[Progress.SPANS] - 1) * SpanRow.SIZE)


@shared
def _add_span(spans: Words, progress: Words, start: int) -> Words:
    """A span like the last one."""
    last = _last_span(spans, progress)
    span = tail(last, SpanRow.SIZE)
    copy(span, last, SpanRow.SIZE)
    span[SpanRow.START] = span[SpanRow.WORD_START] = start
    progress[Progress.SPANS] += 1
    return span


@shared
def _count_members(spans: Words, last: Words, span: Words, last_index: int) -> None:
    if span[SpanRow.DEPTH] > last[SpanRow.DEPTH]:
        span[SpanRow.MEMBERS] = 0
        span[SpanRow.PARENT] = last_index
    elif span[SpanRow.DEPTH] < last[SpanRow.DEPTH]:
        parent = tail(spans, last[SpanRow.PARENT] * SpanRow.SIZE)
        span[SpanRow.MEMBERS] = parent[SpanRow.MEMBERS] + 1
        span[SpanRow.PARENT] = parent[SpanRow.PARENT]
    elif _is_scalar(last[SpanRow.WORD]):
        span[SpanRow.MEMBERS] += 1


@shared
def _note(tables: Words, state: Words, spans: Words, progress: Words, byte: int, ended_calls: int) -> None:
    """Start a span if the position behind `byte` is unlike the one before it."""
    last = _last_span(spans, progress)
    part = part_of(tables, state)
    kind = _word_of(tables, state, last[SpanRow.WORD], byte)
    depth = state[State.DEPTH]
    is_alike = part == last[SpanRow.PART] and kind == last[SpanRow.WORD] and depth == last[SpanRow.DEPTH]
    if is_alike and not ended_calls:
        return

    last_index = progress[Progress.SPANS] - 1
    span = _add_span(spans, progress, progress[Progress.BYTES])
    span[SpanRow.PART] = part
    span[SpanRow.WORD] = kind
    span[SpanRow.DEPTH] = depth
    _count_members(spans, last, span, last_index)

    span[SpanRow.CALLS] += ended_calls
    span[SpanRow.NAMES] = span[SpanRow.CALLS]
    outermost = state[State.SIZE + Frame.MEMBER]
    if outermost and outermost != tables[Header.ANSWER]:
        span[SpanRow.NAMES] += 1
    if last[SpanRow.PART] == PartKind.NAME and span[SpanRow.NAMES] == last[SpanRow.CALLS]:
        last[SpanRow.PART] = PartKind.MARKUP  # which may stand where a name does, and has won
        last[SpanRow.WORD] = WordKind.NONE

    # A raw value starts right behind its key only if it can be nothing else.
    is_late = state[State.PHASE] == Phase.RAW_VALUE and last[SpanRow.WORD] != WordKind.KEY
    if is_late or kind == WordKind.BARE:
        span[SpanRow.WORD_START] -= 1


@shared
def _follow_opening(
    tables: Words, state: Words, spans: Words, progress: Words, opening: int, byte: int
) -> None:
    """If `byte` showed that what began like an answer is a call, the answer's spans are taken back.

    `opening` is what that register held before the byte.
    """
    was_in_name = opening >= tables[Header.NAMES]
    if state[State.OPENING]:
        if not was_in_name:
            progress[Progress.NAME_START] = progress[Progress.BYTES]
        return
    is_answer = state[State.SIZE + Frame.MEMBER] == tables[Header.ANSWER]
    if is_answer or not follow(tables, opening, byte):
        return
    while _last_span(spans, progress)[SpanRow.PART] == PartKind.ARGUMENTS:
        progress[Progress.SPANS] -= 1
    if was_in_name:
        span = _add_span(spans, progress, progress[Progress.NAME_START])
        span[SpanRow.PART] = PartKind.NAME
        span[SpanRow.WORD] = WordKind.NAME


@shared
def _words(array: Words) -> Words:
    """The type that the step function is already compiled for."""
    return view(word(array.ctypes.data), array.size, np.int64)


@kernel("int64(int64, int64, int64[::1], int64[::1], uint8[::1], int64[:, ::1], int64[::1])")
def write_spans(
    tables_address: int, table_words: int, live: Words, start: Words, text: Words, out: Words, so_far: Words
) -> int:
    """Step the state `start` through `text`, until a byte is refused or `out` is full.

    Returns how many bytes it took. `live` is an Allowed record. The state's CALLS_LEFT must have a limit,
    since calls are counted by it.
    """
    tables = view(tables_address, table_words, np.int64)
    allowed, state = _words(live), _words(start)
    spans, progress = _words(out), _words(so_far)
    if not progress[Progress.SPANS]:
        clear(spans, SpanRow.SIZE)
        progress[Progress.SPANS] = 1
        _note(tables, state, spans, progress, word(0), word(0))

    for index in range(len(text)):
        if progress[Progress.SPANS] + SPANS_PER_BYTE > len(out):
            return index
        byte = word(text[index])
        opening, calls_left = state[State.OPENING], state[State.CALLS_LEFT]
        if not step(tables, state, allowed, byte):
            progress[Progress.REFUSED] = 1
            return index
        progress[Progress.BYTES] += 1
        if opening or state[State.OPENING]:
            _follow_opening(tables, state, spans, progress, opening, byte)
        _note(tables, state, spans, progress, byte, calls_left - state[State.CALLS_LEFT])
    return len(text)
