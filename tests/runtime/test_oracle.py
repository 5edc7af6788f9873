"""Whole masks against the oracle's, token by token. MASKDECODE_EFFORT=100 walks a hundred times as far."""

import os
import random
from itertools import permutations

import pytest
from support.comparison import Comparison
from support.samples import (
    CALLS,
    FORMATS,
    OPEN_CALLS,
    OPEN_SCHEMAS,
    SCHEMAS,
    array,
    record,
    several,
    written,
)
from support.tiny import CONTROL, PIECES, build_tiny_tokenizer

import maskdecode as md

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

EFFORT = int(os.environ.get("MASKDECODE_EFFORT", "1"))
EVERY_SCHEMA = SCHEMAS | OPEN_SCHEMAS

# Each with the tools that it allows (None: all), so that the oracle need not trust maskdecode's patterns.
CHOICES = [
    (md.required(), None),
    (md.required(max_calls=1, max_thinking=0), None),
    (md.auto(max_thinking=3), None),
    (md.auto("get*", max_calls=2, max_thinking=1), ["get", "get_file"]),
    (md.auto(exclude="*"), []),
    (md.specified("browser_*", "get", "天气", max_calls=2), ["browser_open", "browser_click", "get", "天气"]),
    (md.specified("get*", "union", exclude="get"), ["get_file", "union"]),
    (md.none(), []),
]


def turns(format, calls):
    yield from (written(format, [call]) for call in calls)
    yield "<think>\nHm <tool </thin\n</think>\n\n" + written(format, several(format, calls[:2]))


def straddling_tokenizer(format):
    """Tokens cut at random from real turns, so that many span several parts of a call. Tags are control."""
    rng = random.Random(format)
    text = "".join(turns(format, CALLS + OPEN_CALLS)).encode()
    text += text.replace(b", ", b",").replace(b": ", b":")
    pieces = {text[at : at + rng.randint(2, 24)] for at in rng.sample(range(len(text) - 24), 700)}
    tags = ["[TOOL_CALLS]", "[ARGS]"]
    return build_tiny_tokenizer(sorted(pieces | set(PIECES)), control=[*tags, *CONTROL], chat_template=None)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("straddling", [False, True])
def test_every_choice_on_small_vocabularies(tiny_tokenizer, format, straddling):
    comparison = Comparison(
        straddling_tokenizer(format) if straddling else tiny_tokenizer, format, EVERY_SCHEMA
    )
    for choice, allowed in CHOICES:
        comparison.choose(choice, allowed).along_walks(2 * EFFORT)
    comparison.choose(md.auto(max_thinking=100) if straddling else md.auto())  # that one has no template
    for text in turns(format, CALLS + OPEN_CALLS):
        comparison.along(text)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
@pytest.mark.parametrize("reading", [{}, {"key_order": "declared"}, {"undeclared_keys": "allow"}], ids=str)
def test_each_tool_under_each_reading_of_its_schema(tiny_tokenizer, format, reading):
    comparison = Comparison(tiny_tokenizer, format, EVERY_SCHEMA, **reading)
    for name in EVERY_SCHEMA:
        comparison.choose(md.specified(name, max_calls=1, max_thinking=0), [name]).along_walks(2 * EFFORT)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_the_limits_on_digits_and_nesting(tiny_tokenizer, format):
    chain = {"$ref": "#/$defs/link"}
    link = record({"next": chain, "leaf": array(array({"type": "null"}), minItems=1)}, "leaf")
    schema = record({"any": {}, "n": array({"type": "number"}), "chain": chain}) | {"$defs": {"link": link}}
    lists, links = [], {"leaf": [[]]}
    for _ in range(62):
        lists = [lists]
    for _ in range(60):
        links = {"next": links, "leaf": [[]]}
    numbers = [10**40 - 1, 1.7976931348623157e308, -5e-324, 0.30000000000000004]
    comparison = Comparison(tiny_tokenizer, format, {"f": schema}).choose(md.required())
    comparison.along(written(format, [("f", {"any": lists, "n": numbers, "chain": links})]))


@pytest.mark.parametrize("pieces", [[], [b'a"', b'b": ', b'"ab"', b'1, "a"'], [b'_"', b'"_"', b'_":1,"_"']])
def test_a_cached_mask_never_lets_an_undeclared_key_be_repeated(pieces):
    """The cache forgets keys that no token can repeat, and which those are depends on the vocabulary."""
    comparison = Comparison(build_tiny_tokenizer([*PIECES, *pieces]), "hermes", {"f": record({"v": {}})})
    comparison.choose(md.required())
    for keys in permutations(["a", "b", "ab", "_", "a_"], 3):
        inner = dict.fromkeys(keys, 1)
        comparison.along(written("hermes", [("f", {"v": {**inner, keys[0]: inner}})]))


@pytest.mark.parametrize(
    ("vocabulary", "width", "format"),
    [
        ("smol", None, "hermes"),
        ("qwen", 151_936, "hermes"),
        ("qwen", 151_936, "qwen-xml"),
        ("smol", None, "llama3"),
        ("mistral", None, "mistral"),
        ("mistral", None, "mistral-v13"),
        ("mistral", None, "llama3"),
    ],
)
def test_real_vocabularies(request, vocabulary, width, format):
    tokenizer = request.getfixturevalue(f"{vocabulary}_tokenizer")
    comparison = Comparison(tokenizer, format, EVERY_SCHEMA if EFFORT > 1 else SCHEMAS, vocab_size=width)
    comparison.choose(md.auto(max_thinking=4))
    for calls in (CALLS[1:3], CALLS[3:7]):
        comparison.along(written(format, several(format, calls)))
    comparison.along_walks(1 + EFFORT // 4)
    comparison.choose(*CHOICES[5]).along_walks(1 + EFFORT // 4)
