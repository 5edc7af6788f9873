"""Under any budget that is not refused, and whatever the scores, a turn ends validly and in time."""

import itertools
import json
import random
import re

import jsonschema
import pytest
import torch
from support.budgets import Finisher
from support.samples import (
    FORMATS,
    INTEGER,
    NULL,
    OPEN_SCHEMAS,
    SCHEMAS,
    STRING,
    array,
    record,
    tools_of,
    written,
)
from support.schemas import as_argument, compile_quietly
from support.walks import encode, legal_tokens, spell, walk

import maskdecode as md

ONE = {"max_calls": 1, "max_thinking": 0}
SELF = {"$ref": "#/properties/v"}

DEMANDING = {
    "long": {"type": "string", "minLength": 30, "maxLength": 31},
    "pattern": {"type": "string", "pattern": r'^(é|😀){2}"\n[^a-z]+(xyz)+$', "minLength": 14},
    "search": {"type": "string", "pattern": "end$", "maxLength": 9},
    "formats": record({key: {"type": "string", "format": key} for key in ("date", "email")}, "date", "email"),
    "multiple": {"type": "integer", "multipleOf": 86400, "minimum": 1},
    "far_multiple": {"type": "integer", "multipleOf": 7, "minimum": 1_000_000, "maximum": 1_000_020},
    "fraction": {"type": "number", "exclusiveMinimum": 0.25, "exclusiveMaximum": 0.251},
    "enum": {"enum": ["é😀é", 'a"\\\n', "a much longer value than the rest"]},
    "const": {"const": {"a": [1, {"b": None}], "c": "d"}},
    "items": array(record({"k": INTEGER}, "k"), minItems=3),
    "tuple": array(NULL, prefixItems=[STRING, array(INTEGER, minItems=1)], minItems=3),
    "counted": {"type": "object", "minProperties": 4},
    "few_keys": {"type": "object", "minProperties": 3, "propertyNames": {"pattern": "^[ab][cd]$"}},
    "key_classes": {
        "type": "object",
        "minProperties": 2,
        "patternProperties": {"^n": NULL},
        "additionalProperties": SELF,
    },
    "distinct strings": array({"type": "string"}, minItems=3, uniqueItems=True),
    "distinct integers": array(
        {"type": "integer", "minimum": 0, "maximum": 99}, minItems=4, uniqueItems=True
    ),
    "unique": array({"enum": ["a", "ab", "b", 1]}, minItems=3, uniqueItems=True),
    "some_of": record({"a": SELF, "b": NULL, "c": STRING, "d": INTEGER}, minProperties=2),
    "dependent": record(
        {"a": NULL, "b": STRING, "c": INTEGER}, "c", dependentRequired={"c": ["a"], "a": ["b"]}
    ),
    "recursive": {"anyOf": [record({"l": SELF, "r": SELF}, "l", "r"), record({"x": array(NULL)}, "x")]},
    "mixed": {"anyOf": [array(SELF, minItems=2), {"type": "string", "minLength": 4}, {"const": 12.5}]},
    "trap": record({"huge": {"type": "string", "minLength": 5000}, "many": array(NULL, minItems=900)}),
}
EVERY_SCHEMA = SCHEMAS | OPEN_SCHEMAS | {name: as_argument(one) for name, one in DEMANDING.items()}


def smallest_budget(guide, choice, after=None):
    with pytest.raises(md.BudgetError, match="shortest takes") as refusal:
        Finisher(guide.matcher(choice, after=after), 1)
    return int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def start_of_a_walk(guide, choice, rng, length):
    return list(itertools.islice(walk(guide, guide.matcher(choice), rng), length))


def masked(matcher, scores):
    row = torch.empty(1, -(-len(scores) // 32), dtype=torch.int32)
    matcher.fill(row[0])
    md.apply_mask(scores[None], row)
    return scores


def decode(guide, choice, budget, wishes=(), seed=0):
    """Follows `wishes` for as long as it may, and otherwise random scores."""
    matcher, generator = guide.matcher(choice), torch.Generator().manual_seed(seed)
    finisher, ids = Finisher(matcher, budget), []
    while not matcher.finished:
        assert len(ids) < budget, spell(guide, ids)
        scores = torch.rand(guide.vocab_size, generator=generator)
        if len(ids) < len(wishes):
            scores[wishes[len(ids)]] = 30
        finisher.restrict(masked(matcher, scores))
        ids.append(int(scores.argmax()))
        assert scores[ids[-1]].isfinite() and finisher.accept(ids[-1]), spell(guide, ids)
    return ids, finisher.cut_short


def assert_valid(guide, ids, name=None):
    reply = guide.parse(ids)
    assert not reply.truncated and not any(call.errors for call in reply.calls), spell(guide, ids)
    if name:
        assert {call.name for call in reply.calls} == {name}, spell(guide, ids)
    if name in DEMANDING:
        jsonschema.validate(reply.calls[0].arguments, EVERY_SCHEMA[name])


@pytest.fixture(params=[("hermes", "any"), ("qwen-xml", "any")], ids="-".join)
def setting(request):
    """tests/engines has the others."""
    return request.param


def test_every_schema_ends_in_time(tiny_tokenizer, setting):
    format, key_order = setting
    guide = compile_quietly(tools_of(EVERY_SCHEMA), tiny_tokenizer, format=format, key_order=key_order)
    rng = random.Random(format)
    for name in EVERY_SCHEMA:
        choice = md.specified(name, max_thinking=rng.choice([None, 0, 3]))
        least = smallest_budget(guide, choice)
        with pytest.raises(md.BudgetError):
            Finisher(guide.matcher(choice), least - 1)
        for budget in (least, least + rng.randrange(1, 30)):
            wishes = start_of_a_walk(guide, choice, rng, budget)
            assert_valid(guide, decode(guide, choice, budget, wishes, seed=budget)[0], name)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_an_ample_budget_refuses_no_token_of_any_turn(tiny_tokenizer, format):
    schemas = {name: one for name, one in EVERY_SCHEMA.items() if name not in ("trap", "few_keys")}
    guide, rng = compile_quietly(tools_of(schemas), tiny_tokenizer, format=format), random.Random(0)
    for name in schemas:
        choice = md.specified(name)
        wishes = start_of_a_walk(guide, choice, rng, 200)
        finisher = Finisher(guide.matcher(choice), len(wishes) + 1000)
        for position, token in enumerate(wishes):
            assert finisher.accept(token), spell(guide, wishes[: position + 1])


@pytest.mark.parametrize("vocabulary", ["smol", "qwen", "mistral"])
def test_every_budget_up_to_80(request, vocabulary):
    format = "mistral" if vocabulary == "mistral" else "hermes"
    guide = md.compile(tools_of(SCHEMAS), request.getfixturevalue(f"{vocabulary}_tokenizer"), format=format)
    choice = md.specified("get_file", **ONE)
    arguments = {"paths": ["one", "two 😀"], "p": 12345, "path": "a/b.txt"}
    wishes = [*encode(guide, written(format, [("get_file", arguments)])), guide.eos_token_ids[0]]
    for budget in range(smallest_budget(guide, choice), 81, 1 if vocabulary == "smol" else 7):
        ids, cut_short = decode(guide, choice, budget, wishes)
        assert_valid(guide, ids, "get_file")
        assert (ids == wishes) == (budget >= len(wishes)) == (not cut_short)


@pytest.mark.parametrize("format", FORMATS)
def test_the_smallest_budget_is_no_more_than_a_plain_call_takes(smol_tokenizer, format):
    unit = {"enum": ["x7q", "celsius"]}
    schemas = {
        "weather": record(
            {"city": STRING, "unit": unit, "days": INTEGER, "note": STRING}, "city", "unit", "days"
        ),
        "a": record({"text": {"type": "string", "minLength": 400}}, "text"),
    }
    guide = compile_quietly(tools_of(schemas), smol_tokenizer, format=format)
    plain = written(format, [("weather", {"city": "", "unit": "celsius", "days": 0})])
    assert smallest_budget(guide, md.required()) <= len(encode(guide, plain)) + 1


def test_the_smallest_budget_is_the_true_minimum_on_a_small_catalog(tiny_tokenizer):
    schemas = {"get_file": record({"path": {"enum": ["xyz", "browser"]}, "tool": NULL}, "path")}
    guide = md.compile(tools_of(schemas), tiny_tokenizer)
    choice = md.required(**ONE)
    frontier, length = [guide.matcher(choice)], 0
    while not any(matcher.finished for matcher in frontier):
        reached = {}
        for matcher in frontier:
            for token in legal_tokens(matcher):
                fork = matcher.fork()
                fork.accept(token)
                reached[fork._state.tobytes()] = fork
        frontier, length = list(reached.values()), length + 1
    assert smallest_budget(guide, choice) == length


def test_the_cheapest_of_real_tools_is_found(data, qwen_tokenizer):
    tools = json.loads((data / "mcp" / "filesystem.json").read_text())
    guide = compile_quietly(tools, qwen_tokenizer)
    each = [smallest_budget(guide, md.specified(tool.name)) for tool in guide.tools]
    assert smallest_budget(guide, md.required()) == min(each) < max(each)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("choice", [md.auto(), md.none(), md.auto(max_thinking=2), md.required()], ids=repr)
def test_text_and_thinking(tiny_tokenizer, format, choice):
    guide = compile_quietly(tools_of(SCHEMAS), tiny_tokenizer, format=format)
    wishes = encode(guide, f"<think>so <thin it</think>\n\nWell {written(format, [('get', {})])}")
    least = smallest_budget(guide, choice) if choice.mode == "required" else 1
    for budget in range(least, least + 50, 7):
        assert_valid(guide, decode(guide, choice, budget, wishes)[0])


@pytest.mark.parametrize(
    "turn", ["Some <tool", "<think>hm", '<tool_call>\n{"name": "get_file", "arguments": {"path": "a']
)
def test_far_from_the_budget_plain_text_is_left_alone(smol_tokenizer, turn):
    guide = md.compile(tools_of(SCHEMAS), smol_tokenizer)
    matcher = guide.matcher(md.auto())
    finisher = Finisher(matcher, 200)
    assert all(map(finisher.accept, encode(guide, turn)))
    scores = masked(matcher, torch.rand(guide.vocab_size))
    before = scores.clone()
    finisher.restrict(scores)
    assert torch.equal(scores, before)


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_every_token_that_is_left_unchecked_fits(tiny_tokenizer, format):
    guide = compile_quietly(tools_of(EVERY_SCHEMA), tiny_tokenizer, format=format)
    wishes = encode(guide, "<think>a</thin</think>" + written(format, [("long", {"v": "xé\n" * 10})]))
    least = smallest_budget(guide, md.specified("long"))
    for budget in range(least + 24, least + 100, 15):
        matcher = guide.matcher(md.specified("long"))
        finisher = Finisher(matcher, budget)
        for token in wishes:
            finisher.restrict(scores := masked(matcher, torch.zeros(guide.vocab_size)))
            assert all(map(finisher.fits, scores.isfinite().nonzero().flatten().tolist()))
            if not finisher.accept(token):
                break


def test_a_ban_on_all_that_fits_is_overruled(tiny_tokenizer):
    guide = md.compile(tools_of(SCHEMAS), tiny_tokenizer)
    matcher = guide.matcher(md.auto())
    scores = masked(matcher, torch.zeros(guide.vocab_size))
    scores[list(guide.eos_token_ids)] = -torch.inf
    Finisher(matcher, 1).restrict(scores)
    assert int(scores.argmax()) in guide.eos_token_ids and scores.isfinite().sum() == 1


def test_a_refused_token_and_a_fork_change_nothing(tiny_tokenizer):
    guide = md.compile(tools_of(SCHEMAS), tiny_tokenizer)
    matcher = guide.matcher(md.auto())
    finisher, (call, letter) = Finisher(matcher, 2), encode(guide, "<tool_call>a")
    assert not finisher.accept(call) and matcher.part == "text"
    fork = finisher.fork()
    assert fork.accept(letter) and not fork.accept(letter) and fork.accept(guide.eos_token_ids[0])
    assert not matcher.finished and finisher.accept(letter)


@pytest.mark.parametrize("budget", [0, -1, 2.5, "9", True])
def test_bad_budgets(tiny_tokenizer, budget):
    with pytest.raises(md.BudgetError, match="number of new tokens"):
        md.compile([], tiny_tokenizer).processor(finish_within=budget)
