"""Reads a `tiktoken.Encoding`."""

from contextlib import suppress
from functools import partial
from typing import Any

from maskdecode.tokens.readers.contents import Contents, is_from


def fits(tokenizer: Any) -> bool:
    return is_from("tiktoken", tokenizer)


def edition(encoding: Any) -> object:
    return None  # an encoding never changes


def read(encoding: Any) -> Contents:
    spellings = [b""] * encoding.n_vocab
    for token in range(encoding.n_vocab):
        with suppress(KeyError):  # ids may have holes
            spellings[token] = encoding.decode_single_token_bytes(token)
    control = {encoding.encode(text, allowed_special="all")[0] for text in encoding.special_tokens_set}
    # A twin shares the encoding's tables and lets it be freed. `copy.copy` would build them anew.
    twin = object.__new__(type(encoding))
    vars(twin).update(vars(encoding))
    # On a very long run of spaces this raises ValueError, where `encode_ordinary` panics.
    return Contents(spellings, control, partial(twin.encode, disallowed_special=()))
