"""The objects that a term admits: which keys may stand in them, and with what values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

from maskdecode.automata.dfa import Dfa, TooManyStates, accepts, from_words, words_of
from maskdecode.automata.nfa import unite
from maskdecode.schema.normalise.key_classes import partition
from maskdecode.schema.normalise.pruning import NOTHING
from maskdecode.schema.normalise.terms import Term
from maskdecode.schema.read.dialects import ANYTHING, IMPOSSIBLE, Gap, Subschema
from maskdecode.schema.scalars.admitted import (
    admits,
    count_range,
    intersect_texts,
    pattern_language,
    without_counter,
)
from maskdecode.schema.shapes import Object, Strings, Text, Value
from maskdecode_kernels.machine.layout import REMEMBERED_KEYS

ValueOf = Callable[[Sequence[Subschema]], Value]
"""The value that meets all of some subschemas. It may not have been filled in yet."""

Names = list[Strings | Text]
"""A union of strings."""

_MAX_SPELLED_KEYS = 256
_MAX_DEPENDENCY_CASES = 32
_ANY_KEY = Text()
_CONDITIONAL = frozenset({"if", "then", "else", "dependentSchemas"})
_MAY_DECLARE = _CONDITIONAL.union(
    {"$ref", "allOf", "anyOf", "oneOf", "contains", "items", "prefixItems"},
    {"additionalProperties", "dependentRequired", "patternProperties", "properties", "required"},
)


class Keys:
    """What the parts of one term say about keys.

    With `closing`, the undeclared-keys rule applies; at the `root`, an empty `properties` triggers it too.
    """

    def __init__(
        self, term: Term, names: Names | None, gaps: list[Gap], *, closing: bool, root: bool
    ) -> None:
        self._term = term
        self._names = names  # from `propertyNames`
        self._gaps = gaps
        active = [part for part in term.parts if not part.document.passive]
        self._conditional = conditional_parts(term) if closing else []
        self._declared = _named_keys(active + self._conditional)
        self._closed = closing and _is_closed(active, len(self._declared), root)
        self._declaring = [part for part in active if part.keywords.get("patternProperties")]

    def refuses(self, key: str) -> bool:
        """Whether the undeclared-keys rule keeps `key` out."""
        if not self._closed or key in self._declared:
            return False
        return all(_matching(part, key) == [] for part in self._declaring)

    def only_keys(self) -> Iterable[str] | None:
        """All the keys that may stand in the object, unless it takes some that it does not name."""
        for part in self._term.parts:
            keywords = part.keywords
            if keywords.get("additionalProperties") is IMPOSSIBLE and not keywords.get("patternProperties"):
                return keywords.get("properties", ())
        return self._declared if self._closed and not self._declaring else None

    def build(self, value_of: ValueOf) -> Object:
        """The object, with its `dependents` as they were written."""
        term = self._term
        required = frozenset().union(*term.values("required"))
        keys = self._declared | _named_keys(part for part in term.parts if part.document.passive)
        extras = {}
        if term.is_probe and not term.values("minProperties") and not term.values("dependentRequired"):
            # Optional keys have no say in whether some object exists, and a probe asks no more.
            keys = {key: None for key in keys if key in required}
        else:
            named = len(keys)
            for text, schemas in self._key_classes().items():
                if (words := few_words(text, named)) is None:
                    extras[text] = value_of(schemas)
                else:
                    keys |= dict.fromkeys(words)
        # A key that only a condition names gets no place in a closed object, so `parse` calls it undeclared.
        needed = required.union(*map(_dependent_keys, term.parts))
        keys = {key: None for key in keys if key in needed or not self.refuses(key)}
        if term.parts:
            first = term.parts[0]
            readers = len(term.parts) + len(self._conditional) // 4
            first.document.budget.spend(len(keys) * (16 + readers) // 16, first.path)

        shape = Object({key: value_of(self._schemas_of(key)) for key in keys}, extras, required)
        shape.min_properties, shape.max_properties = count_range(term, "minProperties", "maxProperties")
        if extras and shape.min_properties > REMEMBERED_KEYS:
            shape.min_properties = REMEMBERED_KEYS
            self._relax("minProperties", f"undeclared keys are counted up to {REMEMBERED_KEYS}")
        for dependencies in term.values("dependentRequired"):
            for key, needs in dependencies.items():
                shape.dependents[key] = shape.dependents.get(key, frozenset()).union(needs)
        return shape

    def _relax(self, keyword: str, reason: str) -> None:
        self._gaps += self._term.gaps(keyword, reason)

    def _schemas_of(self, key: str) -> list[Subschema]:
        is_named = self._names is None or any(admits(names, key) for names in self._names)
        if not is_named or not admits(_ANY_KEY, key) or self.refuses(key):
            return [IMPOSSIBLE]
        sometimes = [part.keywords.get("properties", {}).get(key, ANYTHING) for part in self._conditional]
        return with_mentions(schemas_under(self._term.parts, key), sometimes)

    def _key_classes(self) -> dict[Text, list[Subschema]]:
        """The keys that no part names, grouped by the schemas of their values."""
        if self._names == []:
            return {}
        rules, cells, unsure = self._split_by_patterns()
        classes = {}
        for labels, language in cells.items():
            matched = [rules[label] for label in sorted(labels)]
            covered = unsure.union(part for part, _ in matched)
            schemas = [subschema for _, subschema in matched]
            schemas += [
                part.keywords["additionalProperties"]
                for part in self._term.parts
                if part not in covered and "additionalProperties" in part.keywords
            ]
            is_refused = IMPOSSIBLE in schemas or (self._closed and covered.isdisjoint(self._declaring))
            if not is_refused and (text := self._allowed_names(language)):
                classes[text] = schemas
        return classes

    def _split_by_patterns(
        self,
    ) -> tuple[list[tuple[Subschema, Subschema]], dict[frozenset[int], Dfa], set[Subschema]]:
        """Each part with a pattern's schema; the keys by which of those they match; the parts left unsure."""
        rules: dict[tuple[Subschema, Subschema], int] = {}
        labelled, reasons = [], {}
        for part in self._term.parts:
            for pattern, subschema in part.keywords.get("patternProperties", {}).items():
                if isinstance(language := pattern_language(pattern), str):
                    reasons[part] = language
                else:
                    labelled.append((language, rules.setdefault((part, subschema), len(rules))))
        cells, left_out = partition(tuple(labelled))
        listed = list(rules)
        reasons |= {listed[label][0]: f"with the patterns beside it, {why}" for label, why in left_out}
        self._gaps += [part.gap("patternProperties", reason) for part, reason in reasons.items()]
        return listed, cells, set(reasons)

    def _allowed_names(self, language: Dfa) -> Text | None:
        try:
            names = _ANY_KEY if self._names is None else unite_names(self._names)
            return intersect_texts(names, Text(language))
        except TooManyStates as reason:
            self._relax("propertyNames", str(reason))
            return Text(language)


def schemas_under(parts: Iterable[Subschema], key: str) -> list[Subschema]:
    """What `parts` ask of the value of `key`, as JSON Schema reads them."""
    schemas = []
    for part in parts:
        keywords = part.keywords
        matching = _matching(part, key) if "patternProperties" in keywords else []
        if key in keywords.get("properties", ()):
            schemas.append(keywords["properties"][key])
        elif "additionalProperties" in keywords and not matching:
            schemas.append(keywords["additionalProperties"])
        schemas += matching
    return schemas


def _matching(part: Subschema, key: str) -> list[Subschema]:
    """The schemas of the patterns that `key` matches. One that cannot be read may match, and asks nothing."""
    found = []
    for pattern, subschema in part.keywords["patternProperties"].items():
        if isinstance(language := pattern_language(pattern), str):
            found.append(ANYTHING)
        elif accepts(language, key):
            found.append(subschema)
    return found


def few_words(keys: Text, declared: int) -> list[str] | None:
    """Keys that can run out are spelled out, or the mask would offer one more when none is left."""
    if keys == _ANY_KEY:
        return None
    return words_of(keys.language, _MAX_SPELLED_KEYS + declared, keys.min_length, keys.max_length)


def unite_names(names: Names) -> Text:
    """One Text for a union of strings."""
    texts = [Text(from_words(sorted(each.values))) if isinstance(each, Strings) else each for each in names]
    if _ANY_KEY in texts:
        return _ANY_KEY
    if len(texts) == 1:
        return texts[0]
    return Text(reduce(unite, [without_counter(text) for text in texts]))


def _named_keys(parts: Iterable[Subschema]) -> dict[str, None]:
    """In declared order, then those that are only mentioned."""
    declared: list[str] = []
    mentioned: list[str] = []
    for part in parts:
        keywords = part.keywords
        declared += keywords.get("properties", ())
        mentioned += keywords.get("required", ())
        mentioned += keywords.get("dependentSchemas", ())
        mentioned += _dependent_keys(part)
    return dict.fromkeys(declared + mentioned)


def _dependent_keys(part: Subschema) -> list[str]:
    dependencies = part.keywords.get("dependentRequired", {})
    return [name for key, needs in dependencies.items() for name in (key, *needs)]


def conditional_parts(term: Term) -> list[Subschema]:
    """The subschemas that apply to the term's value only sometimes."""
    active = [part for part in term.parts if not part.document.passive]
    conditional = _with_conditionals(active)[len(active) :]
    if conditional:
        active[0].document.budget.spend(len(conditional) // 4, active[0].path)
    return conditional


def with_mentions(schemas: list[Subschema], sometimes: Iterable[Subschema]) -> list[Subschema]:
    """The schemas of a key or an item, and the keys within it that conditions above it declare."""
    if all(schema is ANYTHING for schema in schemas):
        return schemas
    declaring = [schema for schema in sometimes if not _MAY_DECLARE.isdisjoint(schema.keywords)]
    return [*schemas, declaring[0].document.mention(declaring)] if declaring else schemas


def _with_conditionals(parts: list[Subschema]) -> list[Subschema]:
    """Adds the subschemas that apply only sometimes. Their keys are declared whether they apply or not."""
    found = dict.fromkeys(parts)
    pending = [branch for part in parts for branch in _conditionals(part)]
    while pending:
        if (part := pending.pop()) not in found:
            found[part] = None
            keywords = part.keywords
            pending += _conditionals(part)
            pending += [branch for union in ("allOf", "anyOf", "oneOf") for branch in keywords.get(union, ())]
            if "$ref" in keywords:
                pending.append(keywords["$ref"])
    return list(found)


def _conditionals(part: Subschema) -> list[Subschema]:
    keywords = part.keywords
    if _CONDITIONAL.isdisjoint(keywords):
        return []
    branches = [keywords[keyword] for keyword in ("if", "then", "else") if keyword in keywords]
    return branches + list(keywords.get("dependentSchemas", {}).values())


def _is_closed(parts: list[Subschema], declared: int, root: bool) -> bool:
    """Whether the object declares properties and says nothing of other keys."""
    if not any(part.keywords.get("properties") or (root and "properties" in part.keywords) for part in parts):
        return False
    for part in _with_conditionals(parts):
        keywords = part.keywords
        if (
            keywords.get("additionalProperties", IMPOSSIBLE) is not IMPOSSIBLE
            or keywords.get("unevaluatedProperties", IMPOSSIBLE) is not IMPOSSIBLE
            or "propertyNames" in keywords
            or keywords.get("minProperties", 0) > declared
            or ("patternProperties" in keywords and part not in parts)
            or (part.faults and (part.unresolved or "additionalProperties" in part.raw))
        ):
            return False
    return True


def resolve_dependents(shape: Object, *, ordered: bool) -> list[Object] | None:
    """Closes `dependents`; where the kernels cannot track them, decides each in alternative objects.

    None if that takes too many, in which case `shape` is left without them.
    """
    dependents = {key: _reachable(key, shape.dependents) for key in shape.dependents}
    shape.required = shape.required.union(*(dependents.get(key, ()) for key in shape.required))
    dependents = {key: needs - shape.required for key, needs in dependents.items() if needs - shape.required}
    if not ordered and (shape.min_properties, shape.max_properties) == (0, None):
        shape.dependents = dependents
        return [shape]
    shape.dependents = {}
    cases: list[tuple[frozenset[str], frozenset[str]]] = [(shape.required, frozenset())]  # present, absent
    for key, needs in dependents.items():
        with_key = [
            (present | needs | {key}, absent) for present, absent in cases if absent.isdisjoint(needs)
        ]
        cases = with_key + [(present, absent | {key}) for present, absent in cases if key not in present]
        if len(cases) > _MAX_DEPENDENCY_CASES:
            return None
    return [
        replace(shape, required=present, properties=shape.properties | dict.fromkeys(absent, NOTHING))
        for present, absent in cases
    ]


def _reachable(start: str, edges: dict[str, frozenset[str]]) -> frozenset[str]:
    found, pending = {start}, [start]
    while pending:
        new = edges.get(pending.pop(), frozenset()) - found
        found |= new
        pending += new
    return frozenset(found - {start})
