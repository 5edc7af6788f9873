"""Builds the graph of values that a document's terms describe."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple, cast

from maskdecode.errors import LimitError
from maskdecode.schema.diagnostics.unsatisfiable import crowded_out_keys, never_offered
from maskdecode.schema.normalise.conditions import Conditions
from maskdecode.schema.normalise.objects import (
    Keys,
    Names,
    conditional_parts,
    resolve_dependents,
    with_mentions,
)
from maskdecode.schema.normalise.overlaps import Overlap, suspects
from maskdecode.schema.normalise.pruning import NOTHING, children, prune, reachable
from maskdecode.schema.normalise.terms import Expander, Term
from maskdecode.schema.normalise.unions import Widener, simplify
from maskdecode.schema.normalise.unique_items import can_remember, make_unique, missed_repeats
from maskdecode.schema.read.dialects import (
    ANYTHING,
    IMPOSSIBLE,
    OBJECT,
    PLAIN,
    STRING,
    Document,
    Gap,
    Subschema,
)
from maskdecode.schema.scalars.admitted import count_range, listed_scalars, scalar_shapes, string_shapes
from maskdecode.schema.shapes import Array, Object, Shape, Text, Value
from maskdecode_kernels.machine.layout import MAX_SHAPES

_MAX_PROBES = 2_000  # pairs of `oneOf` branches tried for one tool
_PLAIN_OBJECT = frozenset({"type", "properties", "required"})
_NEEDS_PARSE = "the mask has no rule for it"
_REPEATS = f"the mask keeps apart only strings, one range of numbers, or up to {MAX_SHAPES} listed scalars"
_RELAXED = frozenset({"contains", "unevaluatedItems", "unevaluatedProperties"})
_sharing = threading.Lock()


def shared_values() -> dict[Subschema, Value]:
    """The values that all tools share. They are finished, never changed, and known by their identity."""
    with _sharing:
        return _shared_values()


def any_value() -> Value:
    return shared_values()[ANYTHING]


@cache  # not built on import, which loads no kernel
def _shared_values() -> dict[Subschema, Value]:
    scalars = {types: simplify(scalar_shapes(Term(types), [])) for types in PLAIN}
    values = {PLAIN[types]: Value(shapes) for types, shapes in scalars.items() if shapes}
    anything = values[ANYTHING]
    anything.shapes += [Array([], anything), Object({}, {Text(): anything})]
    return values | {IMPOSSIBLE: NOTHING}


class Form(NamedTuple):
    root: Value
    gaps: list[Gap]
    overlaps: frozenset[Overlap]  # those that are among the gaps, and that another round could take out
    has_losses: bool  # whether anything was found to have no value
    unsatisfiable: list[Gap]  # the keys and branches that have none, by what surrounds them


class _Probe(NamedTuple):
    """`value` is empty just if nothing that the mask admits shows the `gap`."""

    value: Value
    gap: Gap
    overlap: Overlap | None = None


class Builder:
    """Makes one Value for each set of subschemas that meet somewhere in a call, from a work list.

    It takes the known `overlaps` out of each `oneOf`. With `relaxing` it enforces no condition.
    """

    def __init__(
        self,
        document: Document,
        *,
        closing: bool,
        ordered: bool,
        overlaps: frozenset[Overlap] = frozenset(),
        relaxing: bool = False,
    ) -> None:
        self._document = document
        self._shared = shared_values()
        self._closing = closing
        self._ordered = ordered
        self._overlaps = overlaps
        self._relaxing = relaxing
        self.expander = Expander(document.budget)
        self._by_subschemas: dict[frozenset[Subschema], Value] = {}
        # A definition is one shape wherever it is referred to, so it counts once where alternatives meet.
        self._arrays: dict[tuple[Subschema, ...], Array] = {}
        self._object_sets: dict[tuple[tuple[Subschema, ...], bool], tuple[list[Object], list[Gap]]] = {}
        self._terms: dict[Value, list[Term]] = {}
        self._pending: list[tuple[Value, bool]] = []  # the flag: it is the arguments object
        self._probes_left = _MAX_PROBES
        # A gap that has a shape beside it counts only if that shape turns out to be satisfiable.
        self._gaps: dict[Value, list[tuple[Shape | None, Gap]]] = defaultdict(list)
        self._repeats: dict[Shape, list[Gap]] = {}  # of the arrays whose items should be unique
        self._unions: dict[Value, bool] = {}  # the values with a `oneOf`, flagged as in `_pending`
        self._contested: dict[tuple[Subschema, int], list[Value]] = {}  # the branches that overlap a rival
        self._has_empty_terms = False

    @property
    def met_conditions(self) -> bool:
        return self.expander.met_conditions

    def run(self) -> Form:
        document = self._document
        terms = self.expander.conjoin(self.expander.expand(document.at(document.raw, "")), document.beside)
        is_arguments = document.is_arguments
        if is_arguments:
            terms = [Term(OBJECT, parts, picks) for types, parts, picks in terms if "object" in types]
        root = self._value(self._split(terms, root=is_arguments), "", root=is_arguments)
        self._fill_pending()
        has_losses = self._has_empty_terms or self.expander.met_contradictions or bool(self._overlaps)
        built = [(value, len(value.shapes)) for value in self._terms]
        probes = self._probe_all() if self._unions else {}
        self._finish()
        has_losses = (
            has_losses
            or any(len(value.shapes) < count for value, count in built)
            or any(NOTHING in s.properties.values() for found, _ in self._object_sets.values() for s in found)
        )

        gaps: list[Gap] = []
        overlaps = set()
        for value in reachable(root) if self._gaps or self._repeats or probes else ():
            alive = set(value.shapes)
            gaps += [gap for shape, gap in self._gaps.get(value, ()) if shape is None or shape in alive]
            gaps += [gap for shape in value.shapes for gap in self._repeats.get(shape, ())]
            failed = [probe for probe in probes.get(value, ()) if probe.value.shapes and alive]
            gaps += [probe.gap for probe in failed]
            overlaps |= {probe.overlap for probe in failed if probe.overlap}
        lost = self._unsatisfiable(root) if has_losses else []
        if any(len(value.shapes) > MAX_SHAPES for value, _ in built):
            gaps += self._widen(root)
        return Form(root, gaps, frozenset(overlaps), has_losses, lost)

    def values_of(self, unions: list[list[Term]]) -> list[Value]:
        """The finished value of each union of terms."""
        values = [self._value(self._split(terms), "") for terms in unions]
        self._fill_pending()
        self._finish()
        return values

    def _finish(self) -> None:
        separated: dict[Value, Value | None] = {}
        for array in [shape for shape in self._repeats if isinstance(shape, Array)]:
            array.unique = make_unique(array, separated)
            array.distinct = not array.unique and can_remember(array)
            if array.distinct and (reason := missed_repeats(array)):
                self._repeats[array] = [gap._replace(reason=reason) for gap in self._repeats[array]]
            elif array.unique or array.distinct:
                del self._repeats[array]
        prune(list(self._terms))

    def _unsatisfiable(self, root: Value) -> list[Gap]:
        gaps = crowded_out_keys((value, self._terms.get(value, [])) for value in reachable(root))
        alive = {pick for pick, values in self._contested.items() if any(value.shapes for value in values)}
        reason = "whatever meets this branch of a oneOf meets another too"
        eclipsed = [pick for pick in self._contested if pick not in alive]
        return gaps + [never_offered(f"{union.path}/oneOf/{index}", reason) for union, index in eclipsed]

    @cached_property
    def _conditions(self) -> Conditions:
        passive = Document(self._document.raw, self._document.budget, passive=True)
        return Conditions(
            passive, self.expander, self._overlaps, closing=self._closing, relaxing=self._relaxing
        )

    def _split(self, terms: list[Term], *, root: bool = False) -> list[Term]:
        if not (self.expander.met_conditions or self._overlaps):
            return terms
        for union, branch in (pick for term in terms for pick in term.sorted_picks()):
            if not union.document.passive and self._conditions.rivals(union, branch):
                self._contested.setdefault((union, branch), [])
        cases = self._conditions.split(terms, root)
        if cases != terms:
            self._has_empty_terms = True
        return cases

    def _value_of(self, subschemas: Sequence[Subschema]) -> Value:
        if len(subschemas) != 1:
            subschemas = [subschema for subschema in subschemas if subschema is not ANYTHING] or [ANYTHING]
            subschemas = [IMPOSSIBLE] if IMPOSSIBLE in subschemas else list(dict.fromkeys(subschemas))
        if len(subschemas) == 1 and subschemas[0] in self._shared:
            return self._shared[subschemas[0]]
        key = frozenset(subschemas)
        if key not in self._by_subschemas:
            terms = self.expander.conjoin(self.expander.expand(subschemas[0]), subschemas[1:])
            self._by_subschemas[key] = self._value(self._split(terms), subschemas[0].path)
        return self._by_subschemas[key]

    def _value(self, terms: list[Term], path: str, *, root: bool = False) -> Value:
        value = Value([], path)
        self._document.budget.spend(1 + len(terms), path)
        self._terms[value] = terms
        self._pending.append((value, root))
        return value

    def _fill_pending(self) -> None:
        while self._pending:
            value, root = self._pending.pop()
            terms = self._terms[value]
            shapes = [shape for term in terms for shape in self._shapes(value, term, root)]
            # Simplifying may drop the very container that a gap hangs on, in favour of its twin.
            value.shapes = simplify(shapes)
            if value in self._gaps:
                kept = set(value.shapes)
                self._gaps[value] = [
                    (shape if shape in kept else None, gap) for shape, gap in self._gaps[value]
                ]
            if any(term.picks for term in terms):
                self._unions[value] = root

    def _shapes(self, value: Value, term: Term, root: bool) -> list[Shape]:
        self._document.budget.spend(len(term.parts) // 2, value.path)
        found: list[tuple[Sequence[Shape], list[Gap]]] = []
        if not term.types <= {"array", "object"}:
            gaps: list[Gap] = []
            found.append((scalar_shapes(term, gaps), gaps))
        if "array" in term.types:
            if term.parts not in self._arrays:
                self._arrays[term.parts] = self._array(term)
            found.append(([self._arrays[term.parts]], []))
        if "object" in term.types:
            if (key := (term.parts, root)) not in self._object_sets:
                gaps = []
                self._object_sets[key] = self._objects(term, gaps, root), gaps
            found.append(self._object_sets[key])
        shapes: list[Shape] = []
        for alternatives, gaps in found:
            for shape in alternatives:
                shapes.append(shape)
                if isinstance(shape, Array | Object):  # pruning goes over it once for each value that has it
                    self._document.budget.spend(len(children(shape)) // 16, value.path)
                if relaxed := gaps + _relaxed(term, shape):
                    self._gaps[value] += [(shape, gap) for gap in relaxed]
        self._has_empty_terms |= not shapes
        return shapes

    def _array(self, term: Term) -> Array:
        rules = [
            (part.keywords.get("prefixItems", ()), part.keywords.get("items", ANYTHING))
            for part in term.parts
        ]
        length = max((len(prefix) for prefix, _ in rules), default=0)
        mentioned = self._mentioned_items(term) if self._closing else []
        steps = length * (len(rules) + len(mentioned) // 16)
        self._document.budget.spend(steps, term.parts[0].path if length else "")
        fewest, most = count_range(term, "minItems", "maxItems")
        # A probe asks only whether some array exists, which optional items have no say in.
        needed = fewest if term.is_probe else most

        def item(position: int) -> Value:
            schemas = [prefix[position] if position < len(prefix) else rest for prefix, rest in rules]
            return self._value_of(with_mentions(schemas, mentioned))

        *prefix, rest = (
            item(position) if needed is None or position < needed else NOTHING
            for position in range(length + 1)
        )
        array = Array(prefix, rest, fewest, most)
        owners = [part for part in term.parts if part.keywords.get("uniqueItems")]
        if owners and (most is None or most > 1) and not term.is_probe:
            array.unique = True  # until its items are known: it is no twin of one that takes repeats
            self._repeats[array] = [part.gap("uniqueItems", _REPEATS) for part in owners]
        return array

    def _mentioned_items(self, term: Term) -> list[Subschema]:
        """The schemas that apply to some items, or only sometimes."""
        found = [schema for schema in term.values("contains") if not schema.document.passive]
        for part in conditional_parts(term):
            found += [part.keywords[keyword] for keyword in ("contains", "items") if keyword in part.keywords]
            found += part.keywords.get("prefixItems", ())
        return found

    def _objects(self, term: Term, gaps: list[Gap], root: bool) -> list[Object]:
        if len(term.parts) == 1 and (plain := self._plain_object(term.parts[0])):
            return [plain]
        names = self._names(term.values("propertyNames"), gaps)
        shape = Keys(term, names, gaps, closing=self._closing, root=root).build(self._value_of)
        if not shape.dependents:
            return [shape]
        self._document.budget.spend(len(shape.dependents) ** 2 // 50, term.parts[0].path)
        alternatives = resolve_dependents(shape, ordered=self._ordered)
        if alternatives is None:
            reason = 'too many keys have dependents, beside a property count or under key_order="declared"'
            gaps += term.gaps("dependentRequired", reason)
        return alternatives or [shape]

    def _plain_object(self, part: Subschema) -> Object | None:
        """What `Keys` would build, sooner, for the object that nearly every tool takes."""
        if not _PLAIN_OBJECT.issuperset(part.keywords):
            return None
        declared = part.keywords.get("properties")
        required = part.keywords.get("required", ())
        if not (declared and self._closing and "".join(declared).isascii()):
            return None
        if part.faults or part.document.passive or not declared.keys() >= set(required):
            return None
        self._document.budget.spend(len(declared), part.path)
        values = {
            key: self._shared.get(schema) or self._value_of([schema]) for key, schema in declared.items()
        }
        return Object(values, {}, required=frozenset(required))

    def _names(self, subschemas: list[Subschema], gaps: list[Gap]) -> Names | None:
        if not subschemas:
            return None
        names: Names = []
        for term in self._split(self.expander.conjoin([Term(STRING)], subschemas)):
            for shape in string_shapes(term, listed_scalars(term), gaps):
                names.append(shape)
                gaps += _relaxed(term, shape)
                reason = "under propertyNames it is masked as anyOf"
                gaps += [union.gap("oneOf", reason) for union, _ in term.sorted_picks()]
        self._has_empty_terms |= not names
        return cast(Names, simplify([*names]))  # strings stay strings

    @cached_property
    def _probing(self) -> Document:
        return Document(self._document.raw, self._document.budget, probing=True)

    def _probe_all(self) -> dict[Value, list[_Probe]]:
        """Proofs only shorten the list of gaps, so running out of steps for them refuses nothing."""
        unions, budget = dict(self._unions), self._document.budget
        left = budget.left
        try:
            probes = {value: self._probe(self._terms[value], root) for value, root in unions.items()}
            self._fill_pending()
        except LimitError:
            probes = {value: [*map(_undecided, _by_union(self._terms[value]))] for value in unions}
            self._contested.clear()
        budget.left = left
        return probes

    def _probe(self, terms: list[Term], root: bool) -> list[_Probe]:
        """Asks which branches of a `oneOf` share a value, and which have none left once they do not."""
        probes = []
        for union, picks in _by_union(terms).items():
            for branch in dict.fromkeys(branch for _, branch in picks if (union, branch) in self._contested):
                left = [term for term, own in picks if own == branch]
                self._contested[union, branch].append(self._value(left, union.path, root=root))
            unsettled = (
                (term, overlap)
                for term, branch, rival in suspects(union, picks, self.expander)
                if (overlap := Overlap(id(union.raw), branch, rival)) not in self._overlaps
            )
            pairs = list(islice(unsettled, self._probes_left + 1))
            if len(pairs) > self._probes_left:
                probes.append(_undecided(union))
                continue
            self._probes_left -= len(pairs)
            rivals = self._probing.at(union.raw, union.path).keywords["oneOf"] if pairs else []
            shared: dict[Overlap, list[Term]] = defaultdict(list)
            for term, overlap in pairs:
                shared[overlap] += self.expander.conjoin([term], [rivals[overlap.rival]])
            gap = union.gap("oneOf", "a value can meet two of its branches, so it is masked as anyOf")
            for overlap, both in shared.items():
                if both:
                    probes.append(_Probe(self._value(both, union.path, root=root), gap, overlap))
        return probes

    def _widen(self, root: Value) -> list[Gap]:
        widener = Widener(self._document.budget)
        gaps = []
        for value in reachable(root):
            if len(value.shapes) > MAX_SHAPES:
                reason = f"past {MAX_SHAPES} alternatives for one value, similar ones are merged"
                gaps.append(Gap(value.path, "oneOf" if value in self._unions else "anyOf", reason))
                widener.fit(value)
        shared = set(self._shared.values())
        prune([value for value in reachable(root) if value not in shared])
        return gaps


def _by_union(terms: list[Term]) -> dict[Subschema, list[tuple[Term, int]]]:
    """For each `oneOf`, the terms that came through it, with the branch that they took."""
    picked = defaultdict(list)
    for term in terms:
        for union, index in term.sorted_picks():
            picked[union].append((term, index))
    return picked


def _undecided(union: Subschema) -> _Probe:
    reason = "its branches are too many or too intricate to tell apart, so it is masked as anyOf"
    return _Probe(any_value(), union.gap("oneOf", reason))


def _relaxed(term: Term, shape: Shape) -> list[Gap]:
    """The keywords of `term` that are malformed, or that have no rule and could refuse a `shape`."""
    gaps = []
    for part in term.parts:
        gaps += part.faults
        if not _RELAXED.isdisjoint(part.keywords):
            matter = [keyword for keyword in part.keywords if _could_refuse(keyword, part.keywords, shape)]
            gaps += [part.gap(keyword, _NEEDS_PARSE) for keyword in matter]
    return gaps


def _could_refuse(keyword: str, keywords: dict[str, Any], shape: Shape) -> bool:
    value = keywords[keyword]
    match keyword, shape:
        case "contains", Array():
            return keywords.get("minContains") != 0 or "maxContains" in keywords
        case ("unevaluatedItems", Array()) | ("unevaluatedProperties", Object()):
            return value is not ANYTHING
    return False
