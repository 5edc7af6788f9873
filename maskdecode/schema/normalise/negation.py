"""The schema of the values that another schema refuses.

A value fails a schema by failing one keyword, so a negation is a union of the ways to fail. Five keywords
exist only here. `notEnum`, `notFormat` and `notPattern` hold what a scalar must avoid. `strayItem` and
`strayKey` hold a schema whose rule for its other items or keys is broken, and `conditions` settles them.

Where no shape says how a keyword fails, that way admits its whole type and carries a gap. So a negation may
be too wide, and never too narrow.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import Any

from maskdecode.schema.normalise.terms import schema_of
from maskdecode.schema.read.dialects import (
    ALL_TYPES,
    ANYTHING,
    ARRAY,
    IMPOSSIBLE,
    NUMBERS,
    OBJECT,
    STRING,
    Document,
    Gap,
    Subschema,
    Types,
)
from maskdecode.schema.scalars.admitted import identity
from maskdecode.schema.scalars.string_formats import is_known_format
from maskdecode.schema.shapes import GapKind

Keywords = dict[str, Any]

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED = {"Length": STRING, "Items": ARRAY, "Properties": OBJECT}
_NO_OPPOSITE = {
    "multipleOf": NUMBERS,
    "propertyNames": OBJECT,
    "unevaluatedItems": ARRAY,
    "unevaluatedProperties": OBJECT,
    "uniqueItems": ARRAY,
}


class Derived(Subschema):
    """Made for a condition, and not written in the tool. Its gaps are that condition's."""

    def __init__(self, negator: Negator) -> None:
        super().__init__(negator.document, {}, negator.origin.path)
        self.negator = negator

    def gap(self, keyword: str, reason: str, kind: GapKind = "relaxed") -> Gap:
        return self.negator.origin._replace(reason=reason, kind=kind)


class _Negation(Derived):
    """Worked out when first read, since a schema may lead back to itself."""

    def __init__(self, negator: Negator, positive: Subschema) -> None:
        super().__init__(negator)
        self._positive = positive

    @cached_property
    def keywords(self) -> Keywords:
        return self.negator.keywords_against(self._positive)


class Negator:
    """Derives subschemas for the condition at `origin`, from those of a passive `document`."""

    def __init__(self, document: Document, origin: Gap) -> None:
        self.document = document
        self.origin = origin
        self._negations = {ANYTHING: IMPOSSIBLE, IMPOSSIBLE: ANYTHING}
        self._relaxed: dict[tuple[str, Types], Subschema] = {}

    def negation(self, subschema: Subschema) -> Subschema:
        if subschema not in self._negations:
            self._negations[subschema] = _Negation(self, subschema)
        return self._negations[subschema]

    def derive(self, types: Types = ALL_TYPES, **keywords: Any) -> Subschema:
        self.document.budget.spend(1, self.origin.path)
        derived = Derived(self)
        derived.keywords = {"type": types, **keywords}
        return derived

    def relaxed(self, reason: str, types: Types = ALL_TYPES) -> Subschema:
        """Admits all values of `types`, and lists the condition if a call can reach one."""
        if (reason, types) not in self._relaxed:
            self._relaxed[reason, types] = derived = self.derive(types)
            derived.faults.append(derived.gap("", reason))
        return self._relaxed[reason, types]

    def without_opposite(self, keyword: str, types: Types) -> Subschema:
        return self.relaxed(f"the mask has no rule for a value that fails {keyword}", types)

    def keywords_against(self, subschema: Subschema) -> Keywords:
        keywords = subschema.keywords
        if subschema.faults:
            return {"$ref": self.relaxed(f"it has a {subschema.faults[0].keyword} that cannot be read")}
        ways = [
            *self._failed_scalars(subschema),
            *self._failed_arrays(subschema),
            *self._failed_objects(subschema),
            *self._failed_combinations(keywords),
        ]
        for keyword, types in _NO_OPPOSITE.items():
            if keywords.get(keyword) not in (None, False, ANYTHING):
                ways.append(self.without_opposite(keyword, types))
        return {"type": ALL_TYPES - {"null"} if keywords.get("nullable") else ALL_TYPES, "anyOf": ways}

    def _failed_scalars(self, subschema: Subschema) -> Iterator[Subschema]:
        keywords = subschema.keywords
        if "type" in keywords:
            yield self.derive(ALL_TYPES - keywords["type"])
        if "enum" in keywords:
            yield self._unlisted(subschema)
        for keyword, opposite in _OPPOSITE_BOUNDS.items():
            if keyword in keywords:
                yield self.derive(NUMBERS, **{opposite: keywords[keyword]})
        for counted, types in _COUNTED.items():
            least, most = f"min{counted}", f"max{counted}"
            if keywords.get(least):
                yield self.derive(types, **{most: keywords[least] - 1})
            if most in keywords:
                yield self.derive(types, **{least: keywords[most] + 1})
        if "pattern" in keywords:
            yield self.derive(STRING, notPattern=keywords["pattern"])
        if "format" in keywords and is_known_format(keywords["format"]):
            yield self.derive(STRING, notFormat=keywords["format"])

    def _unlisted(self, subschema: Subschema) -> Subschema:
        scalars, containers = [], []
        for index, value in enumerate(subschema.keywords["enum"]):
            if isinstance(value, dict | list):
                containers.append(self.negation(subschema.child(schema_of(value), "enum", index)))
            else:
                scalars.append(value)
        types = subschema.keywords.get("type", ALL_TYPES)
        return self.derive(types, notEnum=frozenset(map(identity, scalars)), allOf=containers)

    def _failed_arrays(self, subschema: Subschema) -> Iterator[Subschema]:
        keywords = subschema.keywords
        prefix, rest = keywords.get("prefixItems", ()), keywords.get("items", ANYTHING)
        for position, item in enumerate(prefix):
            self.document.budget.spend(position // 16, self.origin.path)
            failing = [*[ANYTHING] * position, self.negation(item)]
            yield self.derive(ARRAY, prefixItems=failing, minItems=position + 1)
        if rest is IMPOSSIBLE:
            yield self.derive(ARRAY, minItems=len(prefix) + 1)
        elif rest is not ANYTHING:
            yield self.derive(ARRAY, minItems=len(prefix) + 1, strayItem=subschema)
        if "contains" in keywords:
            fewest = keywords.get("minContains", 1)
            if fewest > 1 or "maxContains" in keywords:
                yield self.without_opposite("contains", ARRAY)
            elif fewest:
                yield self.derive(ARRAY, items=self.negation(keywords["contains"]))

    def _failed_objects(self, subschema: Subschema) -> Iterator[Subschema]:
        keywords = subschema.keywords
        declared, required = keywords.get("properties", {}), keywords.get("required", ())
        # A way past a tag has that tag right, so that the ways are apart and few survive another condition.
        tags: dict[str, Subschema] = {}
        for key in dict.fromkeys([*required, *declared]):
            value = declared.get(key, ANYTHING)
            present = [tag for tag in tags if tag in required] + ([] if key in required else [key])
            self.document.budget.spend(len(tags) // 4, self.origin.path)
            yield self.derive(OBJECT, properties=tags | {key: self.negation(value)}, required=present)
            if value is ANYTHING or "enum" in value.keywords:
                tags[key] = value
        for key, needs in keywords.get("dependentRequired", {}).items():
            for need in needs:
                yield self.derive(OBJECT, required=[key], properties={need: IMPOSSIBLE})
        for key, dependent in keywords.get("dependentSchemas", {}).items():
            yield self.derive(OBJECT, required=[key], allOf=[self.negation(dependent)])

        others, patterns = keywords.get("additionalProperties", ANYTHING), keywords.get("patternProperties")
        if others is IMPOSSIBLE and not patterns and declared.keys() <= set(required):
            yield self.derive(OBJECT, minProperties=len(declared) + 1)
        elif others is not ANYTHING or patterns:
            yield self.derive(OBJECT, strayKey=subschema)

    def _failed_combinations(self, keywords: Keywords) -> Iterator[Subschema]:
        if "$ref" in keywords:
            yield self.negation(keywords["$ref"])
        yield from map(self.negation, keywords.get("allOf", ()))
        for union in ("anyOf", "oneOf"):
            if union in keywords:
                yield self.derive(allOf=[*map(self.negation, keywords[union])])
        for pair in combinations(keywords.get("oneOf", ()), 2):
            yield self.derive(allOf=pair)
        if "not" in keywords:
            yield keywords["not"]
        if "if" in keywords:
            for holds, outcome in ((keywords["if"], "then"), (self.negation(keywords["if"]), "else")):
                if outcome in keywords:
                    yield self.derive(allOf=[holds, self.negation(keywords[outcome])])
