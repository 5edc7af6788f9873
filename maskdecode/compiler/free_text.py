"""Prose and thinking as NFA states: any text, until it completes a pattern that leads on or is banned."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from maskdecode.automata.character_sets import Characters, from_ranges, one_of
from maskdecode.automata.dfa import Dfa, Effort
from maskdecode.automata.nfa import Nfa
from maskdecode.compiler.markup_nfa import NfaState
from maskdecode.formats.spelling import ALPHANUMERIC, SPACING, loose, parts
from maskdecode_kernels.automata.subsets import MATCHED, NOWHERE
from maskdecode_kernels.machine.layout import Role, Slice

_ANY_BYTE = ((0, 0xFF),)
_WORD = from_ranges([*one_of(ALPHANUMERIC + "_-./"), (0x80, 0xFF)])

# Characters past the bytes are labels: a state has an edge for each of these that holds there.
_NEAR_TAG = 0x100  # some pattern has begun
_COMPLETES = 0x1000  # plus the index of a pattern that is complete
_BEGUN = 0x2000  # plus the number of the first pattern's steps that are done


class _Symbol(NamedTuple):
    among: Characters
    repeats: bool = False  # any number of times, none included


class Pattern(NamedTuple):
    steps: tuple[_Symbol, ...]
    ending: bytes  # the fixed text that its last steps spell
    anywhere: bool  # False: only where the text starts


def exact_pattern(text: str) -> Pattern:
    return Pattern(_spelled(text), text.encode(), anywhere=True)


def loose_pattern(text: str, *, anywhere: bool, indent: str = "") -> Pattern:
    """Whitespace is free, and a slot is any word. Any run of `indent`'s characters may come first."""
    steps = [_Symbol(one_of(indent), repeats=True)] if indent else []
    ending = ""
    for position, part in enumerate(parts(text)):
        if position % 2:
            steps += _Symbol(_WORD), _Symbol(_WORD, repeats=True)
            continue
        for index, ending in enumerate(loose(part)[1::2]):
            if index:
                steps.append(_Symbol(one_of(SPACING), repeats=True))
            steps += _spelled(ending)
    return Pattern(tuple(steps), ending.encode(), anywhere)


def _spelled(text: str) -> tuple[_Symbol, ...]:
    return tuple(_Symbol(((byte, byte),)) for byte in text.encode())


def free_text(
    role: int, patterns: Sequence[tuple[Pattern, NfaState | None]], hurried: Sequence[NfaState] = ()
) -> NfaState:
    """Each pattern has where it leads, or None if it is banned.

    `hurried[n]` is where thinking goes on when its budget is spent behind `n` bytes of the first pattern.
    """
    matcher = _matcher(tuple(pattern for pattern, _ in patterns))
    states, targets = [], []
    for edges in matcher.edges:
        labels = [label for first, last, _ in edges if first >= _NEAR_TAG for label in range(first, last + 1)]
        state = NfaState(role=role, may_end=role == Role.PROSE)
        state.part = Slice.NEAR_TAG if _NEAR_TAG in labels else Slice.PROSE
        if hurried:
            state.hurried = hurried[max([_BEGUN, *labels]) - _BEGUN]
        exits = [patterns[label - _COMPLETES][1] for label in labels if _COMPLETES <= label < _BEGUN]
        states.append(state)
        targets.append(tuple(filter(None, exits)) if exits else (state,))

    for state, edges in zip(states, matcher.edges, strict=True):
        for first, last, target in edges:
            if first == 0:  # no pattern holds this byte
                state.otherwise = targets[target]
            elif first < _NEAR_TAG and targets[target] != state.otherwise:
                state.edges |= dict.fromkeys(range(first, last + 1), targets[target])
    return states[0]


@lru_cache(maxsize=32)
def _matcher(patterns: tuple[Pattern, ...]) -> Dfa:
    """Follows all the patterns at once, through any bytes."""
    nfa = Nfa(Effort())

    def labelled(label: int, then: int) -> int:
        return nfa.read(((label, label),), MATCHED, then)

    def begun(index: int, done: int, then: int) -> int:
        if done and index == 0:
            then = labelled(_BEGUN + done, then)
        return labelled(_NEAR_TAG, then) if done else then

    anywhere: list[int] = []
    at_start: list[int] = []
    for index, pattern in enumerate(patterns):
        rest = NOWHERE  # what takes the steps that are still to come
        entered = labelled(_COMPLETES + index, NOWHERE)  # the same with its labels, for behind a step
        for done, (among, repeats) in reversed(list(enumerate(pattern.steps))):
            rest = nfa.loop(rest) if repeats else nfa.read(among, entered)
            entered = begun(index, done, rest)
            if repeats:
                nfa.close_loop(rest, nfa.read(among, entered))
        (anywhere if pattern.anywhere else at_start).append(rest)

    text = nfa.loop(nfa.either([MATCHED, *anywhere]))
    nfa.close_loop(text, nfa.read(_ANY_BYTE, text))
    return nfa.language(nfa.either([text, *at_start]))
