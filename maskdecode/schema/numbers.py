"""The spellings of the JSON numbers between two bounds, as a finite automaton.

A spelling is judged as `json.loads` reads it: with no fraction or exponent it is an exact integer, and
otherwise the nearest double, which must be finite. The spellings on offer are:

- integers of up to 40 digits, or one more than the longest bound has;
- decimals with up to 40 digits on each side of the point;
- an exponent of up to 3 digits after a mantissa with one non-zero digit before the point, or after any
  mantissa (`12e3`, `0.5e3`, `0e0`, up to `e268`) where every number of that sign is allowed.

Type integer has the first kind only. A multiple of an integer has the first kind and, unless its type is
integer, the same with ".0" below 2**53. Zero may have a minus sign.
"""

from __future__ import annotations

import math
import sys
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from maskdecode.schema.automata import TooManyStates, explore, length_ranges, overlay
from maskdecode.schema.shapes import Number

MAX_MULTIPLE = 10**17  # ten times a remainder, plus a digit, fits in 64 bits
MAX_DIGITS = 40
MAX_BOUND_DIGITS = 2_000
MAX_EXPONENT = 999
MAX_HOLES = 500

_SCALE = 10**MAX_DIGITS
_LARGEST_DOUBLE = sys.float_info.max


class Bound(NamedTuple):
    value: int | float
    exclusive: bool = False


def number_shape(
    *,
    integer: bool,
    lower: Bound | None = None,
    upper: Bound | None = None,
    multiple_of: int = 1,
    excluded: frozenset[int | float] = frozenset(),
) -> Number | None:
    """The numbers within the bounds, less those `excluded`, or None if there are none."""
    return _number_shape(bool(integer), lower, upper, int(multiple_of), excluded)


def is_between(value: int | float, lower: Bound | None, upper: Bound | None) -> bool:
    is_above = lower is None or value > lower.value or (value == lower.value and not lower.exclusive)
    is_below = upper is None or value < upper.value or (value == upper.value and not upper.exclusive)
    return is_above and is_below


def number_spellings(value: int | float, integer: bool) -> frozenset[str]:
    """The usual ways to write a listed number, each of which reads back as equal to it."""
    if isinstance(value, float) and not math.isfinite(value):
        return frozenset()
    spellings = set()
    if value == int(value) and (integer or isinstance(value, int) or abs(value) < _SCALE):
        spellings.add(str(int(value)))
    if not integer and abs(value) <= _LARGEST_DOUBLE and float(value) == value:
        written = repr(float(value))
        spellings |= {written, written.replace("e-0", "e-").replace("e+", "e")}
        if 1 / _SCALE < abs(value) < 1:
            spellings.add(format(Decimal(written), "f"))
    return frozenset(spellings)


def multiple_hints(shape: Number) -> list[tuple[bool, int]]:
    """For each state, the `(tight, free)` with which a remainder tells whether a multiple can still follow.

    With r the digits so far modulo m, one can exactly if `tight or (free >= 0 and -r * 10**free % m <
    10**free)`, which must be asked after every character. `free` is the most digits that may follow with no
    regard to their values, or -1. A state that takes some suffixes of a length and not others lies on the way
    to a bound, and bounds are multiples: it is `tight`.
    """
    language = shape.language
    # Bit k: some, or every, suffix of k digits is accepted.
    some = [0] * len(language.edges)
    every = [0] * len(language.edges)
    lengths = length_ranges(language)
    for state in sorted(range(len(lengths)), key=lambda state: lengths[state][1] or 0):
        any_digit, each_digit, digits = 0, -1, 0
        for first, last, target in language.edges[state]:
            if chr(first).isdigit():
                any_digit |= some[target]
                each_digit &= every[target]
                digits += last - first + 1
        # In XML a number ends with a closing tag.
        has_tag = any(chr(first) not in "-.0123456789" for first, _, _ in language.edges[state])
        may_end = state in language.accepting or has_tag
        some[state] = any_digit << 1 | may_end
        every[state] = (each_digit if digits == 10 else 0) << 1 | may_end
    hints = [(a != b, b.bit_length() - 1) for a, b in zip(some, every, strict=True)]
    hints[0] = (True, hints[0][1])
    for edges in language.edges:
        for first, _, target in edges:
            if chr(first) not in "-0123456789":  # the value is complete, so it must be a multiple already
                hints[target] = (False, 0)
    return hints


# A state of the automaton is a set of the ways in which the spelling may go on. None stands for its end.


class _Mark(NamedTuple):
    """One of `characters`."""

    characters: str
    then: _Ways


class _Digits(NamedTuple):
    """From `fewest` to `most` digits, which sort between `low` padded with 0s and `high` padded with 9s."""

    low: str
    high: str
    fewest: int
    most: int
    then: _Ways


_Ways = frozenset[_Mark | _Digits | None]
_NO_WAY: _Ways = frozenset()
_END: _Ways = frozenset({None})


@lru_cache(maxsize=1024)  # 1 and 1.0 may share an entry: bounds are only ever compared by value
def _number_shape(
    integer: bool, lower: Bound | None, upper: Bound | None, multiple: int, excluded: frozenset[int | float]
) -> Number | None:
    if (lower and lower.value == math.inf) or (upper and upper.value == -math.inf):
        return None
    # What is left of infinite bounds, and NaN, excludes nothing.
    lower, upper = (bound if bound and abs(bound.value) < math.inf else None for bound in (lower, upper))
    holes = [Bound(value, True) for value in sorted(excluded) if is_between(value, lower, upper)]
    if len(holes) > MAX_HOLES:
        raise TooManyStates(f"it excludes more than {MAX_HOLES} numbers")
    widest = max((abs(int(bound.value)) for bound in (lower, upper, *holes) if bound), default=0)
    if widest.bit_length() > MAX_BOUND_DIGITS * math.log2(10):
        raise TooManyStates(f"a bound has more than {MAX_BOUND_DIGITS:,} digits")
    ceiling = 10 ** max(MAX_DIGITS, len(str(widest)) + 1) - 1

    def magnitudes(lower: Bound | None, upper: Bound | None) -> _Ways:
        low = max(0, _least_multiple(lower, multiple)) if lower else 0
        high = -_least_multiple(_negated(upper), multiple) if upper else ceiling
        ways = _integers(low, high, _END)
        if integer:
            return ways
        if multiple > 1:
            return ways | _integers(low, min(high, 2**53 - 1), _mark(".", _mark("0", _END)))
        least = max(0.0, _least_double(lower)) if lower else 0.0
        return ways | _doubles(least, -_least_double(_negated(upper)) if upper else _LARGEST_DOUBLE)

    positive = negative = _NO_WAY
    for low, high in pairwise([lower, *holes, upper]):
        positive |= magnitudes(low, high)
        negative |= magnitudes(high and _negated(high), low and _negated(low))
    start = positive | _mark("-", negative)
    return Number(explore(start, _step, lambda ways: None in ways), multiple) if start else None


def _negated(bound: Bound) -> Bound:
    return Bound(-bound.value, bound.exclusive)


def _least_multiple(lower: Bound, multiple: int) -> int:
    least = math.floor(lower.value) + 1 if lower.exclusive else math.ceil(lower.value)
    return least + -least % multiple


def _least_double(lower: Bound) -> float:
    nearest = float(min(max(lower.value, -_LARGEST_DOUBLE), _LARGEST_DOUBLE))
    permitted = nearest > lower.value if lower.exclusive else nearest >= lower.value
    return nearest if permitted else math.nextafter(nearest, math.inf)


@lru_cache(maxsize=256)
def _doubles(least: float, greatest: float) -> _Ways:
    """Unsigned spellings with a fraction or an exponent.

    Rounding is monotonic, so a decimal between the `repr` of two doubles reads back between them.
    """
    if least > greatest:
        return _NO_WAY
    low, high = Decimal(repr(least)), Decimal(repr(greatest))
    ways = _decimals(math.ceil(_scaled(low)), min(math.floor(_scaled(high)), _SCALE**2 - 1), _END)
    if not least and greatest == _LARGEST_DOUBLE:
        ways |= _mantissas(0, _SCALE**2 - 1, _exponents(-MAX_EXPONENT, high.adjusted() - MAX_DIGITS))
    if not greatest:
        return ways
    one, under_ten = _SCALE, 10 * _SCALE - 1
    first, last = low.adjusted() if least else -MAX_EXPONENT, high.adjusted()
    bottom, top = int(_scaled(low, -first)) if least else one, int(_scaled(high, -last))
    if first == last:
        return ways | _mantissas(bottom, top, _exponents(first, last))
    if bottom > one:
        ways |= _mantissas(bottom, under_ten, _exponents(first, first))
        first += 1
    ways |= _mantissas(one, under_ten, _exponents(first, last - 1))
    return ways | _mantissas(one, top, _exponents(last, last))


def _scaled(value: Decimal, exponent: int = 0) -> Fraction:
    """`value * 10**exponent` in units of the last fraction digit, whatever the caller's decimal context."""
    return Fraction(value) * Fraction(10) ** (MAX_DIGITS + exponent)


def _mantissas(low: int, high: int, then: _Ways) -> _Ways:
    return _integers(-(-low // _SCALE), high // _SCALE, then) | _decimals(low, high, then)


def _decimals(low: int, high: int, then: _Ways) -> _Ways:
    """Digits, a point and digits, from `low` to `high` units of the last fraction digit."""

    def between(first: int, last: int, least: int, greatest: int) -> _Ways:
        fraction = _digits(f"{least:0{MAX_DIGITS}}", f"{greatest:0{MAX_DIGITS}}", 1, MAX_DIGITS, then)
        return _integers(first, last, _mark(".", fraction))

    if low > high:
        return _NO_WAY
    (first, least), (last, greatest) = divmod(low, _SCALE), divmod(high, _SCALE)
    if first == last:
        return between(first, last, least, greatest)
    ways = _NO_WAY
    if least:
        ways |= between(first, first, least, _SCALE - 1)
        first += 1
    if greatest < _SCALE - 1:
        ways |= between(last, last, 0, greatest)
        last -= 1
    return ways | between(first, last, 0, _SCALE - 1)


def _exponents(low: int, high: int) -> _Ways:
    def padded(low: int, high: int) -> _Ways:
        ways = _NO_WAY
        for width in range(1, len(str(MAX_EXPONENT)) + 1):
            first, last = max(low, 0), min(high, 10**width - 1)
            if first <= last:
                ways |= _digits(f"{first:0{width}}", f"{last:0{width}}", width, width, _END)
        return ways

    positive = padded(low, high)
    return _mark("Ee", positive | _mark("+", positive) | _mark("-", padded(-high, -low)))


def _integers(low: int, high: int, then: _Ways) -> _Ways:
    """Unsigned, with no leading zero."""
    if low > high:
        return _NO_WAY
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _digits(first, last, len(first), len(first), then)
    ways = _digits(first, "", len(first), len(first), then)
    fewest, most = len(first) + 1, len(last)
    if last.strip("9"):
        ways |= _digits("1", last, most, most, then)
        most -= 1
    return ways | _digits("1", "", fewest, most, then)


def _mark(characters: str, then: _Ways) -> _Ways:
    return frozenset({_Mark(characters, then)}) if then else _NO_WAY


def _digits(low: str, high: str, fewest: int, most: int, then: _Ways) -> _Ways:
    if not then or fewest > most:
        return _NO_WAY
    if not most:
        return then
    digits = _Digits(low.rstrip("0"), high.rstrip("9"), fewest, most, then)
    return frozenset({digits}) if fewest or digits.low else then | {digits}


@lru_cache(maxsize=4096)  # most states, such as "any 12 more digits", recur from one number to the next
def _step(ways: _Ways) -> list[tuple[int, int, _Ways]]:
    marks: dict[str, _Ways] = {}
    runs: dict[tuple[str, str, int, int], _Ways] = {}
    for way in ways:
        if isinstance(way, _Mark):
            marks[way.characters] = way.then | marks.get(way.characters, _NO_WAY)
        elif way:
            runs[way[:4]] = way.then | runs[way[:4]] if way[:4] in runs else way.then
    edges = [edge for run, then in runs.items() for edge in _digit_edges(*run, then)]
    if len(runs) > 1:
        edges = [(first, last, _NO_WAY.union(*targets)) for first, last, targets in overlay(edges)]
    edges += [(code, code, then) for characters, then in marks.items() for code in map(ord, characters)]
    return sorted(edges)


def _digit_edges(low: str, high: str, fewest: int, most: int, then: _Ways) -> list[tuple[int, int, _Ways]]:
    first, last = ord(low[:1] or "0"), ord(high[:1] or "9")
    low, high, fewest, most = low[1:], high[1:], fewest and fewest - 1, most - 1
    if first == last:
        return [(first, last, _digits(low, high, fewest, most, then))]
    edges = []
    if low:
        edges.append((first, first, _digits(low, "", fewest, most, then)))
        first += 1
    if high:
        edges.append((last, last, _digits("", high, fewest, most, then)))
        last -= 1
    if first <= last:
        edges.append((first, last, _digits("", "", fewest, most, then)))
    return edges
