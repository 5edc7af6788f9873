"""A block takes its row's token. One GPU thread steps through bytes slowly, so most tokens skip that.

In prose and plain strings, threads show side by side that every byte leads back to the same node.
Elsewhere the same few tokens follow the same states again and again, and a table remembers where they led.
"""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

from typing import NamedTuple

import numpy as np
from numba import cuda

from maskdecode_kernels.build.jit import Words, shared, word
from maskdecode_kernels.cuda.memory import atomic_swap, region
from maskdecode_kernels.cuda.records import Block, Cache, Grammar, Move
from maskdecode_kernels.cuda.rows import copy_state, place_of, tables_of
from maskdecode_kernels.machine.characters import Byte
from maskdecode_kernels.machine.layout import Allowed, Lexeme, Markup, Phase, State, Token
from maskdecode_kernels.machine.lexemes import follow
from maskdecode_kernels.machine.machine import advance, end_turn


class Spelled(NamedTuple):
    token: int
    kind: int
    start: int  # within the grammar's spellings
    end: int


@shared
def spell(grammar: Grammar, token: int) -> Spelled:
    if not 0 <= token < grammar.vocab_size:
        return Spelled(token, word(Token.NEVER), word(0), word(0))
    offsets = grammar.offsets
    return Spelled(token, word(grammar.kinds[token]), word(offsets[token]), word(offsets[token + 1]))


@shared
def _stays_in_place(grammar: Grammar, state: Words, allowed: Words, text: Spelled, thread: int) -> bool:
    """Whether the token changes nothing but a count of characters or of thinking tokens."""
    tables, node, is_string = tables_of(allowed), state[State.NODE], state[State.PHASE] == Phase.STRING
    is_prose = state[State.PHASE] == Phase.MARKUP and tables[node + Markup.SLICE] != 0
    if not (is_string or is_prose) or state[State.PENDING] | state[State.QUOTE] | state[State.OPENING]:
        return False
    length = state[State.LENGTH] + text.end - text.start
    stays = not is_string or length <= tables[state[State.LEXEME] + Lexeme.ROOMY]
    position = text.start + thread
    while position < text.end:
        byte = word(grammar.spellings[position])
        is_plain = Byte.SPACE <= byte < Byte.NON_ASCII and byte != Byte.QUOTE and byte != Byte.BACKSLASH
        stays &= follow(tables, node, byte) == node and (is_plain or not is_string)
        position += Block.ADVANCE_THREADS
    return cuda.syncthreads_and(np.int32(stays)) != 0


@shared
def _count(grammar: Grammar, state: Words, allowed: Words, text: Spelled) -> None:
    if state[State.PHASE] == Phase.STRING:
        cap = tables_of(allowed)[state[State.LEXEME] + Lexeme.LENGTH_CAP]
        state[State.LENGTH] = min(state[State.LENGTH] + text.end - text.start, cap)
    elif state[State.THINKING_LEFT] >= 0:
        advance(tables_of(allowed), state, allowed, grammar.spellings, text.end, text.end)


@shared
def _recall(move: Words, state: Words, after: Words, token: int, serial: int, clock: int) -> bool:
    """Whether `move` is this one. If so, `after` is where it leads. No load here waits for another."""
    stamp, place = move[Move.STAMP], word(cuda.threadIdx.x)
    differs = ~stamp & 1 | (stamp >> 1 == clock) | move[Move.TOKEN] ^ token | move[Move.SERIAL] ^ serial
    while place < Move.STATE_WORDS:
        before, after[place] = move[Move.BEFORE + place], move[Move.AFTER + place]
        differs |= before ^ state[place] if place < state[State.TOP] else 0
        place += Block.ADVANCE_THREADS
    return not cuda.syncthreads_or(np.int32(differs != 0))


@shared
def _claim(move: Words, clock: int) -> bool:
    """Whether this block may write `move`. Others may be reading a full one, so that is only emptied."""
    stamp = move[Move.STAMP]
    if stamp >> 1 == clock:
        return False
    is_empty = ~stamp & 1
    return atomic_swap(move, Move.STAMP, clock << 1 | is_empty) == stamp and is_empty != 0


@shared
def _move(grammar: Grammar, cache: Cache, state: Words, spare: Words, allowed: Words, text: Spelled) -> None:
    thread, clock, serial = word(cuda.threadIdx.x), cache.clock[0], allowed[Allowed.SERIAL]
    place = place_of(state, text.token + (serial << 20), cache.move_count)
    move = region(cache.moves, place * Move.SIZE, np.int64)
    if _recall(move, state, spare, text.token, serial, clock):
        copy_state(state, spare, thread, Block.ADVANCE_THREADS)
        return
    fits = state[State.TOP] <= Move.STATE_WORDS
    if fits:
        copy_state(spare, state, thread, Block.ADVANCE_THREADS)
    cuda.syncthreads()
    is_kept = False
    if thread == 0:
        if not advance(tables_of(allowed), state, allowed, grammar.spellings, text.start, text.end):
            state[State.PHASE] = Phase.FAILED
        is_kept = fits and state[State.TOP] <= Move.STATE_WORDS and _claim(move, clock)
        if is_kept:
            move[Move.TOKEN], move[Move.SERIAL] = text.token, serial
    if cuda.syncthreads_or(np.int32(is_kept)):
        copy_state(region(move, Move.BEFORE, np.int64), spare, thread, Block.ADVANCE_THREADS)
        copy_state(region(move, Move.AFTER, np.int64), state, thread, Block.ADVANCE_THREADS)


@shared
def take(grammar: Grammar, cache: Cache, state: Words, spare: Words, allowed: Words, text: Spelled) -> None:
    """The whole block calls this. `state` is in shared memory, as is `spare`, which is room for another."""
    thread = word(cuda.threadIdx.x)
    if text.kind != Token.TEXT:
        is_open = thread == 0 and state[State.PHASE] >= Phase.MARKUP
        if is_open and not (text.kind == Token.END and end_turn(tables_of(allowed), state)):
            state[State.PHASE] = Phase.FAILED
    elif _stays_in_place(grammar, state, allowed, text, thread):
        if thread == 0:
            _count(grammar, state, allowed, text)
    elif state[State.PHASE] >= Phase.MARKUP:
        _move(grammar, cache, state, spare, allowed, text)
    cuda.syncthreads()
