"""Slices, passages, runs and the cache against the obvious way: stepping through every token.

The oracle checks the steps. MASKDECODE_EFFORT=100 walks a hundred times as far.
"""

import json
import os
import random
from itertools import product

import numpy as np
import pytest
from support.samples import STRING, array, record, tools_of
from support.walks import mask_row, random_walk, spell, walk

import maskdecode as md
from maskdecode.formats import Format, KeywordArguments
from maskdecode_kernels.build.jit import unchecked
from maskdecode_kernels.cpu.kernels import Verdict, accept

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

EFFORT = int(os.environ.get("MASKDECODE_EFFORT", "1"))


def keywords(name, arguments):
    return Format(name, "<call>", "", "", "(", "</call>", separator=None, keywords=arguments)


FORMATS = {
    "json": "hermes",
    "xml": "qwen-xml",
    "python": keywords("python", KeywordArguments(quote="'", python=True)),
    "marked": keywords("marked", KeywordArguments(":", "}", quote='<|"|>', escaped=False, nested=True)),
}


def text(pattern=None, least=0, most=None):
    given = {"pattern": pattern, "minLength": least, "maxLength": most}
    return STRING | {keyword: value for keyword, value in given.items() if value}


# Several have the same automaton under other bounds, so they meet each other's passages.
STRINGS = [
    *(text(None, least, most) for least, most in [(0, None), (1, None), (3, 60), (1, 90), (0, 5)]),
    *(text("^[a-z][a-z0-9_-]*$", least, most) for least, most in [(0, None), (4, None), (0, 9), (2, 70)]),
    *(text("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", 0, most) for most in (6, 12, 200)),
    *map(text, ("^.{2,40}$", r"^\S+$", "^[^/]+/[^/]+$", "^[a-z]{2,4}$", "^[a-f]{3}-[A-Z]{40}$", "^[^x]*$")),
    *map(text, (r"^[\p{L} ]+$", "^[A-Z][a-z]+( [A-Z][a-z]+)*$", r"^[a-z\n'\"]*$", "^[a-z]?[A-Z]*$")),
    {"anyOf": [text("^[a-z]+$", 0, 4), text("^[a-zA-Z]+$", 6), {"enum": ["ab cd", 7]}]},
    {"type": "string", "format": "email"},
]
SCHEMAS = {
    **{f"s{n}": record({"a": each, "b": array(each, maxItems=2)}, "a") for n, each in enumerate(STRINGS)},
    "free": {"type": "object", "additionalProperties": True, "minProperties": 3},
    "open": record({"ab": STRING}, additionalProperties=STRING, minProperties=3),
    "named": record({"ab": STRING}, patternProperties={"^[a-z]+$": {"type": "null"}}, minProperties=3),
    "short": {"type": "object", "propertyNames": {"pattern": "^[a-z]{2}$"}, "minProperties": 4},
}


def vocabulary(pieces):
    spellings = [*(bytes([byte]) for byte in range(256)), *sorted(pieces), b"ab", b"</s>"]  # "ab" has a twin
    return md.Vocabulary(spellings, control=[len(spellings) - 1])


def words(rng):
    """Enough behind each of a few first bytes for runs, with all that strays from one."""
    stems = [
        "b",
        "xy",
        "bcd",
        "ghijk",
        "B",
        "XYZ",
        "Bc",
        "7",
        "-",
        "_z",
        " ",
        "/",
        ".c",
        "@",
        "é",
        "天",
        "z" * 39,
    ]
    stems += ["\u2028", "\n", "\\n", "\\", "'", '"', ">"]
    spelled = [(first + stem).encode() for first, stem in product('anA /"é天', stems)]
    spelled += [word + rng.choice(stems).encode() for word in spelled]
    return {*spelled, *(word[:-1] for word in spelled[::3]), *(word[1:] for word in spelled[::7])}


def signs():
    """As in real vocabularies, no letter comes before a quote."""
    bodies, ends = (
        ["", ".", "!)", " ", "...."],
        ['"', '",', '"}', '":', '": "', '":"",".":', '","":', "'", "',"],
    )
    return {(body + end).encode() for body, end in product(bodies, ends)}


def stepped_mask(matcher):
    start = matcher.position
    trial = start.state[:]
    addresses, take = matcher.engine.addresses(start, trial), unchecked(accept)
    legal = np.zeros(matcher.engine.vocab_size, bool)
    for token in range(len(legal)):
        if take(*addresses, token) == Verdict.ACCEPTED:
            legal[token], trial[:] = True, start.state
    return legal


def assert_same_mask(guide, matcher, ids):
    row, legal = mask_row(matcher, guide.vocab_size), stepped_mask(matcher)
    wrong = np.flatnonzero(np.unpackbits(row.view(np.uint8), count=len(legal), bitorder="little") != legal)
    assert not len(wrong), (spell(guide, ids), [spell(guide, [token]) for token in wrong[:5]])


@pytest.mark.parametrize("straddling", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_masks_hold_the_tokens_that_step(name, straddling):
    rng, tools = random.Random(name), tools_of(SCHEMAS)
    choices = [md.specified(tool, max_calls=1, max_thinking=0) for tool in SCHEMAS]
    pieces = {word for word in words(rng) if straddling or b'"' not in word[1:]} | signs()
    guide = md.compile(tools, vocabulary(pieces), format=FORMATS[name])
    assert guide.engine.lexicon.quotes_end_no_word != straddling
    if straddling:
        turns = b"".join(spell(guide, random_walk(guide, choice, rng)[:-1]) for choice in choices)
        pieces |= {turns[at : at + rng.randint(2, 16)] for at in rng.sample(range(len(turns) - 16), 300)}
        guide = md.compile(tools, vocabulary(pieces), format=FORMATS[name])

    for choice in choices * EFFORT:
        matcher, ids = guide.matcher(choice), []
        checks_left = 40
        for token in walk(guide, matcher, rng):
            if matcher.part == "arguments" or choice is choices[0]:
                assert_same_mask(guide, matcher, ids)
                checks_left -= 1
            if not checks_left:
                break
            ids.append(token)


@pytest.mark.parametrize("pattern", ["^[a-z_]*$", None])
def test_an_answer_that_may_yet_be_a_call(pattern):
    pieces = words(random.Random(0)) | signs() | {b"name", b"s1", b's1",', b's12", "', b"1" * 9}
    guide = md.compile(tools_of(SCHEMAS), vocabulary(pieces), format="llama3")
    choice = md.auto("s1*", answer=record({"name": text(pattern, 0, 3)}, "name"), max_thinking=0)
    for turn in (b'{"name": "s12", "parameters": {"a": "ab', b'{"name": "sxy"}'):
        matcher = guide.matcher(choice)
        for place, byte in enumerate(turn):
            assert_same_mask(guide, matcher, turn[:place])
            assert matcher.accept(byte)


@pytest.mark.parametrize("keys", [("a", "ab", "a.b"), ("a", "a.", ".")])
def test_masks_along_the_declared_keys_of_an_open_object(keys):
    schema = record({key: {"type": "null"} for key in keys}, additionalProperties=STRING)
    guide = md.compile(tools_of({"f": schema}), vocabulary(signs() | {b' "', b' "."', b' "a', b' ".":'}))
    arguments = json.dumps({"a..": "", **dict.fromkeys(keys), "abc": "", "": ""})
    matcher, ids = guide.matcher(md.required()), []
    for byte in f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}'.encode():
        assert_same_mask(guide, matcher, ids)
        assert matcher.accept(byte)
        ids.append(byte)
