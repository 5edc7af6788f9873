"""`uniqueItems`. Of a few listed scalars each becomes a shape of its own, which an array may use once.

Other scalars are remembered by a hash of their spelling, as undeclared keys are.
"""

import json
from collections import defaultdict
from collections.abc import Hashable

from maskdecode.automata.dfa import words_of
from maskdecode.schema.scalars.admitted import identity
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Value
from maskdecode_kernels.machine.layout import MAX_SHAPES, REMEMBERED_KEYS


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


def can_remember(array: Array) -> bool:
    """Whether its items are scalars of which a new one is always left."""
    shapes = array.rest.shapes
    numbers = [shape for shape in shapes if isinstance(shape, Number)]
    if array.prefix or any(isinstance(shape, Array | Object) for shape in shapes):
        return False
    if len(numbers) > 1 or any(number.multiple_of > 1 for number in numbers):
        return False
    if any(isinstance(shape, Text) for shape in shapes):
        return True
    return any(words_of(number.language, REMEMBERED_KEYS + 2) is None for number in numbers)


def missed_repeats(array: Array) -> str | None:
    """Of an array that remembers its items: which repeats the mask still lets through, if any."""
    for shape in array.rest.shapes:
        if isinstance(shape, Number):
            if _has_fractions(shape):
                return "the mask tells numbers apart by their spelling, so 1 and 1.0 both pass"
        elif not (isinstance(shape, Text) and _can_always_grow(shape)):
            return "the mask lets a listed value be repeated, or a string that cannot grow longer"
    return None


def _has_fractions(number: Number) -> bool:
    edges = (edge for edges in number.language.edges for edge in edges)
    return any(first <= ord(sign) <= last for first, last, _ in edges for sign in ".e")


def _can_always_grow(text: Text) -> bool:
    language = text.language
    return text.max_length is None and all(language.edges[state] for state in language.accepting)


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
