"""What a context says about the turn that follows it: the words that a call may take, and text to copy."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from maskdecode.parser.codec import Codec
from maskdecode.parser.headers import ids_between
from maskdecode.runtime.drafts.copies import END_OF_PASSAGE, Copy, copy_from, sources_in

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


class Mention(NamedTuple):
    text: str
    start: int  # in `Evidence.request`


def words_in(text: str) -> set[str]:
    """Cut to their starts, so that `calculates` meets `calculation`."""
    return {word.lower()[:5] for word in _WORD.findall(text) if len(word) > 2}


class Evidence:
    """Of the ids before a turn. Each part is read when it is first needed."""

    def __init__(self, codec: Codec, context: Sequence[int]) -> None:
        self._codec, self._context = codec, context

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
        """What follows `written`, where the `earlier` part of the turn or the context has it last."""
        return copy_from([*sources_in(earlier), *self._sources], written, limit)

    @cached_property
    def _sources(self) -> tuple[bytes, bytes]:
        vocabulary = self._codec.vocabulary
        text = vocabulary.spell(self._context).decode(errors="ignore")
        return sources_in(vocabulary.markup_pattern.sub(END_OF_PASSAGE.decode(), text).encode())

    def _lists_tools(self, message: str) -> bool:
        tools = self._codec.program.tools[-2:]
        return bool(tools) and all(
            tool.name in message and tool.description[:16] in message for tool in tools
        )
