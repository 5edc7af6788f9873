"""A tokenizer's vocabulary as exact bytes, and the way back from text to its ids."""

import codecs
import json
import re
import threading
import warnings
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from maskdecode.errors import MaskdecodeWarning, TokenizerError
from maskdecode.formats import THINK_CLOSE, THINK_OPEN

_END_OF_TURN = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<end_of_turn>",
)

# The `special` flag is not enough to go by: Qwen's <|fim_pad|> and <tool_response> do not have it.
_CONTROL = re.compile(
    r"<[|｜].+[|｜]>|</?tool_(response|result)s?>|<(pad|unk|mask|/?s|unused\d+|(start|end)_of_turn)>"
    r"|\[(PAD\d*|/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_RESULTS))\]"
)
_TAG = re.compile(r"</?[\w:]*(tool|think|function|arg_)[\w:]*>|\[/?[A-Z_]+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE_MARK = "▁"

DummySpace = Literal["never", "first", "missing", "always"]
"""Where a tokenizer adds a space: nowhere, at the very start, to each text that lacks one, to each text."""


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Holds no reference to its tokenizer, so that the cache can let go of both."""

    spellings: list[bytes]  # by id; empty where an id has no token
    control: frozenset[int]  # role, padding and end tokens: never text
    end_ids: tuple[int, ...]  # the default end-of-turn ids
    pad_id: int | None
    markup: dict[str, int]  # by text: the control tokens, and tags such as <tool_call> and <think>
    _added: dict[str, Any]  # by text: (id, AddedToken) of each added token
    _dummy_space: DummySpace
    _plain: Any  # a tokenizers.Tokenizer that shares the model, without added tokens or a dummy space
    _splitters: dict[frozenset[str], re.Pattern[str]] = field(default_factory=dict)

    @property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        return self._dummy_space != "never"

    @property
    def own_size(self) -> int:
        """How many tokens every model has. It may lack some of the added ones."""
        return len(self.spellings) - len(self._added)

    @property
    def thinks(self) -> bool:
        return THINK_OPEN in self.markup and THINK_CLOSE in self.markup

    @cached_property
    def markup_pattern(self) -> re.Pattern[str]:
        """Finds the text of any markup token, as its one group."""
        return any_of(self.markup)

    def spell(self, ids: Iterable[int]) -> bytes:
        """Logits may be wider than the vocabulary. An id past its end spells nothing."""
        spellings = self.spellings
        return b"".join([spellings[token] for token in ids if token < len(spellings)])

    def encode(self, text: str, tags: Collection[str] = ()) -> list[int]:
        """The tokenizer's own spelling of `text` in mid-sequence. Only `tags` become markup tokens.

        The ids spell exactly the bytes of `text`: nothing is normalised. A character that the vocabulary
        cannot spell becomes U+FFFD, with a warning.
        """
        ids: list[int] = []
        for position, piece in enumerate(self._splitter(frozenset(tags)).split(text)):
            ids += [self._added[piece][0]] if position % 2 else self._encode_plain(piece)
        return ids

    def encode_bytes(self, spelling: bytes) -> list[int]:
        """One token for each byte. Raises KeyError if the vocabulary lacks one."""
        return [self._byte_ids[byte] for byte in spelling]

    def encode_template(self, pieces: list[str], *, first: bool) -> list[int]:
        """Encodes `[text, markup, text, ..., text]` with the spaces that the tokenizer adds and strips.

        `first` says that the pieces start the sequence.
        """
        ids: list[int] = []
        for position, piece in enumerate(pieces):
            if position % 2:
                ids.append(self.markup[piece])
                continue
            if position > 0 and self._strips(pieces[position - 1], "rstrip"):
                piece = piece.lstrip()
            if position + 1 < len(pieces) and self._strips(pieces[position + 1], "lstrip"):
                piece = piece.rstrip()
            if piece and (first or position > 0):
                piece = self._with_dummy_space(piece, at_start=position == 0)
            ids += self.encode(piece)
        return ids

    def _strips(self, markup: str, side: str) -> bool:
        return bool(getattr(self._added[markup][1], side, False))

    def _with_dummy_space(self, text: str, at_start: bool) -> str:
        if_missing = self._dummy_space == "missing" or (self._dummy_space == "first" and at_start)
        return " " + text if self._dummy_space == "always" or (if_missing and text[0] != " ") else text

    def _splitter(self, tags: frozenset[str]) -> re.Pattern[str]:
        if tags not in self._splitters:
            ordinary = self._added.keys() - self.markup.keys()
            self._splitters[tags] = any_of(ordinary | (tags & self.markup.keys()))
        return self._splitters[tags]

    def _encode_plain(self, text: str) -> list[int]:
        if (ids := self._encode_exactly(text)) is not None:
            return ids
        awkward = [character for character in set(text) if self._encode_exactly(character) is None]
        if not awkward:  # the model itself merged its way to a markup token
            return self._encode_plain(text[: len(text) // 2]) + self._encode_plain(text[len(text) // 2 :])
        ids = []
        for position, piece in enumerate(any_of(awkward).split(text)):
            ids += self._encode_awkward(piece) if position % 2 else self._encode_plain(piece)
        return ids

    def _encode_exactly(self, text: str) -> list[int] | None:
        """None where the tokenizer would drop or change something, or write a markup token."""
        try:
            wanted = text.encode()
        except UnicodeEncodeError:
            return None
        ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids if text else []
        is_exact = b"".join([self.spellings[token] for token in ids]) == wanted
        return ids if is_exact and self._markup_ids.isdisjoint(ids) else None

    def _encode_awkward(self, character: str) -> list[int]:
        try:
            return self.encode_bytes(character.encode())
        except (KeyError, UnicodeEncodeError):
            message = f"The tokenizer cannot spell {character!a}, so the model reads U+FFFD in its place."
            warnings.warn(message, MaskdecodeWarning, stacklevel=2)
            return [self._byte_ids[byte] for byte in "\ufffd".encode() if byte in self._byte_ids]

    @cached_property
    def _markup_ids(self) -> frozenset[int]:
        return self.control | frozenset(self.markup.values())

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        singles = ((token, spelling) for token, spelling in enumerate(self.spellings) if len(spelling) == 1)
        return {spelling[0]: token for token, spelling in singles if token not in self._markup_ids}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern whose one group is the longest of `texts` that matches. Of no texts, it never matches."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


def tokenizer_name(tokenizer: Any) -> str:
    path = getattr(tokenizer, "name_or_path", None)
    return f"{type(tokenizer).__name__} {path!r}" if path else type(tokenizer).__name__


_cache: "weakref.WeakKeyDictionary[Any, tuple[object, Vocabulary]]" = weakref.WeakKeyDictionary()
_cache_lock = threading.Lock()


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """Reads a transformers tokenizer once, and again only after its added or special tokens change."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise TokenizerError(
            f"Cannot read {tokenizer_name(tokenizer)} as exact bytes: it is not a transformers tokenizer "
            "with the `tokenizers` backend. Pass AutoTokenizer.from_pretrained(...), or a processor's "
            "`.tokenizer`."
        )
    edition = (backend.get_vocab_size(with_added_tokens=True), tokenizer.special_tokens_map)
    with _cache_lock:
        if tokenizer not in _cache or _cache[tokenizer][0] != edition:
            _cache[tokenizer] = edition, _read(tokenizer, backend)
        return _cache[tokenizer][1]


def _read(tokenizer: Any, backend: Any) -> Vocabulary:
    is_byte_level = _is_byte_level(tokenizer, backend)
    added = {token.content: (index, token) for index, token in backend.get_added_tokens_decoder().items()}
    special = set(tokenizer.all_special_tokens)
    for text in special - added.keys():
        if (index := backend.token_to_id(text)) is not None:
            added[text] = index, None
    control = {
        text: index
        for text, (index, token) in added.items()
        if text in special or token.special or _CONTROL.fullmatch(text)
    }
    markup = control | {text: index for text, (index, _) in added.items() if _TAG.fullmatch(text)}

    pieces = _pieces(backend, [index for index, _ in added.values()])
    spellings = (
        _byte_level_spellings(pieces, tokenizer) if is_byte_level else _sentencepiece_spellings(pieces)
    )
    for text, (index, _) in list(added.items()):
        if not is_byte_level and text not in markup and (_SPACE_MARK in text or _BYTE_TOKEN.fullmatch(text)):
            spellings[index] = _sentencepiece_spellings([text])[0]
            del added[text]  # its text is not what it spells, so the model finds it, not the splitter
        else:
            spellings[index] = text.encode()

    ends = (control.get(text) for text in (tokenizer.eos_token, *_END_OF_TURN))
    end_ids = tuple(dict.fromkeys(index for index in ends if index is not None))
    plain, dummy_space = _plain_tokenizer(backend, is_byte_level)
    return Vocabulary(
        spellings,
        frozenset(control.values()),
        end_ids,
        tokenizer.pad_token_id,
        markup,
        added,
        dummy_space,
        plain,
    )


def _is_byte_level(tokenizer: Any, backend: Any) -> bool:
    """True for byte-level BPE and False for SentencePiece with byte fallback. All else is refused."""
    steps = _steps(backend.decoder)
    kinds = {step["type"] for step in steps}
    marks_words = any(
        getattr(backend.model, affix, None) for affix in ("end_of_word_suffix", "continuing_subword_prefix")
    )
    if kinds == {"ByteLevel"} and not marks_words:
        return True
    replacements = [(step["pattern"], step["content"]) for step in steps if step["type"] == "Replace"]
    restores_spaces = replacements == [({"String": _SPACE_MARK}, " ")] or (
        "Metaspace" in kinds and not replacements
    )
    known = kinds <= {"Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}
    if known and restores_spaces and "ByteFallback" in kinds and not marks_words:
        return False
    raise TokenizerError(
        f"Cannot read {tokenizer_name(tokenizer)} as exact bytes: it is a {type(backend.model).__name__} "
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


def _byte_level_spellings(pieces: list[str], tokenizer: Any) -> list[bytes]:
    # A visible Latin-1 character stands for its own byte, and the other bytes count up from U+0100.
    stand_ins = iter(range(0x100, 0x200))
    is_visible = [chr(byte).isprintable() and byte != 0x20 for byte in range(256)]
    table = {byte if is_visible[byte] else next(stand_ins): byte for byte in range(256)}
    try:
        return [codecs.charmap_encode(piece, "strict", table)[0] for piece in pieces]
    except UnicodeEncodeError as error:
        raise TokenizerError(
            f"Cannot read {tokenizer_name(tokenizer)} as exact bytes: its token {error.object!r} is not in "
            "the byte-level alphabet. Register that token with `add_tokens`."
        ) from None


def _sentencepiece_spellings(pieces: list[str]) -> list[bytes]:
    return [
        bytes.fromhex(byte[1])
        if (byte := _BYTE_TOKEN.fullmatch(piece))
        else piece.replace(_SPACE_MARK, " ").encode()
        for piece in pieces
    ]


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
    mark_spaces = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
    settings = {
        "normalizer": None if is_byte_level else mark_spaces,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    plain = Tokenizer.from_str(json.dumps(settings))
    plain.model = backend.model
    return plain, dummy_space
