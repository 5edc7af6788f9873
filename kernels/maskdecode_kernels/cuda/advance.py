"""A step's first kernel: each block advances one row, and finds its mask or prepares to make it."""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

import numpy as np
from numba import cuda, types

from maskdecode_kernels.build.jit import Words, shared, word
from maskdecode_kernels.cuda.memory import atomic_swap, region
from maskdecode_kernels.cuda.moves import spell, take
from maskdecode_kernels.cuda.overlap import let_next_kernel_start
from maskdecode_kernels.cuda.records import (
    WAYS,
    AdvancePool,
    Block,
    Cache,
    Column,
    GpuScores,
    Grammar,
    Hint,
    MaskEntry,
    RowPlan,
    Sequences,
)
from maskdecode_kernels.cuda.rows import (
    copy_state,
    entry_at,
    item_of,
    place_of,
    plan_of,
    record_of,
    state_in,
    tables_of,
)
from maskdecode_kernels.cuda.scores import is_banned
from maskdecode_kernels.machine.layout import NO_TOKEN, Allowed, Phase, Row, Slice, State
from maskdecode_kernels.machine.lookahead import byte_class, expected_classes, forget_distant_limits, slice_of
from maskdecode_kernels.machine.machine import step


@shared
def _load_state(state: Words, kept: Words, thread: int) -> None:
    state[thread] = kept[thread]  # before TOP has arrived: a state has room for a word for each thread
    copy_state(state, kept, thread + Block.ADVANCE_THREADS, Block.ADVANCE_THREADS)


@shared
def _make_key(grammar: Grammar, state: Words, allowed: Words) -> None:
    """Drop from a state what cannot matter to its mask."""
    if state[State.PHASE] >= Phase.MARKUP:
        forget_distant_limits(tables_of(allowed), state, grammar.horizon)
    else:
        for register in range(State.SIZE):
            state[register] = 0
        state[State.TOP], state[State.PHASE] = State.SIZE, Phase.ENDED


@shared
def _bucket_of(cache: Cache, key: Words, allowed: Words) -> int:
    # Only names set choices apart here; in other states a mask seldom depends on the choice.
    serial = allowed[Allowed.SERIAL if key[State.PHASE] == Phase.NAME else Allowed.TABLES_SERIAL]
    return place_of(key, serial, cache.buckets) * WAYS


@shared
def _compare_keys(grammar: Grammar, cache: Cache, pool: Words, key: Words, thread: int) -> None:
    for place in range(thread, key[State.TOP], Block.ADVANCE_THREADS):
        differing = 0
        for way in range(WAYS):  # with no store in between, so that the loads overlap
            entry = entry_at(grammar, cache, pool[AdvancePool.BUCKET] + way)
            differing |= word(entry[MaskEntry.SIZE + place] != key[place]) << way
        for way in range(WAYS):
            if differing >> way & 1:
                pool[AdvancePool.DIFFERS + way] = 1


@shared
def _choose_entry(grammar: Grammar, cache: Cache, pool: Words, allowed: Words) -> tuple[int, bool]:
    """The entry that has the key and True, or else the one that was used longest ago."""
    serials = allowed[Allowed.TABLES_SERIAL], allowed[Allowed.SERIAL]
    oldest = bucket = pool[AdvancePool.BUCKET]
    for way in range(WAYS):
        entry = entry_at(grammar, cache, bucket + way)
        if not pool[AdvancePool.DIFFERS + way] and entry[MaskEntry.SERIAL] in serials:
            return bucket + way, True
    for number in range(bucket + 1, bucket + WAYS):
        last_used = entry_at(grammar, cache, number)[MaskEntry.USED]
        if last_used < entry_at(grammar, cache, oldest)[MaskEntry.USED]:
            oldest = number
    return oldest, False


@shared
def _find_followers(
    grammar: Grammar, key: Words, allowed: Words, plan: Words, trials: Words, trial_words: int, thread: int
) -> None:
    """Try every first byte, so that the second kernel can refuse most tokens by their heads alone."""
    tables = tables_of(allowed)
    if slice_of(tables, key)[0] != Slice.NONE:  # few tokens are left to try, and most of them begin well
        for byte in range(thread, 256, Block.ADVANCE_THREADS):
            plan[RowPlan.FOLLOWERS + byte] = -1
        return
    room = min(key[State.TOP] + grammar.frame_words | 1, grammar.state_words)  # odd, to spread the banks
    walkers, classes = min(trial_words // room, Block.ADVANCE_THREADS), expected_classes(tables, key)
    byte = thread if thread < walkers else 256
    while byte < 256:
        followers, trial = 0, region(trials, thread * room, np.int64)
        if classes >> byte_class(byte) & 1:
            copy_state(trial, key, 0, 1)
            if step(tables, trial, allowed, byte):
                followers = expected_classes(tables, trial) | -1 << Hint.NO_SECOND_BYTE
        plan[RowPlan.FOLLOWERS + byte] = followers
        byte += walkers


def advance_rows(
    grammar: Grammar, sequences: Sequences, cache: Cache, scores: GpuScores, tokens: Column, rows: Column
) -> None:
    """The kernel. It waits on one load after another, so each is started as early as it can be."""
    let_next_kernel_start()
    pool = region(cuda.shared.array(0, types.int64), 0, np.int64)
    index, thread = word(cuda.blockIdx.x), word(cuda.threadIdx.x)
    row, token, clock = item_of(rows, index, index), item_of(tokens, index, NO_TOKEN), cache.clock[0]
    if not 0 <= row < sequences.size:
        return
    record, plan = record_of(grammar, sequences, row), plan_of(grammar, sequences, row)
    allowed, state = region(record, Row.SIZE, np.int64), region(pool, AdvancePool.SIZE, np.int64)
    slot, undoable = record[Row.SLOT], record[Row.UNDOABLE]
    spelled = spell(grammar, token)
    # Two blocks on one row could tear its state, and so send a later step to a wild address.
    if rows.address:
        is_taken = thread == 0 and atomic_swap(plan, RowPlan.CLOCK, clock) == clock
        if cuda.syncthreads_or(np.int32(is_taken)):
            return
    _load_state(state, state_in(grammar, sequences, record, slot), thread)
    cuda.syncthreads()

    if token != NO_TOKEN:
        slot = slot + 1 if slot + 1 < sequences.ring_slots else 0
        if thread == 0:
            record[Row.SLOT], record[Row.UNDOABLE] = slot, min(undoable + 1, sequences.ring_slots - 1)
        take(grammar, cache, state, region(state, grammar.state_words, np.int64), allowed, spelled)
        copy_state(state_in(grammar, sequences, record, slot), state, thread, Block.ADVANCE_THREADS)
        cuda.syncthreads()

    if thread == 0:
        _make_key(grammar, state, allowed)
        pool[AdvancePool.BUCKET] = _bucket_of(cache, state, allowed)
        for way in range(WAYS):
            pool[AdvancePool.DIFFERS + way] = 0
    cuda.syncthreads()
    _compare_keys(grammar, cache, pool, state, thread)
    cuda.syncthreads()

    is_miss = False
    if thread == 0:
        number, is_found = _choose_entry(grammar, cache, pool, allowed)
        entry = entry_at(grammar, cache, number)
        is_miss = not is_found or is_banned(scores, index, entry[MaskEntry.WITNESS])
        if is_miss:
            entry[MaskEntry.CLAIM] = row
        else:
            entry[MaskEntry.USED] = clock
        plan[RowPlan.CLOCK], plan[RowPlan.INDEX], plan[RowPlan.ENTRY] = clock, index, number
        plan[RowPlan.IS_MISS], plan[RowPlan.TALLY] = is_miss, 0
    if cuda.syncthreads_or(np.int32(is_miss)):
        copy_state(region(plan, RowPlan.SIZE, np.int64), state, thread, Block.ADVANCE_THREADS)
        used = AdvancePool.SIZE + state[State.TOP]
        trials = region(pool, used, np.int64)
        _find_followers(grammar, state, allowed, plan, trials, sequences.advance_pool - used, thread)
