"""What differs in `qwen-xml`, where scalars and top-level keys are raw text between tags."""

import json

import pytest
from support.samples import assert_stream_agrees
from support.schemas import (
    INTEGER,
    NULL,
    ONE_CALL,
    STRING,
    as_argument,
    errors,
    gaps,
    guide_for,
    parsed,
    passes,
    record,
    walked_calls,
)
from support.tiny import build_tiny_tokenizer
from support.walks import accepts, encode, legal_tokens

import maskdecode as md
from maskdecode.formats import Format, XmlArguments

CLOSER = "\n</parameter>"
NEARLY = CLOSER[:-1]
ONE_LINE = Format(
    "one-line", "<tool_call>", "", "<function=", ">", "</tool_call>", None,
    xml=XmlArguments("<parameter=", ">", "</parameter>", "</function>"),
)  # fmt: skip


@pytest.fixture
def guide_of(tiny_tokenizer):
    return lambda parameters: guide_for(parameters, tiny_tokenizer, format="qwen-xml")


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        (STRING, ["", " ", "\n", "\na\n\n", '"\\u', "{", "5", NEARLY, "</parameter>"], [f"a{CLOSER}b"]),
        ({**STRING, "maxLength": 0}, [""], ["a", "\n"]),
        ({**STRING, "minLength": 1}, ["\n", "é"], [""]),
        ({**STRING, "minLength": 2, "maxLength": 2}, ["\n\n", "\n<", "🦉🦉"], ["", "\n", "abc"]),
        ({**STRING, "minLength": 12, "maxLength": 13}, [NEARLY, f"a{NEARLY}"], [NEARLY[1:], f"ab{NEARLY}"]),
        ({**STRING, "maxLength": 1_000_000}, ["", "a\n" * 40], []),
        ({**STRING, "pattern": "^a*$"}, ["", "aa"], ["a\n", "b"]),
        ({**STRING, "pattern": "\n$"}, ["\n", "a\n"], ["", "a"]),
        ({**STRING, "format": "email"}, ["a@b.c"], ["a", '"a@b.c"']),
        ({"enum": ["", "a", "a\n", NEARLY, f"b{CLOSER}"]}, ["", "a", "a\n", NEARLY], ["b", f"b{CLOSER}"]),
        ({**INTEGER, "multipleOf": 12, "minimum": -12, "maximum": 120}, [-12, 0, 120], [1, 10, 132, ""]),
        ({"type": "number", "multipleOf": 5}, [15, 15.0], [1, 1.5, 15.5]),
        ({"type": ["integer", "string"], "minimum": 5, "maxLength": 1}, [5, 10, "4", "a"], [-1, "ab"]),
        ({"type": ["boolean", "null"]}, [True, None], ["", "none"]),
        ({"type": ["array", "string"], "maxLength": 2}, [["abc"], "", "{a", "a["], ["abc", {"a": 1}]),
        ({"type": "array", "items": STRING}, [[CLOSER]], ["a", [1]]),
    ],
)
def test_values(schema, valid, invalid, guide_of):
    guide = guide_of(as_argument(schema))
    is_lost = f"b{CLOSER}" in schema.get("enum", ())
    assert gaps(guide) == ([("/properties/v", "enum")] if is_lost else [])
    assert [value for value in valid + invalid if passes(guide, {"v": value})] == valid
    calls = [parsed(guide, {"v": value}) for value in valid]
    assert [(call.arguments, call.errors) for call in calls] == [({"v": value}, []) for value in valid]
    assert [call.errors for call in walked_calls(guide, "f", range(4))] == [[]] * 4


def test_a_constrained_string_cannot_start_like_the_container_beside_it(guide_of):
    schema = {"type": ["string", "object", "array"]}
    assert all(passes(guide_of(as_argument(schema)), {"v": text}) for text in ("{a", "[a"))
    bounded = guide_of(as_argument({**schema, "maxLength": 5}))
    assert not any(passes(bounded, {"v": text}) for text in ("{a", "[a"))


def test_keys_that_look_like_markup(guide_of):
    keys = ["", "a", "a>", "a>b", "a\nb", "</function>", "</parameter>"]
    guide = guide_of({"properties": dict.fromkeys([*keys, "b>\nc"], INTEGER)})
    arguments = {key: number for number, key in enumerate(keys)}
    assert passes(guide, arguments)
    assert parsed(guide, arguments).arguments == arguments
    assert not passes(guide, {"b>\nc": 1})
    assert all(call.errors == [] for call in walked_calls(guide, "f", range(10)))


def test_an_undeclared_key_holds_no_end_of_a_tag(guide_of):
    guide = guide_of({"type": "object"})
    assert [key for key in ("", "a<b", "a>b", "a\nb") if passes(guide, {key: 1})] == ["", "a<b"]


@pytest.mark.parametrize(
    "names", [{}, {"maxLength": 2}, {"pattern": "^[ab]+$"}, {"pattern": "^a", "maxLength": 1_000}]
)
def test_a_repeated_key_must_grow_into_another(names, guide_of):
    guide = guide_of({"properties": {"a>b": NULL}, "propertyNames": names, "additionalProperties": INTEGER})
    assert not passes(guide, [("a", 1), ("a", 2)])
    assert passes(guide, [("a", 1), ("ab", 2)])
    assert passes(guide, [("ab", 1), ("a", 2)])
    assert passes(guide, [("a", 1), ("a>b", None)]) == passes(guide, {"a>b": None})


@pytest.mark.parametrize(
    "schema, text",
    [
        (STRING, f"a>{CLOSER}"),
        ({**STRING, "maxLength": 15}, f"a>{NEARLY}"),
        ({**STRING, "minLength": 13}, NEARLY + NEARLY),
        ({**STRING, "pattern": ">$"}, f">a{NEARLY}"),
        ({**STRING, "pattern": "^[^>]*$"}, f"a{CLOSER}"),
    ],
)
def test_the_stored_mask_for_raw_text_holds_at_each_byte_of_a_closing_tag(schema, text):
    pieces = [b">>", b">a", b"r>", b"r>\n", b"r>a", b"er", b"era", b"abcdef", b"/parameter>", b"\n<", b"a\n"]
    guide = guide_for(as_argument(schema), build_tiny_tokenizer(pieces), format="qwen-xml")
    matcher = guide.matcher(md.required())
    assert all(map(matcher.accept, encode(guide, "<tool_call>\n<function=f>\n<parameter=v>\n")))
    for byte in text.encode():
        assert matcher.accept(byte)
        stepped = [token for token in range(guide.vocab_size) if matcher.fork().accept(token)]
        assert legal_tokens(matcher) == stepped


@pytest.mark.parametrize(
    "parameters",
    [
        as_argument({"const": CLOSER}),
        as_argument({**STRING, "pattern": CLOSER}),
        {"required": ["a>\nb"]},
        {"propertyNames": {"pattern": "^(a|>.*)$"}, "minProperties": 2},
    ],
)
def test_a_tool_that_needs_a_closing_tag_is_reported_and_never_offered(parameters, guide_of):
    guide = guide_of(parameters)
    assert gaps(guide)[-1] == ("", "schema")
    assert guide.allowed(md.required()) == ("spare",)


def test_a_key_that_depends_on_an_unwritable_one_is_not_offered(guide_of):
    guide = guide_of({"properties": {"a": STRING, "b": {"const": CLOSER}}, "dependentRequired": {"a": ["b"]}})
    assert [call.arguments for call in walked_calls(guide, "f", range(5))] == [{}] * 5


def test_a_long_exact_length_loses_only_its_minimum(guide_of):
    guide = guide_of(as_argument({**STRING, "pattern": "^[^b]", "minLength": 1_000, "maxLength": 1_000}))
    assert gaps(guide) == [("/properties/v", "minLength")]
    assert passes(guide, {"v": "a"})
    assert errors(guide, {"v": "a"})
    assert not passes(guide, {"v": "b"})
    assert not passes(guide, {"v": "a" * 1_001})


def test_a_pattern_that_the_tag_multiplies_is_relaxed_alone(guide_of):
    guide = guide_of(as_argument({**STRING, "pattern": "^[^b]{1,2000}b?$", "minLength": 2}))
    assert gaps(guide) == [("/properties/v", "pattern")]
    assert passes(guide, {"v": "bb"})
    assert errors(guide, {"v": "bb"})
    assert not passes(guide, {"v": "a"})


def test_key_names_that_the_tags_take_past_the_limit(guide_of):
    guide = guide_of({"propertyNames": {"pattern": "^a{9990}b*$"}})
    assert gaps(guide) == [("", "propertyNames")]
    assert errors(guide, {"a": 1})


@pytest.mark.parametrize("free", [{}, STRING])
@pytest.mark.parametrize(("kind", "text"), [("object", "{}"), ("object", "{ a"), ("array", "[1,\n2]")])
def test_a_container_in_one_branch_does_not_rule_out_free_text_in_another(free, kind, text, guide_of):
    branches = [
        record(["tag"], v=free, tag={"const": 1}),
        record(["tag"], v={"type": kind}, tag={"const": 2}),
    ]
    guide = guide_of({"anyOf": branches})
    assert gaps(guide) == [("", "anyOf")]
    assert passes(guide, {"v": text, "tag": 1})
    assert not errors(guide, {"v": text, "tag": 1})
    assert errors(guide, {"v": "prose", "tag": 2})
    assert not passes(guide, {"v": text, "tag": 3})


def beside(rival, tokenizer, format):
    """`v` is `rival` under tag 1, and an array under tag 2."""
    branches = [record(v=rival, tag={"const": 1}), record(v={"type": "array"}, tag={"const": 2})]
    return guide_for({"anyOf": branches}, tokenizer, format=format)


def read_both_ways(guide, *elements):
    """The arguments of a call that the mask lets through, which streaming must read alike."""
    gap = "\n" if guide.format == "qwen-xml" else ""
    body = "".join(f"<parameter={key}>{gap}{text}</parameter>{gap}" for key, text in elements)
    text = f"<tool_call>{gap}<function=f>{gap}{body}</function></tool_call>"
    assert accepts(guide, ONE_CALL, text)
    (call,) = assert_stream_agrees(guide, encode(guide, text), 1).calls
    assert call.errors == []
    return call.arguments


@pytest.mark.parametrize("format", ["qwen-xml", ONE_LINE], ids=["qwen-xml", "one-line"])
@pytest.mark.parametrize("rival", [NULL, {"type": "object"}, {**STRING, "maxLength": 40}, {"const": "[a"}])
@pytest.mark.parametrize("spacing", ["", " ", "\n", "\n "])
@pytest.mark.parametrize("value", [[], ["</parameter>"], ["</parameter>x</function>"]])
def test_an_array_in_one_branch_is_read_as_the_mask_reads_it(value, spacing, rival, format, tiny_tokenizer):
    guide = beside(rival, tiny_tokenizer, format)
    elements = [("v", json.dumps(value) + spacing), ("tag", "2" if format is ONE_LINE else "2\n")]
    for order in (elements, elements[::-1]):
        assert read_both_ways(guide, *order) == {"v": value, "tag": 2}


@pytest.mark.parametrize("format", ["qwen-xml", ONE_LINE], ids=["qwen-xml", "one-line"])
@pytest.mark.parametrize("text", ["[", "[a", '["a', "[]", "[] ", "[]\n", "[] x", "[1,]"])
def test_a_string_may_start_like_the_array_of_a_branch_that_is_ruled_out(text, format, tiny_tokenizer):
    guide = beside({**STRING, "maxLength": 40}, tiny_tokenizer, format)
    gap = "" if format is ONE_LINE else "\n"
    assert read_both_ways(guide, ("tag", f"1{gap}"), ("v", text + gap)) == {"tag": 1, "v": text}


@pytest.mark.parametrize(
    ("tag", "other"),
    [(1, {"const": 2}), ("a", {"const": "b"}), (True, {"const": False}), ("a", INTEGER), (1, False)],
)
def test_such_a_string_does_not_swallow_the_next_element(tag, other, tiny_tokenizer):
    branches = [
        record(tag={"const": tag}, v={**STRING, "maxLength": 40}, w=STRING),
        record(tag=other, v={"type": "array"}, w=STRING),
    ]
    guide = guide_for({"anyOf": branches}, tiny_tokenizer, format=ONE_LINE)
    arguments = {"tag": tag, "v": '["a', "w": '"]'}
    assert read_both_ways(guide, *arguments.items()) == arguments


def test_an_element_with_two_readings_has_the_one_that_the_mask_took(tiny_tokenizer):
    branches = [
        record(tag={**INTEGER, "maximum": 1}, v={**STRING, "maxLength": 40}, w=STRING),
        record(tag={**INTEGER, "minimum": 2}, v={"type": "array"}, w=STRING),
    ]
    guide = guide_for({"anyOf": branches}, tiny_tokenizer, format=ONE_LINE)
    body = '<parameter=tag>1</parameter><parameter=v>["a</parameter><parameter=w>"]</parameter>'
    (call,) = guide.parse(f"<tool_call><function=f>{body}</function></tool_call>").calls
    assert (call.arguments, call.errors) == ({"tag": 1, "v": '["a', "w": '"]'}, [])


@pytest.mark.parametrize(("longest", "earlier"), [(40, {"tag": 2}), (1, {})])
def test_an_array_may_spell_two_tags_where_the_string_is_ruled_out(longest, earlier, tiny_tokenizer):
    guide = beside({**STRING, "maxLength": longest}, tiny_tokenizer, ONE_LINE)
    value = ["</parameter></function>"]
    assert read_both_ways(guide, *earlier.items(), ("v", json.dumps(value))) == {**earlier, "v": value}


def test_such_a_string_may_go_on_behind_a_misplaced_tag(tiny_tokenizer):
    guide, text = beside({**STRING, "maxLength": 40}, tiny_tokenizer, "qwen-xml"), "[]</parameter>x"
    assert read_both_ways(guide, ("tag", "1\n"), ("v", f"{text}\n")) == {"tag": 1, "v": text}


def test_containers_under_other_keys_than_free_text_stay_enforced(guide_of):
    guide = guide_of({"anyOf": [record(["a"], a=STRING), record(["b"], b={"type": "array"})]})
    assert gaps(guide) == []
    assert not passes(guide, {"b": "prose"})


@pytest.mark.parametrize(
    ("text", "fault"), [('{"a": 1, "a": 2}', "more than once"), ("{a}", "not valid JSON")]
)
def test_parse_names_the_fault_in_an_argument_that_must_be_json(text, fault, guide_of):
    first = errors(guide_of(as_argument({"type": "object"})), {"v": text})[0]
    assert first.startswith("/v: ") and fault in first
    assert not errors(guide_of(as_argument({"type": ["object", "string"]})), {"v": text})
