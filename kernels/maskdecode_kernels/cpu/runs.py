"""Settles most tokens in a pattern without stepping, from the kinds of character that each is made of.

A *run* is the way that a lexeme goes while it is fed letters, or whatever else it takes in bulk. A token
whose characters all keep to the run is legal if the run is long enough. One with a character that the run
never takes is not. Only the tokens with a character that *strays* from the run have to be stepped through.
"""

import string
from typing import NamedTuple

import numpy as np

from maskdecode_kernels.build.jit import Words, kernel, shared, word
from maskdecode_kernels.machine.characters import LAST_CODE_POINT, Byte, Escapes, Pending, decode, span
from maskdecode_kernels.machine.layout import Edge, Node, Phase, State
from maskdecode_kernels.machine.lexemes import edges_end, first_edge_from, live_shapes

# Each kind is ranges of characters, as first and last, that few patterns split. A pattern that does split
# one is slower, not wrong. A run follows the first kind that it can, so those with most tokens lead.
_KINDS = [
    *("gz", "af", "GZ", "AF", "\u4e00\u9fff", "09", "\x00\x1f"),
    *(sign * 2 for sign in " " + string.punctuation),
    "\xc0\xd6\xd8\xf6\xf8\u02c1\u1e00\u1eff",  # more Latin letters
    *("\u03a3\u03f5", "\u0400\u0481", "\u05d0\u05ea", "\u0620\u064a"),  # Greek, Cyrillic, Hebrew, Arabic
    *(
        "\u0900\u0dff",
        "\u0e00\u0e7f",
        "\u3041\u3096\u30a1\u30fa",
        "\uac00\ud7a3",
    ),  # Indic, Thai, kana, Hangul
    "\x85\x85\xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000\ufeff\ufeff",
]

# A token's *makeup* is one word: its length in characters, and above that a bit for each kind in it.
LONGEST = 31
UNUSUAL = LONGEST + 1  # the bit of a token that is longer, or not text. It always strays.


def _stretches() -> np.ndarray:
    """All characters in order, in rows of first, last and kind. Those that are not listed are one kind."""
    listed = [
        (ord(first), ord(last), UNUSUAL << number)
        for number, ranges in enumerate(_KINDS, 1)
        for first, last in zip(ranges[::2], ranges[1::2], strict=True)
    ]
    rows, start = [], 0
    for first, last, kind in sorted([*listed, (0xD800, 0xDFFF, 0), (LAST_CODE_POINT + 1, 0, 0)]):
        rows += [(start, first - 1, UNUSUAL << len(_KINDS) + 1), (first, last, kind)]
        start = last + 1
    return np.array([(first, last, kind) for first, last, kind in rows if kind and first <= last])


FIRSTS, LASTS, KINDS = _stretches().T.copy()


@shared
def kind_of(first: int, last: int) -> int:
    """Of all those characters, or UNUSUAL."""
    low, high = 0, len(LASTS) - 1
    while low < high:
        middle = low + high >> 1
        if LASTS[middle] < first:
            low = middle + 1
        else:
            high = middle
    return word(KINDS[low] if FIRSTS[low] <= first and last <= LASTS[low] else UNUSUAL)


CONTROL, APOSTROPHE = int(kind_of(0, 0)), int(kind_of(Byte.APOSTROPHE, Byte.APOSTROPHE))
QUOTE_OR_ESCAPE = int(kind_of(Byte.QUOTE, Byte.QUOTE) | kind_of(Byte.BACKSLASH, Byte.BACKSLASH))


@kernel("void(uint8[::1], int32[::1], int32[::1], int64[::1])")
def find_makeups(spellings: Words, offsets: Words, tokens: Words, makeups: Words) -> None:
    """A first byte that is ASCII is left out, since a pattern often takes it in another way than the rest."""
    for index, token in enumerate(tokens):
        pending = code = kinds = length = 0
        start = offsets[token] + (spellings[offsets[token]] < Byte.NON_ASCII)
        for position in range(start, offsets[token + 1]):
            length += pending == Pending.NOTHING
            pending, code = decode(pending, code, word(spellings[position]), Escapes.NONE)
            if pending == Pending.INVALID:
                break
            kinds |= kind_of(code, code) if pending == Pending.NOTHING else 0
        if pending > Pending.NOTHING:
            first, last = span(pending, code)
            kinds |= kind_of(first, last)
        makeups[index] = UNUSUAL if pending == Pending.INVALID or length > LONGEST else kinds | length


class Run(NamedTuple):
    kinds: int  # that keep to it
    strays: int  # the kinds that it may take otherwise
    length: int  # in characters, up to LONGEST


@shared
def _split_kinds(tables: Words, node: int, kinds: int) -> tuple[int, int, int]:
    """Where the first of `kinds` leads, those that wholly lead there, and all that have an edge."""
    edge, end = node + Node.SIZE, edges_end(tables, node)
    taken = broken = 0
    for row in range(len(KINDS)):
        while edge < end and tables[edge + Edge.LAST] < FIRSTS[row]:
            edge += Edge.SIZE
        if edge < end and tables[edge + Edge.FIRST] <= LASTS[row]:
            taken |= KINDS[row]
        if edge == end or tables[edge + Edge.FIRST] > FIRSTS[row] or tables[edge + Edge.LAST] < LASTS[row]:
            broken |= KINDS[row]
    whole = kinds & taken & ~broken
    if not whole:
        return 0, 0, taken
    leader = 0
    while KINDS[leader] != whole & -whole:
        leader += 1
    target = tables[first_edge_from(tables, node, FIRSTS[leader]) + Edge.TARGET]
    for row in range(len(KINDS)):
        if KINDS[row] & whole and tables[first_edge_from(tables, node, FIRSTS[row]) + Edge.TARGET] != target:
            whole &= ~KINDS[row]
    return node + target, whole, taken


@shared
def may_end_raw(tables: Words, phase: int, node: int) -> bool:
    """Whether a raw lexeme that comes to `node` may have ended, or a key turned out to be a repeat."""
    edge = node + Node.SIZE
    is_forced = tables[node + Node.EDGES] == 1 and tables[edge + Edge.FIRST] == tables[edge + Edge.LAST]
    return phase > Phase.STRING and (
        tables[node + Node.ACCEPTS] != 0 or (phase == Phase.RAW_KEY and is_forced)
    )


@shared
def run_from(tables: Words, state: Words, phase: int) -> Run:
    """`state` is between two characters, at a node with no leaves."""
    syntax = banned = 0
    if phase <= Phase.STRING:
        syntax = QUOTE_OR_ESCAPE | (APOSTROPHE if state[State.QUOTE] else 0)
        banned = 0 if state[State.QUOTE] else CONTROL
    node, shapes = state[State.NODE], state[State.SHAPES]
    kinds, seen = -UNUSUAL & ~(UNUSUAL | syntax | banned), 0
    target = onward = taken = 0
    for length in range(LONGEST):
        if not onward:  # a node that leads to itself is split once
            target, onward, taken = _split_kinds(tables, node, kinds)
        if not onward or may_end_raw(tables, phase, target):
            return Run(kinds, (seen & ~kinds | taken) & ~banned | syntax | UNUSUAL, length)
        shapes = live_shapes(tables, state[State.LEXEME], target, shapes, state[State.LENGTH] + length + 1, 0)
        if not shapes:
            return Run(kinds, (seen & ~kinds | taken & ~onward) & ~banned | syntax | UNUSUAL, length)
        kinds, seen = onward, seen | taken
        if target != node:
            node, onward = target, 0
    return Run(kinds, seen & ~kinds & ~banned | syntax | UNUSUAL, LONGEST)
