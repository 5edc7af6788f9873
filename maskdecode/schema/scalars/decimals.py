"""Narrows the spellings of a range of numbers by what their fractions hold.

A double keeps 15 significant digits, so only within those does a spelling's fraction survive being read.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import Dfa, TooManyStates, complement, explore, intersect
from maskdecode.automata.regex import compile_pattern
from maskdecode.automata.work import spend
from maskdecode.schema.scalars.spellings import MAX_DIGITS

KEPT_DIGITS = 15


class _Progress(NamedTuple):
    state: int  # of the range's automaton
    significant: int = 0  # digits from the first that is not 0
    decimals: int | None = None  # digits after the point, or None before it
    remainder: int = 0  # of the value so far, in units of the step's last digit


def multiples_with_a_point(spellings: Dfa, step: Fraction) -> Dfa:
    """The `spellings` with a point and no exponent that are multiples of `step`, which is a decimal."""
    places = next((n for n in range(MAX_DIGITS + 1) if 10**n % step.denominator == 0), None)
    if places is None:
        raise TooManyStates(f"it has more than {MAX_DIGITS} decimals")
    modulus = int(step * 10**places)

    def after(place: _Progress, character: str, state: int) -> _Progress | None:
        _, significant, decimals, remainder = place
        if not character.isdigit():
            if character not in "-.":
                return None
            return _Progress(state, significant, 0 if character == "." else None, remainder)
        digit = int(character)
        if significant or digit:
            significant += 1
        if decimals is None:
            remainder = (10 * remainder + digit * 10**places) % modulus
            return _Progress(state, significant, None, remainder) if significant <= KEPT_DIGITS else None
        if digit and (decimals == places or significant > KEPT_DIGITS):
            return None
        decimals = min(decimals + 1, places)
        remainder = (remainder + digit * 10 ** (places - decimals)) % modulus
        if decimals < places:
            return _Progress(state, min(significant, KEPT_DIGITS), decimals, remainder)
        return None if remainder else _Progress(state, 0, places, 0)  # only zeros may follow

    def edges(place: _Progress) -> Iterator[tuple[int, int, _Progress]]:
        spend(20)
        for first, last, state in spellings.edges[place.state]:
            for code in range(first, last + 1):
                if target := after(place, chr(code), state):
                    yield code, code, target

    def is_multiple(place: _Progress) -> bool:
        return place.state in spellings.accepting and bool(place.decimals) and not place.remainder

    return explore(_Progress(0), edges, is_multiple)


@cached
def not_whole() -> Dfa:
    """The spellings that are not read as a whole number."""
    blurred = [
        rf"[1-9]\d{{{digits - 1}}}\.(?:0{{{KEPT_DIGITS - digits}}}|9{{{KEPT_DIGITS - digits}}})"
        for digits in range(1, KEPT_DIGITS)
    ]
    whole = rf"^-?(?:\d+\.0+$|(?:0\.9{{{KEPT_DIGITS}}}|{'|'.join(blurred)})\d*$)"
    small = r"[1-9](?:\.\d+)?[eE]-(?:0{0,2}[2-9]|0?[1-9]\d|[12]\d\d)"
    candidates = rf"^-?(?:\d{{1,{KEPT_DIGITS - 1}}}\.\d+|{small})$"
    return intersect(compile_pattern(candidates), complement(compile_pattern(whole)))
