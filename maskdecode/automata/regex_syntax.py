"""ECMAScript patterns, read as in unicode mode, as trees.

Slips that every dialect reads alike are let through: escaped punctuation, a lone brace or bracket, a hyphen
beside a class escape. What dialects read differently, such as `\\Z`, `a{,3}` or `[[:alpha:]]`, is refused.
Behind a leading `(?u)` a pattern is Rust's or Python's, where `\\w`, `\\d` and `\\s` cover all of Unicode.
So is one in a grammar, which may also use the flags `i` and `s`.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import cast

from maskdecode.automata.character_sets import (
    DIGIT,
    DOT,
    SPACE,
    WORD,
    Characters,
    all_but,
    from_ranges,
    in_any_case,
    with_property,
)
from maskdecode.automata.dfa import SCALAR_RANGES, Effort

MAX_PATTERN_LENGTH = 20_000
MAX_GROUP_DEPTH = 50

_PROPERTY_COST = 100_000  # steps: about what it takes to look a property up


class UnsupportedPattern(Exception):
    """A pattern is malformed, or asks for more than a finite automaton does. The message is the reason."""


class Anchor(Enum):
    START = "^"
    END = "$"
    BOUNDARY = "\\b"
    NO_BOUNDARY = "\\B"


@dataclass(slots=True)
class OneOf:
    characters: Characters


@dataclass(slots=True)
class Alternatives:
    sequences: list[list[Node]]


@dataclass(slots=True)
class Repeat:
    body: Node
    fewest: int
    most: int | None


@dataclass(slots=True, eq=False)
class Reference:
    """To a rule of a grammar."""

    name: str


Node = Anchor | OneOf | Alternatives | Repeat | Reference

SHORT_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CONTROL_ESCAPES = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8}  # outside a class, \b is an anchor
_CLASS_ESCAPES = {"d": DIGIT, "w": WORD, "s": SPACE}
_CLASS_ESCAPES |= {letter.upper(): all_but(characters) for letter, characters in _CLASS_ESCAPES.items()}

_SYNTAX = "([.*+?{\\"  # any other character stands for itself
_ANCHOR = re.compile(r"[$^]|\\[bB]")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(?:(,)([0-9]*))?\})\??")  # laziness changes no language
_GROUP = re.compile(r"\((?:\?:|\?<[\w$]+>|(?!\?))")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_BACK_REFERENCE = re.compile(r"\\(?:[1-9]|k<)")
_STRUCTURE = re.compile(
    rf"{_GROUP.pattern}|{_LOOK_AROUND.pattern}|{_QUANTIFIER.pattern}|[|)]|\\[1-9]\d*|\\k<\w+>"
)
_OPEN_QUANTIFIER = re.compile(r"\{,[0-9]*\}")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")
_RANGE_HYPHEN = re.compile(r"-(?!\])")
_PROPERTY = re.compile(r"([pP])\{([A-Za-z0-9_=]+)\}")
_SURROGATE_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CODE_POINT = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]+)\}|(0)(?![0-9])")
_CONTROL_LETTER = re.compile(r"c([A-Za-z])")

# Behind (?u)
_UNICODE_CLASSES = {"d": ["Nd"], "s": ["White_Space"], "w": ["Alphabetic", "M", "Nd", "Pc", "Join_Control"]}
_UNICODE_ANCHORS = {"\\A": Anchor.START, "\\z": Anchor.END, "\\Z": Anchor.END}
_UNICODE_ANCHOR = re.compile(r"\\[AzZbB<>]")
_NAMED_GROUP = re.compile(r"\(\?P<\w+>")
_SET_OPERATION = re.compile(r"\[|&&|--|~~")
_BUT_NEWLINE = all_but(((10, 10),))
_LONG_CODE_POINT = re.compile(r"x\{([0-9a-fA-F]+)\}|U([0-9a-fA-F]{8})")
_FLAGS = re.compile(r"\(\?(?=[-isu])([isu]*)(?:-([is]+))?([:)])")
_FOLDING_COST = 4  # steps for each character of a class, up to the number of letters that have cases
_CASED_LETTERS = 3_000


def parse_pattern(pattern: str, effort: Effort, *, is_rust: bool = False) -> Node:
    return _Parser(pattern, effort, set() if is_rust else None).whole()


def parse_terminal(pattern: str, flags: str, effort: Effort) -> Node:
    """A pattern within a grammar. It always matches a whole piece of the text, so its tree has no anchor."""
    if unknown := set(flags) - set("isum"):
        raise UnsupportedPattern(f"it has the flag {min(unknown)}")
    return _Parser(pattern, effort, set(flags), is_terminal=True).whole()


def pattern_tokens(pattern: str) -> Iterator[Anchor | OneOf | str]:
    """For a backtracking engine: groups, look-around, back-references and quantifiers stay as text."""
    parser = _Parser(pattern, Effort(), None)
    if parser.is_unicode:
        raise UnsupportedPattern("it is Rust's or Python's")
    while parser.position < len(pattern):
        if anchor := parser.read(_ANCHOR):
            yield Anchor(anchor[0])
        elif structure := parser.read(_STRUCTURE):
            yield structure[0]
        else:
            yield cast(OneOf, parser.atom(depth=0))


class _Parser:
    def __init__(
        self, pattern: str, effort: Effort, flags: set[str] | None, *, is_terminal: bool = False
    ) -> None:
        """With `flags`, the pattern is Rust's, and may set others."""
        self.pattern = pattern
        self.position = 0
        self.effort = effort
        self.properties: set[str] = set()
        self.is_unicode = self.skip("(?u)") or flags is not None
        self.reads_flags, self.flags = flags is not None, flags or set()
        self.is_terminal = is_terminal

    def whole(self) -> Node:
        if len(self.pattern) > MAX_PATTERN_LENGTH:
            raise UnsupportedPattern(f"it is longer than {MAX_PATTERN_LENGTH:,} characters")
        tree = self.alternatives(depth=0)
        if self.position < len(self.pattern):
            raise self.malformed("an unmatched ')'")
        return tree

    def malformed(self, problem: str) -> UnsupportedPattern:
        kind = "a regular expression" if self.reads_flags else "an ECMAScript pattern"
        return UnsupportedPattern(f"it is not {kind}: {problem} near offset {self.position}")

    def skip(self, text: str) -> bool:
        if found := self.pattern.startswith(text, self.position):
            self.position += len(text)
        return found

    def read(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        match = syntax.match(self.pattern, self.position)
        if match:
            self.position = match.end()
        return match

    def next_character(self) -> str:
        if self.position == len(self.pattern):
            raise self.malformed("an unfinished escape or class")
        self.position += 1
        return self.pattern[self.position - 1]

    def alternatives(self, depth: int) -> Node:
        if depth > MAX_GROUP_DEPTH:
            raise UnsupportedPattern(f"its groups nest more than {MAX_GROUP_DEPTH} deep")
        sequences: list[list[Node]] = [[]]
        outer_flags = self.flags
        while self.position < len(self.pattern) and self.pattern[self.position] != ")":
            if self.skip("|"):
                sequences.append([])
            elif self.is_unicode and (anchor := self.read(_UNICODE_ANCHOR)):
                if anchor[0] not in _UNICODE_ANCHORS:
                    raise UnsupportedPattern("it uses a word boundary over all of Unicode")
                sequences[-1].append(_UNICODE_ANCHORS[anchor[0]])
            elif anchor := self.read(_ANCHOR):
                sequences[-1].append(Anchor(anchor[0]))
            elif self.reads_flags and (flags := self.read(_FLAGS)):
                sequences[-1] += self.flagged(flags, depth)
            else:
                sequences[-1].append(self.quantified(self.atom(depth)))
        self.flags = outer_flags
        if self.is_terminal:
            sequences = [_without_anchors(nodes, may_have_any=not depth) for nodes in sequences]
        return Alternatives(sequences)

    def flagged(self, flags: re.Match[str], depth: int) -> list[Node]:
        """They hold in their own group, or else up to the end of the one around them."""
        added, removed, sign = flags.groups("")
        outer_flags, self.flags = self.flags, (self.flags | set(added)) - set(removed)
        if sign == ")":
            return []
        body = self.group(depth)
        self.flags = outer_flags
        return [self.quantified(body)]

    def group(self, depth: int) -> Node:
        body = self.alternatives(depth + 1)
        if not self.skip(")"):
            raise self.malformed("an unclosed '('")
        return body

    def cased(self, characters: Characters) -> Characters:
        if "i" not in self.flags:
            return characters
        self.effort.spend(
            _FOLDING_COST * min(sum(last - first for first, last in characters), _CASED_LETTERS)
        )
        return in_any_case(characters)

    def quantified(self, body: Node) -> Node:
        quantifier = self.read(_QUANTIFIER)
        if not quantifier:
            return body
        if self.is_terminal and quantifier[0][1:].endswith("?"):  # a lexer would end its piece early
            raise UnsupportedPattern("it uses a lazy quantifier")
        sign, fewest, comma, most = quantifier.groups("")
        if sign:
            return Repeat(body, *SHORT_QUANTIFIERS[sign])
        if max(len(fewest), len(most)) > 20:
            raise self.malformed("a count of more than 20 digits")
        if most and int(most) < int(fewest):
            raise self.malformed("counts out of order")
        return Repeat(body, int(fewest), None if comma and not most else int(most or fewest))

    def atom(self, depth: int) -> Node:
        if self.pattern[self.position] not in _SYNTAX:
            return OneOf(self.cased(_as_set(self.character())))
        if self.skip("["):
            return OneOf(self.character_class())
        if self.read(_GROUP) or (self.is_unicode and self.read(_NAMED_GROUP)):
            return self.group(depth)
        if self.read(_LOOK_AROUND):
            raise UnsupportedPattern("it uses look-around")
        if self.read(_BACK_REFERENCE):
            raise UnsupportedPattern("it uses a back-reference")
        if self.skip("(?"):
            raise UnsupportedPattern("it uses inline flags or an unknown kind of group")
        if self.read(_QUANTIFIER):
            raise self.malformed("a quantifier with nothing to repeat")
        if self.read(_OPEN_QUANTIFIER):
            raise self.malformed("a quantifier with no lower count")
        if self.skip("."):
            if "s" in self.flags:
                return OneOf(SCALAR_RANGES)
            return OneOf(_BUT_NEWLINE if self.is_unicode else DOT)
        return OneOf(self.cased(_as_set(self.character())))

    def character_class(self) -> Characters:
        negated = self.skip("^")
        ranges: list[tuple[int, int]] = []
        if self.is_unicode and self.skip("]"):
            ranges.append((ord("]"), ord("]")))
        while not self.skip("]"):
            if self.is_unicode and self.read(_SET_OPERATION):
                raise UnsupportedPattern("it nests or combines character classes")
            if self.read(_POSIX_CLASS):
                raise self.malformed("a POSIX class")
            first = self.character()
            if not self.read(_RANGE_HYPHEN):
                ranges += _as_set(first)
                continue
            last = self.character()
            if not isinstance(first, int) or not isinstance(last, int):
                ranges += _as_set(first) + _as_set(ord("-")) + _as_set(last)
            elif first <= last:
                ranges.append((first, last))
            else:
                raise self.malformed("a range out of order")
        characters = self.cased(from_ranges(ranges))
        return all_but(characters) if negated else characters

    def character(self) -> int | Characters:
        """A code point, or the set that a class escape stands for."""
        if not self.skip("\\"):
            return ord(self.next_character())
        if match := self.read(_PROPERTY):
            return self.unicode_property(match[2], negated=match[1] == "P")
        if match := self.read(_SURROGATE_PAIR):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self.read(_CODE_POINT) or (self.read(_LONG_CODE_POINT) if self.is_unicode else None):
            code = int("".join(match.groups("")), 16)
            if code > sys.maxunicode:
                raise self.malformed("a code point past U+10FFFF")
            return code
        if match := self.read(_CONTROL_LETTER):
            return ord(match[1]) % 32
        escaped = self.next_character()
        if escaped in _CLASS_ESCAPES and self.is_unicode:
            characters = _unicode_class(escaped)
            self.effort.spend(len(characters))
            return characters
        if escaped in _CLASS_ESCAPES:
            return _CLASS_ESCAPES[escaped]
        if escaped in _CONTROL_ESCAPES:
            return _CONTROL_ESCAPES[escaped]
        if escaped.isascii() and escaped.isalnum():
            raise self.malformed(f"the unknown escape \\{escaped}")
        return ord(escaped)

    def unicode_property(self, name: str, negated: bool) -> Characters:
        if name not in self.properties:
            self.properties.add(name)
            self.effort.spend(_PROPERTY_COST)
        characters = with_property(name)
        if characters is None:
            raise self.malformed(f"the unknown property {name}")
        self.effort.spend(8 * len(characters))
        return all_but(characters) if negated else characters


def _without_anchors(nodes: list[Node], may_have_any: bool) -> list[Node]:
    """Those at the very ends of a terminal say nothing new."""
    if may_have_any and nodes[:1] == [Anchor.START]:
        nodes = nodes[1:]
    if may_have_any and nodes[-1:] == [Anchor.END]:
        nodes = nodes[:-1]
    if any(isinstance(node, Anchor) for node in nodes):
        raise UnsupportedPattern("it has an anchor inside")
    return nodes


@cache
def _unicode_class(letter: str) -> Characters:
    characters = with_property(*_UNICODE_CLASSES[letter.lower()]) or ()
    return all_but(characters) if letter.isupper() else characters


def _as_set(character: int | Characters) -> Characters:
    if not isinstance(character, int):
        return character
    return () if 0xD800 <= character <= 0xDFFF else ((character, character),)
