"""Values for one turn: the mask is that of a tool whose schema said so, and nothing else changes."""

import enum
import pickle
import random
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from support.samples import INTEGER, STRING, array, record, tools_of
from support.walks import accepts, encode, mask_row, random_walk

import maskdecode as md
from maskdecode.compiler import fragments
from maskdecode.runtime import engine

EDIT = record({"path": STRING, "line": INTEGER}, "path")
SCHEMAS = {
    "click": record({"id": STRING, "times": INTEGER}, "id"),
    "hover": record({"id": STRING}, "id"),
    "wait": record({"seconds": INTEGER}),
    "refund": record({"amount": {"type": "number", "minimum": 0, "maximum": 100}}, "amount"),
    "read": record({"paths": array(STRING), "a/b": {"type": ["string", "null"]}}, "paths"),
    "edit": record({"edits": array({"$ref": "#/$defs/edit"}), "last": {"$ref": "#/$defs/edit"}})
    | {"$defs": {"edit": EDIT}},
    "fetch": record({"headers": {"type": "object"}, "anything": {}}),
    "tree": record({"label": STRING, "child": {"$ref": "#"}}),
    "either": {"anyOf": [record({"id": INTEGER}, "id"), record({"name": STRING}, "name")]},
}


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS), tiny_tokenizer)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "values", "passing", "masked"),
    [
        ("click", {"id": ["a", "ab"]}, ['{"id": "a"}', '{"times": 7, "id": "ab"}'], ['{"id": "b"}', "{}"]),
        ("click", {"times": []}, ['{"id": "x"}'], ['{"id": "x", "times": 1}']),
        ("click", {"times": range(1, 3)}, ['{"id": "", "times": 2}'], ['{"id": "", "times": 3}']),
        ("click", {"id": {"pattern": "^e[0-9]$"}}, ['{"id": "e4"}'], ['{"id": "e44"}', '{"id": 4}']),
        ("click", {"id": {"not": {"enum": ["x"]}}}, ['{"id": "xy"}'], ['{"id": "x"}']),
        (
            "refund",
            {"amount": {"maximum": 80.5}},
            ['{"amount": 80.5}'],
            ['{"amount": 80.6}', '{"amount": -1}'],
        ),
        ("refund", {"amount": {"maximum": 500}}, ['{"amount": 100}'], ['{"amount": 250}']),
        ("refund", {"amount": [5, 7.25]}, ['{"amount": 5.0}', '{"amount": 7.25}'], ['{"amount": 7}']),
        ("read", {"paths": ["a", "b"]}, ['{"paths": ["b", "a"]}', '{"paths": []}'], ['{"paths": ["c"]}']),
        ("read", {"paths": {"maxItems": 1}}, ['{"paths": ["c"]}'], ['{"paths": ["c", "d"]}']),
        ("read", {"/paths/0": ["a"]}, ['{"paths": ["a", "z"]}'], ['{"paths": ["z", "a"]}']),
        ("read", {"/a~1b": ["x", None]}, ['{"paths": [], "a/b": null}'], ['{"paths": [], "a/b": "y"}']),
        (
            "edit",
            {"/edits/*/path": ["a"]},
            ['{"edits": [{"path": "a", "line": 1}], "last": {"path": "z"}}'],
            ['{"edits": [{"path": "a"}, {"path": "z"}]}', '{"edits": [{"path": "a", "other": 1}]}'],
        ),
        (
            "edit",
            {"last": [{"path": "a"}]},
            ['{"last": {"path": "a"}}'],
            ['{"last": {"path": "a", "line": 1}}'],
        ),
        (
            "fetch",
            {"/headers/accept": ["x"]},
            ['{"headers": {"accept": "x", "b": 1}}'],
            ['{"headers": {"accept": 1}}'],
        ),
        ("fetch", {"anything": [1, [2]]}, ['{"anything": [2]}'], ['{"anything": [1]}', '{"anything": true}']),
        ("tree", {"label": ["a"]}, ['{"label": "a", "child": {"label": "b"}}'], ['{"label": "b"}']),
        ("either", {"id": []}, ['{"name": "x"}'], ['{"id": 1}']),
    ],
)
def test_values_narrow_one_argument(guide, name, values, passing, masked):
    choice = md.required(values={name: values})
    for arguments in [*passing, *masked]:
        assert accepts(guide, choice, call(name, arguments)) == (arguments in passing), arguments
        assert (guide.parse(call(name, arguments), choice).calls[0].errors == []) == (arguments in passing)
    assert accepts(guide, choice, call("wait", '{"seconds": 3}'))


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
def test_the_masks_are_those_of_a_catalog_that_lists_the_values(tiny_tokenizer, format):
    guide, rng = md.compile(tools_of(SCHEMAS), tiny_tokenizer, format=format), random.Random(0)
    for _ in range(12):  # in turn, so that a stale cache would show
        ids = rng.sample(["a", "ab", "é", "5", 'q"', ""], 2)
        listed = SCHEMAS | {"click": record({"id": STRING | {"enum": ids}, "times": INTEGER}, "id")}
        reference, plain = (
            md.compile(tools_of(listed), tiny_tokenizer, format=format),
            md.specified("click", "hover"),
        )
        matchers = reference.matcher(plain), guide.matcher(replace(plain, values={"click": {"id": ids}}))
        for token in random_walk(reference, plain, rng):
            expected, actual = (mask_row(matcher, guide.vocab_size) for matcher in matchers)
            assert (expected == actual).all() and all(matcher.accept(token) for matcher in matchers)


def test_a_bound_holds_for_a_number_that_may_be_quoted(tiny_tokenizer):
    def pay(amount: Decimal, tip: int | str = 0): ...

    guide = md.compile([pay], tiny_tokenizer, strict=True)
    choice = md.required(values={"pay": {"amount": {"maximum": 80}, "tip": {"maximum": 5}}})
    passing = ['{"amount": 79.5}', '{"amount": 1, "tip": "none"}']
    for arguments in [*passing, '{"amount": 250}', '{"amount": "250"}', '{"amount": 1, "tip": "9"}']:
        assert accepts(guide, choice, call("pay", arguments)) == (arguments in passing)
        assert (guide.parse(call("pay", arguments), choice).calls[0].errors == []) == (arguments in passing)


def test_a_pattern_narrows_each_tool_that_has_the_argument(guide):
    choice = md.required(values={"*": {"id": {"maxLength": 1}}, "click": {"id": ["a", "bb"]}})
    found = [
        accepts(guide, choice, call(n, f'{{"id": "{v}"}}'))
        for n in ("click", "hover")
        for v in ("a", "bb", "c")
    ]
    assert found == [True, False, False, True, False, True]


def test_a_tool_with_nothing_left_for_a_required_argument_is_not_offered(guide):
    values = {"click": {"id": []}}
    assert guide.allowed(md.specified("click", "hover", values=values)) == ("hover",)
    assert guide.prefill(md.specified("click", "hover", values=values)).text.endswith('"hover')
    assert guide.allowed(md.auto("click", values=values)) == ()
    assert not accepts(guide, md.auto(values=values), call("click", '{"id": "a"}'))


def test_values_change_no_token_of_the_prompt_and_compile_no_other_tool(guide, monkeypatch):
    names, normalise = [], fragments.normalise
    monkeypatch.setattr(
        fragments, "normalise", lambda *given, **more: names.append(given[0]) or normalise(*given, **more)
    )
    asked = [{"role": "user", "content": "Go."}]
    assert guide.prompt(asked, md.auto(values={"click": {"id": ["new"]}})) == guide.prompt(asked, md.auto())
    assert names == ["click"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"clik": {"id": ["a"]}}, "Did you mean 'click'"),
        ({"click": {"idd": ["a"]}}, "'click' has no argument 'idd'. Did you mean 'id'"),
        ({"*": {"amout": [1]}}, "'refund' has no argument 'amout'. Did you mean 'amount'"),
        (
            {"edit": {"/edits/path": ["a"]}},
            r"no argument '/edits/path'. For every item of an array, write \*",
        ),
        ({"click": {"id": ["a", 5]}}, "'id' of 'click' hold 5, which the tool's own schema refuses"),
        ({"click": {"times": [True]}}, "hold True"),
        ({"refund": {"amount": [250]}}, "'amount' of 'refund' hold 250"),
        ({"refund": {"amount": [float("nan")]}}, "hold nan"),
        ({"read": {"paths": [["a"]]}}, "list the values of its items"),
        ({"click": {"id": "a"}}, "Pass a list of them, even of one"),
        ({"click": {"id": [object()]}}, "not JSON"),
        ({"refund": {"amount": {"maximun": 5}}}, "'maximun' is no keyword. Did you mean 'maximum'"),
        ({"read": {"paths": {"items": {"patern": "^a"}}}}, "'patern' is no keyword. Did you mean 'pattern'"),
        ({"read": {"paths": {"pattern": "^a"}}}, "'paths' of 'read' would narrow nothing.*items of an array"),
        ({"click": {"id": {"maximum": 3}}}, "'id' of 'click' would narrow nothing: 'maximum' limits numbers"),
        ({"refund": {"amount": {"maximum": "5"}}}, "malformed"),
        ({"click": ["a"]}, "Write values="),
        (
            {"click": {"id": []}, "refund": {"amount": {"minimum": 101}}},
            "nothing is left for 'id' of 'click'",
        ),
    ],
)
def test_bad_values_are_refused_before_decoding(guide, values, message):
    with pytest.raises(md.ChoiceError, match=message):
        guide.processor(md.specified("click", "refund", values=values))


def test_keywords_that_the_mask_lacks_count_too(tiny_tokenizer, guide):
    doubled = {"pattern": r"(.)\1"}
    with pytest.warns(md.MaskdecodeWarning):
        loose = md.compile(tools_of({"f": record({"s": STRING | doubled})}), tiny_tokenizer)
    with pytest.raises(md.ChoiceError, match="hold 'ab'"):
        loose.allowed(md.auto(values={"f": {"s": ["aa", "ab"]}}))
    choice = md.auto(values={"click": {"id": doubled}})
    with pytest.warns(md.MaskdecodeWarning, match="cannot enforce 'pattern'"):
        assert guide.parse(call("click", '{"id": "ab"}'), choice).calls[0].errors
    with pytest.raises(md.SchemaError, match="strict=True"):
        md.compile(tools_of(SCHEMAS), tiny_tokenizer, strict=True).matcher(choice)


def test_a_choice_keeps_a_frozen_copy_of_its_values():
    ids = ["a"]
    choice = md.auto(values={"click": {"id": ids}})
    ids.append("b")
    choice.values["click"]["id"].append("c")
    assert choice.values == {"click": {"id": ["a"]}} and pickle.loads(pickle.dumps(choice)) == choice
    assert len({md.auto(values={"f": {"a": [value]}}) for value in (1, True, 1)}) == 2
    given = [Path("a"), np.int64(1), enum.Enum("Side", {"LEFT": "left"}).LEFT]
    assert md.auto(values={"f": {"a": given, "b": np.arange(2)}}).values == {
        "f": {"a": ["a", 1, "left"], "b": [0, 1]}
    }


def test_an_engine_keeps_a_bounded_number_of_tables(tiny_tokenizer, monkeypatch):
    monkeypatch.setattr(engine, "KEPT_BYTES", 200_000)
    guide = md.compile(tools_of(SCHEMAS), tiny_tokenizer)
    first = guide.matcher(md.specified("click", values={"click": {"id": ["first"]}}))
    for turn in range(50):
        guide.matcher(md.specified("click", values={"click": {"id": [str(turn)]}}))
    assert 0 < guide.engine._starts.size <= 200_000
    assert all(map(first.accept, encode(guide, call("click", '{"id": "first"}'))))


def test_each_row_of_a_batch_has_its_own_values(guide):
    wide = {"properties": {f"k{number}": INTEGER for number in range(70)}}  # for which the batch must grow
    choices = [md.specified("click", values={"click": {"id": [word]}}) for word in ("left", "right")]
    later = md.specified("fetch", values={"fetch": {"headers": wide}})
    turns = [
        call("click", '{"id": "left"}'),
        call("click", '{"id": "right"}'),
        call("fetch", '{"headers": {"k69": 1}}'),
    ]
    turns = [encode(guide, turn) for turn in turns]
    batch, matchers = guide.batch([*choices, md.none()], history=2), [*map(guide.matcher, [*choices, later])]
    for place in range(min(map(len, turns))):
        if place == 9:
            batch.reset(2, later, output=turns[2][:place])
        logits = np.zeros((3, guide.vocab_size), np.float32)
        batch.step(logits, [turn[place] for turn in turns])
        for row, (matcher, turn) in enumerate(zip(matchers, turns, strict=True)):
            assert matcher.accept(turn[place])
            mask = np.packbits(np.isfinite(logits[row]), bitorder="little").tobytes()
            assert (row == 2 and place < 9) or mask_row(matcher, guide.vocab_size).tobytes().startswith(mask)


def test_the_rows_of_a_batch_may_follow_different_guides(guide, tiny_tokenizer):
    many = md.compile([{"name": f"tool_{number}"} for number in range(70)], tiny_tokenizer)
    batch, turns = guide.batch([md.required()] * 2), [call("wait", "{}"), call("tool_69", "{}")]
    batch.reset(1, guide=many)
    for order, failed in ((turns, False), (turns[::-1], True)):
        for row, turn in enumerate(order):
            batch.reset(row)
            for token in encode(guide, turn):
                batch.step(np.zeros((1, guide.vocab_size), np.float32), [token], rows=[row])
        assert batch.failed.tolist() == [failed] * 2
    with pytest.raises(md.MaskError, match="Make another batch"):
        batch.reset(0, guide=md.compile([], tiny_tokenizer, vocab_size=500))


def test_parse_holds_a_turn_to_its_choice(guide):
    twice = call("wait", "{}") + "\n" + call("wait", "{}")
    assert [bool(each.errors) for each in guide.parse(twice, md.auto(max_calls=1)).calls] == [False, True]
    assert "may not be called" in guide.parse(twice, md.auto("click")).calls[0].errors[0]
    assert guide.parse("Hello.", "required").errors and not guide.parse("Hello.", "auto").errors
    stream = guide.stream(choice=md.auto(values={"wait": {"seconds": [1]}}))
    stream.feed([*encode(guide, call("wait", '{"seconds": 2}')), guide.eos_token_ids[0]])
    assert stream.reply.calls[0].errors == ["/seconds: 2 is not one of [1]"]
