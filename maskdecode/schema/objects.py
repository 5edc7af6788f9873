"""The objects that a term admits: which keys may stand in them, and with what values."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce

from maskdecode.schema.automata import ANY_TEXT, Dfa, TooManyStates, accepts, from_words, unite, words_of
from maskdecode.schema.dialects import ANYTHING, IMPOSSIBLE, Gap, Subschema
from maskdecode.schema.scalars import (
    admits,
    count_range,
    intersect_texts,
    pattern_language,
)
from maskdecode.schema.shapes import Object, Strings, Text, Value
from maskdecode.schema.terms import Term
from maskdecode_kernels.layout import REMEMBERED_KEYS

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
        self._patterns = {
            part: self._read_patterns(part) for part in term.parts if part.keywords.get("patternProperties")
        }
        active = [part for part in term.parts if not part.document.passive]
        self._conditional = conditional_parts(term) if closing else []
        self._declared = _named_keys(active + self._conditional)
        self._closed = closing and _is_closed(active, len(self._declared), root)
        self._declaring = [part for part in active if part in self._patterns]

    def build(self, value_of: ValueOf) -> Object:
        """The object, with its `dependents` as they were written."""
        term = self._term
        keys = self._declared
        required = frozenset().union(*term.values("required"))
        extra_keys = self._extra_keys()
        if term.is_probe:
            keys = keys | _named_keys(term.parts)
            if not term.values("minProperties") and not term.values("dependentRequired"):
                # Optional keys have no say in whether some object exists, and a probe asks no more.
                keys, extra_keys = {key: None for key in keys if key in required}, None
        if extra_keys and (words := few_words(extra_keys, len(self._declared))) is not None:
            keys, extra_keys = keys | dict.fromkeys(words), None
        for part in term.parts:
            part.document.budget.spend(len(keys), part.path)
        for part in self._conditional[:1]:
            part.document.budget.spend(len(keys) * len(self._conditional) // 64, part.path)

        shape = Object(
            {key: value_of(self._schemas_of(key)) for key in keys},
            value_of(self._extra_schemas() if extra_keys else [IMPOSSIBLE]),
            extra_keys or _ANY_KEY,
            required,
        )
        shape.min_properties, shape.max_properties = count_range(term, "minProperties", "maxProperties")
        if extra_keys and shape.min_properties > REMEMBERED_KEYS:
            shape.min_properties = REMEMBERED_KEYS
            self._relax("minProperties", f"undeclared keys are counted up to {REMEMBERED_KEYS}")
        for dependencies in term.values("dependentRequired"):
            for key, needs in dependencies.items():
                shape.dependents[key] = shape.dependents.get(key, frozenset()).union(needs)
        return shape

    def _relax(self, keyword: str, reason: str) -> None:
        self._gaps += self._term.gaps(keyword, reason)

    def _read_patterns(self, part: Subschema) -> list[tuple[Dfa | None, Subschema]]:
        """Each pattern's language, or None where it is unknown, with its schema."""
        patterns: list[tuple[Dfa | None, Subschema]] = []
        for pattern, subschema in part.keywords["patternProperties"].items():
            language = pattern_language(pattern)
            if isinstance(language, str):
                self._gaps.append(part.gap("patternProperties", language))
            patterns.append((None if isinstance(language, str) else language, subschema))
        return patterns

    def _may_match(self, part: Subschema, key: str) -> bool:
        return any(language is None or accepts(language, key) for language, _ in self._patterns.get(part, ()))

    def _schemas_of(self, key: str) -> list[Subschema]:
        if not admits(_ANY_KEY, key) or not (
            self._names is None or any(admits(names, key) for names in self._names)
        ):
            return [IMPOSSIBLE]
        refused = self._closed and key not in self._declared
        if refused and not any(self._may_match(part, key) for part in self._declaring):
            return [IMPOSSIBLE]
        schemas = []
        for part in self._term.parts:
            keywords = part.keywords
            if key in keywords.get("properties", ()):
                schemas.append(keywords["properties"][key])
            elif "additionalProperties" in keywords and not self._may_match(part, key):
                schemas.append(keywords["additionalProperties"])
            if part in self._patterns:
                schemas += [found for known, found in self._patterns[part] if known and accepts(known, key)]
        sometimes = [part.keywords.get("properties", {}).get(key, ANYTHING) for part in self._conditional]
        return with_mentions(schemas, sometimes)

    def _extra_keys(self) -> Text | None:
        """What a key that no part names may be."""
        fences = [[part] for part in self._term.parts if _refuses_others(part)]
        if self._closed:
            fences.append(self._declaring)
        allowed = [[known for part in parts for known, _ in self._patterns.get(part, ())] for parts in fences]
        if not all(allowed) or self._names == []:
            return None
        keys: Text | None = _ANY_KEY
        try:
            keys = _ANY_KEY if self._names is None else unite_names(self._names)
        except TooManyStates as reason:
            self._relax("propertyNames", str(reason))
        for languages in allowed:
            try:
                language = reduce(unite, [known or ANY_TEXT for known in languages])
                keys = keys and intersect_texts(keys, Text(language))
            except TooManyStates as reason:
                self._relax("patternProperties", str(reason))
        return keys

    def _extra_schemas(self) -> list[Subschema]:
        schemas: list[Subschema] = []
        for part in self._term.parts:
            otherwise = part.keywords.get("additionalProperties", ANYTHING)
            patterns = self._patterns.get(part, [])
            possible = {subschema for _, subschema in patterns}
            always_matches = (
                (patterns and _refuses_others(part))
                or (self._closed and self._declaring == [part])
                or any(language is ANY_TEXT for language, _ in patterns)
            )
            if not always_matches:
                possible.add(otherwise)
            if len(possible) == 1:
                schemas += possible
            else:
                reason = "the values of undeclared keys are masked by one schema, whatever the key"
                self._gaps.append(part.gap("patternProperties", reason))
        return schemas


def few_words(keys: Text, declared: int) -> list[str] | None:
    """Keys that can run out are spelled out, or the mask would offer one more when none is left."""
    if keys == _ANY_KEY:
        return None
    return words_of(keys.language, _MAX_SPELLED_KEYS + declared, keys.min_length, keys.max_length)


def unite_names(names: Names) -> Text:
    """One Text for a union of strings."""
    texts = [
        Text(from_words(sorted(shape.values))) if isinstance(shape, Strings) else shape for shape in names
    ]
    if _ANY_KEY in texts:
        return _ANY_KEY
    if len(texts) == 1:
        return texts[0]
    return Text(reduce(unite, [_without_counter(text) for text in texts]))


def _without_counter(text: Text) -> Dfa:
    """The same strings with the length bounds folded into states."""
    if (text.min_length, text.max_length) == (0, None):
        return text.language
    lengths = pattern_language(
        f"^[^]{{{text.min_length},{'' if text.max_length is None else text.max_length}}}$"
    )
    folded = None if isinstance(lengths, str) else intersect_texts(Text(text.language), Text(lengths))
    if folded is None:
        raise TooManyStates("its alternatives have long length bounds of their own")
    return folded.language


def _refuses_others(part: Subschema) -> bool:
    return part.keywords.get("additionalProperties") is IMPOSSIBLE


def _named_keys(parts: Iterable[Subschema]) -> dict[str, None]:
    """In declared order, then those that are only mentioned."""
    declared: list[str] = []
    mentioned: list[str] = []
    for part in parts:
        keywords = part.keywords
        declared += keywords.get("properties", ())
        mentioned += keywords.get("required", ())
        mentioned += keywords.get("dependentSchemas", ())
        for key, needs in keywords.get("dependentRequired", {}).items():
            mentioned += [key, *needs]
    return dict.fromkeys(declared + mentioned)


def conditional_parts(term: Term) -> list[Subschema]:
    """The subschemas that apply to the term's value only sometimes."""
    active = [part for part in term.parts if not part.document.passive]
    return _with_conditionals(active)[len(active) :]


def with_mentions(schemas: list[Subschema], sometimes: Iterable[Subschema]) -> list[Subschema]:
    """The schemas of a key or an item, and the keys within it that relaxed keywords above it declare."""
    if all(schema is ANYTHING for schema in schemas):
        return schemas
    declaring = [schema for schema in sometimes if not _MAY_DECLARE.isdisjoint(schema.keywords)]
    return [*schemas, declaring[0].document.mention(declaring)] if declaring else schemas


def _with_conditionals(parts: list[Subschema]) -> list[Subschema]:
    """Adds the subschemas that apply only sometimes. They are relaxed, yet their keys are declared."""
    found = dict.fromkeys(parts)
    pending = [branch for part in parts for branch in _conditionals(part)]
    while pending:
        if (part := pending.pop()) not in found:
            found[part] = None
            keywords = part.keywords
            pending += _conditionals(part)
            pending += [branch for union in ("allOf", "anyOf", "oneOf") for branch in keywords.get(union, ())]
            pending += [keywords["$ref"]] if "$ref" in keywords else []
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


def resolve_dependents(shape: Object, nothing: Value, *, ordered: bool) -> list[Object] | None:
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
        with_key = [(present | needs | {key}, absent) for present, absent in cases if not absent & needs]
        cases = with_key + [(present, absent | {key}) for present, absent in cases if key not in present]
        if len(cases) > _MAX_DEPENDENCY_CASES:
            return None
    return [
        replace(shape, required=present, properties=shape.properties | dict.fromkeys(absent, nothing))
        for present, absent in cases
    ]


def _reachable(start: str, edges: dict[str, frozenset[str]]) -> frozenset[str]:
    found, pending = {start}, [start]
    while pending:
        new = edges.get(pending.pop(), frozenset()) - found
        found |= new
        pending += new
    return frozenset(found - {start})
