"""A nondeterministic automaton over bytes, built from back to front, and its Markup records.

A record stands for a set of states: the ways in which the turn may go on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from maskdecode.formats.spelling import SPACING
from maskdecode_kernels.machine.layout import Edge, Header, Markup, Role, Slice

NO_USUAL = -1


@dataclass(eq=False, slots=True)
class NfaState:
    edges: dict[int, tuple[NfaState, ...]] = field(default_factory=dict)
    otherwise: tuple[NfaState, ...] = ()  # where every other byte leads
    skips: tuple[NfaState, ...] = ()  # the states that this one is as well
    usual: int | None = NO_USUAL  # the byte that the template writes next. None: it never comes this way
    role: int = Role.TAG
    may_end: bool = False
    part: int = Slice.NONE
    hurried: NfaState | None = None


def exact(text: str, then: NfaState, *, is_usual: bool = True) -> NfaState:
    for byte in reversed(text.encode()):
        then = NfaState({byte: (then,)}, usual=byte if is_usual else None)
    return then


def gap(spacing: str, then: NfaState, *, is_usual: bool = True) -> NfaState:
    """Any whitespace, where the template writes `spacing`. The kernels bound its length."""
    state = loop = NfaState(skips=(then,), usual=then.usual if is_usual else None)
    loop.edges = dict.fromkeys(SPACING.encode(), (loop,))
    for byte in reversed(spacing.encode() if is_usual else b""):
        state = NfaState(loop.edges | {byte: (state,)}, skips=(then,), usual=byte)
    return state


def optional(characters: str, then: NfaState) -> NfaState:
    """Any of these, in this order."""
    for byte in reversed(characters.encode()):
        then = NfaState({byte: (then,)}, skips=(then,))
    return then


def run(characters: str, fewest: int, most: int, then: NfaState) -> NfaState:
    state = then
    for count in reversed(range(most)):
        state = NfaState(
            dict.fromkeys(characters.encode(), (state,)), skips=(then,) if count >= fewest else ()
        )
    return state


def either(*states: NfaState) -> NfaState:
    return NfaState(skips=states, usual=_usual(states))


def _usual(states: Iterable[NfaState]) -> int | None:
    usual = {state.usual for state in states} - {None}
    if len(usual) > 1:
        return NO_USUAL
    return usual.pop() if usual else None


class MarkupWriter:
    """`words` begin with an empty Header."""

    def __init__(self) -> None:
        self.words = [0] * Header.SIZE
        self._nodes: dict[frozenset[NfaState], int] = {}
        # A word, what it counts from, a target
        self._unlinked: list[tuple[int, int, frozenset[NfaState]]] = []

    def add(self, state: NfaState) -> int:
        """The address of the Markup that starts at `state`."""
        node = self._node(frozenset([state]))
        while self._unlinked:
            word, origin, states = self._unlinked.pop()
            self.words[word] = self._node(states) - origin
        return node

    def _node(self, entered: frozenset[NfaState]) -> int:
        if entered in self._nodes:
            return self._nodes[entered]
        states = list(entered)
        for state in states:
            states += [skip for skip in state.skips if skip not in states]
        edges, usual = _edges(states), _usual(entered)

        self._nodes[entered] = node = len(self.words)
        record = [0] * Markup.SIZE
        record[Markup.EDGES] = len(edges)
        record[Markup.USUAL_BYTE] = NO_USUAL if usual is None else usual
        for state in states:
            record[Markup.ROLE] = max(record[Markup.ROLE], state.role)
            record[Markup.MAY_END] |= state.may_end
            record[Markup.SLICE] = max(record[Markup.SLICE], state.part)
            if state.hurried:
                self._unlinked.append((node + Markup.HURRIED, 0, frozenset([state.hurried])))
        for first, last, onward in edges:
            self._unlinked.append((node + len(record) + Edge.TARGET, node, onward))
            record += first, last, 0
        self.words += record
        return node


def _edges(states: list[NfaState]) -> list[tuple[int, int, frozenset[NfaState]]]:
    states = [state for state in states if state.edges or state.otherwise]
    otherwise = frozenset([target for state in states for target in state.otherwise])
    edges: list[tuple[int, int, frozenset[NfaState]]] = []

    def add(first: int, last: int, onward: frozenset[NfaState]) -> None:
        if onward and first <= last:
            if edges and edges[-1][1:] == (first - 1, onward):
                first = edges.pop()[0]
            edges.append((first, last, onward))

    unlisted = 0
    for byte in sorted({byte for state in states for byte in state.edges}):
        add(unlisted, byte - 1, otherwise)
        add(byte, byte, frozenset([to for state in states for to in state.edges.get(byte, state.otherwise)]))
        unlisted = byte + 1
    add(unlisted, 0xFF, otherwise)
    return edges
