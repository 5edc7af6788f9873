"""Reads the GGUF file of a `llama_cpp.Llama`."""

import ctypes
import os
import weakref
from typing import Any

from maskdecode.errors import TokenizerError
from maskdecode.tokens.markers import CONTROL
from maskdecode.tokens.readers.contents import Contents, WithoutDummySpace, is_from, tokenizer_name


def fits(tokenizer: Any) -> bool:
    return is_from("llama_cpp", tokenizer) and hasattr(tokenizer, "model_path")


def edition(llama: Any) -> object:
    return None  # a loaded file never changes


def read(llama: Any) -> Contents:
    import llama_cpp

    if llama.model is None:
        raise TokenizerError(f"{tokenizer_name(llama)} has been closed. Load it again.")
    vocab = llama_cpp.llama_model_get_vocab(llama.model)
    exact_kinds = (llama_cpp.LLAMA_VOCAB_TYPE_BPE, llama_cpp.LLAMA_VOCAB_TYPE_SPM)
    if llama_cpp.llama_vocab_type(vocab) not in exact_kinds:
        raise TokenizerError(
            f"Cannot read {tokenizer_name(llama)} as exact bytes: its tokenizer is of the kind "
            f"{llama.metadata.get('tokenizer.ggml.model')!r}. Use a model whose tokenizer is byte-level BPE, "
            "or SentencePiece with byte fallback."
        )
    spellings = _spellings(vocab)
    flags = [llama_cpp.llama_vocab_get_attr(vocab, token) for token in range(len(spellings))]

    def flagged(flag: int) -> dict[int, str]:
        return {t: spellings[t].decode(errors="replace") for t, own in enumerate(flags) if own & flag}

    added, ends = flagged(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED), _end_ids(vocab)
    control = {*ends, *flagged(llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)}
    control |= {token for token, text in added.items() if CONTROL.fullmatch(text)}
    encode = _FileEncoder(os.path.abspath(llama.model_path))
    adds_space = spellings[encode("a")[0]].startswith(b" ")
    bos_id = _if_any(llama_cpp.llama_vocab_bos(vocab))
    first = ""
    if bos_id is not None and llama_cpp.llama_vocab_get_add_bos(vocab):
        first = spellings[bos_id].decode()
    return Contents(
        spellings,
        control,
        WithoutDummySpace(encode) if adds_space else encode,
        added=set(added),
        bos_id=bos_id,
        eos_id=_if_any(llama_cpp.llama_vocab_eos(vocab)),
        end_ids=ends,
        pad_id=_if_any(llama_cpp.llama_vocab_pad(vocab)),
        chat_template=_chat_template(llama.metadata, first),
        # llama.cpp adds a space behind each control token, even where the template has written one.
        dummy_space="missing" if adds_space else "never",
        strip_before=set(flagged(llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP).values()),
        strip_after=set(flagged(llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP).values()),
    )


def _if_any(token: int) -> int | None:
    return token if token >= 0 else None


def _spellings(vocab: Any) -> list[bytes]:
    from llama_cpp import llama_token_to_piece, llama_vocab_n_tokens

    spellings, buffer = [], ctypes.create_string_buffer(64)
    for token in range(llama_vocab_n_tokens(vocab)):
        while (size := llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-size)
        spellings.append(ctypes.string_at(buffer, size))
    return spellings


def _end_ids(vocab: Any) -> tuple[int, ...]:
    """The file's own end token first. llama.cpp also stops at the marks of infilling, which end no turn."""
    import llama_cpp

    marks = (llama_cpp.llama_vocab_fim_pad, llama_cpp.llama_vocab_fim_rep, llama_cpp.llama_vocab_fim_sep)
    own, infill = llama_cpp.llama_vocab_eos(vocab), {mark(vocab) for mark in marks}
    tokens = range(llama_cpp.llama_vocab_n_tokens(vocab))
    stops = [token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token) and token not in infill]
    return tuple(token for token in dict.fromkeys([own, *stops]) if token >= 0)


def _chat_template(metadata: dict[str, str], first: str) -> str | None:
    """llama.cpp puts the token `first` before every prompt, so a file's template may leave it out."""
    template = metadata.get("tokenizer.chat_template.tool_use") or metadata.get("tokenizer.chat_template")
    if template and first not in template and "bos_token" not in template:
        return "{{ bos_token }}" + template
    return template


class _FileEncoder:
    """llama.cpp's tokenizer, loaded again without the weights: a `Llama` frees its own on closing."""

    def __init__(self, path: str) -> None:
        import llama_cpp

        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        if not (model := llama_cpp.llama_model_load_from_file(os.fsencode(path), options)):
            raise TokenizerError(f"Cannot read the tokenizer in {path}. Leave that file in place.")
        weakref.finalize(self, llama_cpp.llama_model_free, model).atexit = False
        self._path, self._vocab = path, llama_cpp.llama_model_get_vocab(model)

    def __reduce__(self) -> Any:
        return _FileEncoder, (self._path,)

    def __call__(self, text: str) -> list[int]:
        from llama_cpp import llama_token, llama_tokenize

        data = text.encode()
        ids = (llama_token * (len(data) + 1))()
        while (count := llama_tokenize(self._vocab, data, len(data), ids, len(ids), False, False)) < 0:
            ids = (llama_token * -count)()
        return ids[:count]
