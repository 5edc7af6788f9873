"""The machine on immutable states, which a search can share and use as keys."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from maskdecode_kernels.cpu import Verdict, accept
from maskdecode_kernels.jit import Words
from maskdecode_kernels.layout import NO_TOKEN, State, Token

if TYPE_CHECKING:
    from maskdecode.guide import Guide
    from maskdecode.runtime.matcher import Matcher

Snapshot = bytes
"""A state's words, up to its top."""

Speller = Callable[[bytes], tuple[int, bool]]
"""For a text: the token that spells it, or NO_TOKEN, and whether any token starts with it."""


def words_of(snapshot: Snapshot) -> Words:
    return memoryview(snapshot).cast("q")


def snapshot_of(matcher: Matcher) -> Snapshot:
    return matcher._state[: matcher._state[State.TOP]].tobytes()


def without_thinking_limit(at: Snapshot) -> Snapshot:
    """That limit counts tokens, and never hinders closing the block."""
    return _replace(at, State.THINKING_LEFT, -1)


def with_a_new_key(at: Snapshot) -> Snapshot:
    """As if the undeclared key that is being read, if any, began like no other."""
    return _replace(at, State.KEY_HASH, 1 << 61) if words_of(at)[State.KEY_HASH] else at


def _replace(at: Snapshot, register: int, value: int) -> Snapshot:
    state = array("q", at)
    state[register] = value
    return state.tobytes()


class Stepper:
    """Steps under a matcher's guide and choice."""

    def __init__(self, matcher: Matcher) -> None:
        self.guide = guide = matcher._guide
        self.tables = guide._tables.data
        self.spell = _speller_of(guide)
        self._matcher = matcher._copy()
        self._addresses, self._state = self._matcher._addresses, self._matcher._state
        self._bytes = memoryview(self._state).cast("B")
        self._byte_tokens = [self.spell(bytes([byte]))[0] for byte in range(256)]

    def after_token(self, at: Snapshot, token: int) -> Snapshot | None:
        self._bytes[: len(at)] = at
        return snapshot_of(self._matcher) if accept(*self._addresses, token) == Verdict.ACCEPTED else None

    def after_text(self, at: Snapshot, text: bytes) -> Snapshot | None:
        self._bytes[: len(at)] = at
        for byte in text:
            if accept(*self._addresses, self._byte_tokens[byte]) != Verdict.ACCEPTED:
                return None
        return snapshot_of(self._matcher)


_spellers: WeakKeyDictionary[Guide, Speller] = WeakKeyDictionary()


def _speller_of(guide: Guide) -> Speller:
    spellings, kinds = guide._vocabulary.spellings, guide._lexicon.kinds
    ordered = guide._index._sorted

    def spell(text: bytes) -> tuple[int, bool]:
        for place in range(bisect_left(ordered, text, key=spellings.__getitem__), len(ordered)):
            token = int(ordered[place])
            if spellings[token] != text:
                return NO_TOKEN, spellings[token].startswith(text)
            if kinds[token] == Token.TEXT:
                return token, True
        return NO_TOKEN, False

    return _spellers.setdefault(guide, lru_cache(maxsize=1 << 15)(spell))
