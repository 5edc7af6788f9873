"""What nothing satisfies is listed, unless it has one plain meaning or the schema means to forbid it."""

import pytest
from support.schemas import (
    INTEGER,
    NULL,
    NUMBER,
    STRING,
    as_argument,
    errors,
    gaps,
    guide_for,
    passes,
    record,
    ref,
)

import maskdecode as md

EMPTY = {**INTEGER, "minimum": 2, "maximum": 1}

UNSATISFIABLE = {
    "an argument": (record(a=EMPTY, b=STRING), "/properties/a"),
    "an enum of another type": (record(a={"type": "array", "enum": ["x"]}), "/properties/a"),
    "a format against a pattern": (record(a={**STRING, "format": "date", "pattern": "x"}), "/properties/a"),
    "by a condition": (record(a={**STRING, "not": STRING}), "/properties/a"),
    "only the outermost": (record(a=record("b", b=EMPTY)), "/properties/a"),
    "a nested key": (record(a=record(b=EMPTY)), "/properties/a/properties/b"),
    "a definition's user": ({**record(a=ref("x")), "$defs": {"x": EMPTY}}, "/properties/a"),
    "items": (record(a={"type": "array", "items": EMPTY}), "/properties/a/items"),
    "other keys": ({"additionalProperties": EMPTY}, "/additionalProperties"),
    "a key pattern": ({"patternProperties": {"^a/": EMPTY}}, "/patternProperties/^a~1"),
    "keys of another type": ({"propertyNames": INTEGER}, "/propertyNames"),
    "keys that are no strings": ({"propertyNames": {"enum": [1]}}, "/propertyNames"),
    "a branch": (record(a={"anyOf": [STRING, EMPTY]}), "/properties/a/anyOf/1"),
    "a branch of another type": (
        record(a={**STRING, "anyOf": [{"minLength": 1}, NULL]}),
        "/properties/a/anyOf/1",
    ),
    "a branch within its rival": (record(a={"oneOf": [INTEGER, NUMBER]}), "/properties/a/oneOf/0"),
    "a key of one branch": ({"anyOf": [record(a=EMPTY), record(a=STRING)]}, "/anyOf/0/properties/a"),
    "a key of a then": ({"if": {"required": ["b"]}, "then": record(a=EMPTY)}, "/then/properties/a"),
    "a key with two types": ({"allOf": [record(a=STRING), record(a=INTEGER)]}, "/allOf/0/properties/a"),
}


@pytest.mark.parametrize("name", UNSATISFIABLE)
def test_listed_and_refused_under_strict(name, tiny_tokenizer):
    parameters, path = UNSATISFIABLE[name]
    guide = guide_for(parameters, tiny_tokenizer)
    assert gaps(guide) == [(path, "schema")]
    assert passes(guide, {})
    with pytest.raises(md.SchemaError, match="never offered"):
        guide_for(parameters, tiny_tokenizer, strict=True)


@pytest.mark.parametrize(
    "parameters",
    [
        record(a=False, b={"not": {}}, c={"anyOf": [{"not": {}}, STRING]}),
        {**record(a=STRING), "not": {"required": ["a"]}},
        {"propertyNames": False},
        {"allOf": [record(a=STRING), record(a=False)]},
        {**record(a=STRING, b=STRING), "anyOf": [record(a=False), record(b=False)]},
        {**record(a={**ref("either"), **STRING}), "$defs": {"either": {"anyOf": [STRING, NULL]}}},
    ],
)
def test_what_is_forbidden_on_purpose_is_not_listed(parameters, tiny_tokenizer):
    assert gaps(guide_for(parameters, tiny_tokenizer)) == []


@pytest.mark.parametrize(
    "name, listed, value", [("INTEGER", ["15", "60"], 15), ("number", ["0.5", "-1"], 0.5)]
)
def test_geminis_numbers_in_quotes(name, listed, value, tiny_tokenizer):
    guide = guide_for(record(v={"type": name, "format": "enum", "enum": listed}), tiny_tokenizer, strict=True)
    assert passes(guide, {"v": value})
    assert errors(guide, {"v": value}) == []
    assert not passes(guide, {"v": listed[0]})
    assert not passes(guide, {"v": 16})


@pytest.mark.parametrize(
    "pattern, written",
    [
        (r"^\d\d:\d\d(:\d\dZ)?$", ["09:30", "09:30:00Z"]),
        ("^09:.*$", ["09:30:00Z"]),
        ("^[0-9:Z]+$", ["09:30:00Z"]),
    ],
)
def test_only_a_pattern_that_spells_out_a_time_loosens_its_format(pattern, written, tiny_tokenizer):
    guide = guide_for(record(v={**STRING, "format": "time", "pattern": pattern}), tiny_tokenizer, strict=True)
    times = ["09:30", "09:30:00Z", "09:61"]
    assert [time for time in times if passes(guide, {"v": time})] == written
    assert [time for time in times if not errors(guide, {"v": time})] == written


MAPPED = {"propertyName": "kind", "mapping": {"cat": "#/$defs/Cat"}}


def pets(discriminator, *, inherit=True, tag=STRING, cat_tag=True):
    base = record(["kind"], kind=tag, name=STRING)
    parent = ref("Pet") if inherit else base
    definitions = {
        "Kind": {"enum": ["cat", "Dog"]},
        "Pet": {**base, "oneOf": [ref("Cat"), ref("Dog")], "discriminator": discriminator},
        "Cat": {"allOf": [parent, record(kind=cat_tag, lives=INTEGER, friend=ref("Pet"))]},
        "Dog": {"allOf": [parent, record(bark=STRING)]},
    }
    return as_argument(ref("Pet"), **{"$defs": definitions})


@pytest.mark.parametrize(
    "parameters, cat",
    [
        (pets({"propertyName": "kind"}), "Cat"),
        (pets({"propertyName": "kind"}, inherit=False), "Cat"),
        (pets({"propertyName": "kind"}, cat_tag={"const": "tom"}), "tom"),
        (pets({"propertyName": "kind"}, cat_tag={"anyOf": [{"const": "tom"}]}), "tom"),
        (pets({"propertyName": "kind"}, cat_tag={"pattern": "^t"}), "tom"),
        (pets(MAPPED), "cat"),
        (pets(MAPPED, tag=ref("Kind")), "cat"),
        (pets(MAPPED, tag={"enum": ["cat", "Dog"]}, inherit=False), "cat"),
    ],
    ids=[
        "by name",
        "no cycle",
        "own tag",
        "in a union",
        "own pattern",
        "mapped",
        "shared list",
        "base's list",
    ],
)
def test_a_discriminator_picks_the_branch(parameters, cat, tiny_tokenizer):
    guide = guide_for(parameters, tiny_tokenizer, strict=True)
    valid = [{"kind": cat, "name": "", "lives": 9}, {"friend": {"kind": "Dog", "bark": ""}, "kind": cat}]
    invalid = [
        {"lives": 9},
        {"kind": "Cow"},
        {"kind": cat, "lives": ""},
        {"kind": cat, "friend": {"kind": ""}},
    ]
    assert [value for value in valid + invalid if passes(guide, {"v": value})] == valid
    assert [value for value in valid + invalid if not errors(guide, {"v": value})] == valid
