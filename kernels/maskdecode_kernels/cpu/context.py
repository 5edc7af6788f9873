"""The directory through which a CPU kernel finds a vocabulary's arrays, so that one address serves."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, shared
from maskdecode_kernels.cpu.memory import view
from maskdecode_kernels.cpu.tries import most_words
from maskdecode_kernels.machine.layout import MAX_SHAPES, Allowed, Slice, State, set_words

CACHE_WORDS = 1 << 20
INDEX_SLOTS = 1 << 15
MOST_EXITS = 32  # of a passage
MOST_LEAVING = 1 << 14  # bytes, in the tokens that leave one
_KEY_WORDS = 16 + 3 * MAX_SHAPES  # room for a passage's key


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
    makeups: np.ndarray  # int64, in the order of the trie of Slice.NONE; see runs.py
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

    KINDS, SPELLINGS, OFFSETS, MAKEUPS, ENDS, TAGS = range(6)
    SIZES = 6  # int64, by Size
    CACHE, INDEX = 7, 8  # int64; see cache.py
    CACHE_HALVES = 9  # the same ring, as int32

    # Scratch for masks.py
    STATES = 10  # int64: a state for each level of a walk
    STACK = 11  # int64: the trie nodes that a walk has yet to visit
    ROW, TOUCHED = 12, 13  # int32: a mask, and what a Draft keeps beside one

    # Scratch for passages.py
    PASSAGE_KEY = 14  # int64
    LEVELS, EXITS = 15, 16  # int64: the registers after each byte of a token, and at each exit
    INSIDE, INSIDE_TOUCHED = 17, 18  # as ROW and TOUCHED
    LEAVING, PLACES = 19, 20  # int32: the tokens that leave, and what `grow_trie` needs of them
    PATH = 21  # int32: a trie node for each of LEVELS

    MASKS = 22  # and on, by Slice
    TRIES = MASKS + Slice.COUNT
    COUNT = TRIES + Slice.COUNT


@constants
class Size:
    STORED_WORDS = 0  # of a row of SliceArrays.masks
    CACHE_HEAD = 1
    QUOTES_END_NO_WORD = 2
    MET_NAMES = 3  # whether the allowed tools have had a say in the walk
    HORIZONS = 4  # and on, by Slice
    LAST_ROWS = HORIZONS + Slice.COUNT


class Context:
    """A lexicon's arrays with scratch space and a mask cache. One thread at a time may use it."""

    def __init__(self, lexicon: Lexicon, state_words: int) -> None:
        slices = lexicon.slices
        horizons = [part.horizon for part in slices]
        levels, words = max(horizons) + 3, set_words(len(lexicon.kinds))
        sizes = [slices[0].masks.shape[1], 1, lexicon.quotes_end_no_word, 0]
        exits = most_words(MOST_LEAVING, MOST_LEAVING + 4 * MOST_EXITS)
        ring = np.empty(CACHE_WORDS + _KEY_WORDS + state_words + words + exits // 2, np.int64)
        self._arrays: list[Any] = [
            *(lexicon.kinds, lexicon.spellings, lexicon.offsets, lexicon.makeups, lexicon.ends, lexicon.tags),
            np.array([*sizes, *horizons, *(len(part.masks) - 1 for part in slices)]),
            *(ring, np.full(INDEX_SLOTS, 0, np.int64), ring.view(np.int32)),
            *(np.empty(levels * size, np.int64) for size in (state_words, 256)),
            *(np.empty(size, np.int32) for size in (words, 2 * words + 2)),
            np.empty(_KEY_WORDS, np.int64),
            *(np.empty(count * State.SIZE, np.int64) for count in (levels, MOST_EXITS + 1)),
            *(
                np.empty(size, np.int32)
                for size in (words, words + 1, 3 * MOST_LEAVING + 3, MOST_LEAVING + 1)
            ),
            np.empty(levels, np.int32),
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
