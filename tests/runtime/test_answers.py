"""A typed answer: in every format the mask holds it to its schema, and the parser reads what passed."""

import random

import numpy as np
import pytest
from pydantic import BaseModel
from support.budgets import Finisher
from support.cuda import Twins, device  # noqa: F401
from support.samples import INTEGER, STRING, array, record, tools_of
from support.walks import accepts, encode, legal_tokens, random_walk, spell

import maskdecode as md
from maskdecode.formats import Format, KeywordArguments, Markers
from maskdecode.formats.known import FORMATS

# ruff: noqa: F811

TOOLS = tools_of({"find": record({"id": INTEGER}), "note": record({"text": STRING}, "text")})
PYTHONIC = Format("pythonic", "[", "", "", "(", "", ", ", "]", prose_first=False, keywords=KeywordArguments())
WRAPPED = Format(
    "wrapped", "<act>", "", '{"name": "', '", "arguments": ', "}</act>", None, text=Markers("<say>", "</say>")
)
ALL_FORMATS = FORMATS | {"pythonic": PYTHONIC, "wrapped": WRAPPED}

PERSON = record({"name": STRING, "age": INTEGER}, "name", "age")
SCHEMAS = [PERSON, {}, STRING, INTEGER, array({"type": "boolean"}), {"enum": [1, 12, None, "find"]}]

PIECES = [
    b'{"',
    b"name",
    b'":',
    b' "',
    b'",',
    b'find",',
    b"fi",
    b'"}',
    b"[f",
    b"[]",
    b"12",
    b'{"name": "no',
    b"\n\n",
]
MARKERS = "</s> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|channel|> <|message|> <|end|>"


def compiled(format, tools=TOOLS):
    spellings = [*(bytes([byte]) for byte in range(256)), *PIECES, *MARKERS.encode().split()]
    first = 256 + len(PIECES)
    vocabulary = md.Vocabulary(spellings, control=range(first, len(spellings)), end_ids=[first])
    return md.compile(tools, vocabulary, format=ALL_FORMATS[format])


@pytest.fixture(scope="module")
def guide():
    return compiled("llama3")


@pytest.mark.parametrize(
    ("schema", "passing", "masked"),
    [
        (PERSON, ['{"name": "", "age": 3}', '\n{\n  "age": 3,\n  "name": "é"\n}\n'], ["{}", "Hi", ""]),
        (int, ["0", "-12", "12 "], ["-", "1.5", "1 2", '"1"']),
        ({"type": "integer", "minimum": 10, "multipleOf": 4}, ["12", "100"], ["1", "10", "4"]),
        (str, ['"<tool_call>"', '""'], ["text", '"a" "b"', '"a']),
        (bool | None, ["true", "null"], ["nul", "True"]),
        (list[int], ["[]", "[1, 2]", "[THINK]Hm.[/THINK]\n[1]"], ["[1,]", "[THINK][1]", "[1][THINK]"]),
    ],
)
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "empty"])
def test_any_value_may_be_at_the_root(schema, passing, masked, tools):
    guide, choice = compiled("hermes", tools), md.answer(schema, max_thinking=20)
    assert [
        text for text in passing + masked if accepts(guide, choice, [*text] if "<" in text else text)
    ] == passing
    assert [guide.parse(text, choice).errors for text in passing] == [[]] * len(passing)


@pytest.mark.parametrize(
    ("format", "schema", "text", "value", "called"),
    [
        ("llama3", PERSON, '{"name": "Ann", "age": 3}', {"name": "Ann", "age": 3}, None),
        ("llama3", PERSON, '{"name": "finder", "age": 3}', {"name": "finder", "age": 3}, None),
        ("llama3", PERSON, '{"name": "fié", "age": 3}', {"name": "fié", "age": 3}, None),
        ("llama3", PERSON, '{"age": 3, "name": "find"}', {"name": "find", "age": 3}, None),
        ("llama3", PERSON, '{"name": "note", "age": 3}', {"name": "note", "age": 3}, None),  # not allowed
        ("llama3", PERSON, '{"name": "find", "parameters": {"id": 1}}', None, "find"),
        ("llama3", {}, '\n{"name": "find", "parameters": {}}', None, "find"),
        ("llama3", int, '{"name": "find", "parameters": {}}', None, "find"),
        ("pythonic", list[bool], "[false]", [False], None),
        ("pythonic", list[bool], "[find(id=1)]", None, "find"),
        ("mistral-v13", list[int], "[1]", [1], None),
        ("mistral-v13", list[int], "[TOOL_CALLS]find[ARGS]{}", None, "find"),
        ("qwen-xml", PERSON, '{"name": "<function=", "age": 1}', {"name": "<function=", "age": 1}, None),
        ("harmony", int, "<|channel|>final<|message|>12", 12, None),
        ("wrapped", str, '<say>"</say>"</say>', "</say>", None),
        ("wrapped", int, "<say>1</say>", 1, None),
    ],
)
def test_an_answer_and_a_call_may_begin_alike(format, schema, text, value, called):
    guide, choice = compiled(format), md.auto("find", answer=schema)
    assert accepts(guide, choice, text)
    reply = guide.parse(text, choice)
    assert (reply.value, reply.errors) == (value, [])
    assert [(call.name, call.errors) for call in reply.calls] == [(called, [])] * bool(called)


def test_where_no_tool_is_allowed_nothing_reads_as_a_call(guide):
    text = '{"name": "find", "parameters": {}}'
    assert accepts(guide, md.answer({}), text)
    assert guide.parse(text, md.answer({})).value == {"name": "find", "parameters": {}}


@pytest.mark.parametrize(
    "given",
    [
        {"title": "Dune", "year": 1965},
        {"name": "person", "schema": PERSON},
        {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}},
    ],
)
def test_a_sample_or_a_wrapper_is_no_schema(guide, given):
    with pytest.raises(md.ChoiceError, match="no JSON Schema keyword, so any value would pass"):
        guide.matcher(md.answer(given))
    assert accepts(guide, md.answer({"title": "Anything", "$schema": "", "x-note": 1}), "1")


def test_a_name_that_cannot_be_told_from_an_answer_is_refused():
    tools = tools_of({"météo": record({})})
    with pytest.raises(md.ChoiceError, match="météo"):
        compiled("llama3", tools).matcher(md.auto(answer=PERSON))
    assert accepts(compiled("pythonic", tools), md.auto(answer=list[bool]), "[météo()]")


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_each_walk_streams_as_a_valid_answer_or_as_valid_calls(format):
    guide, rng, kinds = compiled(format), random.Random(format), set()
    for schema in SCHEMAS:
        for choice in (md.answer(schema, max_thinking=3), *[md.auto(answer=schema, max_thinking=3)] * 4):
            ids, stream = random_walk(guide, choice, rng), guide.stream(choice=choice)
            content = "".join(delta.get("content", "") for token in ids for delta in stream.feed(token))
            reply = stream.reply
            assert not (reply.truncated or reply.errors or any(c.errors for c in reply.calls)), spell(
                guide, ids
            )
            assert content == reply.text and not (reply.calls and content.strip())
            kinds.add(bool(reply.calls))
    assert kinds == {False, True}


def test_the_mask_is_exact_while_a_turn_may_be_either(guide):
    for schema in (PERSON, record({"name": {"type": "string", "maxLength": 2}}), record({"name": INTEGER})):
        matcher = guide.matcher(md.auto(answer=schema))
        for byte in b'{"name": "find", "parameters"':
            assert legal_tokens(matcher) == [t for t in range(guide.vocab_size) if matcher.fork().accept(t)]
            assert matcher.accept(byte)


def test_no_forced_token_decides_for_the_model(guide):
    def forced(choice, text):
        matcher = guide.matcher(choice)
        assert all(map(matcher.accept, text.encode()))
        return spell(guide, matcher.forced())

    assert forced(md.answer({"enum": [1, 13]}), "1") == b""
    assert forced(md.auto("find", answer=record({"name": {"const": "Ann"}}, "name")), '{"name": "') == b""
    assert forced(md.answer({"const": "done"}, max_thinking=0), "") == b'"done"'


@pytest.mark.parametrize("format", ["hermes", "llama3", "harmony", "pythonic"])
def test_an_answer_ends_within_a_budget(format):
    guide, rng = compiled(format), np.random.default_rng(0)
    for schema in [*SCHEMAS, {"type": "integer", "minimum": 1000, "multipleOf": 7}]:
        for choice in (md.answer(schema), md.auto(answer=schema)):
            matcher, ids = guide.matcher(choice), []
            finisher = Finisher(matcher, 45)
            while not matcher.finished:
                ids.append(next(int(t) for t in rng.permutation(legal_tokens(matcher)) if finisher.accept(t)))
            reply = guide.parse(ids, choice)
            assert len(ids) <= 45 and not (reply.errors or any(call.errors for call in reply.calls))


@pytest.mark.parametrize("format", ["hermes", "llama3"])
def test_a_budget_too_small_for_the_answer_leaves_the_calls(format):
    guide, long = compiled(format), record({"name": {"type": "string", "minLength": 900}}, "name")
    with pytest.raises(md.BudgetError):
        Finisher(guide.matcher(md.answer(long)), 60)
    finisher = Finisher(guide.matcher(md.auto(answer=long)), 60)
    opening = '{"name": "fi' if format == "llama3" else "<tool_call>"
    assert all(map(finisher.accept, encode(guide, opening))) and not finisher.fits(ord("x"))


def test_a_type_gives_an_instance(guide):
    class Person(BaseModel):
        name: str
        age: int

    assert guide.parse('{"name": "Ann", "age": 3}', md.auto(answer=Person)).value == Person(name="Ann", age=3)
    cut = guide.parse(encode(guide, "12"), md.answer(int))
    assert (cut.value, cut.errors) == (None, ["the answer was cut off"])


def test_an_answer_alone_copies_no_tool_and_shares_a_batch_with_them(tiny_tokenizer, device):
    wide = tools_of({"wide": record({f"key{number}": INTEGER for number in range(200)})})
    guides = [md.compile(tools, tiny_tokenizer) for tools in (wide, TOOLS)]
    assert np.array_equal(*(each.engine.program_for(md.answer(PERSON)).tables for each in guides))
    turns = [
        '{"age": 1, "name": "a"}',
        '<tool_call>\n{"name": "wide", "arguments": {"key99": 1}}\n</tool_call>',
    ]
    twins = Twins(guides[0], [md.answer(PERSON), md.required()], device)
    twins.replay([[*encode(guides[0], turn), guides[0].eos_token_ids[0]] for turn in turns])
    assert twins.cuda.finished.all()


def test_cuda_follows_answers(guide, device):
    turns = ['{"name": "fix", "age": 1}', '{"name": "find", "parameters": {}}', "12"]
    twins = Twins(guide, [md.auto(answer=PERSON), md.auto(answer=PERSON), md.answer(int)], device)
    twins.replay([[*encode(guide, turn), guide.eos_token_ids[0]] for turn in turns])
    assert twins.cuda.finished.all()
