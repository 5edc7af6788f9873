"""Arguments in XML, as a rewriting of the normal form: each key and scalar gets its tags as part of its text.

The machine then reads them as it reads JSON's, less quotes and escapes. Arrays and objects stay JSON.
"""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from maskdecode.formats import XmlArguments
from maskdecode.schema.automata import (
    Dfa,
    TooManyStates,
    complement,
    concatenate,
    containing,
    from_words,
    intersect,
    unite,
)
from maskdecode.schema.pruning import NOTHING, prune
from maskdecode.schema.shapes import Literals, Number, Object, Shape, Strings, Text, Unenforced, Value
from maskdecode.schema.text import text_shape

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "null": "None"}


@cache
def raw_syntax(xml: XmlArguments) -> "RawSyntax":
    return RawSyntax(xml)


class RawSyntax:
    def __init__(self, xml: XmlArguments) -> None:
        self._xml = xml
        self.closer = xml.end  # stands among the keys
        self.key_stops = xml.key_close
        self._value_end = xml.value_close.rstrip("\n")
        self._values = complement(containing(self._value_end))
        self._keys = complement(unite(*map(containing, xml.key_close)))
        self._enclosed = lru_cache(maxsize=256)(self._enclose)

    def rewrite(self, tool: str, root: Value) -> tuple[Value, list[Unenforced]]:
        """The arguments that can be written in XML, and what was relaxed to write them."""
        relaxed: list[Unenforced] = []

        @cache
        def raw(value: Value) -> Value:
            # Any JSON is a raw string too, so beside a free string nothing else can be told apart.
            shapes = [Text()] if Text() in value.shapes else value.shapes
            try:
                written = [self.terminated(shape) for shape in shapes]
            except TooManyStates as error:
                relaxed.append(Unenforced(tool, value.path, "pattern", f"with the closing tag, {error}"))
                written = [self.terminated(Text())]
            kept = [shape for shape in written if shape]
            return Value(kept, value.path) if kept else NOTHING

        rewritten = Value([self._object(shape, raw) for shape in root.shapes if isinstance(shape, Object)])
        prune([rewritten])
        if root.shapes and not rewritten.shapes:
            reason = (
                "a key or value that it needs holds the format's closing tag, so the tool is never offered"
            )
            relaxed.append(Unenforced(tool, "", "schema", reason))
        return rewritten, relaxed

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
            return self._enclosed("", shape, self._values, close)
        if isinstance(shape, Number):
            return Number(_followed_by(shape.language, close), shape.multiple_of)
        return shape

    def _object(self, shape: Object, raw: Any) -> Object:
        before, after = self._xml.key_open, self._xml.key_close
        tagged = {key: before + key + after for key in shape.properties}
        properties = {tagged[key]: raw(value) for key, value in shape.properties.items() if after not in key}
        # A key that cannot be written keeps a slot, under a name that starts no other.
        for number, key in enumerate(key for key in shape.properties if after in key):
            tagged[key] = f"\0{number}\0"
            properties[tagged[key]] = NOTHING
        extra_keys = (
            self._enclosed(before, shape.extra_keys, self._keys, after) if shape.extra.shapes else None
        )
        return replace(
            shape,
            properties=properties | {self.closer: NOTHING},
            extra=raw(shape.extra) if extra_keys else NOTHING,
            extra_keys=extra_keys or Text(),
            required=frozenset(map(tagged.__getitem__, shape.required)),
            dependents={
                tagged[key]: frozenset(map(tagged.__getitem__, needed))
                for key, needed in shape.dependents.items()
            },
        )

    def _enclose(self, before: str, text: Text, writable: Dfa, after: str) -> Text | None:
        inner = intersect(text.language, writable)
        language = concatenate(concatenate(from_words([before]), inner), from_words([after]))
        tags = len(before) + len(after)
        most = None if text.max_length is None else text.max_length + tags
        return text_shape(language, text.min_length + tags, most)


@lru_cache(maxsize=256)
def _followed_by(numbers: Dfa, close: str) -> Dfa:
    """`close` starts with a character that sorts before any in a number."""
    start = len(numbers.edges)
    entry, *rest = [((code, code, start + at),) for at, code in enumerate(map(ord, close))]
    edges = [entry * (state in numbers.accepting) + edges for state, edges in enumerate(numbers.edges)]
    return Dfa((*edges, *rest, ()), frozenset({start + len(rest)}))
