"""From an ECMAScript pattern to the automaton of the strings in which it matches somewhere.

The tree becomes a nondeterministic automaton, whose sets of states are then explored and minimised. Both
steps run over kinds of character that the pattern cannot tell apart, so `\\p{L}` costs what `a` costs.
"""

import re
from collections import defaultdict
from enum import IntEnum, auto
from functools import lru_cache

from maskdecode.schema.automata import (
    SCALAR_RANGES,
    Dfa,
    Effort,
    TooManyStates,
    explore,
    is_plainly_minimal,
    minimal,
    overlay,
    relabelled,
)
from maskdecode.schema.character_sets import WORD, Characters
from maskdecode.schema.regex_syntax import (
    Alternatives,
    Anchor,
    Node,
    OneOf,
    Repeat,
    UnsupportedPattern,
    parse_pattern,
)

__all__ = ["UnsupportedPattern", "compile_pattern", "counted_form"]

_MATCHED = 0  # the last state of every nondeterministic automaton
_ANYTHING, _WORD = 0, 1  # the first two of its character sets
_LONG_REPEAT = 32
_LONG_COUNT = re.compile(r"\d\d[,}]")  # spares most patterns a second reading


def compile_pattern(pattern: str) -> Dfa:
    """Raises `UnsupportedPattern` or `TooManyStates`, whose message is the reason."""
    outcome = _outcome(pattern)
    if isinstance(outcome, Dfa):
        return outcome
    error, reason = outcome
    raise error(reason)


def counted_form(pattern: str) -> tuple[Dfa, int, int | None] | None:
    """For a pattern such as `^a.{1,2000}$`, that of `^a.*$` and the lengths that give the same strings.

    None unless it is anchored, and all of it but one long repeat has a fixed length.
    """
    if not _LONG_COUNT.search(pattern):
        return None
    effort = Effort()
    nodes = _flattened(parse_pattern(pattern, effort))
    repeats = [node for node in nodes if isinstance(node, Repeat) and _count(node) >= _LONG_REPEAT]
    if not repeats or nodes[0] is not Anchor.START or nodes[-1] is not Anchor.END:
        return None
    repeat = max(repeats, key=_count)
    each, rest = _length(repeat.body), _length(Alternatives([[node for node in nodes if node is not repeat]]))
    if not each or rest is None:
        return None
    uncounted = [Repeat(repeat.body, 0, None) if node is repeat else node for node in nodes]
    language = _determinised(_Nfa(Alternatives([uncounted]), effort))
    return language, rest + each * repeat.fewest, repeat.most and rest + each * repeat.most


def _count(repeat: Repeat) -> int:
    return repeat.most or repeat.fewest


def _flattened(node: Node) -> list[Node]:
    if isinstance(node, Alternatives) and len(node.sequences) == 1:
        return [inner for child in node.sequences[0] for inner in _flattened(child)]
    return [node]


def _length(node: Node) -> int | None:
    """Of all that `node` matches, if that has one length."""
    match node:
        case Repeat(body, fewest, most):
            each = _length(body) if fewest == most else None
            return each and each * fewest
        case Alternatives(sequences):
            parts = [[*map(_length, sequence)] for sequence in sequences]
            totals = {None if None in lengths else sum(filter(None, lengths)) for lengths in parts}
            return totals.pop() if len(totals) == 1 else None
    return int(isinstance(node, OneOf))


@lru_cache(maxsize=512)
def _outcome(pattern: str) -> Dfa | tuple[type[Exception], str]:
    """Refusals are remembered too: they are the slowest outcome, and catalogs repeat their patterns."""
    effort = Effort()
    try:
        return _determinised(_Nfa(parse_pattern(pattern, effort), effort))
    except (UnsupportedPattern, TooManyStates) as error:
        return type(error), str(error)


class _Side(IntEnum):
    """What lies on one side of a position in the string."""

    NOTHING = auto()
    WORD = auto()
    OTHER = auto()


class _Nfa:
    """Each state reads a character of a set, checks an anchor, or forks. It is built from its end."""

    def __init__(self, tree: Node, effort: Effort) -> None:
        self.effort = effort
        self.sets: dict[Characters, int] = {SCALAR_RANGES: _ANYTHING, WORD: _WORD}
        self.following: list[list[int]] = [[]]
        self.reads: dict[int, int] = {}  # state -> number of its set
        self.anchors: dict[int, Anchor] = {}
        self.start = self._build(tree, _MATCHED)
        self._skips: dict[tuple[_Side, _Side], list[list[int]]] = {}

    def closure(self, states: frozenset[int], before: _Side, after: _Side) -> set[int]:
        """The states reached without reading, between those neighbours. A match may start there too."""
        skips = self._skips.get((before, after)) or self._skips_between(before, after)
        reached = {self.start, *states}
        pending = list(reached)
        for state in pending:
            for following in skips[state]:
                if following not in reached:
                    reached.add(following)
                    pending.append(following)
        self.effort.spend(8 + len(reached))
        return reached

    def _skips_between(self, before: _Side, after: _Side) -> list[list[int]]:
        boundary = (before is _Side.WORD) != (after is _Side.WORD)
        passes = {
            Anchor.START: before is _Side.NOTHING,
            Anchor.END: after is _Side.NOTHING,
            Anchor.BOUNDARY: boundary,
            Anchor.NO_BOUNDARY: not boundary,
        }
        skips = self._skips[before, after] = self.following.copy()
        for state in (*self.reads, *(state for state, anchor in self.anchors.items() if not passes[anchor])):
            skips[state] = []
        return skips

    def _add(self, *following: int) -> int:
        self.following.append(list(following))
        return len(self.following) - 1

    def _build(self, node: Node, then: int) -> int:
        self.effort.spend(10)
        match node:
            case OneOf(characters):
                self.effort.spend(len(characters) // 16)
                state = self._add(then)
                self.reads[state] = self.sets.setdefault(characters, len(self.sets))
            case Anchor():
                state = self._add(then)
                self.anchors[state] = node
            case Alternatives(sequences):
                self.effort.spend(len(sequences))
                starts = {self._sequence(sequence, then) for sequence in sequences}
                state = self._add(*starts) if len(starts) > 1 else starts.pop()
            case Repeat():
                state = self._repeat(node, then)
        return state

    def _sequence(self, nodes: list[Node], then: int) -> int:
        for node in reversed(nodes):
            then = self._build(node, then)
        return then

    def _repeat(self, repeat: Repeat, then: int) -> int:
        state, copies = then, repeat.fewest
        if repeat.most is None:
            loop = self._add(then)
            body = self._build(repeat.body, loop)
            self.following[loop].append(body)
            state, copies = (body, copies - 1) if copies else (loop, 0)
        else:
            for _ in range(repeat.most - repeat.fewest):
                state = self._add(self._build(repeat.body, state), then)
        for _ in range(copies):
            state = self._build(repeat.body, state)
        return state


_Position = tuple[frozenset[int], _Side]
"""The states that have just read a character, and what sort it was."""

_FOUND: _Position = (frozenset({_MATCHED}), _Side.OTHER)


def _determinised(nfa: _Nfa) -> Dfa:
    kinds = _kinds(nfa)
    sees_words = not {Anchor.BOUNDARY, Anchor.NO_BOUNDARY}.isdisjoint(nfa.anchors.values())
    kinds_in: dict[_Side, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # then by set
    for kind, sets in enumerate(kinds):
        for number in sets:
            kinds_in[_Side.WORD if sees_words and _WORD in sets else _Side.OTHER][number].append(kind)
    is_anchored = (
        nfa.anchors.get(nfa.start) is Anchor.START
    )  # then a character that no state reads is the end

    def step(position: _Position) -> list[tuple[int, int, _Position]]:
        edges = []
        for side, kinds_of in kinds_in.items():
            reached = nfa.closure(*position, side)
            if _MATCHED in reached:
                edges += [(kind, kind, _FOUND) for kind in kinds_of[_ANYTHING]]
                continue
            entered: dict[int, list[int]] = {} if is_anchored else {kind: [] for kind in kinds_of[_ANYTHING]}
            for state in reached & nfa.reads.keys():
                for kind in kinds_of[nfa.reads[state]]:
                    entered.setdefault(kind, []).extend(nfa.following[state])
            edges += [(kind, kind, (frozenset(states), side)) for kind, states in entered.items()]
            nfa.effort.spend(4 * len(entered) + sum(map(len, entered.values())) // 2)
        return sorted(edges)

    def is_accepting(position: _Position) -> bool:
        return _MATCHED in nfa.closure(*position, _Side.NOTHING)

    found = explore((frozenset[int](), _Side.NOTHING), step, is_accepting)
    return relabelled(found if is_plainly_minimal(found) else minimal(found), list(kinds.values()))


def _kinds(nfa: _Nfa) -> dict[frozenset[int], list[tuple[int, int]]]:
    """All characters, grouped by the numbers of the sets that hold them."""
    ranges = [(first, last, number) for characters, number in nfa.sets.items() for first, last in characters]
    nfa.effort.spend(len(ranges) * (4 + len(nfa.sets) // 16))
    kinds = defaultdict(list)
    for first, last, sets in overlay(ranges):
        kinds[sets].append((first, last))
    return kinds
