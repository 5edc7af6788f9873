"""The one parser of assistant turns. It follows a `Format`, and takes its bytes whole or in any chunks."""

from __future__ import annotations

import codecs
import json
import re
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from maskdecode.formats import ID_MEMBER, THINK_CLOSE, THINK_OPEN, XmlArguments
from maskdecode.schema.shapes import Object
from maskdecode.spec.reply import Call, Reply
from maskdecode.text.arguments import (
    faults_of_unread_json,
    is_always_string,
    read_json,
    type_raw_values,
    without_duplicates,
)
from maskdecode.text.codec import Codec
from maskdecode.text.scanner import WHITESPACE, Scanner, Stopped, Unexpected, Waiting
from maskdecode.text.turns import last_turn

Delta = dict[str, Any]
"""The `delta` of an OpenAI chat completion chunk."""

ID_LENGTH = 9  # the one shape of id that every format's template takes


def parse(codec: Codec, ids_or_text: Any) -> Reply:
    """The last assistant turn of a sequence of token ids, or of a text."""
    turn, ended = last_turn(codec, ids_or_text)
    parser = TurnParser(codec)
    parser.feed(turn)
    # Decoding usually drops the end token, so a text that lacks one is not truncated for that alone.
    return parser.close(ended=ended, needs_end=not isinstance(ids_or_text, str))


class _Prose:
    """Text or thinking. Trailing padding is held back, since the tag that may follow would own it."""

    def __init__(self, kind: str, padding: str, deltas: list[Delta]) -> None:
        self.pieces: list[str] = []
        self._held: list[str] = []
        self._kind, self._padding, self._deltas = kind, padding, deltas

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


@dataclass
class _Draft:
    """A call while it is being read."""

    name: str | None = None
    arguments: dict[str, Any] | None = None
    id: str | None = None
    errors: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)  # fragments of arguments that wait for the first delta
    announced: bool = False


class TurnParser:
    """Feed it the bytes of one turn, then close it. `deltas` grows as it reads; the owner may empty it."""

    def __init__(self, codec: Codec) -> None:
        self.deltas: list[Delta] = []
        self._vocabulary, self._wire, self._tools = codec.vocabulary, codec.wire, codec.program.fragments
        self._source = Scanner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = _Prose("content", WHITESPACE, self.deltas)
        self._thinking = _Prose("reasoning_content", "\n", self.deltas)
        self._calls: list[Call] = []
        self._ids: set[str] = set()
        self._draft = _Draft()
        self._ended = self._stopped_inside = False
        self._id_member = ID_MEMBER.match(self._wire.tail)
        self._closing_tag = next((tag for tag in self._wire.tags if self._wire.tail.endswith(tag)), None)
        self._sign_of_another_call = (self._wire.separator or "").strip() or self._wire.head.strip()
        self._reader = self._turn()

    def feed(self, data: bytes) -> None:
        self._source.add(self._decoder.decode(data))
        next(self._reader, None)

    def close(self, *, ended: bool, needs_end: bool = True) -> Reply:
        """`ended`: the model wrote an end token. Otherwise a last, incomplete character is dropped."""
        self._source.add(self._decoder.decode(b"", final=ended))
        self._source.closed, self._ended = True, ended
        next(self._reader, None)
        truncated = self._stopped_inside or (needs_end and not ended)
        return Reply("".join(self._text.pieces), "".join(self._thinking.pieces), self._calls, truncated)

    # The turn

    def _turn(self) -> Waiting[None]:
        try:
            if self._vocabulary.adds_space:
                yield from self._source.accept(" ")
            indent = yield from self._source.whitespace()
            if self._vocabulary.thinks and (yield from self._source.accept(THINK_OPEN)):
                yield from self._think_block()
                indent = re.sub(r"\A\n\n?", "", (yield from self._source.whitespace()))
            self._text.add(indent)
            yield from self._body(at_start=not indent)
        except Stopped:
            self._stopped_inside = True

    def _think_block(self) -> Waiting[None]:
        while (yield from self._source.accept("\n")):
            pass
        if not (yield from self._source.until((THINK_CLOSE,), self._thinking.add)):
            raise Stopped
        self._source.take(len(THINK_CLOSE))

    def _body(self, at_start: bool) -> Waiting[None]:
        opening = self._wire.opening
        if self._wire.prose_first:
            while (yield from self._source.until((opening,), self._text.add)):
                yield from self._call_list()
        else:
            # Exactly as in the mask, or text that it let through could be read as a call.
            if at_start and (yield from self._source.sees(opening)):
                yield from self._call_list()
            yield from self._source.until((), self._text.add)
        if not self._calls:
            self._text.release()

    def _call_list(self) -> Waiting[None]:
        source, wire = self._source, self._wire
        separator, closing = wire.separator, wire.closing.strip()
        before = wire.opening + wire.lead
        while (yield from self._call(before)):
            yield from source.whitespace()
            if separator is not None and (yield from source.sees_markup(self._sign_of_another_call)):
                before = separator
                continue
            if closing:
                yield from source.peek()
                if (yield from source.sees_markup(closing)):
                    yield from source.expect(closing)
            return

    # One call

    def _call(self, before: str) -> Waiting[bool]:
        """Read a call and the markup `before` it, and say whether the list of calls can go on."""
        self._draft = _Draft()
        self._source.taken.clear()
        try:
            yield from self._source.expect(before + self._wire.head)
            yield from self._name()
            yield from self._source.expect(self._wire.middle)
            yield from self._source.whitespace()
            yield from self._xml_arguments(self._wire.xml) if self._wire.xml else self._json_arguments()
            yield from self._tail()
        except Unexpected as unexpected:
            yield from self._skip_malformed_call(unexpected.expected)
            self._keep_call()
            return False
        except Stopped:
            # A model that closed the call and then the turn was not cut off: it left a value open.
            written = "".join(self._source.taken).rstrip()
            if not (self._ended and self._closing_tag and written.endswith(self._closing_tag)):
                raise
            self._draft.errors.append(f"malformed call: a value is never closed in {_excerpt(written)}")
        self._keep_call()
        return True

    def _name(self) -> Waiting[None]:
        if self._wire.middle.startswith('"'):
            pieces: list[str] = []
            yield from self._source.json_string(pieces.append)
            name, errors = read_json('"' + "".join(pieces) + '"')
            if errors:
                raise Unexpected("a tool name")
        else:
            name = yield from self._word(self._wire.middle, self._tools)
            name = name if name in self._tools else name.strip()
        self._draft.name = name
        # Clients want the id in a call's first delta, so an id that comes last delays that delta.
        if not self._id_member:
            self._announce()

    def _word(self, after: str, known: Iterable[str]) -> Waiting[str]:
        """An unquoted name or key, up to the markup `after` it."""
        after = after.partition(" ")[0]  # a space is optional, so only this much is sure to follow
        stop = after.strip() or after
        holding_stop = (word for word in known if (word + after).find(stop) < len(word))
        for word in sorted(holding_stop, key=len, reverse=True):
            if (yield from self._source.sees(word + after)):
                return self._source.take(len(word))
        pieces: list[str] = []
        if not (yield from self._source.until((stop,), pieces.append)):
            raise Stopped
        return "".join(pieces)

    def _json_arguments(self) -> Waiting[None]:
        fragments: list[str] = []

        def add(fragment: str) -> None:
            fragments.append(fragment)
            self._send(fragment)

        yield from self._source.json_object(add)
        self._draft.arguments, self._draft.errors = read_json("".join(fragments))

    def _xml_arguments(self, xml: XmlArguments) -> Waiting[None]:
        """Strings are sent as they come. Other values wait: their type can depend on the whole call."""
        source, draft = self._source, self._draft
        root = tool.root.shapes if (tool := self._tools.get(draft.name or "")) else []
        alternatives = [shape for shape in root if isinstance(shape, Object)]
        declared = {key for alternative in alternatives for key in alternative.properties}
        pairs: list[tuple[str, str]] = []
        sent: set[str] = set()
        self._send("{")
        while (yield from source.accept(xml.key_open)):
            key = yield from self._word(xml.key_close, declared)
            if streams := is_always_string(alternatives, key):
                self._send(f'{", " if sent else ""}{_to_json(key)}: "')
                sent.add(key)
            pairs.append((key, (yield from self._xml_value(xml, streams))))
            yield from source.whitespace()
        if source.stops_inside(xml.key_open):
            raise Stopped
        raw = without_duplicates(pairs, draft.errors)
        draft.arguments = type_raw_values(raw, alternatives, partial(self._schema_errors, draft.name or ""))
        draft.errors += faults_of_unread_json(draft.arguments, alternatives)
        rest = _to_json({key: value for key, value in draft.arguments.items() if key not in sent})[1:]
        self._send(", " + rest if sent and rest != "}" else rest)
        yield from source.expect(xml.end)

    def _xml_value(self, xml: XmlArguments, streams: bool) -> Waiting[str]:
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            if streams:
                self._send(_to_json(piece)[1:-1])

        yield from self._source.expect(xml.key_close)
        on_its_own_line = yield from self._source.accept("\n")
        stop = xml.value_close.rstrip() if on_its_own_line else xml.value_close.strip()
        if not (yield from self._source.until((stop,), add)):
            raise Stopped
        self._source.take(len(stop))
        if streams:
            self._send('"')
        return "".join(pieces)

    def _tail(self) -> Waiting[None]:
        source, tail = self._source, self._wire.tail
        if member := self._id_member:
            tail = tail[member.end() :]
            yield from source.whitespace()
            if (yield from source.peek()) == ",":  # unmasked models often leave the id out
                pieces: list[str] = []
                yield from source.expect(member[1])
                yield from source.json_string(pieces.append)
                source.take(1)
                if re.fullmatch(f"[A-Za-z0-9]{{{len(member[2])}}}", written := "".join(pieces)):
                    self._draft.id = written
        yield from source.expect(tail)

    def _skip_malformed_call(self, expected: str) -> Waiting[None]:
        source, wire, draft = self._source, self._wire, self._draft
        stops = (self._closing_tag, wire.opening if wire.prose_first else None)
        stop = yield from source.until(tuple(filter(None, stops)), lambda _: None)
        written = "".join(source.taken)
        if self._closing_tag and stop == self._closing_tag:
            source.take(len(stop))
            yield from source.whitespace()
        elif self._closing_tag and stop is None:
            self._stopped_inside = True
        if draft.name is not None or not self._read_in_any_key_order(written.removeprefix(wire.opening)):
            draft.errors.append(f"malformed call: expected {expected!r} in {_excerpt(written)}")

    def _read_in_any_key_order(self, written: str) -> bool:
        """Hermes 2 Pro, for one, puts the arguments before the name."""
        keys = re.findall(r'"(\w+)":', self._wire.head + self._wire.middle)
        call, errors = read_json(written)
        if len(keys) != 2 or errors or not isinstance(call, dict) or call.keys() != set(keys):
            return False
        name, arguments = (call[key] for key in keys)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return False
        self._draft.name, self._draft.arguments = name, arguments
        self._send(_to_json(arguments))
        return True

    def _keep_call(self) -> None:
        draft = self._draft
        if not draft.announced:
            self._announce()
        name = draft.name or ""
        if draft.name is not None and name not in self._tools:
            draft.errors.append(f"there is no tool named {_excerpt(name)}")
        elif draft.arguments is not None:
            draft.errors += self._schema_errors(name, draft.arguments)
        self._calls.append(Call(name, draft.arguments or {}, draft.id or "", draft.errors))

    def _schema_errors(self, name: str, arguments: dict[str, Any]) -> list[str]:
        try:
            return self._tools[name].validator.errors(arguments)
        except RecursionError:
            return ["the arguments are nested too deeply"]

    # Deltas

    def _announce(self) -> None:
        draft = self._draft
        while draft.id is None or draft.id in self._ids:
            draft.id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
        self._ids.add(draft.id)
        draft.announced = True
        function = {"name": draft.name or "", "arguments": "".join(draft.unsent)}
        call = {"index": len(self._calls), "id": draft.id, "type": "function", "function": function}
        self.deltas.append({"tool_calls": [call]})

    def _send(self, fragment: str) -> None:
        if not self._draft.announced:
            self._draft.unsent.append(fragment)
        elif fragment:
            call = {"index": len(self._calls), "function": {"arguments": fragment}}
            self.deltas.append({"tool_calls": [call]})


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}")
