"""A batch whose rows are in host memory. One kernel call serves them all, without the GIL."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from maskdecode.errors import MaskError
from maskdecode.runtime.apply import unpack
from maskdecode.runtime.batch import Batch
from maskdecode.runtime.scores import check_logits, check_out, describe, is_on_cpu
from maskdecode_kernels.cpu import step_rows
from maskdecode_kernels.layout import NO_TOKEN, Header, Phase, Row, State

if TYPE_CHECKING:
    from maskdecode.guide import Guide

SCORES_PER_THREAD = 1 << 21
"""Below this, waking a thread costs more than it saves."""


class CpuBatch(Batch):
    def __init__(self, guide: Guide, choices: Sequence[Any], history: int) -> None:
        super().__init__(guide, choices, history)
        self._state_words = int(guide._tables[Header.STATE_WORDS])
        self._ring_start = Row.SIZE + guide._allowed_words
        self._records = np.zeros(
            (len(self), self._ring_start + (self._history + 1) * self._state_words), np.int64
        )
        self._every_row = np.arange(len(self))
        self._reset_all()

    def step(self, logits: Any, tokens: Any = None, *, rows: Any = None, out: Any = None) -> None:
        check_logits(logits, self._guide.vocab_size)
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
        self._step(rows, tokens, describe(logits, out), count * logits.shape[1])
        if out is not logits and rows is not self._every_row:
            out[rows < 0] = logits[rows < 0]

    @property
    def overruled(self) -> np.ndarray:
        return self._records[:, Row.OVERRULED] != 0

    def _is_any_overruled(self) -> bool:
        return any(self._records[:, Row.OVERRULED].tolist())  # two ufuncs would be a tenth of a step

    def _step(self, rows: np.ndarray, tokens: np.ndarray, scores: tuple[int, ...], size: int) -> None:
        record = np.array(scores)
        threads = (
            min(size // SCORES_PER_THREAD, _thread_count(), len(rows)) if size > SCORES_PER_THREAD else 1
        )
        if threads <= 1:
            self._step_span(rows, tokens, record, 0, len(rows))
            return
        cuts = [len(rows) * thread // threads for thread in range(threads + 1)]
        others = [
            _pool().submit(self._step_span, rows, tokens, record, *cuts[n : n + 2]) for n in range(1, threads)
        ]
        try:
            self._step_span(rows, tokens, record, *cuts[:2])
        finally:
            for other in others:
                other.result()

    def _step_span(
        self, rows: np.ndarray, tokens: np.ndarray, scores: np.ndarray, first: int, end: int
    ) -> None:
        spares = self._guide._spare_contexts
        try:
            context = spares.pop()
        except IndexError:
            context = self._guide._new_context()
        step_rows(context.address, self._records, rows, tokens, scores, first, end)
        spares.append(context)

    def _step_elsewhere(self, rows: np.ndarray, tokens: np.ndarray, logits: Any, out: Any) -> None:
        """For logits on a device that has no kernel of ours: upload the masks, and let torch apply them."""
        import torch

        masks = np.full((len(rows), self._guide._mask_words), -1, np.int32)
        self._step(rows, tokens, (0, 0, 0, 0, 0, 0, masks.ctypes.data, masks.shape[1], 1), 0)
        legal = unpack(torch.from_numpy(masks).to(logits.device), logits.shape[1])
        is_used = torch.from_numpy(rows >= 0).to(logits.device)[:, None]
        masked = logits.masked_fill(~legal, -torch.inf)
        is_stuck = masked.isneginf().all(1, keepdim=True) & is_used
        out.copy_(torch.where(is_used, masked.masked_fill_(is_stuck & legal, 0), logits))
        stuck = rows[is_stuck.cpu().numpy()[:, 0]]
        self._records[stuck[self._phases()[stuck] >= Phase.MARKUP], Row.OVERRULED] = 1

    def _write(self, row: int, allowed: array, state: array) -> None:
        record = self._records[row]
        record[: Row.SIZE] = 0
        record[Row.SIZE : self._ring_start] = allowed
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


def _thread_count() -> int:
    """As many as the host lets torch use."""
    return sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 1


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="maskdecode")
