"""The CPU kernels' entry points.

`context` is a Context's address; `allowed` and `state` are the addresses of those records. Whatever comes
from a user, such as a token id or a row's length, is checked here or by the caller.
"""

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, kernel, shared, word
from maskdecode_kernels.cpu.context import Section, int32s, int64s, length_of, open_context, tables_of, uint8s
from maskdecode_kernels.cpu.logits import mask_row
from maskdecode_kernels.cpu.masks import fill_mask
from maskdecode_kernels.cpu.memory import copy, tail, view
from maskdecode_kernels.machine.characters import Byte
from maskdecode_kernels.machine.layout import (
    NO_TOKEN,
    SET_SHIFT,
    Allowed,
    Header,
    Lexeme,
    Markup,
    Node,
    Phase,
    Role,
    Row,
    State,
    Token,
)
from maskdecode_kernels.machine.lookahead import byte_class, expected_classes
from maskdecode_kernels.machine.machine import advance, end_turn, may_end, step


@constants
class Verdict:
    OUT_OF_RANGE = -1
    REFUSED = 0
    ACCEPTED = 1


@shared
def _open(context_address: int, allowed_address: int, state_address: int) -> tuple[Words, Words, Words]:
    tables = tables_of(view(allowed_address, Allowed.SIZE, np.int64))
    names = tables[Header.NAMES]
    leaves = tables[names + tables[names + Lexeme.START] + Node.END_LEAF]
    allowed = view(allowed_address, Allowed.SIZE + ((leaves + 31) >> SET_SHIFT), np.int64)
    return open_context(context_address), allowed, view(state_address, tables[Header.STATE_WORDS], np.int64)


@shared
def _take(context: Words, allowed: Words, state: Words, token: int) -> bool:
    tables, offsets = tables_of(allowed), int32s(context, Section.OFFSETS)
    kind = (
        uint8s(context, Section.KINDS)[token]
        if 0 <= token < length_of(context, Section.KINDS)
        else Token.NEVER
    )
    if kind == Token.TEXT:
        spellings = uint8s(context, Section.SPELLINGS)
        return advance(tables, state, allowed, spellings, word(offsets[token]), word(offsets[token + 1]))
    return kind == Token.END and end_turn(tables, state)


@kernel("int64(int64, int64, int64, int64)")
def accept(context_address: int, allowed_address: int, state_address: int, token: int) -> int:
    """Advance by a token, or leave the state as it was."""
    context, allowed, state = _open(context_address, allowed_address, state_address)
    if not 0 <= token < length_of(context, Section.KINDS):
        return Verdict.OUT_OF_RANGE
    trial = int64s(context, Section.STATES)
    copy(trial, state, state[State.TOP])
    if not _take(context, allowed, trial, token):
        return Verdict.REFUSED
    copy(state, trial, trial[State.TOP])
    return Verdict.ACCEPTED


@kernel("int64(int32[::1], int64)")
def address_of_row(row: Words, words: int) -> int:
    """0 unless `row` has that length. It is several times quicker than asking NumPy."""
    return word(row.ctypes.data) if len(row) == words and row.strides[0] == row.itemsize == 4 else 0


@kernel("void(int64, int64, int64, int64)")
def fill(context_address: int, allowed_address: int, state_address: int, row_address: int) -> None:
    context, allowed, state = _open(context_address, allowed_address, state_address)
    fill_mask(context, allowed, state, view(row_address, length_of(context, Section.ROW), np.int32))


@shared
def _usual_byte(tables: Words, state: Words) -> int:
    if state[State.OPENING]:
        return -1
    if state[State.PHASE] == Phase.MARKUP:
        return tables[state[State.NODE] + Markup.USUAL_BYTE]
    return Byte.SPACE if state[State.PHASE] in (Phase.KEY_OR_SPACE, Phase.VALUE_OR_SPACE) else -1


@shared
def _is_layout(before: Words, after: Words, byte: int) -> bool:
    """Whether the step was over whitespace that the machine counts, and so can do without."""
    is_whitespace = byte in (Byte.SPACE, Byte.NEWLINE, Byte.TAB)
    is_counted = after[State.PHASE] < Phase.BARE and after[State.LENGTH] > 0
    return is_whitespace and is_counted and before[State.PHASE] != Phase.NAME


@shared
def _step_if_forced(tables: Words, state: Words, allowed: Words, trial: Words) -> int:
    """Take the only byte that the template could write next, and return it; or return -1."""
    only, phase = _usual_byte(tables, state), state[State.PHASE]
    is_open = phase != Phase.MARKUP or tables[state[State.NODE] + Markup.ROLE] > Role.NAME_FOLLOWS
    if only < 0 and is_open and not may_end(tables, state):
        classes = expected_classes(tables, state)
        for byte in range(256):
            if classes >> byte_class(byte) & 1:
                copy(trial, state, state[State.TOP])
                if step(tables, trial, allowed, byte) and not _is_layout(state, trial, byte):
                    if only >= 0:
                        return -1
                    only = byte
    if only >= 0:
        step(tables, state, allowed, only)
    return only


@kernel("int64(int64, int64, int64, uint8[::1])")
def forced_bytes(context_address: int, allowed_address: int, state_address: int, out: Words) -> int:
    """Write the bytes that must come next, with the template's spacing, and return how many."""
    context, allowed, state = _open(context_address, allowed_address, state_address)
    tables, ahead = tables_of(allowed), int64s(context, Section.STATES)
    copy(ahead, state, state[State.TOP])
    for count in range(len(out)):
        byte = _step_if_forced(tables, ahead, allowed, tail(ahead, tables[Header.STATE_WORDS]))
        if byte < 0:
            return count
        out[count] = byte
    return len(out)


@kernel("void(int64[::1], int64, int64, int64, int64)", nogil=True)
def apply_masks(scores: Words, rows: int, masks_address: int, mask_stride: int, words: int) -> None:
    for row in range(rows):
        mask = view(masks_address + 4 * row * mask_stride, words, np.int32)
        mask_row(view(word(scores.ctypes.data), len(scores), np.int64), row, mask, words, False)


@shared
def _keep_state(record: Words, ring: Words, slots: int, state_words: int) -> None:
    """Move a row on to a copy of its state, so that it can be rolled back."""
    previous = tail(ring, record[Row.SLOT] * state_words)
    record[Row.SLOT] = (record[Row.SLOT] + 1) % slots
    record[Row.UNDOABLE] = min(record[Row.UNDOABLE] + 1, slots - 1)
    if slots > 1:
        copy(tail(ring, record[Row.SLOT] * state_words), previous, previous[State.TOP])


@shared
def _is_empty(mask: Words, words: int) -> bool:
    index = 0
    while index < words and not mask[index]:
        index += 1
    return index == words


@kernel(
    "void(int64, int64[:, ::1], int64, int64, int64[::1], int64[::1], int64[::1], int64, int64)", nogil=True
)
def step_rows(
    context_address: int,
    records: Words,
    ring_start: int,
    state_words: int,
    rows: Words,
    tokens: Words,
    scores: Words,
    first: int,
    end: int,
) -> None:
    """For score rows `first` to `end`: advance the batch row by its token, and mask the scores."""
    context, described = open_context(context_address), view(word(scores.ctypes.data), len(scores), np.int64)
    mask, words = int32s(context, Section.ROW), length_of(context, Section.ROW)
    for index in range(first, end):
        if rows[index] < 0:
            continue
        address = word(records.ctypes.data) + rows[index] * records.strides[0]
        record, token = view(address, records.shape[1], np.int64), tokens[index]
        allowed, ring = tail(record, Row.SIZE), tail(record, ring_start)
        if token != NO_TOKEN:
            _keep_state(record, ring, (records.shape[1] - ring_start) // state_words, state_words)
        state = tail(ring, record[Row.SLOT] * state_words)
        is_open = state[State.PHASE] >= Phase.MARKUP
        if is_open and token != NO_TOKEN and not _take(context, allowed, state, token):
            state[State.PHASE] = Phase.FAILED
        fill_mask(context, allowed, state, mask)
        if _is_empty(mask, words):  # the vocabulary cannot spell what must come next
            state[State.PHASE] = Phase.FAILED
            fill_mask(context, allowed, state, mask)
        if mask_row(described, index, mask, words, True) and state[State.PHASE] >= Phase.MARKUP:
            record[Row.OVERRULED] = 1
