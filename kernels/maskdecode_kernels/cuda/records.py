"""The kernels' arguments, which reach them as launch parameters, and the records that they pass on."""

from typing import Annotated, NamedTuple

import numpy as np

from maskdecode_kernels.build.jit import Words, constants

Int64s = Annotated[Words, np.int64]
Int32s = Annotated[Words, np.int32]
Bytes = Annotated[Words, np.uint8]

WAYS = 4  # cache entries in which a state may be


@constants
class Block:
    ADVANCE_THREADS = 64
    MASK_THREADS = 256
    SHORTEST_SPAN, LONGEST_SPAN = 1_024, 8_192  # tokens; powers of two


class Grammar(NamedTuple):
    """A vocabulary on the device, and the room that a row has. Nothing here is ever written."""

    kinds: Bytes  # these three are the Lexicon's
    spellings: Bytes
    offsets: Int32s
    hints: Int32s  # a Hint for each Slice and each of 32 * mask_words tokens
    vocab_size: int
    mask_words: int  # a multiple of 32, so that no two masks share a cache line
    horizon: int  # the length of the longest token
    state_words: int
    frame_words: int  # the most that one byte adds to a state


class Sequences(NamedTuple):
    """The rows of a batch."""

    records: Int64s  # a Row each
    plans: Int64s  # a RowPlan each
    spares: Int32s  # a mask each, for when the cache has no room
    size: int
    ring_start: int  # within a Row
    ring_slots: int
    advance_pool: int  # each kernel's shared memory, in words
    mask_pool: int


class Cache(NamedTuple):
    """Masks by state, which the first kernel only reads and the second writes, and moves between states."""

    entries: Int64s  # WAYS for each bucket
    masks: Int32s  # one for each entry
    moves: Int64s
    clock: Int64s  # one word, which counts steps from 1
    buckets: int
    move_count: int


class GpuScores(NamedTuple):
    """Where scores are read and written, as bit patterns. Strides are in items."""

    width: int
    item_bytes: int
    banned: int  # the bits of -inf
    source: int
    source_row_stride: int
    source_stride: int
    target: int
    target_row_stride: int
    target_stride: int
    span: int  # how many of a row one block takes
    spans: int


class Column(NamedTuple):
    """An integer for each row of the scores."""

    address: int  # 0 if there are none
    stride: int  # in bytes
    item_bytes: int


class Bitmask(NamedTuple):
    address: int
    row_stride: int  # in words
    stride: int
    words: int


@constants
class Hint:
    """What is known of a token in one Slice: its cost, one of these, or a negative *head*.

    A token with a head must be tried. The head is ~(first byte << CLASS_BITS | class of the second byte).
    """

    END = 2**31 - 2
    NEVER = 2**31 - 1
    CLASS_BITS = 6
    NO_SECOND_BYTE = 63  # the one class that `byte_class` leaves unused


@constants
class MaskEntry:
    """Its key follows it: a state, with TOP zero while the entry is empty."""

    USED = 0  # the clock when it was last found or written
    CLAIM = 1  # the last row that asked to overwrite it
    SERIAL = 2  # Allowed.SERIAL or Allowed.TABLES_SERIAL
    WITNESS = 3  # a legal token: while its score is not -inf, the row needs no search for one that is not
    SIZE = 4


@constants
class Move:
    """Where a token led from a state. It is emptied in one step, written in a later one, and then read."""

    STAMP = 0  # twice the clock at its last change, plus one if it is full
    TOKEN = 1
    SERIAL = 2  # of the allowed set
    STATE_WORDS = 62  # larger states are not remembered
    BEFORE = 4
    AFTER = BEFORE + STATE_WORDS
    SIZE = AFTER + STATE_WORDS


@constants
class RowPlan:
    """From the first kernel to the second. On a miss the key follows it."""

    CLOCK = 0
    INDEX = 1  # the row of the scores
    ENTRY = 2  # that has the mask, or that is claimed for it
    IS_MISS = 3
    TALLY = 4
    FOLLOWERS = 8  # for each first byte, the classes that may come second; 0 if it is refused
    SIZE = FOLLOWERS + 256


@constants
class Tally:
    """Counts of a missed row's blocks, packed in one word so that one atomic addition reports them all."""

    DONE, LEGAL, ALIVE, NAMED = range(4)  # finished; has a legal token; one above -inf; the choice had a say
    COUNT = 4
    BITS = 15


@constants
class AdvancePool:
    """The first kernel's shared memory. The row's state follows it, and then room for trial states."""

    BUCKET = 0  # its first entry
    DIFFERS = 1  # and on, by way
    SIZE = DIFFERS + WAYS


@constants
class MaskPool:
    """The second kernel's shared memory. The span's bits, its uint16 candidates and trial states follow."""

    FLAGS = 0  # and on, by Tally
    TALLY = Tally.COUNT
    CANDIDATES = TALLY + 1  # how many, as an int32
    SIZE = CANDIDATES + 1
