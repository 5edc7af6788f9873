"""A slow, plain-Python definition of the mask, to hold the kernels against.

It shares nothing with maskdecode but the vocabulary's bytes. It is a grammar, run by keeping every stack
that the bytes so far allow; a token is legal if some stack is left after its bytes.
"""

import json
import string
from bisect import bisect_left
from functools import cache
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from oracle_values import SPACE, Schema, advance, arguments

END = 256
THINK, UNTHINK = b"<think>", b"</think>"


class Wire(NamedTuple):
    """Calls are `opening first (between next)* closing`, where a call is `NAME middle ARGUMENTS tail`."""

    opening: str
    first: str
    middle: str
    tail: str
    between: str | None
    closing: str
    tags: tuple[str, ...]


# As the chat templates write them. A space is optional, and "#" is a letter or a digit.
WIRES = {
    "hermes": Wire(
        "<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>",
        '\n<tool_call>\n{"name": "', "", ("<tool_call>", "</tool_call>"),
    ),
    "qwen-xml": Wire(
        "<tool_call>", "\n<function=", ">\n", "\n</tool_call>",
        "\n<tool_call>\n<function=", "", ("<tool_call>", "</tool_call>"),
    ),
    "mistral": Wire(
        "[TOOL_CALLS]", '[{"name": "', '", "arguments": ', ', "id": "#########"}',
        ', {"name": "', "]", ("[TOOL_CALLS]",),
    ),
    "mistral-v13": Wire("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]", "", ("[TOOL_CALLS]", "[ARGS]")),
    "llama3": Wire('{"name":', ' "', '", "parameters": ', "}", None, "", ()),
}  # fmt: skip


def markup(text):
    special = {" ": SPACE, "#": frozenset((string.ascii_letters + string.digits).encode())}
    return tuple(special.get(character, ord(character)) for character in text)


def padding(symbol, byte, most):
    """Up to `most` of `byte`, which are never left for what follows."""
    yield (byte, (padding, byte, most - 1)) if symbol == byte and most else ()


def unfinished_tag(text, tags):
    """The longest end of `text` that begins one of `tags`."""
    ends = (text[at:] for at in range(len(text)))
    return next((end for end in ends if any(tag.startswith(end) for tag in tags)), b"")


class Grammar:
    """The turns that one choice allows."""

    def __init__(self, schemas, format, vocabulary, mode, max_calls, max_thinking):
        self.schemas = schemas if mode != "none" else {}
        self.wire, self.xml = WIRES[format], format == "qwen-xml"
        self.vocabulary, self.mode, self.max_thinking = vocabulary, mode, max_thinking
        self.max_calls = 1 if self.wire.between is None else max_calls
        self.opening = self.wire.opening.encode()
        self.opens_anywhere = format != "llama3"
        self.tags = [self.opening] * self.opens_anywhere + [THINK, UNTHINK] * vocabulary.thinks

    def turn(self, symbol):
        space = (padding, ord(" "), int(self.vocabulary.adds_space))
        yield (space, (self.body,))
        if self.vocabulary.thinks and self.max_thinking != 0:
            yield (space, *THINK, (self.thinking, b""), (padding, ord("\n"), 2), (self.body,))

    def thinking(self, symbol, recent):
        if symbol != END:
            recent = unfinished_tag(recent + bytes([symbol]), self.tags)
            if recent == UNTHINK:
                yield (symbol,)
            elif recent not in self.tags:
                yield (symbol, (self.thinking, recent))

    def body(self, symbol):
        if self.mode in ("required", "specified"):
            yield (*self.opening, (self.calls,))
        else:
            yield ((self.text, b"", None if self.opens_anywhere else b""),)

    def text(self, symbol, recent, whole):
        """`whole` is all of the text, for as long as it may be an opening that counts only at the start."""
        if symbol == END:
            yield (END,)
            return
        recent = unfinished_tag(recent + bytes([symbol]), self.tags)
        if whole is not None:
            whole += bytes([symbol])
            whole = whole if self.opening.startswith(whole) else None
        if self.opening in (recent, whole):
            if self.schemas:
                yield (symbol, (self.calls,))
        elif recent not in self.tags:
            yield (symbol, (self.text, recent, whole))

    def calls(self, symbol):
        space = " " * (self.vocabulary.adds_space and not self.wire.first.startswith(" "))
        yield (*markup(space + self.wire.first), (self.call, self.max_calls))

    def call(self, symbol, left):
        for name, schema in self.schemas.items():
            written = json.dumps(name, ensure_ascii=False)[1:-1] if self.wire.middle[0] == '"' else name
            middle, tail = markup(self.wire.middle), markup(self.wire.tail)
            after = (self.after_call, left and left - 1)
            yield (*written.encode(), *middle, (arguments, schema, self.xml), *tail, after)

    def after_call(self, symbol, left):
        yield (*markup(self.wire.closing), END)
        if left != 0:
            space = " " * (self.vocabulary.adds_space and self.wire.between == self.wire.opening)
            yield (*markup(self.wire.between + space), (self.call, left))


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
        spellings, ids, shared = sorted_tokens(self.vocabulary, self.grammar.wire.tags, self.end_ids)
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
