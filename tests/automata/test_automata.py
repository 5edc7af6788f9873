"""Operations on automata and length bounds, against brute force over a three-letter alphabet."""

import random
from functools import cache
from itertools import product

import pytest

from maskdecode.automata.dfa import (
    ANY_TEXT,
    MAX_STATES,
    NO_TEXT,
    Dfa,
    TooManyStates,
    accepts,
    complement,
    from_words,
    intersect,
    minimal,
    words_of,
)
from maskdecode.automata.nfa import concatenate, unite
from maskdecode.automata.regex import compile_pattern
from maskdecode.schema.scalars.lengths import text_shape
from maskdecode.schema.shapes import Text
from maskdecode_kernels.machine.layout import UNBOUNDED

WORDS = ["".join(letters) for length in range(6) for letters in product("abc", repeat=length)]


def random_table(rng, density=0.6):
    """Neither trimmed nor minimal."""
    size = rng.randint(1, 6)
    edges = [[(c, c, rng.randrange(size)) for c in b"abc" if rng.random() < density] for _ in range(size)]
    return Dfa.of(edges, [state for state in range(size) if rng.random() < 0.35])


def containing(literal):
    return concatenate(ANY_TEXT, from_words([literal]), ANY_TEXT)


def language(dfa):
    return {word for word in WORDS if accepts(dfa, word)}


def check_invariants(dfa):
    for edges in dfa.edges:
        points = [point for first, last, _ in edges for point in (first, last + 1)]
        assert points == sorted(points)
        assert all(first <= last and (last < 0xD800 or first > 0xDFFF) for first, last, _ in edges)
    assert (dfa.lengths[:, 0] >= 0).all()  # every state reaches acceptance


def test_operations_agree_with_sets_of_words():
    rng = random.Random(0)
    for _ in range(150):
        a, b = minimal(random_table(rng)), minimal(random_table(rng))
        in_a, in_b = language(a), language(b)
        joined = {w for w in WORDS if any(w[:i] in in_a and w[i:] in in_b for i in range(len(w) + 1))}
        for result, expected in [
            (intersect(a, b), in_a & in_b),
            (unite(a, b), in_a | in_b),
            (complement(a), set(WORDS) - in_a),
            (concatenate(a, b), joined),
        ]:
            check_invariants(result)
            assert language(result) == expected
        assert unite(a, complement(a)) is ANY_TEXT
        assert intersect(a, complement(a)).edges == ()


def test_minimal_keeps_one_state_for_each_distinct_future():
    def future(table, state):
        states = [state]
        for index in range(len(WORDS) // 3):  # WORDS[i] extends to WORDS[3i + 1 : 3i + 4]
            moves = {c: to for c, _, to in table.edges[states[index]]} if states[index] is not None else {}
            states += [moves.get(c) for c in b"abc"]
        return states

    rng = random.Random(1)
    for _ in range(300):
        table = random_table(rng, density=0.8)
        reachable = set(future(table, 0)) - {None}
        futures = {tuple(end in table.accepting for end in future(table, state)) for state in reachable}
        assert len(minimal(table).edges) == sum(map(any, futures))
        assert language(minimal(table)) == language(table)


def test_minimal_does_not_mind_how_a_range_is_cut():
    whole, cut, short = [(97, 122, 3)], [(97, 109, 3), (110, 122, 4)], [(97, 109, 3), (111, 122, 4)]
    start = [(48, 48, 1), (49, 49, 2)]
    alike, apart = (minimal(Dfa.of([start, whole, other, [], []], [3, 4])) for other in (cut, short))
    assert alike.edges == (((48, 49, 1),), ((97, 122, 2),), ())
    assert apart.states == 4


def test_an_automaton_with_no_state_is_minimal():
    assert minimal(Dfa.of([], [])) is NO_TEXT


def test_words_go_in_and_come_out():
    words = ["", "é", "😀", "ab", "abc", "b"]
    assert words_of(from_words([*words, "lone \ud800"]), 6) == sorted(words)
    assert words_of(from_words(words), 5) is None
    assert words_of(from_words([]), 0) == []


def test_words_of_minds_lengths():
    rng = random.Random(2)
    for _ in range(200):
        dfa = minimal(random_table(rng))
        low, high = rng.randint(0, 5), rng.randint(0, 5)
        assert words_of(dfa, 400, low, high) == sorted(w for w in language(dfa) if low <= len(w) <= high)


def test_words_of_gives_up_on_large_languages():
    assert words_of(ANY_TEXT, 10) is None
    assert words_of(ANY_TEXT, 10, 10**9, 10**9) is None
    assert words_of(compile_pattern("^a*$"), 10, 0, 10**9) is None
    assert words_of(ANY_TEXT, 10, 0, 0) == [""]


def test_containing_finds_a_literal_that_overlaps_itself():
    assert language(containing("aab")) == {word for word in WORDS if "aab" in word}
    assert containing("") is ANY_TEXT


def test_length_ranges():
    assert from_words(["a", "abc"]).lengths.tolist() == [[1, 3], [0, 2], [1, 1], [0, 0]]
    assert compile_pattern("^ab*c$").lengths.tolist() == [[2, UNBOUNDED], [1, UNBOUNDED], [0, 0]]


def test_operations_stop_at_the_cap():
    with pytest.raises(TooManyStates):
        from_words(["a" * MAX_STATES])
    with pytest.raises(TooManyStates):
        intersect(compile_pattern("^(a{101})*$"), compile_pattern("^(a{103})*$"))
    with pytest.raises(TooManyStates):
        concatenate(ANY_TEXT, compile_pattern("^a[ab]{20}$"))


def check_the_kernels_rule(shape):
    """At each reachable state and count, the cheap test says exactly whether the string can be finished."""
    dfa, low, high = shape.language, shape.min_length, shape.max_length
    horizon = low + len(dfa.edges) if high is None else high

    @cache
    def completable(state, count):
        if count > horizon + (len(dfa.edges) if high is None else 0):
            return False
        done = state in dfa.accepting and count >= low
        return done or any(completable(target, count + 1) for _, _, target in dfa.edges[state])

    assert completable(0, 0)
    states = {0}
    for count in range(horizon + 1):
        for state in states:
            shortest, longest = dfa.lengths[state]
            kept = (high is None or shortest <= high - count) and longest >= low - count
            assert kept == completable(state, count)
        states = {target for state in states for _, _, target in dfa.edges[state]}


def lengths_in(dfa, most):
    states = {0} if dfa.edges else set()
    for length in range(most + 1):
        if states & dfa.accepting:
            yield length
        states = {target for state in states for _, _, target in dfa.edges[state]}


def test_text_shapes_have_no_dead_ends():
    rng = random.Random(3)
    folded = 0
    for _ in range(6000):
        dfa = minimal(random_table(rng, density=0.45))
        low = rng.choice([rng.randint(0, 5), rng.randint(0, 60)])
        high = rng.choice([None, low, low, low + 1, low + 2, rng.randint(0, 8)])
        expected = [n for n in lengths_in(dfa, 80 if high is None else high) if n >= low]
        shape = text_shape(dfa, low, high)
        assert (shape is not None) == bool(expected)
        if shape:
            check_the_kernels_rule(shape)
            most = 80 if shape.max_length is None else shape.max_length
            assert [n for n in lengths_in(shape.language, most) if n >= shape.min_length] == expected
            if shape.language is not dfa:
                folded += 1
                assert language(shape.language) == {w for w in language(dfa) if low <= len(w) <= high}
    assert folded > 20


@pytest.mark.parametrize("pattern", ["", "^[a-z][a-z0-9]*$", "^(ab)*$", "^a+@b+$"])
@pytest.mark.parametrize("length", [10, 10**6, 10**18])
def test_bounds_stay_counters(pattern, length):
    dfa = compile_pattern(pattern)
    assert text_shape(dfa, length, length) == Text(dfa, length, length)


def test_bounds_that_the_language_implies_are_dropped():
    dfa = compile_pattern("^a{2,5}$")
    assert text_shape(dfa, 2, 5) == Text(dfa)


def test_gaps_between_lengths():
    assert text_shape(compile_pattern("^(ab)*$"), 10**6 + 1, 10**6 + 1) is None
    assert words_of(text_shape(compile_pattern("^((ab)*|c*)$"), 3, 3).language, 9) == ["ccc"]
    with pytest.raises(TooManyStates):
        text_shape(compile_pattern("^((ab)*|c*)$"), 10**6 + 1, 10**6 + 1)
