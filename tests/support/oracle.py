"""A slow, plain-Python definition of the mask, to hold the kernels against.

It shares nothing with maskdecode but the vocabulary's bytes. It is a grammar, run by keeping every stack
that the bytes so far allow; a token is legal if some stack is left after its bytes.
"""

import json
import string
from bisect import bisect_left
from functools import cache
from os.path import commonprefix

import numpy as np

from support.oracle_formats import ORACLE_FORMATS
from support.oracle_values import GAP, SPACE, Schema, advance, arguments, repeated, unfinished_tag

END = 256
THINK, UNTHINK = b"<think>", b"</think>"

ALPHANUMERIC = frozenset((string.ascii_letters + string.digits).encode())
IN_WORDS = ALPHANUMERIC | {*b"_-./", *range(0x80, 0x100)}
BLANKS = (repeated, frozenset(b" \n"))


@cache
def markup(text, gap=GAP):
    special = {"~": [gap], "·": [SPACE], "#": [ALPHANUMERIC], "…": [IN_WORDS, (repeated, IN_WORDS)], "^": []}
    return tuple(symbol for character in text for symbol in special.get(character, character.encode()))


class Grammar:
    """The turns that one choice allows."""

    def __init__(self, schemas, format, vocabulary, mode, max_calls, max_thinking):
        self.schemas, self.format = schemas if mode != "none" else {}, ORACLE_FORMATS[format]
        self.must_call, self.max_thinking = mode in ("required", "specified"), max_thinking
        self.max_calls = 1 if self.format.between is None else max_calls
        self.thinks, self.adds_space = "<think>" in vocabulary.markers, vocabulary.adds_space
        opening, rest = self.format.openings[0]
        self.is_tagged = not opening.startswith("^")
        self.before_name = "·" if self.adds_space and not rest else ""
        self.not_in_thought = (THINK, UNTHINK, *[opening.encode()] * self.is_tagged)

        # Each with the markup that follows it, or None if it is masked.
        self.watched = [(text, None) for text in (*self.format.tags, *self.format.never)]
        self.watched += [("<think>", None), ("</think>", None)] * self.thinks
        self.watched += [(text, rest if self.schemas else None) for text, rest in self.format.openings]
        self.anywhere = frozenset(
            (markup(text, BLANKS), rest) for text, rest in self.watched if text[0] != "^"
        )

    def turn(self, symbol):
        yield ((self.body, self.is_tagged),)
        if self.thinks and self.max_thinking != 0:
            yield (GAP if self.must_call else BLANKS, *THINK, (self.thinking, b""), (self.body, True))

    def thinking(self, symbol, recent):
        if symbol != END:
            recent = unfinished_tag(recent + bytes([symbol]), self.not_in_thought)
            if recent == UNTHINK:
                yield (symbol,)
            elif recent not in self.not_in_thought:
                yield (symbol, (self.thinking, recent))

    def body(self, symbol, may_be_indented):
        if self.must_call:
            indent = "~" if may_be_indented else "·" * self.adds_space
            for opening, rest in self.format.openings:
                yield (*markup(indent + opening + rest + self.before_name), (self.call, self.max_calls))
            return
        indent = (BLANKS,) if may_be_indented else ((repeated, frozenset(b" ")),) * self.adds_space
        begun = (((*indent, *markup(text, BLANKS)), rest) for text, rest in self.watched if text[0] == "^")
        yield ((self.text, frozenset(begun)),)

    def text(self, symbol, begun):
        """`begun`: what is left of each watched text that has begun."""
        if symbol == END:
            yield (END,)
            return
        begun = frozenset(
            (left, rest) for stack, rest in begun | self.anywhere for left in advance(stack, symbol)
        )
        complete = [rest for left, rest in begun if not left]
        if not complete:
            yield (symbol, (self.text, begun))
        for rest in complete:
            if rest is not None:
                yield (symbol, *markup(rest + self.before_name), (self.call, self.max_calls))

    def call(self, symbol, left):
        format = self.format
        for name, schema in self.schemas.items():
            written = json.dumps(name, ensure_ascii=False)[1:-1] if format.middle.startswith('"') else name
            after = (*markup(format.tail), (self.after_call, left and left - 1))
            yield (*written.encode(), *markup(format.middle), (arguments, schema, format.syntax), *after)

    def after_call(self, symbol, left):
        yield (*markup(self.format.closing), END)
        if left != 0:
            yield (*markup(self.format.between + self.before_name), (self.call, left))


class State(dict):
    """A set of stacks. As a dict, it remembers the state that follows each symbol: None if it is refused."""

    def __init__(self, stacks, known):
        self.stacks, self.known, self.mask = stacks, known, None

    @staticmethod
    def of(stacks, known):
        if stacks and stacks not in known:
            known[stacks] = State(stacks, known)
        return known.get(stacks)

    def __missing__(self, symbol):
        stacks = frozenset(left for stack in self.stacks for left in advance(stack, symbol))
        self[symbol] = State.of(stacks, self.known)
        return self[symbol]


@cache
def sorted_tokens(vocabulary, tags, end_ids):
    """Spellings in order, their ids, and how many bytes each shares with the one before."""
    readable = {tag.encode() for tag in tags} | {THINK, UNTHINK}
    tokens = sorted(
        (spelling, token)
        for token, spelling in enumerate(vocabulary.spellings)
        if spelling and token not in end_ids and (token not in vocabulary.control or spelling in readable)
    )
    spellings = [spelling for spelling, _ in tokens]
    shared = [len(commonprefix(pair)) for pair in zip([b"", *spellings], spellings, strict=False)]  # noqa: RUF071
    return spellings, [token for _, token in tokens], shared


class Oracle:
    """What a matcher must allow. `tools` maps the names that the choice allows to their schemas."""

    def __init__(
        self, tools, vocabulary, *, format, mode, end_ids, width, max_calls=None, max_thinking=None, **reading
    ):
        schemas = {name: Schema(parameters, **reading) for name, parameters in tools.items()}
        self.grammar = Grammar(schemas, format, vocabulary, mode, max_calls, max_thinking)
        self.vocabulary, self.end_ids, self.width = vocabulary, tuple(end_ids), width
        self.known = {}
        self.restart()

    def restart(self):
        self.state = State.of(frozenset({((self.grammar.turn,),)}), self.known)
        self.finished = False
        self.thought = -1  # tokens since the one that opened the think block

    def accept(self, token):
        if token in self.end_ids:
            self.finished = True
            return
        for byte in self.vocabulary.spellings[token]:
            self.state = self.state[byte]
        for head, *rest in self.state.stacks:
            if isinstance(head, tuple) and head[0] == self.grammar.thinking:
                self.thought += 1
                if self.thought == self.grammar.max_thinking:
                    closing = UNTHINK.removeprefix(head[1])
                    self.state = State.of(frozenset({(*closing, *rest)}), self.known)

    def mask(self):
        """A bool for each id."""
        legal = np.zeros(self.width, bool)
        if not self.finished:
            if self.state.mask is None:
                legal[self._legal_spellings()] = True
                self.state.mask = np.packbits(legal)
            legal = np.unpackbits(self.state.mask, count=self.width).astype(bool)
        legal[list(self.end_ids)] = self.finished or self.state[END] is not None
        return legal

    def _legal_spellings(self):
        """Try every token, but read a prefix that neighbours share, or that is refused, only once."""
        spellings, ids, shared = sorted_tokens(self.vocabulary, self.grammar.format.tags, self.end_ids)
        legal, path, at = [], [self.state], 0
        while at < len(spellings):
            del path[shared[at] + 1 :]
            for byte in spellings[at][shared[at] :]:
                if (state := path[-1][byte]) is None:
                    refused = spellings[at][: len(path)]
                    at = bisect_left(spellings, refused + b"\xff" * 64, at + 1)
                    break
                path.append(state)
            else:
                legal.append(ids[at])
                at += 1
        return legal
