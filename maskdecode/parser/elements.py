"""Reads arguments that stand one in each XML element."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from maskdecode.compiler.program import Program
from maskdecode.formats import XmlArguments
from maskdecode.formats.prose import raw_endings
from maskdecode.formats.spelling import SPACING
from maskdecode.parser.arguments import RawValues, read_json, without_duplicates
from maskdecode.parser.keywords import PYTHON_LITERALS, inside_json_string, python_as_json, read_value
from maskdecode.parser.scanner import Names, Scanner, Sink, Stopped, Unexpected, Waiting, discard
from maskdecode.parser.trace import Trace
from maskdecode.schema.shapes import Object
from maskdecode.schema.validation import work_for


class Elements:
    """One call's. Strings go to `send` as they come. Other values wait: their type can depend on the rest."""

    def __init__(self, source: Scanner, xml: XmlArguments, program: Program, tool: str, send: Sink) -> None:
        self.errors: list[str] = []
        self._source = source
        self._xml = xml
        self._program = program
        self._tool = tool
        self._send = send
        self._sent: set[str] = set()

        fragment = program.fragments.get(tool)
        shapes = fragment.root.shapes if fragment else []
        self._alternatives = [shape for shape in shapes if isinstance(shape, Object)]
        self._raw_values = RawValues(self._alternatives, self._read_text)
        self._is_typed = bool(xml.types or xml.quoted)  # whether the format itself tells strings apart

        self._untraced = len(source.taken)  # the first of those pieces that the trace lacks
        self._peeked = ""  # the start of them, which it has all the same

    def read(self, validate: Callable[..., list[str]]) -> Waiting[dict[str, Any]]:
        """The arguments, up to the format's `end`."""
        source, xml = self._source, self._xml
        key_open = xml.key_open.lstrip(SPACING)
        declared = {key for alternative in self._alternatives for key in alternative.properties}
        keys = Names(filter(self._program.syntax.top.key, declared), [xml.key_close])  # those it can write

        pairs: list[tuple[str, Any]] = []
        self._send("{")
        while (yield from source.accept(key_open)):
            key = yield from keys.read(source)
            value = yield from self._value(key)
            pairs.append((key, value))
            yield from source.whitespace()
        if source.stops_inside(key_open):
            raise Stopped

        arguments = without_duplicates(pairs, self.errors)
        if not self._is_typed:
            # All the readings that are tried share the work of one check.
            arguments = self._raw_values.typed(arguments, partial(validate, work=work_for(arguments)))
            self.errors += self._raw_values.json_errors(arguments)
        unsent = {key: value for key, value in arguments.items() if key not in self._sent}
        separator = ", " if self._sent and unsent else ""
        self._send(separator + json.dumps(unsent, ensure_ascii=False).removeprefix("{"))
        return arguments

    def _value(self, key: str) -> Waiting[Any]:
        """The value if the format tells its type, and else its text."""
        source, xml = self._source, self._xml
        yield from source.expect(xml.key_close)
        spacing = xml.key_close.removeprefix(xml.key_close.rstrip(SPACING))
        is_laid_out = yield from source.accept(spacing)

        if (yield from self._is_string(key)):
            return (yield from self._streamed_string(key, is_laid_out))
        if self._is_typed:
            value, errors = self._read_text((yield from self._json_text()))
            self.errors += [f"{key!r}: {error}" for error in errors]
            return value
        if (yield from self._opens_container(key)):
            return (yield from self._json_text())
        return (yield from self._raw_text(is_laid_out, discard))

    def _is_string(self, key: str) -> Waiting[bool]:
        """Reads the label of the value's type, where the format writes one."""
        source, labels = self._source, self._xml.types
        if not labels:
            return not self._xml.quoted and self._raw_values.is_always_string(key)
        for label in labels:
            if (yield from source.accept(label)):
                return label == labels[0]
        if any(map(source.stops_inside, labels)):
            raise Stopped
        yield from source.peek()
        raise Unexpected(labels[0])

    def _opens_container(self, key: str) -> Waiting[bool]:
        """A bracket may start a string too. The machine knows which, by the alternatives that are left."""
        first = yield from self._source.peek()
        if first not in "{[":
            return False
        taken = self._source.taken
        untraced = "".join(taken[self._untraced :]).removeprefix(self._peeked) + first
        self._untraced = len(taken)
        self._peeked = first
        if self._trace and self._trace.feed(untraced.encode()):
            return not self._trace.end.in_scalar
        return self._raw_values.must_nest(key, first)

    @cached_property
    def _trace(self) -> Trace | None:
        return Trace.of_arguments(self._program, self._tool)

    def _streamed_string(self, key: str, is_laid_out: bool) -> Waiting[str]:
        separator = ", " if self._sent else ""
        self._send(f'{separator}"{inside_json_string(key)}": "')
        self._sent.add(key)
        text = yield from self._raw_text(is_laid_out, lambda piece: self._send(inside_json_string(piece)))
        self._send('"')
        return text

    def _json_text(self) -> Waiting[str]:
        """The text up to the closing tag. A string within it may spell that tag."""
        source = self._source
        start = len(source.taken)
        with suppress(Unexpected):
            yield from read_value(source, discard)
        value = "".join(source.taken[start:])
        rest = yield from self._raw_text(False, discard)
        return (value + rest).rstrip(SPACING)

    def _raw_text(self, is_laid_out: bool, sink: Sink) -> Waiting[str]:
        """The text up to the closing tag, which may stand anywhere unless the value `is_laid_out`."""
        source = self._source
        endings = raw_endings(self._xml)
        tag = self._xml.value_close.strip(SPACING)
        misplaced = endings.misplaced if is_laid_out else (tag,)

        start = len(source.taken)
        stop = yield from source.until((endings.usual, *misplaced, *endings.banned), sink)
        text = "".join(source.taken[start:])
        if stop is None:
            raise Stopped
        if stop in endings.banned:
            self.errors.append(f"malformed call: expected {tag!r} before {stop!r}")
        else:
            source.take(len(stop if stop == endings.usual else tag))
        return text

    def _read_text(self, written: str) -> tuple[Any, list[str]]:
        starts = ("{", "[", "'", '"') if self._xml.quoted else ("{", "[")
        if self._xml.python and written.lstrip().startswith(starts):
            return read_json(python_as_json(written))
        return read_json(PYTHON_LITERALS.get(written.strip(), written))
