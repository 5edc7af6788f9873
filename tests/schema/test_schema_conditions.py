"""Conditions, key patterns, decimal steps and unique items, through the real mask and through `parse`."""

from fractions import Fraction
from itertools import product

import pytest
from support.schemas import (
    INTEGER,
    NULL,
    NUMBER,
    STRING,
    Case,
    as_argument,
    errors,
    gaps,
    guide_for,
    passes,
    record,
    ref,
    walked_calls,
)

import maskdecode as md
from maskdecode_kernels.machine.layout import MAX_SHAPES


def when(key, value, **outcomes):
    return {"if": {"properties": {key: {"const": value}}, "required": [key]}, **outcomes}


def needs(*keys):
    return {"required": list(keys)}


def closed(required=(), **properties):
    return {**record(required, **properties), "additionalProperties": False}


def list_of(items, **beside):
    return {"type": "array", "items": items, **beside}


def set_of(items, **beside):
    return list_of(items, uniqueItems=True, **beside)


EXACT = {
    "not a type": Case({"not": {"type": ["string", "null"]}}, [1, [], {}], ["a", None]),
    "not an integer": Case(
        {**NUMBER, "not": INTEGER}, [0.5, -1.999, 0.1 + 0.2, 2.5e-07], [1, 1.0, 1e22, 0.0]
    ),
    "not these strings": Case({**STRING, "not": {"enum": ["root", ""]}}, ["roo", "roots"], ["root", ""]),
    "not these numbers": Case({**NUMBER, "not": {"enum": [0, 2.5]}}, [-1, 0.1, 2.51], [0, -0.0, 2.5]),
    "not this multiple": Case({**INTEGER, "multipleOf": 5, "not": {"const": 10}}, [5, 100, -10], [10, 11]),
    "not true": Case({"not": {"const": True}}, [False, 1, None], [True]),
    "not this container": Case(
        {"not": {"enum": [[1], {"a": 1}]}}, [[], [1, 1], {"a": 1, "b": 1}], [[1], {"a": 1}]
    ),
    "not a range": Case({**INTEGER, "not": {"minimum": 1, "exclusiveMaximum": 9}}, [0, 9], [1, 8]),
    "not a pattern": Case(
        {**STRING, "maxLength": 5, "not": {"pattern": r"\.\."}}, ["a.b."], ["a..b", "abcdef"]
    ),
    "not a format": Case({**STRING, "not": {"format": "ipv4"}}, ["1.2.3"], ["1.2.3.4"]),
    "not nullable": Case({"not": {**STRING, "nullable": True}}, [1], ["a", None]),
    "not not": Case({"not": {"not": INTEGER}}, [1], ["a", 1.5]),
    "not both keys": Case(
        {**record(a=NULL, b=NULL), "not": needs("a", "b")}, [{}, {"b": None}], [{"b": None, "a": None}]
    ),
    "not a key that is not declared": Case({**record(a=NULL), "not": needs("b", "c")}, [{}], [{"b": 1}]),
    "not contains": Case({"type": "array", "not": {"contains": NULL}}, [[], [1]], [[1, None]]),
    "not in a key": Case({"propertyNames": {"not": {"pattern": "^_"}}}, [{"a_": 1}], [{"_a": 1}]),
    "not a recursive schema": Case(
        {"type": "object", "not": ref("chain")},
        [{"next": {"next": 1}}],
        [{}, {"next": {"next": {}}}],
        {"$defs": {"chain": record(next=ref("chain"))}},
    ),
    "if, then and else": Case(
        {
            **record(["country", "code"], country=STRING, code=STRING),
            **when("country", "US", then=record(code={"pattern": r"^\d{5}$"})),
            "else": record(code={"maxLength": 4}),
        },
        [{"code": "12345", "country": "US"}, {"country": "USA", "code": "ab"}],
        [{"code": "ab", "country": "US"}, {"code": "12345", "country": "U"}],
    ),
    "an absent key meets its if": Case(
        {**record(a=INTEGER, b=NULL), "if": record(a={"minimum": 5}), "then": needs("b")},
        [{"a": 4}, {"b": None}],
        [{}, {"a": 5}],
    ),
    "then declares its keys": Case(
        {**record(a=INTEGER), **when("a", 1, then=record("b", b=STRING))},
        [{"a": 2}, {"b": "", "a": 1}],
        [{"a": 1}, {"a": 1, "b": 1}, {"c": 1}],
    ),
    "if on a scalar": Case(
        {**INTEGER, "if": {"maximum": 9}, "then": {"multipleOf": 3}, "else": {"multipleOf": 10}},
        [9, 20],
        [8, 12],
    ),
    "dependentSchemas": Case(
        {**record(a=NULL, b=INTEGER), "dependentSchemas": {"a": record("b", b={"minimum": 1})}},
        [{"b": 0}, {"b": 1, "a": None}],
        [{"a": None}, {"b": 0, "a": None}],
    ),
    "oneOf of numbers": Case({"oneOf": [INTEGER, {**NUMBER, "minimum": 0}]}, [-1, 0.5], [1, 1.0, -0.5]),
    "oneOf of keys": Case(
        {**record(id=STRING, slug=STRING), "oneOf": [needs("id"), needs("slug")]},
        [{"id": ""}, {"slug": ""}],
        [{}, {"id": "", "slug": ""}],
    ),
    "oneOf of closed objects": Case(
        {"oneOf": [closed(a=NULL, b=NULL), closed(a=NULL, c=NULL)]},
        [{"a": None, "b": None}, {"c": None}],
        [{}, {"a": None}],
    ),
    "oneOf of lists": Case({"oneOf": [list_of(STRING), list_of(INTEGER)]}, [["a"], [1, 2]], [[], [1, "a"]]),
    "oneOf within a condition": Case(
        {**INTEGER, "not": {"oneOf": [{"minimum": 1}, {"maximum": 3}]}}, [1, 3], [0, 4]
    ),
    "a schema for each key pattern": Case(
        {"patternProperties": {"^s": STRING, "^n": INTEGER, "_$": {"maximum": 1}, "^x": False}},
        [{"s1": "", "n1": 5, "n_": 1, "other": [1]}],
        [{"s1": 1}, {"n": ""}, {"n_": 2}, {"_": 2}, {"x": 1}],
    ),
    "key patterns beside additionalProperties": Case(
        {**record(sa=True), "patternProperties": {"^s": STRING}, "additionalProperties": NULL},
        [{"sa": "", "sb": "", "t": None}],
        [{"sa": None}, {"sb": None}, {"t": ""}],
    ),
    "key patterns side by side": Case(
        {
            "anyOf": [
                {"patternProperties": {"^a": INTEGER}, "additionalProperties": NULL},
                {"patternProperties": {"b$": STRING}, "additionalProperties": INTEGER},
                {"propertyNames": {"maxLength": 2}, "additionalProperties": {"type": "array"}},
            ]
        },
        [{"ab": 1, "c": None}, {"ab": "", "c": 1}, {"ab": [], "c": []}],
        [{"ab": 1, "c": 1}, {"ab": "", "a": None}, {"abc": []}],
    ),
    "prices": Case(
        {**NUMBER, "multipleOf": 0.01, "minimum": 0}, [19.99, 0.07, 5, 1.1], [19.999, -0.01, 1e-07]
    ),
    "two decimal steps": Case({"allOf": [{"multipleOf": 0.25}, {"multipleOf": 0.1}]}, [1.5, 2], [0.25, 0.1]),
    "unique words": Case(set_of({"enum": ["a", "ab", "b"]}), [[], ["ab", "a", "b"]], [["a", "b", "a"]]),
    "unique scalars": Case(
        set_of({"enum": [1, True, "1", None]}), [[True, 1, "1", None]], [[1, 1.0], [None, None]]
    ),
    "unique small integers": Case(
        set_of({**INTEGER, "minimum": 0, "maximum": 6}, minItems=2), [[6, 0]], [[6], [1, 2, 1]]
    ),
    "unique beside a rival": Case(
        {"anyOf": [set_of({"enum": [1, 2, 3]}), list_of({"enum": [1, 2, 3]}, maxItems=2)]},
        [[1, 1], [3, 2, 1]],
        [[1, 1, 2], [1, 2, 1]],
    ),
    "unique in each list": Case(list_of(set_of({"type": "boolean"})), [[[True], [True]]], [[[True, True]]]),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact(name, tiny_tokenizer):
    case = EXACT[name]
    guide = guide_for(as_argument(case.schema, **case.beside), tiny_tokenizer, strict=True)
    values = case.valid + case.invalid
    assert [value for value in values if passes(guide, {"v": value})] == case.valid
    assert [value for value in values if not errors(guide, {"v": value})] == case.valid
    assert [call.errors for call in walked_calls(guide, "f", range(2))] == [[], []]


@pytest.mark.parametrize("name", ["if, then and else", "a schema for each key pattern", "oneOf of keys"])
def test_at_the_root_in_xml(name, tiny_tokenizer):
    case = EXACT[name]
    guide = guide_for(case.schema, tiny_tokenizer, format="qwen-xml")
    assert all(passes(guide, arguments) and not errors(guide, arguments) for arguments in case.valid)
    assert not passes(guide, case.invalid[1])


def tagged_conditions(count):
    fields = {f"field{n}": STRING for n in range(count)}
    conditions = [when("kind", n, then=needs(f"field{n}")) for n in range(count)]
    return {**record(["kind"], kind=INTEGER, **fields), "allOf": conditions}


def test_conditions_on_one_tag_do_not_multiply(tiny_tokenizer):
    guide = guide_for(tagged_conditions(30), tiny_tokenizer, strict=True)
    assert passes(guide, {"field29": "", "kind": 29})
    assert passes(guide, {"kind": 30})
    assert not passes(guide, {"field28": "", "kind": 29})


def test_keys_that_need_keys_do_not_multiply(tiny_tokenizer):
    conditions = [{"if": needs(f"a{n}"), "then": needs(f"b{n}")} for n in range(30)]
    guide = guide_for({"allOf": conditions}, tiny_tokenizer, strict=True)
    assert passes(guide, {"a29": 1, "b29": 1, "b0": 1})
    assert not passes(guide, {"a29": 1, "b28": 1})


def test_conditions_past_the_limit_are_listed_and_the_first_ones_hold(tiny_tokenizer):
    conditions = [when(f"a{n}", 1, then=needs(f"b{n}")) for n in range(12)]
    guide = guide_for({"allOf": conditions}, tiny_tokenizer)
    assert set(gaps(guide)) == {(f"/allOf/{n}", "if") for n in range(5, 12)}
    assert not passes(guide, {"a4": 1})
    assert passes(guide, {"a11": 1})
    assert errors(guide, {"a11": 1})


@pytest.mark.parametrize("step", [0.01, 0.05, 0.125, 0.3, 1.5])
def test_every_multiple_of_a_decimal_step_and_no_other(step, tiny_tokenizer):
    guide = guide_for(as_argument({"multipleOf": step, "minimum": -0.3, "maximum": 3}), tiny_tokenizer)
    for text in (f"{thousandths / 1000:.3f}" for thousandths in range(-375, 3200, 25)):
        valid = Fraction(text) % Fraction(str(step)) == 0 and -0.3 <= float(text) <= 3
        assert passes(guide, f'{{"v": {text}}}') == valid, text


def test_a_decimal_multiple_has_no_more_digits_than_a_double_keeps(tiny_tokenizer):
    guide = guide_for(as_argument({"multipleOf": 0.03}), tiny_tokenizer)
    assert passes(guide, '{"v": 3000000000000.03}')
    assert not passes(guide, '{"v": 300000000000000.03}')


def test_unique_items_leave_no_dead_end(tiny_tokenizer):
    words = ["a", "ab", "abc"]
    guide = guide_for(as_argument(set_of({"enum": words})), tiny_tokenizer)
    for items in product(words, repeat=3):
        assert passes(guide, {"v": list(items)}) == (len(set(items)) == 3)
    assert all(not call.errors for call in walked_calls(guide, "f", range(10)))


@pytest.mark.parametrize("count", [MAX_SHAPES, MAX_SHAPES + 1])
def test_the_longest_list_of_unique_items(count, tiny_tokenizer):
    guide = guide_for(as_argument(set_of({"enum": list(range(count))})), tiny_tokenizer)
    assert passes(guide, {"v": list(range(count))})
    is_listed = gaps(guide) == [("/properties/v", "uniqueItems")]
    assert is_listed == passes(guide, {"v": [count - 1] * 2}) == (count > MAX_SHAPES)


def test_unique_items_beside_a_tuple_are_listed(tiny_tokenizer):
    schema = {"anyOf": [set_of({"enum": [1, 2]}), {"prefixItems": [STRING], "minItems": 1}]}
    guide = guide_for(as_argument(schema), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", "uniqueItems")]
    assert errors(guide, {"v": [1, 1]})


def test_parse_finds_repeats_by_json_equality(tiny_tokenizer):
    guide = guide_for(as_argument({"uniqueItems": True}), tiny_tokenizer)
    assert errors(guide, {"v": [{"n": n} for n in range(5_000)] + [[1], [True], 1, True, [], {}]}) == []
    assert errors(guide, {"v": [{"a": 1, "b": [2]}, 0, {"b": [2.0], "a": 1}]})


def test_key_patterns_past_the_limit_are_listed(tiny_tokenizer):
    patterns = {letter: {"maximum": n} for n, letter in enumerate("abcdefg")}
    guide = guide_for({"patternProperties": patterns}, tiny_tokenizer)
    assert gaps(guide) == [("", "patternProperties")]
    assert not passes(guide, {"a": 1})
    assert passes(guide, {"g": 7})
    assert errors(guide, {"g": 7})


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "not": {"$ref": "#"}},
        {"if": {"allOf": [{"$ref": "#"}]}, "then": needs("a")},
        {"dependentSchemas": {"a": {"$ref": "#"}}},
    ],
)
def test_a_cycle_through_a_condition_is_refused(parameters, tiny_tokenizer):
    with pytest.raises(md.LimitError, match="reference cycle"):
        guide_for(parameters, tiny_tokenizer)


def test_a_cycle_that_only_parse_meets_is_an_error_at_any_stack_depth(tiny_tokenizer):
    loop = {"type": "object", "not": ref("loop")}
    guide = guide_for(as_argument({"contains": ref("loop")}, **{"$defs": {"loop": loop}}), tiny_tokenizer)

    def at_depth(depth):
        return at_depth(depth - 1) if depth else errors(guide, {"v": [{}]})

    assert all("could not be checked" in at_depth(depth)[0] for depth in range(12))
