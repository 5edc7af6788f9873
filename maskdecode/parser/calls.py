"""Reads the calls of a turn, from a format's opening to its closing."""

import json
import re
import secrets
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from maskdecode.automata.work import Work
from maskdecode.compiler.program import Program
from maskdecode.formats import ID_MEMBER
from maskdecode.formats.prose import closing_marker, openings
from maskdecode.formats.spelling import ALPHANUMERIC, INDEX, NAME, NUMBER, SLOT, parts, slot_text
from maskdecode.formats.writing import write_arguments
from maskdecode.parser.arguments import read_json
from maskdecode.parser.elements import Elements
from maskdecode.parser.keywords import read_keywords
from maskdecode.parser.scanner import Names, Scanner, Stopped, Unexpected, Waiting, discard
from maskdecode.parser.trace import Trace
from maskdecode.spec.reply import Call

Delta = dict[str, Any]
"""The `delta` of an OpenAI chat completion chunk."""

ID_LENGTH = 9  # the one shape of id that every format's template takes

_SLOT_RUN = re.compile(r"[\w-]*")


@dataclass
class _Draft:
    """A call while it is being read."""

    name: str | None = None
    arguments: dict[str, Any] | None = None
    id: str | None = None
    errors: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)  # fragments of arguments that wait for the first delta
    announced: bool = False


class CallReader:
    """Adds to `calls`, and to the `deltas` that it is given."""

    def __init__(self, program: Program, source: Scanner, deltas: list[Delta]) -> None:
        self.calls: list[Call] = []
        self.unreadable: set[int] = set()  # the calls whose arguments are too malformed to be read
        self.ended = False  # the owner sets this once the model has written an end token
        self.stopped_inside = False
        self._source = source
        self._deltas = deltas
        self._program = program
        self._format = program.format
        self._tools = program.fragments
        self._ids: set[str] = set()
        self._draft = _Draft()
        self._id_member = ID_MEMBER.match(self._format.tail)
        self._closing_tag = closing_marker(self._format)

    def read(self, before: str, *, has_outer_tag: bool = True) -> Waiting[None]:
        """A list of calls, whose first name stands behind `before`."""
        source, format = self._source, self._format
        separator = format.separator
        closing = parts(format.closing)[0].strip()
        between_calls = (separator or "").strip() or format.head.strip()
        sign = parts(between_calls)[0]  # that another call follows
        while (yield from self._call(before, has_outer_tag)):
            yield from source.whitespace()
            if separator is not None and sign and (yield from source.sees_markup(sign)):
                before = separator + format.head
                continue
            if not closing or not (has_outer_tag or (yield from source.has_more())):
                return
            yield from source.peek()
            if (yield from source.sees_markup(closing)):
                yield from source.expect(closing)
                return
            if separator is None or sign:
                return
            before = separator + format.head

    def _call(self, before: str, has_outer_tag: bool) -> Waiting[bool]:
        """Read a call and the markup `before` it, and say whether the list of calls can go on."""
        self._draft = _Draft()
        self._source.taken.clear()
        try:
            yield from self._markup(before)
            yield from self._name()
            yield from self._middle()
            yield from self._arguments()
            yield from self._tail(has_outer_tag)
        except Unexpected as unexpected:
            yield from self._skip_malformed_call(unexpected.expected)
            self._keep_call()
            return False
        except Stopped:
            # A model that closed the call and then the turn was not cut off: it left a value open.
            written = "".join(self._source.taken).rstrip()
            if not (self.ended and self._closing_tag and written.endswith(self._closing_tag)):
                raise
            self._draft.errors.append(f"malformed call: a value is never closed in {_excerpt(written)}")
        self._keep_call()
        return True

    def _markup(self, text: str) -> Waiting[None]:
        source, draft = self._source, self._draft
        for position, part in enumerate(parts(text)):
            if position % 2 == 0:
                yield from source.expect(part)
                continue
            yield from source.whitespace()
            if part == NAME:
                yield from source.expect(draft.name or "")
                continue
            characters, fewest, most = slot_text(part)
            written = yield from source.word(_SLOT_RUN)
            fits = fewest <= len(written) <= most and set(written) <= set(characters)
            if fits and part not in (INDEX, NUMBER):
                draft.id = written

    def _name(self) -> Waiting[None]:
        format = self._format
        if format.middle.startswith('"'):
            pieces: list[str] = []
            yield from self._source.json_string(pieces.append)
            name, errors = read_json('"' + "".join(pieces) + '"')
            if errors:
                raise Unexpected("a tool name")
        else:
            name = yield from self._names.read(self._source)
            name = name if name in self._tools else name.strip()
        self._draft.name = name
        # Clients want the id in a call's first delta, so an id that comes later delays that delta.
        later_slots = parts(format.middle)[1::2] + parts(format.tail)[1::2]
        if not any(slot.startswith("{id") for slot in later_slots):
            self._announce()

    @cached_property
    def _names(self) -> Names:
        format = self._format
        followers = [parts(text)[0] for text in (format.middle, *format.other_middles)]
        if not format.middle.strip():  # the mask lets any whitespace stand for it, or none
            followers += [format.xml.key_open.strip(), format.xml.end.strip()] if format.xml else ["{"]
        return Names(self._tools, followers)

    def _middle(self) -> Waiting[None]:
        source, format = self._source, self._format
        middle = format.middle
        if format.other_middles:
            yield from source.whitespace()
            for other in sorted((middle, *format.other_middles), key=len, reverse=True):
                if (yield from source.sees_markup(parts(other)[0])):
                    middle = other
                    break
        yield from self._markup(middle)
        yield from source.whitespace()
        if not self._draft.announced and not self._id_member and not SLOT.search(format.tail):
            self._announce()

    def _arguments(self) -> Waiting[None]:
        source, format, draft = self._source, self._format, self._draft
        if format.xml:
            name = draft.name or ""
            elements = Elements(source, format.xml, self._program, name, self._send)
            draft.errors = elements.errors
            draft.arguments = yield from elements.read(partial(self._schema_errors, name))
            yield from source.expect(format.xml.end)
            return
        fragments: list[str] = []

        def add(fragment: str) -> None:
            fragments.append(fragment)
            self._send(fragment)

        if format.keywords:
            yield from read_keywords(source, add, format.keywords)
        else:
            yield from source.json_object(add)
        draft.arguments, draft.errors = read_json("".join(fragments))

    def _tail(self, has_outer_tag: bool) -> Waiting[None]:
        source, tail = self._source, self._format.tail
        if member := self._id_member:
            yield from source.whitespace()
            if (yield from source.peek()) != ",":  # unmasked models often leave the id out
                tail = tail[member.end() :]
        elif not has_outer_tag and tail.strip() == self._closing_tag:
            yield from source.whitespace()
            if not (yield from source.sees_markup(tail)):
                return
        yield from self._markup(tail)

    def _skip_malformed_call(self, expected: str) -> Waiting[None]:
        source, format, draft = self._source, self._format, self._draft
        stops = [self._closing_tag] if self._closing_tag else []
        if openings(format)[0].anywhere:
            stops.append(format.opening)
        stop = yield from source.until(tuple(stops), discard)
        written = "".join(source.taken)
        if self._closing_tag and stop == self._closing_tag:
            source.take(len(stop))
            yield from source.whitespace()
            if format.closing.strip() and (yield from source.sees_markup(parts(format.closing)[0])):
                yield from source.expect(parts(format.closing)[0])
        elif self._closing_tag and stop is None:
            self.stopped_inside = True
        if draft.name is not None or not self._read_in_any_key_order(written.removeprefix(format.opening)):
            draft.errors.append(f"malformed call: expected {expected!r} in {_excerpt(written)}")

    def _read_in_any_key_order(self, written: str) -> bool:
        """Hermes 2 Pro, for one, puts the arguments before the name."""
        keys = re.findall(r'"(\w+)":', self._format.head + self._format.middle)
        call, errors = read_json(written)
        if len(keys) != 2 or errors or not isinstance(call, dict) or call.keys() != set(keys):
            return False
        name, arguments = (call[key] for key in keys)
        if not isinstance(name, str) or not isinstance(arguments, dict):
            return False
        self._draft.name = name
        self._draft.arguments = arguments
        self._send(json.dumps(arguments, ensure_ascii=False))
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
        if draft.arguments is None:
            self.unreadable.add(len(self.calls))
        self.calls.append(Call(name, draft.arguments or {}, draft.id or "", draft.errors))

    def _schema_errors(self, name: str, arguments: dict[str, Any], work: Work | None = None) -> list[str]:
        try:
            return self._program.errors(name, arguments, partial(self._passes_mask, name, arguments), work)
        except RecursionError:
            return ["the arguments are nested too deeply"]

    def _passes_mask(self, name: str, arguments: dict[str, Any]) -> bool:
        trace = Trace.of_arguments(self._program, name)
        text = write_arguments(self._format, arguments)
        return trace is not None and trace.feed(text.encode(errors="surrogatepass"))

    def _announce(self) -> None:
        draft = self._draft
        while draft.id is None or draft.id in self._ids:
            draft.id = "".join(secrets.choice(ALPHANUMERIC) for _ in range(ID_LENGTH))
        self._ids.add(draft.id)
        draft.announced = True
        function = {"name": draft.name or "", "arguments": "".join(draft.unsent)}
        call = {"index": len(self.calls), "id": draft.id, "type": "function", "function": function}
        self._deltas.append({"tool_calls": [call]})

    def _send(self, fragment: str) -> None:
        if not self._draft.announced:
            self._draft.unsent.append(fragment)
        elif fragment:
            call = {"index": len(self.calls), "function": {"arguments": fragment}}
            self._deltas.append({"tool_calls": [call]})


def _excerpt(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}")
