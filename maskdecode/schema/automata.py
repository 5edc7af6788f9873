"""Deterministic automata over Unicode scalar values: the languages of strings and numbers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import TypeVar

Edge = tuple[int, int, int]
"""First code point, last code point, target state."""

Key = TypeVar("Key", bound=Hashable)

SCALAR_RANGES = ((0, 0xD7FF), (0xE000, 0x10FFFF))
MAX_STATES = 10_000
MAX_EDGES = 150_000  # one state may have hundreds: \p{L} is some 700 ranges
MAX_STEPS = 1_000_000  # one state may stand for a set of thousands, so the work is capped as well


class TooManyStates(Exception):
    """An automaton passed its cap while it was being built."""


class Effort:
    """Counts the steps of one construction, so that it gives up in bounded time."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooManyStates(f"its automaton takes more than {MAX_STEPS:,} steps to build")


@dataclass(frozen=True, eq=False)
class Dfa:
    """State 0 starts. Every state can reach an accepting one; the empty language has no states.

    A state's edges are sorted, disjoint and hold no surrogate. Automata are compared by identity.
    """

    edges: tuple[tuple[Edge, ...], ...]
    accepting: frozenset[int]

    @cached_property
    def _length_ranges(self) -> list[tuple[int, int | None]]:
        sources = _sources(self)
        shortest = _distances(self.accepting, sources)
        # Settle a state once all its targets are settled. Those that lead to a cycle never are.
        waiting = [0] * len(self.edges)
        for source in chain.from_iterable(sources):
            waiting[source] += 1
        settled = [state for state, count in enumerate(waiting) if not count]
        longest = [0] * len(self.edges)
        for state in settled:
            for source in sources[state]:
                longest[source] = max(longest[source], longest[state] + 1)
                waiting[source] -= 1
                if not waiting[source]:
                    settled.append(source)
        return [
            (shortest.get(state, -1), None if waiting[state] else most) for state, most in enumerate(longest)
        ]


ANY_TEXT = Dfa((tuple((first, last, 0) for first, last in SCALAR_RANGES),), frozenset({0}))
NO_TEXT = Dfa((), frozenset())


def accepts(dfa: Dfa, text: str) -> bool:
    if not dfa.edges:
        return False
    state = 0
    for code in map(ord, text):
        for first, last, target in dfa.edges[state]:
            if first <= code <= last:
                state = target
                break
        else:
            return False
    return state in dfa.accepting


def length_ranges(dfa: Dfa) -> list[tuple[int, int | None]]:
    """For each state, the fewest and the most characters to acceptance. None: no most. -1: a dead state."""
    return dfa._length_ranges


def words_of(dfa: Dfa, limit: int, min_length: int = 0, max_length: int | None = None) -> list[str] | None:
    """The words of those lengths in sorted order, or None if there are too many to list."""
    if not dfa.edges:
        return []
    lengths = length_ranges(dfa)
    if max_length is None and lengths[0][1] is None:
        return None
    words: list[str] = []
    pending = [("", 0)]
    effort = Effort()
    try:
        while pending:
            word, state = pending.pop()
            if state in dfa.accepting and min_length <= len(word) and _within(len(word), max_length):
                words.append(word)
                if len(words) > limit:
                    return None
            written = len(word) + 1
            for first, last, target in reversed(dfa.edges[state]):
                shortest, longest = lengths[target]
                if _within(written + shortest, max_length) and _within(min_length - written, longest):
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
        if any("\ud800" <= character <= "\udfff" for character in word):
            continue
        node = 0
        for code in map(ord, word):
            node = trie[node].setdefault(code, len(trie))
            if node == len(trie):
                trie.append({})
                _check_size(len(trie))
        ends.add(node)
    edges = tuple(tuple((code, code, child) for code, child in sorted(node.items())) for node in trie)
    return minimal(Dfa(edges, frozenset(ends)))


def containing(literal: str) -> Dfa:
    return concatenate(concatenate(ANY_TEXT, from_words([literal])), ANY_TEXT)


def intersect(a: Dfa, b: Dfa) -> Dfa:
    if a is ANY_TEXT or a is b or not b.edges:
        return b
    if b is ANY_TEXT or not a.edges:
        return a

    def step(pair: tuple[int, int]) -> Iterable[tuple[int, int, tuple[int, int]]]:
        left, right = a.edges[pair[0]], b.edges[pair[1]]
        effort.spend(len(left) + len(right))
        i = j = 0
        while i < len(left) and j < len(right):
            first, last = max(left[i][0], right[j][0]), min(left[i][1], right[j][1])
            if first <= last:
                yield first, last, (left[i][2], right[j][2])
            i, j = i + (left[i][1] == last), j + (right[j][1] == last)

    effort = Effort()
    return minimal(explore((0, 0), step, lambda pair: pair[0] in a.accepting and pair[1] in b.accepting))


def unite(a: Dfa, b: Dfa) -> Dfa:
    if a is ANY_TEXT or a is b or not b.edges:
        return a
    if b is ANY_TEXT or not a.edges:
        return b
    return _side_by_side(a, b, in_sequence=False)


def concatenate(a: Dfa, b: Dfa) -> Dfa:
    return _side_by_side(a, b, in_sequence=True) if a.edges and b.edges else NO_TEXT


def complement(a: Dfa) -> Dfa:
    if not a.edges:
        return ANY_TEXT
    outside = len(a.edges)
    everything = [(first, last, outside) for first, last in SCALAR_RANGES]

    def step(state: int) -> Iterable[Edge]:
        edges = a.edges[state] if state != outside else ()
        return [(first, last, min(targets)) for first, last, targets in overlay([*edges, *everything])]

    return minimal(explore(0, step, lambda state: state not in a.accepting))


def explore(
    start: Key, step: Callable[[Key], Iterable[tuple[int, int, Key]]], is_accepting: Callable[[Key], bool]
) -> Dfa:
    """Number the states that `step`, which gives sorted disjoint edges, reaches from `start`.

    Pass the result through `minimal` unless every state is known to reach an accepting one.
    """
    keys = [start]
    numbers = {start: 0}
    table = []
    edge_count = 0
    for key in keys:
        edges: list[Edge] = []
        previous = end = -1
        for first, last, target in step(key):
            if (number := numbers.get(target)) is None:
                number = numbers[target] = len(keys)
                keys.append(target)
            if number == previous and first == end:
                first = edges.pop()[0]
            edges.append((first, last, number))
            previous, end = number, last + 1
        table.append(tuple(edges))
        edge_count += len(edges)
        _check_size(len(keys), edge_count)
    return Dfa(tuple(table), frozenset(number for number, key in enumerate(keys) if is_accepting(key)))


def overlay(edges: Sequence[tuple[int, int, Key]]) -> list[tuple[int, int, frozenset[Key]]]:
    """Cut overlapping edges into sorted disjoint ones, each with all the targets that cover it."""
    cuts = sorted({cut for first, last, _ in edges for cut in (first, last + 1)})
    index = {cut: position for position, cut in enumerate(cuts)}
    pieces: list[list[Key]] = [[] for _ in cuts]
    for first, last, target in edges:
        for piece in pieces[index[first] : index[last + 1]]:
            piece.append(target)
    return [(cuts[i], cuts[i + 1] - 1, frozenset(targets)) for i, targets in enumerate(pieces) if targets]


def relabelled(dfa: Dfa, meanings: Sequence[Sequence[tuple[int, int]]]) -> Dfa:
    """Turn an automaton over symbols 0, 1, 2... into one over the disjoint ranges that they stand for."""
    table = []
    edge_count = 0
    spans_of = cache(
        lambda lo, hi: _joined(sorted((*span, 0) for spans in meanings[lo : hi + 1] for span in spans))
    )
    for edges in dfa.edges:
        ranges = [(first, last, to) for lo, hi, to in edges for first, last, _ in spans_of(lo, hi)]
        edge_count += len(ranges)
        _check_size(0, edge_count)
        table.append(_joined(sorted(ranges)) if len(edges) > 1 else tuple(ranges))
    return _canonical(Dfa(tuple(table), dfa.accepting))


def minimal(dfa: Dfa) -> Dfa:
    """The same language with no dead state and no two states alike."""
    live = set(_distances(dfa.accepting, _sources(dfa)))
    if 0 not in live:
        return NO_TEXT
    blocks, block_of = _alike_states(dfa, live)
    member = [min(block) for block in blocks]
    result = explore(
        block_of[0],
        lambda block: [(lo, hi, block_of[to]) for lo, hi, to in dfa.edges[member[block]] if to in live],
        lambda block: member[block] in dfa.accepting,
    )
    return _canonical(result)


def is_plainly_minimal(dfa: Dfa) -> bool:
    """A quick proof that holds for most patterns: each state is alive, and has lengths of its own ahead."""
    ahead = length_ranges(dfa)
    marks = {(lengths, edges and edges[0][0]) for lengths, edges in zip(ahead, dfa.edges, strict=True)}
    return len(marks) == len(ahead) and min(shortest for shortest, _ in ahead) >= 0


def _canonical(dfa: Dfa) -> Dfa:
    if not dfa.edges:
        return NO_TEXT
    return ANY_TEXT if dfa.edges == ANY_TEXT.edges else dfa


def _alike_states(dfa: Dfa, live: set[int]) -> tuple[list[set[int]], dict[int, int]]:
    """Hopcroft's refinement, on ranges: a block splits by which characters lead into another block."""
    incoming: dict[int, list[tuple[int, Edge]]] = defaultdict(list)
    for state in live:
        for first, last, target in dfa.edges[state]:
            incoming[target].append((state, (first, last, 0)))
    blocks = [block for block in (live & dfa.accepting, live - dfa.accepting) if block]
    block_of = {state: number for number, block in enumerate(blocks) for state in block}
    splitters = list(range(len(blocks)))
    while splitters:
        entering: dict[int, list[Edge]] = defaultdict(list)
        for target in blocks[splitters.pop()]:
            for state, characters in incoming[target]:
                entering[state].append(characters)
        groups: dict[tuple[int, tuple[Edge, ...]], set[int]] = defaultdict(set)
        for state, ranges in entering.items():
            groups[block_of[state], _joined(sorted(ranges))].add(state)
        for group in groups.values():
            number = block_of[next(iter(group))]
            if len(group) == len(blocks[number]):
                continue
            blocks[number] -= group
            if len(group) > len(blocks[number]):  # revisiting only the smaller half keeps this n log n
                group, blocks[number] = blocks[number], group
            block_of.update(dict.fromkeys(group, len(blocks)))
            splitters.append(len(blocks))
            blocks.append(group)
    return blocks, block_of


def _side_by_side(a: Dfa, b: Dfa, *, in_sequence: bool) -> Dfa:
    """Run both at once: `b` starts wherever `a` accepts if `in_sequence`, and otherwise together with it."""
    offset = len(a.edges)
    edges = a.edges + tuple(tuple((lo, hi, to + offset) for lo, hi, to in row) for row in b.edges)
    accepting = {state + offset for state in b.accepting} | (frozenset() if in_sequence else a.accepting)
    effort = Effort()

    def entered(states: frozenset[int]) -> frozenset[int]:
        return states | {offset} if in_sequence and not a.accepting.isdisjoint(states) else states

    def step(states: frozenset[int]) -> Iterable[tuple[int, int, frozenset[int]]]:
        pieces = overlay([edge for state in states for edge in edges[state]])
        effort.spend(len(states) * (1 + len(pieces)))
        return [(first, last, entered(targets)) for first, last, targets in pieces]

    start = entered(frozenset({0})) if in_sequence else frozenset({0, offset})
    return minimal(explore(start, step, lambda states: not accepting.isdisjoint(states)))


def _joined(edges: Iterable[Edge]) -> tuple[Edge, ...]:
    """Sorted edges, with neighbours that share a target made one."""
    joined: list[Edge] = []
    for first, last, target in edges:
        if joined and joined[-1][2] == target and joined[-1][1] + 1 == first:
            first = joined.pop()[0]
        joined.append((first, last, target))
    return tuple(joined)


def _sources(dfa: Dfa) -> list[set[int]]:
    sources: list[set[int]] = [set() for _ in dfa.edges]
    for state, edges in enumerate(dfa.edges):
        for _, _, target in edges:
            sources[target].add(state)
    return sources


def _distances(starts: Iterable[int], neighbours: list[set[int]]) -> dict[int, int]:
    distances = dict.fromkeys(starts, 0)
    queue = list(distances)
    for state in queue:
        for neighbour in neighbours[state]:
            if neighbour not in distances:
                distances[neighbour] = distances[state] + 1
                queue.append(neighbour)
    return distances


def _within(count: int, most: int | None) -> bool:
    return most is None or count <= most


def _check_size(states: int, edges: int = 0) -> None:
    if states > MAX_STATES:
        raise TooManyStates(f"its automaton has more than {MAX_STATES:,} states")
    if edges > MAX_EDGES:
        raise TooManyStates(f"its automaton has more than {MAX_EDGES:,} edges")
