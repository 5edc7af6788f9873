"""Each enforced keyword and each dialect, through the real mask and through `parse`."""

import copy

import pytest
from support.schemas import (
    INTEGER,
    STRING,
    Case,
    as_argument,
    errors,
    gaps,
    guide_for,
    parsed,
    passes,
    record,
    ref,
    walked_calls,
)

import maskdecode as md

DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"


def pet(kind, **properties):
    return record(["kind", *properties], kind={"const": kind}, **properties)


TREE = record(["value"], value=INTEGER, children={"type": "array", "items": ref("tree")})

ENFORCED = {
    "type list": Case({"type": ["string", "null"]}, ["a", None], [1, True, []]),
    "boolean schemas": Case(record(a=True, b=False, c={"not": {}}), [{"a": [1]}], [{"b": 1}, {"c": None}]),
    "true is not 1": Case({"enum": [1, False, "1"]}, [1, 1.0, False, "1"], [True, 0]),
    "enum under its siblings": Case(
        {"enum": ["a", "abc", "b", 3, 4, 8], "maxLength": 1, "pattern": "a", "multipleOf": 2, "maximum": 5},
        ["a", 4],
        ["abc", "b", 3, 8],
    ),
    "const beside enum": Case({"const": 2, "enum": [1, 2]}, [2], [1]),
    "const null": Case({"const": None}, [None], [0]),
    "listed containers": Case(
        {"enum": [{"a": [1, None], "b": {}}, [], "x"]},
        [{"b": {}, "a": [1, None]}, [], "x"],
        [{"a": [1, None]}, {"a": [1], "b": {}}, {"a": [1, None], "b": {"c": 1}}, [1], {}],
    ),
    "large integer bounds": Case(
        {"type": "integer", "minimum": 2**64 + 1, "exclusiveMaximum": 10**30},
        [2**64 + 1, 10**30 - 1],
        [2**64, 10**30],
    ),
    "decimal bounds": Case(
        {"type": "number", "exclusiveMinimum": 0.1, "maximum": 2}, [0.11, 2, 2.0], [0.1, 2.01, -1, 1e-7]
    ),
    "the tightest bound wins": Case(
        {"allOf": [{"minimum": 1}, {"exclusiveMinimum": 1}, {"maximum": 9}], "maximum": 3}, [2, 3], [1, 4]
    ),
    "multiples": Case({"allOf": [{"multipleOf": 4}, {"multipleOf": 6}]}, [0, -12, 24.0, "x"], [6, 8, 12.5]),
    "multiples of one": Case({"type": "number", "multipleOf": 1, "maximum": 5}, [3, 3.0], [3.5, 6.0]),
    "a fractional step on integers": Case({"type": "integer", "multipleOf": 1.5}, [3, 6], [1, 4]),
    "lengths in characters": Case(
        {"type": "string", "minLength": 2, "maxLength": 3}, ['a"b', "🦉🦉🦉", "\n\n"], ["🦉", "abcd"]
    ),
    "a pattern is unanchored": Case({"pattern": "b+c"}, ['a"bbc\n', 1], ["cb"]),
    "a pattern is ECMAScript": Case({"pattern": r"^\d+$"}, ["12"], ["١٢", "12\n"]),
    "a pattern beside a length": Case(
        {"pattern": "^(ab)*$", "minLength": 3, "maxLength": 5}, ["abab"], ["ab"]
    ),
    "a format beside a pattern": Case(
        {"format": "date", "pattern": "^2024"}, ["2024-02-29"], ["2023-02-28", "2024-02-30"]
    ),
    "an unknown format": Case({"type": "string", "format": "path"}, ["?"], [1]),
    "item counts": Case(
        {"items": INTEGER, "minItems": 1, "maxItems": 2}, [[1], [1, 2]], [[], [1, 2, 3], ["a"]]
    ),
    "prefixItems": Case(
        {"prefixItems": [STRING, INTEGER], "items": False}, [[], ["a"], ["a", 1]], [[1], ["a", 1, 2]]
    ),
    "an impossible item ends the array": Case({"prefixItems": [True, False, True]}, [[1]], [[1, 2]]),
    "counts past 32 bits": Case(
        {"type": ["string", "array"], "maxLength": 2**53, "minItems": 2**40}, ["abc"], [[], [1]]
    ),
    "keys in any order": Case(record("a", a=STRING, b=INTEGER), [{"b": 1, "a": ""}], [{"b": 1}]),
    "undeclared keys are refused": Case(record(a=STRING), [{}], [{"b": 1}]),
    "an object that declares none is open": Case(record(), [{"a": [1, {"b": None}]}], [[]]),
    "additionalProperties as a schema": Case(
        {**record(a=STRING), "additionalProperties": INTEGER}, [{"ab": 1, "a": ""}], [{"a": 1}, {"b": ""}]
    ),
    "required but not declared": Case(record("b", a=STRING), [{"b": [1]}], [{"a": ""}, {"b": 1, "c": 1}]),
    "property counts": Case(
        {"minProperties": 1, "maxProperties": 2}, [{"a": 1}, {"a": 1, "b": 2}], [{}, {"a": 1, "b": 2, "c": 3}]
    ),
    "a count that needs undeclared keys": Case(
        {**record(a=STRING), "minProperties": 2}, [{"a": "", "b": 1}], [{}]
    ),
    "a full object takes no optional key": Case(
        {**record("a", a=STRING, b=STRING), "maxProperties": 1},
        [{"a": ""}],
        [{"b": ""}, {"a": "", "b": ""}],
        unsatisfiable=["/properties/b"],
    ),
    "propertyNames by pattern": Case(
        {"propertyNames": {"pattern": "^x", "maxLength": 3}, "properties": {"a": True}},
        [{"x1": 1}],
        [{"a": 1}, {"x123": 1}],
        unsatisfiable=["/properties/a"],
    ),
    "propertyNames listed": Case(
        {"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER, "minProperties": 2},
        [{"b": 1, "a": 2}],
        [{"a": 1}, {"a": 1, "c": 2}],
    ),
    "propertyNames as a union": Case(
        {"propertyNames": {"anyOf": [{"const": "long"}, {"maxLength": 1}]}},
        [{"long": 1, "é": 2}],
        [{"ab": 1}],
    ),
    "patternProperties that fence the keys": Case(
        {**record(a=STRING, x1={"minimum": 1}), "patternProperties": {"^x": INTEGER}},
        [{"a": "", "xy": 0, "x1": 1}],
        [{"xy": ""}, {"x1": ""}, {"x1": 0}, {"y": 1}],
    ),
    "dependentRequired": Case(
        {**record(a=True, b=True), "dependentRequired": {"a": ["b"], "b": ["c"]}},
        [{}, {"c": 1}, {"a": 1, "c": 1, "b": 1}],
        [{"a": 1, "b": 1}, {"b": 1}],
    ),
    "a key that needs an impossible one": Case(
        {**record(a=True, b=False), "dependentRequired": {"a": ["b"]}},
        [{}],
        [{"a": 1}],
        unsatisfiable=["/properties/a"],
    ),
    "dependentRequired beside a count": Case(
        {**record(a=True, b=True, c=True), "dependentRequired": {"a": ["b"]}, "maxProperties": 2},
        [{"a": 1, "b": 1}, {"c": 1, "b": 1}],
        [{"c": 1, "a": 1}, {"a": 1}],
    ),
    "several hundred keys": Case(
        record(["k0", "k399"], **{f"k{n}": INTEGER for n in range(400)}),
        [{"k399": 1, "k64": 2, "k0": 3}],
        [{"k0": 1}, {"k0": 1, "k399": 1, "k400": 1}],
    ),
    "allOf pools the declared keys": Case(
        {"allOf": [record("a", a=STRING), record(b=INTEGER)]},
        [{"b": 1, "a": ""}],
        [{"b": 1}, {"a": "", "c": 1}],
    ),
    "allOf keeps each additionalProperties": Case(
        {"allOf": [{**record(a=STRING), "additionalProperties": False}, record(b=True)]},
        [{"a": ""}],
        [{"b": 1}],
        unsatisfiable=["/allOf/1/properties/b"],
    ),
    "keywords beside anyOf": Case(
        {**record(id=STRING, slug=STRING), "anyOf": [{"required": ["id"]}, {"required": ["slug"]}]},
        [{"slug": "x"}, {"id": "", "slug": ""}],
        [{}, 17, {"id": 4}],
    ),
    "overlapping anyOf": Case(
        {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "string", "pattern": "z$"}]},
        ["a", "abz"],
        ["ab"],
    ),
    "a tag in any position": Case(
        {"oneOf": [pet("cat", age=INTEGER), pet("dog", age=STRING)]},
        [{"age": 1, "kind": "cat"}, {"kind": "dog", "age": "1"}],
        [{"age": 1, "kind": "dog"}, {"age": 1}],
    ),
    "oneOf apart by range": Case(
        {"type": "number", "oneOf": [{"exclusiveMaximum": 0}, {"minimum": 0, "maximum": 1}]}, [-1, 0], [2]
    ),
    "oneOf apart by keys": Case(
        {"oneOf": [record("a", a=STRING), record("b", b=STRING)]},
        [{"a": ""}, {"b": ""}],
        [{"a": "", "b": ""}],
    ),
    "oneOf apart further down": Case(
        {"oneOf": [record("a", a=pet("cat")), record("a", a=pet("dog"))]},
        [{"a": {"kind": "dog"}}],
        [{"a": {}}],
    ),
    "recursion": Case(
        ref("tree"),
        [{"children": [{"value": 2, "children": [{"value": 3}]}], "value": 1}],
        [{"value": 1, "children": [{"children": []}]}],
        {"$defs": {"tree": TREE}},
    ),
    "recursion through the root": Case({"type": "array", "items": {"$ref": "#"}}, [[{"v": []}]], [[{}]]),
    "recursion with no way out is not offered": Case(
        record(a=ref("loop")),
        [{}],
        [{"a": {}}],
        {"$defs": {"loop": record("a", a=ref("loop"))}},
        unsatisfiable=["/properties/a"],
    ),
    "escaped pointers": Case(
        {"prefixItems": [ref("a~1b~0"), ref("c%25%20d"), {"$ref": "#/properties/v/prefixItems/0"}]},
        [["", 1, ""]],
        [[1], ["", ""], ["", 1, 1]],
        {"$defs": {"a/b~": STRING, "c% d": INTEGER}},
    ),
    "$id and $anchor": Case(
        {"prefixItems": [{"$ref": "inner.json"}, {"$ref": "#whole"}]},
        [["", 1]],
        [[1], ["", ""]],
        {
            "$defs": {
                "x": {"$anchor": "whole", **INTEGER},
                "inner": {"$id": "inner.json", **ref("x"), "$defs": {"x": STRING}},
            }
        },
    ),
    "keywords beside $ref": Case({**ref("n"), "minimum": 2}, [2], [1, ""], {"$defs": {"n": INTEGER}}),
    "draft 7 hides keywords beside $ref": Case(
        {"$ref": "#/definitions/n", "minimum": 2},
        [1],
        [""],
        {"$schema": DRAFT_7, "definitions": {"n": INTEGER}},
    ),
    "draft 4 exclusive flags": Case(
        {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
        [2, 3],
        [1, 4],
        {"$schema": DRAFT_4},
    ),
    "items as a list": Case({"items": [STRING], "additionalItems": INTEGER}, [["a", 1]], [[1], ["a", "b"]]),
    "dependencies": Case({"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    "draft 3 required": Case(
        record(a={**STRING, "required": True}, b={"required": False}), [{"a": ""}], [{}]
    ),
    "nullable": Case({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "nullable beside $ref": Case({**ref("n"), "nullable": True}, [1, None], [""], {"$defs": {"n": INTEGER}}),
    "Python's type names": Case(
        {
            "type": "dict",
            "properties": {"a": {"type": "tuple", "items": {"type": "float"}}, "b": {"type": "any"}},
        },
        [{"a": [1.5], "b": {}}],
        [{"a": ["x"]}, []],
    ),
    "an SDK's dump": Case({"type": "STRING", "enum": None, "maxLength": 2.0}, ["ab"], ["abc", None]),
    "keys named like keywords": Case(
        record(["$ref"], **{"$ref": STRING, "type": INTEGER, "": STRING, 'é"\\': STRING}),
        [{"type": 1, "$ref": "#", "": "", 'é"\\': ""}],
        [{"type": 1}],
    ),
    "unevaluatedProperties with nothing to look into": Case(
        {**record(a=STRING), "unevaluatedProperties": INTEGER}, [{"b": 1}], [{"b": ""}]
    ),
    "relaxed keywords that cannot matter": Case(
        {
            **record(
                a={**STRING, "uniqueItems": True, "multipleOf": 0.1},
                b={"uniqueItems": True, "maxItems": 1, "if": STRING},
                c={"pattern": "(?=a)", "allOf": [False]},
            ),
            "$defs": {"unused": {"$ref": "#/nowhere"}},
        },
        [{"a": "", "b": [1]}],
        [{"c": "a"}],
    ),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_enforced(name, tiny_tokenizer):
    case = ENFORCED[name]
    parameters = as_argument(case.schema, **case.beside)
    original = copy.deepcopy(parameters)
    guide = guide_for(parameters, tiny_tokenizer)
    assert gaps(guide) == [(f"/properties/v{path}", "schema") for path in case.unsatisfiable]
    for value in case.valid:
        assert passes(guide, {"v": value}), value
        assert errors(guide, {"v": value}) == []
    for value in case.invalid:
        assert not passes(guide, {"v": value}), value
        assert errors(guide, {"v": value}), value
    assert [call.errors for call in walked_calls(guide, "f", range(3))] == [[], [], []]
    assert parameters == original


@pytest.mark.parametrize("name", ENFORCED)
def test_enforced_in_xml(name, tiny_tokenizer):
    case = ENFORCED[name]
    guide = guide_for(as_argument(case.schema, **case.beside), tiny_tokenizer, format="qwen-xml")
    assert gaps(guide) == [(f"/properties/v{path}", "schema") for path in case.unsatisfiable]
    for value in case.valid:
        assert passes(guide, {"v": value}), value
        assert errors(guide, {"v": value}) == []
    for value in case.invalid:  # raw text has no type, so it may be read as another value, which is valid
        call = parsed(guide, {"v": value})
        assert call.errors or call.arguments != {"v": value}, value
        assert not (call.errors and passes(guide, {"v": value})), value
    assert [call.errors for call in walked_calls(guide, "f", range(3))] == [[], [], []]


@pytest.mark.parametrize(
    "parameters, takes_keys",
    [
        ({}, False),
        (record(), False),
        ({"type": "object"}, True),
        ({**record(), "additionalProperties": {}}, True),
    ],
)
def test_a_root_that_declares_nothing(parameters, takes_keys, tiny_tokenizer):
    guide = guide_for(parameters, tiny_tokenizer)
    assert passes(guide, {})
    assert passes(guide, {"a": 1}) == takes_keys == (not errors(guide, {"a": 1}))
    assert passes(guide_for(parameters, tiny_tokenizer, undeclared_keys="allow"), {"a": 1})


def test_oneof_that_only_the_undeclared_keys_rule_keeps_apart(tiny_tokenizer):
    schema = {"oneOf": [record("a", a=STRING), record("b", b=STRING)]}
    assert gaps(guide_for(schema, tiny_tokenizer)) == []
    guide = guide_for(schema, tiny_tokenizer, undeclared_keys="allow")
    assert gaps(guide) == []
    assert passes(guide, {"a": "", "b": 1})
    assert not passes(guide, {"a": "", "b": ""})
    # The second branch takes {"a": ""} as well, as JSON Schema reads it.
    schema = {"oneOf": [record("a", a=STRING), record(b=STRING)]}
    guide = guide_for(schema, tiny_tokenizer)
    assert gaps(guide) == [("/oneOf/0", "schema")]
    assert not passes(guide, {"a": ""})


def test_tags_do_not_tell_apart_values_that_are_no_objects(tiny_tokenizer):
    branches = [{key: value for key, value in pet(kind).items() if key != "type"} for kind in ("cat", "dog")]
    assert gaps(guide_for({"oneOf": branches}, tiny_tokenizer)) == []
    guide = guide_for(as_argument({"oneOf": branches}), tiny_tokenizer)
    assert gaps(guide) == []
    assert passes(guide, {"v": {"kind": "cat"}})
    assert not passes(guide, {"v": 1})


def test_dependents_in_declared_order(tiny_tokenizer):
    schema = {**record(a=True, b=True), "dependentRequired": {"b": ["a"]}}
    guide = guide_for(schema, tiny_tokenizer, key_order="declared")
    assert passes(guide, {"a": 1, "b": 1})
    assert not passes(guide, {"b": 1, "a": 1})
    assert all(call.errors == [] for call in walked_calls(guide, "f", range(10)))


def test_references_stay_within_their_tool(tiny_tokenizer):
    tools = [
        {"name": name, "parameters": as_argument(ref("item"), **{"$defs": {"item": item}})}
        for name, item in {"f": INTEGER, "g": STRING}.items()
    ]
    guide = md.compile(tools, tiny_tokenizer)
    assert [passes(guide, {"v": 1}, name) for name in "fg"] == [True, False]


@pytest.mark.parametrize(
    "text, legal",
    [
        ('{"v":1,"w":2}', True),
        ('{"v": 1, "w": 2}', True),
        ('{"v":  1}', False),
        ('{"v": 1\n}', True),
        ('{"v": 1\n\n}', False),
        ('{"v": 1, "v": 2}', False),
        ('{"v": 1,}', False),
        ('{"v": 18446744073709551615}', True),
        ('{"v": -1.7976931348623157e+308}', True),
        ('{"v": ' + "1" * 100 + "}", False),
        ('{"v": 01}', False),
        ('{"v": 1e}', False),
        ('{"v": 1e999}', False),
        ('{"v": "\\ud83d\\ude00\\/"}', True),
        ('{"v": "\\ud83d"}', False),
        ('{"v": "\\x41"}', False),
        ('{"v": "a\tb"}', False),
        ('{"v": "a</tool_call>b"}', True),
    ],
)
def test_spelling(text, legal, tiny_tokenizer):
    assert passes(guide_for(record(v=True, w=True), tiny_tokenizer), text) == legal
