"""Reads arguments that stand one in each XML element."""

import json
from contextlib import suppress
from typing import Any

from maskdecode.formats import XmlArguments
from maskdecode.formats.prose import raw_endings
from maskdecode.formats.spelling import SPACING
from maskdecode.schema.shapes import Array, Object, Strings, Text
from maskdecode.schema.unions import value_at
from maskdecode.text.arguments import (
    Validate,
    faults_of_unread_json,
    is_always_string,
    may_fit,
    read_json,
    type_raw_values,
    without_duplicates,
)
from maskdecode.text.scanner import Scanner, Sink, Stopped, Unexpected, Waiting
from maskdecode.text.transcoding import PYTHON_LITERALS, inside_json_string, python_as_json, read_value

_CONTAINERS = {"{": Object, "[": Array}


class Elements:
    """One call's. Strings go to `send` as they come. Other values wait: their type can depend on the rest."""

    def __init__(self, source: Scanner, xml: XmlArguments, alternatives: list[Object], send: Sink) -> None:
        self.errors: list[str] = []
        self._source, self._xml, self._alternatives, self._send = source, xml, alternatives, send
        self._endings = raw_endings(xml)
        self._tag = xml.value_close.strip(SPACING)
        self._followers = xml.key_open.lstrip(SPACING), xml.end.lstrip(SPACING)  # of an element
        self._sent: set[str] = set()

    def read(self, validate: Validate) -> Waiting[dict[str, Any]]:
        """The arguments, up to the format's `end`."""
        source, xml, alternatives = self._source, self._xml, self._alternatives
        declared = {key for alternative in alternatives for key in alternative.properties}
        key_open, _ = self._followers
        pairs: list[tuple[str, Any]] = []
        self._send("{")
        while (yield from source.accept(key_open)):
            key = yield from source.name((xml.key_close,), declared)
            pairs.append((key, (yield from self._value(key, pairs))))
            yield from source.whitespace()
        if source.stops_inside(key_open):
            raise Stopped
        arguments = without_duplicates(pairs, self.errors)
        if not (xml.types or xml.quoted):
            arguments = type_raw_values(arguments, alternatives, validate, self._read_text)
            self.errors += faults_of_unread_json(arguments, alternatives, self._read_text)
        unsent = {key: value for key, value in arguments.items() if key not in self._sent}
        rest = json.dumps(unsent, ensure_ascii=False)[1:]
        self._send(", " + rest if self._sent and unsent else rest)
        return arguments

    def _read_text(self, written: str) -> tuple[Any, list[str]]:
        starts = ("{", "[", "'", '"') if self._xml.quoted else ("{", "[")
        if self._xml.python and written.lstrip().startswith(starts):
            return read_json(python_as_json(written))
        return read_json(PYTHON_LITERALS.get(written.strip(), written))

    def _value(self, key: str, earlier: list[tuple[str, Any]]) -> Waiting[Any]:
        """The value if the format tells its type, and else its text."""
        source, xml = self._source, self._xml
        yield from source.expect(xml.key_close)
        spacing = xml.key_close.removeprefix(xml.key_close.rstrip(SPACING))
        is_laid_out = yield from source.accept(spacing)
        if xml.types:
            is_string = (yield from self._label()) == xml.types[0]
        else:
            is_string = not xml.quoted and is_always_string(self._alternatives, key)
        if is_string:
            self._send(f'{", " if self._sent else ""}"{inside_json_string(key)}": "')
            self._sent.add(key)
            text = yield from self._raw_text(is_laid_out, lambda piece: self._send(inside_json_string(piece)))
            self._send('"')
            return text

        # A string within an array or object may spell the closing tag.
        is_typed, start = bool(xml.types or xml.quoted), len(source.taken)
        if not is_typed:
            first = yield from source.peek()
            may_nest, may_be_string = _readings(self._alternatives, key, first)
            if may_nest and may_be_string:
                may_nest, may_be_string = _readings(self._left_by(earlier), key, first)
            if may_nest and may_be_string and (whole := (yield from self._whole_container())):
                if self._may_end_inside(key, whole, earlier):
                    self.errors.append(f"{key!r}: it can be read as JSON, or as a string that ends inside it")
                return whole
            if may_be_string or not may_nest:
                return (yield from self._raw_text(is_laid_out, lambda _: None))
        with suppress(Unexpected):
            yield from read_value(source, lambda _: None)
        text = "".join(source.taken[start:])
        text = (text + (yield from self._raw_text(False, lambda _: None))).rstrip(SPACING)
        if not is_typed:
            return text
        value, errors = self._read_text(text)
        self.errors += [f"{key!r}: {error}" for error in errors]
        return value

    def _label(self) -> Waiting[str]:
        for label in self._xml.types:
            if (yield from self._source.accept(label)):
                return label
        if any(map(self._source.stops_inside, self._xml.types)):
            raise Stopped
        yield from self._source.peek()
        raise Unexpected(self._xml.types[0])

    def _left_by(self, earlier: list[tuple[str, str]]) -> list[Object]:
        """The alternatives that these keys and raw values do not plainly rule out."""
        return [
            one
            for one in self._alternatives
            if all(may_fit(text, value_at(one, key).shapes, self._read_text) for key, text in earlier)
        ]

    def _whole_container(self) -> Waiting[str | None]:
        """The text of a well-formed array or object that fills its element. Else it reads nothing."""
        source, start = self._source, len(self._source.taken)
        with suppress(Stopped, Unexpected):
            yield from read_value(source, lambda _: None)
            yield from source.whitespace()
            text = "".join(source.taken[start:])
            if not self._read_text(text)[1] and (yield from source.accept(self._tag)):
                yield from source.whitespace()
                for follower in self._followers:
                    if (yield from source.sees(follower)):
                        return text.removesuffix(self._endings.usual.removesuffix(self._tag))
        source.put_back(start)
        return None

    def _may_end_inside(self, key: str, text: str, earlier: list[tuple[str, str]]) -> bool:
        """Whether a valid string could end within `text`, and the call go on from there."""
        string, _, rest = text.partition(self._endings.usual)
        goes_on = rest.lstrip(SPACING).startswith(self._followers)
        return goes_on and bool(self._left_by([*earlier, (key, string)]))

    def _raw_text(self, is_laid_out: bool, sink: Sink) -> Waiting[str]:
        """The text up to the closing tag, which may stand anywhere unless the value `is_laid_out`."""
        source, (usual, misplaced, _, banned) = self._source, self._endings
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            sink(piece)

        stop = yield from source.until((usual, *(misplaced if is_laid_out else [self._tag]), *banned), add)
        if stop is None:
            raise Stopped
        if stop in banned:
            self.errors.append(f"malformed call: expected {self._tag!r} before {stop!r}")
        else:
            source.take(len(usual if stop == usual else self._tag))
        return "".join(pieces)


def _readings(alternatives: list[Object], key: str, first: str) -> tuple[bool, bool]:
    """Whether the mask may read a value that starts so as an array or object, and whether as a string.

    Both can hold in a union, where the mask goes by the alternatives that earlier keys have left.
    """
    values = [value_at(one, key).shapes for one in alternatives]
    if first not in _CONTAINERS or any(Text() in shapes for shapes in values):
        return False, True
    flat = [shapes for shapes in values if not any(isinstance(s, _CONTAINERS[first]) for s in shapes)]
    return len(flat) < len(values), any(isinstance(s, Strings | Text) for shapes in flat for s in shapes)
