"""Tools' names and patterns, and the tools of a catalog that they match."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, TypeAlias

from maskdecode.errors import ChoiceError

Patterns: TypeAlias = tuple["str | Intersection", ...]
"""They match the tools that any one of them does."""


@dataclass(frozen=True)
class Intersection:
    """A pattern for the tools that each of `groups` matches. Only a catalog can tell which those are."""

    groups: frozenset[Patterns]

    def __repr__(self) -> str:
        written = []
        for group in self.groups:
            union = " | ".join(map(repr, group))
            written.append(union if len(group) == 1 else f"({union})")
        return " & ".join(sorted(written))


def read_patterns(given: Any) -> Patterns:
    if given is None:
        return ()
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    for pattern in patterns:
        if not isinstance(pattern, str | Intersection) or not pattern:
            is_list = isinstance(pattern, list | tuple | set)
            fix = " Unpack a list, as in specified(*names)." if is_list else ""
            raise ChoiceError(f"A tool name or pattern is a non-empty string, not {pattern!r:.80}.{fix}")
    return patterns


def intersect(a: Patterns, b: Patterns) -> Patterns:
    """No patterns stand for every tool. None is dropped, so a misspelt one is still found out."""
    if not a or not b or a == b:
        return a or b
    return (Intersection(_groups(a) | _groups(b)),)


def may_leave_any(patterns: Patterns, exclude: Patterns) -> bool:
    """False only if no catalog has a tool that `patterns` match and `exclude` does not."""
    if not patterns:
        return True
    groups = [[pattern for pattern in group if pattern not in exclude] for group in _groups(patterns)]
    return all(groups) and all(
        any(_may_overlap(a, b) for a, b in product(first, second))
        for first, second in combinations(groups, 2)
    )


def matches(patterns: Patterns, names: Mapping[str, int]) -> set[int]:
    """The indices of the tools that any of `patterns` names. Each string must name one."""
    found: set[int] = set()
    for pattern in patterns:
        if isinstance(pattern, Intersection):
            found |= set.intersection(*(matches(group, names) for group in pattern.groups))
        elif pattern in names:  # first, so that a tool whose own name holds "*" can be asked for
            found.add(names[pattern])
        elif fitting := _fitting(pattern, names):
            found.update(names[name] for name in fitting)
        else:
            raise ChoiceError(f"{pattern!r} matches no tool.{_nearest(pattern, list(names))}")
    return found


def hint(word: object, known: Iterable[str]) -> str:
    spellings = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def _groups(patterns: Patterns) -> frozenset[Patterns]:
    match patterns:
        case (Intersection(groups),):
            return groups
    return frozenset({patterns})


def _may_overlap(a: str | Intersection, b: str | Intersection) -> bool:
    if not (isinstance(a, str) and isinstance(b, str)):
        return True
    if "*" not in a or "*" not in b:
        return bool(_fitting(a, [b]) or _fitting(b, [a]))
    # A name has room between its two ends for the middle parts of both patterns.
    short_head, long_head = sorted((pattern.partition("*")[0] for pattern in (a, b)), key=len)
    short_tail, long_tail = sorted((pattern.rpartition("*")[2] for pattern in (a, b)), key=len)
    return long_head.startswith(short_head) and long_tail.endswith(short_tail)


def _fitting(pattern: str, names: Iterable[str]) -> list[str]:
    head, *rest = pattern.split("*")
    if not rest:
        return [name for name in names if name == pattern]
    return [name for name in names if name.startswith(head) and _holds(name, len(head), rest)]


def _holds(name: str, position: int, parts: list[str]) -> bool:
    """Whether `parts` follow in order from `position` on, the last of them ending the name."""
    for part in parts[:-1]:
        position = name.find(part, position)
        if position < 0:
            return False
        position += len(part)
    return name.endswith(parts[-1], position)


def _nearest(pattern: str, names: list[str]) -> str:
    if not names:
        return " The catalog is empty."
    head = pattern.partition("*")[0]
    groups = sorted({name[: len(head)] + "*" for name in names})
    if head + "*" in groups and head == pattern:
        return f" Did you mean {head + '*'!r}?"
    advice = hint(pattern, groups if pattern == head + "*" else names)
    return advice or f" The tools are {', '.join(map(repr, names[:8]))}{', ...' if len(names) > 8 else '.'}"
