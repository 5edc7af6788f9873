"""Seeded random walks through the real masks, and small helpers for asking a matcher questions."""

import json
import random
import re
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from maskdecode.formats import written_name
from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.stepper import snapshot_of
from maskdecode.runtime.budget.token_budget import OPENING_EFFORT
from maskdecode.schema.shapes import Array, Object

MAX_RANDOM_STEPS = 600
"""Where a schema branches recursively, random steps open objects faster than they close them."""

MAX_CLOSING_STEPS = 20_000

MAX_EXPLORING = 180
"""A member takes three tokens or more, so a walk stays under the 64 undeclared keys that a mask remembers."""

AWKWARD_TEXT = (
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "\n</parameter"),
    *('\\"', "\\\\", "\\n", "\\u00e9", "\\u0061", "\\ud83d\\ude00", "é", "天", "😀"),
    *("</parameter>\n<", "<arg_key>", "</arg", '<|"|', "\\'", "\\xe9", "\n  "),
    *("true", "null", "None", "False", "-0.5", "12", "1e-7", "[]", '{"a": 1}'),
)

_TOKENS = weakref.WeakKeyDictionary()  # by vocabulary
_PATTERN_WORDS = weakref.WeakKeyDictionary()  # by guide


def mask_row(matcher, vocab_size: int) -> np.ndarray:
    row = np.empty(-(-vocab_size // 32), np.int32)
    matcher.fill(row)
    return row


def legal_tokens(matcher) -> list[int]:
    """The ids that the matcher's mask allows now, in order."""
    row = mask_row(matcher, matcher.engine.vocab_size)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def encode(guide, text_or_pieces: str | list[str]) -> list[int]:
    """The tokenizer's own spelling of a turn, or of each of its pieces."""
    pieces = [text_or_pieces] if isinstance(text_or_pieces, str) else text_or_pieces
    tags = (*guide.engine.codec.format.tags, "<think>", "</think>")
    return [token for piece in pieces for token in guide.engine.codec.vocabulary.encode(piece, tags)]


def accepts(guide, choice, text_or_pieces: str | list[str]) -> bool:
    """Whether the mask lets this whole turn through, and then the end token."""
    matcher = guide.matcher(choice)
    for token in [*encode(guide, text_or_pieces), guide.eos_token_ids[0]]:
        legal = _is_set(mask_row(matcher, guide.vocab_size), token)
        assert matcher.accept(token) == legal, f"fill and accept disagree on token {token}"
        if not legal:
            return False
    return True


def spell(guide, ids) -> bytes:
    return b"".join(guide.engine.codec.vocabulary.spellings[token] for token in ids)


def random_walk(guide, choice, rng: random.Random) -> list[int]:
    """A whole turn, end token included. Fails on a dead end, or if `accept` refuses a legal token."""
    return list(walk(guide, guide.matcher(choice), rng))


def walk(guide, matcher, rng: random.Random) -> Iterator[int]:
    """Yield each token of a walk just before `matcher` accepts it.

    It explores for a random number of steps, and then leans towards whatever closes something. If that does
    not end the turn, it takes a planned route through the masks.
    """
    walker = _Walker(guide, matcher, rng)
    exploring = min(int(rng.expovariate(1 / 60)), MAX_EXPLORING)
    ids, route = [], None
    while not matcher.finished:
        row = mask_row(matcher, guide.vocab_size)
        assert row.any(), f"dead end after {spell(guide, ids)!r}"
        # Markup is long and has few choices, so it does not use up the time for exploring.
        exploring -= matcher.part not in ("markup", "name")
        if len(ids) < MAX_RANDOM_STEPS:
            token = walker.choose(row, hurry=exploring < 0)
        else:
            route = route or Routes(matcher.engine, matcher.position).find(
                snapshot_of(matcher.position.state), MAX_CLOSING_STEPS, OPENING_EFFORT
            )
            assert route and _is_set(row, route.token), f"no way to end {spell(guide, ids)[:2000]!r}"
            token, route = route.token, route.rest
        yield token
        assert matcher.accept(token), f"accept refuses legal token {token} after {spell(guide, ids)!r}"
        ids.append(token)


def _is_set(row: np.ndarray, token: int) -> bool:
    return bool(int(row[token >> 5]) >> (token & 31) & 1)


def _demanded_keys(root) -> list[str]:
    """The keys that open objects under `root` demand. The mask does not lead to them: any key is legal."""
    keys, seen, values = set(), set(), [root]
    while values:
        for shape in set(values.pop().shapes) - seen:
            seen.add(shape)
            if isinstance(shape, Array):
                values += [*shape.prefix, shape.rest]
            elif isinstance(shape, Object):
                values += [*shape.properties.values(), *shape.extras.values()]
                if shape.extras:
                    keys.update(shape.required, *shape.dependents.values())
    return sorted(keys)


class _Tokens:
    """A vocabulary's tokens, grouped the ways that a walk picks them."""

    def __init__(self, spellings: list[bytes]) -> None:
        self.spelled = defaultdict(list)
        for token, spelling in enumerate(spellings):
            self.spelled[spelling].append(token)
        self.ascii = self._matching(spellings, rb"\A[\n -~]\Z")
        self.structural = self._matching(spellings, rb'["\\{}\[\]<>,:]')

    @staticmethod
    def _matching(spellings: list[bytes], pattern: bytes) -> np.ndarray:
        search = re.compile(pattern).search
        return np.array([token for token, spelling in enumerate(spellings) if search(spelling)], np.int64)

    @classmethod
    def of(cls, vocabulary) -> "_Tokens":
        if vocabulary not in _TOKENS:
            _TOKENS[vocabulary] = cls(vocabulary.spellings)
        return _TOKENS[vocabulary]


class _Walker:
    def __init__(self, guide, matcher, rng: random.Random) -> None:
        self.guide, self.matcher, self.rng = guide, matcher, rng
        self.tokens = _Tokens.of(guide.engine.codec.vocabulary)
        self.phrase = b""  # what the next tokens spell, for as long as the mask lets them
        self.written = b""
        self.demanded = None  # within arguments: the keys that their open objects may demand

    def choose(self, row: np.ndarray, hurry: bool) -> int:
        if self.matcher.part != "arguments":
            self.demanded = None
        elif self.demanded is None:
            self.demanded = _demanded_keys(self.guide.engine.program.fragments[self._latest_tool()].root)
        token = self._pick(row, hurry)
        self.written += spell(self.guide, [token])
        return token

    def _pick(self, row: np.ndarray, hurry: bool) -> int:
        rng = self.rng
        ends = [token for token in self.guide.eos_token_ids if _is_set(row, token)]
        if not self._tokens_that_start(self.phrase, row):
            if ends and rng.random() < (0.8 if hurry else 0.03):
                return rng.choice(ends)
            self.phrase = self._next_phrase(row, hurry).encode()
        if options := self._tokens_that_start(self.phrase, row):
            token = rng.choice(options)
            self.phrase = self.phrase[len(self.guide.engine.codec.vocabulary.spellings[token]) :]
            return token
        self.phrase = b""
        roll = rng.random()
        if roll < 0.7:
            group = self.tokens.ascii if roll < 0.5 else self.tokens.structural
            legal = group[row[group >> 5] >> (group & 31) & 1 == 1]
            if len(legal):
                return int(rng.choice(legal))
        words = np.flatnonzero(row)
        first = 32 * int(words[rng.randrange(len(words))])
        return rng.choice([token for token in range(first, first + 32) if _is_set(row, token)])

    def _next_phrase(self, row: np.ndarray, hurry: bool) -> str:
        """Random tokens would hardly ever spell a tag, or the text that an unanchored pattern asks for."""
        rng, format, part = self.rng, self.guide.engine.codec.format, self.matcher.part
        if not self.written and rng.random() < 0.5:
            return rng.choice(["<think>", format.opening])
        if self.demanded and rng.random() < (0.95 if hurry else 0.2) and (key := self._rest_of_a_key()):
            return key
        if rng.random() < (0.7 if hurry else 0.15):
            if part == "thinking":
                return "</think>"
            if part == "text":
                return format.opening
            if (xml := format.xml) and self._fits(xml.value_close):
                return xml.value_close + (xml.end if hurry else "")
            if xml and (closer := next(filter(self._fits, [xml.end + format.tail, xml.key_close]), None)):
                return closer
            if (keywords := format.keywords) and not keywords.escaped and self._fits(keywords.quote):
                return keywords.quote
            if keywords and (signs := [*filter(self._fits, [keywords.assign, *"'\""])]):
                return rng.choice(signs)
            brackets = [bracket for bracket in "}])" if self._tokens_that_start(bracket.encode(), row)]
            if hurry and len(brackets) == 1:  # both are legal only inside a string
                return brackets[0]
            return '"'
        if hurry:
            return rng.choice(self._words_of_patterns()) if rng.random() < 0.4 else ""
        return rng.choice(AWKWARD_TEXT) if rng.random() < 0.15 else ""

    def _latest_tool(self) -> str:
        middle = self.guide.engine.codec.format.middle

        def end_and_length(name: str) -> tuple[int, int]:
            spelling = (written_name(name, middle) + middle[:1]).encode()
            found = self.written.rfind(spelling)
            return (found + len(spelling) if found >= 0 else -1), len(spelling)

        return max(self.guide.engine.program.fragments, key=end_and_length)

    def _rest_of_a_key(self) -> str | None:
        """Where a key begins, what completes a demanded one that the object still lacks."""
        xml, keys = self.guide.engine.codec.format.xml, self.rng.sample(self.demanded, len(self.demanded))
        rests = []
        if (keywords := self.guide.engine.codec.format.keywords) and re.search(
            rb"[({,] ?\Z", self.written[-2:]
        ):
            rests = [key + keywords.assign for key in keys]
        elif start := re.search(rb'[{,] ?("?)\Z', self.written[-3:]):
            rests = [json.dumps(key, ensure_ascii=False)[len(start[1]) :] + ":" for key in keys]
        elif xml and (start := re.search(rb"(?:\A|>\s*)(<[^>]*|)\Z", self.written)):
            tags = ((xml.key_open + key + xml.key_close).encode() for key in keys)
            rests = [tag[len(start[1]) :].decode(errors="ignore") for tag in tags if tag.startswith(start[1])]
        return next(filter(self._fits, rests), None)

    def _fits(self, text: str) -> bool:
        trial = self.matcher.fork()
        return all(trial.accept(token) for token in encode(self.guide, text))

    def _tokens_that_start(self, phrase: bytes, row: np.ndarray) -> list[int]:
        prefixes = (phrase[:size] for size in range(1, len(phrase) + 1))
        return [
            token for one in prefixes for token in self.tokens.spelled.get(one, ()) if _is_set(row, token)
        ]

    def _words_of_patterns(self) -> list[str]:
        if self.guide not in _PATTERN_WORDS:
            schemas = json.dumps([tool.parameters for tool in self.guide.tools])
            patterns = map(json.loads, re.findall(r'"pattern": ("(?:[^"\\]|\\.)*")', schemas))
            runs = re.findall(r"(?:\\\W|[^\\^$.|?*+()\[\]{}\n])+", "\n".join(patterns))
            _PATTERN_WORDS[self.guide] = ["", *sorted({run.replace("\\", "") for run in runs})]
        return _PATTERN_WORDS[self.guide]
