"""A model's tokens as exact bytes, whichever library they came from."""

import re
import threading
import weakref
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from maskdecode.formats.spelling import MARKER
from maskdecode.tokens.encoder import Encoder
from maskdecode.tokens.markers import END_OF_TURN, TAG, USUAL_BOS, USUAL_EOS, any_of
from maskdecode.tokens.readers import plain, reader_of
from maskdecode.tokens.readers.contents import Contents, Encode


class Vocabulary:
    """The bytes of each token, as plain data. It is taken wherever a tokenizer is, and never changes.

    `control` are the ids that are never text, and `end_ids` those that end a turn. `encode` turns text into
    ids; without it the longest token that fits wins. `chat_template` is Jinja text, as in transformers.
    Members other than `spellings`, `control`, `end_ids`, `chat_template` and `from_tokenizer` are for the
    library's own layers.

    >>> tokens = [bytes([byte]) for byte in range(256)] + [b"<|end|>"]
    >>> md.compile([{"name": "get_time"}], md.Vocabulary(tokens, end_ids=[256])).vocab_size
    257
    """

    def __init__(
        self,
        spellings: Iterable[bytes],
        *,
        control: Iterable[int] = (),
        end_ids: Iterable[int] = (),
        encode: Encode | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.__setstate__(plain.completed(plain.read(spellings, control, encode), end_ids, chat_template))

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, *, end_ids: Iterable[int] = (), chat_template: str | None = None
    ) -> Self:
        """The vocabulary of any tokenizer that `compile` reads, with the end tokens or the template it lacks.

        >>> md.Vocabulary.from_tokenizer(tokenizer.backend_tokenizer, chat_template="...").spellings[2]
        b'<|im_end|>'
        """
        contents = reader_of(tokenizer).read(tokenizer)
        vocabulary = cls.__new__(cls)
        vocabulary.__setstate__(plain.completed(contents, end_ids, chat_template))
        return vocabulary

    def __getstate__(self) -> Contents:
        return self._contents

    def __setstate__(self, contents: Contents) -> None:
        self._contents, self.spellings = contents, contents.spellings
        self.control = frozenset(contents.control)
        self.chat_template, self.pad_id = contents.chat_template, contents.pad_id
        self.adds_space = contents.dummy_space != "never"  # as SentencePiece does before a text

        added = self._by_text(self.control.union(contents.added))
        control = self._by_text(self.control)
        # By text: the control tokens, and tags such as <tool_call> and <think>
        self.markup = {text: token for text, token in added.items() if TAG.fullmatch(text)} | control
        # The same, and any other added token that a format may use as a marker
        self.marker_ids = {text: token for text, token in added.items() if MARKER.fullmatch(text)}
        self.marker_ids |= self.markup
        self.markers = frozenset(self.marker_ids)
        self.own_size = len(self.spellings) - len(added)  # a model may lack some of the added tokens
        self._encoder = Encoder(contents, added | control, self.markup)

        def known(texts: Iterable[str]) -> list[int]:
            return [control[text] for text in texts if text in control]

        own_end = known(USUAL_EOS) if contents.eos_id is None else [contents.eos_id]
        self.end_ids = contents.end_ids or tuple(dict.fromkeys(own_end + known(END_OF_TURN)))
        named = {
            "bos_token": known(USUAL_BOS) if contents.bos_id is None else [contents.bos_id],
            "eos_token": self.end_ids if contents.eos_id is None else [contents.eos_id],
            "pad_token": [] if self.pad_id is None else [self.pad_id],
        }
        # What a chat template calls them
        self.named_tokens = {
            name: self.spell(ids[:1]).decode(errors="replace") for name, ids in named.items() if ids
        }
        self.indexes: dict[int, Any] = {}  # `lexicon.py` keeps its work here, by the number of tokens

    def __len__(self) -> int:
        return len(self.spellings)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,} tokens>"

    @cached_property
    def markup_pattern(self) -> re.Pattern[str]:
        """Finds the text of any markup token, as its one group."""
        return any_of(self.markup)

    @cached_property
    def missing_bytes(self) -> bytes:
        """The bytes of UTF-8 that are no token by themselves."""
        singles = {
            text for token, text in enumerate(self.spellings) if len(text) == 1 and token not in self.control
        }
        return bytes(byte for byte in (*range(0xC0), *range(0xC2, 0xF5)) if bytes([byte]) not in singles)

    def spell(self, ids: Iterable[int]) -> bytes:
        """Logits may be wider than the vocabulary. An id outside it, such as a medium's, spells nothing."""
        spellings = self.spellings
        return b"".join([spellings[token] for token in ids if 0 <= token < len(spellings)])

    def encode(self, text: str, tags: Collection[str] = ()) -> list[int]:
        """The tokenizer's own spelling of `text` in mid-sequence. Only `tags` become markup tokens.

        The ids spell exactly the bytes of `text`: nothing is normalised. A character that the vocabulary
        cannot spell becomes U+FFFD, with a warning.
        """
        return self._encoder.text(text, tags)

    def encode_bytes(self, spelling: bytes) -> list[int]:
        """One token for each byte. Raises KeyError if the vocabulary lacks one."""
        return self._encoder.single_bytes(spelling)

    def encode_template(self, pieces: list[str], *, first: bool) -> list[int]:
        """Encodes `[text, markup, text, ..., text]` with the spaces that the tokenizer adds and strips.

        `first` says that the pieces start the sequence.
        """
        return self._encoder.template(pieces, first)

    def _by_text(self, tokens: Iterable[int]) -> dict[str, int]:
        found = {}
        for token in sorted(tokens):
            with suppress(UnicodeDecodeError):  # no text can spell it
                found[self.spellings[token].decode()] = token
        found.pop("", None)
        return found


_cache: "weakref.WeakKeyDictionary[Any, tuple[object, Vocabulary]]" = weakref.WeakKeyDictionary()
_cache_lock = threading.Lock()


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """Reads a tokenizer once, and again only after its added or special tokens change."""
    if isinstance(tokenizer, Vocabulary):
        return tokenizer
    edition = reader_of(tokenizer).edition(tokenizer)
    with _cache_lock:
        if (entry := _cache.get(tokenizer)) is None or entry[0] != edition:
            entry = _cache[tokenizer] = edition, Vocabulary.from_tokenizer(tokenizer)
        return entry[1]
