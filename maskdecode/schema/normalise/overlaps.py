"""Finds which branches of a `oneOf` might admit the same value, without trying every pair."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from maskdecode.schema.normalise.terms import Expander, Term
from maskdecode.schema.read.dialects import ALL_TYPES, Subschema
from maskdecode.schema.scalars.admitted import listed_scalars

_Tags = dict[str | None, set[Hashable]]
"""The few scalars that a required key can hold; under None, that the value itself can be."""


class Overlap(NamedTuple):
    """A value that the mask admits by one branch of a `oneOf` may meet a rival branch too."""

    union: int  # the id of its schema as written, which all documents of a tool share
    branch: int
    rival: int


def suspects(
    union: Subschema, picked: list[tuple[Term, int]], expander: Expander
) -> Iterator[tuple[Term, int, int]]:
    """Each term and its branch, with every other branch that neither a type nor a tag tells apart from it."""
    branches = [expander.expand(branch) for branch in union.keywords["oneOf"]]
    rivals = [(index, term, _tags(term, expander)) for index, terms in enumerate(branches) for term in terms]
    popular = Counter(key for _, _, tags in rivals for key in tags).most_common(1)
    key = popular[0][0] if popular else None

    by_tag: dict[Hashable, list[int]] = defaultdict(list)
    by_type: dict[str, list[int]] = defaultdict(list)
    untagged_by_type: dict[str, list[int]] = defaultdict(list)
    for index, term, tags in rivals:
        for tag in tags.get(key, ()):
            by_tag[tag].append(index)
        for name in term.types:
            by_type[name].append(index)
            if key not in tags or (key is not None and name != "object"):  # a key tells only objects apart
                untagged_by_type[name].append(index)

    for term, own in picked:
        own_tags = _tags(term, expander).get(key)
        found = {index for tag in own_tags or () for index in by_tag[tag]}
        for name in term.types:
            found.update((by_type if own_tags is None else untagged_by_type)[name])
        for index in sorted(found - {own}):
            yield term, own, index


def _tags(term: Term, expander: Expander) -> _Tags:
    if (own := _scalars(term)) is not None:
        return {None: own}
    tags: _Tags = {}
    for key in term.required():
        schemas = [properties[key] for properties in term.values("properties") if key in properties]
        options = [_scalars(option) for option in expander.conjoin([Term(ALL_TYPES)], schemas)]
        if None not in options:
            tags[key] = set().union(*filter(None, options))
    return tags


def _scalars(term: Term) -> set[Hashable] | None:
    listed = listed_scalars(term) if term.types.isdisjoint({"array", "object"}) else None
    return None if listed is None else set(listed)
