"""Grammars in OpenAI's dialect of Lark, and in llama.cpp's GBNF, as a tree for each rule.

There is no lexer: a terminal is a rule like any other, and a text fits if any cut into terminals does.
"""

import re
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from maskdecode.automata.character_sets import all_but, from_ranges, in_any_case
from maskdecode.automata.dfa import SCALAR_RANGES, Effort
from maskdecode.automata.regex_syntax import (
    MAX_GROUP_DEPTH,
    SHORT_QUANTIFIERS,
    Alternatives,
    Node,
    OneOf,
    Reference,
    Repeat,
    UnsupportedPattern,
    parse_terminal,
)

START = ""  # the rule of the whole text, under a name that no grammar can give


class GrammarError(Exception):
    """A grammar is malformed, or uses what is not supported. The message says what, and on which line."""


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COUNTS = r"\{ *(?:[0-9]{1,9} *(?:, *[0-9]{0,9} *)?|, *[0-9]{1,9} *)\}"
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "b": "\b"} | {sign: sign for sign in "\\\"'/[]^-"}
_CLASS_MEMBER = re.compile(rf"(?s)({_ESCAPE}|.)(?:-({_ESCAPE}|.))?")
_NOTHING = Alternatives([[]])

_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INT}",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_INT})",
    "ESCAPED_STRING": _STRING,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


def parse_grammar(syntax: str, definition: str, effort: Effort) -> dict[str, Node]:
    """The rules by name, START among them. Each that is referred to is there."""
    return (_Lark if syntax == "lark" else _Gbnf)(definition, effort).read()


class _Reader(ABC):
    """What the two notations share: rules of alternatives, sequences, groups and counts."""

    tokens: re.Pattern[str]
    start: str
    atoms: tuple[str, ...]  # the kinds of token that begin one

    def __init__(self, definition: str, effort: Effort) -> None:
        self._effort = effort
        self._rules: dict[str, Node] = {}
        self._mentions: list[_Token] = []
        self._ahead = self._tokenized(definition)[::-1]

    def read(self) -> dict[str, Node]:
        while self._next.kind != "end":
            self._statement()
        for mention in self._mentions:
            if mention.text not in self._rules:
                raise _error(mention, f"{mention.text!r:.60} is not defined")
        if self.start not in self._rules:
            raise GrammarError(f"line 1: the grammar needs a rule named {self.start!r}, where a text begins")
        return self._rules | {START: Reference(self.start)}

    @abstractmethod
    def _statement(self) -> None: ...

    @abstractmethod
    def _terminal(self, token: _Token) -> Node: ...

    def _tokenized(self, definition: str) -> list[_Token]:
        tokens, line = [], 1
        for match in self.tokens.finditer(definition):
            text, kind = match[0], str(match.lastgroup)
            token = _Token(text.strip() if kind == "sign" else kind, text, line)
            if kind == "unclosed":
                raise _error(token, f"{text!r} is never closed")
            if kind != "space":
                tokens.append(token)
            line += text.count("\n")
        return [*tokens, _Token("end", "", tokens[-1].line if tokens else 1)]

    @property
    def _next(self) -> _Token:
        return self._ahead[-1]

    def _take(self, *kinds: str) -> _Token | None:
        return self._ahead.pop() if self._ahead[-1].kind in kinds else None

    def _expect(self, kind: str, what: str) -> _Token:
        if token := self._take(kind):
            return token
        found = "the end" if self._next.kind == "end" else f"{self._next.text.strip(' ')!r:.60}"
        raise _error(self._next, f"expected {what}, and found {found}")

    def _define(self, name: _Token, body: Node) -> None:
        if name.text in self._rules:
            raise _error(name, f"{name.text!r:.60} is defined twice")
        self._rules[name.text] = body

    def _alternatives(self, depth: int) -> Node:
        if depth > MAX_GROUP_DEPTH:
            raise _error(self._next, f"groups nest more than {MAX_GROUP_DEPTH} deep")
        sequences = [self._sequence(depth)]
        while self._take("|"):
            sequences.append(self._sequence(depth))
        return Alternatives(sequences)

    def _sequence(self, depth: int) -> list[Node]:
        nodes = []
        while token := self._take(*self.atoms):
            nodes.append(self._counted(self._atom(token, depth)))
        return [node for node in nodes if node is not _NOTHING]

    def _atom(self, token: _Token, depth: int) -> Node:
        if token.kind == "name":
            self._mentions.append(token)
            return Reference(token.text)
        if token.kind not in ("(", "["):
            return self._terminal(token)
        body = self._alternatives(depth + 1)
        if self._next.kind in ("end", "newline", "head"):
            raise _error(token, f"{token.text!r} is never closed")
        closer = ")" if token.kind == "(" else "]"
        self._expect(closer, repr(closer))
        return body if token.kind == "(" else Repeat(body, 0, 1)

    def _counted(self, body: Node) -> Node:
        if sign := self._take(*SHORT_QUANTIFIERS):
            return Repeat(body, *SHORT_QUANTIFIERS[sign.kind])
        if not (counts := self._take("counts")):
            return body
        first, is_range, last = counts.text.strip("~{} ").replace("..", ",").partition(",")
        fewest = int(first.strip() or 0)
        most = int(last) if last else None if is_range else fewest
        if most is not None and most < fewest:
            raise _error(counts, f"the counts in {counts.text} are out of order")
        return Repeat(body, fewest, most)


class _Lark(_Reader):
    tokens = re.compile(
        rf"""(?P<space>[ \t\r]+|(?://|\#).*)
        |(?P<newline>\n)
        |(?P<name>[A-Za-z_](?:\w|-(?!>))*)
        |(?P<string>{_STRING}(?:i\b)?)
        |(?P<regex>/(?:[^/\\\n]|\\.)+/[imslux]*)
        |(?P<counts>~[ ]*[0-9]{{1,9}}(?:[ ]*\.\.[ ]*[0-9]{{1,9}})?(?![0-9])|{_COUNTS.replace(" ", "[ ]")})
        |(?P<directive>%\w+)
        |(?P<unclosed>["/])
        |(?P<sign>->|\.\.|.)""",
        re.VERBOSE,
    )
    start = "start"
    atoms = ("name", "string", "regex", "(", "[")

    def __init__(self, definition: str, effort: Effort) -> None:
        super().__init__(definition, effort)
        self._ignored: list[Node] = []
        self._gap = Alternatives([[]])  # what may stand before each terminal of a rule; known only at the end
        self._in_rule = False
        self._ignores = any(token.text == "%ignore" for token in self._ahead)

    def read(self) -> dict[str, Node]:
        rules = super().read()
        if self._ignored:
            self._gap.sequences = [[Repeat(Alternatives([[each] for each in self._ignored]), 0, None)]]
            rules[START] = Alternatives([[rules[START], self._gap]])
        return rules

    def _tokenized(self, definition: str) -> list[_Token]:
        """A line that starts with a bar goes on from the one before."""
        tokens: list[_Token] = []
        for token in super()._tokenized(definition):
            while token.kind == "|" and tokens and tokens[-1].kind == "newline":
                tokens.pop()
            tokens.append(token)
        return tokens

    def _statement(self) -> None:
        self._in_rule = False
        if self._take("newline"):
            return
        if not (directive := self._take("directive")):
            self._rule()
        elif directive.text == "%import":
            self._import()
        elif directive.text == "%ignore":
            self._ignored.append(self._alternatives(depth=0))
        else:
            raise _unsupported(directive, f"{directive.text:.60}")
        if self._next.kind != "end":
            self._refuse_extensions()
            self._expect("newline", "the end of the line")

    def _rule(self) -> None:
        self._take("!")  # these two only shape Lark's trees
        self._take("?")
        name = self._expect("name", "a rule's name")
        self._refuse_extensions()
        self._expect(":", "':'")
        self._in_rule = not _names_terminal(name)
        self._define(name, self._alternatives(depth=0))

    def _refuse_extensions(self) -> None:
        token = self._next
        names = {".": "a priority", "{": "a template", "[": "an attribute", "<": "a special token"}
        if token.kind in names or token.kind == "directive":
            raise _unsupported(token, names.get(token.kind, f"{token.text:.60}"))

    def _import(self) -> None:
        module = self._expect("name", "'common'")
        if module.text != "common":
            raise _unsupported(module, "an import from anywhere but 'common'")
        if self._take("("):
            names = [self._expect("name", "a name")]
            while self._take(","):
                names.append(self._expect("name", "a name"))
            self._expect(")", "')'")
            aliases = names
        else:
            self._expect(".", "'.'")
            names = [self._expect("name", "a name")]
            aliases = [self._expect("name", "a name")] if self._take("->") else names
        for name, alias in zip(names, aliases, strict=True):
            if name.text not in _COMMON:
                raise _error(name, f"common has no {name.text!r:.60}")
            terminal = parse_terminal(_COMMON[name.text], "", self._effort)
            if self._rules.get(alias.text) != terminal:
                self._define(alias, terminal)

    def _sequence(self, depth: int) -> list[Node]:
        nodes = super()._sequence(depth)
        if self._take("->"):
            self._expect("name", "an alias")
        return nodes

    def _atom(self, token: _Token, depth: int) -> Node:
        node = super()._atom(token, depth)
        is_terminal = token.kind in ("string", "regex") or (token.kind == "name" and _names_terminal(token))
        return Alternatives([[self._gap, node]]) if is_terminal and self._in_rule and self._ignores else node

    def _terminal(self, token: _Token) -> Node:
        body, _, flags = token.text[1:].rpartition(token.text[0])
        if token.kind == "regex":
            try:
                return parse_terminal(body, flags, self._effort)
            except UnsupportedPattern as reason:
                raise _error(token, f"{token.text!r:.60} is not supported, since {reason}") from None
        text = _unescaped(body, token, keeps_unknown=True)
        if not self._take(".."):
            return _literal(text, any_case=bool(flags))
        last = _unescaped(self._expect("string", "a string").text[1:-1], token)
        return OneOf(from_ranges([_range(text, last, token)]))


class _Gbnf(_Reader):
    tokens = re.compile(
        rf"""(?P<space>\s+|\#.*)
        |(?P<head>[\w-]+(?=\s*::=))
        |(?P<name>[\w-]+)
        |(?P<string>{_STRING})
        |(?P<characters>\[(?:[^\]\\\n]|\\.)*\])
        |(?P<counts>{_COUNTS.replace(" ", "[ ]")})
        |(?P<unclosed>["\[])
        |(?P<sign>::=|.)""",
        re.VERBOSE,
    )
    start = "root"
    atoms = ("name", "string", "characters", ".", "(")

    def _statement(self) -> None:
        if self._next.kind in ("<", "!"):
            raise _unsupported(self._next, "a token in angle brackets")
        name = self._expect("head", "a rule's name and '::='")
        self._take("::=")
        self._define(name, self._alternatives(depth=0))

    def _terminal(self, token: _Token) -> Node:
        if token.kind == ".":
            return OneOf(SCALAR_RANGES)
        body = token.text[1:-1]
        if token.kind == "string":
            return _literal(_unescaped(body, token))
        characters = from_ranges(
            _range(_unescaped(first, token), _unescaped(last or first, token), token)
            for first, last in _CLASS_MEMBER.findall(body.removeprefix("^"))
        )
        return OneOf(all_but(characters) if body.startswith("^") else characters)


def _names_terminal(name: _Token) -> bool:
    return name.text.lstrip("_")[:1].isupper()


def _literal(text: str, any_case: bool = False) -> Node:
    # Escapes may have spelled a character as a pair of surrogates.
    joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    sets = [() if 0xD800 <= code <= 0xDFFF else ((code, code),) for code in map(ord, joined)]
    nodes: list[Node] = [OneOf(in_any_case(each) if any_case else each) for each in sets]
    return Alternatives([nodes]) if nodes else _NOTHING


def _range(first: str, last: str, token: _Token) -> tuple[int, int]:
    if len(first) != 1 or len(last) != 1 or last < first:
        raise _error(token, f"{first!r:.60} to {last!r:.60} is no range of characters")
    return ord(first), ord(last)


def _unescaped(text: str, token: _Token, *, keeps_unknown: bool = False) -> str:
    def character(escape: re.Match[str]) -> str:
        letter, digits = escape[0][1], escape[0][2:]
        if digits and int(digits, 16) <= sys.maxunicode:
            return chr(int(digits, 16))
        if letter in "xuU" or not (keeps_unknown or letter in _ESCAPED):
            raise _error(token, f"{escape[0]!r} is no escape")
        return escape[0] if keeps_unknown and letter in "[]^-" else _ESCAPED.get(letter, escape[0])

    return re.sub(_ESCAPE, character, text) if "\\" in text else text


def _error(token: _Token, problem: str) -> GrammarError:
    return GrammarError(f"line {token.line}: {problem}")


def _unsupported(token: _Token, construct: str) -> GrammarError:
    return _error(token, f"{construct} is not supported")
