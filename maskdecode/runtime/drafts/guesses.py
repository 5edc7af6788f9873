"""What a call is likely to hold, judged by the context and the calls before it. No format is known here."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from maskdecode.compiler.program import Program
from maskdecode.runtime.drafts.evidence import Evidence, Mention, words_in
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text

MOST_LISTED = 2_000
"""Of a longer list of values, only these many are searched for in the request."""

LONGEST_PHRASE = 40
"""A longer string is not looked for among the request's words, but as a copy."""

_WORDS = re.compile(r"[\w ,.'~/@-]+")
_REST_OF_WORD = re.compile(r"[\w~/@-]*(?:[.:][\w~/@-]+)*")
_REST_OF_NAME = re.compile(r"(?: (?:of |the )*[A-Z0-9]\w*)*")
_REST_OF_CLAUSE = re.compile(r"[^.,?!\n]*")

Steps = tuple[str | int, ...]
"""The keys and indices that lead to a value."""


class Scalar(NamedTuple):
    """A key's or an item's value."""

    call: int
    steps: Steps
    text: str


class Guess(NamedTuple):
    text: str
    basis: str  # guesses on one basis hold about equally often


COPY = Guess("", "copy")
"""Stands for what follows the same text in the context, which only the writer can find and spell."""


@dataclass
class Written:
    """What the turn's calls hold so far."""

    names: list[str] = field(default_factory=list)
    scalars: list[Scalar] = field(default_factory=list)

    def of_twin(self) -> list[Scalar]:
        """The values of the latest earlier call to the same tool."""
        twins = [call for call, name in enumerate(self.names[:-1]) if name == self.names[-1]]
        return [scalar for scalar in self.scalars if twins and scalar.call == twins[-1]]


class Guesser:
    def __init__(self, evidence: Evidence, program: Program) -> None:
        self._evidence, self._program = evidence, program

    def names(self, allowed: Iterable[str], written: Written) -> list[str]:
        """The likeliest first. Behind a call, only what the request goes on to say counts."""
        words = self._evidence.words
        if written.names:
            words = words_in(self._evidence.request[self._read_up_to(written) :])
        weights = _word_weights(self._program)

        def score(name: str) -> float:
            is_latest = written.names[-1:] == [name]
            return sum(weights[name].get(word, 0) for word in words) + 0.5 * is_latest

        return sorted(allowed, key=score, reverse=True)

    def has_more_to_say(self, written: Written) -> bool:
        """Whether the request has a value that no call has taken yet."""
        return bool(
            self._unused(self._evidence.numbers, written) or self._unused(self._evidence.phrases, written)
        )

    def keys(self, objects: Sequence[Object], steps: Steps, written: Written) -> Iterator[Guess]:
        """Those that are likely to come, in their order. Some may have been written already."""
        twin = [each.steps for each in written.of_twin() if each.steps[: len(steps)] == steps]
        yield from (Guess(str(path[len(steps)]), "twin key") for path in twin if len(path) > len(steps))
        for shape in objects:
            for key, value in shape.properties.items():
                if key in shape.required:
                    yield Guess(key, "required key")
                elif not twin and self._is_called_for(key, value.shapes, written):
                    yield Guess(key, "optional key")

    def values(self, shapes: Sequence[Shape], steps: Steps, written: Written) -> Iterator[Guess]:
        """For a value that has not begun. The last is a filler, behind which the model shows what follows."""
        twin = next((each.text for each in written.of_twin() if each.steps == steps), None)
        listed = _listed(shapes)
        for mention in self._unused(self._mentioned(listed), written):
            yield Guess(mention.text, "mentioned value")
        mentions = self._unused(self._mentions_for(shapes), written)
        if twin is not None and (not mentions or self._is_shared(twin, mentions[0], written)):
            yield Guess(twin, "twin value")
        is_number = any(isinstance(shape, Number) for shape in shapes)
        yield from (Guess(mention.text, "number" if is_number else "phrase") for mention in mentions[:3])
        if "true" in listed:
            yield Guess("true", "boolean")
        yield from (Guess(text, "filler") for text in (*listed[:1], "1" if is_number else "x"))

    def completions(self, shapes: Sequence[Shape], begun: str, written: Written) -> Iterator[Guess]:
        """What may follow the start of a value, up to its end."""
        listed = [value for value in _listed(shapes) if value.startswith(begun)]
        mentions = self._mentions_for(shapes)
        known = [*self._unused(self._mentioned(listed), written), *self._unused(mentions, written), *mentions]
        for text in (
            *(mention.text for mention in known),
            *(each.text for each in written.scalars),
            *listed[:1],
        ):
            if text.startswith(begun):
                yield Guess(text[len(begun) :], "known rest")
        request, is_text = self._evidence.request, any(isinstance(shape, Text) for shape in shapes)
        is_words = len(begun) < LONGEST_PHRASE and _WORDS.fullmatch(begun)
        found = re.search(rf"(?<!\w){re.escape(begun)}", request, re.IGNORECASE) if is_words else None
        if is_text and not found:
            yield COPY
        if is_text and found:
            if begun.count(" ") >= 3:
                yield Guess(_matched(_REST_OF_CLAUSE, request, found.end()), "rest of clause")
            rest = _matched(_REST_OF_WORD, request, found.end())
            if begun[0].isupper():
                rest += _matched(_REST_OF_NAME, request, found.end() + len(rest))
            yield Guess(rest, "rest of word")
        yield Guess("", "sudden end")

    def has_next_item(self, array: Array, steps: Steps, written: Written) -> bool:
        """Whether the request goes on with a list behind the last value."""
        count = int(steps[-1])
        if count < max(array.min_items, 1):
            return True
        if any(each.steps[: len(steps)] == steps for each in written.of_twin()):
            return True
        latest = Written(written.names, written.scalars[-1:])
        onward = self._evidence.request[self._read_up_to(latest) :]
        return re.match(r"""['"`]?(,| and) (and )?['"`]?[\dA-Z-]""", onward) is not None

    def _is_called_for(self, key: str, shapes: Sequence[Shape], written: Written) -> bool:
        if self._mentioned(_listed(shapes)):
            return True
        words = words_in(key.replace("_", " "))
        if words and words <= self._evidence.words:
            return True
        return any(isinstance(shape, Number) for shape in shapes) and bool(
            self._unused(self._evidence.numbers, written)
        )

    def _is_shared(self, twin: str, mention: Mention, written: Written) -> bool:
        """Whether a value that the request gives once holds for all its calls, going by where it stands."""
        place = self._evidence.request.find(twin)
        return place < 0 or place > mention.start

    def _mentions_for(self, shapes: Sequence[Shape]) -> list[Mention]:
        if any(isinstance(shape, Number) for shape in shapes):
            return self._evidence.numbers
        return self._evidence.phrases if any(isinstance(shape, Text) for shape in shapes) else []

    def _mentioned(self, listed: Sequence[str]) -> list[Mention]:
        request = self._evidence.request.lower()
        places = ((value, request.find(value.lower().replace("_", " "))) for value in listed[:MOST_LISTED])
        mentions = [Mention(value, start) for value, start in places if start >= 0 and len(value) > 2]
        return sorted(mentions, key=lambda mention: (mention.start, -len(mention.text)))

    def _unused(self, mentions: Sequence[Mention], written: Written) -> list[Mention]:
        """Each value that was written uses up the first mention that it holds."""
        unused = list(mentions)
        for scalar in written.scalars:
            if used := next((each for each in unused if _holds(scalar.text, each.text)), None):
                unused.remove(used)
        return unused

    def _read_up_to(self, written: Written) -> int:
        """Where in the request the furthest value stands that a call has taken."""
        mentions = [*self._evidence.numbers, *self._evidence.phrases]
        used = set(mentions).difference(self._unused(self._evidence.numbers, written))
        used.difference_update(self._unused(self._evidence.phrases, written))
        return max((mention.start + len(mention.text) for mention in used), default=0)


def _holds(value: str, mention: str) -> bool:
    if mention.lstrip("-").replace(".", "", 1).isdigit():
        return value.strip("0.") == mention.strip("0.")  # such as 0.05 for 5%
    return bool(value) and (mention.lower() in value.lower() or value.lower() in mention.lower())


def _matched(pattern: re.Pattern[str], text: str, start: int) -> str:
    found = pattern.match(text, start)
    return found[0] if found else ""


def _listed(shapes: Sequence[Shape]) -> list[str]:
    strings = (shape.values for shape in shapes if isinstance(shape, Strings))
    literals = (shape.spellings - {"null"} for shape in shapes if isinstance(shape, Literals))
    return sorted(value for values in (*strings, *literals) for value in values)


_weights: WeakKeyDictionary[Program, dict[str, dict[str, float]]] = WeakKeyDictionary()


def _word_weights(program: Program) -> dict[str, dict[str, float]]:
    """By tool: its words, each worth more the fewer tools have it, and twice as much in its name."""
    if program not in _weights:
        names = {tool.name: words_in(tool.name) for tool in program.tools}
        words = {}
        for tool in program.tools:
            shapes = program.fragments[tool.name].root.shapes
            keys = [key for shape in shapes if isinstance(shape, Object) for key in shape.properties]
            words[tool.name] = names[tool.name] | words_in(" ".join([tool.description[:300], *keys]))
        counts = Counter(word for own in words.values() for word in own)
        _weights[program] = {
            name: {
                word: math.log(1 + len(words) / counts[word]) * (1 + (word in names[name])) for word in own
            }
            for name, own in words.items()
        }
    return _weights[program]
