"""Text that arrives in chunks, read as if it were all there.

A method that may need more text is a generator, called with `yield from`: it suspends its caller until the
next chunk. That lets the parser be ordinary top-down code whose result cannot depend on the chunking.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from maskdecode.formats.spelling import loose

T = TypeVar("T")
Waiting = Generator[None, None, T]
Sink = Callable[[str], None]

WHITESPACE = " \t\r\n"
_WHITESPACE_RUN = re.compile(f"[{WHITESPACE}]*")
_WORD_OR_SIGN = re.compile(r'"\w+"|\w+|\S')
_STRING_RUN = re.compile(r'[^"\\]*')
_BETWEEN_BRACKETS = re.compile(r'[^"{}\[\]<]*')


def _first_piece(markup: str) -> str:
    spacing, *pieces = loose(markup)
    return spacing.lstrip(" ") + "".join(pieces[:1])


class Stopped(Exception):
    """The text ended where more had to follow."""


class Unexpected(Exception):
    """The text does not go on with what the format puts here."""

    def __init__(self, expected: str) -> None:
        self.expected = expected


class Scanner:
    def __init__(self) -> None:
        self.closed = False  # no more text will come
        self.taken: list[str] = []  # what was read since the owner last cleared this
        self._text = ""
        self._at = 0

    def add(self, chunk: str) -> None:
        # Readers suspend with at most a partial tag unread, so this copy stays small.
        self._text, self._at = self._text[self._at :] + chunk, 0

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self.taken.append(piece)
        return piece

    def put_back(self, start: int) -> None:
        """Makes `taken[start:]` unread again."""
        self._text, self._at = "".join(self.taken[start:]) + self._text[self._at :], 0
        del self.taken[start:]

    def peek(self) -> Waiting[str]:
        """The next character, which has to come."""
        while self._at == len(self._text):
            if self.closed:
                raise Stopped
            yield
        return self._text[self._at]

    def sees(self, literal: str) -> Waiting[bool]:
        while not self.closed and self._holds_only_start_of(literal):
            yield
        return self._text.startswith(literal, self._at)

    def accept(self, literal: str) -> Waiting[bool]:
        """Read `literal` if it comes next."""
        found = yield from self.sees(literal)
        if found:
            self.take(len(literal))
        return found

    def sees_markup(self, markup: str) -> Waiting[bool]:
        """Whether `markup` comes next, whatever its whitespace. The text may not stop inside it."""
        seen = yield from self.sees_pieces(_WORD_OR_SIGN.findall(markup))
        if seen is None:
            raise Stopped
        return seen

    def sees_pieces(self, pieces: Sequence[str], spacing: str = WHITESPACE) -> Waiting[bool | None]:
        """Whether these come next, with any `spacing` between them. None if the text stops inside them."""
        ahead = 0
        for index, piece in enumerate(pieces):
            matched = 0
            while matched < len(piece):
                while self._at + ahead == len(self._text):
                    if self.closed:
                        return None if ahead else False
                    yield
                character = self._text[self._at + ahead]
                if character == piece[matched]:
                    matched += 1
                elif matched or not index or character not in spacing:
                    return False
                ahead += 1
        return True

    def look(self, ahead: int) -> Waiting[str]:
        """The character that far on, or "" if the text ends before it."""
        while not self.closed and self._at + ahead >= len(self._text):
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def has_more(self) -> Waiting[bool]:
        while not self.closed and self._at == len(self._text):
            yield
        return self._at < len(self._text)

    def stops_inside(self, literal: str) -> bool:
        return self.closed and self._at < len(self._text) and self._holds_only_start_of(literal)

    def expect(self, markup: str) -> Waiting[None]:
        """Read `markup`, whatever whitespace is written between its words and signs."""
        for piece in _WORD_OR_SIGN.findall(markup):
            yield from self.whitespace()
            for character in piece:
                if (yield from self.peek()) != character:
                    raise Unexpected(markup.strip())
                self.take(1)

    def whitespace(self) -> Waiting[str]:
        return self.word(_WHITESPACE_RUN)

    def word(self, characters: re.Pattern[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def name(self, followers: Iterable[str], known: Iterable[str]) -> Waiting[str]:
        """An unquoted name or key, up to a markup that may follow it. A `known` one may hold that."""
        # Whitespace is free, so only the first piece is sure to follow.
        afters = [_first_piece(follower) for follower in followers]
        stops = {after: after.strip() or after for after in afters if after}
        holding_a_stop = [
            (word, after)
            for word in known
            for after, stop in stops.items()
            if (word + after).find(stop) < len(word)
        ]
        for word, after in sorted(holding_a_stop, key=lambda pair: -len(pair[0])):
            if (yield from self.sees(word + after)):
                return self.take(len(word))
        pieces: list[str] = []
        if not (yield from self.until(tuple(stops.values()), pieces.append)):
            raise Stopped
        return "".join(pieces)

    def until(self, stops: tuple[str, ...], sink: Sink) -> Waiting[str | None]:
        """Pass on the text before the first of `stops`, and return that one unread: None if none comes."""
        pattern = re.compile("|".join(map(re.escape, sorted(stops, key=len))) or "(?!)")
        while not (match := pattern.search(self._text, self._at)):
            held = 0 if self.closed else max(map(self._overlap, stops), default=0)
            sink(self.take(len(self._text) - self._at - held))
            if self.closed:
                return None
            yield
        sink(self.take(match.start() - self._at))
        return match.group()

    def until_outside_strings(self, stops: tuple[str, ...], sink: Sink) -> Waiting[str | None]:
        """As `until`, in JSON."""
        while (stop := (yield from self.until((*stops, '"'), sink))) == '"':
            sink(self.take(1))
            yield from self.json_string(sink)
            sink(self.take(1))
        return stop

    def json_string(self, sink: Sink) -> Waiting[None]:
        """Pass on the inside of a JSON string as written, leaving the closing quote unread."""
        while True:
            yield from self.run(_STRING_RUN, sink)
            if (yield from self.peek()) == '"':
                return
            sink(self.take(1))
            yield from self.peek()
            sink(self.take(1))  # what the backslash escapes

    def json_object(self, sink: Sink) -> Waiting[None]:
        """Pass on a JSON object as written. This only finds its end; `json` judges the rest."""
        if (yield from self.peek()) != "{":
            raise Unexpected("{")
        depth = 0
        while True:
            character = yield from self.peek()
            if character == "<":  # a tag outside any string: the object was left open
                raise Unexpected("}")
            sink(self.take(1))
            if character == '"':
                yield from self.json_string(sink)
                sink(self.take(1))
            else:
                depth += 1 if character in "{[" else -1
                if depth == 0:
                    return
            yield from self.run(_BETWEEN_BRACKETS, sink)

    def run(self, characters: re.Pattern[str], sink: Sink) -> Waiting[None]:
        while True:
            match = characters.match(self._text, self._at)
            if match and match.end() > self._at:
                sink(self.take(match.end() - self._at))
            if self.closed or self._at < len(self._text):
                return
            yield

    def _holds_only_start_of(self, literal: str) -> bool:
        return len(self._text) - self._at < len(literal) and literal.startswith(self._text[self._at :])

    def _overlap(self, stop: str) -> int:
        """How many of the last characters may turn out to begin `stop`."""
        sizes = range(len(stop) - 1, 0, -1)
        return next((size for size in sizes if self._text.endswith(stop[:size], self._at)), 0)
