"""What a model's logits are to a vocabulary: how many there are, and which of them end a turn."""

from collections.abc import Iterable
from typing import Any

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.formats import Format
from maskdecode.spec.checks import token_ids, whole_number
from maskdecode.tokens.vocabulary import Vocabulary

MAX_VOCAB_SIZE = 1 << 24


def width_of(vocabulary: Vocabulary, vocab_size: Any) -> int:
    if vocab_size is None:
        return len(vocabulary.spellings)
    try:
        return whole_number("vocab_size", vocab_size, least=vocabulary.own_size, most=MAX_VOCAB_SIZE)
    except MaskdecodeError:
        raise TokenizerError(
            f"vocab_size is {vocab_size!r}, and the tokenizer has {len(vocabulary.spellings):,} tokens. Pass "
            "the width of the model's logits, as in model.config.vocab_size."
        ) from None


def default_end_ids(vocabulary: Vocabulary, format: Format) -> list[int]:
    """The vocabulary's and the format's, but for any that the format writes within a turn."""
    ids = vocabulary.marker_ids
    ends = dict.fromkeys([*vocabulary.end_ids, *(ids[text] for text in format.ends if text in ids)])
    within = {ids.get(tag) for tag in format.tags}
    return [token for token in ends if token not in within] or list(ends)


def end_ids_of(vocabulary: Vocabulary, format: Format, given: Any, width: int, owner: str) -> tuple[int, ...]:
    """`given` is one id, several, or None for the default."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None:
        given = [token for token in default_end_ids(vocabulary, format) if token < width]
    try:
        ends = token_ids("eos_token_ids", given if isinstance(given, Iterable) else [given], width)
    except MaskdecodeError:
        raise TokenizerError(
            f"eos_token_ids is {given!r:.60}: pass token ids from 0 to {width - 1}."
        ) from None
    if not ends:
        raise TokenizerError(f"No token ends a turn of {owner}. Pass eos_token_ids=[...].")
    return tuple(dict.fromkeys(ends))
