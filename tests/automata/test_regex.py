"""Patterns and formats, against an ECMAScript engine, Python's own parsers and the JSON Schema Test Suite."""

import datetime
import ipaddress
import json
import random
from itertools import product

import pytest
import regress

from maskdecode.automata import backtracking
from maskdecode.automata.backtracking import Searcher
from maskdecode.automata.dfa import ANY_TEXT, TooManyStates, accepts
from maskdecode.automata.regex import UnsupportedPattern, compile_pattern
from maskdecode.automata.work import OutOfWork
from maskdecode.schema.scalars.string_formats import format_shape

CLASSES = r"\d \D \w \W \s \S \n \. [ab] [^a] [a-z] [^\w\n] [\s1-] [] [^] \u{1F600}"
ATOMS = [*"aab1_é😀.", *CLASSES.split()]
SINGLE_CHARACTERS = r"""
    . \s \S \w \W \d \D \cJ \cj \0 \x41 \u00e9 \ud83d\ude00 [\ud83d\ude00-\ud83d\ude02] \ud83d \t \v \f \r
    [\b] [--0] [a\-z] [+-] [[] [\]] [^^] \/ \p{L} \P{Lu} [^\p{Nd}a] \p{Script=Greek} \p{Any} (?<n>a)
"""
QUANTIFIERS = ["", "", "", "", "*", "+", "?", "*?", "{2}", "{0}", "{1,}", "{0,2}", "{2,3}?"]


def random_pattern(rng, depth=0):
    def term():
        roll = rng.random()
        if roll < 0.2:
            return rng.choice(["^", "$", "^", "$", r"\b", r"\B"])
        if roll < 0.4 and depth < 2:
            # The oracle backtracks, and takes for ever on loops within loops within loops.
            quantifier = rng.choice(QUANTIFIERS if depth == 0 else ["", "?"])
            return f"{rng.choice(['(', '(?:'])}{random_pattern(rng, depth + 1)}){quantifier}"
        return rng.choice(ATOMS) + rng.choice(QUANTIFIERS)

    return "|".join("".join(term() for _ in range(rng.randint(0, 3))) for _ in range(rng.choice([1, 1, 2])))


def test_random_patterns_agree_with_an_ecmascript_engine():
    rng = random.Random(0)
    texts = ["".join(letters) for length in range(3) for letters in product("ab1 \né😀", repeat=length)]
    texts += ["".join(rng.choices("aaab1_ .\né😀", k=rng.randint(3, 6))) for _ in range(80)]
    for _ in range(600):
        pattern = rng.choice(["{}", "^(?:{})$"]).format(random_pattern(rng))
        dfa, oracle = compile_pattern(pattern), regress.Regex(pattern, "u")
        assert [t for t in texts if accepts(dfa, t) != (oracle.find(t) is not None)] == [], pattern


def test_the_backtracking_search_agrees_with_an_ecmascript_engine():
    rng = random.Random(1)
    frames = ["(?={})({})", "^(?!{}){}", "(?<={})(?:{})$", "^({})?\\1(?:{})$", "(?<n>{})(?<!{})\\k<n>"]
    texts = ["".join(rng.choices("aaab1_ .\né😀", k=rng.randint(0, 5))) for _ in range(60)]
    for _ in range(400):
        pattern = rng.choice(frames).format(random_pattern(rng, 2), random_pattern(rng, 1))
        searcher, oracle = Searcher(), regress.Regex(pattern, "u")
        assert [t for t in texts if searcher.finds(pattern, t) != (oracle.find(t) is not None)] == [], pattern


@pytest.mark.parametrize(
    "pattern", [r"^(a+)+\1$", "(?i)^(a+)+\\1$", "(?=a)((a{999}){999}){999}", "(?=a)((){999}){999}"]
)
def test_a_search_without_end_is_cut_off(pattern, monkeypatch):
    monkeypatch.setattr(backtracking, "PATIENCE", 0.01)
    with pytest.raises(OutOfWork):
        Searcher().finds(pattern, "a" * 60 + "!")


@pytest.mark.parametrize("atom", SINGLE_CHARACTERS.split())
def test_single_characters_agree_with_an_ecmascript_engine(atom):
    dfa, oracle = compile_pattern(f"^{atom}$"), regress.Regex(f"^{atom}$", "u")
    codes = [*range(0x400), 0x1680, 0x180E, *range(0x1FF0, 0x2070), 0x3000, 0xD7FF, 0xE000, 0xFEFF, 0x10FFFF]
    for character in map(chr, [*codes, *range(0x1F5FF, 0x1F604)]):
        assert accepts(dfa, character) == (oracle.find(character) is not None), ascii(character)


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        (r"^a\-\_\@\ $", "a-_@ ", "a"),
        (r"^[\w-.]+$", "a-.", "/"),
        (r"^[.-\w]+$", "a-.", "/"),
        (r"^{a}]x{y$", "{a}]x{y", "a"),
        ("^a$", "a", "a\n"),
        ("^(a|ab)$", "ab", "b"),
        ("^.{1,5000}$", "x" * 5000, "x" * 5001),
    ],
    ids=lambda value: value[:16],
)
def test_what_people_write(pattern, matched, unmatched):
    assert accepts(compile_pattern(pattern), matched)
    assert not accepts(compile_pattern(pattern), unmatched)


def test_trivial_languages_are_recognised():
    assert all(compile_pattern(pattern) is ANY_TEXT for pattern in ["", ".*", "^", r"^[\s\S]*$", "a|"])
    assert all(compile_pattern(pattern).edges == () for pattern in ["a^", "[]", "$a", r"\ud800"])


@pytest.mark.parametrize(
    ("reason", "patterns"),
    [
        ("look-around", ["(?=a)", "(?!a)", "(?<=a)", "(?<!a)"]),
        ("back-reference", [r"(a)\1", r"(?<n>a)\k<n>"]),
        ("flags", ["(?i)a", "(?i:a)", "(?P<n>a)"]),
        ("not an ECMAScript", ["(", ")", "[a", "\\", "*", "a**", "^*", "a++", "a{2,1}", "[b-a]", "[a-"]),
        ("not an ECMAScript", [r"\Z", r"\01", r"\u12", r"\u{110000}", r"\p{Nope}", "a{,3}", "[[:alpha:]]"]),
        ("nest", ["(" * 5000 + ")" * 5000]),
        ("digits", ["a{" + "9" * 5000 + "}"]),
        ("longer", ["a" * 100_000]),
    ],
)
def test_refusals_give_their_reason(reason, patterns):
    for pattern in patterns * 2:  # the second time from the cache
        with pytest.raises(UnsupportedPattern, match=reason):
            compile_pattern(pattern)


@pytest.mark.parametrize(
    "pattern", ["(a{1000}){1000}", "a.{30}$", "((){99999}){99999}", "^(a?){3000}$", r"^\p{L}{1,1000}$"]
)
def test_large_automata_are_refused(pattern):
    with pytest.raises(TooManyStates, match="more than"):
        compile_pattern(pattern)


def test_a_large_class_costs_no_edges_until_the_states_are_few():
    words = compile_pattern(r"^(\p{L}+ ?){1,60}$")  # thousands of states before it is minimised
    assert words.states == 121
    assert accepts(words, "été 天 " * 30)
    assert not accepts(words, "été 天 " * 30 + "a")


def test_nodes_behind_a_word_boundary_count_as_steps():
    with pytest.raises(TooManyStates, match="a moment"):
        compile_pattern(r"-\W{11}$|\b(?:a?){20000}")


def test_every_pattern_of_the_mcp_servers_compiles(data):
    found = []
    for path in (data / "mcp").glob("*.json"):
        json.loads(path.read_bytes(), object_hook=lambda node: found.append(node.get("pattern")) or node)
    patterns = {pattern for pattern in found if isinstance(pattern, str)}
    assert patterns
    assert all(0 < len(compile_pattern(pattern).edges) < 300 for pattern in patterns)


def has_format(name, text):
    shape = format_shape(name)
    return accepts(shape.language, text) and len(text) <= (shape.max_length or len(text))


def parses(parser, text):
    try:
        parser(text)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    "name", ["date", "time", "date-time", "duration", "uuid", "email", "uri", "hostname", "ipv4", "ipv6"]
)
def test_formats_against_the_suite(data, name):
    groups = json.loads((data / "json-schema-suite" / "format" / f"{name}.json").read_bytes())
    cases = [case for group in groups for case in group["tests"] if isinstance(case["data"], str)]
    assert cases
    left_out = {"time": ":60", "date-time": ":60", "hostname": "xn--"}.get(name)
    for case in cases:
        expected = case["valid"] and not (left_out and left_out in case["data"])
        assert has_format(name, case["data"]) == expected, case["data"]


def test_dates_agree_with_python():
    dates = [f"{year:04}-02-{day}" for year in range(10_000) for day in (28, 29)]
    dates += [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]
    assert [d for d in dates if has_format("date", d) != parses(datetime.date.fromisoformat, d)] == []


def test_addresses_agree_with_python():
    rng = random.Random(0)
    octets = ["0", "9", "10", "99", "199", "249", "255"] * 3 + ["256", "01", "", "300"]
    groups = ["0", "ab", "255", "FFFF"] * 4 + ["", "", "12345"]
    valid = 0
    for _ in range(5000):
        v4 = ".".join(rng.choices(octets, k=rng.choice([3, 4, 4, 4, 5])))
        parts = rng.choices(groups, k=rng.randint(1, 9)) + rng.choice([[], [], [v4], ["", ""]])
        v6 = rng.choice(["", "", "::"]) + ":".join(parts)
        assert has_format("ipv4", v4) == parses(ipaddress.IPv4Address, v4), v4
        assert has_format("ipv6", v6) == parses(ipaddress.IPv6Address, v6), v6
        valid += has_format("ipv6", v6)
    assert valid > 500


def test_an_unknown_format_has_no_shape():
    assert format_shape("int32") is None
