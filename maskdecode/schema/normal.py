"""From a tool's schema to its normal form, and the list of what that form leaves to `parse`.

    dialects   reads each subschema as draft 2020-12
    terms      multiplies references and unions out into conjunctions
    scalars    and `objects` turn a conjunction into shapes
    pruning    drops what cannot be satisfied
    unions     keeps each value within the alternatives that the kernels can run

A relaxed keyword only ever widens the form, and is reported only if a call can reach it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any, cast

from maskdecode.errors import LimitError, SchemaError
from maskdecode.schema.dialects import ANYTHING, IMPOSSIBLE, PLAIN, Document, Gap, Subschema
from maskdecode.schema.limits import Budget
from maskdecode.schema.objects import Keys, Names, conditional_parts, resolve_dependents, with_mentions
from maskdecode.schema.overlaps import suspects
from maskdecode.schema.pruning import NOTHING, children, prune, reachable
from maskdecode.schema.scalars import count_range, listed_scalars, scalar_shapes, string_shapes
from maskdecode.schema.shapes import Array, Object, Shape, Unenforced, Value
from maskdecode.schema.terms import Expander, Term
from maskdecode.schema.unions import Widener, simplify
from maskdecode_kernels.layout import MAX_DEPTH, MAX_SHAPES

_MAX_PROBES = 2_000  # pairs of `oneOf` branches tried for one tool
_OBJECT = frozenset({"object"})
_PLAIN_OBJECT = frozenset({"type", "properties", "required"})
_NEEDS_PARSE = "the mask has no rule for it"
_RELAXED = frozenset(
    {"contains", "dependentSchemas", "if", "not", "unevaluatedItems", "unevaluatedProperties", "uniqueItems"}
)


def _shared_values() -> dict[Subschema, Value]:
    """The values that all tools share. They are finished, and never changed."""
    scalars = {types: simplify(scalar_shapes(Term(types), [])) for types in PLAIN}
    values = {PLAIN[types]: Value(shapes) for types, shapes in scalars.items() if shapes}
    anything = values[ANYTHING]
    anything.shapes += [Array([], anything), Object({}, anything)]
    return values | {IMPOSSIBLE: NOTHING}


_SHARED = _shared_values()
ANY_VALUE = _SHARED[ANYTHING]
SHARED_VALUES = tuple(_SHARED.values())


def normalise(
    tool_name: str, parameters: Any, *, undeclared_keys: str = "forbid", key_order: str = "any"
) -> tuple[Value, list[Unenforced]]:
    """The arguments objects that the mask admits (none, if nothing can satisfy the tool), and its gaps."""
    document = read_document(tool_name, parameters)
    builder = _Builder(document, closing=undeclared_keys == "forbid", ordered=key_order == "declared")
    root, gaps = builder.run()
    if not root.shapes:
        reason = f"no arguments object within {MAX_DEPTH} levels satisfies it, so the tool is never offered"
        gaps = [Gap("", "schema", reason)]
    return root, [Unenforced(tool_name, *gap) for gap in dict.fromkeys(gaps)]


def read_document(tool_name: str, parameters: Any) -> Document:
    if parameters is None or parameters == {}:
        parameters = {"properties": {}}
    elif isinstance(parameters, bool):
        parameters = {"allOf": [parameters]}
    elif not isinstance(parameters, dict):
        raise SchemaError(
            f"The schema of tool {tool_name!r} is a {type(parameters).__name__}. Give a JSON Schema object, "
            'such as {"type": "object", "properties": {...}}.'
        )
    return Document(parameters, Budget(tool_name))


class _Builder:
    """Makes one Value for each set of subschemas that meet somewhere in a call, from a work list."""

    def __init__(self, document: Document, *, closing: bool, ordered: bool) -> None:
        self._document = document
        self._closing = closing
        self._ordered = ordered
        self._expander = Expander(document.budget)
        self._by_subschemas: dict[frozenset[Subschema], Value] = {}
        # A definition is one shape wherever it is referred to, so it counts once where alternatives meet.
        self._arrays: dict[tuple[Subschema, ...], Array] = {}
        self._object_sets: dict[tuple[tuple[Subschema, ...], bool], tuple[list[Object], list[Gap]]] = {}
        self._values: list[Value] = []
        self._pending: list[tuple[Value, list[Term], bool]] = []  # the flag: it is the arguments object
        self._probes_left = _MAX_PROBES
        # A gap that has a shape beside it counts only if that shape turns out to be satisfiable.
        self._gaps: dict[Value, list[tuple[Shape | None, Gap]]] = defaultdict(list)
        self._unions: dict[Value, tuple[list[Term], bool]] = {}

    def run(self) -> tuple[Value, list[Gap]]:
        document = self._document
        terms = self._expander.expand(document.at(document.raw, ""))
        terms = [Term(_OBJECT, parts, picks) for types, parts, picks in terms if "object" in types]
        root = self._value(terms, "", root=True)
        self._fill_pending()
        probes = self._probe_all() if self._unions else {}
        prune(self._values)

        gaps: list[Gap] = []
        crowded = any(len(value.shapes) > MAX_SHAPES for value in self._values)
        for value in reachable(root) if self._gaps or probes else ():
            alive = set(value.shapes)
            gaps += [gap for shape, gap in self._gaps.get(value, ()) if shape is None or shape in alive]
            gaps += [gap for probe, gap in probes.get(value, ()) if probe.shapes and alive]
        return root, gaps + self._widen(root) if crowded else gaps

    def _value_of(self, subschemas: Sequence[Subschema]) -> Value:
        if len(subschemas) != 1:
            subschemas = [subschema for subschema in subschemas if subschema is not ANYTHING] or [ANYTHING]
        if len(subschemas) == 1 and subschemas[0] in _SHARED:
            return _SHARED[subschemas[0]]
        key = frozenset(subschemas)
        if key not in self._by_subschemas:
            terms = self._expander.conjoin(self._expander.expand(subschemas[0]), subschemas[1:])
            self._by_subschemas[key] = self._value(terms, subschemas[0].path)
        return self._by_subschemas[key]

    def _value(self, terms: list[Term], path: str, *, root: bool = False) -> Value:
        value = Value([], path)
        self._document.budget.spend(1 + len(terms), path)
        self._values.append(value)
        self._pending.append((value, terms, root))
        return value

    def _fill_pending(self) -> None:
        while self._pending:
            value, terms, root = self._pending.pop()
            shapes = [shape for term in terms for shape in self._shapes(value, term, root)]
            # Simplifying may drop the very container that a gap hangs on, in favour of its twin.
            value.shapes = simplify(shapes)
            if value in self._gaps:
                kept = set(value.shapes)
                self._gaps[value] = [
                    (shape if shape in kept else None, gap) for shape, gap in self._gaps[value]
                ]
            if any(term.picks for term in terms):
                self._unions[value] = terms, root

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
        return Array(prefix, rest, fewest, most)

    def _mentioned_items(self, term: Term) -> list[Subschema]:
        """The schemas that apply to some items, or only sometimes."""
        found = [schema for schema in term.values("contains") if not schema.document.passive]
        for part in conditional_parts(term):
            found += [part.keywords[keyword] for keyword in ("contains", "items") if keyword in part.keywords]
            found += part.keywords.get("prefixItems", ())
        return found

    def _objects(self, term: Term, gaps: list[Gap], root: bool) -> list[Object]:
        if len(term.parts) == 1 and _PLAIN_OBJECT.issuperset(keywords := term.parts[0].keywords):
            plain = self._plain_object(term.parts[0], keywords.get("required", ()))
            if plain is not None:
                return [plain]
        names = self._names(term.values("propertyNames"), gaps)
        shape = Keys(term, names, gaps, closing=self._closing, root=root).build(self._value_of)
        if not shape.dependents:
            return [shape]
        self._document.budget.spend(len(shape.dependents) ** 2 // 50, term.parts[0].path)
        alternatives = resolve_dependents(shape, NOTHING, ordered=self._ordered)
        if alternatives is None:
            reason = 'too many keys have dependents, beside a property count or under key_order="declared"'
            gaps += term.gaps("dependentRequired", reason)
        return alternatives or [shape]

    def _plain_object(self, part: Subschema, required: Sequence[str]) -> Object | None:
        """What `Keys` would build, sooner, for the object that nearly every tool takes."""
        declared = part.keywords.get("properties")
        if not (declared and self._closing and "".join(declared).isascii()):
            return None
        if part.faults or part.document.passive or not declared.keys() >= set(required):
            return None
        self._document.budget.spend(len(declared), part.path)
        values = {key: _SHARED.get(schema) or self._value_of([schema]) for key, schema in declared.items()}
        return Object(values, NOTHING, required=frozenset(required))

    def _names(self, subschemas: list[Subschema], gaps: list[Gap]) -> Names | None:
        if not subschemas:
            return None
        names: Names = []
        for term in self._expander.conjoin([Term(frozenset({"string"}))], subschemas):
            for shape in string_shapes(term, listed_scalars(term), gaps):
                names.append(shape)
                gaps += _relaxed(term, shape)
                gaps += [
                    union.gap("oneOf", "under propertyNames it is masked as anyOf") for union, _ in term.picks
                ]
        return cast(Names, simplify([*names]))  # strings stay strings

    @cached_property
    def _passive(self) -> Document:
        return Document(self._document.raw, self._document.budget, passive=True)

    def _probe_all(self) -> dict[Value, list[tuple[Value, Gap]]]:
        """Proofs only shorten the list of gaps, so running out of steps for them refuses nothing."""
        unions, budget = dict(self._unions), self._document.budget
        left = budget.left
        try:
            probes = {value: self._probe(*union) for value, union in unions.items()}
            self._fill_pending()
        except LimitError:
            probes = {value: [*map(_undecided, _by_union(terms))] for value, (terms, _) in unions.items()}
        budget.left = left
        return probes

    def _probe(self, terms: list[Term], root: bool) -> list[tuple[Value, Gap]]:
        """Values that are empty just if nothing that the mask admits meets two branches of a `oneOf`."""
        probes = []
        for union, picks in _by_union(terms).items():
            pairs = list(islice(suspects(union, picks, self._expander), self._probes_left + 1))
            if len(pairs) > self._probes_left:
                probes.append(_undecided(union))
                continue
            self._probes_left -= len(pairs)
            rivals = self._passive.at(union.raw, union.path).keywords["oneOf"] if pairs else []
            both = [
                joint for term, index in pairs for joint in self._expander.conjoin([term], [rivals[index]])
            ]
            gap = union.gap("oneOf", "a value can meet two of its branches, so it is masked as anyOf")
            probes.append((self._value(both, union.path, root=root), gap))
        return probes

    def _widen(self, root: Value) -> list[Gap]:
        widener = Widener(self._document.budget)
        gaps = []
        for value in reachable(root):
            if len(value.shapes) > MAX_SHAPES:
                reason = f"past {MAX_SHAPES} alternatives for one value, similar ones are merged"
                gaps.append(Gap(value.path, "oneOf" if value in self._unions else "anyOf", reason))
                widener.fit(value)
        shared = set(_SHARED.values())
        prune([value for value in reachable(root) if value not in shared])
        return gaps


def _by_union(terms: list[Term]) -> dict[Subschema, list[tuple[Term, int]]]:
    """For each `oneOf`, the terms that came through it, with the branch that they took."""
    picked = defaultdict(list)
    for term in terms:
        for union, index in sorted(term.picks, key=lambda pick: pick[0].path):
            picked[union].append((term, index))
    return picked


def _undecided(union: Subschema) -> tuple[Value, Gap]:
    reason = "its branches are too many or too intricate to tell apart, so it is masked as anyOf"
    return ANY_VALUE, union.gap("oneOf", reason)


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
        case "not", _:
            return True
        case "if", _:
            return any(keywords.get(branch, ANYTHING) is not ANYTHING for branch in ("then", "else"))
        case "uniqueItems", Array(max_items=most):
            return value and (most is None or most > 1)
        case "contains", Array():
            return keywords.get("minContains") != 0 or "maxContains" in keywords
        case ("unevaluatedItems", Array()) | ("unevaluatedProperties", Object()):
            return value is not ANYTHING
        case "dependentSchemas", Object():
            return any(subschema is not ANYTHING for subschema in value.values())
    return False
