"""Reads the dialects that tools are written in as one: draft 2020-12, plus `nullable`.

The mask and the validator both start from `Subschema.keywords`, so they cannot read a schema differently.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from maskdecode.automata.dfa import TooManyStates
from maskdecode.automata.grammar import compile_grammar
from maskdecode.automata.grammar_syntax import GrammarError
from maskdecode.errors import LimitError, SchemaError
from maskdecode.schema.limits import Budget
from maskdecode.schema.read.discriminators import Family, read_family
from maskdecode.schema.read.references import Dangling, References, Unresolved
from maskdecode.schema.scalars.string_formats import spells_out_a_time
from maskdecode.schema.shapes import GapKind
from maskdecode.spec.grammars import GRAMMAR, SYNTAXES, Grammar
from maskdecode.spec.pointers import pointer

Types = frozenset[str]
"""JSON Schema's type names. "number" is the numbers that are not whole, so that sets combine plainly."""

ARRAY, OBJECT, STRING = (frozenset({name}) for name in ("array", "object", "string"))
NUMBERS = frozenset({"integer", "number"})
ALL_TYPES = NUMBERS | {"array", "boolean", "null", "object", "string"}

_TYPE_NAMES: dict[str, Types] = {
    name: types
    for names, types in {
        "array list tuple": ARRAY,
        "boolean bool": frozenset({"boolean"}),
        "integer int": frozenset({"integer"}),
        "null none nonetype": frozenset({"null"}),
        "number float double": NUMBERS,
        "object dict": OBJECT,
        "string str": STRING,
        "any": ALL_TYPES,
    }.items()
    for name in names.split()
}

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_IN_PLACE = frozenset({*REFERENCES, "allOf", "anyOf", "oneOf", "if", "dependentSchemas"})


class Gap(NamedTuple):
    """A keyword that is relaxed: an `Unenforced` without its tool."""

    path: str
    keyword: str
    reason: str
    kind: GapKind = "relaxed"


class Malformed(Exception):
    """A keyword's value has the wrong form; the message says which form is right."""


class Subschema:
    """One schema object, read when first asked for. Compared by identity."""

    def __init__(self, document: Document, raw: Any, path: str) -> None:
        self.document = document
        self.raw = raw
        self.path = path
        self.faults: list[Gap] = []  # what reading `keywords` left out as unreadable

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The constraints, well formed and with Subschemas for children. Annotations are left out."""
        raw = self.raw
        if not isinstance(raw, dict):
            self.faults.append(self.malformed("schema", "a schema is an object, true or false"))
            return {}
        if "$ref" in raw and self.document.draft <= 7:  # where `$ref` hides the keywords beside it
            raw = {keyword: raw[keyword] for keyword in ("$ref", "nullable") if keyword in raw}
        found: dict[str, Any] = {}
        for keyword, value in raw.items():
            reader = _READERS.get(keyword)
            if reader is None or (value is None and keyword != "const"):  # SDKs dump unset fields as null
                continue
            try:
                found[keyword] = reader(self, keyword, value)
            except Malformed as right_form:
                self.faults.append(self.malformed(keyword, f"its value must be {right_form}"))
            except Dangling as reason:
                self.faults.append(self.gap(keyword, str(reason), "dangling"))
            except Unresolved as reason:
                self.faults.append(self.gap(keyword, str(reason)))
        if not _REWRITTEN.isdisjoint(found):
            _rewrite(self, found)
        if "properties" in found:
            _collect_required_flags(raw["properties"], found)
        if "enum" in found and "type" in found and "string" not in found["type"]:
            _read_quoted_numbers(found)
        if "pattern" in found and "format" in found:
            _read_local_times(found)
        if GRAMMAR in found:
            _read_grammar_as_pattern(self, found)
        if "discriminator" in raw:
            _tag_branches(self, found)
        return found

    @cached_property
    def lists_only_strings(self) -> bool:
        """Whether its `enum` is of the usual kind, which needs no look at each value."""
        return set(map(type, self.keywords["enum"])) == {str}

    @property
    def unresolved(self) -> list[Gap]:
        return [fault for fault in self.faults if fault.keyword in REFERENCES]

    def child(self, raw: Any, keyword: str, step: str | int | None = None) -> Subschema:
        path = f"{self.path}/{keyword}"
        return self.document.at(raw, path if step is None else pointer(path, step))

    def gap(self, keyword: str, reason: str, kind: GapKind = "relaxed") -> Gap:
        """Names `keyword` as the tool's author spelled it."""
        if isinstance(self.raw, dict) and keyword not in self.raw:
            keyword = _SPELLINGS.get(keyword, keyword)
        return Gap(self.path, keyword, reason, kind)

    def malformed(self, keyword: str, problem: str) -> Gap:
        return self.gap(keyword, f"malformed: {problem}", "malformed")


class Document:
    """The subschemas of one tool.

    Those of a `passive` document constrain a value without declaring keys or refusing undeclared ones.
    A `probing` one is passive too, and serves only to ask whether some value exists.
    """

    def __init__(self, raw: Any, budget: Budget, *, passive: bool = False, probing: bool = False) -> None:
        self.raw = raw
        self.budget = budget
        self.passive = passive or probing
        self.probing = probing
        self.is_arguments = True  # so that the root must be an object
        self.beside: list[Subschema] = []  # what the root must meet as well
        self._subschemas: dict[int, Subschema] = {}
        self._mentions: dict[frozenset[Subschema], Subschema] = {}
        self._families: dict[int, Family | None] = {}

    @cached_property
    def draft(self) -> int:
        """3 to 7, or 2020 for anything later or unnamed."""
        named = re.search(r"draft-0([3-7])", str(self.raw.get("$schema")))
        return int(named[1]) if named else 2020

    @cached_property
    def references(self) -> References:
        return References(self.raw, self.draft)

    def at(self, raw: Any, path: str) -> Subschema:
        if shared := _shared(raw):
            return shared
        if not isinstance(raw, dict):
            return Subschema(self, raw, path)
        if id(raw) not in self._subschemas:
            self.budget.spend(1, path)
            self._subschemas[id(raw)] = Subschema(self, raw, path)
        return self._subschemas[id(raw)]

    def family(self, parent: dict[str, Any], path: str) -> Family | None:
        """What the `discriminator` of `parent` says."""
        if id(parent) not in self._families:
            self._families[id(parent)] = read_family(parent, path, self.references)
        return self._families[id(parent)]

    def mention(self, subschemas: list[Subschema]) -> Subschema:
        """A schema that constrains nothing, yet declares the keys that `subschemas` do, at any depth."""
        key, path = frozenset(subschemas), subschemas[0].path
        if key not in self._mentions:
            self.budget.spend(len(subschemas), path)
            condition, mention = Subschema(self, {}, path), Subschema(self, {}, path)
            condition.keywords, mention.keywords = {"anyOf": subschemas}, {"if": condition}
            self._mentions[key] = mention
        return self._mentions[key]


def _only(types: Types) -> Subschema:
    subschema = Subschema(Document({}, Budget("")), {}, "")
    subschema.keywords = {} if types == ALL_TYPES else {"type": types}
    return subschema


PLAIN = {types: _only(types) for types in (*_TYPE_NAMES.values(), frozenset())}
"""Most subschemas say no more than a type. All tools share these."""

ANYTHING, IMPOSSIBLE = PLAIN[ALL_TYPES], PLAIN[frozenset()]
_PLAIN_BY_NAME = {name: PLAIN[types] for name, types in _TYPE_NAMES.items()}


def _shared(raw: Any) -> Subschema | None:
    if isinstance(raw, dict):
        if _BEYOND_TYPE.isdisjoint(raw) and isinstance(name := raw.get("type", "any"), str):
            return _PLAIN_BY_NAME.get(name)
    elif isinstance(raw, bool):
        return ANYTHING if raw else IMPOSSIBLE
    return None


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


# One reader for each form that a keyword's value takes.


def _read_type(owner: Subschema, keyword: str, value: Any) -> Types:
    if isinstance(value, list) and value:
        return frozenset().union(*(_read_type(owner, keyword, str(name)) for name in value))
    if isinstance(value, str) and value.lower() in _TYPE_NAMES:
        return _TYPE_NAMES[value.lower()]
    raise Malformed(f"one or more of {', '.join(sorted(ALL_TYPES))}")


def _read_schema(owner: Subschema, keyword: str, value: Any) -> Subschema:
    if not isinstance(value, dict | bool):
        raise Malformed("a schema")
    return owner.child(value, keyword)


def _read_key_schema(owner: Subschema, keyword: str, value: Any) -> Subschema:
    """For a dict whose keys are an IntEnum, pydantic refers to the enum itself, though keys are strings."""
    target = value
    if isinstance(value, dict) and len(value) == 1 and isinstance(reference := value.get("$ref"), str):
        with suppress(Unresolved):
            target, _ = owner.document.references.resolve(reference, owner.path, dynamic=False)
    is_numeric = isinstance(target, dict) and target.get("type") in ("integer", "number")
    if is_numeric and isinstance(listed := target.get("enum"), list):
        value = {"enum": [json.dumps(number) for number in listed if is_number(number)]}
    return _read_schema(owner, keyword, value)


def _read_schemas(owner: Subschema, keyword: str, value: Any) -> list[Subschema]:
    if not isinstance(value, list) or (not value and keyword in ("anyOf", "oneOf")):
        raise Malformed("a list of schemas")
    owner.document.budget.spend(3 * len(value), owner.path)
    return [owner.child(item, keyword, index) for index, item in enumerate(value)]


def _read_items(owner: Subschema, keyword: str, value: Any) -> Subschema | list[Subschema]:
    read = _read_schemas if isinstance(value, list) else _read_schema
    return read(owner, keyword, value)


def _read_schema_map(owner: Subschema, keyword: str, value: Any) -> dict[str, Subschema]:
    if value == []:  # how PHP and Lua write an empty object
        return {}
    if not isinstance(value, dict):
        raise Malformed("an object of schemas")
    if keyword == "dependentSchemas" and not all(isinstance(item, dict | bool) for item in value.values()):
        owner.faults.append(owner.malformed(keyword, "each of its values must be a schema"))
        value = {name: item for name, item in value.items() if isinstance(item, dict | bool)}
    return {name: _shared(item) or owner.child(item, keyword, name) for name, item in value.items()}


def _read_names(owner: Subschema, keyword: str, value: Any) -> list[str]:
    if keyword == "required" and isinstance(value, bool):  # draft 3's flag is read by the parent
        return []
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise Malformed("a list of key names")
    return value


def _read_dependencies(owner: Subschema, keyword: str, value: Any) -> dict[str, list[str] | Subschema]:
    if not isinstance(value, dict):
        raise Malformed("an object")
    return {
        name: owner.child(needs, keyword, name)
        if keyword == "dependencies" and isinstance(needs, dict | bool)
        else _read_names(owner, keyword, [needs] if isinstance(needs, str) else needs)
        for name, needs in value.items()
    }


def _read_reference(owner: Subschema, keyword: str, value: Any) -> Subschema:
    if not isinstance(value, str):
        raise Malformed("a string")
    document = owner.document
    target, path = document.references.resolve(value, owner.path, dynamic=keyword != "$ref")
    if not isinstance(target, dict | bool):
        raise Dangling(f"{value!r} points at something that is not a schema")
    if isinstance(target, dict) and "discriminator" in target:
        family = document.family(target, path)
        if family and id(owner.raw) in family.heirs:
            target = family.base
    return document.at(target, path)


def _read_count(owner: Subschema, keyword: str, value: Any) -> int:
    if not is_number(value) or value < 0 or value != int(value):
        raise Malformed("a whole number, zero or more")
    return int(value)


def _read_values(owner: Subschema, keyword: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise Malformed("a list")
    owner.document.budget.spend(len(value) // 10, owner.path)
    return value


def _read_grammar(owner: Subschema, keyword: str, value: Any) -> Grammar:
    match value:
        case {"syntax": str(syntax), "definition": str(definition)} if syntax in (*SYNTAXES, "ecmascript"):
            grammar = Grammar(syntax, definition)
        case _:
            raise Malformed("an object with a syntax and a definition")
    tool = owner.document.budget.tool
    subject = f"The grammar of tool {tool!r}" if tool else "The grammar of the text"
    try:
        compile_grammar(grammar)
    except GrammarError as error:
        raise SchemaError(f"{subject}, {error}.") from None
    except TooManyStates as reason:
        raise LimitError(f"{subject} is too large: {reason}. Simplify it, or lower its counts.") from None
    return grammar


_Reader = Callable[[Subschema, str, Any], Any]


def _read_if(is_right: Callable[[Any], bool], right_form: str) -> _Reader:
    def read(owner: Subschema, keyword: str, value: Any) -> Any:
        if not is_right(value):
            raise Malformed(right_form)
        return value

    return read


_READERS: dict[str, _Reader] = {
    keyword: reader
    for keywords, reader in {
        "type": _read_type,
        "additionalItems additionalProperties contains else if not then": _read_schema,
        "unevaluatedItems unevaluatedProperties": _read_schema,
        "propertyNames": _read_key_schema,
        "allOf anyOf oneOf prefixItems": _read_schemas,
        "items": _read_items,
        "dependentSchemas patternProperties properties": _read_schema_map,
        "required": _read_names,
        "dependencies dependentRequired": _read_dependencies,
        " ".join(REFERENCES): _read_reference,
        "maxContains maxItems maxLength maxProperties": _read_count,
        "minContains minItems minLength minProperties": _read_count,
        "enum": _read_values,
        GRAMMAR: _read_grammar,
        "const": lambda owner, keyword, value: value,
        "maximum minimum": _read_if(is_number, "a finite number"),
        "exclusiveMaximum exclusiveMinimum": _read_if(
            lambda value: is_number(value) or isinstance(value, bool), "a finite number"
        ),
        "multipleOf": _read_if(lambda value: is_number(value) and value > 0, "a number above zero"),
        "format pattern": _read_if(lambda value: isinstance(value, str), "a string"),
        "nullable uniqueItems": _read_if(lambda value: isinstance(value, bool), "true or false"),
    }.items()
    for keyword in keywords.split()
}
KEYWORDS = frozenset(_READERS)
_BEYOND_TYPE = KEYWORDS - {"type"}
_SPELLINGS = {
    "dependentRequired": "dependencies",
    "dependentSchemas": "dependencies",
    "enum": "const",
    "pattern": GRAMMAR,
}
_REWRITTEN = frozenset(
    {"additionalItems", "const", "dependencies", "exclusiveMaximum", "exclusiveMinimum"}
    | {"items", "not", "unevaluatedItems", "unevaluatedProperties", *REFERENCES}
)


def _rewrite(owner: Subschema, found: dict[str, Any]) -> None:
    """Replaces older and roundabout spellings by the plainest one."""
    additional_items = found.pop("additionalItems", None)
    if isinstance(found.get("items"), list):
        found["prefixItems"] = found.pop("items")
        if additional_items:
            found["items"] = additional_items
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(found.get(exclusive), bool):  # draft 4's flag on the inclusive bound
            is_exclusive = found.pop(exclusive)
            if is_exclusive and inclusive in found:
                found[exclusive] = found.pop(inclusive)
    for name, needs in found.pop("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        found.setdefault(keyword, {}).setdefault(name, needs)

    if _IN_PLACE.isdisjoint(found) and not owner.faults:
        if "unevaluatedProperties" in found:
            found.setdefault("additionalProperties", found.pop("unevaluatedProperties"))
        if "unevaluatedItems" in found and "contains" not in found:
            found.setdefault("items", found.pop("unevaluatedItems"))

    conjuncts = [found.pop(keyword) for keyword in REFERENCES if keyword in found]
    if conjuncts:
        found["$ref"] = conjuncts.pop(0)
    if "const" in found and "enum" in found:
        conjuncts.append(owner.document.at({"const": found.pop("const")}, owner.path))
    elif "const" in found:
        found["enum"] = [found.pop("const")]
    if found.get("not") is ANYTHING:
        found["type"] = frozenset()
    if found.get("not") in (ANYTHING, IMPOSSIBLE):
        del found["not"]
    if conjuncts:
        found["allOf"] = [*conjuncts, *found.get("allOf", ())]


def _read_quoted_numbers(found: dict[str, Any]) -> None:
    """Gemini's `enum` holds only strings, so it lists the numbers of a numeric type in quotes."""
    listed = found["enum"]
    if "integer" in found["type"] and all(isinstance(v, str) and _NUMBER.fullmatch(v) for v in listed):
        found["enum"] = [json.loads(value) for value in listed]


def _read_local_times(found: dict[str, Any]) -> None:
    """zod names RFC 3339's formats beside a pattern that leaves out the seconds or offset that they need."""
    if found["format"] in ("time", "date-time") and spells_out_a_time(found["pattern"]):
        found["format"] = f"iso-{found['format']}"


def _read_grammar_as_pattern(owner: Subschema, found: dict[str, Any]) -> None:
    """From here on, a `pattern` is a string or a Grammar."""
    if "pattern" in found:
        pattern = owner.document.at({"pattern": found["pattern"]}, owner.path)
        found["allOf"] = [pattern, *found.get("allOf", ())]
    found["pattern"] = found.pop(GRAMMAR)


def _tag_branches(owner: Subschema, found: dict[str, Any]) -> None:
    """Holds the discriminator's key to the values that pick each branch."""
    family = owner.document.family(owner.raw, owner.path)
    if family and (branches := found.get(family.union)):
        for index, tag in family.tags.items():
            branches[index] = owner.document.at({"allOf": [branches[index].raw, tag]}, branches[index].path)


def _collect_required_flags(properties: Any, found: dict[str, Any]) -> None:
    """Draft 3, and many a hand-written tool, puts `"required": true` on the property itself."""
    flagged = [
        name
        for name, subschema in found["properties"].items()
        if subschema.path and isinstance(raw := properties[name], dict) and raw.get("required") is True
    ]
    if flagged:
        found["required"] = list(dict.fromkeys([*found.get("required", ()), *flagged]))
