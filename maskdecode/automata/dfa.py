"""Deterministic automata over Unicode scalar values: the languages of strings and numbers."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np

from maskdecode.automata.work import CURRENT, Work, spend
from maskdecode_kernels.automata.dfa import WORK_ROWS, Arc, find_lengths, minimise
from maskdecode_kernels.machine.layout import UNBOUNDED

Edge = tuple[int, int, int]
"""First code point, last code point, target state."""

Key = TypeVar("Key", bound=Hashable)

SCALAR_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))
MAX_STATES = 10_000
MAX_EDGES = 150_000  # one state may have hundreds: \p{L} is some 700 ranges
MAX_STEPS = 1_000_000  # one state may stand for a set of thousands, so the work is capped as well
_EDGE_COST = 3  # in steps: Python will read it, and keep it as a tuple
_CALL_COST = 40  # of a kernel, with its arrays


class TooManyStates(Exception):
    """An automaton passed its cap while it was being built."""


class Effort:
    """Counts the steps of one construction, so that it gives up in bounded time. The job pays for them."""

    def __init__(self) -> None:
        self._left = MAX_STEPS
        self._work = CURRENT.get() or Work()

    def spend(self, steps: int) -> None:
        self._work.spend(min(steps, MAX_STEPS))
        self._left -= steps
        if self._left < 0:
            raise TooManyStates(f"its automaton takes more than {MAX_STEPS:,} steps to build")


@dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 starts. Every state can reach an accepting one; the empty language has no states.

    A state's edges are sorted, disjoint and hold no surrogate. Automata are compared by identity.
    """

    arcs: np.ndarray  # an Arc for each edge, in order
    accepts: np.ndarray  # by state

    @classmethod
    def of(cls, edges: Sequence[Iterable[Edge]], accepting: Iterable[int]) -> "Dfa":
        arcs = [field for state, row in enumerate(edges) for edge in row for field in (state, *edge)]
        flags = np.zeros(len(edges), bool)
        flags[list(accepting)] = True
        return cls(np.array(arcs, np.int32).reshape(-1, Arc.SIZE), flags)

    @property
    def states(self) -> int:
        return len(self.accepts)

    @cached_property
    def edges(self) -> tuple[tuple[Edge, ...], ...]:
        """By state. Most automata pass from kernel to kernel, and are never asked for these."""
        edges = tuple(zip(*self.arcs.T[Arc.FIRST :].tolist(), strict=True))
        starts = self.arcs[:, Arc.SOURCE].searchsorted(np.arange(self.states + 1))
        return tuple([edges[start:end] for start, end in pairwise(starts.tolist())])

    @cached_property
    def accepting(self) -> frozenset[int]:
        return frozenset(self.accepts.nonzero()[0].tolist())

    @cached_property
    def lengths(self) -> np.ndarray:
        """By state, the fewest and the most characters to acceptance. The most may be UNBOUNDED."""
        lengths = np.empty((self.states, 2), np.int64)
        find_lengths(*_with_room(self), lengths)
        return lengths

    def followed_by(self, label: int) -> "Dfa":
        """Its texts, and then a character that it has no edge for."""
        if not self.states:
            return self
        added = np.full((len(self.accepting), Arc.SIZE), label, np.int32)
        added[:, Arc.SOURCE], added[:, Arc.TARGET] = self.accepts.nonzero()[0], self.states
        arcs = np.concatenate([self.arcs, added])
        order = np.lexsort((arcs[:, Arc.FIRST], arcs[:, Arc.SOURCE]))
        return Dfa(arcs[order], np.arange(self.states + 1) == self.states)


ANY_TEXT = Dfa.of([[(first, last, 0) for first, last in SCALAR_RANGES]], [0])
NO_TEXT = Dfa.of([], [])

_ALIVE: WeakValueDictionary[bytes, Dfa] = WeakValueDictionary()
"""By digest. Equal automata are one object, so it makes no difference which of them a cache has dropped."""


def accepts(dfa: Dfa, text: str) -> bool:
    if not dfa.states:
        return False
    length, state = walk(dfa, text)
    return length == len(text) and state in dfa.accepting


def walk(dfa: Dfa, text: str) -> tuple[int, int]:
    """How many characters it takes, and its state behind them."""
    spend(2 + len(text) // 3)
    state = 0
    for length, code in enumerate(map(ord, text)):
        if (target := follow_edge(dfa, state, code)) is None:
            return length, state
        state = target
    return len(text), state


def follow_edge(dfa: Dfa, state: int, code: int) -> int | None:
    edges = dfa.edges[state]
    beyond = bisect_left(edges, (code + 1,))
    if not beyond:
        return None
    _, last, target = edges[beyond - 1]
    return target if code <= last else None


def words_of(dfa: Dfa, limit: int, min_length: int = 0, max_length: int | None = None) -> list[str] | None:
    """The words of those lengths in sorted order, or None if there are too many to list."""
    if not dfa.states:
        return []
    lengths = dfa.lengths.tolist()
    if max_length is None and lengths[0][1] == UNBOUNDED:
        return None
    words: list[str] = []
    pending = [("", 0)]
    effort = Effort()
    try:
        while pending:
            word, state = pending.pop()
            if state in dfa.accepting and is_within(len(word), min_length, max_length):
                words.append(word)
                if len(words) > limit:
                    return None
            written = len(word) + 1
            for first, last, target in reversed(dfa.edges[state]):
                shortest, longest = lengths[target]
                if is_within(written + shortest, 0, max_length) and min_length - written <= longest:
                    if last - first >= limit:
                        return None
                    effort.spend((last - first + 1) * (1 + written // 64))
                    pending += [(word + chr(code), target) for code in range(last, first - 1, -1)]
    except TooManyStates:
        return None
    return words


def from_words(words: Iterable[str]) -> Dfa:
    """Exactly these words, less any that holds a lone surrogate."""
    trie: list[dict[int, int]] = [{}]
    ends = set()
    for word in words:
        spend(1 + len(word))
        if any("\ud800" <= character <= "\udfff" for character in word):
            continue
        node = 0
        for code in map(ord, word):
            node = trie[node].setdefault(code, len(trie))
            if node == len(trie):
                trie.append({})
                check_size(len(trie))
        ends.add(node)
    edges = [[(code, code, child) for code, child in sorted(node.items())] for node in trie]
    return minimal(Dfa.of(edges, ends))


def intersect(a: Dfa, b: Dfa) -> Dfa:
    if a is ANY_TEXT or a is b or not b.states:
        return b
    if b is ANY_TEXT or not a.states:
        return a

    def step(pair: tuple[int, int]) -> Iterable[tuple[int, int, tuple[int, int]]]:
        left, right = a.edges[pair[0]], b.edges[pair[1]]
        effort.spend(len(left) + len(right))
        i = j = 0
        while i < len(left) and j < len(right):
            first, last = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
            if first <= last:
                yield first, last, (left[i][2], right[j][2])
            if left[i][1] == last:
                i += 1
            if right[j][1] == last:
                j += 1

    effort = Effort()
    return explore((0, 0), step, lambda pair: pair[0] in a.accepting and pair[1] in b.accepting)


def complement(a: Dfa) -> Dfa:
    if not a.states:
        return ANY_TEXT
    outside = a.states
    everything = [(first, last, outside) for first, last in SCALAR_RANGES]

    def step(state: int) -> Iterable[Edge]:
        edges = a.edges[state] if state != outside else ()
        return [(first, last, min(targets)) for first, last, targets in overlay([*edges, *everything])]

    return explore(0, step, lambda state: state not in a.accepting)


def explore(
    start: Key, step: Callable[[Key], Iterable[tuple[int, int, Key]]], is_accepting: Callable[[Key], bool]
) -> Dfa:
    """The minimal automaton of the states that `step`, which gives sorted disjoint edges, reaches."""
    keys = [start]
    numbers = {start: 0}
    arcs: list[int] = []
    for source, key in enumerate(keys):
        written = len(arcs)
        previous = end = -1  # the last arc's target, and the character behind it
        for first, last, target in step(key):
            if (number := numbers.get(target)) is None:
                number = numbers[target] = len(keys)
                keys.append(target)
            if number == previous and first == end:
                arcs[Arc.LAST - Arc.SIZE] = last  # that arc grows
            else:
                arcs += source, first, last, number
            previous, end = number, last + 1
        spend(_EDGE_COST + len(arcs) - written)
        check_size(len(keys), len(arcs) // Arc.SIZE)
    flags = np.fromiter(map(is_accepting, keys), bool)
    return minimal(Dfa(np.array(arcs, np.int32).reshape(-1, Arc.SIZE), flags))


def overlay(edges: Sequence[tuple[int, int, Key]]) -> list[tuple[int, int, frozenset[Key]]]:
    """Cut overlapping edges into sorted disjoint ones, each with all the targets that cover it."""
    cuts = sorted({cut for first, last, _ in edges for cut in (first, last + 1)})
    index = {cut: position for position, cut in enumerate(cuts)}
    pieces: list[list[Key]] = [[] for _ in cuts]
    for first, last, target in edges:
        for piece in pieces[index[first] : index[last + 1]]:
            piece.append(target)
    return [(cuts[i], cuts[i + 1] - 1, frozenset(targets)) for i, targets in enumerate(pieces) if targets]


def minimal(dfa: Dfa) -> Dfa:
    """The same language with no dead state and no two states alike."""
    smallest = minimised(dfa)
    return finished(smallest.arcs, smallest.accepts)


def minimised(dfa: Dfa) -> Dfa:
    """As `minimal`, for an automaton that only a kernel will read."""
    spend(_CALL_COST + len(dfa.arcs) // 4)
    arcs, flags = np.empty_like(dfa.arcs), np.empty_like(dfa.accepts)
    states, count = minimise(*_with_room(dfa), arcs, flags)
    check_size(states, count)
    return Dfa(arcs[:count], flags[:states])


def finished(arcs: np.ndarray, flags: np.ndarray) -> Dfa:
    """What a kernel wrote, if it is not too large. The two trivial languages are known by their identity."""
    spend(_CALL_COST + len(arcs) // 8)
    check_size(len(flags), len(arcs))
    spend(_EDGE_COST * len(arcs))
    if not len(flags):
        return NO_TEXT
    if len(flags) == 1 and np.array_equal(arcs, ANY_TEXT.arcs):
        return ANY_TEXT
    digest = blake2b(arcs.tobytes() + flags.tobytes(), salt=b"%d" % len(flags)).digest()
    return _ALIVE.setdefault(digest, Dfa(arcs.copy(), flags))


def _with_room(dfa: Dfa) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """What the kernels take first: the automaton, and space to work in."""
    rivals = np.empty(len(dfa.arcs), np.int32)
    work = np.zeros((WORK_ROWS, dfa.states + 1), np.int32)
    return dfa.arcs, dfa.accepts, rivals, work


def is_within(count: int, least: int, most: int | None) -> bool:
    return least <= count and (most is None or count <= most)


def check_size(states: int, edges: int = 0) -> None:
    if states > MAX_STATES:
        raise TooManyStates(f"its automaton has more than {MAX_STATES:,} states")
    if edges > MAX_EDGES:
        raise TooManyStates(f"its automaton has more than {MAX_EDGES:,} edges")
