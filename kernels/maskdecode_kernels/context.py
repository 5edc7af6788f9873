"""The directory through which a CPU kernel finds a vocabulary's arrays, so that one address serves."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskdecode_kernels.jit import Words, constants, shared
from maskdecode_kernels.layout import Allowed, Slice, set_words
from maskdecode_kernels.memory import view

CACHE_WORDS = 1 << 20
INDEX_SLOTS = 1 << 15


class SliceArrays(NamedTuple):
    """How to find the legal tokens in one kind of state."""

    costs: np.ndarray  # int32, by token
    masks: np.ndarray  # int32: row n has the tokens that cost at most n, and the last row has them all
    trie: np.ndarray  # the tokens that must be tried
    horizon: int  # the length of the longest of those


@dataclass(frozen=True, eq=False)
class Lexicon:
    """A vocabulary as one format reads it. All programs in that format share it, and its contexts."""

    kinds: np.ndarray  # uint8 Token, by id, as wide as the logits
    spellings: np.ndarray  # uint8: token t is spellings[offsets[t]:offsets[t + 1]]
    offsets: np.ndarray  # int32
    twins: np.ndarray  # int32: the next token with the same spelling, or -1
    ends: np.ndarray  # int32 ids
    tags: np.ndarray  # a trie of the control tokens that the format reads as text
    slices: tuple[SliceArrays, ...]  # by Slice
    quotes_end_no_word: bool  # whether no token has an ASCII letter or digit anywhere before a quote
    _contexts: dict[int, "Contexts"] = field(default_factory=dict)

    def contexts(self, state_words: int) -> "Contexts":
        """Those with room for states this long."""
        room = 1 << (state_words - 1).bit_length()
        return self._contexts.get(room) or self._contexts.setdefault(room, Contexts(self, room))


@constants
class Section:
    """Context words 2n and 2n + 1 are the address and length of array n."""

    KINDS, SPELLINGS, OFFSETS, TWINS, ENDS, TAGS = range(6)
    SIZES = 6  # int64, by Size
    STATES = 7  # int64 scratch: a state for each level of a walk
    STACK = 8  # int64 scratch: the trie nodes that a walk has yet to visit
    ROW = 9  # int32 scratch: a mask
    CACHE, INDEX = 10, 11  # int64; see cache.py
    MASKS = 12  # and on, by Slice
    TRIES = MASKS + Slice.COUNT
    COUNT = TRIES + Slice.COUNT


@constants
class Size:
    STORED_WORDS = 0  # of a row of SliceArrays.masks
    CACHE_HEAD = 1
    QUOTES_END_NO_WORD = 2
    HORIZONS = 3  # and on, by Slice
    LAST_ROWS = HORIZONS + Slice.COUNT


class Context:
    """A lexicon's arrays with scratch space and a mask cache. One thread at a time may use it."""

    def __init__(self, lexicon: Lexicon, state_words: int) -> None:
        slices = lexicon.slices
        horizons = [part.horizon for part in slices]
        levels = max(horizons) + 2
        sizes = [slices[0].masks.shape[1], 1, lexicon.quotes_end_no_word]
        self._arrays: list[Any] = [
            *(lexicon.kinds, lexicon.spellings, lexicon.offsets, lexicon.twins, lexicon.ends, lexicon.tags),
            np.array([*sizes, *horizons, *(len(part.masks) - 1 for part in slices)]),
            np.empty(levels * state_words, np.int64),
            np.empty(levels * 256, np.int64),
            np.empty(set_words(len(lexicon.kinds)), np.int32),
            np.empty(CACHE_WORDS + 2 * (state_words + len(lexicon.kinds) // 32 + 8), np.int64),
            np.full(INDEX_SLOTS, 0, np.int64),
            *(part.masks for part in slices),
            *(part.trie for part in slices),
        ]
        self._directory = np.array([(array.ctypes.data, array.size) for array in self._arrays], np.int64)
        self.address = self._directory.ctypes.data


class Contexts:
    """One for the callers that hold the GIL, and one to lend to each caller that releases it."""

    def __init__(self, lexicon: Lexicon, state_words: int) -> None:
        self._new = partial(Context, replace(lexicon, _contexts={}), state_words)  # a twin, to make no cycle
        self.shared = self._new()
        self._idle: list[Context] = []

    def __deepcopy__(self, memo: Any) -> "Contexts":
        return self  # a copy would hold the addresses of these arrays, and could outlive them

    def borrow(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new()

    def give_back(self, context: Context) -> None:
        self._idle.append(context)


@shared
def tables_of(allowed: Words) -> Words:
    return view(allowed[Allowed.TABLES], allowed[Allowed.TABLE_WORDS], np.int64)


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
