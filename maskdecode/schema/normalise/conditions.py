"""Splits a term into the cases of its conditions: `not`, `if`, `dependentSchemas` and an overlapping `oneOf`.

Each case is the term and some passive subschemas, so a condition narrows what the term admits and has no say
in which keys are declared. Cases that plainly have no value are dropped at once: thirty conditions on one tag
make some thirty cases, and not a billion.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from maskdecode.automata.work import has_spent, spend
from maskdecode.errors import LimitError
from maskdecode.schema.limits import MAX_STEPS, RELAXING_SHARE
from maskdecode.schema.normalise.negation import Derived, Negator
from maskdecode.schema.normalise.objects import Keys, schemas_under
from maskdecode.schema.normalise.overlaps import Overlap
from maskdecode.schema.normalise.terms import Expander, Term
from maskdecode.schema.read.dialects import (
    ALL_TYPES,
    ANYTHING,
    ARRAY,
    IMPOSSIBLE,
    OBJECT,
    Document,
    Subschema,
    Types,
)
from maskdecode.schema.scalars.admitted import count_range, scalar_shapes
from maskdecode_kernels.machine.layout import MAX_SHAPES

_LOOK_DOWN = 3  # levels of required keys that are searched for a contradiction
_CASE_COST = 12  # in steps of work
_RESERVE = MAX_STEPS // 3  # kept for building the cases
_TOO_MANY = f"with the conditions beside it, it makes more than {MAX_SHAPES} alternatives for one value"
_TOO_MUCH = "the tool's conditions are too many or too intricate to work out"


class _Condition(NamedTuple):
    owner: Subschema
    keyword: str
    detail: Any = None  # the key of a dependent schema, or the index of a rival branch


class Conditions:
    """With `relaxing`, every condition is listed and none is enforced."""

    def __init__(
        self,
        passive: Document,
        expander: Expander,
        overlaps: Iterable[Overlap],
        *,
        closing: bool,
        relaxing: bool,
    ) -> None:
        self._passive = passive
        self._expander = expander
        self._rivals: dict[tuple[int, int], list[int]] = defaultdict(list)
        for union, branch, rival in sorted(overlaps):
            self._rivals[union, branch].append(rival)
        self._closing = closing
        self._relaxing = relaxing
        self._negators: dict[tuple[Subschema, str], Negator] = {}
        self._derived: dict[tuple[Any, ...], Subschema] = {}
        self._keys: dict[tuple[tuple[Subschema, ...], bool], Keys] = {}
        self._joined: dict[tuple[Subschema, ...], list[Term]] = {}
        self._verdicts: dict[tuple[tuple[Subschema, ...], int], bool] = {}

    def split(self, terms: list[Term], root: bool = False) -> list[Term]:
        """The same union of values, in terms whose conditions are all either met or listed."""
        room = max(MAX_SHAPES, len(terms))
        settled: list[Term] = []
        queue = deque((term, frozenset[_Condition]()) for term in terms)
        while queue:
            term, met = queue.popleft()
            spend(_CASE_COST + (len(term.parts) + len(met)) // 4)
            condition = next((found for found in self._conditions(term) if found not in met), None)
            if condition is None:
                settled.append(term)
                continue
            cases = self._cases_within(term, condition, root, room - len(settled) - len(queue))
            queue += [(case, met | {condition}) for case in cases]
        return settled

    def rivals(self, union: Subschema, branch: int) -> Sequence[int]:
        """The branches of a `oneOf` that a value of `branch` could meet as well, and must not."""
        return self._rivals.get((id(union.raw), branch), ())

    def _conditions(self, term: Term) -> Iterator[_Condition]:
        if term.is_probe:
            return
        for part in term.parts:
            keywords = part.keywords
            if "not" in keywords:
                yield _Condition(part, "not")
            outcomes = keywords.get("then", ANYTHING), keywords.get("else", ANYTHING)
            if "if" in keywords and outcomes != (ANYTHING, ANYTHING):
                yield _Condition(part, "if")
            if "object" in term.types:
                for key, dependent in keywords.get("dependentSchemas", {}).items():
                    if dependent is not ANYTHING:
                        yield _Condition(part, "dependentSchemas", key)
        for union, branch in term.sorted_picks():
            for rival in self.rivals(union, branch):
                yield _Condition(union, "oneOf", rival)
        for part in term.parts:  # last, when most is known of the term's keys and items
            yield from (_Condition(part, name) for name in ("strayItem", "strayKey") if name in part.keywords)

    def _cases_within(self, term: Term, condition: _Condition, root: bool, room: int) -> list[Term]:
        negator, reason = self._negator(condition), _TOO_MUCH
        has_room = self._passive.budget.left > _RESERVE and not has_spent(RELAXING_SHARE)
        if has_room and not self._relaxing:
            try:
                cases = self._cases(term, condition, negator, root)
                if len(cases) <= max(room, 1):
                    return cases
                reason = _TOO_MANY
            except LimitError:
                if self._passive.budget.left < 0:
                    raise
        return self._expander.conjoin([term], [negator.relaxed(reason)])

    def _negator(self, condition: _Condition) -> Negator:
        owner, keyword, _ = condition
        if isinstance(owner, Derived):
            return owner.negator
        if (owner, keyword) not in self._negators:
            self._negators[owner, keyword] = Negator(self._passive, owner.gap(keyword, ""))
        return self._negators[owner, keyword]

    def _cases(self, term: Term, condition: _Condition, negator: Negator, root: bool) -> list[Term]:
        def meeting(terms: list[Term], subschema: Subschema) -> list[Term]:
            return terms if subschema is ANYTHING else self._meeting(terms, subschema, root)

        def branching(test: Subschema, then: Subschema, otherwise: Subschema) -> list[Term]:
            present, needed = _only_required(test), _only_required(then)
            if len(present) == 1 and needed and otherwise is ANYTHING:  # the kernels need no cases for it
                rule = self._derive_once(negator, then, test, dependentRequired={present[0]: needed})
                return meeting([term], rule)
            if not (passing := meeting([term], test)):
                return meeting([term], otherwise)
            failing = [] if otherwise is IMPOSSIBLE else meeting([term], negator.negation(test))
            return meeting(passing, then) + meeting(failing, otherwise)

        owner, keyword, detail = condition
        if keyword == "strayItem":
            return meeting([term], self._stray_item(term, owner.keywords[keyword], negator))
        if keyword == "strayKey":
            return meeting([term], self._stray_key(term, owner.keywords[keyword], negator, root))
        keywords = self._passive.at(owner.raw, owner.path).keywords
        if keyword == "if":
            return branching(keywords["if"], keywords.get("then", ANYTHING), keywords.get("else", ANYTHING))
        if keyword == "dependentSchemas":
            has_key = self._derive_once(negator, detail, types=OBJECT, required=[detail])
            return branching(has_key, keywords[keyword][detail], ANYTHING)
        refused = keywords["not"] if keyword == "not" else keywords["oneOf"][detail]
        return branching(refused, IMPOSSIBLE, ANYTHING)

    def _derive_once(self, negator: Negator, *purpose: Hashable, **keywords: Any) -> Subschema:
        """Terms that share their subschemas share their shapes."""
        if (key := (negator, *purpose)) not in self._derived:
            self._derived[key] = negator.derive(**keywords)
        return self._derived[key]

    def _stray_item(self, term: Term, rival: Subschema, negator: Negator) -> Subschema:
        """Some item fails the rival's `items`. That is plain where all of the term's do, or none can."""
        rule = rival.keywords["items"]
        if not term.values("prefixItems"):
            if not self._may_meet([*term.values("items"), rule], _LOOK_DOWN):
                return ANYTHING
            if not self._may_meet([*term.values("items"), negator.negation(rule)], _LOOK_DOWN):
                return IMPOSSIBLE
        return negator.without_opposite("items", ARRAY)

    def _stray_key(self, term: Term, rival: Subschema, negator: Negator, root: bool) -> Subschema:
        """Some key fails the rival's rule for other keys. Where the term names all its own, it is one."""
        keys = self._keys_of(term, root).only_keys()
        if keys is None or "patternProperties" in rival.keywords:
            keyword = "patternProperties" if "patternProperties" in rival.keywords else "additionalProperties"
            return negator.without_opposite(keyword, OBJECT)
        strays = tuple(key for key in keys if key not in rival.keywords.get("properties", ()))
        if (negator, rival, strays) not in self._derived:
            failing = negator.negation(rival.keywords["additionalProperties"])
            ways = [negator.derive(required=[key], properties={key: failing}) for key in strays]
            self._derived[negator, rival, strays] = negator.derive(anyOf=ways)
        return self._derived[negator, rival, strays]

    # A quick test, which may keep a term that has no value but never drops one that has.

    def _meeting(self, terms: list[Term], subschema: Subschema, root: bool) -> list[Term]:
        cases = []
        for term in self._expander.conjoin(terms, [subschema]):
            spend(_CASE_COST + len(term.parts) // 2)
            types = self._possible_types(term, _LOOK_DOWN)
            if "object" in types and any(map(self._keys_of(term, root).refuses, term.required())):
                types -= OBJECT
            if types:
                cases.append(term._replace(types=types))
        return cases

    def _possible_types(self, term: Term, depth: int) -> Types:
        types = term.types
        scalars = types - ARRAY - OBJECT
        if scalars and not scalar_shapes(term._replace(types=scalars), []):
            types -= scalars
        if "array" in types and not _has_room(term, "Items", 0):
            types -= ARRAY
        if "object" in types and not self._may_be_object(term, depth):
            types -= OBJECT
        return types

    def _may_be_object(self, term: Term, depth: int) -> bool:
        required = term.required()
        self._passive.budget.spend(len(required) * len(term.parts) // 64, "")
        if not _has_room(term, "Properties", len(required)):
            return False
        return not depth or all(self._may_meet(schemas_under(term.parts, key), depth - 1) for key in required)

    def _may_meet(self, subschemas: Sequence[Subschema], depth: int) -> bool:
        key = tuple(subschemas)
        if key not in self._joined:
            if key[:-1] in self._joined:  # as a rule, one more condition has just been added
                self._joined[key] = self._expander.conjoin(self._joined[key[:-1]], key[-1:])
            else:
                self._joined[key] = self._expander.conjoin([Term(ALL_TYPES)], key)
        if (key, depth) not in self._verdicts:
            self._verdicts[key, depth] = any(self._possible_types(term, depth) for term in self._joined[key])
        return self._verdicts[key, depth]

    def _keys_of(self, term: Term, root: bool) -> Keys:
        """What the parts that declare keys say of them."""
        active = tuple(part for part in term.parts if not part.document.passive)
        if (active, root) not in self._keys:
            self._keys[active, root] = Keys(Term(OBJECT, active), None, [], closing=self._closing, root=root)
        return self._keys[active, root]


def _only_required(subschema: Subschema) -> list[str]:
    """Its required keys, if it asks nothing else of any value or is the test for a dependent schema's key."""
    keywords = subschema.keywords
    is_plain = isinstance(subschema, Derived) or (len(keywords) == 1 and not subschema.faults)
    return keywords.get("required", []) if is_plain else []


def _has_room(term: Term, counted: str, needed: int) -> bool:
    fewest, most = count_range(term, f"min{counted}", f"max{counted}")
    return most is None or max(fewest, needed) <= most
