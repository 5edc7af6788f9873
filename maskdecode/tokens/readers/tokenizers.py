"""Reads a `tokenizers.Tokenizer`."""

import codecs
import json
from collections.abc import Collection
from functools import partial
from typing import Any

from maskdecode.errors import TokenizerError
from maskdecode.tokens.markers import CONTROL, TAG
from maskdecode.tokens.readers.contents import (
    BYTE_PIECE,
    SPACE_MARK,
    Contents,
    DummySpace,
    is_from,
    sentencepiece_spelling,
)


def fits(tokenizer: Any) -> bool:
    return is_from("tokenizers", tokenizer) and hasattr(tokenizer, "get_added_tokens_decoder")


def edition(tokenizer: Any) -> object:
    return tokenizer.get_vocab_size(with_added_tokens=True)


def read(backend: Any, owner: str = "Tokenizer", special: Collection[str] = ()) -> Contents:
    """`owner` names the tokenizer in errors. `special` are further control tokens."""
    is_byte_level = _is_byte_level(backend, owner)
    flagged = backend.get_added_tokens_decoder()
    ids = {text: backend.token_to_id(text) for text in special}
    added = {index: text for text, index in ids.items() if index is not None}
    control = set(added)
    control |= {i for i, token in flagged.items() if token.special or CONTROL.fullmatch(token.content)}
    added |= {index: token.content for index, token in flagged.items()}

    pieces = _pieces(backend, list(added))
    spellings = (
        _byte_level_spellings(pieces, owner) if is_byte_level else list(map(sentencepiece_spelling, pieces))
    )
    for index, text in list(added.items()):
        is_markup = index in control or TAG.fullmatch(text)
        if not is_byte_level and not is_markup and (SPACE_MARK in text or BYTE_PIECE.fullmatch(text)):
            spellings[index] = sentencepiece_spelling(text)
            del added[index]  # its text is not what it spells, so the model finds it, not the splitter
        else:
            spellings[index] = text.encode()

    plain, dummy_space = _plain_tokenizer(backend, is_byte_level)
    return Contents(
        spellings,
        control,
        partial(_encode, plain),
        added=set(added),
        pad_id=backend.padding["pad_id"] if backend.padding else None,
        dummy_space=dummy_space,
        strip_before={token.content for token in flagged.values() if token.lstrip},
        strip_after={token.content for token in flagged.values() if token.rstrip},
    )


def _encode(plain: Any, text: str) -> list[int]:
    ids: list[int] = plain.encode(text, add_special_tokens=False).ids
    return ids


def _is_byte_level(backend: Any, owner: str) -> bool:
    """True for byte-level BPE and False for SentencePiece with byte fallback. All else is refused."""
    steps = _steps(backend.decoder)
    kinds = {step["type"] for step in steps}
    marks_words = any(
        getattr(backend.model, affix, None) for affix in ("end_of_word_suffix", "continuing_subword_prefix")
    )
    if kinds == {"ByteLevel"} and not marks_words:
        return True
    replacements = [(step["pattern"], step["content"]) for step in steps if step["type"] == "Replace"]
    replaces_mark = replacements == [({"String": SPACE_MARK}, " ")]
    restores_spaces = replaces_mark if replacements else "Metaspace" in kinds
    known = kinds <= {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}
    if known and restores_spaces and "ByteFallback" in kinds and not marks_words:
        return False
    raise TokenizerError(
        f"Cannot read {owner} as exact bytes: it is a {type(backend.model).__name__} "
        f"model decoded by {' + '.join(sorted(kinds)) or 'nothing'}. Use a model whose tokenizer is "
        "byte-level BPE, or SentencePiece with byte fallback."
    )


def _steps(component: Any) -> list[dict[str, Any]]:
    """The settings of a normalizer, pre-tokenizer or decoder, with sequences flattened."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        inner = step.get("normalizers") or step.get("pretokenizers") or step.get("decoders") or []
        return [leaf for item in inner for leaf in flatten(item)]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _pieces(backend: Any, added_ids: list[int]) -> list[str]:
    """The model's own text for each id. It is empty for holes and for added tokens."""
    pieces = list(map(backend.model.id_to_token, range(backend.get_vocab_size(with_added_tokens=False))))
    if None in pieces:  # the ids have holes, and so go on past their count
        by_id = {index: piece for piece, index in backend.get_vocab(with_added_tokens=False).items()}
        pieces = [by_id.get(index, "") for index in range(max(by_id) + 1)]
    pieces += [""] * (max(added_ids, default=0) + 1 - len(pieces))
    for index in added_ids:
        pieces[index] = ""
    return pieces


def _byte_level_spellings(pieces: list[str], owner: str) -> list[bytes]:
    # A visible Latin-1 character stands for its own byte, and the other bytes count up from U+0100.
    stand_ins = iter(range(0x100, 0x200))
    is_visible = [chr(byte).isprintable() and byte != 0x20 for byte in range(256)]
    table = {byte if is_visible[byte] else next(stand_ins): byte for byte in range(256)}
    try:
        return [codecs.charmap_encode(piece, "strict", table)[0] for piece in pieces]
    except UnicodeEncodeError as error:
        raise TokenizerError(
            f"Cannot read {owner} as exact bytes: its token {error.object!r} is not in "
            "the byte-level alphabet. Register that token with `add_tokens`."
        ) from None


def _plain_tokenizer(backend: Any, is_byte_level: bool) -> tuple[Any, DummySpace]:
    """A private pipeline around the same model, with nothing in it that adds to a text or changes it."""
    from tokenizers import Tokenizer

    dummy_space: DummySpace = "never"
    if any(step["type"] == "Prepend" for step in _steps(backend.normalizer)):
        dummy_space = "always"
    splitters = _steps(backend.pre_tokenizer)
    for step in splitters:
        if step["type"] == "Metaspace" and step["prepend_scheme"] != "never":
            dummy_space = "first" if step["prepend_scheme"] == "first" else "missing"
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel" and step["add_prefix_space"]:
            dummy_space = "missing"
            step["add_prefix_space"] = False
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    settings = {
        "normalizer": None if is_byte_level else mark_spaces,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    plain = Tokenizer.from_str(json.dumps(settings))
    plain.model = backend.model
    return plain, dummy_space
