"""Large schemas work, and those past a limit are refused by name."""

import pytest
from support.schemas import STRING, as_argument, errors, gaps, guide_for, passes, ref, walked_calls

import maskdecode as md
from maskdecode.schema.limits import MAX_CHAIN
from maskdecode.schema.normalise.normal import normalise
from maskdecode.schema.normalise.pruning import reachable
from maskdecode_kernels.machine.layout import MAX_DEPTH, MAX_SHAPES


def ladder(rungs, rung, last):
    """Definitions 0 to `rungs`, each made by `rung` from a reference to the next."""
    definitions = {str(n): rung(lambda n=n: ref(n + 1)) for n in range(rungs)}
    return as_argument(ref(0), **{"$defs": {**definitions, str(rungs): last}})


def nested(levels, wrap, innermost):
    for _ in range(levels):
        innermost = wrap(innermost)
    return innermost


def tagged(number):
    properties = {"kind": {"const": f"k{number}"}, f"field{number}": {"type": "integer"}}
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [f"word{n}" for n in range(10_000)]},
        {"oneOf": [{"const": f"word{n}", "title": "a word"} for n in range(10_000)]},
    ],
    ids=["enum", "oneOf"],
)
def test_ten_thousand_values(schema, tiny_tokenizer):
    guide = guide_for(as_argument(schema), tiny_tokenizer)
    assert gaps(guide) == []
    assert passes(guide, {"v": "word9999"})
    assert not passes(guide, {"v": "word10000"})


def test_ten_thousand_tools(tiny_tokenizer):
    tools = [{"name": f"tool{n}", "parameters": {"properties": {f"key{n}": STRING}}} for n in range(10_000)]
    guide = md.compile(tools, tiny_tokenizer)
    assert passes(guide, {"key9999": ""}, "tool9999")
    assert not passes(guide, {"key9998": ""}, "tool9999")


def test_a_length_bound_adds_no_states():
    def states(most):
        root, _ = normalise("f", as_argument({**STRING, "pattern": "^[a-z]+$", "maxLength": most}))
        (text,) = root.shapes[0].properties["v"].shapes
        assert text.max_length == most
        return len(text.language.edges)

    assert states(10) == states(1_000_000)


def test_the_widest_union_that_is_exact(tiny_tokenizer):
    guide = guide_for(as_argument({"oneOf": [tagged(n) for n in range(MAX_SHAPES)]}), tiny_tokenizer)
    assert gaps(guide) == []
    assert passes(guide, {"v": {"field62": 1, "kind": "k62"}})
    assert not passes(guide, {"v": {"field62": 1, "kind": "k61"}})


@pytest.mark.parametrize("inline", [False, True])
def test_a_recursive_union_counts_each_definition_once(inline, tiny_tokenizer):
    def node():
        return {"oneOf": [ref(n) for n in range(30)]} if inline else ref("node")

    nodes = {str(n): tagged(n) for n in range(30)}
    for schema in nodes.values():
        schema["properties"] |= {"first": node(), "rest": {"type": "array", "items": node()}}
    nodes["node"] = {"oneOf": [ref(n) for n in range(30)]}
    guide = guide_for(as_argument(node(), **{"$defs": nodes}), tiny_tokenizer)
    assert gaps(guide) == []
    for kind, valid in (("k2", True), ("k3", False)):
        inner = {"field2": 0, "kind": kind}
        assert passes(guide, {"v": {"first": inner, "field1": 0, "kind": "k1"}}) == valid
        assert passes(guide, {"v": {"rest": [inner], "field1": 0, "kind": "k1"}}) == valid


def test_a_definition_costs_its_keys_once(tiny_tokenizer):
    models = {
        str(n): {"properties": {f"key{k}": ref((n + k) % 100) for k in range(50)}, "type": "object"}
        for n in range(100)
    }
    guide = guide_for(as_argument(ref(0), **{"$defs": models}), tiny_tokenizer)
    assert passes(guide, {"v": {"key49": {"key7": {}}}})
    assert not passes(guide, {"v": {"key49": {"key50": {}}}})


def test_a_wider_union_is_merged_in_pairs(tiny_tokenizer):
    guide = guide_for(as_argument({"oneOf": [tagged(n) for n in range(120)]}), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", "oneOf")]
    assert all(passes(guide, {"v": {f"field{n}": 1, "kind": f"k{n}"}}) for n in range(120))
    assert sum(passes(guide, {"v": {"field7": 1, "kind": f"k{n}"}}) for n in range(121)) <= 2
    assert not passes(guide, {"v": {"field7": "", "kind": "k7"}})
    assert errors(guide, {"v": {"kind": "k7"}})
    assert len(list(walked_calls(guide, "f", range(3)))) == 3


@pytest.mark.parametrize(
    "branch, instance",
    [
        (lambda n: {**STRING, "pattern": f"^{n}:"}, lambda n: f"{n}:x"),
        (lambda n: {"type": "integer", "minimum": 3 * n, "maximum": 3 * n + 1}, lambda n: 3 * n),
        (lambda n: {"const": [n, [n]]}, lambda n: [n, [n]]),
    ],
    ids=["strings", "numbers", "arrays"],
)
def test_merging_refuses_no_branch(branch, instance, tiny_tokenizer):
    parameters = as_argument({"anyOf": [branch(n) for n in range(150)]})
    root, _ = normalise("f", parameters)
    assert max(len(value.shapes) for value in reachable(root)) == MAX_SHAPES
    guide = guide_for(parameters, tiny_tokenizer)
    assert set(gaps(guide)) == {("/properties/v", "anyOf")}
    assert all(passes(guide, {"v": instance(n)}) for n in range(0, 150, 7))


@pytest.mark.parametrize("union", ["allOf", "anyOf"])
def test_references_that_fan_out_and_meet_again_are_cheap(union, tiny_tokenizer):
    guide = guide_for(ladder(40, lambda below: {union: [below(), below()]}, STRING), tiny_tokenizer)
    assert passes(guide, {"v": "a"})
    assert errors(guide, {"v": "a"}) == []
    assert errors(guide, {"v": 1})


def test_recursion_stops_at_the_depth_limit(tiny_tokenizer):
    guide = guide_for(as_argument({"type": "array", "items": {"$ref": "#/properties/v"}}), tiny_tokenizer)
    deepest = nested(MAX_DEPTH - 2, lambda inner: [inner], [])
    assert passes(guide, {"v": deepest})
    assert errors(guide, {"v": deepest}) == []
    assert not passes(guide, {"v": [deepest]})


@pytest.mark.parametrize("levels, fits", [(MAX_DEPTH, True), (MAX_DEPTH + 1, False)])
def test_required_nesting_past_the_depth_limit_is_reported(levels, fits, tiny_tokenizer):
    guide = guide_for(nested(levels, as_argument, STRING), tiny_tokenizer)
    assert gaps(guide) == ([] if fits else [("", "schema")])
    assert passes(guide, nested(levels, lambda inner: {"v": inner}, "")) == fits


def test_depth_counts_the_cheapest_keys():
    properties = {"deep": nested(3, as_argument, STRING), "less": as_argument(STRING), "flat": STRING}
    depths = [
        normalise("f", {"properties": properties, "minProperties": n})[0].shapes[0].depth for n in range(4)
    ]
    assert depths == [1, 1, 2, 4]


def either(first, second):
    return {"anyOf": [first, second]}


def test_at_the_stated_limits(tiny_tokenizer):
    assert passes(guide_for(ladder(MAX_CHAIN - 1, lambda below: below(), STRING), tiny_tokenizer), {"v": ""})
    unions = [either({"required": [f"a{n}"]}, {"required": [f"b{n}"]}) for n in range(10)]
    assert passes(guide_for({"allOf": unions}, tiny_tokenizer), {f"a{n}": 0 for n in range(10)})


def forking(levels):
    """A countdown may start under any key `a`, so every subset of the countdowns can be running at once."""
    schema = ladder(levels, lambda below: {"properties": {"a": below(), "b": below()}}, STRING)
    schema["$defs"]["0"] = either({"properties": {"a": ref(0), "b": ref(0)}}, {"properties": {"a": ref(1)}})
    return schema


def one_enum_beside_many_rivals():
    listed = {"properties": {f"k{n}": ref("words") for n in range(100)}}
    rival = {"properties": {f"k{n}": {"const": f"k{n}"} for n in range(100)}}
    return {**either(listed, rival), "$defs": {"words": {"enum": [*map(str, range(5_000))]}}}


@pytest.mark.parametrize(
    "parameters, cause",
    [
        ({"$ref": "#"}, "reference cycle"),
        (ladder(2, lambda below: {"allOf": [below()]}, either(STRING, ref(0))), "reference cycle"),
        (ladder(MAX_CHAIN, lambda below: below(), STRING), "in a row"),
        (
            {"allOf": [either({"required": [f"a{n}"]}, {"required": [f"b{n}"]}) for n in range(40)]},
            "combinations",
        ),
        (
            as_argument({"allOf": [either({"pattern": f"a{n}"}, {"pattern": f"b{n}"}) for n in range(12)]}),
            "combinations",
        ),
        (ladder(40, lambda below: {"oneOf": [below(), below()]}, STRING), "combinations"),
        (forking(30), "combinations"),
        (one_enum_beside_many_rivals(), "combinations"),
        ({"properties": {f"k{n}": {"$ref": "#"} for n in range(10_000)}}, "keys"),
    ],
    ids=["self", "cycle", "chain", "allOf of anyOf", "patterns", "oneOf", "recursive unions", "enum", "wide"],
)
def test_past_a_limit(parameters, cause, tiny_tokenizer):
    with pytest.raises(md.LimitError, match=f"tool 'f'.*{cause}"):
        guide_for(parameters, tiny_tokenizer)


def test_nesting_far_past_pythons_recursion_limit(tiny_tokenizer):
    with pytest.raises(md.LimitError, match="nest"):
        guide_for(nested(5_000, as_argument, STRING), tiny_tokenizer)


def test_a_pattern_past_its_cap_is_relaxed_alone(tiny_tokenizer):
    guide = guide_for(as_argument({**STRING, "pattern": "a[ab]{20}$", "minLength": 2}), tiny_tokenizer)
    assert gaps(guide) == [("/properties/v", "pattern")]
    assert not passes(guide, {"v": "a"})
    assert errors(guide, {"v": "ab"})
    assert errors(guide, {"v": "a" * 21}) == []
