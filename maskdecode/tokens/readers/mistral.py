"""Reads mistral-common's tokenizers, Tekken and SentencePiece, and transformers' wrapper around them."""

import copy
from functools import partial
from typing import Any

from maskdecode.errors import TokenizerError
from maskdecode.tokens.readers.contents import (
    Contents,
    WithoutDummySpace,
    is_from,
    sentencepiece_spelling,
    tokenizer_name,
)


def fits(tokenizer: Any) -> bool:
    inner = _innermost(tokenizer)
    return is_from("mistral_common", inner) and hasattr(inner, "n_words")


def edition(tokenizer: Any) -> object:
    return None  # these take no further tokens


def read(tokenizer: Any) -> Contents:
    inner = copy.copy(_innermost(tokenizer))  # it shares the tables, and lets the user's object be freed
    template = _chat_template(inner, tokenizer_name(tokenizer))
    ids, encode = range(inner.n_words), partial(inner.encode, bos=False, eos=False)
    control = {*inner.special_ids, inner.unk_id}
    contents = Contents([], control, encode, bos_id=inner.bos_id, eos_id=inner.eos_id, chat_template=template)
    if hasattr(inner, "id_to_byte_piece"):  # Tekken
        spellings = [
            inner.id_to_piece(t).encode() if t in control else inner.id_to_byte_piece(t) for t in ids
        ]
        return contents._replace(spellings=spellings, pad_id=inner.pad_id)
    spellings = [sentencepiece_spelling(inner.id_to_piece(token)) for token in ids]
    # The template writes the space that SentencePiece puts behind each control token.
    return contents._replace(spellings=spellings, encode=WithoutDummySpace(encode), dummy_space="first")


def _innermost(tokenizer: Any) -> Any:
    """From transformers' wrapper, through the tokenizers of requests and of messages, to that of text."""
    for layer in ("tokenizer", "instruct_tokenizer", "tokenizer"):
        tokenizer = getattr(tokenizer, layer, tokenizer)
    return tokenizer


def _chat_template(inner: Any, owner: str) -> str:
    try:
        from mistral_common.integrations.chat_templates.chat_templates import (
            convert_tokenizer_to_chat_template,
        )

        template: str = convert_tokenizer_to_chat_template(inner.file_path)
    except Exception as error:  # it raises its own classes, and asserts
        raise TokenizerError(
            f"mistral-common cannot write a chat template for {owner} ({error}). Use version 1.13 or later, "
            "and load the tokenizer from a file that stays in place."
        ) from error
    return template
