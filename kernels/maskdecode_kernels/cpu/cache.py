"""A bounded cache from keys, such as states, to sets of tokens. A key is words, and its first is its length.

Entries are appended to a ring, where the newest overwrite the oldest, and are found through a small
hash index of their positions. Positions only grow, so an overwritten entry is known by its age.
"""

from typing import NamedTuple

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, shared, word
from maskdecode_kernels.cpu.context import CACHE_WORDS, INDEX_SLOTS, Section, Size, int32s, int64s, length_of
from maskdecode_kernels.cpu.memory import clear, copy, tail
from maskdecode_kernels.machine.layout import SET_SHIFT

WAYS = 4  # index slots in which an entry may be
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
EVERYONE = 0  # in the place of a serial
DENSE = -1  # in the place of a count of patches


@constants
class Entry:
    """The key follows it. Then come, as int32, its tokens and whatever else its writer keeps.

    The tokens are patches, each a word's index and the bits to set there, or else all the words of a mask.
    """

    HASH = 0
    SERIAL = 1  # for whom it holds: Allowed.SERIAL, Allowed.TABLES_SERIAL or EVERYONE
    PATCHES = 2
    SIZE = 3


class Draft(NamedTuple):
    """A mask in the making, which knows where it has come to differ from its base."""

    row: Words
    base: Words
    words: int  # that may differ
    touched: Words  # a count, and then that many indices. From `words` on, they are not worth listing.


@shared
def bit_of(token: int) -> int:
    return np.int32(np.int64(1) << (token & 31))  # type: ignore[return-value]


@shared
def _add_bits(draft: Draft, index: int, bits: int) -> None:
    count = draft.touched[0]
    draft.touched[count + 1] = index
    draft.touched[0] = count + (draft.row[index] == draft.base[index])
    draft.row[index] |= bits


@shared
def add_token(draft: Draft, token: int) -> None:
    _add_bits(draft, token >> SET_SHIFT, bit_of(token))


@shared
def hash_key(key: Words, serial: int) -> int:
    mixed = np.uint64(serial)
    for index in range(key[0]):
        mixed = np.add(np.multiply(mixed, np.uint64(33)), mixed >> np.uint64(47) ^ np.uint64(key[index]))
    return np.int64(np.multiply(mixed, GOLDEN_RATIO) >> np.uint64(24))  # type: ignore[return-value]


@shared
def _entry_at(context: Words, position: int) -> Words:
    return tail(int64s(context, Section.CACHE), position & CACHE_WORDS - 1)


@shared
def _bucket(context: Words, key_hash: int) -> Words:
    return tail(int64s(context, Section.INDEX), key_hash >> 24 & INDEX_SLOTS - WAYS)


@shared
def find(context: Words, key: Words, key_hash: int, serial: int, other_serial: int) -> int:
    """The position of this key's entry, or 0."""
    # The entry being written overwrites the oldest before the head moves, so those count as gone.
    largest_entry = length_of(context, Section.CACHE) - CACHE_WORDS
    oldest = max(int64s(context, Section.SIZES)[Size.CACHE_HEAD] - CACHE_WORDS + largest_entry, 1)
    bucket = _bucket(context, key_hash)
    for way in range(WAYS):
        entry = _entry_at(context, bucket[way])
        if (
            bucket[way] >= oldest
            and entry[Entry.HASH] == key_hash
            and entry[Entry.SERIAL] in (serial, other_serial)
        ):
            difference = 0
            for index in range(key[0]):
                difference |= entry[Entry.SIZE + index] ^ key[index]
            if not difference:
                return bucket[way]
    return 0


@shared
def _tokens(context: Words, position: int) -> Words:
    start = (position & CACHE_WORDS - 1) + Entry.SIZE + _entry_at(context, position)[Entry.SIZE]
    return tail(int32s(context, Section.CACHE_HALVES), 2 * start)


@shared
def _token_halves(context: Words, position: int) -> int:
    patches = _entry_at(context, position)[Entry.PATCHES]
    return int64s(context, Section.SIZES)[Size.STORED_WORDS] if patches == DENSE else 2 * patches


@shared
def notes_of(context: Words, position: int) -> Words:
    """What an entry has behind its tokens."""
    return tail(_tokens(context, position), _token_halves(context, position))


@shared
def patch(context: Words, position: int, row: Words) -> None:
    """Add an entry's tokens to `row`."""
    tokens, halves = _tokens(context, position), _token_halves(context, position)
    if _entry_at(context, position)[Entry.PATCHES] == DENSE:
        for index in range(halves):
            row[index] |= tokens[index]
    else:
        for index in range(0, halves, 2):
            row[tokens[index]] |= tokens[index + 1]


@shared
def patch_draft(context: Words, position: int, draft: Draft) -> None:
    """The same, for tokens that its base lacks."""
    if _entry_at(context, position)[Entry.PATCHES] == DENSE:
        patch(context, position, draft.row)
        draft.touched[0] = draft.words
    else:
        tokens = _tokens(context, position)
        for index in range(0, _token_halves(context, position), 2):
            _add_bits(draft, word(tokens[index]), tokens[index + 1])


@shared
def as_row(context: Words, position: int, spare: Words) -> Words:
    """An entry's tokens as a mask, in the ring or else in `spare`."""
    if _entry_at(context, position)[Entry.PATCHES] == DENSE:
        return _tokens(context, position)
    clear(spare, int64s(context, Section.SIZES)[Size.STORED_WORDS])
    patch(context, position, spare)
    return spare


@shared
def begin_entry(context: Words, key: Words, key_hash: int, serial: int, draft: Draft) -> int:
    """Keep what `draft` adds to its base, and return the position. The ring has room past its end."""
    position, count = int64s(context, Section.SIZES)[Size.CACHE_HEAD], word(draft.touched[0])
    entry, is_dense = _entry_at(context, position), 6 * count > draft.words  # vectors make whole rows cheap
    entry[Entry.HASH], entry[Entry.SERIAL] = key_hash, serial
    entry[Entry.PATCHES] = DENSE if is_dense else count
    copy(tail(entry, Entry.SIZE), key, key[0])
    tokens = _tokens(context, position)
    if is_dense:
        for index in range(draft.words):
            tokens[index] = draft.row[index] ^ draft.base[index]
    else:
        for number in range(count):
            index = draft.touched[number + 1]
            tokens[2 * number], tokens[2 * number + 1] = index, draft.row[index] ^ draft.base[index]
    return position


@shared
def end_entry(context: Words, position: int, notes: int) -> None:
    """Publish it, with that many int32 of notes."""
    entry, halves = _entry_at(context, position), _token_halves(context, position) + notes
    int64s(context, Section.SIZES)[Size.CACHE_HEAD] += Entry.SIZE + entry[Entry.SIZE] + (halves + 1 >> 1)
    bucket, oldest = _bucket(context, entry[Entry.HASH]), 0
    for way in range(1, WAYS):
        if bucket[way] < bucket[oldest]:
            oldest = way
    bucket[oldest] = position
