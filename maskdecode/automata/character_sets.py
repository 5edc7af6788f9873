"""Sets of Unicode scalar values, and the ones that ECMAScript patterns have names for."""

import sys
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
import regress

from maskdecode.automata.dfa import SCALAR_RANGES

Characters = tuple[tuple[int, int], ...]
"""Inclusive ranges of code points: sorted, apart from one another, and free of surrogates."""

_PAST_CASED_LETTERS = 0x1F000


def from_ranges(ranges: Iterable[tuple[int, int]]) -> Characters:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            first, previous_last = merged.pop()
            last = max(last, previous_last)
        merged.append((first, last))
    if not merged or merged[-1][1] <= SCALAR_RANGES[0][1]:
        return tuple(merged)
    return tuple(
        (max(first, low), min(last, high))
        for first, last in merged
        for low, high in SCALAR_RANGES
        if first <= high and low <= last
    )


def one_of(characters: str) -> Characters:
    return from_ranges((code, code) for code in map(ord, characters))


def all_but(characters: Characters) -> Characters:
    firsts = [0, *(last + 1 for _, last in characters)]
    lasts = [*(first - 1 for first, _ in characters), sys.maxunicode]
    return from_ranges((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last)


def in_any_case(characters: Characters) -> Characters:
    """With all that differ from one of them only in case."""
    codes, variants = _cased_letters()
    found = list(characters)
    for first, last in characters:
        for alike in variants[bisect_left(codes, first) : bisect_right(codes, last)]:
            found += [(code, code) for code in alike if not first <= code <= last]
    return from_ranges(found)


@cache
def _cased_letters() -> tuple[list[int], list[list[int]]]:
    """In order, and for each of them all its cases."""
    by_fold = defaultdict(list)
    for letter in map(chr, range(_PAST_CASED_LETTERS)):
        if letter.lower() != letter.upper():
            by_fold[letter.casefold()].append(ord(letter))
    letters = sorted((code, alike) for alike in by_fold.values() for code in alike)
    return [code for code, _ in letters], [alike for _, alike in letters]


@lru_cache(maxsize=256)
def with_property(*names: str) -> Characters | None:
    """What any `\\p{name}` matches, found by trying every character. None if there is no such property."""
    properties = "".join(f"\\p{{{name}}}" for name in names)
    try:
        run = regress.Regex(f"[{properties}]+", "u")
    except regress.RegressError:
        return None
    codes = np.concatenate([np.arange(first, last + 1, dtype="<u4") for first, last in SCALAR_RANGES])
    everything = codes.tobytes().decode("utf-32-le")
    encoded = everything.encode()  # regress reports offsets into UTF-8
    runs = (encoded[match.range()].decode() for match in run.find_iter(everything) or ())
    return from_ranges((ord(text[0]), ord(text[-1])) for text in runs)


DIGIT: Characters = ((ord("0"), ord("9")),)
WORD = from_ranges([*DIGIT, (ord("A"), ord("Z")), (ord("a"), ord("z")), *one_of("_")])
LINE_END = one_of("\n\r\u2028\u2029")
SPACE = from_ranges([*LINE_END, *one_of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)])
DOT = all_but(LINE_END)
