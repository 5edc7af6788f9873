"""Writes the guesses for the rest of a turn as text in its format. The mask decides which of them fit."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from maskdecode.formats import Format, written_name
from maskdecode.formats.record import JSON_TYPES
from maskdecode.formats.spelling import parts
from maskdecode.parser.trace import Position, Trace
from maskdecode.runtime.budget.stepper import Snapshot, Stepper
from maskdecode.runtime.drafts.evidence import Evidence
from maskdecode.runtime.drafts.guesses import COPY, Guess, Guesser, Steps
from maskdecode.runtime.drafts.lengths import CHANCES
from maskdecode.runtime.drafts.reading import TurnSoFar
from maskdecode.schema.shapes import Array, Number, Object, Shape, Strings, Text, shapes_at

SURE_COPY = 48
"""A copy that has matched this many bytes seldom stops."""

HOPELESS = 0.015
"""Below this chance nothing more is written. One filler stays above it, for what the model shows next."""


class Punctuation(NamedTuple):
    """Of the members at one depth."""

    key_open: str
    key_close: str
    comma: str
    end: str
    quote: str
    escapes: bool
    value_close: str = ""  # behind the last member too, unlike a comma

    def escaped(self, text: str) -> str:
        if not self.escapes:
            return text
        escaped = json.dumps(text, ensure_ascii=False)[1:-1]
        return escaped.replace('\\"', '"').replace("'", "\\'") if self.quote == "'" else escaped


def punctuation_of(format: Format, depth: int) -> Punctuation:
    """The arguments' own members have depth 1. An answer is JSON throughout, which 0 stands for."""
    space, xml, keywords = "" if format.compact else " ", format.xml, format.keywords
    if xml and depth == 1:
        quote = '"' if xml.quoted else ""
        return Punctuation(xml.key_open, xml.key_close, "", xml.end, quote, xml.quoted, xml.value_close)
    if keywords and depth == 1:
        comma = keywords.comma + space
        return Punctuation("", keywords.assign, comma, keywords.end, keywords.quote, keywords.escaped)
    if keywords and keywords.nested and depth:
        return Punctuation("", keywords.assign, "," + space, "}", keywords.quote, keywords.escaped)
    quote = "'" if xml and xml.python and depth else '"'
    return Punctuation(quote, f"{quote}:{space}", "," + space, "}", quote, escapes=True)


class Writer:
    """For one draft. `trace` is the turn so far, and `state` is where that stands."""

    def __init__(
        self, stepper: Stepper, state: Snapshot, trace: Trace, evidence: Evidence, room: int
    ) -> None:
        self.bases: list[str] = []  # of the guess behind each new byte
        self.ends_turn = False
        self._chance = 1.0  # that all the guesses hold
        self._stepper, self._state, self._trace, self._room = stepper, state, trace, room
        self._choice, self._program = stepper.start.choice, stepper.start.program
        self._format, self._evidence = self._program.format, evidence
        self._reading = TurnSoFar(trace, self._format)
        self._guesser = Guesser(evidence, stepper.engine.program)

    def write(self) -> bytes:
        """Piece by piece, until there is enough or nothing more is known."""
        first = len(self._trace.text)
        while self._wants_more():
            length, place = len(self.bases), self._trace.end
            if self._program.has_bare_answer and place.part != "thinking":
                self._in_bare_text()
            elif place.part == "arguments":
                self._in_arguments(place)
            else:
                self._in_markup(place)
            if len(self.bases) == length:
                break
        return bytes(self._trace.text[first:])

    def _wants_more(self) -> bool:
        return len(self.bases) < self._room and self._chance > HOPELESS and not self.ends_turn

    # Markup

    def _in_markup(self, place: Position) -> None:
        if place.part in ("text", "thinking") and self._copy_prose():
            return
        if forced := self._stepper.forced_text(self._state):
            self._put(forced, "forced")
        elif place.part == "name":
            self._name()
        elif self._trace.calls:
            self._behind_call()
        elif place.part != "thinking":
            self._begin()

    def _in_bare_text(self) -> None:
        if not (self._put(self._stepper.forced_text(self._state), "forced") or self._copy_prose()):
            self.ends_turn = self._trace.may_end

    def _copy_prose(self) -> bool:
        copy = self._evidence.copy(bytes(self._trace.text), self._room)
        if copy is None:
            return False
        basis = "long copy" if copy.matched >= SURE_COPY else "prose copy"
        return self._put(copy.onward, basis, basis)

    def _begin(self) -> None:
        """Prose may end in a call too, but nothing tells when."""
        format, text = self._format, self._trace.text.rstrip()
        if self._trace.end.part == "text" and text and not text.endswith((b">", b"]")):
            return
        opening = format.opening + parts(format.lead + format.head)[0]
        if self._program.allowed(self._choice) and self._complete(opening, "opening"):
            return
        if self._program.answer and not self._trace.may_end:
            self._value(self._trace.end, ())
        else:
            self.ends_turn = self._program.answer is not None

    def _name(self) -> None:
        middle, allowed = self._format.middle, self._program.allowed(self._choice)
        for name in self._guesser.names(allowed, self._reading.written()):
            if self._complete(written_name(name, middle) + middle[:1], "name", "inside a name"):
                return

    def _behind_call(self) -> None:
        separator, closing = parts(self._format.separator or "")[0], parts(self._format.closing)[0]
        if self._guesser.has_more_to_say(self._reading.written()) and self._complete(separator, "next call"):
            return
        self._complete(closing, "last call")
        self.ends_turn = self._trace.may_end

    # Arguments

    def _in_arguments(self, place: Position) -> None:
        steps = self._reading.steps(place.members)
        has_key = bool(steps) and isinstance(steps[-1], str) and place.word != "key"
        if place.in_scalar or has_key or not steps:
            self._value(place, steps)
        else:
            self._next_member(place)

    def _next_member(self, place: Position) -> None:
        if not place.members:  # a number that is the whole answer
            self.ends_turn = self._trace.may_end
            return
        steps, count = self._reading.steps(place.members[:-1]), place.members[-1]
        shapes = self._shapes(steps)
        if objects := [shape for shape in shapes if isinstance(shape, Object)]:
            self._next_key(objects, steps, count)
        elif arrays := [shape for shape in shapes if isinstance(shape, Array)]:
            self._next_item(arrays[0], place, (*steps, count))

    def _next_key(self, objects: Sequence[Object], steps: Steps, count: int) -> None:
        marks = self._punctuation((*steps, count))
        behind_value = marks.value_close if count else ""
        before_key = behind_value + (marks.comma if count else "") + marks.key_open

        def write_one_of(keys: Iterable[Guess]) -> bool:
            pieces = ((before_key + key.text + marks.key_close, key.basis) for key in keys)
            return any(self._complete(piece, basis, "inside a key") for piece, basis in pieces)

        if write_one_of(self._guesser.keys(objects, steps, self._reading.written(with_open_value=True))):
            return
        if not self._complete(behind_value + marks.end, "no more keys"):
            write_one_of(Guess(key, "other key") for shape in objects for key in shape.properties)

    def _next_item(self, array: Array, place: Position, steps: Steps) -> None:
        comma, written = self._punctuation(steps).comma, self._reading.written(with_open_value=True)
        if not self._guesser.has_next_item(array, steps, written) and self._put(b"]", "no more items"):
            return
        is_behind_comma = self._trace.text.endswith(comma.encode()) and not self._trace.end.in_scalar
        if not steps[-1] or is_behind_comma or self._complete(comma, "next item"):
            self._value(self._trace.end, steps)
        else:
            self._put(b"]", "forced")

    def _value(self, place: Position, steps: Steps) -> None:
        """Begins it, goes on with it, or ends it."""
        shapes, marks = self._shapes(steps), self._punctuation(steps)
        raw = bytes(self._trace.text[place.word_start :]) if place.in_scalar else b""
        begun = self._reading.value(place, len(self._trace.text), escapes=marks.escapes) if raw else ""
        if marks.escapes and (len(raw) - len(raw.rstrip(b"\\"))) % 2:  # within an escape
            self._copy_string(begun[:-1].encode(), place, marks, open_escape=b"\\")
            return
        kind = "string" if begun and place.word == "string" else _likeliest_type(shapes)
        quote = marks.quote if kind == "string" else ""
        if not marks.escapes and _is_closing(raw, quote + marks.value_close):
            self._next_member(place.behind_scalar())
            return
        if not begun:
            self._open(kind, steps, marks, place)
            if kind in ("object", "array"):
                return

        written = self._reading.written()
        guesses = (
            self._guesser.completions(shapes, begun, written)
            if begun
            else self._guesser.values(shapes, steps, written)
        )
        for guess in guesses:
            if guess is COPY:
                if self._copy_string(begun.encode(), place, marks):
                    return
            elif self._end_value(guess, marks if quote else None):
                break
        else:
            return
        if self._trace.end.in_scalar and self._wants_more():  # only what follows it will end it
            self._next_member(self._trace.end.behind_scalar())

    def _open(self, kind: str, steps: Steps, marks: Punctuation, place: Position) -> None:
        xml = self._format.xml
        label = xml.types[JSON_TYPES.index(kind)] if xml and xml.types and len(steps) == 1 else ""
        sign = {"object": "{", "array": "[", "string": marks.quote}.get(kind, "")
        key_close = marks.key_close if steps and isinstance(steps[-1], str) else ""
        opening = key_close + label + sign
        is_open = kind not in ("object", "array") and self._trace.text.endswith(opening.encode())
        if not (is_open or self._complete(opening, "forced") or place.in_scalar):
            self._put(sign.encode(), "forced")  # the model has its own spacing

    def _end_value(self, guess: Guess, quoting: Punctuation | None) -> bool:
        text = (quoting.escaped(guess.text) if quoting else guess.text).encode(errors="ignore")
        quote = quoting.quote.encode() if quoting else b""
        if self._stepper.after_text(self._state, text + quote) is None:
            return False
        self._put(text, guess.basis, "inside a value")
        self._put(quote, "value end" if text else guess.basis)
        return True

    def _copy_string(
        self, begun: bytes, place: Position, marks: Punctuation, open_escape: bytes = b""
    ) -> bool:
        copy = self._evidence.copy(begun, self._room, bytes(self._trace.text[: place.word_start]))
        if copy is None:
            return False
        onward = marks.escaped(copy.onward.decode(errors="ignore")).encode()
        basis = "long copy" if copy.matched >= SURE_COPY else "copy"
        return onward.startswith(open_escape) and self._put(onward[len(open_escape) :], basis, "long copy")

    def _shapes(self, steps: Steps) -> list[Shape]:
        names = self._reading.written().names
        fragment = self._program.fragments.get(names[-1]) if names else self._program.answer
        return shapes_at(fragment.root, steps) if fragment else []

    def _punctuation(self, steps: Steps) -> Punctuation:
        return punctuation_of(self._format, len(steps) if self._trace.calls else 0)

    # The text

    def _complete(self, piece: str, basis: str, later_basis: str = "forced") -> bool:
        """Writes `piece`, or the rest of it if the turn ends in its start."""
        text = piece.encode(errors="ignore")
        overlaps = (
            length for length in reversed(range(len(text))) if self._trace.text.endswith(text[:length])
        )
        return any(self._put(text[length:], basis, later_basis) for length in overlaps)

    def _put(self, text: bytes, basis: str, later_basis: str = "forced") -> bool:
        """Writes `text` if the mask takes it. Its first byte holds the guess, and the rest follows."""
        if not text or (state := self._stepper.after_text(self._state, text)) is None:
            return False
        self._state, self._chance = state, self._chance * CHANCES[basis]
        self._trace.feed(text)
        self.bases += [basis, *[later_basis] * (len(text) - 1)]
        return True


def _likeliest_type(shapes: Sequence[Shape]) -> str:
    kinds = ((Strings | Text, "string"), (Number, "number"), (Array, "array"), (Object, "object"))
    return next((name for kind, name in kinds if any(isinstance(shape, kind) for shape in shapes)), "boolean")


def _is_closing(raw: bytes, closing: str) -> bool:
    """Raw text is read through its closing, and on into what follows."""
    start = closing.encode()[:3]
    return bool(start) and start in raw[1:][-len(closing) - 8 :]
