"""A string or number shape as the kernels follow it: an automaton, and what its registers are held to."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import SCALAR_RANGES, Dfa, Edge
from maskdecode.automata.work import spend
from maskdecode.schema.scalars.numbers import multiple_hints
from maskdecode.schema.shapes import Number, Text
from maskdecode_kernels.automata.dfa import Arc
from maskdecode_kernels.machine.layout import UNBOUNDED

_CHARACTERS = sum(last - first + 1 for first, last in SCALAR_RANGES)
_NO_HINTS = np.empty(0, np.int64)


class Limits(NamedTuple):
    """The fields of a Guard."""

    min_length: int = 0
    max_length: int = UNBOUNDED
    multiple: int = 1


@dataclass(frozen=True, eq=False)
class Track:
    language: Dfa
    limits: Limits | None
    hints: np.ndarray  # if there are limits, a GuardHint for each state
    free: frozenset[int]  # the states from which any text may follow, as far as the limits allow

    @property
    def is_bounded(self) -> bool:
        return self.limits is not None and self.limits.max_length != UNBOUNDED

    @cached_property
    def counts_down(self) -> bool:
        """Whether it has a maximum, and apart from its limits may end or go on after any character."""
        if not self.is_bounded:
            return False
        targets = self.language.arcs[:, Arc.TARGET]
        return bool((self.hints[targets] == (0, UNBOUNDED)).all())


@cached
def track_of(shape: Text | Number, stops: str = "") -> Track:
    """`stops` are the characters that may have a part in ending a raw text. "Any text" has none of them."""
    language = shape.language
    if isinstance(shape, Number):
        if shape.multiple_of == 1:
            return Track(language, None, _NO_HINTS, frozenset())
        spend(2 * len(language.arcs))
        hints = np.array(multiple_hints(shape), np.int64)
        return Track(language, Limits(multiple=shape.multiple_of), hints, frozenset())

    free = _free_states(language, stops, in_place=shape.max_length is not None)
    if not shape.min_length and shape.max_length is None:
        return Track(language, None, _NO_HINTS, free)
    most_characters = UNBOUNDED if shape.max_length is None else shape.max_length
    return Track(language, Limits(shape.min_length, most_characters), language.lengths, free)


def _free_states(language: Dfa, stops: str, in_place: bool) -> frozenset[int]:
    """Where no text is refused. Under a maximum, the text must also leave the way to the end as it is."""
    if SCALAR_RANGES[-1][1] not in language.arcs[:, Arc.LAST]:
        return frozenset()
    spend(len(language.arcs))
    codes = [ord(stop) for stop in stops]

    def width(edge: Edge) -> int:
        first, last, _ = edge
        return last - first + 1 - sum(first <= code <= last for code in codes)

    targets = {
        state: {edge[2] for edge in edges if width(edge)}
        for state, edges in enumerate(language.edges)
        if edges
        and edges[-1][1] == SCALAR_RANGES[-1][1]
        and sum(map(width, edges)) == _CHARACTERS - len(codes)
    }
    if in_place:
        return frozenset(state for state, reached in targets.items() if reached == {state})
    sources: dict[int, list[int]] = {}
    for state, reached in targets.items():
        for target in reached:
            sources.setdefault(target, []).append(state)
    refusing = list(sources.keys() - targets.keys())
    for state in refusing:
        refusing += [source for source in sources.get(state, ()) if targets.pop(source, None)]
    return frozenset(targets)
