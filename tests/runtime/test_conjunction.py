"""`a & b` allows exactly the turns that both choices allow."""

import pickle
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement

import pytest
from pydantic import BaseModel, field_validator
from support.samples import INTEGER, STRING, array, record, tools_of
from support.walks import accepts

import maskdecode as md
from maskdecode.spec.choice import steerable

SCHEMAS = {
    "read_file": record({"path": STRING}, "path"),
    "read_all": record({"paths": array(STRING)}, "paths"),
    "write_file": record({"path": STRING}, "path"),
    "pay": record({"amount": INTEGER}, "amount"),
}


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TURNS = [
    *("Hello.", "3", "7", "[]"),
    *(call(name, f'{{"path": "{path}"}}') for name in ("read_file", "write_file") for path in ("a", "n/b")),
    *(call("read_all", f'{{"paths": {paths}}}') for paths in ('["a"]', '["n/b"]', '["a", "n/b"]')),
    *(call("pay", f'{{"amount": {amount}}}') for amount in (1, 5, 9)),
    call("pay", '{"amount": 5}') + "\n" + call("pay", '{"amount": 5}'),
]
CHOICES = [
    md.auto(),
    md.required(),
    md.none(),
    md.auto("read_*", "pay", max_calls=2),
    md.auto(exclude="read_*", max_calls=1),
    md.specified("*_file"),
    md.specified("pay", values={"pay": {"amount": [1, 5]}}),
    md.auto(values={"pay": {"amount": {"minimum": 4}}, "*_file": {"path": ["a", "n/b"]}}),
    md.auto(values={"pay": {"amount": [9]}, "read_all": {"paths": ["a", "n/b"]}}),
    md.required(values={"*_file": {"path": md.under("n")}, "read_all": {"paths": md.under("n")}}),
    md.answer(int),
    md.auto("write_file", answer={"type": "integer", "maximum": 5}),
    md.answer(list[int]),
]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS), tiny_tokenizer)


@cache
def turns_of(guide, choice):
    return {turn for turn in TURNS if accepts(guide, choice, turn)}


@pytest.mark.parametrize(("a", "b"), list(combinations_with_replacement(CHOICES, 2)), ids=repr)
def test_it_allows_what_both_allow(guide, a, b):
    common = turns_of(guide, a) & turns_of(guide, b)
    for first, second in ((a, b), (b, a)):
        if common:
            assert turns_of(guide, first & second) == common
        else:
            with pytest.raises(md.ChoiceError):
                guide.matcher(first & second)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (md.required(), md.none()),
        (md.required(), md.answer(int)),
        (md.specified("a"), md.auto("b")),
        (md.specified("read_*"), md.auto("write_*", "pay")),
        (md.specified("*_file"), md.auto("*_folder")),
        (md.specified("a"), md.auto(exclude="a")),
    ],
)
def test_what_no_catalog_could_satisfy_is_refused_at_once(a, b):
    with pytest.raises(md.ChoiceError, match="nothing in common"):
        a & b


def test_the_catalog_shows_the_rest(guide):
    with pytest.raises(md.ChoiceError, match="no tool in common"):
        guide.allowed(md.specified("write_*") & md.auto("*_all"))
    with pytest.raises(md.ChoiceError, match="Did you mean 'pay'"):
        guide.allowed(md.auto("read_file", "pya") & md.auto("read_file"))


def test_limits_are_the_least():
    both = md.auto(max_calls=2, max_thinking=0) & md.auto(max_calls=3, max_thinking=9) & md.auto()
    assert both == md.auto(max_calls=2, max_thinking=0)


@pytest.mark.parametrize(
    ("a", "b", "steered"),
    [
        (True, True, list(SCHEMAS)),
        (True, False, []),
        (["pay"], False, []),
        (True, ["pay"], ["pay"]),
        (["read_*"], ["*_file"], ["read_file"]),
        (["read_*"], ["pay"], []),
    ],
)
def test_only_what_both_steer_is_steered(guide, a, b, steered):
    indices = guide.engine.program.indices
    for choice in (md.auto(steer=a) & md.auto(steer=b), md.auto(steer=b) & md.auto(steer=a)):
        assert steerable(choice, indices) == {indices[name] for name in steered}


def test_the_result_is_a_choice_like_any_other(guide):
    a = md.specified("read_*", "pay", values={"read_file": {"path": ["a", "n/b"]}})
    b = md.auto("*_file", values={"read_file": {"path": md.under("n")}})
    both = a & b
    assert both == both & a == pickle.loads(pickle.dumps(both)) and hash(both) == hash(a & b)
    assert repr(both) == (
        "specified('*_file' & ('read_*' | 'pay'), values={'read_file': {'path': ['a', 'n/b'] & under('n')}})"
    )
    assert replace(both, values=dict(both.values)) == both
    assert turns_of(guide, replace(both, mode="auto")) == turns_of(guide, both) | set(TURNS[:4])
    assert guide.allowed(replace(both, names=["pay"])) == ("pay",)


class Place(BaseModel):
    name: str


class Trip(BaseModel):
    to: Place


class Short(BaseModel):
    to: Place

    @field_validator("to")
    @classmethod
    def is_near(cls, place):
        assert place.name != "Rio"
        return place


def test_each_answer_keeps_its_references_and_its_validators(guide):
    capital = {"properties": {"name": {"type": "string", "pattern": "^[A-Z]"}}}
    schema = {"properties": {"to": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": capital}}
    choice = md.answer(schema) & md.answer(Trip) & md.auto(answer=Short)
    assert pickle.loads(pickle.dumps(choice)) == choice
    assert accepts(guide, choice, '{"to": {"name": "Oslo"}}')
    assert not accepts(guide, choice, '{"to": {"name": "oslo"}}')
    assert not accepts(guide, choice, '{"to": {}}')
    assert guide.parse('{"to": {"name": "Oslo"}}', choice).value == Trip(to=Place(name="Oslo"))
    assert guide.parse('{"to": {"name": "Rio"}}', choice).errors
