"""`uniqueItems` over strings and numbers, which the machine remembers."""

import random

import pytest
from support.schemas import (
    INTEGER,
    NUMBER,
    STRING,
    as_argument,
    errors,
    gaps,
    guide_for,
    passes,
    walked_calls,
)
from support.syntaxes import SYNTAXES, turn_in
from support.tiny import build_tiny_tokenizer
from support.walks import accepts, encode, legal_tokens

import maskdecode as md
from maskdecode_kernels.machine.layout import REMEMBERED_KEYS

LISTED = [("/properties/v", "uniqueItems")]
CALL = '<tool_call>\n{"name": "f", "arguments": {"v": ['


def set_of(items, **beside):
    return as_argument({"type": "array", "items": items, "uniqueItems": True, **beside})


def test_a_set_of_strings_passes_strict(tiny_tokenizer):
    def tag(labels: set[str], ids: set[int]): ...

    guide = md.compile([tag], tiny_tokenizer, strict=True)
    assert passes(guide, {"labels": ["a", "ab", "", "1"], "ids": [1, 10, -1, 0]}, "tag")
    for labels, ids in [('"a", "b", "a"', ""), ('"a", "\\u0061"', ""), ("", "7, 70, 7"), ("", "0, -0")]:
        assert not passes(guide, f'{{"labels": [{labels}], "ids": [{ids}]}}', "tag")


@pytest.mark.parametrize("format", SYNTAXES, ids=lambda format: format.name)
def test_a_repeat_is_masked_or_listed_in_every_syntax(format, tiny_tokenizer):
    guide = guide_for(set_of({"type": ["string", "integer"]}), tiny_tokenizer, format=format)
    fits = [
        accepts(guide, md.required(), turn_in(format, ("f", {"v": items})))
        for items in (["1", 1, "a"], ["a", 1, "a"], [1, "a", 1])
    ]
    is_raw = format.name == "nested"
    assert (fits, gaps(guide)) == ([True, is_raw, is_raw], LISTED if is_raw else [])


@pytest.mark.parametrize(("least", "most"), [(0, 100), (-35, 35), (95, 165), (10**20 - 1, 10**20 + 70)])
def test_exactly_the_integers_that_are_left_can_be_written(least, most, tiny_tokenizer):
    guide = guide_for(set_of({**INTEGER, "minimum": least, "maximum": most}), tiny_tokenizer)
    assert gaps(guide) == []
    left = list(range(least, most + 1))
    random.Random(least).shuffle(left)
    taken = [left.pop() for _ in range(REMEMBERED_KEYS)]
    matcher = guide.matcher(md.required())
    assert all(map(matcher.accept, encode(guide, CALL + "".join(f"{each}, " for each in taken))))

    def ends(matcher, text):
        onward = [chr(token) for token in legal_tokens(matcher) if chr(token) in "-0123456789]"]
        assert onward, text  # a dead end
        for character in onward:
            fork = matcher.fork()
            fork.accept(ord(character))
            yield from [int(text)] if character == "]" else ends(fork, text + character)

    assert set(ends(matcher, "")) == set(left)


def test_past_what_a_state_holds_parse_finds_the_repeat(tiny_tokenizer):
    guide, items = guide_for(set_of(INTEGER), tiny_tokenizer), list(range(REMEMBERED_KEYS + 1))
    assert not passes(guide, {"v": [*items, items[-2]]})
    assert passes(guide, {"v": [*items, items[-1]]}) and errors(guide, {"v": [*items, items[-1]]})


@pytest.mark.parametrize(
    ("items", "masked", "let_through"),
    [(NUMBER, [1.5, 1.5], [1, 1.0]), ({**STRING, "maxLength": 2}, ["a", "a"], ["ab", "ab"])],
)
def test_what_still_passes_is_listed(items, masked, let_through, tiny_tokenizer):
    guide = guide_for(set_of(items, minItems=2), tiny_tokenizer)
    assert gaps(guide) == LISTED and not passes(guide, {"v": masked})
    assert passes(guide, {"v": let_through}) and errors(guide, {"v": let_through})
    assert len(list(walked_calls(guide, "f", range(5)))) == 5


@pytest.mark.parametrize("items", [{**STRING, "pattern": "^a*$"}, {**INTEGER, "minimum": 0, "maximum": 70}])
def test_random_walks_repeat_nothing(items, tiny_tokenizer):
    guide = guide_for(set_of(items, minItems=6, maxItems=40), tiny_tokenizer)
    assert gaps(guide) == []
    assert [call.errors for call in walked_calls(guide, "f", range(10))] == [[]] * 10


@pytest.mark.parametrize("straddling", [[], [b'a"', b'a","a"', b'b",']])
def test_cached_masks_hold_the_tokens_that_step(straddling):
    ends = [b'"', b'",', b'"]', b'","', b'", "', b'",""', b'","."', b'"]}', b'",1', b'","","']
    pieces = [start + end for start in (b"", b".", b"..", b"!", b" ") for end in ends][1:]
    tokenizer = build_tiny_tokenizer([*pieces, b"1,1", b"1,2,", b"ab", *straddling])
    guide = guide_for(set_of({"type": ["string", "integer"]}), tokenizer)
    for items in ('"a", "b", "ab", "a.", ".", "", "aa"', '".", "..", 1, "!", 2, "a", "b."', '"b", "a"'):
        matcher = guide.matcher(md.required())
        assert all(map(matcher.accept, encode(guide, CALL)))
        for byte in items.encode():
            stepped = [token for token in range(guide.vocab_size) if matcher.fork().accept(token)]
            assert legal_tokens(matcher) == stepped
            assert matcher.accept(byte)
