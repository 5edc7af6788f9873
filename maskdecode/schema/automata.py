"""Deterministic automata over Unicode scalar values: the languages of strings and numbers."""

from dataclasses import dataclass

Edge = tuple[int, int, int]
"""First code point, last code point, target state."""

SCALAR_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))


class TooManyStates(Exception):
    """An automaton passed its cap while it was being built."""


@dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 starts. Every state can reach an accepting one; the empty language has no states.

    A state's edges are sorted, disjoint and hold no surrogate. Automata are compared by identity.
    """

    edges: tuple[tuple[Edge, ...], ...]
    accepting: frozenset[int]


ANY_TEXT = Dfa((tuple((first, last, 0) for first, last in SCALAR_RANGES),), frozenset({0}))
