"""Arguments in XML, as a rewriting of the normal form: each key and scalar gets its tags as part of its text.

The machine then reads them as it reads JSON's, less quotes and escapes. Arrays and objects stay JSON.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

from maskdecode.formats import XmlArguments
from maskdecode.schema.automata import (
    ANY_TEXT,
    Dfa,
    TooManyStates,
    complement,
    concatenate,
    containing,
    from_words,
    intersect,
    unite,
)
from maskdecode.schema.key_classes import KeyClass, one_class
from maskdecode.schema.objects import few_words
from maskdecode.schema.pruning import NOTHING, prune
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Unenforced, Value
from maskdecode.schema.text import text_shape
from maskdecode.schema.unions import value_at
from maskdecode_kernels.layout import MAX_DEPTH

RAW_STOPS = "\n>"
"""The characters that the kernels always step through in raw text, since a closing tag may hold them."""

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "null": "None"}
_TOO_LARGE = "with the format's tags around it, its automaton is too large"
_BLURRED = "a key takes any text in one alternative and JSON in another, which XML cannot tell apart"

_Report = Callable[[str, str], None]
"""Takes a keyword that was relaxed, and the reason."""


@cache
def raw_syntax(xml: XmlArguments) -> "RawSyntax":
    return RawSyntax(xml)


class RawSyntax:
    def __init__(self, xml: XmlArguments) -> None:
        self._xml = xml
        self.closer = xml.end  # stands among the keys
        self._value_end = xml.value_close.rstrip("\n")
        self._values = complement(containing(self._value_end))
        self._keys = complement(unite(*map(containing, xml.key_close)))
        self.any_key = self._key(Text()) or Text()

    def rewrite(self, tool: str, root: Value) -> tuple[Value, list[Unenforced]]:
        """The arguments that can be written in XML, and what was relaxed to write them."""
        relaxed: list[Unenforced] = []

        def report_at(path: str) -> _Report:
            return lambda keyword, reason: relaxed.append(Unenforced(tool, path, keyword, reason))

        objects = [shape for shape in root.shapes if isinstance(shape, Object)]
        blurred = _beside_free_text(objects) if len(objects) > 1 else set()
        if blurred:
            report_at("")("anyOf", _BLURRED)

        @cache
        def raw(value: Value) -> Value:
            return self._value(Value([Text()]) if value in blurred else value, report_at(value.path))

        rewritten = Value([self._object(shape, raw, report_at("")) for shape in objects])
        prune([rewritten])
        if root.shapes and not rewritten.shapes:
            reason = (
                "a key or value that it needs holds the format's closing tag, so the tool is never offered"
            )
            relaxed.append(Unenforced(tool, "", "schema", reason))
        return rewritten, list(dict.fromkeys(relaxed))

    def terminated(self, shape: Shape) -> Shape | None:
        """A value's shape with its closing tag, or None if all its texts hold that tag."""
        close = self._xml.value_close
        if isinstance(shape, Literals):
            words = {*shape.spellings, *(_PYTHON_SPELLINGS.get(word, word) for word in shape.spellings)}
            return Literals(frozenset(word + close for word in words))
        if isinstance(shape, Strings):
            words = {word + close for word in shape.values if self._value_end not in word}
            return Strings(frozenset(words)) if words else None
        if isinstance(shape, Text):
            return self._text(shape)
        if isinstance(shape, Number):
            return Number(_followed_by(shape.language, close), shape.multiple_of)
        return shape

    def _text(self, text: Text) -> Text | None:
        return _enclosed("", text, self._values, self._xml.value_close)

    def _key(self, keys: Text) -> Text | None:
        return _enclosed(self._xml.key_open, keys, self._keys, self._xml.key_close)

    def _value(self, value: Value, report: _Report) -> Value:
        # Any JSON is a raw string too, so beside a free string nothing else can be told apart.
        written = [
            _relaxing(self._text, shape, report) if isinstance(shape, Text) else self.terminated(shape)
            for shape in ([Text()] if Text() in value.shapes else value.shapes)
            if getattr(shape, "depth", 0) < MAX_DEPTH
        ]
        kept = [shape for shape in written if shape]
        return Value(kept, value.path) if kept else NOTHING

    def _key_classes(self, shape: Object, report: _Report) -> KeyClass:
        if len(shape.extras) < 2:
            return [
                (_relaxing(self._key, keys, lambda _, why: report("propertyNames", why)), value)
                for keys, value in shape.extras.items()
            ]
        try:
            return [(self._key(keys), value) for keys, value in shape.extras.items()]
        except TooManyStates:  # a class that was widened alone would take in keys of the others
            report("patternProperties", _TOO_LARGE)
            return one_class([shape], self.any_key)

    def _object(self, shape: Object, raw: Callable[[Value], Value], report: _Report) -> Object:
        before, after = self._xml.key_open, self._xml.key_close
        tagged = {key: before + key + after for key in shape.properties}
        properties = {tagged[key]: raw(value) for key, value in shape.properties.items() if after not in key}
        # A key that cannot be written keeps a slot, under a name that starts no other.
        for number, key in enumerate(key for key in shape.properties if after in key):
            tagged[key] = f"\0{number}\0"
            properties[tagged[key]] = NOTHING
        extras = {}
        for keys, value in self._key_classes(shape, report):
            if keys and (words := few_words(keys, len(shape.properties))) is not None:
                properties |= {word: raw(value) for word in words if word not in properties}
            elif keys:
                extras[keys] = raw(value)
        return replace(
            shape,
            properties=properties | {self.closer: NOTHING},
            extras=extras,
            required=frozenset(map(tagged.__getitem__, shape.required)),
            dependents={
                tagged[key]: frozenset(map(tagged.__getitem__, needed))
                for key, needed in shape.dependents.items()
            },
        )


def _beside_free_text(objects: list[Object]) -> set[Value]:
    """The values that must become free text, since their `{` or `[` would rule out a rival's free text."""
    keys = {key for shape in objects for key in shape.properties}
    columns = [{value_at(shape, key) for shape in objects} for key in keys]
    columns.append({value for shape in objects for value in shape.extras.values()})
    values = set().union(*columns)
    free = {value for value in values if Text() in value.shapes}
    nested = {value for value in values - free if any(isinstance(s, Array | Object) for s in value.shapes)}
    while found := {value for column in columns if column & free for value in column & nested} - free:
        free |= found
    return free & nested


def _relaxing(enclose: Callable[[Text], Text | None], text: Text, report: _Report) -> Text | None:
    """Tags multiply the states of a pattern, and of lengths that are closer together than a tag is long."""
    any_length, any_language = replace(text, min_length=0), replace(text, language=ANY_TEXT)
    for keyword, wider in [("", text), ("minLength", any_length), ("pattern", any_language)]:
        with suppress(TooManyStates):
            enclosed = enclose(wider)
            if keyword:
                report(keyword, _TOO_LARGE)
            return enclosed
    report("minLength", _TOO_LARGE)
    report("pattern", _TOO_LARGE)
    return enclose(Text(max_length=text.max_length))


def _enclosed(before: str, text: Text, writable: Dfa, after: str) -> Text | None:
    tags = len(before) + len(after)
    most = None if text.max_length is None else text.max_length + tags
    return text_shape(_tagged(before, text.language, writable, after), text.min_length + tags, most)


@lru_cache(maxsize=256)
def _tagged(before: str, language: Dfa, writable: Dfa, after: str) -> Dfa:
    inner = intersect(language, writable)
    return concatenate(concatenate(from_words([before]), inner), from_words([after]))


@lru_cache(maxsize=256)
def _followed_by(numbers: Dfa, close: str) -> Dfa:
    """`close` starts with a character that sorts before any in a number."""
    start = len(numbers.edges)
    entry, *rest = [((code, code, start + at),) for at, code in enumerate(map(ord, close))]
    edges = [entry * (state in numbers.accepting) + edges for state, edges in enumerate(numbers.edges)]
    return Dfa((*edges, *rest, ()), frozenset({start + len(rest)}))
