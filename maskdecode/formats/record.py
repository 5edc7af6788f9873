"""A wire format as data. The mask, the parser, prefills and the writer of calls all follow one record."""

import re
from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, NamedTuple

from maskdecode.errors import MaskdecodeError
from maskdecode.formats.spelling import HASH, ID_CHARACTER, ID_MEMBER, NAME, SLOT, SPACING, parts

JSON_TYPES = ("string", "number", "boolean", "null", "object", "array")


class Markers(NamedTuple):
    """The markers around free text, with the whitespace that the template writes beside them."""

    open: str
    close: str


KNOWN_THINKING = (Markers("<think>", "</think>"), Markers("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class XmlArguments:
    """Arguments as `key_open KEY key_close VALUE value_close`, repeated, and then `end`.

    >>> XmlArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>", end="</tool_call>").end
    '</tool_call>'
    """

    key_open: str
    key_close: str
    value_close: str
    end: str
    _: KW_ONLY
    types: tuple[str, ...] = ()  # what stands between `key_close` and a value of each of JSON_TYPES
    quoted: bool = False  # False: a string is raw text
    python: bool = False  # whether arrays and objects are Python's, beside JSON's

    def fault(self) -> str | None:
        texts = (self.key_open, self.key_close, self.value_close, self.end)
        key_open, end = self.key_open.lstrip(SPACING), self.end.lstrip(SPACING)
        if not all(text.strip() for text in texts):
            return "give each text of `xml` a visible character"
        if key_open.startswith(end) or end.startswith(key_open):
            return "let neither of `key_open` and `end` begin the other"
        if self.value_close.rstrip(SPACING)[-1] in "{[" or not _is_sign(self.value_close[0]):
            return "start and end `value_close` with signs that no value holds there"
        if self.types and (len(self.types) != len(JSON_TYPES) or self.quoted):
            return f"give `types` a text for each of {', '.join(JSON_TYPES)}, and leave strings raw"
        if self.types and any(a != b and a.startswith(b) for a in self.types for b in self.types):
            return "let no text of `types` begin another"
        if self.types and self.types[0] in self.types[1:]:
            return "give strings a text of their own in `types`"
        return None


@dataclass(frozen=True)
class KeywordArguments:
    """Arguments as `KEY assign VALUE`, joined by `comma`, and then `end`. The format's `middle` opens them.

    >>> KeywordArguments(":", "}", quote='<|"|>', escaped=False, nested=True).comma
    ','
    """

    assign: str = "="
    end: str = ")"
    _: KW_ONLY
    comma: str = ","
    quote: str = '"'  # around a string
    escaped: bool = True  # True: strings are Python's or JSON's. False: raw text between two of `quote`
    nested: bool = False  # True: objects and strings are written so at every depth. False: as Python or JSON
    python: bool = False  # whether the template writes True and None. Both spellings are read

    @property
    def string_endings(self) -> tuple[str, ...]:
        """What a raw string cannot hold. A quote of one character ends it only before `comma` or `end`."""
        return (self.quote,) if len(self.quote) > 1 else (self.quote + self.comma, self.quote + self.end)

    def fault(self) -> str | None:
        signs = self.end + self.comma
        if len(self.end) != 1 or len(self.comma) != 1 or not _is_punctuation(signs) or self.end == self.comma:
            return "make `end` and `comma` of `keywords` two different ASCII signs"
        if not self.assign[:1].strip() or self.assign[0].isalnum():
            return "start `assign` with a sign"
        if not self.quote or self.quote[0].isalnum() or self.quote[0] in f"{{[-{SPACING}{signs}":
            return "start `quote` with a sign that starts no other value"
        if self.escaped and self.quote not in ("'", '"'):
            return "quote escaped strings with ' or \""
        if self.nested and not self.escaped and len(self.quote) == 1:
            return "escape nested strings, or quote them with a marker"
        return None


def _is_sign(character: str) -> bool:
    return not character.isalnum() and character not in ".-+"


def _is_punctuation(signs: str) -> bool:
    return all("!" <= sign <= "~" and _is_sign(sign) and sign not in "\"'\\" for sign in signs)


@dataclass(frozen=True)
class Format:
    """A turn's calls are `opening lead CALL (separator CALL)* closing`.

    A CALL is `head NAME middle ARGUMENTS tail`. The texts are as the model's template writes them, but
    whitespace is free except in `opening`. They may hold the slots {name}, {id}, {index} and {number}.

    >>> call = Format("call", "<call", lead=' name="', head="", middle='">', tail="</call>", separator=None)
    >>> guide = md.compile([{"name": "get_time"}], tokenizer, format=call)
    """

    name: str
    opening: str
    lead: str
    head: str
    middle: str
    tail: str
    separator: str | None  # None: one call a turn
    closing: str = ""
    tags: tuple[str, ...] = ()  # markers that are no prose. Tokens that the other fields spell are added
    prose_first: bool = True  # False: `opening` opens a call only at the very start of a turn
    xml: XmlArguments | None = None  # with neither this nor `keywords`, the arguments are a JSON object
    _: KW_ONLY
    keywords: KeywordArguments | None = None
    compact: bool = False  # whether the template writes no space after a colon or a comma
    margin: str = ""  # what the template writes before `opening` in a turn without text
    other_openings: tuple[str, ...] = ()  # further spellings of `opening lead head`
    other_middles: tuple[str, ...] = ()
    thinking: Markers | None = None  # None: a well-known pair, if the vocabulary has one
    thinking_closes_alone: bool = False  # whether a turn may start with the closer, for no thinking
    text: Markers | None = None  # around the text that ends a turn. None: text is bare
    preamble: Markers | None = None  # around text that calls follow, where `text` is set
    ends: tuple[str, ...] = ()  # tokens that end a turn, beside the vocabulary's own
    headers: tuple[str, ...] = ()  # what a prompt ends in before a turn. None given: ask the template

    def __post_init__(self) -> None:
        """Refuse what the mask and the parser could not read alike."""
        for field in fields(self):
            object.__setattr__(self, field.name, self._checked(field.name, getattr(self, field.name)))
        arguments = self.xml or self.keywords
        if fault := self._fault() or (arguments and arguments.fault()):
            raise MaskdecodeError(f"Format {self.name!r} cannot be followed: {fault}.")

    def _checked(self, field: str, value: Any) -> Any:
        """Lists become tuples, so that a format can be a cache's key."""
        is_texts = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        if field in ("tags", "other_openings", "other_middles", "ends", "headers"):
            if is_texts and all(value):
                return tuple(value)
            wanted = "a tuple of texts"
        elif field in ("thinking", "text", "preamble"):
            if value is None or (is_texts and len(value) == 2):
                return value and Markers(*value)
            wanted = "a pair of texts, which open and close"
        elif field in ("xml", "keywords"):
            kind = XmlArguments if field == "xml" else KeywordArguments
            if value is None or isinstance(value, kind):
                return value
            wanted = f"None or {kind.__name__}(...)"
        elif field in ("prose_first", "compact", "thinking_closes_alone"):
            return bool(value)
        elif isinstance(value, str) or (value is None and field == "separator"):
            return value
        else:
            wanted = "a text"
        raise MaskdecodeError(f"`{field}` of a Format is {value!r:.60}: pass {wanted}.")

    def _fault(self) -> str | None:
        member = ID_MEMBER.match(self.tail)
        tail = self.tail[member.end() :] if member else self.tail
        beside_middle = f"{self.lead}{self.head}{tail}{self.separator}{self.closing}"
        if not self.opening[:1].strip() and (self.opening or not self.text):
            return "start `opening` with a visible character"
        is_spaced_sign = re.match(r" [^\w\s.{-]", self.middle)
        if not (self.middle[:1].strip(" ") or is_spaced_sign) and (self.middle or not self.xml):
            return "start `middle` with what ends a name, which takes more than a space or a spaced word"
        if SLOT.match(self.middle):
            return "start `middle` with what ends a name, which cannot be a slot"
        if self.separator is not None and not (self.separator + self.head + self.closing).strip():
            return (
                "give `separator`, `head` or `closing` a visible character, to tell a further call from text"
            )
        if ID_CHARACTER in (beside_middle + self.middle).replace(HASH, ""):
            return f'write {HASH} for a plain #. Alone it is for an id, in a `tail` like \', "id": "####"}}\''
        if NAME in beside_middle or self.middle.count(NAME) > 1 or NAME in "".join(self.other_middles):
            return f"repeat the name only in `middle`, with one {NAME}"
        if self.xml and self.keywords:
            return "give `xml` or `keywords`, not both"
        if self.preamble and not (self.text and self.preamble.close.strip()):
            return "give `preamble` a visible closer, and `text` beside it"
        if not all(block.open.strip() for block in self.blocks):
            return "open `thinking`, `text` and `preamble` with a visible character"
        if self.thinking and not self.thinking.close.strip():
            return "close `thinking` with a visible character"
        return None

    @property
    def blocks(self) -> list[Markers]:
        return [block for block in (self.thinking, self.text, self.preamble) if block]

    def literals(self) -> Iterator[str]:
        """Every fixed text that a turn may hold."""
        calls = (self.lead, self.head, self.middle, self.tail, self.separator or "", self.closing)
        for text in (*calls, *self.other_openings, *self.other_middles):
            yield from parts(text)[::2]
        yield from (self.margin, self.opening, *(text for block in self.blocks for text in block))
        if xml := self.xml:
            yield from (xml.key_open, xml.key_close, xml.value_close, xml.end, *xml.types)
        if keywords := self.keywords:
            yield from (keywords.assign, keywords.quote)

    def fitted(self, markup: Collection[str]) -> "Format":
        """This format for a vocabulary whose markup tokens have these texts."""
        fitted = self
        if not self.thinking:
            pairs = [block for block in KNOWN_THINKING if block.open in markup and block.close in markup]
            pairs.sort(key=lambda block: block.open[0] != self.opening[:1])
            fitted = replace(self, thinking=pairs[0]) if pairs else self
        written = "\0".join(fitted.literals())
        tokens = sorted(text for text in markup if text in written)
        return replace(fitted, tags=tuple(dict.fromkeys([*self.tags, *tokens])))
