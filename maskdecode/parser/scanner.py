"""Text that arrives in chunks, read as if it were all there.

A method that may need more text is a generator, called with `yield from`: it suspends its caller until the
next chunk. That lets the parser be ordinary top-down code whose result cannot depend on the chunking.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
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


def discard(text: str) -> None:
    """The sink for text that nobody waits for."""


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
        self._text = self._text[self._at :] + chunk
        self._at = 0

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        self.taken.append(piece)
        return piece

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
                character = yield from self.look(ahead)
                if not character:
                    return None if ahead else False
                is_between_pieces = index > 0 and matched == 0
                if character == piece[matched]:
                    matched += 1
                elif not (is_between_pieces and character in spacing):
                    return False
                ahead += 1
        return True

    def look(self, ahead: int) -> Waiting[str]:
        """The character that far on, or "" if the text ends before it."""
        while not self.closed and self._at + ahead >= len(self._text):
            yield
        return self._text[self._at + ahead : self._at + ahead + 1]

    def has_more(self) -> Waiting[bool]:
        return bool((yield from self.look(0)))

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

    def until(self, stops: tuple[str, ...], sink: Sink) -> Waiting[str | None]:
        """Pass on the text before the first of `stops`, and return that one unread: None if none comes."""
        whole, begun = _stop_patterns(stops)
        longest = max(map(len, stops), default=0)
        while not (match := whole.search(self._text, self._at)):
            if self.closed:
                sink(self.take(len(self._text) - self._at))
                return None
            held = begun.search(self._text, max(self._at, len(self._text) - longest))
            end = held.start() if held else len(self._text)
            sink(self.take(end - self._at))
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


class Names:
    """Reads unquoted names or keys, up to a markup that may follow them. A `known` one may hold that."""

    def __init__(self, known: Iterable[str], followers: Iterable[str]) -> None:
        # Whitespace is free, so only the first piece is sure to follow.
        afters = filter(None, map(_first_piece, followers))
        stops = {after: after.strip() or after for after in afters}
        self._stops = tuple(stops.values())
        self._holding_a_stop = [
            (word, after)
            for word in known
            for after, stop in stops.items()
            if (word + after).find(stop) < len(word)
        ]
        self._holding_a_stop.sort(key=lambda pair: len(pair[0]), reverse=True)

    def read(self, source: Scanner) -> Waiting[str]:
        for word, after in self._holding_a_stop:
            if (yield from source.sees(word + after)):
                return source.take(len(word))
        pieces: list[str] = []
        if not (yield from source.until(self._stops, pieces.append)):
            raise Stopped
        return "".join(pieces)


def _first_piece(markup: str) -> str:
    spacing, *pieces = loose(markup)
    return spacing.lstrip(" ") + "".join(pieces[:1])


@lru_cache(maxsize=256)
def _stop_patterns(stops: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One finds a stop. The other finds the start of one, at the end of a text."""
    starts = {stop[:length] for stop in stops for length in range(1, len(stop))}
    return re.compile(_any_of(stops)), re.compile(rf"(?:{_any_of(starts)})\Z")


def _any_of(texts: Iterable[str]) -> str:
    """The shortest wins, so that no match depends on text that has yet to come."""
    return "|".join(map(re.escape, sorted(texts, key=len))) or "(?!)"
