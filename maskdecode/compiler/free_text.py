"""Prose and thinking as sites: any text, until it completes a pattern that leads on or is banned."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from maskdecode.compiler.sites import Site
from maskdecode.formats.spelling import ALPHANUMERIC, SPACING, loose, parts
from maskdecode_kernels.layout import Role, Slice

_WORD = frozenset([*(ALPHANUMERIC + "_-./").encode(), *range(0x80, 0x100)])
_GAP = frozenset(SPACING.encode())


class _Symbol(NamedTuple):
    among: frozenset[int]
    repeats: bool = False  # any number of times, none included


class Pattern(NamedTuple):
    steps: tuple[_Symbol, ...]
    ending: bytes  # the fixed text that its last steps spell
    anywhere: bool  # False: only where the text starts


_Matches = frozenset[tuple[int, int]]
"""The patterns that have begun, by index, each with the number of its steps that are done."""


def exact_pattern(text: str) -> Pattern:
    return Pattern(_spelled(text), text.encode(), anywhere=True)


def loose_pattern(text: str, *, anywhere: bool, indent: str = "") -> Pattern:
    """Whitespace is free, and a slot is any word. Any run of `indent`'s characters may come first."""
    steps, ending = [_Symbol(frozenset(indent.encode()), repeats=True)] if indent else [], ""
    for position, part in enumerate(parts(text)):
        if position % 2:
            steps += _Symbol(_WORD), _Symbol(_WORD, repeats=True)
            continue
        for index, ending in enumerate(loose(part)[1::2]):
            steps += [_Symbol(_GAP, repeats=True)] if index else []
            steps += _spelled(ending)
    return Pattern(tuple(steps), ending.encode(), anywhere)


def _spelled(text: str) -> tuple[_Symbol, ...]:
    return tuple(_Symbol(frozenset([byte])) for byte in text.encode())


def free_text(
    role: int, patterns: Sequence[tuple[Pattern, Site | None]], hurried: Sequence[Site] = ()
) -> Site:
    """Each pattern has where it leads, or None if it is banned.

    `hurried[n]` is where thinking goes on when its budget is spent behind `n` bytes of the first pattern.
    """
    states = _matcher(tuple(pattern for pattern, _ in patterns))
    sites = {matches: Site(role=role, may_end=role == Role.PROSE) for matches in states}
    at_rest = sites[frozenset()]
    for matches, moves in states.items():
        site = sites[matches]
        site.otherwise = (at_rest,)
        site.part = Slice.NEAR_TAG if any(done for _, done in matches) else Slice.PROSE
        if hurried:
            site.hurried = hurried[max((done for index, done in matches if index == 0), default=0)]
        for byte, (onward, completed) in moves.items():
            exits = (patterns[index][1] for index in completed)
            site.edges[byte] = tuple(filter(None, exits)) if completed else (sites[onward],)
    return next(iter(sites.values()))


@lru_cache(maxsize=32)
def _matcher(patterns: tuple[Pattern, ...]) -> dict[_Matches, dict[int, tuple[_Matches, list[int]]]]:
    """For each state, from the first: the bytes that matter, with what has then begun and is complete."""
    fresh = [(index, 0) for index, pattern in enumerate(patterns) if pattern.anywhere]
    start = frozenset((index, 0) for index, pattern in enumerate(patterns) if not pattern.anywhere)
    states: dict[_Matches, dict[int, tuple[_Matches, list[int]]]] = {}
    queue = [start, frozenset()]
    for matches in queue:
        if matches in states:
            continue
        advanced: dict[int, list[tuple[int, int]]] = {}
        for index, done in (*matches, *fresh):
            for position, (among, repeats) in enumerate(patterns[index].steps[done:], done):
                for byte in among:
                    advanced.setdefault(byte, []).append((index, position + (not repeats)))
                if not repeats:
                    break
        states[matches] = moves = {}
        for byte, onward in advanced.items():
            completed = [index for index, done in onward if done == len(patterns[index].steps)]
            moves[byte] = frozenset(onward), completed
        queue += {onward for onward, completed in moves.values() if not completed}
    return states
