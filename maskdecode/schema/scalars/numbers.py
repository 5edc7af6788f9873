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

import math
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import TooManyStates
from maskdecode.schema.scalars.spellings import LARGEST_DOUBLE, MAX_DIGITS, SCALE, Spellings
from maskdecode.schema.shapes import Number
from maskdecode_kernels.automata.subsets import MATCHED

MAX_MULTIPLE = 10**17  # ten times a remainder, plus a digit, fits in 64 bits
MAX_BOUND_DIGITS = 2_000
MAX_HOLES = 500
PADDED_PLACES = 6  # to which zeros may fill a listed number's fraction, as printf's %f does


class Bound(NamedTuple):
    value: int | float
    exclusive: bool = False


def is_between(value: int | float, lower: Bound | None, upper: Bound | None) -> bool:
    is_above = lower is None or value > lower.value or (value == lower.value and not lower.exclusive)
    is_below = upper is None or value < upper.value or (value == upper.value and not upper.exclusive)
    return is_above and is_below


def number_spellings(value: int | float, integer: bool) -> frozenset[str]:
    """The usual ways to write a listed number, each of which reads back as equal to it."""
    if isinstance(value, float) and not math.isfinite(value):
        return frozenset()
    spellings = set()
    if value == int(value) and (integer or isinstance(value, int) or abs(value) < SCALE):
        spellings.add(str(int(value)))
    if not integer and abs(value) <= LARGEST_DOUBLE and float(value) == value:
        written = repr(float(value))
        spellings |= {written, written.replace("e-0", "e-").replace("e+", "e")}
        if 1 / SCALE < abs(value) < 1:
            spellings.add(format(Decimal(written), "f"))
        if abs(value) < SCALE:
            whole, _, fraction = format(Decimal(written), "f").partition(".")
            widths = range(max(len(fraction), 1), PADDED_PLACES + 1)
            spellings.update(f"{whole}.{fraction:0<{width}}" for width in widths)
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
    some, every = [0] * language.states, [0] * language.states
    for state in language.lengths[:, 1].argsort().tolist():
        any_digit, each_digit, digits = 0, -1, 0
        for first, last, target in language.edges[state]:
            if chr(first).isdigit():
                any_digit |= some[target]
                each_digit &= every[target]
                digits += last - first + 1
        # In XML a number ends with a closing tag.
        has_tag = any(chr(first) not in "-.0123456789" for first, _, _ in language.edges[state])
        may_end = state in language.accepting or has_tag
        some[state] = (any_digit << 1) | may_end
        every[state] = ((each_digit << 1) | may_end) if digits == 10 else int(may_end)
    hints = [(a != b, b.bit_length() - 1) for a, b in zip(some, every, strict=True)]
    hints[0] = (True, hints[0][1])
    for edges in language.edges:
        for first, _, target in edges:
            if chr(first) not in "-0123456789":  # the value is complete, so it must be a multiple already
                hints[target] = (False, 0)
    return hints


@cached  # 1 and 1.0 may share an entry: bounds are only ever compared by value
def number_shape(
    *,
    integer: bool,
    lower: Bound | None = None,
    upper: Bound | None = None,
    multiple_of: int = 1,
    excluded: frozenset[int | float] = frozenset(),
) -> Number | None:
    """The numbers within the bounds, less those `excluded`, or None if there are none."""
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

    spell = Spellings()

    def magnitudes(lower: Bound | None, upper: Bound | None) -> list[int]:
        low = max(0, _least_multiple(lower, multiple_of)) if lower else 0
        high = -_least_multiple(_negated(upper), multiple_of) if upper else ceiling
        starts = [spell.integers(low, high, MATCHED)]
        if integer:
            return starts
        if multiple_of > 1:
            return [*starts, spell.integers(low, min(high, 2**53 - 1), spell.point_zero)]
        least = max(0.0, _least_double(lower)) if lower else 0.0
        greatest = -_least_double(_negated(upper)) if upper else LARGEST_DOUBLE
        return starts + spell.doubles(least, greatest)

    positive, negative = [], []
    for low, high in pairwise([lower, *holes, upper]):
        positive += magnitudes(low, high)
        negative += magnitudes(high and _negated(high), low and _negated(low))
    if not (start := spell.either([*positive, spell.text("-", spell.either(negative))])):
        return None
    # `multiple_hints` tells ".0" from a last digit 0 by state, and minimising would merge the two.
    return Number(spell.language(start, minimise=multiple_of == 1), multiple_of)


def _negated(bound: Bound) -> Bound:
    return Bound(-bound.value, bound.exclusive)


def _least_multiple(lower: Bound, multiple: int) -> int:
    least = math.floor(lower.value) + 1 if lower.exclusive else math.ceil(lower.value)
    return least + (-least) % multiple


def _least_double(lower: Bound) -> float:
    nearest = float(min(max(lower.value, -LARGEST_DOUBLE), LARGEST_DOUBLE))
    permitted = nearest > lower.value if lower.exclusive else nearest >= lower.value
    return nearest if permitted else math.nextafter(nearest, math.inf)
