"""The directory through which a CPU kernel finds a guide's arrays, so that one address serves for all."""

from typing import Any, NamedTuple

import numpy as np

from maskdecode_kernels.jit import Words, constants, shared
from maskdecode_kernels.layout import Header, Slice, set_words
from maskdecode_kernels.memory import view

CACHE_WORDS = 1 << 20
INDEX_SLOTS = 1 << 15


class SliceArrays(NamedTuple):
    """How to find the legal tokens in one kind of state."""

    costs: np.ndarray  # int32, by token
    masks: np.ndarray  # int32: row n has the tokens that cost at most n, and the last row has them all
    trie: np.ndarray  # the tokens that must be tried
    horizon: int  # the length of the longest of those


class Lexicon(NamedTuple):
    """A vocabulary as one guide reads it."""

    kinds: np.ndarray  # uint8 Token, by id, as wide as the logits
    spellings: np.ndarray  # uint8: token t is spellings[offsets[t]:offsets[t + 1]]
    offsets: np.ndarray  # int32
    twins: np.ndarray  # int32: the next token with the same spelling, or -1
    ends: np.ndarray  # int32 ids
    tags: np.ndarray  # a trie of the control tokens that the format reads as text
    slices: tuple[SliceArrays, ...]  # by Slice
    quotes_end_no_word: bool  # whether no token has an ASCII letter or digit anywhere before a quote


@constants
class Section:
    """Context words 2n and 2n + 1 are the address and length of array n."""

    TABLES, KINDS, SPELLINGS, OFFSETS, TWINS, ENDS, TAGS = range(7)
    SIZES = 7  # int64, by Size
    STATES = 8  # int64 scratch: a state for each level of a walk
    STACK = 9  # int64 scratch: the trie nodes that a walk has yet to visit
    ROW = 10  # int32 scratch: a mask
    CACHE, INDEX = 11, 12  # int64; see cache.py
    MASKS = 13  # and on, by Slice
    TRIES = MASKS + Slice.COUNT
    COUNT = TRIES + Slice.COUNT


@constants
class Size:
    ALLOWED_WORDS = 0
    STORED_WORDS = 1  # of a row of SliceArrays.masks
    CACHE_HEAD = 2
    QUOTES_END_NO_WORD = 3
    HORIZONS = 4  # and on, by Slice
    LAST_ROWS = HORIZONS + Slice.COUNT


class Context:
    """A guide's arrays with scratch space and a mask cache. One thread at a time may use it."""

    def __init__(self, tables: np.ndarray, lexicon: Lexicon, allowed_words: int) -> None:
        slices = lexicon.slices
        horizons = [part.horizon for part in slices]
        levels = max(horizons) + 2
        sizes = [allowed_words, slices[0].masks.shape[1], 1, lexicon.quotes_end_no_word]
        self._arrays: list[Any] = [
            tables,
            *lexicon[: Section.TAGS],
            np.array([*sizes, *horizons, *(len(part.masks) - 1 for part in slices)]),
            np.empty(levels * tables[Header.STATE_WORDS], np.int64),
            np.empty(levels * 256, np.int64),
            np.empty(set_words(len(lexicon.kinds)), np.int32),
            np.empty(CACHE_WORDS + 2 * (tables[Header.STATE_WORDS] + len(lexicon.kinds) // 32 + 8), np.int64),
            np.full(INDEX_SLOTS, 0, np.int64),
            *(part.masks for part in slices),
            *(part.trie for part in slices),
        ]
        self._directory = np.array([(array.ctypes.data, array.size) for array in self._arrays], np.int64)
        self.address = self._directory.ctypes.data


@shared
def open_context(address: int) -> Words:
    return view(address, 2 * Section.COUNT, np.int64)


@shared
def length_of(context: Words, array: int) -> int:
    return context[2 * array + 1]


@shared
def int64s(context: Words, array: int) -> Words:
    return view(context[2 * array], length_of(context, array), np.int64)


@shared
def int32s(context: Words, array: int) -> Words:
    return view(context[2 * array], length_of(context, array), np.int32)


@shared
def uint8s(context: Words, array: int) -> Words:
    return view(context[2 * array], length_of(context, array), np.uint8)
