"""Sorts undeclared keys into classes, so that the end of a key tells the kernels which value follows it."""

from collections import defaultdict
from collections.abc import Sequence

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import ANY_TEXT, NO_TEXT, Dfa, TooManyStates, complement, intersect
from maskdecode.automata.nfa import unite
from maskdecode.schema.normalise.pruning import NOTHING
from maskdecode.schema.scalars.admitted import intersect_texts
from maskdecode.schema.shapes import Object, Text, Value
from maskdecode_kernels.machine.layout import MAX_SHAPES

KeyClass = list[tuple[Text | None, Value]]
"""For each of some objects, the keys of the class that it takes, and their value."""

_NO_KEYS = None, NOTHING
_TOO_MANY = f"keys fall into more than {MAX_SHAPES} classes"


@cached
def partition(
    labelled: tuple[tuple[Dfa, int], ...],
) -> tuple[dict[frozenset[int], Dfa], list[tuple[int, str]]]:
    """All strings, by the labels of the languages that hold them; and each label left out, and why."""
    cells, left_out = {frozenset[int](): ANY_TEXT}, list[tuple[int, str]]()
    for language, label in labelled:
        if left_out:  # each failure is slow, and one is seldom alone
            left_out.append((label, left_out[0][1]))
            continue
        try:
            cells = _split(cells, language, label)
        except TooManyStates as reason:
            left_out.append((label, str(reason)))
    return cells, left_out


def _split(cells: dict[frozenset[int], Dfa], language: Dfa, label: int) -> dict[frozenset[int], Dfa]:
    outside = complement(language)
    split: dict[frozenset[int], Dfa] = defaultdict(lambda: NO_TEXT)
    for labels, cell in cells.items():
        for side, found in ((language, labels | {label}), (outside, labels)):
            if (piece := intersect(cell, side)).states:
                split[found] = unite(split[found], piece)
    if len(split) > MAX_SHAPES:
        raise TooManyStates(_TOO_MANY)
    return dict(split)


def shared_classes(shapes: Sequence[Object]) -> list[KeyClass]:
    """Classes within which each of `shapes` has one value. Raises TooManyStates past the kernels' room."""
    if all(len(shape.extras) < 2 for shape in shapes):
        return [[next(iter(shape.extras.items()), _NO_KEYS) for shape in shapes]]
    languages = dict.fromkeys(keys.language for s in shapes if len(s.extras) > 1 for keys in s.extras)
    labels = {language: label for label, language in enumerate(languages)}
    cells, left_out = partition(tuple(labels.items()))
    if left_out:
        raise TooManyStates(left_out[0][1])

    def within(shape: Object, held_by: frozenset[int]) -> tuple[Text | None, Value]:
        for keys, value in shape.extras.items():
            if len(shape.extras) == 1 or labels[keys.language] in held_by:
                text = intersect_texts(keys, Text(cells[held_by]))
                return (text, value) if text else _NO_KEYS
        return _NO_KEYS

    classes = [[within(shape, held_by) for shape in shapes] for held_by in cells]
    classes = [found for found in classes if any(keys for keys, _ in found)]
    if len(classes) * len(shapes) > MAX_SHAPES:
        raise TooManyStates(f"{_TOO_MANY} over all alternatives")
    return classes


def one_class(shapes: Sequence[Object], any_key: Text) -> KeyClass:
    """What stands in where `shared_classes` gives up: any key, with the value of any class."""
    merged = [[found for value in shape.extras.values() for found in value.shapes] for shape in shapes]
    return [(any_key, Value(list(dict.fromkeys(found)))) if found else _NO_KEYS for found in merged]
