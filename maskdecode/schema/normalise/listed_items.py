"""`uniqueItems` over a few listed scalars: each becomes a shape of its own, which an array may use once."""

import json
from collections import defaultdict
from collections.abc import Hashable

from maskdecode.automata.dfa import words_of
from maskdecode.schema.scalars.admitted import identity
from maskdecode.schema.shapes import Array, Literals, Number, Shape, Strings, Text, Value
from maskdecode_kernels.machine.layout import MAX_SHAPES


def make_unique(array: Array, separated: dict[Value, Value | None]) -> bool:
    """Gives each item of `array` a shape of its own, and returns whether it could. `separated` is a cache."""
    if array.prefix:
        return False
    if array.rest not in separated:
        separated[array.rest] = _separate(array.rest)
    if (items := separated[array.rest]) is None:
        return False
    array.rest = items
    if array.max_items is None or array.max_items > len(items.shapes):
        array.max_items = len(items.shapes)
    return True


def _separate(items: Value) -> Value | None:
    """The same values with one shape each, if they are scalars and few enough."""
    words: set[str] = set()
    spellings: dict[Hashable, set[str]] = defaultdict(set)
    for shape in items.shapes:
        if (listed := _listed(shape)) is None:
            return None
        if isinstance(shape, Strings | Text):
            words.update(listed)
        else:
            for spelling in listed:
                spellings[identity(json.loads(spelling))].add(spelling)
    shapes: list[Shape] = [Strings(frozenset({word})) for word in sorted(words)]
    shapes += [Literals(frozenset(alike)) for alike in spellings.values()]
    return Value(shapes, items.path) if len(shapes) <= MAX_SHAPES else None


def _listed(shape: Shape) -> list[str] | None:
    match shape:
        case Strings(words) | Literals(words):
            return sorted(words)
        case Text(language, shortest, longest):
            return words_of(language, MAX_SHAPES, shortest, longest)
        case Number(language, 1):
            return words_of(language, MAX_SHAPES + 1)  # zero has two spellings
    return None
