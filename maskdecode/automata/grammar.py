"""From a grammar to one automaton over characters, by writing each rule in the place of its name.

Rules that refer to one another in a circle are written once, as a network in which a reference jumps to its
rule's entry, and the rule's exit leads back to every place that refers to it. That forgets who called. It
loses nothing if the references all stand last in their rules, or all first. Otherwise the rules *nest*, and
the network takes too much (Mohri and Nederhof, 2001). Then each level gets a copy of it, as far as they fit.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import ANY_TEXT, Dfa, Effort, TooManyStates, is_within, walk
from maskdecode.automata.earley import FIRST_LABEL, fitting_length
from maskdecode.automata.grammar_syntax import START, GrammarError, parse_grammar
from maskdecode.automata.nfa import Nfa
from maskdecode.automata.regex import NfaWriter, whole_matches
from maskdecode.automata.regex_syntax import Alternatives, Node, Reference, Repeat, UnsupportedPattern
from maskdecode.automata.work import OutOfWork, Work, metered, spend
from maskdecode.spec.grammars import GrammarSource
from maskdecode_kernels.automata.subsets import MATCHED, NOWHERE

MAX_GRAMMAR_LENGTH = 50_000

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_NESTED_STATES = 3_000  # well under the cap, since a format's tags multiply them
_DEEPENING_SHARE = 0.3  # of the work on a tool
_RULE_COST = 20  # steps of an Effort, for each copy
_QUOTED = 30  # characters on each side of a fault


class CompiledGrammar(NamedTuple):
    """`language` and the lengths take every text of the grammar, and no other unless it `nests`."""

    language: Dfa
    min_length: int = 0
    max_length: int | None = None
    nests: str = ""  # how far the automaton follows that
    rules: Dfa | None = None  # if it nests: as Earley's recogniser takes them

    def fault(self, text: str) -> str | None:
        """Why `text` does not fit the grammar itself."""
        forced = ""
        if self.rules:
            try:
                length, is_whole = fitting_length(self.rules, text)
            except TooManyStates:
                return "the text could not be checked, since its grammar reads it in too many ways"
        else:
            length, state = walk(self.language, text[: self.max_length])
            is_whole = length == len(text) and state in self.language.accepting
            forced = _forced_text(self.language, state)
        if is_whole and is_within(len(text), self.min_length, self.max_length):
            return None
        before, rest = text[max(length - _QUOTED, 0) : length], text[length : length + _QUOTED]
        place = f"follow {before!r}" if before else "come first"
        if not rest:
            problem = f"{forced!r} must {place}" if forced else f"more must {place}"
        else:
            problem = f"{rest!r} cannot {place}" + (f", where {forced!r} must" if forced else "")
        return f"the text does not fit its grammar: {problem}"


def _forced_text(language: Dfa, state: int) -> str:
    text = ""
    while len(text) < _QUOTED and state not in language.accepting:
        (first, last, state), *others = language.edges[state]
        if others or first != last:
            break
        text += chr(first)
    return text


@cached
def compile_grammar(grammar: GrammarSource) -> CompiledGrammar:
    """Raises `GrammarError` or `TooManyStates`, whose message is the reason."""
    compiled = _compile(*grammar)
    if not compiled.language.states:
        raise GrammarError("line 1: no text fits it")
    return compiled


def _compile(syntax: str, definition: str) -> CompiledGrammar:
    if len(definition) > MAX_GRAMMAR_LENGTH:
        raise TooManyStates(f"it is longer than {MAX_GRAMMAR_LENGTH:,} characters")
    if syntax in ("regex", "ecmascript"):
        try:
            return CompiledGrammar(*whole_matches(definition, is_rust=syntax == "regex"))
        except UnsupportedPattern as reason:
            raise GrammarError(f"line 1: {definition!r:.60} is not supported, since {reason}") from None

    effort = Effort()
    graph = _RuleGraph(parse_grammar(syntax, definition, effort))
    if not graph.nesting:
        return CompiledGrammar(_Inliner(graph, effort).language(depth=0))
    rules = _Inliner(graph, effort).labelled_rules()
    language, extent = ANY_TEXT, "is too large for the mask, which takes any text"
    with suppress(TooManyStates):
        language, extent = _Inliner(graph, effort).language(depth=0), "the mask does not count its levels"
        for depth, deeper in _deepened(graph):
            language, extent = deeper, f"the mask counts its levels up to {depth}"
    nests = f"its rule {graph.nesting[0]!r} nests in itself, and {extent}"
    return CompiledGrammar(language, nests=nests, rules=rules)


def _deepened(graph: "_RuleGraph") -> list[tuple[int, Dfa]]:
    """As far as they fit. They have work of their own, so that the last try cannot cost the tool its mask."""
    found = []
    with metered(Work(0, _DEEPENING_SHARE)) as work, suppress(TooManyStates, OutOfWork):
        for depth in _DEPTHS:
            language = _Inliner(graph, Effort()).language(depth)
            if language.states > _MOST_NESTED_STATES:
                break
            found.append((depth, language))
    spend(int(min(work.spent, work.limit)))
    return found


class _Use(NamedTuple):
    reference: Reference
    is_first: bool  # in its rule
    is_last: bool


def _uses(node: Node, is_first: bool = True, is_last: bool = True) -> Iterator[_Use]:
    if isinstance(node, Reference):
        yield _Use(node, is_first, is_last)
    elif isinstance(node, Repeat) and node.most != 0:
        is_once = node.most == 1
        yield from _uses(node.body, is_first and is_once, is_last and is_once)
    elif isinstance(node, Alternatives):
        for nodes in node.sequences:
            for index, inner in enumerate(nodes):
                if isinstance(inner, Reference | Repeat | Alternatives):
                    yield from _uses(inner, is_first and index == 0, is_last and index == len(nodes) - 1)


class _RuleGraph:
    """Which of the rules that START leads to refer to one another, and how."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self.rules = rules
        uses = _in_postorder(rules)
        self.circles = _circles(uses)
        inner: dict[str, list[_Use]] = defaultdict(list)
        for name, found in uses.items():
            circle = self.circles[name]
            inner[circle] += [use for use in found if self.circles[use.reference.name] == circle]
        nesting = {
            circle
            for circle, found in inner.items()
            if not (all(use.is_first for use in found) or all(use.is_last for use in found))
        }
        self.nesting = [name for name in reversed(uses) if self.circles[name] in nesting]
        self.enclosed = {
            use.reference for circle in nesting for use in inner[circle] if not (use.is_first or use.is_last)
        }


def _in_postorder(rules: dict[str, Node]) -> dict[str, list[_Use]]:
    """What each rule refers to. A chain of rules may be longer than Python's stack."""
    started: dict[str, list[_Use]] = {}
    finished = {}
    pending = [(START, False)]
    while pending:
        name, is_done = pending.pop()
        if is_done:
            finished[name] = started[name]
        elif name not in started:
            started[name] = list(_uses(rules[name]))
            pending.append((name, True))
            pending += [(use.reference.name, False) for use in started[name]]
    return finished


def _circles(uses: dict[str, list[_Use]]) -> dict[str, str]:
    """For each rule, one that stands for its strongly connected component. This is Kosaraju's second pass."""
    users = defaultdict(list)
    for name, found in uses.items():
        for use in found:
            users[use.reference.name].append(name)
    circles: dict[str, str] = {}
    for first in reversed(uses):
        pending = [first]
        while pending:
            if (name := pending.pop()) not in circles:
                circles[name] = first
                pending += users[name]
    return circles


@dataclass
class _Network:
    """One copy of a circle of rules."""

    circle: str | None
    depth: int  # how many more levels get a copy of their own
    ends: dict[str, tuple[int, int]] = field(default_factory=dict)  # by rule: its entry and its exit


class _Inliner:
    """Writes one automaton."""

    def __init__(self, graph: _RuleGraph, effort: Effort) -> None:
        self._graph, self._effort, self._nfa = graph, effort, Nfa(effort)
        self._writer = NfaWriter(self._nfa, effort, self._refer)
        self._labels: dict[str, int] = {}
        self._network = _Network(None, 0)  # of the rule that is being written
        self._unwritten: list[tuple[_Network, str]] = []
        self._returns: dict[int, list[int]] = defaultdict(list)  # by exit
        self._copies: dict[tuple[str, int, int], int] = {}

    def language(self, depth: int) -> Dfa:
        self._network.depth = depth
        return self._finish(self._writer.build(self._graph.rules[START], MATCHED))

    def labelled_rules(self) -> Dfa:
        """START and the rules that nest, each behind its label. Only the others are written in place."""
        self._labels = {name: label for label, name in enumerate([START, *self._graph.nesting], FIRST_LABEL)}
        bodies = [
            self._label(name, self._writer.build(self._graph.rules[name], MATCHED)) for name in self._labels
        ]
        return self._finish(self._nfa.either(bodies))

    def _finish(self, start: int) -> Dfa:
        while self._unwritten:
            self._network, name = self._unwritten.pop()
            entry, exit = self._network.ends[name]
            self._nfa.close_loop(entry, self._writer.build(self._graph.rules[name], exit))
        for exit, places in self._returns.items():
            self._nfa.close_loop(exit, self._nfa.either(dict.fromkeys(places)))
        return self._nfa.language(start)

    def _label(self, name: str, then: int) -> int:
        return self._nfa.read(((self._labels[name], self._labels[name]),), then)

    def _refer(self, reference: Reference, then: int) -> int:
        name, network = reference.name, self._network
        if name in self._labels:
            return self._label(name, then)
        circle, depth = self._graph.circles[name], network.depth
        if circle == network.circle:
            if not depth or reference not in self._graph.enclosed:
                return self._jump(network, name, then)
            depth -= 1
        if (name, then, depth) not in self._copies:
            self._copies[name, then, depth] = self._jump(_Network(circle, depth), name, then)
        return self._copies[name, then, depth]

    def _jump(self, network: _Network, name: str, then: int) -> int:
        if name not in network.ends:
            self._effort.spend(_RULE_COST)
            network.ends[name] = self._nfa.loop(NOWHERE), self._nfa.loop(NOWHERE)
            self._unwritten.append((network, name))
        entry, exit = network.ends[name]
        self._returns[exit].append(then)
        return entry
