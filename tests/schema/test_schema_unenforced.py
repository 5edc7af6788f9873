"""What the mask cannot enforce is relaxed alone, listed, and checked by `parse`."""

import pytest
from support.schemas import INTEGER, STRING, Case, as_argument, errors, gaps, guide_for, passes, record

import maskdecode as md

# The valid values pass. The first invalid one gets past the mask, and the others do not.
RELAXED = {
    "pattern": Case({**STRING, "pattern": "^(?!-)", "maxLength": 2}, ["a-"], ["-a", "abc"]),
    "uniqueItems": Case({"uniqueItems": True, "items": {"type": "array"}}, [[[1], []]], [[[], []], ["a"]]),
    "oneOf": Case({**INTEGER, "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, [2, 9], [6, 5]),
    "$ref": Case({"$ref": "https://example.invalid/schema", **STRING}, [], ["a", 1]),
    "not": Case({**STRING, "not": {"pattern": "^(?=a)"}}, ["b"], ["a", 1]),
    "multipleOf": Case({"multipleOf": 0.123456789, "maximum": 1}, [0.246913578], [0.35, 1.1]),
    "format": Case({**STRING, "format": "regex"}, ["^(a|b)$"], ["(a", 1]),
    "contains": Case({"contains": STRING, "maxItems": 2}, [[1, "a"]], [[1], ["a", "b", "c"]]),
    "if": Case(
        {**record(a=INTEGER), "if": record("a", a={"multipleOf": 2}), "then": record("b", b=STRING)},
        [{}, {"a": 1}, {"a": 2, "b": ""}],
        [{"a": 2}, {"c": 1}],
    ),
    "patternProperties": Case(
        {"patternProperties": {"^(?=s)": STRING, "^n": INTEGER}, "additionalProperties": False},
        [{"s1": "", "n1": 1}],
        [{"s1": 1}, {"n1": ""}],
    ),
    "unevaluatedProperties": Case(
        {"allOf": [record(a=STRING)], "unevaluatedProperties": INTEGER}, [{"b": 1}], [{"b": ""}, {"a": 1}]
    ),
    "minProperties": Case({"minProperties": 66}, [dict.fromkeys(map(str, range(66)), 0)], []),
}


@pytest.mark.parametrize("keyword", RELAXED)
def test_relaxed_alone_listed_and_checked(keyword, tiny_tokenizer):
    case = RELAXED[keyword]
    guide = guide_for(as_argument(case.schema), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", keyword)]
    for value in case.valid:
        assert passes(guide, {"v": value}), value
        assert errors(guide, {"v": value}) == []
    for index, value in enumerate(case.invalid):
        assert passes(guide, {"v": value}) == (index == 0), value
        assert errors(guide, {"v": value}), value
    with pytest.raises(md.SchemaError, match=keyword.lstrip("$")):
        guide_for(as_argument(case.schema), tiny_tokenizer, strict=True)


@pytest.mark.parametrize(
    "keyword, value",
    [
        ("type", "strng"),
        ("type", []),
        ("minimum", "3"),
        ("maxLength", -1),
        ("minItems", 1.5),
        ("multipleOf", 0),
        ("enum", "abc"),
        ("required", "a"),
        ("properties", ["a"]),
        ("items", "string"),
        ("anyOf", []),
        ("pattern", "("),
        ("$ref", 3),
        ("$ref", "#/required/0"),
        ("$ref", "http://[bad"),
        ("dependentRequired", {"a": 1}),
        ("dependentSchemas", {"a": None}),
    ],
)
def test_a_malformed_keyword_is_listed_and_the_rest_holds(keyword, value, tiny_tokenizer):
    guide = guide_for(record("v", v={keyword: value}, w=INTEGER), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", keyword)]
    assert passes(guide, {"v": "a", "w": 1})
    assert not passes(guide, {"v": "a", "w": "b"})
    assert any(error.startswith("/w:") for error in errors(guide, {"v": "a", "w": "b"}))


@pytest.mark.parametrize(
    "pattern, valid, invalid",
    [
        (r"^[a-z]+\Z", "abc", "a1"),
        (r"\A[a-z]+\z", "abc", "A1z"),
        (r"(?i)^[a-z]+$", "aBc", "1"),
        (r"^(?P<word>[a-z]+)-(?P=word)$", "a-a", "a-b"),
        (r"^a{,3}$", "aa", "a{,3}"),
        (r"^(?!-)[\p{L}\_\-]+$", "é_", "p{L}"),
        (r"^(?!-)[\w-.]+\\Z$", "a.\\Z", "é\\Z"),
        (r"^[[:alpha:]]+$", "abc", None),
        (r"^\p{Alnum}+$", "abc", None),
    ],
)
def test_a_pattern_of_another_dialect_is_checked_as_meant_or_not_at_all(
    pattern, valid, invalid, tiny_tokenizer
):
    guide = guide_for(as_argument({**STRING, "pattern": pattern}), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", "pattern")]
    assert errors(guide, {"v": valid}) == []
    assert invalid is None or errors(guide, {"v": invalid})


def list_of(items):
    return {"type": "array", "items": items}


BASE, MORE = record(a=STRING), record("b", b=STRING)


@pytest.mark.parametrize(
    "schema, wrap",
    [
        ({**record(o=BASE), "if": True, "then": record(o=MORE)}, lambda inner: {"o": inner}),
        ({**record(o=BASE), "dependentSchemas": {"o": record(o=MORE)}}, lambda inner: {"o": inner}),
        (
            {**record(o=list_of(BASE)), "if": False, "else": {"allOf": [record(o=list_of(MORE))]}},
            lambda inner: {"o": [inner]},
        ),
        ({**list_of(BASE), "contains": MORE}, lambda inner: [inner]),
    ],
    ids=["then", "dependentSchemas", "else", "contains"],
)
def test_a_keyword_that_applies_sometimes_declares_keys_at_any_depth(schema, wrap, tiny_tokenizer):
    guide = guide_for(as_argument(schema), tiny_tokenizer)
    assert gaps(guide) == ([("/properties/v", "contains")] if "contains" in schema else [])
    assert passes(guide, {"v": wrap({"a": "", "b": ""})})
    assert errors(guide, {"v": wrap({"a": "", "b": ""})}) == []
    assert errors(guide, {"v": wrap({"a": ""})})
    assert not passes(guide, {"v": wrap({"b": "", "c": ""})})


def test_a_dangling_reference_is_an_error_only_where_it_is_reached(tiny_tokenizer):
    guide = guide_for(record(a={"$ref": "#/components/X"}, b=STRING), tiny_tokenizer)
    assert errors(guide, {"b": ""}) == []
    assert errors(guide, {"a": 1}) == [
        "/a: this value could not be checked: '#/components/X' points at nothing"
    ]


def test_an_unsupported_key_pattern_blocks_no_key_that_it_might_match(tiny_tokenizer):
    schema = {"patternProperties": {"^(?=x)": INTEGER}, "additionalProperties": False, "required": ["xa"]}
    guide = guide_for(schema, tiny_tokenizer)
    assert {keyword for _, keyword in gaps(guide)} == {"patternProperties"}
    assert passes(guide, {"xa": 1, "xb": 2})
    assert errors(guide, {"xa": 1, "y": 2}) == ["'y' is not a declared key"]


@pytest.mark.parametrize(
    "parameters",
    [
        STRING,
        as_argument({**INTEGER, "minimum": 2, "maximum": 1}),
        as_argument({"$ref": "#"}),
        as_argument({**STRING, "enum": [1]}),
        as_argument({**STRING, "pattern": "^abc$", "maxLength": 2}),
        {"required": ["a"], "additionalProperties": False},
        {"propertyNames": {"enum": ["a"]}, "minProperties": 2},
    ],
)
def test_a_tool_that_nothing_satisfies_is_reported_and_never_offered(parameters, tiny_tokenizer):
    guide = guide_for(parameters, tiny_tokenizer)
    assert gaps(guide) == [("", "schema")]
    assert guide.allowed(md.required()) == ("spare",)


@pytest.mark.parametrize(
    ("schema", "kind"),
    [
        ({"type": "array", "uniqueItems": True}, "relaxed"),
        ({"$ref": "https://example.com/malformed"}, "relaxed"),
        ({"type": "string", "minLength": "many"}, "malformed"),
        ({"$ref": "#/nowhere"}, "dangling"),
        ({"$ref": "#/type"}, "dangling"),
    ],
)
def test_an_entry_says_whether_the_schema_is_at_fault(tiny_tokenizer, schema, kind):
    tool = {"name": "f", "parameters": {"type": "object", "properties": {"x": schema}}}
    with pytest.warns(md.MaskdecodeWarning):
        (entry,) = md.compile([tool], tiny_tokenizer).unenforced
    assert entry.kind == kind
