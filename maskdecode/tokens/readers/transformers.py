"""Reads a transformers tokenizer with the `tokenizers` backend."""

from typing import Any

from maskdecode.tokens.readers import tokenizers
from maskdecode.tokens.readers.contents import Contents, tokenizer_name


def fits(tokenizer: Any) -> bool:
    return getattr(tokenizer, "backend_tokenizer", None) is not None


def edition(tokenizer: Any) -> object:
    return tokenizers.edition(tokenizer.backend_tokenizer), tokenizer.special_tokens_map


def read(tokenizer: Any) -> Contents:
    backend, owner = tokenizer.backend_tokenizer, tokenizer_name(tokenizer)
    template = tokenizer.chat_template
    if isinstance(template, dict):
        template = template.get("tool_use", template.get("default"))
    return tokenizers.read(backend, owner, tokenizer.all_special_tokens)._replace(
        bos_id=tokenizer.bos_token_id,
        eos_id=tokenizer.eos_token_id,
        pad_id=tokenizer.pad_token_id,
        chat_template=template,
    )
