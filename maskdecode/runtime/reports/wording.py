"""A name, key or value as a report quotes it: without the markup that its format writes around it."""

import re

from maskdecode.formats import Format
from maskdecode.parser.trace import Word

_BEHIND_BARE_WORD = re.compile(rb"(?s)[\s,\]})<].*")
_BEHIND_NAME = re.compile(rb'(?s)["(){}<>\[\s].*')


class Wording:
    def __init__(self, format: Format) -> None:
        openings, closings = {"key": [""], "string": [""]}, {"key": ['"'], "string": ['"']}
        if xml := format.xml:
            # Behind raw text, the machine has read into the next tag before it knows that a key comes.
            openings = {"key": [xml.key_open, xml.key_open.lstrip()[1:]], "string": [*xml.types, ""]}
            closings["key"].append(xml.key_close)
            closings["string"] += xml.value_close, xml.value_close.lstrip()
        if keywords := format.keywords:
            openings["string"] = [keywords.quote]
            closings["key"].append(keywords.assign)
            closings["string"].append(keywords.quote)
        self._openings, self._closings = _encoded(openings), _encoded(closings)

    def plain(self, begun: bytes, rest: bytes, word: Word | None) -> bytes:
        """The word that began as `begun`, as far as `rest` takes it. With no word, the first sign."""
        if word not in ("key", "string"):
            behind = _BEHIND_NAME if word == "name" else _BEHIND_BARE_WORD
            return begun + behind.sub(b"", rest) or rest[:1]
        text = begun + rest
        first = max(len(each) for each in (b"", *self._openings[word]) if text.startswith(each))
        ends = (end for end in range(max(first, len(begun)), len(text)) if self._closes(text, end, word))
        return text[first : next(ends, None)] or rest[:1]

    def unquoted(self, raw: bytes, *, is_whole: bool) -> bytes:
        """A string, or as much as there is of it, without the markup before and behind."""
        first = max(len(each) for each in (b"", *self._openings["string"]) if raw.startswith(each))
        tags = [closing for closing in self._closings["string"] if len(closing) > 1]
        ends = [end for tag in tags if (end := raw.find(tag, first)) >= 0]
        text = raw[first : min(ends, default=None)]
        return text.rstrip(b",)").removesuffix(b'"').removesuffix(b"'") if is_whole and not ends else text

    def key_start(self, text: bytes) -> bytes | None:
        """How the key begins that `text` leads to, as far as it tells. None if it closes the object."""
        if any(opening.startswith(text) for opening in self._openings["key"]):
            return b""
        if text.lstrip(b" \n<").startswith((b"}", b")", b"]", b"/")):
            return None
        return self.plain(b"", text.lstrip(b", \n\"'"), "key")

    def _closes(self, text: bytes, at: int, word: str) -> bool:
        """A token may hold only the start of a closing."""
        return not text.endswith(b"\\", 0, at) and any(
            text.startswith(closing, at) or closing.startswith(text[at:]) for closing in self._closings[word]
        )


def _encoded(texts: dict[str, list[str]]) -> dict[str, list[bytes]]:
    return {word: [text.encode() for text in each] for word, each in texts.items()}
