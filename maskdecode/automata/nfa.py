"""Nondeterministic automata, in which patterns and ranges of numbers are first written down."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from operator import xor

import numpy as np

from maskdecode.automata.character_sets import Characters
from maskdecode.automata.dfa import (
    ANY_TEXT,
    MAX_EDGES,
    MAX_STATES,
    NO_TEXT,
    SCALAR_RANGES,
    Dfa,
    Effort,
    TooManyStates,
    check_size,
    finished,
    minimised,
)
from maskdecode.automata.work import spend
from maskdecode_kernels.automata.dfa import Arc
from maskdecode_kernels.automata.subsets import (
    ANY_REST,
    MATCHED,
    NOWHERE,
    WORD_SET,
    NfaRow,
    Side,
    Subset,
    determinise,
    spell_out,
)

_ANY_SET = WORD_SET + 1
_ANYWHERE = (1 << Side.COUNT**2) - 1  # every pair of Sides
_MAX_NODES = 250_000
_KERNEL_STEPS = 500  # in one of ours
_TOO_INTRICATE = "its automaton takes more than a moment to build"

# For states before they are minimised. Most need few, and fresh memory is slow to touch.
_ROOMS = (512, 2 * MAX_STATES)
_ARCS_PER_STATE, _MEMBERS_PER_STATE = 100, 128


class Nfa:
    """It is built from its end: each method takes the node that is to follow, and returns a new first one."""

    def __init__(self, effort: Effort, word_characters: Characters = ()) -> None:
        self._effort = effort
        self._sets = {word_characters: WORD_SET, SCALAR_RANGES: _ANY_SET}
        # By node, from NOWHERE, MATCHED and ANY_REST on.
        self._tests = [_ANY_SET, _ANY_SET, _ANY_SET]
        self._thens = [NOWHERE, NOWHERE, ANY_REST]
        self._skips = [NOWHERE, NOWHERE, MATCHED]

    def read(self, characters: Characters, then: int, skip: int = NOWHERE) -> int:
        """One of `characters` and `then`, or else `skip`."""
        return self._add(self._number(characters), then, skip) if then and characters else skip

    def repeat(self, characters: Characters, fewest: int, most: int, then: int) -> int:
        """After `n` of the characters, short of the most, it is at the node that is returned plus `n`."""
        if not most:
            return then
        first = self._next_node(most)
        self._tests += [self._number(characters)] * most
        self._thens += [*range(first + 1, first + most), then]
        self._skips += [NOWHERE] * fewest + [then] * (most - fewest)
        return first

    def either(self, nodes: Iterable[int]) -> int:
        start = NOWHERE
        for node in nodes:
            if node:
                start = self._add(-_ANYWHERE, node, start) if start else node
        return start

    def between(self, sides: Iterable[tuple[int, int]], then: int) -> int:
        """It reads nothing, and passes only with one of these pairs of Sides before and after it."""
        pairs = sum(1 << (before * Side.COUNT + after) for before, after in sides)
        return self._add(-pairs, then, NOWHERE)

    def loop(self, then: int) -> int:
        """It leads to `then`, and to the body that `close_loop` gives it."""
        return self._add(-_ANYWHERE, NOWHERE, then)

    def close_loop(self, loop: int, body: int) -> None:
        self._thens[loop] = body

    def embed(self, dfa: Dfa, then: int) -> int:
        """A text of `dfa`, which must have one, and `then`."""
        spend(len(dfa.arcs))
        entries = [self.loop(then if accepts else NOWHERE) for accepts in dfa.accepts.tolist()]
        for entry, edges in zip(entries, dfa.edges, strict=True):
            by_target = defaultdict(list)
            for first, last, target in edges:
                by_target[target].append((first, last))
            body = NOWHERE
            for target, ranges in by_target.items():
                body = self.read(tuple(ranges), entries[target], body)
            self.close_loop(entry, body)
        return entries[0]

    def language(self, start: int, *, minimise: bool = True) -> Dfa:
        """The texts that lead from `start` to MATCHED. Without `minimise` it has dead states if this has."""
        self._add(-_ANYWHERE, start, NOWHERE)  # the kernel starts at the last node
        spend(len(self._tests))
        spans, sets = self._alphabet()
        targets = np.empty(len(sets), np.int32)
        by_kind = self._determinised(sets, targets)
        if minimise:
            by_kind = minimised(by_kind)
        arcs = np.empty((min(by_kind.states * len(spans), MAX_EDGES + 1), Arc.SIZE), np.int32)
        return finished(arcs[: spell_out(by_kind.arcs, spans, targets, arcs)], by_kind.accepts)

    def _determinised(self, sets: np.ndarray, targets: np.ndarray) -> Dfa:
        """Over kinds of character."""
        nodes = np.zeros((NfaRow.SIZE, len(self._tests)), np.int32)
        nodes[NfaRow.TEST], nodes[NfaRow.THEN], nodes[NfaRow.SKIP] = self._tests, self._thens, self._skips
        for room in _ROOMS:
            subsets = np.zeros((room, Subset.SIZE), np.int32)
            members = np.empty(room * _MEMBERS_PER_STATE, np.int32)
            arcs = np.empty((room * min(len(sets), _ARCS_PER_STATE), Arc.SIZE), np.int32)
            states, count, steps, is_whole = determinise(nodes, sets, targets, subsets, members, arcs)
            spend(states + steps // _KERNEL_STEPS)
            if is_whole:
                return Dfa(arcs[:count], subsets[:states, Subset.ACCEPTS] != 0)
        check_size(states, count)
        raise TooManyStates(_TOO_INTRICATE)

    def _add(self, test: int, then: int, skip: int) -> int:
        node = self._next_node(1)
        self._tests.append(test)
        self._thens.append(then)
        self._skips.append(skip)
        return node

    def _next_node(self, count: int) -> int:
        if len(self._tests) + count > _MAX_NODES:
            spend(len(self._tests))
            raise TooManyStates(_TOO_INTRICATE)
        return len(self._tests)

    def _number(self, characters: Characters) -> int:
        if len(characters) > 16:
            self._effort.spend(len(characters) // 16)
        return self._sets.setdefault(characters, len(self._sets))

    def _alphabet(self) -> tuple[np.ndarray, np.ndarray]:
        """All characters, in kinds by the sets that hold them: KindSpans, and an Alphabet's `sets`."""
        self._effort.spend(sum(map(len, self._sets)) * (4 + len(self._sets) // 16))
        flips: dict[int, int] = defaultdict(int)  # by code point: the sets that start or stop there
        for characters, number in self._sets.items():
            for first, last in characters:
                flips[first] ^= 1 << number
                flips[last + 1] ^= 1 << number
        cuts = sorted(flips)
        kinds: dict[int, int] = {}
        holders_from = accumulate(map(flips.__getitem__, cuts), xor)
        spans = [
            (first, end - 1, kinds.setdefault(holders, len(kinds)))
            for (first, end), holders in zip(pairwise(cuts), holders_from, strict=False)
            if holders
        ]
        width = len(self._sets) // 8 + 1
        sets = bytearray().join([holders.to_bytes(width, "little") for holders in kinds])
        return np.array(spans, np.int32), np.frombuffer(sets, np.uint8).reshape(-1, width)


def unite(a: Dfa, b: Dfa) -> Dfa:
    if a is ANY_TEXT or a is b or not b.states:
        return a
    if b is ANY_TEXT or not a.states:
        return b
    nfa = Nfa(Effort())
    return nfa.language(nfa.either([nfa.embed(a, MATCHED), nfa.embed(b, MATCHED)]))


def concatenate(*parts: Dfa) -> Dfa:
    if not all(part.states for part in parts):
        return NO_TEXT
    nfa, start = Nfa(Effort()), MATCHED
    for part in reversed(parts):
        start = nfa.embed(part, start)
    return nfa.language(start)
