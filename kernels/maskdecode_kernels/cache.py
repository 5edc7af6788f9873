"""A bounded cache from states to masks.

Entries are appended to a ring, where the newest overwrite the oldest, and are found through a small
hash index of their positions. Positions only grow, so an overwritten entry is known by its age.
"""

import numpy as np

from maskdecode_kernels.context import CACHE_WORDS, INDEX_SLOTS, Section, Size, int64s, length_of
from maskdecode_kernels.jit import Words, constants, shared, word
from maskdecode_kernels.layout import Allowed, Phase, State
from maskdecode_kernels.memory import copy, tail

WAYS = 4  # index slots in which an entry may be
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@constants
class Entry:
    """The state follows it, and then the patches: a word's index above 32 bits to set in that word."""

    HASH = 0
    SERIAL = 1  # Allowed.SERIAL or Allowed.TABLES_SERIAL
    PATCHES = 2
    SIZE = 3


@shared
def hash_state(state: Words, allowed: Words) -> int:
    # Only names set choices apart here; in other states a mask seldom depends on the choice.
    mixed = np.uint64(allowed[Allowed.SERIAL if state[State.PHASE] == Phase.NAME else Allowed.TABLES_SERIAL])
    for index in range(state[State.TOP]):
        mixed = np.add(np.multiply(mixed, np.uint64(33)), mixed >> np.uint64(47) ^ np.uint64(state[index]))
    return np.int64(np.multiply(mixed, GOLDEN_RATIO) >> np.uint64(24))  # type: ignore[return-value]


@shared
def _entry_at(context: Words, position: int) -> Words:
    return tail(int64s(context, Section.CACHE), position & CACHE_WORDS - 1)


@shared
def _bucket(context: Words, state_hash: int) -> Words:
    return tail(int64s(context, Section.INDEX), state_hash >> 24 & INDEX_SLOTS - WAYS)


@shared
def find(context: Words, state: Words, allowed: Words, state_hash: int) -> int:
    """The position of this state's entry, or 0."""
    # The entry being written overwrites the oldest before the head moves, so those count as gone.
    largest_entry = length_of(context, Section.CACHE) - CACHE_WORDS
    oldest = max(int64s(context, Section.SIZES)[Size.CACHE_HEAD] - CACHE_WORDS + largest_entry, 1)
    bucket = _bucket(context, state_hash)
    for way in range(WAYS):
        entry = _entry_at(context, bucket[way])
        if (
            bucket[way] >= oldest
            and entry[Entry.HASH] == state_hash
            and entry[Entry.SERIAL] in (allowed[Allowed.TABLES_SERIAL], allowed[Allowed.SERIAL])
        ):
            difference = 0
            for index in range(state[State.TOP]):
                difference |= entry[Entry.SIZE + index] ^ state[index]
            if not difference:
                return bucket[way]
    return 0


@shared
def _patches(entry: Words) -> Words:
    return tail(entry, Entry.SIZE + entry[Entry.SIZE + State.TOP])


@shared
def patch(context: Words, position: int, row: Words) -> None:
    """Add an entry's tokens to `row`."""
    entry = _entry_at(context, position)
    patches = _patches(entry)
    for index in range(entry[Entry.PATCHES]):
        row[patches[index] >> 32] |= np.int32(patches[index])


@shared
def begin_entry(context: Words, state: Words, state_hash: int) -> Words:
    """Start an entry, and return where the indices of its patched words go.

    The ring has room past its end for a whole entry.
    """
    entry = _entry_at(context, int64s(context, Section.SIZES)[Size.CACHE_HEAD])
    entry[Entry.HASH] = state_hash
    copy(tail(entry, Entry.SIZE), state, state[State.TOP])
    return _patches(entry)


@shared
def end_entry(context: Words, base: Words, row: Words, count: int, serial: int) -> None:
    """Keep what `row` adds to `base` in the `count` words that were listed."""
    sizes = int64s(context, Section.SIZES)
    position = sizes[Size.CACHE_HEAD]
    entry = _entry_at(context, position)
    entry[Entry.SERIAL], entry[Entry.PATCHES] = serial, count
    patches = _patches(entry)
    for index in range(count):
        patches[index] = patches[index] << 32 | word(row[patches[index]] ^ base[patches[index]]) & 0xFFFFFFFF
    sizes[Size.CACHE_HEAD] += Entry.SIZE + entry[Entry.SIZE + State.TOP] + count
    bucket, oldest = _bucket(context, entry[Entry.HASH]), 0
    for way in range(1, WAYS):
        if bucket[way] < bucket[oldest]:
            oldest = way
    bucket[oldest] = position
