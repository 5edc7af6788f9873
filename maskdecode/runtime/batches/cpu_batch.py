"""A batch whose rows are in host memory. One kernel call serves them all, without the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from maskdecode.errors import MaskError
from maskdecode.runtime.apply import unpack
from maskdecode.runtime.batches.batch import Batch, Room
from maskdecode.runtime.batches.threads import run_together, thread_count
from maskdecode.runtime.engine import Engine, Start
from maskdecode.runtime.scores import check_logits, check_out, is_on_cpu, scores_record
from maskdecode.runtime.watch import Watched, new_peaks, watch_on_cpu
from maskdecode_kernels.cpu.kernels import step_rows
from maskdecode_kernels.machine.layout import NO_TOKEN, Phase, Row, State

SCORES_PER_THREAD = 1 << 21
"""Below this, waking a thread costs more than it saves."""


class CpuBatch(Batch):
    def __init__(self, engine: Engine, choices: Sequence[Any], history: int) -> None:
        super().__init__(engine, choices, history)
        self._allocate(self._room)
        self._every_row = np.arange(len(self))
        self._reset_all()

    def step(self, logits: Any, tokens: Any = None, *, rows: Any = None, out: Any = None) -> None:
        self._step(logits, tokens, rows, out, None)

    def step_and_watch(self, logits: Any, tokens: Any, out: Any, rows: Any = None) -> Sequence[Watched]:
        if not is_on_cpu(logits):
            return super().step_and_watch(logits, tokens, out, rows)
        peaks = new_peaks(logits)
        self._step(logits, tokens, rows, out, peaks)
        return watch_on_cpu(logits, out, peaks)

    @property
    def overruled(self) -> np.ndarray:
        return self._records[:, Row.OVERRULED].astype(bool)

    def _step(self, logits: Any, tokens: Any, rows: Any, out: Any, peaks: Any) -> None:
        check_logits(logits, self._engine.vocab_size)
        count = logits.shape[0]
        if out is None:
            out = logits
        else:
            check_out(out, logits)
        if rows is not None:
            rows = self._checked_rows(rows, count)
        elif count != len(self._every_row):
            raise MaskError(
                f"The batch has {len(self)} rows and the logits have {count}. Pass a row for each."
            )
        else:
            rows = self._every_row
        tokens = np.full(count, NO_TOKEN) if tokens is None else self._integers(tokens, count, "tokens")
        if not is_on_cpu(logits):
            self._step_elsewhere(rows, tokens, logits, out)
            return
        if count * logits.shape[1] >= 2 * SCORES_PER_THREAD:
            self._step_in_threads(rows, tokens, logits, out, peaks)
        else:
            self._step_span(rows, tokens, scores_record(logits, out, peaks), 0, count)
        if out is not logits and rows is not self._every_row:
            out[rows < 0] = logits[rows < 0]

    def _step_span(
        self, rows: np.ndarray, tokens: np.ndarray, scores: np.ndarray, first: int, end: int
    ) -> None:
        context = self._contexts.borrow()
        step_rows(
            context.address,
            self._records,
            self._ring_start,
            self._state_words,
            rows,
            tokens,
            scores,
            first,
            end,
        )
        self._contexts.give_back(context)

    def _step_in_threads(
        self, rows: np.ndarray, tokens: np.ndarray, logits: Any, out: Any, peaks: Any
    ) -> None:
        count = len(rows)
        threads = min(count * logits.shape[1] // SCORES_PER_THREAD, thread_count(), count)

        def step_share(share: int) -> None:
            # Holding the logits, and not just their address, keeps them alive for as long as a thread runs.
            scores = scores_record(logits, out, peaks)
            self._step_span(rows, tokens, scores, count * share // threads, count * (share + 1) // threads)

        run_together([partial(step_share, share) for share in range(threads)])

    def _step_elsewhere(self, rows: np.ndarray, tokens: np.ndarray, logits: Any, out: Any) -> None:
        """For logits on a device that has no kernel of ours: upload the masks, and let torch apply them."""
        import torch

        masks = np.full((len(rows), self._engine.mask_words), -1, np.int32)
        self._step_span(
            rows, tokens, np.array([0, 0, 0, 0, 0, 0, masks.ctypes.data, masks.shape[1], 1, 0]), 0, len(rows)
        )
        legal = unpack(torch.from_numpy(masks).to(logits.device), logits.shape[1])
        is_used = torch.from_numpy(rows >= 0).to(logits.device)[:, None]
        masked = logits.masked_fill(~legal, -torch.inf)
        is_stuck = masked.isneginf().all(1, keepdim=True) & is_used
        out.copy_(torch.where(is_used, masked.masked_fill_(is_stuck & legal, 0), logits))
        stuck = rows[is_stuck.cpu().numpy()[:, 0]]
        self._records[stuck[self._phases()[stuck] >= Phase.MARKUP], Row.OVERRULED] = 1

    def _allocate(self, room: Room) -> None:
        self._room, self._ring_start, self._state_words = room, room.ring_start, room.state_words
        self._contexts = self._engine.lexicon.contexts(room.state_words)
        self._records = np.zeros(
            (len(self), room.ring_start + (self._history + 1) * room.state_words), np.int64
        )

    def _grow(self, room: Room) -> None:
        heads, rings = self._records[:, : self._ring_start], self._rings()
        self._allocate(room)
        self._records[:, : heads.shape[1]] = heads
        self._rings()[:, :, : rings.shape[2]] = rings

    def _rings(self) -> np.ndarray:
        """A view of the states, by row and slot."""
        return self._records[:, self._ring_start :].reshape(len(self), self._history + 1, self._state_words)

    def _write(self, row: int, start: Start, state: array) -> None:
        record = self._records[row]
        record[: Row.SIZE] = 0
        record[Row.SIZE : Row.SIZE + len(start.allowed)] = start.allowed
        record[self._ring_start : self._ring_start + len(state)] = state

    def _reorder(self, parents: list[int]) -> None:
        self._records = self._records[parents]

    def _rollback(self, counts: list[int]) -> None:
        slots, undoable = self._records[:, Row.SLOT], self._records[:, Row.UNDOABLE]
        if (short := np.flatnonzero(undoable < counts)).size:
            raise MaskError(
                f"Row {short[0]} can go back {undoable[short[0]]} tokens, not {counts[short[0]]}: it keeps "
                f"at most history={self._history}, and none from before its reset."
            )
        slots[:] = (slots - counts) % (self._history + 1)
        undoable -= counts

    def _phases(self) -> np.ndarray:
        states = self._ring_start + self._records[:, Row.SLOT] * self._state_words
        return self._records[self._every_row, states + State.PHASE]
