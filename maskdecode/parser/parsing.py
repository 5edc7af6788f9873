"""The one parser of assistant turns. It follows a `Format`, and takes its bytes whole or in any chunks."""

import codecs
import re
from contextlib import suppress
from itertools import count
from typing import Any

from maskdecode.compiler.program import Program
from maskdecode.formats import Markers
from maskdecode.formats.prose import Opening, closer, opener, openings, padding
from maskdecode.formats.spelling import HASH, SPACING, loose, parts
from maskdecode.parser.calls import CallReader, Delta
from maskdecode.parser.codec import Codec
from maskdecode.parser.scanner import WHITESPACE, Scanner, Stopped, Unexpected, Waiting
from maskdecode.parser.trace import Trace
from maskdecode.parser.turns import last_turn
from maskdecode.parser.verdicts import judge
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Reply

__all__ = ["Delta", "TurnParser", "parse"]

_JSON_STARTS = frozenset('{["-0123456789tfn')


def parse(codec: Codec, ids_or_text: Any, choice: Choice | None = None) -> Reply:
    """The last assistant turn of a sequence of token ids, or of a text."""
    turn, ended = last_turn(codec, ids_or_text)
    parser = TurnParser(codec.program, choice)
    parser.feed(turn)
    # Decoding usually drops the end token, so a text that lacks one is not truncated for that alone.
    return parser.close(ended=ended, needs_end=not isinstance(ids_or_text, str))


class _Prose:
    """Text or thinking. Trailing padding is held back, since the tag that may follow would own it."""

    def __init__(self, kind: str, padding: str, deltas: list[Delta]) -> None:
        self.pieces: list[str] = []
        self._held: list[str] = []
        self._kind = kind
        self._padding = padding
        self._deltas = deltas

    def add(self, text: str) -> None:
        if body := text.rstrip(self._padding):
            self._held.append(body)
            self.release()
        self._held.append(text[len(body) :])

    def release(self) -> None:
        if piece := "".join(self._held):
            self.pieces.append(piece)
            self._deltas.append({self._kind: piece})
        self._held.clear()


class TurnParser:
    """Feed it the bytes of one turn, then close it. `deltas` grows as it reads; the owner may empty it."""

    def __init__(self, program: Program, choice: Choice | None = None) -> None:
        """With a `choice`, `program` is the one under it, and the reply is held to both."""
        self.deltas: list[Delta] = []
        self._program = program
        self._choice = choice
        self._format = program.format
        self._source = Scanner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = _Prose("content", WHITESPACE, self.deltas)
        self._thinking = _Prose("reasoning_content", "\n", self.deltas)
        self._calls = CallReader(program, self._source, self.deltas)
        self._stopped_inside = False
        self._reader = self._turn()

    @property
    def unreadable(self) -> set[int]:
        """The indices of the calls whose arguments are too malformed to be read."""
        return self._calls.unreadable

    def feed(self, data: bytes) -> None:
        self._source.add(self._decoder.decode(data))
        next(self._reader, None)

    def close(self, *, ended: bool, needs_end: bool = True) -> Reply:
        """`ended`: the model wrote an end token. Otherwise a last, incomplete character is dropped."""
        self._source.add(self._decoder.decode(b"", final=ended))
        self._source.closed = True
        self._calls.ended = ended
        next(self._reader, None)
        truncated = self._stopped_inside or self._calls.stopped_inside or (needs_end and not ended)
        text = "".join(self._text.pieces)
        thinking = "".join(self._thinking.pieces)
        reply = Reply(text, thinking, self._calls.calls, truncated)
        if self._choice:
            judge(reply, self._program, self._choice)
        return reply

    def _turn(self) -> Waiting[None]:
        source, format = self._source, self._format
        added_space = " " if self._program.settings.adds_space else ""
        try:
            if self._program.has_bare_answer and not format.text:
                yield from self._bare_text()
                return
            indent = yield from source.whitespace()
            # Exactly as in the mask, or text that it let through could be read as a call.
            at_start = not indent.strip(added_space)
            indent = indent.removeprefix(added_space or format.margin)
            if format.thinking and (yield from self._think_block(format.thinking)):
                indent = yield from source.whitespace()
                at_start = not indent.strip(SPACING)
                indent = re.sub(r"\A\n\n?", "", indent)
            if format.text:
                yield from self._messages()
            else:
                yield from self._body(indent, at_start)
            if not self._calls.calls:
                self._text.release()
        except Stopped:
            self._stopped_inside = True

    def _bare_text(self) -> Waiting[None]:
        """All that is not thinking or padding, whatever it looks like."""
        yield from self._padding(after_thinking=False)
        if self._format.thinking and (yield from self._think_block(self._format.thinking)):
            yield from self._padding(after_thinking=True)
        yield from self._source.until((), self._text.add)
        self._text.release()

    def _padding(self, *, after_thinking: bool) -> Waiting[None]:
        for character in padding(
            self._format, self._program.settings.adds_space, after_thinking=after_thinking
        ):
            yield from self._source.accept(character)

    def _think_block(self, block: Markers) -> Waiting[bool]:
        """Read one, if it comes next."""
        source = self._source
        trigger, rest = closer(self._format, block)
        if (yield from source.accept(opener(block))):
            while (yield from source.accept("\n")):
                pass
            if not (yield from source.until((trigger,), self._thinking.add)):
                raise Stopped
        elif not (self._format.thinking_closes_alone and (yield from source.sees(trigger))):
            return False
        source.take(len(trigger))
        with suppress(Unexpected):
            yield from source.expect(parts(rest)[0])
        return True

    def _body(self, indent: str, at_start: bool) -> Waiting[None]:
        """Bare text, and calls."""
        source, ways = self._source, openings(self._format)
        if self._choice and self._choice.answer:
            if (yield from self._sees_answer(self._choice)):
                yield from source.until((), self._text.add)
                return
            at_start = True
        self._text.add(indent)
        for way in ways:
            pieces = loose(way.trigger)[1::2]
            if at_start and not way.anywhere and (yield from source.sees_pieces(pieces, SPACING)):
                yield from self._call_list(way)
                break
        triggers = tuple(way.trigger for way in ways if way.anywhere)
        while trigger := (yield from source.until(triggers, self._text.add)):
            alike = [way for way in ways if way.trigger == trigger]
            seen = yield from self._seen(alike[1:])
            yield from self._call_list(seen or alike[0])

    def _sees_answer(self, choice: Choice) -> Waiting[bool]:
        """Whether JSON comes next. A call may begin like it, and is one if the machine reads a whole name."""
        source = self._source
        if (yield from source.look(0)) not in _JSON_STARTS:
            return False
        trace = Trace.of_turn(self._program, self._program.allowed(choice))
        for ahead in count():
            character = yield from source.look(ahead)
            if not character or not trace.feed(character.encode()) or trace.names or trace.is_answer:
                break
        return not trace.names

    def _messages(self) -> Waiting[None]:
        """A turn in which text has markers around it. What has none is read as text all the same."""
        source, format = self._source, self._format
        while True:
            yield from source.whitespace()
            if not (yield from source.has_more()):
                return
            if format.thinking and (yield from self._think_block(format.thinking)):
                continue
            if (yield from self._text_block()):
                continue
            if any(source.stops_inside(opener(block)) for block in format.blocks):
                raise Stopped
            if way := (yield from self._seen(list(openings(format)))):
                yield from self._call_list(way)
            else:
                yield from source.until((), self._text.add)

    def _text_block(self) -> Waiting[bool]:
        source, format = self._source, self._format
        blocks = [block for block in (format.text, format.preamble) if block]
        for block in blocks:
            if (yield from source.accept(opener(block))):
                closers = [closer(format, other) for other in blocks if opener(other) == opener(block)]
                break
        else:
            return False
        until = source.until_outside_strings if self._program.answer else source.until
        if self._program.has_bare_answer:
            until = source.until
            yield from self._padding(after_thinking=False)
        stop = yield from until(tuple(trigger for trigger, _ in closers if trigger), self._text.add)
        source.take(len(stop or ""))
        yield from source.whitespace()
        rests = [parts(rest)[0] for trigger, rest in closers if trigger == stop]
        for rest in sorted(rests, key=len, reverse=True):
            if (yield from source.sees_markup(rest)):
                yield from source.expect(rest)
                break
        return True

    def _seen(self, ways: list[Opening]) -> Waiting[Opening | None]:
        """The first of these that comes next, as far as it is fixed."""
        for way in ways:
            if (yield from self._source.sees_markup(way.trigger + parts(way.rest)[0])):
                return way
        return None

    def _call_list(self, way: Opening) -> Waiting[None]:
        before = way.trigger.replace("#", HASH) + way.rest
        return self._calls.read(before, has_outer_tag=way == openings(self._format)[0])
