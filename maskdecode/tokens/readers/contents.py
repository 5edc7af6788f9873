"""What a reader finds in a tokenizer."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

Encode = Callable[[str], Sequence[int]]

DummySpace = Literal["never", "first", "missing", "always"]
"""Where a tokenizer adds a space: nowhere, at the very start, to each text that lacks one, to each text."""


BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
SPACE_MARK = "▁"


class Contents(NamedTuple):
    """It pickles, and holds no reference to its tokenizer, so that the cache can let go of both."""

    spellings: list[bytes]  # by id; empty where an id has no token
    control: Collection[int]  # role, padding and end tokens: never text
    encode: Encode | None  # adds no space and no token. None: the longest token that fits wins
    added: Collection[int] = ()  # further tokens that are cut out of a text before it is encoded
    bos_id: int | None = None
    eos_id: int | None = None
    end_ids: tuple[int, ...] = ()  # all that end a turn. None given: `eos_id`, and those known by their text
    pad_id: int | None = None
    chat_template: str | None = None
    dummy_space: DummySpace = "never"
    strip_before: Collection[str] = ()  # the markup tokens that swallow the whitespace before them
    strip_after: Collection[str] = ()


class WithoutDummySpace:
    """Wraps an `Encode` that puts a space before each text."""

    _LEAD = "\x01"  # takes the space, and merges with nothing behind it

    def __init__(self, encode: Encode) -> None:
        self._encode, self._skipped = encode, len(encode(self._LEAD))

    def __call__(self, text: str) -> Sequence[int]:
        return self._encode(self._LEAD + text)[self._skipped :]


def sentencepiece_spelling(piece: str) -> bytes:
    byte = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()


def is_from(package: str, value: Any) -> bool:
    """Whether the class of `value`, or one of its bases, is from `package`. Nothing is imported."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def tokenizer_name(tokenizer: Any) -> str:
    path = getattr(tokenizer, "name_or_path", None) or getattr(tokenizer, "model_path", None)
    return f"{type(tokenizer).__name__} {path!r}" if path else type(tokenizer).__name__
