"""A format's prose, thinking, tags and separators as one automaton over bytes: the Markup records.

A state is the set of the ways in which the turn may go on. Names and arguments are the kernels' own work, so
the automaton stops where one of those follows, and the kernels come back to it afterwards.
"""

from __future__ import annotations

import string
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Literal, NamedTuple

from maskdecode.formats import ID_CHARACTER, THINK_CLOSE, THINK_OPEN, Format
from maskdecode_kernels.layout import Edge, Header, Markup, Role

Body = Literal["calls", "text or calls", "text"]

_SPACE, _NEWLINE, _ID = b" \n" + ID_CHARACTER.encode()
_ID_BYTES = (string.ascii_letters + string.digits).encode()
_THINK_OPEN, _THINK_CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()


@dataclass(frozen=True)
class _Text:
    """Fixed text. Unless it is `exact`, a space is optional and `#` is a letter or digit."""

    text: bytes
    then: _Ways
    exact: bool = False


@dataclass(frozen=True)
class _Padding:
    """Up to `most` of one byte, which are never left for what follows."""

    byte: int
    most: int
    then: _Ways


@dataclass(frozen=True)
class _Free:
    """Prose or thinking: any text, until it completes a tag. `exit_tag` leads on, and no other is legal."""

    role: int
    exit_tag: bytes
    then: _Ways
    recent: bytes = b""  # the end of the text, as far as it begins a tag
    at_start: bool = False  # whether `exit_tag` counts only because `recent` is all of the text


_Ways = frozenset[_Text | _Padding | _Free | int | None]
"""An integer is a Role in which the kernels take over, and None is the end of the turn."""

_NO_WAY: _Ways = frozenset()


class CompiledMarkup(NamedTuple):
    words: array  # a Header, with the addresses of Markup filled in, and then the Markup
    starts: dict[tuple[Body, bool], int]  # by what the turn may hold, and whether it may think first
    tags: tuple[bytes, ...]  # the texts that end prose or thinking
    name_end: str  # the part of the format's `middle` that the trie of names reads
    space_before_name: bool


@lru_cache(maxsize=32)
def compile_markup(wire: Format, thinks: bool, adds_space: bool) -> CompiledMarkup:
    """`thinks`: the vocabulary has think tags. `adds_space`: it may put a space after a control token."""
    opening = wire.opening.encode()
    tags = (opening,) * wire.prose_first + (_THINK_OPEN, _THINK_CLOSE) * thinks
    first = " " * (adds_space and not wire.lead.startswith(" ")) + wire.lead + wire.head
    calls = _text(first.rstrip(" "), frozenset({Role.NAME_FOLLOWS}))
    bodies: dict[Body, _Ways] = {
        "calls": frozenset({_Text(opening, calls, exact=True)}),
        "text or calls": frozenset({_Free(Role.PROSE, opening, calls, at_start=not wire.prose_first)}),
        "text": frozenset({_Free(Role.PROSE, opening, _NO_WAY, at_start=not wire.prose_first)}),
    }
    writer = _Writer(wire, tags)
    starts = {}
    for name, body in bodies.items():
        thinking = _Free(Role.THINKING, _THINK_CLOSE, frozenset({_Padding(_NEWLINE, 2, body)}))
        think_first = frozenset({_Text(_THINK_OPEN, frozenset({thinking}), exact=True)} if thinks else ())
        for may_think, ways in ((False, body), (True, body | think_first)):
            starts[name, may_think] = writer.add(
                frozenset({_Padding(_SPACE, 1, ways)}) if adds_space else ways
            )

    name_end = wire.middle[0] + wire.middle[1:].partition(" ")[0]
    before_arguments = wire.middle.removeprefix(name_end).rstrip(" ")
    ending = _text(wire.closing, frozenset({None}))
    between = "" if wire.separator is None else wire.separator + wire.head
    another = _text(between.rstrip(" "), frozenset({Role.NAME_FOLLOWS})) if between else _NO_WAY
    for field, ways in {
        Header.AFTER_NAME: _text(before_arguments, frozenset({Role.ARGUMENTS_FOLLOW})),
        Header.AFTER_CALL: _text(wire.tail, ending | another),
        Header.AFTER_LAST_CALL: _text(wire.tail, ending),
        Header.AFTER_XML_VALUE: _text(
            wire.xml.value_close if wire.xml else "", frozenset({Role.KEY_FOLLOWS})
        ),
    }.items():
        writer.words[field] = writer.add(ways)
    ends_prose = tags if wire.prose_first else (opening, *tags)
    return CompiledMarkup(
        array("q", writer.words), starts, ends_prose, name_end, first.endswith(" ") or between.endswith(" ")
    )


def _text(text: str, then: _Ways) -> _Ways:
    return frozenset({_Text(text.encode(), then)}) if text else then


class _Writer:
    def __init__(self, wire: Format, tags: tuple[bytes, ...]) -> None:
        self.words = [0] * Header.SIZE
        self._tags, self._tag_bytes = tags, {*wire.opening.encode(), *_THINK_CLOSE}
        self._nodes: dict[_Ways, int] = {}
        # Every other byte behaves as NUL does, which saves trying them all.
        texts = (wire.opening, wire.lead, wire.head, wire.middle, wire.tail, wire.separator, wire.closing)
        written = "".join(filter(None, (*texts, wire.xml.value_close if wire.xml else None, THINK_CLOSE)))
        self._special = {*written.encode(), *_ID_BYTES, _SPACE, _NEWLINE}

    def add(self, ways: _Ways) -> int:
        """The address of this state's Markup."""
        if ways in self._nodes:
            return self._nodes[ways]
        handover = next((way for way in ways if isinstance(way, int)), None)
        edges = self._edges(ways) if handover is None else []
        self._nodes[ways] = node = len(self.words)
        self.words += [0] * (Markup.SIZE + len(edges) * Edge.SIZE)
        free = next((way for way in _unpadded(ways) if isinstance(way, _Free)), None)
        self.words[node + Markup.EDGES] = len(edges)
        self.words[node + Markup.ROLE] = handover or (free.role if free else Role.TAG)
        self.words[node + Markup.MAY_END] = None in ways or bool(free and free.role == Role.PROSE)
        self.words[node + Markup.FREE] = free is not None
        self.words[node + Markup.USUAL_BYTE] = _usual_byte(ways)
        if free and free.role == Role.THINKING:
            closing = _Text(_THINK_CLOSE.removeprefix(free.recent), free.then, exact=True)
            self.words[node + Markup.HURRIED] = self.add(frozenset({closing}))
        for index, (first, last, onward) in enumerate(edges):
            edge = node + Markup.SIZE + index * Edge.SIZE
            self.words[edge : edge + Edge.SIZE] = first, last, self.add(onward) - node
        return node

    def _edges(self, ways: _Ways) -> list[tuple[int, int, _Ways]]:
        other = self._after(ways, 0)
        targets = [self._after(ways, byte) if byte in self._special else other for byte in range(256)]
        runs = [(onward, list(run)) for onward, run in groupby(range(256), targets.__getitem__) if onward]
        return [(run[0], run[-1], onward) for onward, run in runs]

    def _after(self, ways: _Ways, byte: int) -> _Ways:
        onward = _NO_WAY
        for way in ways:
            match way:
                case _Text(text, then, exact):
                    rest = frozenset({_Text(text[1:], then, exact)}) if text[1:] else then
                    if byte in _ID_BYTES if text[0] == _ID and not exact else byte == text[0]:
                        onward |= rest
                    elif text[0] == _SPACE and not exact:
                        onward |= self._after(rest, byte)
                case _Padding(padding, most, then) if byte == padding:
                    onward |= frozenset({_Padding(padding, most - 1, then)}) if most > 1 else then
                case _Padding(then=then):
                    onward |= self._after(then, byte)
                case _Free():
                    onward |= self._after_free(way, byte)
        return onward

    def _after_free(self, way: _Free, byte: int) -> _Ways:
        recent = way.recent + bytes([byte]) if byte in self._tag_bytes else b""
        at_start = way.at_start and bool(recent) and way.exit_tag.startswith(recent)
        while not (at_start or not recent or any(tag.startswith(recent) for tag in self._tags)):
            recent = recent[1:]
        if recent == way.exit_tag:
            return way.then
        if recent in self._tags:
            return _NO_WAY
        return frozenset({_Free(way.role, way.exit_tag, way.then, recent, at_start)})


def _unpadded(ways: _Ways) -> Iterator[object]:
    for way in ways:
        yield from way.then if isinstance(way, _Padding) else [way]


def _usual_byte(ways: _Ways) -> int:
    """Templates write every optional space of a call, and none before a turn."""
    usual = set()
    for way in ways:
        if isinstance(way, _Padding) and way.byte == _SPACE:
            usual.add(_usual_byte(way.then))
        else:
            usual.add(way.text[0] if isinstance(way, _Text) and (way.exact or way.text[0] != _ID) else -1)
    return usual.pop() if len(usual) == 1 else -1
