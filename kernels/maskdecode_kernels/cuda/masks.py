"""A step's second kernel: each block masks one span of one row, and makes that span if the cache lacks it.

The obvious way steps through every token. Here a Hint settles the tokens that stay inside a string or
prose, the row's followers refuse most others by their first two bytes, and threads try the few that are left.
"""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

from typing import NamedTuple

import numpy as np
from numba import cuda, types

from maskdecode_kernels.build.jit import Words, constants, shared, word
from maskdecode_kernels.cuda.memory import atomic_add, region
from maskdecode_kernels.cuda.overlap import wait_for_last_kernel
from maskdecode_kernels.cuda.records import (
    Block,
    Cache,
    Column,
    GpuScores,
    Grammar,
    Hint,
    MaskEntry,
    MaskPool,
    RowPlan,
    Sequences,
    Tally,
)
from maskdecode_kernels.cuda.rows import (
    copy_state,
    entry_at,
    item_of,
    plan_of,
    record_of,
    state_in,
    tables_of,
)
from maskdecode_kernels.cuda.scores import is_banned, mask_span, set_to_zero, span_of
from maskdecode_kernels.machine.containers import has
from maskdecode_kernels.machine.layout import SET_SHIFT, Allowed, Phase, Row, State, Token
from maskdecode_kernels.machine.lookahead import slice_of
from maskdecode_kernels.machine.machine import may_end, step

WARP = 32
SPARE_FRAMES = 3  # a trial state's room to grow, the first time that a token is tried
SETTLED = 0xFFFF  # in the place of a candidate that has been tried


@constants
class Trial:
    REFUSED, LEGAL, OUT_OF_ROOM = range(3)


class Span(NamedTuple):
    """A block's part of the scores and its shared memory, as one of its threads sees them."""

    score_row: int
    first: int  # token
    length: int
    pool: Words
    pool_words: int
    thread: int


@shared
def _bits(span: Span) -> Words:
    return region(span.pool, MaskPool.SIZE, np.int32)


@shared
def _candidates_start(span: Span) -> int:
    return MaskPool.SIZE + (span.length >> 6)


@shared
def _sift(grammar: Grammar, tables: Words, span: Span, key: Words, followers: Words) -> None:
    """Set the bits that the hints settle, and list the candidates: the tokens that must be tried."""
    part, budget = slice_of(tables, key)
    budget, ends = min(budget, Hint.END - 1), may_end(tables, key)
    width = grammar.mask_words << SET_SHIFT
    hints = region(grammar.hints, part * width + span.first, np.int32)
    octets = region(span.pool, MaskPool.SIZE, np.uint8)
    count = region(span.pool, MaskPool.CANDIDATES, np.int32)
    candidates = region(span.pool, _candidates_start(span), np.uint16)
    for start in range(span.thread * 8, span.length, Block.MASK_THREADS * 8):
        legal = passing = 0
        if span.first + start < width:
            for bit in range(8):
                hint = word(hints[start + bit])
                if hint < 0:
                    first_byte, second_class = ~hint >> Hint.CLASS_BITS, ~hint & Hint.NO_SECOND_BYTE
                    passing |= (followers[first_byte] >> second_class & 1) << bit
                elif hint <= budget or (hint == Hint.END and ends):
                    legal |= 1 << bit
        octets[start >> 3] = legal
        place = start
        while passing:
            if passing & 1:
                candidates[atomic_add(count, 0, 1)] = place
            passing, place = passing >> 1, place + 1


@shared
def _try_token(grammar: Grammar, span: Span, trial: Words, allowed: Words, token: int, room: int) -> int:
    highest_top = room - grammar.frame_words if room < grammar.state_words else room
    position, end = word(grammar.offsets[token]), word(grammar.offsets[token + 1])
    tables = tables_of(allowed)
    while position < end:
        if trial[State.TOP] > highest_top:
            return Trial.OUT_OF_ROOM
        if trial[State.PHASE] == Phase.NAME:
            span.pool[MaskPool.FLAGS + Tally.NAMED] = 1
        if not step(tables, trial, allowed, word(grammar.spellings[position])):
            return Trial.REFUSED
        position += 1
    return Trial.LEGAL


@shared
def _try_candidates(grammar: Grammar, span: Span, key: Words, allowed: Words, room: int) -> bool:
    """Set the bits of the legal candidates. Returns whether some are left, since they outgrew `room`."""
    candidates = region(span.pool, _candidates_start(span), np.uint16)
    count = word(region(span.pool, MaskPool.CANDIDATES, np.int32)[0])
    trials = _candidates_start(span) + (count + 3 >> 2)
    walkers = min((span.pool_words - trials) // room, Block.MASK_THREADS)
    # Threads of one warp that take different branches take turns, so the walkers are dealt out to all warps.
    walker = span.thread % WARP * max(Block.MASK_THREADS // WARP, 1) + span.thread // WARP
    some_left, item = False, walker if walker < walkers else count
    while item < count:
        place, trial = word(candidates[item]), region(span.pool, trials + walker * room, np.int64)
        if place != SETTLED:
            copy_state(trial, key, 0, 1)
            outcome = _try_token(grammar, span, trial, allowed, span.first + place, room)
            if outcome == Trial.LEGAL:
                atomic_add(_bits(span), place >> SET_SHIFT, 1 << (place & 31))
            if outcome == Trial.OUT_OF_ROOM:
                some_left = True
            else:
                candidates[item] = SETTLED
        item += walkers
    return some_left


@shared
def _make_span(grammar: Grammar, span: Span, plan: Words, allowed: Words) -> None:
    key = region(plan, RowPlan.SIZE, np.int64)
    for place in range(span.thread, MaskPool.SIZE, Block.MASK_THREADS):
        span.pool[place] = 0
    cuda.syncthreads()
    _sift(grammar, tables_of(allowed), span, key, region(plan, RowPlan.FOLLOWERS, np.int64))
    cuda.syncthreads()
    room = min(key[State.TOP] + SPARE_FRAMES * grammar.frame_words | 1, grammar.state_words)
    while cuda.syncthreads_or(np.int32(_try_candidates(grammar, span, key, allowed, room))):
        room = min(2 * room + 1, grammar.state_words)


@shared
def _keep_span(grammar: Grammar, span: Span, scores: GpuScores, mask: Words) -> int:
    """Copy the span into `mask`, and note what it holds. Returns a token whose score is not -inf, or -1."""
    bits, first_word, witness = _bits(span), span.first >> SET_SHIFT, -1
    words = min(span.length >> SET_SHIFT, grammar.mask_words - first_word)
    for place in range(span.thread, words, Block.MASK_THREADS):
        mask[first_word + place] = bits[place]
        legal, token = word(bits[place]) & 0xFFFFFFFF, first_word + place << SET_SHIFT
        if legal:
            span.pool[MaskPool.FLAGS + Tally.LEGAL] = 1
        while legal and witness < 0:
            if legal & 1 and not is_banned(scores, span.score_row, token):
                span.pool[MaskPool.FLAGS + Tally.ALIVE], witness = 1, token
            legal, token = legal >> 1, token + 1
    return witness


@shared
def _report(span: Span, plan: Words) -> int:
    """The row's Tally with this block added. The blocks that it counts have all their writes in sight."""
    pool = span.pool
    cuda.threadfence()
    cuda.syncthreads()
    if span.thread == 0:
        pool[MaskPool.FLAGS + Tally.DONE], own = 1, 0
        for count in range(Tally.COUNT):
            own |= pool[MaskPool.FLAGS + count] << count * Tally.BITS
        pool[MaskPool.TALLY] = atomic_add(plan, RowPlan.TALLY, own) + own
        cuda.threadfence()
    cuda.syncthreads()
    return pool[MaskPool.TALLY]


@shared
def _count(tally: int, count: int) -> int:
    return tally >> count * Tally.BITS & (1 << Tally.BITS) - 1


@shared
def _revive(grammar: Grammar, span: Span, scores: GpuScores, mask: Words, is_dead_end: bool) -> None:
    """Leave a row that is all -inf something to sample: its legal tokens, or at a dead end the end tokens."""
    for token in range(span.thread, grammar.vocab_size, Block.MASK_THREADS):
        if grammar.kinds[token] == Token.END if is_dead_end else has(mask, 0, token):
            set_to_zero(scores, span.score_row, token)


@shared
def _serve_miss(
    grammar: Grammar, sequences: Sequences, cache: Cache, scores: GpuScores, span: Span, row: int
) -> None:
    plan, record = plan_of(grammar, sequences, row), record_of(grammar, sequences, row)
    key, allowed = region(plan, RowPlan.SIZE, np.int64), region(record, Row.SIZE, np.int64)
    _make_span(grammar, span, plan, allowed)

    # Of the rows that claimed an entry one has it, unless another row is being masked from it right now.
    entry = entry_at(grammar, cache, plan[RowPlan.ENTRY])
    has_entry = entry[MaskEntry.CLAIM] == row and entry[MaskEntry.USED] != plan[RowPlan.CLOCK]
    if has_entry:
        mask = region(cache.masks, plan[RowPlan.ENTRY] * grammar.mask_words, np.int32)
    else:
        mask = region(sequences.spares, row * grammar.mask_words, np.int32)
    witness = _keep_span(grammar, span, scores, mask)
    if has_entry and witness >= 0:
        entry[MaskEntry.WITNESS] = witness  # any one will do
    mask_span(scores, span.score_row, span.first, _bits(span), span.thread)

    tally = _report(span, plan)
    if _count(tally, Tally.DONE) < scores.spans:
        return  # the row's last block concludes for them all
    if not _count(tally, Tally.ALIVE):
        is_dead_end = not _count(tally, Tally.LEGAL)  # the vocabulary cannot spell what must come next
        _revive(grammar, span, scores, mask, is_dead_end)
        if is_dead_end:
            state_in(grammar, sequences, record, record[Row.SLOT])[State.PHASE] = Phase.FAILED
        elif key[State.PHASE] >= Phase.MARKUP:
            record[Row.OVERRULED] = 1
        if has_entry:
            entry[MaskEntry.SIZE + State.TOP] = 0  # it has no witness
    elif has_entry:
        copy_state(region(entry, MaskEntry.SIZE, np.int64), key, span.thread, Block.MASK_THREADS)
        entry[MaskEntry.SERIAL] = allowed[
            Allowed.SERIAL if _count(tally, Tally.NAMED) else Allowed.TABLES_SERIAL
        ]
        entry[MaskEntry.USED] = plan[RowPlan.CLOCK]


def mask_rows(
    grammar: Grammar, sequences: Sequences, cache: Cache, scores: GpuScores, tokens: Column, rows: Column
) -> None:
    """The kernel."""
    pool = region(cuda.shared.array(0, types.int64), 0, np.int64)
    block, thread, bits = word(cuda.blockIdx.x), word(cuda.threadIdx.x), region(pool, MaskPool.SIZE, np.int32)
    index, first = span_of(scores, block)
    row = item_of(rows, index, index)
    wait_for_last_kernel()
    if block == 0 and thread == Block.MASK_THREADS - 1:
        atomic_add(cache.clock, 0, 1)
    is_used, number, is_miss = 0 <= row < sequences.size, 0, 0
    if is_used:
        plan = plan_of(grammar, sequences, row)
        # Where a row is named twice, the first kernel served one of the two.
        is_used, number, is_miss = plan[RowPlan.INDEX] == index, plan[RowPlan.ENTRY], plan[RowPlan.IS_MISS]
    if is_used and is_miss:
        span = Span(index, first, scores.span, pool, sequences.mask_pool, thread)
        _serve_miss(grammar, sequences, cache, scores, span, row)
        return
    mask = region(cache.masks, number * grammar.mask_words, np.int32)
    for place in range(thread, scores.span >> SET_SHIFT, Block.MASK_THREADS):
        position = (first >> SET_SHIFT) + place
        bits[place] = -1 if not is_used else mask[position] if position < grammar.mask_words else 0
    cuda.syncthreads()
    mask_span(scores, index, first, bits, thread)
