"""What a context says about the turn that follows it: the words that a call may take, and text to copy."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from maskdecode.parser.codec import Codec
from maskdecode.parser.headers import ids_between

RECENT_MESSAGES, MESSAGE_CHARACTERS = 4, 2_000
"""How much of the context is searched for values. Copies may come from all of it."""

_WORD = re.compile(r"[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_QUOTED = r"""(?<!\w)(?:'(?P<single>[^'\n]+)'|"(?P<double>[^"\n]+)"|`(?P<code>[^`\n]+)`)(?!\w)"""
# Each starts only where a run of its characters does, or a long run would be read again from every place.
_NAME = r"(?<![\w~/])(?=[\w~/]*?[A-Za-z_])[\w~/]+(?:[./@:_-][\w~/]+)+"
_PATH = r"(?<!/)/[\w./-]{0,200}\w"
_DATE = r"(?<!\d)\d+(?:[-:/]\d+)+"
_PROPER_NAME = r"(?<=[\w,] )[A-Z]\w+(?: (?:of |the )*[A-Z]\w*)*"
_PHRASE = re.compile(f"{_QUOTED}|(?P<plain>{_NAME}|{_PATH}|{_DATE}|{_PROPER_NAME})")

_ESCAPE = re.compile(rb"""\\([ntr"'\\/])""")
_ESCAPE_OR_QUOTE = re.compile(_ESCAPE.pattern + b'|"')
_ESCAPED = {b"n": b"\n", b"t": b"\t", b"r": b"\r"}
_END_OF_STRING = b"\0"
_MATCH_LENGTHS = (256, 96, 48, 24, 16, 10)


class Mention(NamedTuple):
    text: str
    start: int  # in `Evidence.request`


class Copy(NamedTuple):
    matched: int  # how many of the last bytes stand in the source too
    onward: bytes  # what follows them there, up to the end of its string


def words_in(text: str) -> set[str]:
    """Cut to their starts, so that `calculates` meets `calculation`."""
    return {word.lower()[:5] for word in _WORD.findall(text) if len(word) > 2}


def unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda found: _ESCAPED.get(found[1], found[1]), text)


def _strings_in(text: bytes) -> bytes:
    return _ESCAPE_OR_QUOTE.sub(lambda found: _ESCAPED.get(found[1], found[1]) or _END_OF_STRING, text)


class Evidence:
    """Of the ids before a turn. Each part is read when it is first needed."""

    def __init__(self, codec: Codec, context: Sequence[int]) -> None:
        self._codec, self._context = codec, context

    @cached_property
    def _text(self) -> bytes:
        return self._codec.vocabulary.spell(self._context)

    @cached_property
    def request(self) -> str:
        """The latest messages, the oldest first, without the tools' definitions."""
        codec = self._codec
        texts: list[str] = []  # the latest first
        whole = 0  # how many of them are of later messages than the one that is being read
        for start, stop in islice(codec.layout.stretches(self._context), 8 * RECENT_MESSAGES):
            if stop < len(self._context) and self._context[stop] in codec.end_ids:
                whole = len(texts)
            text = codec.vocabulary.spell(ids_between(self._context, start, stop)).decode(errors="ignore")
            if self._lists_tools(text):
                # The rest of that message tells how to call, unless the template has the question there too.
                behind_tools = text.rpartition("}")[2][-MESSAGE_CHARACTERS:]
                texts = texts[:whole] or [*texts, behind_tools]
                break
            if len(text.split()) > 1:  # and not a role's name
                texts.append(text[:MESSAGE_CHARACTERS])
        return "\n".join(reversed(texts[:RECENT_MESSAGES]))

    @cached_property
    def words(self) -> set[str]:
        return words_in(self.request)

    @cached_property
    def numbers(self) -> list[Mention]:
        return [Mention(found[0].replace(",", ""), found.start()) for found in _NUMBER.finditer(self.request)]

    @cached_property
    def phrases(self) -> list[Mention]:
        """What looks like a string argument: a quotation, a path or an id, a proper name."""
        groups = ((found, found.lastgroup or 0) for found in _PHRASE.finditer(self.request))
        return [Mention(found[group], found.start(group)) for found, group in groups]

    def copy(self, written: bytes, limit: int, earlier: bytes = b"") -> Copy | None:
        """What followed the longest end of `written`, where the context or the `earlier` turn has it last.

        It may stand there as it is, or in a JSON string.
        """
        sources = _strings_in(earlier), earlier, self._strings, self._text
        for length in dict.fromkeys(min(length, len(written)) for length in _MATCH_LENGTHS):
            for source in sources if length >= _MATCH_LENGTHS[-1] else ():
                start = source.rfind(written[-length:])
                if start >= 0 and (onward := source[start + length : start + length + limit]):
                    return Copy(length, onward.partition(_END_OF_STRING)[0])
        return None

    @cached_property
    def _strings(self) -> bytes:
        return _strings_in(self._text)

    def _lists_tools(self, message: str) -> bool:
        tools = self._codec.program.tools[-2:]
        return bool(tools) and all(
            tool.name in message and tool.description[:16] in message for tool in tools
        )
