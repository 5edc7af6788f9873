"""Multiplies `$ref`, `allOf`, `anyOf` and `oneOf` out into a union of plain conjunctions."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from maskdecode.automata.work import spend
from maskdecode.schema.limits import MAX_CHAIN, MAX_COMBINATIONS, Budget
from maskdecode.schema.read.dialects import ALL_TYPES, NUMBERS, STRING, Gap, Subschema, Types

_COMBINING = frozenset({"$ref", "allOf", "anyOf", "oneOf", "nullable", "type"})
_CONDITIONS = frozenset({"dependentSchemas", "if", "not"})
_SCALARS = NUMBERS | {"boolean", "null", "string"}
_CONSTANT_WORK = 100  # an array or object of a few bytes becomes a whole schema


class Term(NamedTuple):
    """A value of one of `types` that meets the own keywords of all `parts`."""

    types: Types
    parts: tuple[Subschema, ...] = ()
    picks: frozenset[tuple[Subschema, int]] = frozenset()  # which branch of which `oneOf` led here

    @property
    def is_probe(self) -> bool:
        """Whether it was made only to learn if two branches of a `oneOf` overlap."""
        return any(part.document.probing for part in self.parts)

    def sorted_picks(self) -> list[tuple[Subschema, int]]:
        return sorted(self.picks, key=lambda pick: (pick[0].path, pick[1]))

    def required(self) -> dict[str, None]:
        return dict.fromkeys(key for keys in self.values("required") for key in keys)

    def values(self, keyword: str) -> list[Any]:
        return [part.keywords[keyword] for part in self.parts if keyword in part.keywords]

    def gaps(self, keyword: str, reason: str) -> list[Gap]:
        return [part.gap(keyword, reason) for part in self.parts if keyword in part.keywords]


class Expander:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._terms: dict[Subschema, list[Term]] = {}
        self._chain: list[Subschema] = []
        self._acyclic: set[Subschema] = set()
        self.met_conditions = False
        self.met_contradictions = False

    def conjoin(self, terms: list[Term], subschemas: Iterable[Subschema]) -> list[Term]:
        for subschema in subschemas:
            terms = self._product(terms, self.expand(subschema), subschema.path)
        return terms

    def expand(self, subschema: Subschema) -> list[Term]:
        if subschema not in self._terms:
            self._check_chain(subschema, self._chain)
            self._chain.append(subschema)
            try:
                self._terms[subschema] = self._expand(subschema)
            finally:
                self._chain.pop()
        return self._terms[subschema]

    def _check_conditions(self, subschema: Subschema, chain: list[Subschema]) -> None:
        """Conditions are expanded later, if at all, so a cycle through one is looked for apart."""
        if subschema not in self._acyclic:
            self._check_chain(subschema, chain)
            for inner in in_place(subschema):
                self._check_conditions(inner, [*chain, subschema])
            self._acyclic.add(subschema)

    def _check_chain(self, subschema: Subschema, chain: list[Subschema]) -> None:
        if subschema in chain:
            raise self._budget.refusal(
                subschema.path,
                "is in a reference cycle that never enters a property or an item, so it describes no "
                "value; remove one $ref of the cycle",
            )
        if len(chain) > MAX_CHAIN:
            raise self._budget.refusal(
                subschema.path,
                f"is past the limit of {MAX_CHAIN} $ref, allOf, anyOf and oneOf in a row; flatten them",
            )

    def _expand(self, subschema: Subschema) -> list[Term]:
        keywords, path = subschema.keywords, subschema.path
        types = keywords.get("type", ALL_TYPES)
        constrains = subschema.faults or not _COMBINING.issuperset(keywords)
        terms = [Term(types, (subschema,) if constrains else ())] if types else []
        if constrains and not _CONDITIONS.isdisjoint(keywords):
            self.met_conditions = True
            self._check_conditions(subschema, [])
        if "enum" in keywords and subschema.lists_only_strings:
            terms = [Term(STRING, (subschema,))] if "string" in types else []
        elif "enum" in keywords and any(isinstance(value, dict | list) for value in keywords["enum"]):
            terms = self._product(terms, self._listed_containers(subschema), path)
        elif "enum" in keywords:
            terms = [term._replace(types=types & _SCALARS) for term in terms if types & _SCALARS]
        if "$ref" in keywords:
            terms = self.conjoin(terms, [keywords["$ref"]])
        if "allOf" in keywords:
            terms = self.conjoin(terms, keywords["allOf"])
        if "anyOf" in keywords:
            branches = [term for branch in keywords["anyOf"] for term in self._branch(branch)]
            terms = self._product(terms, branches, path)
        if "oneOf" in keywords:
            branches = [
                Term(term.types, term.parts, term.picks | {(subschema, index)})
                for index, branch in enumerate(keywords["oneOf"])
                for term in self._branch(branch)
            ]
            terms = self._product(terms, branches, path)
        self.met_contradictions |= not terms
        if keywords.get("nullable"):
            terms = [*terms, Term(frozenset({"null"}))]
        return terms

    def _branch(self, branch: Subschema) -> list[Term]:
        terms = self.expand(branch)
        self._budget.spend(len(terms) // 4, branch.path)
        return terms

    def _listed_containers(self, subschema: Subschema) -> list[Term]:
        """The scalars of an `enum`, and each of its arrays and objects as a schema that only it meets."""
        values = subschema.keywords["enum"]
        terms = [] if all(isinstance(value, dict | list) for value in values) else [Term(_SCALARS)]
        for index, value in enumerate(values):
            if isinstance(value, dict | list):
                terms += self.expand(subschema.child(schema_of(value), "enum", index))
        return terms

    def _product(self, lefts: list[Term], rights: list[Term], path: str) -> list[Term]:
        self._budget.spend(len(lefts) * len(rights), path)
        terms: dict[tuple[Any, ...], Term] = {}
        for left in lefts:
            for right in rights:
                if types := left.types & right.types:
                    parts = tuple(dict.fromkeys(left.parts + right.parts))
                    picks = left.picks | right.picks
                    terms.setdefault((types, frozenset(parts), picks), Term(types, parts, picks))
                    self._budget.spend(len(parts) // 16 + len(picks) // 2, path)
                else:
                    self.met_contradictions = True
        if len(terms) > max(len(lefts), len(rights)):
            self._check_growth(list(terms.values()), path)
        return list(terms.values())

    def _check_growth(self, terms: list[Term], path: str) -> None:
        if len(terms) > MAX_COMBINATIONS:
            raise self._budget.refusal(
                path,
                f"multiplies anyOf and oneOf out past the limit of {MAX_COMBINATIONS:,} combinations; "
                "flatten them, or split the tool",
            )
        # Each combination of patterns will need an automaton of its own: refuse before building any.
        counts = [len(term.values("pattern")) for term in terms]
        self._budget.spend(sum(20 * count * (count - 1) for count in counts), path)


def in_place(subschema: Subschema) -> list[Subschema]:
    """The subschemas that are applied to the same value as `subschema` is."""
    keywords = subschema.keywords
    single = ("$ref", "not", "if", "then", "else") if "if" in keywords else ("$ref", "not")
    found = [keywords[keyword] for keyword in single if keyword in keywords]
    found += [branch for union in ("allOf", "anyOf", "oneOf") for branch in keywords.get(union, ())]
    return [*found, *keywords.get("dependentSchemas", {}).values()]


def schema_of(constant: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """The schema that only `constant` meets."""
    spend(_CONSTANT_WORK)
    if isinstance(constant, list):
        items = [{"const": item} for item in constant]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": item} for key, item in constant.items()}
    return {
        "type": "object",
        "properties": properties,
        "required": [*constant],
        "additionalProperties": False,
    }
