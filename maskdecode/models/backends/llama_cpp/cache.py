"""A `Llama` with its KV cache.

The `Llama`'s own `input_ids` and `n_tokens` always say what that cache holds. So its owner can go on using
it, and several decoders can share it.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from maskdecode.errors import MaskdecodeError
from maskdecode.models.backends.interface import newest_within, shared_length
from maskdecode.runtime.drafts.lengths import LONGEST_DRAFT

_SEQUENCE = 0  # the only one that a `Llama` uses

_locks: "weakref.WeakKeyDictionary[Any, threading.Lock]" = weakref.WeakKeyDictionary()
"""Two threads in one llama.cpp context would crash the process."""


class _Saved(NamedTuple):
    """A copy of the cache, and the ids that it holds."""

    state: "ctypes.Array[ctypes.c_uint8]"
    ids: list[int]
    prompt_length: int  # of its latest turn


def require_open(llama: Any) -> None:
    if llama.ctx is None or llama.model_params.vocab_only:
        raise MaskdecodeError(f"The Llama of {llama.model_path} is closed, or has no weights. Load it again.")


class CachedLlama:
    """Keeps copies of earlier sequences' caches as well, up to `spare_bytes` in all."""

    def __init__(self, llama: Any, spare_bytes: int = 0) -> None:
        self._llama, self._spare_bytes = llama, spare_bytes
        self._lock = _locks.setdefault(llama, threading.Lock())
        self.ids: list[int] = []
        self._prompt_length = 0
        self._aside: list[_Saved] = []  # the least recently used first

    def room_for_draft(self, length: int) -> int:
        model = self._llama.model
        is_hybrid = getattr(llama_cpp, "llama_model_is_hybrid", llama_cpp.llama_model_is_recurrent)
        return 0 if llama_cpp.llama_model_is_recurrent(model) or is_hybrid(model) else LONGEST_DRAFT

    def keep(self, length: int) -> None:
        self.ids = self.ids[:length]  # the next pass cuts the cache to this

    def rewind(self, ids: Sequence[int]) -> int:
        ids = list(ids)
        with self._lock:
            held = self._held()
            shared = shared_length(held, ids)
            best = max(self._aside, key=lambda saved: shared_length(saved.ids, ids), default=None)
            # A sequence whose whole prompt is repeated here is an earlier state of this same conversation.
            self._aside = [each for each in self._aside if shared_length(each.ids, ids) < each.prompt_length]
            if shared < self._prompt_length and held == self.ids:
                self._put_aside()
            if best and shared_length(best.ids, ids) > shared:
                self._restore(best)
            self.ids, self._prompt_length = ids[: self._keep_start_of(ids)], len(ids)
        return len(self.ids)

    def feed(self, tokens: Sequence[int], last: int = 1) -> np.ndarray:
        ids, size = [*self.ids, *tokens], self._llama.n_batch
        with self._lock:
            kept = self._keep_start_of(self.ids)  # all, unless someone else has used the model meanwhile
            logits = np.empty((last, self._llama.n_vocab()), np.float32)
            for start in range(kept, len(ids), size):
                self._decode(ids[start : start + size], len(ids) - last, logits)
        self.ids = ids
        return logits

    def _held(self) -> list[int]:
        require_open(self._llama)
        ids: list[int] = self._llama.input_ids[: self._llama.n_tokens].tolist()
        return ids

    def _keep_start_of(self, ids: list[int]) -> int:
        """Cuts the cache to what it shares with `ids`, or to nothing where it cannot go back."""
        length = shared_length(self._held(), ids)
        memory = llama_cpp.llama_get_memory(self._llama.ctx)
        self._llama.n_tokens = 0  # in case of an interrupt
        if self._has_forgotten(memory, length) or not llama_cpp.llama_memory_seq_rm(
            memory, _SEQUENCE, length, -1
        ):
            llama_cpp.llama_memory_clear(memory, True)
            length = 0
        self._llama.n_tokens = length
        return length

    def _has_forgotten(self, memory: Any, length: int) -> bool:
        """Whether a sliding window or a recurrent layer has moved on from what the next token needs."""
        if llama_cpp.llama_memory_seq_pos_max(memory, _SEQUENCE) < length:
            return False
        window = llama_cpp.llama_model_n_swa(self._llama.model)
        first_needed = max(length - window, 0) if window else 0
        return bool(llama_cpp.llama_memory_seq_pos_min(memory, _SEQUENCE) > first_needed)

    def _decode(self, tokens: list[int], first_wanted: int, logits: np.ndarray) -> None:
        """Appends `tokens`. `logits` has a row for each position from `first_wanted` on."""
        llama, start, count = self._llama, self._llama.n_tokens, len(tokens)
        ids = (llama_cpp.llama_token * count)(*tokens)
        wanted = (ctypes.c_int8 * count)(*[start + index >= first_wanted for index in range(count)])
        # `Llama.eval` gives the logits of the last token or of all. Positions follow on from the cache.
        batch = llama_cpp.llama_batch(n_tokens=count, token=ids, logits=wanted)
        if status := llama_cpp.llama_decode(llama.ctx, batch):
            raise MaskdecodeError(
                f"llama.cpp could not decode (status {status}). Load with verbose=True to see why."
            )
        llama.input_ids[start : start + count] = tokens
        llama.n_tokens += count
        for position in range(max(start, first_wanted), start + count):
            row = logits[position - first_wanted]
            ctypes.memmove(
                row.ctypes.data, llama_cpp.llama_get_logits_ith(llama.ctx, position - start), row.nbytes
            )

    def _put_aside(self) -> None:
        size = llama_cpp.llama_state_seq_get_size(self._llama.ctx, _SEQUENCE)
        if not self.ids or size > self._spare_bytes:
            return
        self._aside = newest_within(self._spare_bytes - size, self._aside, lambda each: len(each.state))
        state = (ctypes.c_uint8 * size)()
        if llama_cpp.llama_state_seq_get_data(self._llama.ctx, state, size, _SEQUENCE):
            self._aside.append(_Saved(state, self.ids, self._prompt_length))

    def _restore(self, saved: _Saved) -> None:
        llama = self._llama
        llama.n_tokens = 0
        if llama_cpp.llama_state_seq_set_data(llama.ctx, saved.state, len(saved.state), _SEQUENCE):
            llama.input_ids[: len(saved.ids)] = saved.ids
            llama.n_tokens = len(saved.ids)
