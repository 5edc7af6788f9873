"""Number languages, judged as a validator judges them: by comparing what `json.loads` returns."""

import json
import math
import random
import struct
import sys
from functools import cache

import pytest

from maskdecode.automata.dfa import TooManyStates, accepts
from maskdecode.schema.scalars.numbers import (
    MAX_MULTIPLE,
    Bound,
    multiple_hints,
    number_shape,
    number_spellings,
)
from maskdecode_kernels.machine.layout import UNBOUNDED

LARGEST = sys.float_info.max
LANDMARKS = [0, 0.0, 1, 2, 9, 10, 99, 100, 255, 0.1, 0.5, 0.3, 2.5, 1e-7, 1e-4, 1e-45, 5e-324, 1e16, 1e22]
LANDMARKS += [1e23, 2**53, 2**53 + 1, 2**63 - 1, 10**25 + 7, 10**40, 1e50, LARGEST, 10**310]


def within(value, lower, upper):
    above = not lower or (value > lower.value if lower.exclusive else value >= lower.value)
    below = not upper or (value < upper.value if upper.exclusive else value <= upper.value)
    return above and below


def random_value(rng):
    double = struct.unpack("d", rng.randbytes(8))[0]
    choices = [rng.choice(LANDMARKS)] * 3 + [
        rng.randrange(1000),
        round(rng.uniform(0, 20), rng.randint(1, 4)),
    ]
    return rng.choice([1, 1, -1]) * rng.choice([*choices, double if math.isfinite(double) else 0.0])


def neighbours(value):
    yield from (int(value) + step for step in (-1, 0, 1))
    if abs(value) <= LARGEST:
        doubles = float(value), math.nextafter(value, math.inf), math.nextafter(value, -math.inf), value / 10
        yield from filter(math.isfinite, doubles)


def random_spelling(rng, dfa):
    """Mostly along the ends of ranges, where the bounds are."""
    state, text = 0, ""
    while dfa.edges[state] and not (state in dfa.accepting and rng.random() < 0.1):
        first, last, state = rng.choice(dfa.edges[state])
        text += chr(rng.choice([first, last, rng.randint(first, last)]))
    assert state in dfa.accepting
    return text


def test_random_bounds_admit_valid_numbers_and_no_others():
    rng = random.Random(0)
    for _ in range(250):
        ends = sorted([random_value(rng), random_value(rng)])
        if rng.random() < 0.2:
            ends[1] = rng.choice(list(neighbours(ends[0])))
        lower, upper = (Bound(end, rng.random() < 0.4) if rng.random() < 0.8 else None for end in ends)
        integer = rng.random() < 0.3
        shape = number_shape(integer=integer, lower=lower, upper=upper)
        widest = max([10**39, *(abs(int(bound.value)) for bound in (lower, upper) if bound)])
        centres = ends + [random_value(rng) for _ in range(15)]
        for value in [-0.0, *(value for centre in centres for value in neighbours(centre))]:
            if isinstance(value, float) or abs(value) <= widest + 1:
                valid = within(value, lower, upper) and (isinstance(value, int) or not integer)
                assert bool(shape and accepts(shape.language, json.dumps(value))) == valid, (
                    value,
                    lower,
                    upper,
                )
        if shape:
            assert 0 < shape.language.lengths[0, 1] < UNBOUNDED
            for _ in range(100):
                value = json.loads(text := random_spelling(rng, shape.language))
                assert within(value, lower, upper), (text, lower, upper)
                assert isinstance(value, int) or (math.isfinite(value) and not integer), text


def test_spellings_of_an_unbounded_number():
    language = number_shape(integer=False).language
    passing = "0 -0 -0.0 2.0 2.50 1e-7 1e-07 1E5 1e+16 12e3 0.5e3 0e0 5e-324 1e-999 -1.7976931348623157e+308"
    assert [text for text in passing.split() if not accepts(language, text)] == []
    failing = "- +1 01 1. .5 1e 1e+ 1e309 1.8e308 18e307 NaN Infinity 1_0 ١"
    assert [text for text in ["", "1" * 41, *failing.split()] if accepts(language, text)] == []


def test_underflow_does_not_pass_an_exclusive_zero():
    language = number_shape(integer=False, lower=Bound(0, True)).language
    assert accepts(language, "5e-324")
    assert not any(accepts(language, text) for text in ["2e-324", "1e-400", "0e5", "0.0", "-0", "-0.0"])


def test_bounds_that_are_not_finite():
    unbounded = number_shape(integer=True).language.edges
    for value in (math.inf, math.nan):
        assert number_shape(integer=True, lower=Bound(-value), upper=Bound(value)).language.edges == unbounded
    assert number_shape(integer=False, lower=Bound(math.inf)) is None
    assert number_shape(integer=False, upper=Bound(-math.inf)) is None


def test_very_long_bounds():
    language = number_shape(integer=True, lower=Bound(10**1500 + 1)).language
    assert accepts(language, str(10**1500 + 1))
    assert not accepts(language, str(10**1500))
    with pytest.raises(TooManyStates, match="digits"):
        number_shape(integer=True, upper=Bound(10**5000))


@pytest.mark.parametrize(("count", "widest", "multiple"), [(500, 500, 1), (250, 10**12, 1), (500, 10**12, 7)])
def test_many_numbers_can_be_excluded(count, widest, multiple):
    excluded = frozenset(multiple * n for n in random.Random(0).sample(range(widest), count))
    language = number_shape(integer=False, multiple_of=multiple, excluded=excluded).language
    for value in {near for hole in excluded for near in (hole, hole + multiple, -hole)}:
        assert accepts(language, f"{value}") == accepts(language, f"{value}.0") == (value not in excluded)


def test_listed_numbers():
    assert number_spellings(1, False) == number_spellings(1.0, False)
    assert number_spellings(1, False) == {"1", "1.0", "1.00", "1.000", "1.0000", "1.00000", "1.000000"}
    assert number_spellings(-2.125, False) == {"-2.125", "-2.1250", "-2.12500", "-2.125000"}
    assert number_spellings(1.0, True) == {"1"}
    assert number_spellings(1.5, True) == number_spellings(math.nan, False) == set()
    assert number_spellings(1e-7, False) == {"1e-07", "1e-7", "0.0000001"}
    for value in LANDMARKS + [-value for value in LANDMARKS]:
        spellings = number_spellings(value, False)
        assert json.dumps(value) in spellings
        assert all(json.loads(text) == value for text in spellings)


def kernel_steps(shape):
    """The characters that the kernel's rule lets through from a state and a remainder."""
    hints, m = multiple_hints(shape), shape.multiple_of

    def steps(state, remainder):
        for first, last, target in shape.language.edges[state]:
            for character in map(chr, range(first, last + 1)):
                r = (remainder * 10 + int(character)) % m if character.isdigit() else remainder
                tight, free = hints[target]
                if tight or (free >= 0 and -r * 10**free % m < 10**free):
                    yield character, target, r

    return cache(lambda state, remainder: list(steps(state, remainder)))


def test_the_remainder_rule_gives_exactly_the_multiples():
    rng = random.Random(1)
    for _ in range(500):
        m = rng.choice([2, 3, 5, 7, 10, 25, 60, 100, 101, 1000, 1024, 10**9 + 7, MAX_MULTIPLE])
        middle = rng.choice([0, 0, 100, 1000, 2**53, 10**25, rng.randrange(10**25)]) * rng.choice([1, -1])
        low, high = middle - rng.randrange(20 * m), middle + rng.randrange(-m, 20 * m)
        lower, upper, integer = (
            Bound(low, rng.random() < 0.5),
            Bound(high, rng.random() < 0.5),
            rng.random() < 0.5,
        )
        values = [v for v in range(low - low % m, high + 1, m) if within(v, lower, upper)]
        expected = set(map(str, values)) | ({"-0"} if 0 in values else set())
        if not integer:
            expected |= {f"{text}.0" for text in expected if abs(int(text)) < 2**53}
        shape = number_shape(integer=integer, lower=lower, upper=upper, multiple_of=m)
        written = set()
        pending, steps = ([("", 0, 0)], kernel_steps(shape)) if shape else ([], None)
        for text, state, remainder in pending:
            done = state in shape.language.accepting and remainder == 0
            assert done or steps(state, remainder), f"dead end at {text!r}"
            written |= {text} if done else set()
            pending += [(text + character, *after) for character, *after in steps(state, remainder)]
        assert written == expected


def test_a_last_zero_is_not_taken_for_the_one_behind_a_point():
    shape = number_shape(integer=False, lower=Bound(9 * 10**15), upper=Bound(10**16), multiple_of=2**16)
    steps, position = kernel_steps(shape), (0, 0)
    for character in str(10**16):  # without its last digit it is no multiple
        position = {c: (to, r) for c, to, r in steps(*position)}[character]
    assert position[0] in shape.language.accepting


@pytest.mark.parametrize("m", [2, 7, 1000, 10**9 + 7, MAX_MULTIPLE])
@pytest.mark.parametrize("lower", [None, Bound(0, True), Bound(-(10**24) - 3), Bound(10**24 + 3)])
def test_the_remainder_rule_on_wide_ranges(m, lower):
    rng = random.Random(m)
    shape = number_shape(integer=False, lower=lower, multiple_of=m)
    steps = kernel_steps(shape)
    for _ in range(40):
        text, state, remainder = "", 0, 0
        while steps(state, remainder):
            character, state, remainder = rng.choice(steps(state, remainder))
            text += character
        assert state in shape.language.accepting
        assert json.loads(text) % m == 0
        assert within(json.loads(text), lower, None)

        value = rng.choice([1, -1]) * rng.randrange(10 ** rng.randint(18, 40)) // m * m
        if within(value, lower, None):
            position = 0, 0
            for character in str(value):
                position = {c: (to, r) for c, to, r in steps(*position)}[character]
            assert position[0] in shape.language.accepting
