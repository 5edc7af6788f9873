"""Writes ranges of unsigned numbers into a nondeterministic automaton, digit by digit."""

import sys
from decimal import Decimal
from functools import cached_property

from maskdecode.automata.character_sets import DIGIT, Characters
from maskdecode.automata.dfa import Effort
from maskdecode.automata.nfa import Nfa
from maskdecode.automata.work import spend
from maskdecode_kernels.automata.subsets import MATCHED, NOWHERE

MAX_DIGITS = 40
MAX_EXPONENT = 999
SCALE = 10**MAX_DIGITS
LARGEST_DOUBLE = sys.float_info.max

_ZERO, _NINE = DIGIT[0]
_ONLY_ZERO = ((_ZERO, _ZERO),)
_EXPONENT_MARK = ((ord("E"), ord("E")), (ord("e"), ord("e")))


class Spellings(Nfa):
    """An empty range gives NOWHERE, and so does all that would lead there. Hence no state is dead.

    Equal nodes are written once, or the ranges between excluded numbers would share no state.
    """

    def __init__(self) -> None:
        super().__init__(Effort())
        self._nodes: dict[tuple[int, int, int], int] = {}
        self._repeats: dict[tuple[Characters, int, int, int], int] = {}

    def repeat(self, characters: Characters, fewest: int, most: int, then: int) -> int:
        key = characters, fewest, most, then
        if key not in self._repeats:
            self._repeats[key] = super().repeat(*key)
        return self._repeats[key]

    @cached_property
    def point_zero(self) -> int:
        """The ending ".0". Its 0 is not shared: `multiple_hints` tells it from a last digit by state."""
        return self.text(".", super().repeat(_ONLY_ZERO, 1, 1, MATCHED))

    def text(self, characters: str, then: int) -> int:
        for code in map(ord, reversed(characters)):
            then = self.read(((code, code),), then)
        return then

    def integers(self, low: int, high: int, then: int) -> int:
        """With no leading zero."""
        if low > high:
            return NOWHERE
        first, last = str(low), str(high)
        if len(first) == len(last):
            return self._digits(first, last, len(first), len(first), then)
        starts = [self._digits(first, "", len(first), len(first), then)]
        fewest, most = len(first) + 1, len(last)
        if last.strip("9"):
            starts.append(self._digits("1", last, most, most, then))
            most -= 1
        return self.either([*starts, self._digits("1", "", fewest, most, then)])

    def doubles(self, least: float, greatest: float) -> list[int]:
        """The alternatives with a fraction or an exponent.

        Rounding is monotonic, so a decimal between the `repr` of two doubles reads back between them.
        """
        if least > greatest:
            return []
        low, high = Decimal(repr(least)), Decimal(repr(greatest))
        starts = [self._decimals(-_scaled(low.copy_negate()), min(_scaled(high), SCALE**2 - 1), MATCHED)]
        if not least and greatest == LARGEST_DOUBLE:
            starts.append(self._powers(0, SCALE**2 - 1, -MAX_EXPONENT, high.adjusted() - MAX_DIGITS))
        if not greatest:
            return starts
        one, under_ten = SCALE, 10 * SCALE - 1
        first, bottom = -MAX_EXPONENT, one
        if least:
            first = low.adjusted()
            bottom = _scaled(low, -first)
        last = high.adjusted()
        top = _scaled(high, -last)
        if first == last:
            return [*starts, self._powers(bottom, top, first, last)]
        if bottom > one:
            starts.append(self._powers(bottom, under_ten, first, first))
            first += 1
        return [*starts, self._powers(one, under_ten, first, last - 1), self._powers(one, top, last, last)]

    def _powers(self, low: int, high: int, first: int, last: int) -> int:
        """A mantissa, in the units of `_decimals`, and an exponent from `first` to `last`."""
        positive, negative = self._padded(first, last), self._padded(-last, -first)
        signed = self.either([positive, self.text("+", positive), self.text("-", negative)])
        then = self.read(_EXPONENT_MARK, signed)
        whole = self.integers((low + SCALE - 1) // SCALE, high // SCALE, then)
        return self.either([whole, self._decimals(low, high, then)])

    def _padded(self, low: int, high: int) -> int:
        """An exponent's digits, which may start with zeros."""
        low, start = max(low, 0), NOWHERE
        for width in range(1, len(str(MAX_EXPONENT)) + 1):
            last = min(high, 10**width - 1)
            if low <= last:
                padded = self._digits(f"{low:0{width}}", f"{last:0{width}}", width, width, MATCHED)
                start = self.either([start, padded])
        return start

    def _decimals(self, low: int, high: int, then: int) -> int:
        """Digits, a point and digits, from `low` to `high` units of the last fraction digit."""

        def between(first: int, last: int, least: int, greatest: int) -> int:
            fraction = self._digits(
                f"{least:0{MAX_DIGITS}}", f"{greatest:0{MAX_DIGITS}}", 1, MAX_DIGITS, then
            )
            return self.integers(first, last, self.text(".", fraction))

        if low > high:
            return NOWHERE
        (first, least), (last, greatest) = divmod(low, SCALE), divmod(high, SCALE)
        if first == last:
            return between(first, last, least, greatest)
        starts = []
        if least:
            starts.append(between(first, first, least, SCALE - 1))
            first += 1
        if greatest < SCALE - 1:
            starts.append(between(last, last, 0, greatest))
            last -= 1
        return self.either([*starts, between(first, last, 0, SCALE - 1)])

    def _digits(self, low: str, high: str, fewest: int, most: int, then: int) -> int:
        """From `fewest` to `most` digits, between `low` padded with 0s and `high` padded with 9s."""
        if not then or fewest > most:
            return NOWHERE
        chain = self.repeat(DIGIT, fewest, most, then)
        low, high = low.rstrip("0"), high.rstrip("9")
        ends_in_zeros = len(high) == most
        depth = max(len(low), len(high.rstrip("0") if ends_in_zeros else high))

        spend(20 + 6 * depth)

        # These are the rest of a text that has so far kept to `low`, and of one that has kept to `high`.
        on_low = on_high = unbound = chain + depth if depth < most else then
        if ends_in_zeros:
            on_high = self.repeat(_ONLY_ZERO, max(fewest - depth, 0), most - depth, then)
        lows, highs = low.ljust(depth, "0").encode(), high.ljust(depth, "9").encode()
        parting = next((at for at in range(depth) if lows[at] != highs[at]), depth)
        for at in reversed(range(depth)):
            first, last = lows[at], highs[at]
            ending = then if at >= fewest and (at > parting or at >= len(low)) else NOWHERE
            on_high = self._digit(last, last, on_high, ending)
            if at > parting:
                on_high = self._digit(_ZERO, last - 1, unbound, on_high)
                if at < len(low):
                    keeping = self._digit(first, first, on_low, NOWHERE)
                    on_low = self._digit(first + 1, _NINE, unbound, keeping)
                else:
                    on_low = chain + at
            elif at == parting:
                keeping = self._digit(first, first, on_low, on_high)
                on_high = self._digit(first + 1, last - 1, unbound, keeping)
            unbound = chain + at
        return on_high

    def _digit(self, first: int, last: int, then: int, skip: int) -> int:
        return self.read(((first, last),), then, skip) if first <= last else skip

    def _add(self, test: int, then: int, skip: int) -> int:
        key = test, then, skip
        if key not in self._nodes:
            self._nodes[key] = super()._add(test, then, skip)
        return self._nodes[key]


def _scaled(value: Decimal, exponent: int = 0) -> int:
    """`value * 10**exponent` in units of the last fraction digit, rounded down in any decimal context."""
    numerator, denominator = value.as_integer_ratio()
    places = MAX_DIGITS + exponent
    return int(numerator * 10 ** max(places, 0) // (denominator * 10 ** max(-places, 0)))
