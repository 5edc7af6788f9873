"""A nondeterministic automaton over bytes, built from back to front, and its Markup records.

A record stands for a set of sites: the ways in which the turn may go on.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from maskdecode.formats.spelling import SPACING
from maskdecode_kernels.layout import Edge, Header, Markup, Role, Slice

NO_USUAL = -1


@dataclass(eq=False, slots=True)
class Site:
    edges: dict[int, tuple[Site, ...]] = field(default_factory=dict)
    otherwise: tuple[Site, ...] = ()  # where every other byte leads
    skips: tuple[Site, ...] = ()  # the sites that this one is as well
    usual: int | None = NO_USUAL  # the byte that the template writes next. None: it never comes this way
    role: int = Role.TAG
    may_end: bool = False
    part: int = Slice.NONE
    hurried: Site | None = None


def exact(text: str, then: Site, *, is_usual: bool = True) -> Site:
    for byte in reversed(text.encode()):
        then = Site({byte: (then,)}, usual=byte if is_usual else None)
    return then


def gap(spacing: str, then: Site, *, is_usual: bool = True) -> Site:
    """Any whitespace, where the template writes `spacing`. The kernels bound its length."""
    site = loop = Site(skips=(then,), usual=then.usual if is_usual else None)
    loop.edges = dict.fromkeys(SPACING.encode(), (loop,))
    for byte in reversed(spacing.encode() if is_usual else b""):
        site = Site(loop.edges | {byte: (site,)}, skips=(then,), usual=byte)
    return site


def run(characters: str, fewest: int, most: int, then: Site) -> Site:
    site = then
    for count in reversed(range(most)):
        site = Site(dict.fromkeys(characters.encode(), (site,)), skips=(then,) if count >= fewest else ())
    return site


def either(*sites: Site) -> Site:
    return Site(skips=sites, usual=_usual(sites))


def _usual(sites: Iterable[Site]) -> int | None:
    usual = {site.usual for site in sites} - {None}
    if len(usual) > 1:
        return NO_USUAL
    return usual.pop() if usual else None


class MarkupWriter:
    """`words` begin with an empty Header."""

    def __init__(self) -> None:
        self.words = [0] * Header.SIZE
        self._nodes: dict[frozenset[Site], int] = {}
        self._unlinked: list[tuple[int, int, frozenset[Site]]] = []  # a word, what it counts from, a target

    def add(self, site: Site) -> int:
        """The address of the Markup that starts at `site`."""
        node = self._node(frozenset([site]))
        while self._unlinked:
            word, origin, sites = self._unlinked.pop()
            self.words[word] = self._node(sites) - origin
        return node

    def _node(self, entered: frozenset[Site]) -> int:
        if entered in self._nodes:
            return self._nodes[entered]
        sites = list(entered)
        for site in sites:
            sites += [skip for skip in site.skips if skip not in sites]
        edges, usual = _edges(sites), _usual(entered)

        self._nodes[entered] = node = len(self.words)
        record = [0] * Markup.SIZE
        record[Markup.EDGES] = len(edges)
        record[Markup.USUAL_BYTE] = NO_USUAL if usual is None else usual
        for site in sites:
            record[Markup.ROLE] = max(record[Markup.ROLE], site.role)
            record[Markup.MAY_END] |= site.may_end
            record[Markup.SLICE] = max(record[Markup.SLICE], site.part)
            if site.hurried:
                self._unlinked.append((node + Markup.HURRIED, 0, frozenset([site.hurried])))
        for first, last, onward in edges:
            self._unlinked.append((node + len(record) + Edge.TARGET, node, onward))
            record += first, last, 0
        self.words += record
        return node


def _edges(sites: list[Site]) -> list[tuple[int, int, frozenset[Site]]]:
    sites = [site for site in sites if site.edges or site.otherwise]
    otherwise = frozenset([target for site in sites for target in site.otherwise])
    edges: list[tuple[int, int, frozenset[Site]]] = []

    def add(first: int, last: int, onward: frozenset[Site]) -> None:
        if onward and first <= last:
            if edges and edges[-1][1:] == (first - 1, onward):
                first = edges.pop()[0]
            edges.append((first, last, onward))

    unlisted = 0
    for byte in sorted({byte for site in sites for byte in site.edges}):
        add(unlisted, byte - 1, otherwise)
        add(byte, byte, frozenset([to for site in sites for to in site.edges.get(byte, site.otherwise)]))
        unlisted = byte + 1
    add(unlisted, 0xFF, otherwise)
    return edges
