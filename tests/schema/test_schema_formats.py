"""The formats that the Test Suite's copy has no cases for, and patterns that use the length counter."""

from itertools import product

import pytest
from support.schemas import STRING, as_argument, errors, gaps, guide_for, passes

from maskdecode.automata.dfa import accepts
from maskdecode.automata.regex import compile_pattern, counted_form
from maskdecode.schema.scalars.admitted import admits, pattern_text

MASKED = {
    "iri": (
        ["https://bücher.example/ü?q=\ue000#ß", "urn:a:b", "x://[::1]"],
        ["not an iri", "/ü", "x:#\ue000"],
    ),
    "iri-reference": (["", "../ü", "//höst", "#ü", "a:b"], ["a b", "\\\\share", "1:b"]),
    "uri-reference": (["", "./a:b", "//host:80/p?q", "#f", "http://a"], ["ü", "%zz", "#a#b", ":a"]),
    "uri-template": (
        ["", "/users/{id}{?q,page:3}{/path*}", "{a.b}"],
        ["{id", "{}", "a b", "{a:0}", "{a..b}"],
    ),
    "idn-email": (["josé@bücher.example", "a@b.example"], ["josé", "a..b@ü", "a@-ü"]),
    "json-pointer": (["", "/", "/a~0b/~1/0", "/ü\n"], ["a", "/~2", "/~", "#/a"]),
    "relative-json-pointer": (["0", "1/a", "2#", "0-1/a", "10"], ["", "/a", "01", "-1", "0##"]),
}
LISTED = {
    "regex": (["^(?=a)[a-z]+\\d{2}$", ""], ["(a", "[b-a]", "(" * 50_000]),
    "idn-hostname": (
        ["bücher.example", "xn--bcher-kva.example", "a"],
        ["", "a b", "-ü", "☃.example", "ü" * 70],
    ),
}


@pytest.mark.parametrize("name", [*MASKED, *LISTED])
def test_a_format_is_masked_or_listed(name, tiny_tokenizer):
    valid, invalid = (MASKED | LISTED)[name]
    guide = guide_for(as_argument({**STRING, "format": name}), tiny_tokenizer)
    assert [text for text in valid + invalid if not errors(guide, {"v": text})] == valid
    if name in MASKED:
        assert gaps(guide) == []
        assert [text for text in valid + invalid if passes(guide, {"v": text})] == valid
    else:
        assert gaps(guide) == [("/properties/v", "format")]


@pytest.mark.parametrize(
    "pattern, is_counted",
    [
        ("^.{1,33}$", True),
        ("^a[ab]{32,}b$", True),
        ("^(?:(a|b)(?:ab){0,32}a{2})$", True),
        (r"^[a\n]{33}\b$", True),
        ("^a{1,33}b?$", False),
        ("^(a|ab){1,33}$", False),
        ("a{33}$", False),
        ("^a{33}$|^b$", False),
    ],
)
def test_a_counted_repeat_matches_the_same_strings(pattern, is_counted):
    assert (counted_form(pattern) is not None) == is_counted
    ends = ["", "a", "b", "aa", "\n"]
    for start, unit, count, end in product(ends, ["a", "ab"], [0, 1, 30, 31, 32, 33, 34], ends):
        text = start + unit * count + end
        assert admits(pattern_text(pattern), text) == accepts(compile_pattern(pattern), text), text


def test_a_counted_repeat_adds_no_states(tiny_tokenizer):
    assert len(pattern_text("^.{1,1000000}$").language.edges) == 1
    guide = guide_for(as_argument({**STRING, "pattern": "^.{2,300}$"}), tiny_tokenizer, strict=True)
    texts = ["a", "aa", "a\n", "é" * 300, "é" * 301]
    assert [text for text in texts if passes(guide, {"v": text})] == ["aa", "é" * 300]
