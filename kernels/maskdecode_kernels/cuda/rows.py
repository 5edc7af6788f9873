"""Where both of a step's kernels find a row's records."""

import numpy as np

from maskdecode_kernels.build.jit import Words, shared, word
from maskdecode_kernels.cuda.memory import items_at, region
from maskdecode_kernels.cuda.records import Cache, Column, Grammar, MaskEntry, RowPlan, Sequences
from maskdecode_kernels.machine.layout import Allowed, State

LOW_HALF = 0xFFFFFFFF
HASH_MULTIPLIER = 0x5BD1E995


@shared
def item_of(column: Column, index: int, default: int) -> int:
    if not column.address:
        return default
    address = column.address + index * column.stride
    if column.item_bytes == 4:
        return word(items_at(address, 1, np.int32)[0])
    return items_at(address, 1, np.int64)[0]


@shared
def tables_of(allowed: Words) -> Words:
    return items_at(allowed[Allowed.TABLES], allowed[Allowed.TABLE_WORDS], np.int64)


@shared
def record_of(grammar: Grammar, sequences: Sequences, row: int) -> Words:
    record_words = sequences.ring_start + sequences.ring_slots * grammar.state_words
    return region(sequences.records, row * record_words, np.int64)


@shared
def state_in(grammar: Grammar, sequences: Sequences, record: Words, slot: int) -> Words:
    return region(record, sequences.ring_start + slot * grammar.state_words, np.int64)


@shared
def plan_of(grammar: Grammar, sequences: Sequences, row: int) -> Words:
    return region(sequences.plans, row * (RowPlan.SIZE + grammar.state_words), np.int64)


@shared
def entry_at(grammar: Grammar, cache: Cache, number: int) -> Words:
    return region(cache.entries, number * (MaskEntry.SIZE + grammar.state_words), np.int64)


@shared
def place_of(state: Words, seed: int, places: int) -> int:
    """A hash below `places`."""
    mixed = seed & LOW_HALF
    for place in range(state[State.TOP]):
        mixed = (mixed + (state[place] & LOW_HALF) & LOW_HALF) * HASH_MULTIPLIER & LOW_HALF
    return mixed * places >> 32


@shared
def copy_state(target: Words, source: Words, thread: int, threads: int) -> None:
    """One thread's share of a copy."""
    place, top = thread, source[State.TOP]
    while place < top:
        target[place] = source[place]
        place += threads
