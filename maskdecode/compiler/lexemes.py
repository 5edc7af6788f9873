"""Lexeme records: a trie of listed words, run side by side with the tracks of the unlisted ones.

A record's addresses are relative, so it can be built once and copied into any guide's tables.
"""

import math
import string
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache, reduce
from hashlib import blake2b
from itertools import accumulate
from operator import itemgetter, or_
from os.path import commonprefix

import numpy as np

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import ANY_TEXT, MAX_EDGES, SCALAR_RANGES, Effort, TooManyStates, overlay
from maskdecode.automata.work import spend
from maskdecode.compiler.tracks import Track
from maskdecode_kernels.automata.nodes import Unwritten, write_automaton, write_trie
from maskdecode_kernels.machine.layout import UNBOUNDED, Edge, Guard, GuardHint, Lexeme, Node

_PLAIN_NODE = 16  # the edges of a trie's node that cost no effort
_LETTERS_AND_DIGITS = frozenset(string.ascii_letters + string.digits)

Tracks = tuple[tuple[Track, int], ...]
"""Each with the bits of the shapes that follow it."""

_Places = tuple[tuple[int, int], ...]
"""The tracks that are still alive, by index, each with its state."""

_Edges = list[tuple[int, int, _Places]]


def value_lexeme(words: dict[str, int], tracks: Tracks, effort: Effort | None) -> array:
    """`words` maps each listed spelling to its shapes. One that is also on a track has those shapes too.

    With an `effort`, this and `leaf_lexeme` raise TooManyStates where automata multiply. Else they never do.
    """
    listed = tuple(sorted(words))
    return _lexeme(listed, tuple(map(words.__getitem__, listed)), tracks, effort)


def leaf_lexeme(leaves: list[str], tracks: Tracks = (), effort: Effort | None = None) -> array:
    """`leaves` are sorted names or keys, which the tracks then exclude."""
    return _lexeme(tuple(leaves), None, tracks, effort)


def with_optional_space(trie: array) -> array:
    """The same words, after a space or not. None of them may start with one."""
    root, start = trie[Lexeme.START], len(trie)
    edges = [(ord(" "), ord(" "), root - start)]
    first_edge = root + Node.SIZE
    for edge in range(first_edge, first_edge + trie[root + Node.EDGES] * Edge.SIZE, Edge.SIZE):
        target = root + trie[edge + Edge.TARGET]
        edges.append((trie[edge + Edge.FIRST], trie[edge + Edge.LAST], target - start))
    spaced = trie + trie[root:first_edge]
    spaced.extend(field for edge in sorted(edges) for field in edge)
    spaced[Lexeme.START], spaced[start + Node.EDGES] = start, len(edges)
    return spaced


def digest(words: memoryview) -> int:
    """A record's name, by which the kernels share their work between tables. One word, and never 0."""
    return int.from_bytes(blake2b(words, digest_size=8).digest(), signed=True) | 1


def _lexeme(
    words: tuple[str, ...], shapes: tuple[int, ...] | None, tracks: Tracks, effort: Effort | None
) -> array:
    if not tracks:
        return _trie(words, shapes or ())
    (track, others), *rivals = tracks
    is_any_text = not rivals and track.language is ANY_TEXT and not track.limits
    if is_any_text and words and shapes is None and "".join(words).isprintable():
        return _open_keys(words, others)
    if not rivals and sum(map(len, words)) <= 128:
        return _common_lexeme(words, shapes, tracks)
    return _LexemeWriter(words, shapes, tracks, effort).run()


def _trie(words: tuple[str, ...], shapes: tuple[int, ...], others: int = 0) -> array:
    text = np.frombuffer(bytearray("".join(words), "utf-32-le", "surrogatepass"), np.int32)
    starts = np.array([0, *accumulate(map(len, words))], np.int64)
    work = np.empty((len(starts), Unwritten.SIZE), np.int64)
    nodes = np.empty((len(text) + 2) * (Node.SIZE + (4 if others else 1) * Edge.SIZE), np.int64)
    used = write_trie(text, starts, np.array(shapes, np.int64), others, work, nodes)
    return _TRIE_HEADER + array("q", nodes[:used].tobytes())


def _open_keys(keys: tuple[str, ...], others: int) -> array:
    """Declared keys beside any other. Off the trie all such lexemes are alike, and share their passages."""
    record = _trie(keys, (), others)
    root = Lexeme.SIZE + Node.SIZE + len(SCALAR_RANGES) * Edge.SIZE
    record[Lexeme.START], record[Lexeme.LISTED] = root, False
    record[Lexeme.DIGEST] = digest(memoryview(record)[Lexeme.SIZE : root])
    if all(key[-1:] in _LETTERS_AND_DIGITS for key in keys):
        record[Lexeme.OTHER_KEYS] = Lexeme.SIZE
    return record


@cached
def _common_lexeme(words: tuple[str, ...], shapes: tuple[int, ...] | None, tracks: Tracks) -> array:
    """Such as any number, or a number or null."""
    return _LexemeWriter(words, shapes, tracks, None).run()


def _header(tracks: Tracks) -> list[int]:
    guards = [(shapes, *track.limits) for track, shapes in tracks if track.limits]
    settled = max((guard[Guard.MIN_LENGTH] for guard in guards), default=0)
    maxima = [guard[Guard.MAX_LENGTH] for guard in guards if guard[Guard.MAX_LENGTH] != UNBOUNDED]
    room = [
        track.limits.max_length - int(track.hints[:, 0].max())
        for track, _ in tracks
        if track.limits and track.is_bounded
    ]
    header = [0] * Lexeme.SIZE
    header[Lexeme.START] = Lexeme.SIZE + len(guards) * Guard.SIZE
    header[Lexeme.LISTED] = not tracks
    header[Lexeme.GUARDS] = len(guards)
    header[Lexeme.LENGTH_CAP] = max([settled, *maxima])
    header[Lexeme.MODULUS] = math.lcm(*(guard[Guard.MULTIPLE] for guard in guards))
    header[Lexeme.SETTLED] = settled
    header[Lexeme.ROOMY] = min(room, default=UNBOUNDED)
    return header + [field for guard in guards for field in guard]


_TRIE_HEADER = array("q", _header(()))


class _LexemeWriter:
    """Writes the nodes of the trie, parents first, and then those that only tracks can reach."""

    def __init__(
        self, words: tuple[str, ...], shapes: tuple[int, ...] | None, tracks: Tracks, effort: Effort | None
    ) -> None:
        self._words, self._shapes, self._tracks = words, shapes, tracks
        self._effort, self._edges_left = effort, MAX_EDGES
        self._guarded = [index for index, (track, _) in enumerate(tracks) if track.limits]
        self._no_hints = (0,) * (len(self._guarded) * GuardHint.SIZE)
        self._out = array("q", _header(tracks))
        self._off_trie: list[tuple[_Places, int, int]] = []  # each with the node and edge that lead to it

    def run(self) -> array:
        start = tuple((index, 0) for index in range(len(self._tracks)))
        if self._words:
            self._write_trie(start)
        else:
            self._off_trie.append((start, 0, 0))
        self._write_tracks()
        record = self._out
        if self._tracks and record[Lexeme.MODULUS] == 1:
            record[Lexeme.DIGEST] = digest(memoryview(record)[record[Lexeme.START] :])
        if len(self._tracks) == 1 and not self._words:
            record[Lexeme.COUNTS_DOWN] = self._tracks[0][0].counts_down
        return record

    def _spend(self, edges: int) -> None:
        if self._effort and edges > 0:
            self._edges_left -= edges
            if self._edges_left < 0:
                raise TooManyStates(f"its automaton has more than {MAX_EDGES:,} edges")
            self._effort.spend(2 * edges)

    def _link(self, source: int, edge: int, target: int) -> None:
        if source:
            self._out[edge + Edge.TARGET] = target - source

    def _write_trie(self, start: _Places) -> None:
        out, words = self._out, self._words
        keyed: list[tuple[int, int]] = []  # the nodes where tracks run beside leaves, each with its depth
        edges_of = cache(self._edges)
        pending = [(0, len(words), 0, start, 0, 0)]
        while pending:
            first, end, depth, places, source, edge = pending.pop()
            spend(8)
            self._link(source, edge, len(out))
            if not places and first < end:
                depth = self._write_chain(first, end, depth)
            node = len(out)
            is_word = first < end and len(words[first]) == depth
            if places and self._shapes is None:
                keyed.append((node, depth))

            branches = {}
            child = first + 1 if is_word else first
            letter = itemgetter(slice(depth, depth + 1))
            while child < end:
                after = bisect_right(words, words[child][depth], child, end, key=letter)
                branches[ord(words[child][depth])] = child, after
                child = after
            if not places:
                edges: _Edges = [(code, code, ()) for code in branches]
            else:
                edges = edges_of(places, tuple(branches))
                self._spend((len(edges) - 2 * len(branches)) * len(places) - _PLAIN_NODE)
            self._write_node(places, len(edges), first, end, is_word)
            for low, high, onward in edges:
                if low in branches:
                    pending.append((*branches[low], depth + 1, onward, node, len(out)))
                else:
                    self._off_trie.append((onward, node, len(out)))
                out.extend((low, high, 0))
            out.extend(self._hints(places))
        if keyed:
            self._write_tracks()
            self._exclude_leaves(keyed)

    def _write_chain(self, first: int, end: int, depth: int) -> int:
        """The nodes that all these words share, which are most of a trie. Returns the depth after them."""
        word, last = self._words[first], self._words[end - 1]
        shared = word if end - first == 1 else commonprefix([word, last])  # noqa: RUF071 - not paths
        head = (1, 0, 0, 0, first, end) if self._shapes is None else (1, 0, self._below(first, end), 0, 0, 0)
        rest = (Node.SIZE + Edge.SIZE + len(self._no_hints), *self._no_hints)
        out = self._out
        for code in map(ord, shared[depth:]):
            out.extend(head)
            out.extend((code, code))
            out.extend(rest)
        return len(shared)

    def _below(self, first: int, end: int) -> int:
        return reduce(or_, self._shapes[first:end], 0) if self._shapes else 0

    def _write_node(self, places: _Places, edges: int, first: int, end: int, is_word: bool) -> None:
        accepts = reaches = free = 0
        for index, state in places:
            track, shapes = self._tracks[index]
            reaches |= shapes
            if state in track.language.accepting:
                accepts |= shapes
            if state in track.free:
                free |= shapes
        if self._shapes is None:
            self._out.extend((edges, Node.IS_LEAF if is_word else accepts, reaches, free, first, end))
        else:
            accepts |= self._shapes[first] if is_word else 0
            self._out.extend((edges, accepts, reaches | self._below(first, end), free, 0, 0))

    def _edges(self, places: _Places, branches: tuple[int, ...] = ()) -> _Edges:
        edges = [
            (low, high, (index, target))
            for index, state in places
            for low, high, target in self._tracks[index][0].language.edges[state]
        ]
        on_trie = (-1, 0)
        pieces = overlay(edges + [(code, code, on_trie) for code in branches])
        return [(low, high, tuple(sorted(onward - {on_trie}))) for low, high, onward in pieces]

    def _hints(self, places: _Places) -> list[int]:
        states = dict(places) if self._guarded else {}
        fields: list[int] = []
        for index in self._guarded:
            track, _ = self._tracks[index]
            fields += track.hints[states[index]].tolist() if index in states else (0, 0)
        return fields

    def _write_tracks(self) -> None:
        out, write_alone = self._out, cache(self._write_alone)
        nodes: dict[_Places, int] = {}
        while self._off_trie:
            places, source, edge = self._off_trie.pop()
            if len(places) == 1:
                ((index, state),) = places
                nodes[places] = write_alone(index)[state]
            elif places not in nodes:
                nodes[places] = node = len(out)
                edges = self._edges(places)
                self._spend(len(edges) * len(places))
                self._write_node(places, len(edges), 0, 0, is_word=False)
                for low, high, onward in edges:
                    self._off_trie.append((onward, node, len(out)))
                    out.extend((low, high, 0))
                out.extend(self._hints(places))
            self._link(source, edge, nodes[places])

    def _write_alone(self, index: int) -> list[int]:
        """All states of a track, for where no other is alive. Returns their nodes."""
        track, shapes = self._tracks[index]
        language, start = track.language, len(self._out)
        fixed = Node.SIZE + len(self._no_hints)  # the words of a node beside its edges
        nodes = np.empty(language.states + 1, np.int64)
        words = np.zeros(language.states * fixed + len(language.arcs) * Edge.SIZE, np.int64)
        write_automaton(language.arcs, language.accepts, shapes, fixed, nodes, words)
        if track.free:
            words[nodes[list(track.free)] + Node.FREE] = shapes
        if track.limits:
            from_end = GuardHint.SIZE * (self._guarded.index(index) - len(self._guarded))  # of a node
            words[nodes[1:, None] + (from_end + np.arange(GuardHint.SIZE))] = track.hints
        self._out.frombytes(words.tobytes())
        return (nodes + start).tolist()

    def _exclude_leaves(self, keyed: list[tuple[int, int]]) -> None:
        """A track does not reach on from a node where all that it could still spell is a leaf.

        On the trie a key's length is known, so the guards are settled here and their hints left open.
        """
        out, on_trie = self._out, dict(keyed)
        bounded = reduce(or_, (shapes for track, shapes in self._tracks if track.is_bounded), 0)
        for node, depth in reversed(keyed):
            accepts = max(out[node + Node.ACCEPTS], 0)
            reaches = self._within_limits(accepts, depth, self._no_hints)
            own = self._hints_at(node)
            for edge in range(node + Node.SIZE, own.start, Edge.SIZE):
                target = node + out[edge + Edge.TARGET]
                onward = out[target + Node.REACHES]
                if onward and target not in on_trie:
                    onward = self._within_limits(onward, depth + 1, out[self._hints_at(target)])
                reaches |= onward
            out[node + Node.REACHES] = reaches
            out[node + Node.FREE] &= ~bounded
            out[own] = array("q", (0, UNBOUNDED) * len(self._guarded))

    def _hints_at(self, node: int) -> slice:
        """They follow its edges."""
        start = node + Node.SIZE + self._out[node + Node.EDGES] * Edge.SIZE
        return slice(start, start + len(self._no_hints))

    def _within_limits(self, shapes: int, length: int, hints: Sequence[int]) -> int:
        for index, shortest, longest in zip(self._guarded, hints[::2], hints[1::2], strict=True):
            track, guarded = self._tracks[index]
            limits = track.limits
            if limits and (length + shortest > limits.max_length or length + longest < limits.min_length):
                shapes &= ~guarded
        return shapes
