"""The machine on immutable states, which a search can share and use as keys."""

from __future__ import annotations

from array import array

import numpy as np

from maskdecode.runtime.engine import Engine, Start
from maskdecode_kernels.build.jit import Words
from maskdecode_kernels.cpu.kernels import Verdict, accept, forced_bytes
from maskdecode_kernels.machine.layout import NO_TOKEN, State, Token

MOST_FORCED_BYTES = 1_024

Snapshot = bytes
"""A state's words, up to its top."""


def words_of(snapshot: Snapshot) -> Words:
    return memoryview(snapshot).cast("q")


def snapshot_of(state: array) -> Snapshot:
    return state[: state[State.TOP]].tobytes()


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
    """Steps under one choice."""

    def __init__(self, engine: Engine, start: Start) -> None:
        self.engine, self.start = engine, start
        self.tables, self._kinds = start.program.tables.data, engine.lexicon.kinds.data
        self._state = start.state[:]
        self._addresses = engine.addresses(start, self._state)
        self._bytes = memoryview(self._state).cast("B")
        self.steps = 0  # of work so far, each about a microsecond
        self._byte_tokens = [self.spell(bytes([byte]))[0] for byte in range(256)]

    def after_token(self, at: Snapshot, token: int) -> Snapshot | None:
        self.steps += 2
        self._bytes[: len(at)] = at
        return snapshot_of(self._state) if accept(*self._addresses, token) == Verdict.ACCEPTED else None

    def after_text(self, at: Snapshot, text: bytes) -> Snapshot | None:
        self.steps += 2 + len(text) // 2
        self._bytes[: len(at)] = at
        for byte in text:
            if accept(*self._addresses, self._byte_tokens[byte]) != Verdict.ACCEPTED:
                return None
        return snapshot_of(self._state)

    def forced_text(self, at: Snapshot) -> bytes:
        """What must come next, with the template's spacing."""
        self._bytes[: len(at)] = at
        buffer = np.empty(MOST_FORCED_BYTES, np.uint8)
        return buffer[: forced_bytes(*self._addresses, buffer)].tobytes()

    def spell(self, text: bytes) -> tuple[int, bool]:
        """The token that spells `text`, or NO_TOKEN, and whether any token starts with it."""
        tokens, starts_one = self.engine.index.spell(text)
        for token in tokens:
            if self._kinds[token] == Token.TEXT:
                return token, starts_one
        return NO_TOKEN, starts_one
