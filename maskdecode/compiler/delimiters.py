"""How the keys and scalars of one level of a syntax are spelled, as shapes that hold their own delimiters."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import ANY_TEXT, Dfa, complement, finished, from_words, intersect
from maskdecode.automata.nfa import concatenate, unite
from maskdecode.automata.work import metered, spend
from maskdecode.formats import KeywordArguments, XmlArguments
from maskdecode.formats.prose import raw_endings
from maskdecode.formats.record import JSON_TYPES
from maskdecode.formats.spelling import SPACING
from maskdecode.schema.scalars.lengths import text_shape
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text
from maskdecode_kernels.machine.layout import Style

_PYTHON_SPELLINGS = {"true": "True", "false": "False", "null": "None"}
_LITERAL_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}
_WHITESPACE = " \t\r\n"
_NO_LABELS = ("",) * len(JSON_TYPES)


@dataclass(frozen=True)
class Delimiters:
    """With no fields given, JSON's: the machine itself reads quotes, colons and escapes."""

    style: int = 0
    comma: str = ","
    bracket: str = "}"  # that closes an object
    closer: str = ""  # in XML, what stands among the keys and closes it
    key_open: str = ""
    key_close: str = ""
    not_in_keys: str = ""  # characters; an XML key that is declared may hold them all the same
    before: tuple[str, ...] = _NO_LABELS  # a value of each of JSON_TYPES
    after_string: str = ""
    after_bare: str = ""  # a number, boolean or null
    not_in_strings: tuple[str, ...] = ()
    other_endings: tuple[str, ...] = ()  # of a string that nothing constrains
    missing_bytes: bytes = b""

    @property
    def is_respelled(self) -> bool:
        return self.style not in (0, Style.COMPACT)

    @property
    def blurs_types(self) -> bool:
        """Whether nothing tells the string `5` from the number."""
        return bool(self.style & Style.RAW_SCALARS) and not self.before[0]

    @cached_property
    def stops(self) -> str:
        """The characters that the kernels always step through in raw text, since they may help to end it."""
        texts = (self.after_string, *self.not_in_strings) if self.style & Style.RAW_SCALARS else ()
        return "".join(sorted({*(text[end] for text in texts for end in (0, -1)), *self._missing_ascii}))

    @cached_property
    @metered()
    def any_key(self) -> Text:
        return self.keys(Text()) or Text()

    @property
    def key_limit(self) -> str:
        return f"the format cannot write an undeclared key that holds one of {self.not_in_keys!r}"

    def lacks_a_byte_of(self, text: str) -> bool:
        """Whether the vocabulary cannot spell it raw."""
        if not (self.missing_bytes and self.style & Style.RAW_SCALARS):
            return False
        return not set(self.missing_bytes).isdisjoint(text.encode(errors="surrogatepass"))

    def key(self, key: str) -> str | None:
        """A declared key as it is written, if it can be."""
        if not self.style & Style.RAW_KEYS:
            return key
        if self.closer:
            is_writable = (key + self.key_close).find(self.key_close) == len(key)
        else:
            is_writable = key == key.strip(_WHITESPACE) and set(key).isdisjoint(self.not_in_keys)
        is_spelled = set(self.missing_bytes).isdisjoint(key.encode(errors="surrogatepass"))
        return self.key_open + key + self.key_close if is_writable and is_spelled else None

    def keys(self, keys: Text) -> Text | None:
        """Those of some undeclared keys that can be written."""
        if not self.style & Style.RAW_KEYS:
            return keys
        language = intersect(self._spellable(keys.language), self._writable_keys)
        return _enclosed(self.key_open, replace(keys, language=language), self.key_close, ANY_TEXT)

    def loses_keys(self, keys: Text) -> bool:
        if not self.style & Style.RAW_KEYS:
            return False
        return keys.language is ANY_TEXT or any(
            first <= ord(character) <= last
            for edges in keys.language.edges
            for first, last, _ in edges
            for character in self.not_in_keys
        )

    def text(self, text: Text) -> Text | None:
        if not self.style & Style.RAW_SCALARS:
            return text
        if text == Text() and self.other_endings:
            return self._free_text
        spellable = replace(text, language=self._spellable(text.language))
        return _enclosed(self.before[0], spellable, self.after_string, self._ended_once)

    def scalar(self, shape: Shape) -> Shape | None:
        """None if none of its values can be written."""
        is_raw = self.style & Style.RAW_SCALARS
        if isinstance(shape, Literals):
            words = [
                (self._label(_LITERAL_TYPES.get(word, "number")), spelling)
                for word in shape.spellings
                for spelling in {word, _PYTHON_SPELLINGS.get(word, word)}
            ]
            return Literals(frozenset(label + spelling + self.after_bare for label, spelling in words))
        if isinstance(shape, Text):
            return self.text(shape)
        if isinstance(shape, Strings) and is_raw:
            kept = [self.before[0] + word + self.after_string for word in shape.values if self.fits(word)]
            return Strings(frozenset(kept)) if kept else None
        if isinstance(shape, Number) and is_raw and self.after_bare:
            before, after = self._label("number"), self.after_bare
            has_digits = any(character in "0123456789" for character in before + after)
            language = _number_between(before, shape.language, after)
            return Number(language, 1 if has_digits else shape.multiple_of)
        return shape

    def openers(self, shapes: list[Shape]) -> list[Shape]:
        """Where a label stands before a bracket, the two are a word among the scalars."""
        kinds = ((Object, "object", "{"), (Array, "array", "[")) if self.style & Style.TYPED else ()
        return [
            Strings(frozenset({self._label(name) + bracket}))
            for kind, name, bracket in kinds
            if any(isinstance(shape, kind) for shape in shapes)
        ]

    def _label(self, json_type: str) -> str:
        return self.before[JSON_TYPES.index(json_type)]

    def fits(self, word: str) -> bool:
        """Whether a listed string can be written."""
        written = word + self.after_string[:-1]
        ends_early = any(text in written for text in self.not_in_strings + self.other_endings)
        return not ends_early and not self.lacks_a_byte_of(word)

    def _spellable(self, language: Dfa) -> Dfa:
        """A pattern may demand a character that the vocabulary lacks. Any text can do without."""
        return language if language is ANY_TEXT else intersect(language, _without(self._missing_ascii))

    @cached_property
    def _missing_ascii(self) -> str:
        return "".join(chr(byte) for byte in self.missing_bytes if byte < 0x80)

    @cached_property
    @metered()
    def _writable_keys(self) -> Dfa:
        keys = _without(self.not_in_keys)
        if self.closer:
            return keys
        space = from_words(_WHITESPACE)
        return intersect(keys, complement(unite(concatenate(space, ANY_TEXT), concatenate(ANY_TEXT, space))))

    @cached_property
    @metered()
    def _ended_once(self) -> Dfa:
        """The texts that hold nothing which ends or spoils a string, but at their very end."""
        stops = from_words(self.not_in_strings + self.other_endings)
        one_more = complement(from_words([""]))
        return complement(concatenate(ANY_TEXT, stops, one_more))

    @cached_property
    @metered()
    def _free_text(self) -> Text | None:
        ended = concatenate(ANY_TEXT, from_words([self.after_string, *self.other_endings]))
        return text_shape(concatenate(from_words([self.before[0]]), intersect(ended, self._ended_once)))


def xml_delimiters(xml: XmlArguments, spacing: int, missing_bytes: bytes) -> Delimiters:
    delimiters = Delimiters(
        spacing | Style.XML | Style.RAW_KEYS | (Style.PYTHON if xml.quoted and xml.python else 0),
        closer=xml.end.lstrip(SPACING),
        key_open=xml.key_open.lstrip(SPACING),
        key_close=xml.key_close,
        not_in_keys="".join(dict.fromkeys(xml.key_close[0] + xml.key_close.strip()[0] + "\n")),
        missing_bytes=missing_bytes,
    )
    if xml.quoted:
        return delimiters
    usual, misplaced, _, banned = raw_endings(xml)
    return replace(
        delimiters,
        style=delimiters.style | Style.RAW_SCALARS | (Style.TYPED if xml.types else 0),
        before=xml.types or _NO_LABELS,
        after_string=usual,
        after_bare=usual,
        not_in_strings=(usual, *banned),
        other_endings=misplaced,
    )


def keyword_delimiters(keywords: KeywordArguments, spacing: int, missing_bytes: bytes) -> Delimiters:
    signs = keywords.assign[0] + keywords.comma + keywords.end + keywords.quote[0]
    delimiters = Delimiters(
        spacing | Style.RAW_KEYS | Style.PYTHON,
        comma=keywords.comma,
        bracket=keywords.end,
        key_close=keywords.assign,
        not_in_keys="".join(dict.fromkeys(signs + (",}" if keywords.nested else "") + '"\n')),
        missing_bytes=missing_bytes,
    )
    if keywords.escaped:
        return delimiters
    return replace(
        delimiters,
        style=spacing | Style.RAW_KEYS | Style.RAW_SCALARS,
        before=(keywords.quote, *_NO_LABELS[1:]),
        after_string=keywords.quote,
        not_in_strings=keywords.string_endings,
    )


def _enclosed(before: str, text: Text, after: str, within: Dfa) -> Text | None:
    """`within` holds the text and `after` together."""
    tags = len(before) + len(after)
    most = None if text.max_length is None else text.max_length + tags
    return text_shape(_between(before, text.language, after, within), text.min_length + tags, most)


@cached
def _between(before: str, language: Dfa, after: str, within: Dfa) -> Dfa:
    return concatenate(from_words([before]), intersect(concatenate(language, from_words([after])), within))


@cached
def _without(characters: Iterable[str]) -> Dfa:
    return complement(concatenate(ANY_TEXT, from_words(characters), ANY_TEXT)) if characters else ANY_TEXT


@cached
def _number_between(before: str, numbers: Dfa, after: str) -> Dfa:
    """No number goes on with the first character of `after`, so the automata need only be joined."""
    spend(len(numbers.arcs))
    shift, end = len(before), len(before) + numbers.states
    label = [((code, code, at + 1),) for at, code in enumerate(map(ord, before))]
    entry, *rest = [((code, code, end + at),) for at, code in enumerate(map(ord, after))]
    digits = []
    for state, edges in enumerate(numbers.edges):
        moved = [(first, last, target + shift) for first, last, target in edges]
        digits.append(tuple(sorted([*moved, *(entry if state in numbers.accepting else ())])))
    joined = Dfa.of((*label, *digits, *rest, ()), [end + len(rest)])
    return finished(joined.arcs, joined.accepts)
