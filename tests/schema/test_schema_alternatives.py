"""Alternatives that are followed side by side, and keys that are not declared, in JSON and in XML."""

import pytest
from support.schemas import (
    INTEGER,
    NULL,
    STRING,
    as_argument,
    errors,
    guide_for,
    passes,
    record,
    walked_calls,
)
from support.walks import encode, legal_tokens

import maskdecode as md
from maskdecode_kernels.machine.layout import REMEMBERED_KEYS

HALF = "\ud83d"  # of a surrogate pair


@pytest.fixture(params=["hermes", "qwen-xml"])
def guide_of(request, tiny_tokenizer):
    return lambda parameters: guide_for(parameters, tiny_tokenizer, format=request.param)


def gaps(guide):
    """Less the characters that XML cannot write in a key, which are listed for every open object."""
    return [(gap.path, gap.keyword) for gap in guide.unenforced if "an undeclared key" not in gap.reason]


def any_of(branches):
    return {"anyOf": list(branches)}


def entangled(count):
    """Patterns that together must remember any subset of `count` letters."""
    return [{**STRING, "pattern": f"{letter}.*{letter.upper()}"} for letter in "abcdefghijklmnopqrst"[:count]]


def walks_are_valid(guide, count=6):
    return all(call.errors == [] for call in walked_calls(guide, "f", range(count)))


def test_each_value_narrows_the_objects(guide_of):
    first = {**record(a={"enum": ["x", "y"]}, b=INTEGER), "required": ["b"]}
    second = {**record(a={**STRING, "pattern": "^[yz]$"}, c=NULL), "maxProperties": 1}
    third = {"propertyNames": {"minLength": 2}, "additionalProperties": {"type": "array"}}
    guide = guide_of(any_of([first, second, third]))
    valid = [{"a": "y", "b": 1}, {"a": "y"}, {"a": "z"}, {"c": None}, {"ab": []}, {}]
    invalid = [{"a": "x"}, {"a": "z", "b": 1}, {"a": "y", "c": None}, {"a": []}, {"b": 1, "ab": []}]
    assert gaps(guide) == []
    assert [arguments for arguments in valid + invalid if passes(guide, arguments)] == valid
    assert walks_are_valid(guide)


def test_each_item_narrows_the_arrays(guide_of):
    pair = {"prefixItems": [INTEGER, STRING], "items": False, "minItems": 2}
    guide = guide_of(as_argument({"type": "array", **any_of([pair, {"items": INTEGER, "minItems": 3}])}))
    valid, invalid = [[1, "a"], [1, 2, 3], [1, 2, 3, 4]], [[], [1], [1, 2], [1, "a", 3], [1, 2, "a"]]
    assert [value for value in valid + invalid if passes(guide, {"v": value})] == valid
    assert walks_are_valid(guide)


def test_multiples_side_by_side(guide_of):
    branches = [
        {**INTEGER, "multipleOf": 7, "maximum": 30},
        {"type": "number", "multipleOf": 25, "minimum": 10, "maximum": 110},
        {"const": 3},
    ]
    guide = guide_of(as_argument(any_of(branches)))
    passed = [number for number in range(-15, 130) if passes(guide, {"v": number})]
    assert passed == [-14, -7, 0, 3, 7, 14, 21, 25, 28, 50, 75, 100]
    assert [number for number in (14.0, 25.0, 25.5) if passes(guide, {"v": number})] == [25.0]
    assert walks_are_valid(guide)


def test_a_multiple_that_overflows_the_remainder_is_relaxed_alone(guide_of):
    large, larger = 10**9 + 7, 10**9 + 9
    branches = [{**INTEGER, "multipleOf": large}, {**INTEGER, "multipleOf": larger, "minimum": 1}]
    guide = guide_of(as_argument(any_of([*branches, {**STRING, "pattern": "^a"}])))
    assert gaps(guide) == [("/properties/v", "multipleOf")]
    assert all(passes(guide, {"v": value}) for value in (-3 * large, 5 * larger, larger + 1, "a"))
    assert not any(passes(guide, {"v": value}) for value in (-1, "b"))
    assert errors(guide, {"v": larger + 1})


@pytest.mark.parametrize(
    "branch, instance, stray",
    [
        (lambda n: {**STRING, "pattern": f"^{n}:"}, lambda n: f"{n}:x", "x"),
        (lambda n: {**INTEGER, "minimum": 2 * n, "maximum": 2 * n}, lambda n: 2 * n, -1),
        (lambda n: {**record(**{f"k{n}": NULL}), "minProperties": 1}, lambda n: {f"k{n}": None}, {}),
        (lambda n: {"const": [n]}, lambda n: [n], []),
    ],
    ids=["strings", "numbers", "objects", "arrays"],
)
def test_too_many_alternatives_meet_under_one_key(branch, instance, stray, guide_of):
    variants = [record(tag={"const": n}, v=any_of([branch(n), branch(n + 40)])) for n in range(40)]
    guide = guide_of(any_of(variants))
    assert gaps(guide) == [("", "anyOf")]
    assert all(passes(guide, {"v": instance(n), "tag": n % 40}) for n in range(0, 80, 13))
    assert passes(guide, {"v": stray})
    assert errors(guide, {"v": stray})
    assert not passes(guide, {"tag": 40})
    assert len(list(walked_calls(guide, "f", range(3)))) == 3


def test_every_kind_of_shape_crowded_at_once(guide_of):
    def one_of_each(n):
        scalars = [{"const": n}, {"const": f"w{n}"}, {**STRING, "maxLength": n}, {**INTEGER, "maximum": -n}]
        return any_of([*scalars, {"const": [n]}, {"const": {"k": n}}])

    guide = guide_of(any_of(record(v=one_of_each(n)) for n in range(63)))
    assert gaps(guide) == [("", "anyOf")]
    assert all(passes(guide, {"v": value}) for value in (62, "w62", "a" * 62, -99, [62], {"k": 62}))


def test_patterns_that_cannot_run_together_leave_the_rest_exact(tiny_tokenizer):
    crowded = {f"k{n}": any_of([*entangled(20 - n), {**INTEGER, "maximum": 5}]) for n in range(2)}
    guide = guide_for(record(**crowded, few=any_of(entangled(3))), tiny_tokenizer)
    assert gaps(guide) == [("/properties/k0", "anyOf"), ("/properties/k1", "anyOf")]
    assert passes(guide, {"k0": "?", "k1": 5, "few": "a-A"})
    assert errors(guide, {"k0": "?"})
    assert not passes(guide, {"k1": 6})
    assert not passes(guide, {"few": "?"})


def test_a_tool_with_many_such_patterns_still_loads(guide_of):
    guide = guide_of(record(**{f"k{n}": any_of([*entangled(20), {"const": f"{n}"}]) for n in range(40)}))
    assert len(gaps(guide)) == 40
    assert passes(guide, {"k39": "tT"})


def test_a_long_enum_beside_a_wide_pattern(guide_of):
    words = [f"{n}wörd{n}" for n in range(300)]
    guide = guide_of(as_argument(any_of([{"enum": words}, {**STRING, "pattern": r"^[\p{L}\d]+$"}])))
    assert gaps(guide) == [("/properties/v", "anyOf")]
    assert passes(guide, {"v": words[-1]})


def test_key_patterns_that_cannot_run_together(guide_of):
    variants = [{"propertyNames": names, "additionalProperties": INTEGER} for names in entangled(20)]
    guide = guide_of(any_of(variants))
    assert gaps(guide) == [("", "propertyNames")]
    assert passes(guide, {"aA": 1, "?": 2})
    assert errors(guide, {"aA": 1, "?": 2})
    assert not passes(guide, {"aA": "x"})


@pytest.mark.parametrize(
    "names, valid, invalid",
    [
        ({"maxLength": 2}, ["", "a", "ab", "ac", "z"], ["abc", "abd", "zzz"]),
        ({"minLength": 3}, ["abc", "abcd", "abd", "zzz"], ["", "a", "ab", "z"]),
        ({"minLength": 2, "maxLength": 2}, ["ab", "ac"], ["a", "abc"]),
        ({"pattern": "^(ab|abc|z.*)$"}, ["ab", "abc", "z"], ["a", "abcd"]),
        ({"pattern": "^a(bc)*$", "minLength": 2, "maxLength": 6}, ["abc", "abcbc"], ["a", "ab", "abcbcbc"]),
    ],
)
def test_key_names_beside_declared_keys(names, valid, invalid, guide_of):
    schema = {**record(ab=INTEGER, abc=INTEGER), "propertyNames": names, "additionalProperties": NULL}
    guide = guide_of(schema)
    member = {key: (key, 1 if key in schema["properties"] else None) for key in valid + invalid}
    assert gaps(guide) == [(f"/properties/{key}", "schema") for key in ("ab", "abc") if key in invalid]
    assert [key for key in member if passes(guide, [member[key]])] == valid
    assert passes(guide, [member[key] for key in valid])
    assert not any(passes(guide, [member[key]] * 2) or passes(guide, {key: None}) for key in ("ab", "abc"))
    assert len(list(walked_calls(guide, "f", range(6)))) == 6


def test_only_the_first_undeclared_keys_are_remembered(guide_of):
    guide = guide_of({"additionalProperties": INTEGER})
    members = [(f"k{n}", 0) for n in range(REMEMBERED_KEYS + 1)]
    assert not passes(guide, [*members, members[-2]])
    assert passes(guide, [*members, members[-1]])
    assert errors(guide, [*members, members[-1]]) == ["the key 'k64' is given more than once"]


def test_a_closed_object_gives_back_its_remembered_keys(tiny_tokenizer):
    guide = guide_for({"type": "object"}, tiny_tokenizer)
    full = ("full", {f"k{n}": 0 for n in range(REMEMBERED_KEYS)})
    assert passes(guide, [full, ("a", 0)])
    assert not passes(guide, [full, ("a", 0), ("a", 0)])


def test_a_repeat_that_cannot_grow_passes_uncounted(guide_of):
    guide = guide_of({"propertyNames": {"maxLength": 1}, "minProperties": 2})
    assert not passes(guide, [("a", 0), ("a", 0)])
    assert passes(guide, [("a", 0), ("a", 0), ("b", 0)])
    assert errors(guide, [("a", 0), ("a", 0), ("b", 0)]) == ["the key 'a' is given more than once"]


@pytest.mark.parametrize(
    "schema, start",
    [
        ({"enum": [HALF, f"a{HALF}", "a"]}, '"'),
        ({"anyOf": [{"const": HALF}, {**STRING, "pattern": "^a$"}]}, '"'),
        ({**STRING, "pattern": r"^(a|\ud83d)$"}, '"'),
        (record(**{HALF: STRING, "a": STRING}), '{"'),
        ({"type": "object", "propertyNames": {"enum": [HALF, "a"]}}, '{"'),
        ({"enum": [{HALF: 1}, {"b": HALF}, {"a": 1}]}, '{"'),
        (
            any_of(
                {**record(**{HALF: NULL}), "propertyNames": {"pattern": "^a"}, "minProperties": n}
                if n % 2
                else {"type": "object", "propertyNames": {"pattern": "^a"}, "maxProperties": n}
                for n in range(1, 65)
            ),
            '{"',
        ),
    ],
    ids=["enum", "beside a pattern", "pattern", "key", "propertyNames", "listed objects", "merged objects"],
)
def test_half_a_surrogate_pair_is_never_begun(schema, start, tiny_tokenizer):
    guide = guide_for(as_argument(schema), tiny_tokenizer)
    matcher = guide.matcher(md.required())
    text = '<tool_call>\n{"name": "f", "arguments": {"v": ' + start
    assert all(map(matcher.accept, encode(guide, text)))
    assert ord("a") in legal_tokens(matcher)
    assert not {ord("b"), 0xED} & {*legal_tokens(matcher)}
    assert not all(map(matcher.accept, b"\\ud"))


@pytest.mark.parametrize("parameters", [as_argument({"const": HALF}), {"required": [HALF]}])
def test_a_tool_that_needs_half_a_surrogate_pair_is_reported(parameters, guide_of):
    guide = guide_of(parameters)
    assert gaps(guide) == [("", "schema")]
    assert guide.allowed(md.required()) == ("spare",)


def test_walks_end_where_a_schema_branches_recursively(tiny_tokenizer):
    node = record(["a", "b"], left={"$ref": "#/properties/v"}, right={"$ref": "#/properties/v"})
    guide = guide_for(as_argument(node), tiny_tokenizer)
    assert [call.errors for call in walked_calls(guide, "f", range(10))] == [[]] * 10
