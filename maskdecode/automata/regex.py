"""From an ECMAScript pattern to the automaton of the strings in which it matches somewhere."""

import re
from collections.abc import Callable
from itertools import product

from maskdecode.automata.cache import cached
from maskdecode.automata.character_sets import WORD
from maskdecode.automata.dfa import SCALAR_RANGES, Dfa, Effort, TooManyStates
from maskdecode.automata.nfa import Nfa
from maskdecode.automata.regex_syntax import (
    Alternatives,
    Anchor,
    Node,
    OneOf,
    Reference,
    Repeat,
    UnsupportedPattern,
    parse_pattern,
)
from maskdecode_kernels.automata.subsets import ANY_REST, Side

_SIDES = list(product(range(Side.COUNT), range(Side.COUNT)))
_PASSES = {
    Anchor.START: [(before, after) for before, after in _SIDES if before == Side.NOTHING],
    Anchor.END: [(before, after) for before, after in _SIDES if after == Side.NOTHING],
    Anchor.BOUNDARY: [sides for sides in _SIDES if sides.count(Side.WORD) == 1],
    Anchor.NO_BOUNDARY: [sides for sides in _SIDES if sides.count(Side.WORD) != 1],
}
_NODE_COST = 10
_LONG_REPEAT = 32
_LONG_COUNT = re.compile(r"(?:3[2-9]|[4-9]\d|\d{3})[,}]")  # spares most patterns a second reading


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
    return _counted(pattern, parse_pattern(pattern, effort), effort)


def whole_matches(pattern: str, *, is_rust: bool) -> tuple[Dfa, int, int | None]:
    """The texts that `pattern` matches from end to end, as in `counted_form`."""
    effort = Effort()
    tree = Alternatives([[Anchor.START, parse_pattern(pattern, effort, is_rust=is_rust), Anchor.END]])
    return _counted(pattern, tree, effort) or (_search(pattern, tree, effort), 0, None)


def _counted(pattern: str, tree: Node, effort: Effort) -> tuple[Dfa, int, int | None] | None:
    nodes = _flattened(tree)
    repeats = [node for node in nodes if isinstance(node, Repeat) and _count(node) >= _LONG_REPEAT]
    if not repeats or nodes[0] is not Anchor.START or nodes[-1] is not Anchor.END:
        return None
    repeat = max(repeats, key=_count)
    each = _length(repeat.body)
    rest = _length(Alternatives([[node for node in nodes if node is not repeat]]))
    if not each or rest is None:
        return None
    uncounted = [Repeat(repeat.body, 0, None) if node is repeat else node for node in nodes]
    language = _search(pattern, Alternatives([uncounted]), effort)
    longest = None if repeat.most is None else rest + each * repeat.most
    return language, rest + each * repeat.fewest, longest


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


@cached
def _outcome(pattern: str) -> Dfa | tuple[type[Exception], str]:
    """Refusals are remembered too: they are the slowest outcome, and catalogs repeat their patterns."""
    effort = Effort()
    try:
        return _search(pattern, parse_pattern(pattern, effort), effort)
    except (UnsupportedPattern, TooManyStates) as error:
        return type(error), str(error)


def _search(pattern: str, tree: Node, effort: Effort) -> Dfa:
    nfa = Nfa(effort, WORD if "\\b" in pattern.lower() else ())
    writer = NfaWriter(nfa, effort)
    start = writer.build(tree, ANY_REST)
    if _flattened(tree)[:1] != [Anchor.START]:
        start = writer.build(Repeat(OneOf(SCALAR_RANGES), 0, None), start)
    return nfa.language(start)


class NfaWriter:
    """Writes trees into a nondeterministic automaton. `refer` does so for the references of a grammar."""

    def __init__(
        self, nfa: Nfa, effort: Effort, refer: Callable[[Reference, int], int] | None = None
    ) -> None:
        self._nfa, self._effort, self._refer = nfa, effort, refer

    def build(self, node: Node, then: int) -> int:
        self._effort.spend(_NODE_COST)
        if isinstance(node, OneOf):
            return self._nfa.read(node.characters, then)
        if isinstance(node, Repeat):
            return self._repeat(node, then)
        if isinstance(node, Anchor):
            return self._nfa.between(_PASSES[node], then)
        if isinstance(node, Reference):
            assert self._refer
            return self._refer(node, then)
        self._effort.spend(len(node.sequences))
        return self._nfa.either(dict.fromkeys([self._sequence(nodes, then) for nodes in node.sequences]))

    def _sequence(self, nodes: list[Node], then: int) -> int:
        for node in reversed(nodes):
            then = self.build(node, then)
        return then

    def _repeat(self, repeat: Repeat, then: int) -> int:
        nfa, start, copies = self._nfa, then, repeat.fewest
        if repeat.most is None:
            loop = nfa.loop(then)
            body = self.build(repeat.body, loop)
            nfa.close_loop(loop, body)
            start, copies = (body, copies - 1) if copies else (loop, 0)
        elif isinstance(repeat.body, OneOf):
            return nfa.repeat(repeat.body.characters, repeat.fewest, repeat.most, then)
        else:
            for _ in range(repeat.most - repeat.fewest):
                start = nfa.either((then, self.build(repeat.body, start)))
        for _ in range(copies):
            start = self.build(repeat.body, start)
        return start
