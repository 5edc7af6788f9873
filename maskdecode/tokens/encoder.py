"""From text to ids that spell exactly its bytes, with markup tokens only where they are asked for."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from maskdecode.errors import MaskdecodeWarning
from maskdecode.tokens.markers import any_of
from maskdecode.tokens.readers.contents import Contents


class Encoder:
    """Checks whatever the tokenizer's own `encode` returns, and mends what it dropped or changed."""

    def __init__(self, contents: Contents, added: Mapping[str, int], markup: Mapping[str, int]) -> None:
        self._contents, self._spellings = contents, contents.spellings
        self._added, self._markup = added, markup
        self._markup_ids = frozenset({*contents.control, *markup.values()})
        self._splitters: dict[frozenset[str], re.Pattern[str]] = {}

    def text(self, text: str, tags: Collection[str] = ()) -> list[int]:
        ids: list[int] = []
        for position, piece in enumerate(self._splitter(frozenset(tags)).split(text)):
            ids += [self._added[piece]] if position % 2 else self._plain(piece)
        return ids

    def single_bytes(self, spelling: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in spelling]

    def template(self, pieces: list[str], first: bool) -> list[int]:
        ids: list[int] = []
        for position, piece in enumerate(pieces):
            if position % 2:
                ids.append(self._markup[piece])
                continue
            if position > 0 and pieces[position - 1] in self._contents.strip_after:
                piece = piece.lstrip()
            if position + 1 < len(pieces) and pieces[position + 1] in self._contents.strip_before:
                piece = piece.rstrip()
            if piece and (first or position > 0):
                piece = self._with_dummy_space(piece, at_start=position == 0)
            ids += self.text(piece)
        return ids

    def _with_dummy_space(self, text: str, at_start: bool) -> str:
        dummy_space = self._contents.dummy_space
        if_missing = dummy_space == "missing" or (dummy_space == "first" and at_start)
        return " " + text if dummy_space == "always" or (if_missing and text[0] != " ") else text

    def _splitter(self, tags: frozenset[str]) -> re.Pattern[str]:
        if tags not in self._splitters:
            ordinary = self._added.keys() - self._markup.keys()
            self._splitters[tags] = any_of(ordinary | (tags & self._markup.keys()))
        return self._splitters[tags]

    def _plain(self, text: str) -> list[int]:
        if (ids := self._exactly(text)) is not None:
            return ids
        awkward = [character for character in set(text) if self._exactly(character) is None]
        if not awkward:  # the tokenizer found a markup token, or gave up on the text as a whole
            return self._plain(text[: len(text) // 2]) + self._plain(text[len(text) // 2 :])
        ids = []
        for position, piece in enumerate(any_of(awkward).split(text)):
            ids += self._awkward(piece) if position % 2 else self._plain(piece)
        return ids

    def _exactly(self, text: str) -> list[int] | None:
        """None where the tokenizer would drop, change or refuse something, or write a markup token."""
        encode = self._contents.encode or self._longest_matches
        try:
            wanted = text.encode()
            ids = list(encode(text)) if text else []
        except ValueError:
            return None
        is_exact = b"".join([self._spellings[token] for token in ids]) == wanted
        return ids if is_exact and self._markup_ids.isdisjoint(ids) else None

    def _awkward(self, character: str) -> list[int]:
        try:
            return self.single_bytes(character.encode())
        except (KeyError, UnicodeEncodeError):
            message = f"The tokenizer cannot spell {character!a}, so the model reads U+FFFD in its place."
            warnings.warn(message, MaskdecodeWarning, stacklevel=2)
            return [self._byte_ids[byte] for byte in "\ufffd".encode() if byte in self._byte_ids]

    def _longest_matches(self, text: str) -> Sequence[int]:
        """Stops where no token fits."""
        wanted = text.encode()
        by_spelling, longest = self._text_ids
        ids, start = [], 0
        while start < len(wanted):
            ends = range(min(start + longest[wanted[start]], len(wanted)), start, -1)
            if (end := next((end for end in ends if wanted[start:end] in by_spelling), None)) is None:
                break
            ids.append(by_spelling[wanted[start:end]])
            start = end
        return ids

    @cached_property
    def _text_ids(self) -> tuple[dict[bytes, int], list[int]]:
        """The tokens by their spelling, and for each byte the length of the longest that starts with it."""
        by_spelling, longest = dict(self._text_tokens()), [0] * 256
        for spelling in by_spelling:
            longest[spelling[0]] = max(longest[spelling[0]], len(spelling))
        return by_spelling, longest

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {spelling[0]: token for spelling, token in self._text_tokens() if len(spelling) == 1}

    def _text_tokens(self) -> Iterable[tuple[bytes, int]]:
        tokens = enumerate(self._spellings)
        return ((spelling, token) for token, spelling in tokens if spelling and token not in self._markup_ids)
