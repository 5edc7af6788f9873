"""Finds the arguments, keys, items and branches that a schema offers and nothing can satisfy.

`false` says so on purpose, and is not reported. Neither is a branch that a schema further out rules out,
which is how a shared definition is narrowed.
"""

from collections.abc import Callable, Iterable, Iterator

from maskdecode.automata.work import spend
from maskdecode.schema.normalise.terms import Expander, Term
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.read.dialects import ALL_TYPES, STRING, Gap, Subschema
from maskdecode.schema.shapes import Object, Value
from maskdecode.spec.pointers import pointer

_CHILDREN = ("additionalProperties", "items", "then", "else")
_NAMED_CHILDREN = ("properties", "patternProperties", "dependentSchemas")

_Place = tuple[str, Subschema, list[Term] | None]
"""A path, the subschema there, and the terms of its values, unless its parent's are among those."""


def never_offered(path: str, reason: str = "nothing satisfies it") -> Gap:
    return Gap(path, "schema", f"{reason}, so it is never offered")


def unsatisfiable(
    root: Subschema, expander: Expander, values_of: Callable[[list[list[Term]]], list[Value]]
) -> list[Gap]:
    """The outermost subschemas that are empty by their own keywords, and for a branch those beside it."""
    below: dict[Subschema, list[_Place]] = {}
    pending = [root]
    while pending:
        if (owner := pending.pop()) not in below:
            below[owner] = list(_places(owner, expander))
            pending += [child for _, child, _ in below[owner]]
    asked = {path: terms for places in below.values() for path, _, terms in places if terms is not None}
    values = dict(zip(asked, values_of(list(asked.values())), strict=True))

    gaps, seen, queue = [], {root}, [root]
    for owner in queue:
        for path, child, terms in below[owner]:
            if terms is not None and not values[path].shapes:
                gaps.append(never_offered(path))
            elif child not in seen:
                seen.add(child)
                queue.append(child)
    return gaps


def _places(owner: Subschema, expander: Expander) -> Iterator[_Place]:
    keywords = owner.keywords
    for child in _conjuncts(owner):
        yield child.path, child, None
    children = [keywords[keyword] for keyword in _CHILDREN if keyword in keywords]
    children += [child for keyword in _NAMED_CHILDREN for child in keywords.get(keyword, {}).values()]
    for child in [*children, *keywords.get("prefixItems", ())]:
        if child.path and not _is_false(child):
            yield child.path, child, expander.expand(child)
    if (names := keywords.get("propertyNames")) and not _is_false(names):
        yield f"{owner.path}/propertyNames", names, expander.conjoin([Term(STRING)], [names])
    beside = [Term(keywords.get("type", ALL_TYPES), (owner,))]
    for union in ("anyOf", "oneOf"):
        for index, branch in enumerate(keywords.get(union, ())):
            if not _is_false(branch):
                yield f"{owner.path}/{union}/{index}", branch, expander.conjoin(beside, [branch])


def crowded_out_keys(values: Iterable[tuple[Value, list[Term]]]) -> list[Gap]:
    """The declared keys that no alternative of their object lets in, by what else it says of keys."""
    offered: set[tuple[str, str]] = set()
    refused: dict[tuple[str, str], Gap] = {}
    for value, terms in values:
        objects = [shape for shape in value.shapes if isinstance(shape, Object)]
        parts = dict.fromkeys(part for term in terms for part in term.parts if "properties" in part.keywords)
        declared = {key for shape in objects for key, member in shape.properties.items() if member.shapes}
        for key in dict.fromkeys(key for shape in objects for key in shape.properties):
            spend(1 if key in declared else len(objects) + len(parts))
            if key in declared or any(value_at(shape, key).shapes for shape in objects):
                offered.add((value.path, key))
                continue
            naming = {part: rule for part in parts if (rule := part.keywords["properties"].get(key))}
            declaring = [part for part in naming if not part.document.passive]
            if declaring and not any(map(_is_false, naming.values())):
                path = pointer(f"{declaring[0].path}/properties", key)
                refused[value.path, key] = never_offered(path, "no object that has it satisfies the schema")
    return [gap for place, gap in refused.items() if place not in offered]


def _conjuncts(subschema: Subschema) -> list[Subschema]:
    keywords = subschema.keywords
    return [*([keywords["$ref"]] if "$ref" in keywords else []), *keywords.get("allOf", ())]


def _is_false(subschema: Subschema) -> bool:
    found, seen = [subschema], {subschema}
    for conjunct in found:
        found += [inner for inner in _conjuncts(conjunct) if inner not in seen]
        seen.update(found)
    return any(conjunct.keywords.get("type") == frozenset() for conjunct in found)
