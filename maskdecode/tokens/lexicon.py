"""A vocabulary as the arrays that the kernels read. The costly ones are made once for each tokenizer."""

import re
import threading
import warnings
from bisect import bisect_left, bisect_right
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from maskdecode.errors import MaskdecodeWarning
from maskdecode.tokens.vocabulary import Vocabulary
from maskdecode_kernels.cpu.context import Lexicon, SliceArrays
from maskdecode_kernels.cpu.runs import find_makeups
from maskdecode_kernels.cpu.tries import build_trie
from maskdecode_kernels.cpu.vocabulary import count_characters, masks_by_cost
from maskdecode_kernels.machine.characters import Escapes
from maskdecode_kernels.machine.layout import Slice, Token

_PYTHON_STOPS = "\"'\\" + "".join(map(chr, range(0x20)))  # what Python and JSON read differently


class Reading(NamedTuple):
    """What a guide makes of a vocabulary."""

    width: int
    end_ids: tuple[int, ...]
    tag_ids: frozenset[int]  # the control tokens that the format reads as text
    prose_tags: tuple[bytes, ...]  # the texts that end prose or thinking
    raw_stops: str = ""  # the characters that may help to end a raw string, if the format has those
    has_python: bool = False  # whether strings may have Python's quotes and escapes


class TokenIndex:
    """The tokens that a model can write, sorted by their spelling."""

    def __init__(self, spellings: list[bytes], control: frozenset[int]) -> None:
        self._spellings = spellings
        self._bytes = np.frombuffer(bytearray().join(spellings), np.uint8)
        self._offsets = np.zeros(len(spellings) + 1, np.int32)
        np.cumsum(np.fromiter(map(len, spellings), np.int32, len(spellings)), out=self._offsets[1:])
        self._lengths = np.diff(self._offsets)
        self._sorted = np.array(sorted(range(len(spellings)), key=spellings.__getitem__), np.int32)
        self._is_text = self._lengths > 0
        self._is_text[[token for token in control if token < len(spellings)]] = False
        self._text = self._sorted[self._is_text[self._sorted]]
        self.lexicon = lru_cache(maxsize=16)(self._lexicon)
        self._counted = lru_cache(maxsize=8)(self._count)
        self.spell = lru_cache(maxsize=1 << 15)(self._spell)
        singles = self._text[self._lengths[self._text] == 1].tolist()
        self.byte_tokens = {spellings[token][0]: token for token in singles}
        self._warn_of_missing_bytes()

    def longer_than(self, prefix: bytes) -> np.ndarray:
        """The tokens that start with `prefix` and go on."""
        spell = self._spellings.__getitem__
        first = bisect_right(self._sorted, prefix, key=spell)
        end = bisect_left(self._sorted, True, first, key=lambda token: not spell(token).startswith(prefix))
        return self._sorted[first:end]

    def _spell(self, text: bytes) -> tuple[tuple[int, ...], bool]:
        """The tokens that spell `text`, and whether any token starts with it."""
        spell = self._spellings.__getitem__
        first = end = bisect_left(self._sorted, text, key=spell)
        while end < len(self._sorted) and spell(self._sorted[end]) == text:
            end += 1
        starts_one = first < len(self._sorted) and spell(self._sorted[first]).startswith(text)
        return tuple(self._sorted[first:end].tolist()), starts_one

    def _lexicon(self, reading: Reading) -> Lexicon:
        tags = [token for token in reading.tag_ids - set(reading.end_ids) if token < len(self._spellings)]
        tags.sort(key=self._spellings.__getitem__)
        kinds = np.full(reading.width, Token.NEVER, np.uint8)
        kinds[self._text] = kinds[tags] = Token.TEXT
        kinds[list(reading.end_ids)] = Token.END

        def with_tags(part: SliceArrays) -> SliceArrays:
            costs = part.costs.copy() if tags else part.costs
            costs[tags] = Slice.TRY
            return part._replace(costs=costs, horizon=max([part.horizon, *self._lengths[tags].tolist()]))

        in_strings = self._counted(Escapes.JSON, _PYTHON_STOPS if reading.has_python else '"')
        slices = {
            Slice.NONE: self._every_token,
            Slice.PROSE: self._prose(reading.prose_tags, is_near_tag=False),
            Slice.NEAR_TAG: self._prose(reading.prose_tags, is_near_tag=True),
            Slice.STRING: in_strings,
            Slice.RAW: self._counted(Escapes.NONE, reading.raw_stops) if reading.raw_stops else in_strings,
        }
        return Lexicon(
            kinds,
            self._bytes,
            self._offsets,
            self._makeups,
            np.array(reading.end_ids, np.int32),
            build_trie(self._bytes, self._offsets, np.array(tags, np.int32)),
            tuple(with_tags(slices[part]) for part in range(Slice.COUNT)),
            self._quotes_end_no_word,
        )

    @cached_property
    def _makeups(self) -> np.ndarray:
        makeups = np.empty(len(self._text), np.int64)
        find_makeups(self._bytes, self._offsets, self._text, makeups)
        return makeups

    @cached_property
    def _quotes_end_no_word(self) -> bool:
        return not any(re.search(rb'(?s)[0-9A-Za-z].*"', self._spellings[t]) for t in self._holding(b'"'))

    def _holding(self, some_bytes: bytes) -> list[int]:
        places = np.flatnonzero(np.isin(self._bytes, list(some_bytes)))
        return np.unique(np.searchsorted(self._offsets, places, side="right") - 1).tolist()

    @cached_property
    def _every_token(self) -> SliceArrays:
        return self._slice(np.where(self._is_text, Slice.TRY, Slice.NEVER).astype(np.int32))

    def _count(self, escapes: int, stops: str) -> SliceArrays:
        costs, is_stop = np.full(len(self._spellings), Slice.NEVER, np.int32), np.zeros(256, np.uint8)
        is_stop[[stop.encode()[0] for stop in stops]] = 1
        count_characters(self._bytes, self._offsets, self._text, escapes, is_stop, costs)
        return self._slice(costs)

    def _prose(self, tags: tuple[bytes, ...], is_near_tag: bool) -> SliceArrays:
        """A token is free unless it could complete a tag: it holds one, or starts with the end of one."""
        costs = np.where(self._is_text, 0, Slice.NEVER).astype(np.int32)
        endings = tuple(tag[start:] for tag in tags for start in range(len(tag))) if is_near_tag else ()
        for token in self._holding(bytes(tag[-1] for tag in tags)):
            spelling = self._spellings[token]
            if self._is_text[token] and (spelling.startswith(endings) or any(t in spelling for t in tags)):
                costs[token] = Slice.TRY
        return self._slice(costs)

    def _slice(self, costs: np.ndarray) -> SliceArrays:
        tried = self._text[costs[self._text] == Slice.TRY]
        trie = build_trie(self._bytes, self._offsets, tried)
        return SliceArrays(costs, masks_by_cost(costs), trie, int(self._lengths[tried].max(initial=0)))

    def _warn_of_missing_bytes(self) -> None:
        if missing := bytes(sorted({*range(0x20, 0x7F), 0x0A} - set(self.byte_tokens))).decode():
            warnings.warn(
                f"The tokenizer has no token for {missing!r} alone, so a call that needs one of those may "
                "come to a point where no token is legal. Its row is then marked as failed.",
                MaskdecodeWarning,
                stacklevel=2,
            )


_lock = threading.Lock()


def read_lexicon(vocabulary: Vocabulary, reading: Reading) -> tuple[TokenIndex, Lexicon]:
    # A few models have fewer logits than their tokenizer has tokens.
    count = min(reading.width, len(vocabulary.spellings))
    with _lock:
        by_count = vocabulary.indexes
        if count not in by_count:
            spellings = vocabulary.spellings[:count] if count < len(vocabulary) else vocabulary.spellings
            by_count[count] = TokenIndex(spellings, vocabulary.control)
        return by_count[count], by_count[count].lexicon(reading)
