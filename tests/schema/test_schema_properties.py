"""Generated schemas: the mask agrees with plain `jsonschema` in both directions.

Set MASKDECODE_EXAMPLES for a longer run, which is then not seeded.
"""

import json
import os
import random
import re
from fractions import Fraction
from itertools import product

from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, ValidationError, validators
from support.schemas import as_argument, guide_for, parsed, passes, walked_calls

import maskdecode as md
from maskdecode_kernels.machine.layout import REMEMBERED_KEYS

EXAMPLES = os.environ.get("MASKDECODE_EXAMPLES")

AS_SPECIFIED = {"undeclared_keys": "allow"}
KEYS = ["a", "b", "ab", "é"]
NUMBERS = [0, 1, 2, 3, 6, -2, 0.3, 0.5, 0.25, 2.5, -1.5, 19.99, 10**20]
SCALARS = [None, True, False, *NUMBERS, "", "a", "b", "ab", "abab", 'a"\n', "🦉é", "/a", "/~b", "0/ab"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["a", "^a", "b$", "^[ab]*$", "^(ab)+$", "^(a|b|ab)$", "^[^a]{1,2}$"]
FORMATS = {
    "json-pointer": lambda text: text[:1] in ("", "/") and not re.search("~(?![01])", text),
    "relative-json-pointer": re.compile(r"(0|[1-9][0-9]*)([+-][1-9][0-9]*)?(#|(/([^~]|~[01])*)?)").fullmatch,
}

keys = st.sampled_from(KEYS)
key_lists = st.lists(keys, max_size=2, unique=True)
counts = st.integers(0, 3)
bounds = st.sampled_from([-2, 0, 0.5, 1, 2.5, 3, 6, 10**20])
patterns = st.sampled_from(PATTERNS)
formats = st.sampled_from(sorted(FORMATS))
constants = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def some_of(draw, keywords, most):
    chosen = draw(st.lists(st.sampled_from(sorted(keywords)), min_size=1, max_size=most, unique=True))
    return {keyword: draw(keywords[keyword]) for keyword in chosen}


def typed(name, keywords, most):
    return st.builds(
        lambda head, rest: head | rest, st.sampled_from([{"type": name}, {}]), some_of(keywords, most)
    )


STRING_KEYWORDS = {"minLength": counts, "maxLength": counts, "pattern": patterns, "format": formats}
NUMBER_KEYWORDS = {
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bounds),
    "multipleOf": st.sampled_from([1, 2, 3, 0.5, 0.1, 0.01, 1.5]),
}
strings = typed("string", STRING_KEYWORDS, 3)
enums = st.fixed_dictionaries({"enum": st.lists(constants, min_size=1, max_size=4)})
leaves = st.one_of(
    st.fixed_dictionaries({"type": st.lists(st.sampled_from(TYPES), min_size=1, max_size=2, unique=True)}),
    strings,
    typed("integer", NUMBER_KEYWORDS, 3),
    typed("number", NUMBER_KEYWORDS, 3),
    enums,
    st.fixed_dictionaries({"const": constants}),
    st.booleans(),
)


def composites(inner):
    # A reference only ever stands below a key or an item, so every cycle describes a value.
    below = st.one_of(inner, inner, inner, st.just({"$ref": "#/$defs/v"}))
    properties = st.dictionaries(keys, below, min_size=1, max_size=3)
    branches = st.lists(inner, min_size=1, max_size=3)
    array_keywords = {
        "items": below,
        "prefixItems": st.lists(below, min_size=1, max_size=2),
        "minItems": counts,
        "maxItems": counts,
        "uniqueItems": st.just(True),
    }
    object_keywords = {
        "properties": properties,
        "required": key_lists,
        "additionalProperties": below,
        "propertyNames": strings | st.fixed_dictionaries({"enum": key_lists}),
        "patternProperties": st.dictionaries(patterns, below, min_size=1, max_size=2),
        "dependentRequired": st.dictionaries(keys, key_lists, max_size=2),
        "dependentSchemas": st.dictionaries(keys, inner, min_size=1, max_size=2),
        "minProperties": counts,
        "maxProperties": counts,
    }
    listed = st.fixed_dictionaries({"enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=4)})
    few = listed | st.sampled_from([{"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 2}])
    plain = st.one_of(
        st.fixed_dictionaries({"uniqueItems": st.just(True), "items": few}, optional={"minItems": counts}),
        typed("array", array_keywords, 3),
        typed("object", object_keywords, 4),
        st.fixed_dictionaries({"type": st.just("object"), "properties": properties, "required": key_lists}),
    )
    unions = some_of(dict.fromkeys(["allOf", "anyOf", "oneOf"], branches), 2)
    # Conditions mostly look at a tag, or at which keys there are.
    tags = st.dictionaries(keys, listed, min_size=1, max_size=2)
    containing = st.fixed_dictionaries({"contains": below})
    tests = st.one_of(inner, plain, some_of({"properties": tags, "required": key_lists}, 2), containing)
    conditions = st.one_of(
        st.fixed_dictionaries({"not": tests}),
        st.fixed_dictionaries({"if": tests, "then": tests}, optional={"else": tests}),
        st.fixed_dictionaries({"oneOf": st.lists(tests, min_size=2, max_size=3)}),
    )
    beside = st.one_of(unions, conditions, conditions, enums, containing)
    # Containers that are followed side by side take the compiler's least trodden paths.
    rivals = st.fixed_dictionaries({"anyOf": st.lists(plain, min_size=2, max_size=3)})
    joined = st.builds(lambda first, second: first | second, plain, beside)
    return st.one_of(plain, unions, rivals, conditions, joined, joined)


schemas = composites(st.recursive(leaves, composites, max_leaves=6)) | leaves


def near(schema, rng, depth=0):
    """A value that follows the outline of `schema`, so that it is often valid and often nearly so."""
    if not isinstance(schema, dict) or depth > 4 or rng.random() < 0.1:
        return rng.choice([*SCALARS, [], {}])
    for union in ("allOf", "anyOf", "oneOf"):
        if union in schema and rng.random() < 0.7 and isinstance(branch := rng.choice(schema[union]), dict):
            return near({key: value for key, value in schema.items() if key != union} | branch, rng, depth)
    for condition in ("not", "if", "then", "else"):
        if isinstance(inner := schema.get(condition), dict) and rng.random() < 0.4:
            return near({key: value for key, value in schema.items() if key != condition} | inner, rng, depth)
    if "const" in schema or schema.get("enum"):
        return shuffled(rng.choice(schema.get("enum") or [schema["const"]]), rng)
    described = str(schema.get("type", [*schema])).lower()
    if any(word in described for word in ("object", "propert", "required")):
        names = {*schema.get("required", ()), *rng.sample([*KEYS, "zz"], rng.randrange(4))}
        declared = schema.get("properties", {})
        other = rng.choice(
            [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
        )
        if declared and rng.random() < 0.5:
            names &= {*declared, *schema.get("required", ())}
        return shuffled({key: near(declared.get(key, other), rng, depth + 1) for key in sorted(names)}, rng)
    if "array" in described or "items" in described:
        items = schema.get("prefixItems", []) + [schema.get("items")] * 4
        return [near(item, rng, depth + 1) for item in items[: rng.randrange(5)]]
    kinds = str if "string" in described else (int, float) if "mum" in str(schema) else object
    return rng.choice([value for value in SCALARS if isinstance(value, kinds)])


def shuffled(value, rng):
    return dict(rng.sample([*value.items()], len(value))) if isinstance(value, dict) else value


def judge_of(parameters):
    """Python's `$` also matches before a last newline; its `\\Z` is ECMAScript's `$`."""
    verdicts = {}

    def follow_once(checker, target, instance, schema):
        """Or a deep call through a recursive union would take exponential time."""
        if (key := (target, repr(instance))) not in verdicts:
            verdicts[key] = any(Draft202012Validator.VALIDATORS["$ref"](checker, target, instance, schema))
        return [ValidationError(target)] if verdicts[key] else []

    def in_decimals(checker, step, instance, schema):
        is_off = checker.is_type(instance, "number") and Fraction(str(instance)) % Fraction(str(step))
        return [ValidationError("not a multiple")] if is_off else []

    def in_format(checker, name, instance, schema):
        return [ValidationError(name)] if isinstance(instance, str) and not FORMATS[name](instance) else []

    rules = {"$ref": follow_once, "multipleOf": in_decimals, "format": in_format}
    judge = validators.extend(Draft202012Validator, rules)
    return judge(json.loads(json.dumps(parameters).replace('$"', '\\\\Z"')))


def readings(judge, schemas, instance):
    """Each set of schemas that applies to a valid `instance`, by one choice of the branches that it meets."""
    choices = []
    for schema in (schema for schema in schemas if isinstance(schema, dict)):
        conjuncts = schema.get("allOf", []) + ([judge.schema["$defs"]["v"]] if "$ref" in schema else [])
        choices += [[[schema]], readings(judge, conjuncts, instance)]
        for branches in (schema[union] for union in ("anyOf", "oneOf") if union in schema):
            met = [branch for branch in branches if judge.evolve(schema=branch).is_valid(instance)]
            choices.append([parts for branch in met for parts in readings(judge, [branch], instance)])
    return [[part for parts in chosen for part in parts] for chosen in product(*choices)]


def declares(schema, key):
    if not isinstance(schema, dict):
        return False
    sometimes = [*map(schema.get, ("if", "then", "else")), *schema.get("dependentSchemas", {}).values()]
    named = [*schema.get("properties", ()), *schema.get("required", ())]
    return key in named or any(declares(inner, key) for inner in sometimes)


def keeps_to_declared_keys(judge, schemas, instance):
    """Whether the default rule surely lets a valid instance by. It leaves out some ways to declare a key."""

    def patterned(part, key):
        return [
            rule for pattern, rule in part.get("patternProperties", {}).items() if re.search(pattern, key)
        ]

    def key_fits(parts, key):
        is_closed = any("properties" in part for part in parts)
        if is_closed and not any(declares(part, key) or patterned(part, key) for part in parts):
            return False
        below = []
        for part in parts:
            named = [rule for name, rule in part.get("properties", {}).items() if name == key]
            below += named + patterned(part, key) or [part.get("additionalProperties")]
        return keeps_to_declared_keys(judge, below, instance[key])

    def item_fits(parts, index):
        below = [[*part.get("prefixItems", [])[index:], part.get("items")][0] for part in parts]
        return keeps_to_declared_keys(judge, below, instance[index])

    if not isinstance(instance, dict | list):
        return True
    fits, steps = (key_fits, instance) if isinstance(instance, dict) else (item_fits, range(len(instance)))
    return any(all(fits(parts, step) for step in steps) for parts in readings(judge, schemas, instance))


@settings(
    max_examples=int(EXAMPLES or 150),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    schema=schemas,
    seed=st.integers(0, 2**32),
    at_root=st.booleans(),
    format=st.sampled_from(["hermes", "qwen-xml"]),
    reading=st.sampled_from([AS_SPECIFIED, AS_SPECIFIED, {**AS_SPECIFIED, "key_order": "declared"}, {}, {}]),
)
def test_the_mask_agrees_with_jsonschema(tiny_tokenizer, schema, seed, at_root, format, reading):
    reference = {"$ref": "#/$defs/v"}
    parameters = {"type": "object", **(reference if at_root else as_argument(reference))}
    parameters["$defs"] = {"v": schema}
    try:
        guide = guide_for(parameters, tiny_tokenizer, format=format, **reading)
    except md.LimitError:  # unions that recur under allOf can multiply without end
        reject()
    judge, rng = judge_of(parameters), random.Random(seed)
    offered = "f" in guide.allowed(md.required())
    exact = all(entry.keyword == "schema" for entry in guide.unenforced)  # those relax nothing

    for value in [near(schema, rng) for _ in range(12)]:
        arguments = value if at_root and isinstance(value, dict) else {"v": value}
        valid, passed = judge.is_valid(arguments), passes(guide, arguments)
        # The other readings refuse some valid calls on purpose.
        if valid and not reading:
            assert passed or not keeps_to_declared_keys(judge, [judge.schema], arguments), arguments
        elif valid and reading == AS_SPECIFIED:
            assert passed, arguments
        call = parsed(guide, arguments)
        if format == "hermes":
            assert call.arguments == arguments
        else:  # a raw 5 may be read as "5"
            valid = judge.is_valid(call.arguments)
        if passed:
            assert valid or not exact, arguments
        if passed or reading:
            assert valid == (not call.errors), arguments
        assert valid or call.errors, arguments

    # Where few keys are allowed, or more are written than it remembers, the mask may let one be repeated.
    has_few_keys = "propertyNames" in str(schema) or "patternProperties" in str(schema)
    for call in walked_calls(guide, "f", range(seed, seed + 3) if offered else ()):
        may_repeat = has_few_keys or str(call.arguments).count(":") > REMEMBERED_KEYS
        repeats = may_repeat and any("more than once" in error for error in call.errors)
        repeats |= str(call.arguments).count(",") > REMEMBERED_KEYS and "non-unique" in str(call.errors)
        assert not call.errors or repeats or not exact, call.arguments
        assert call.errors or judge.is_valid(call.arguments), call.arguments
