"""A batch whose rows are on a GPU. A step is two launches on torch's current stream, and no read."""

from __future__ import annotations

import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from maskdecode.compiler.program import Program
from maskdecode.errors import LimitError, MaskError
from maskdecode.runtime.batches.batch import Batch, Room
from maskdecode.runtime.engine import Engine, Start
from maskdecode.runtime.scores import check_logits, check_out, describe
from maskdecode_kernels.cuda import kernels
from maskdecode_kernels.cuda.hints import token_hints
from maskdecode_kernels.cuda.launch import Launcher, largest_pool
from maskdecode_kernels.cuda.records import WAYS, Cache, Grammar, MaskEntry, Move, RowPlan, Sequences
from maskdecode_kernels.machine.layout import Allowed, Phase, Row, State

CACHED_MASKS = (1_024, 8_192)
"""The fewest and the most that a batch keeps. Between these it keeps `MASKS_PER_ROW` for each row."""

MASKS_PER_ROW = 16
MOVES_PER_MASK = 8

LEAST_FRAME_WORDS = 7
"""A batch cannot grow, so it has room for later choices with objects of up to 64 keys."""

_NO_COLUMN = (0, 0, 0)


class CudaBatch(Batch):
    """Its tensors are only ever changed in place, so a captured step stays valid while the batch lives."""

    def __init__(self, engine: Engine, choices: Sequence[Any], history: int, device: torch.device) -> None:
        super().__init__(engine, choices, history)
        self._device = device
        self._room = room = self._room._replace(frame_words=max(self._room.frame_words, LEAST_FRAME_WORDS))
        self._state_words = state_words = room.state_words
        if not fits(state_words, device):
            raise LimitError(
                "An object in these tools has so many keys that a state does not fit in this GPU's shared "
                'memory. Split that object, or pass device="cpu".'
            )
        resident = _resident(engine, device)
        grammar, size = (
            resident.grammar._replace(state_words=state_words, frame_words=room.frame_words),
            len(self),
        )
        self._tables = {engine.program: resident.tables}  # the device's copies, for the rows' programs
        self._ring_start, ring_slots = room.ring_start, self._history + 1
        self._records = _zeros(device, size, self._ring_start + ring_slots * state_words)
        plans = _zeros(device, size, RowPlan.SIZE + state_words)
        spares = _zeros(device, size, grammar.mask_words, dtype=torch.int32)
        pools = kernels.step_pools(state_words)
        sequences = Sequences(self._records, plans, spares, size, self._ring_start, ring_slots, *pools)
        self._cache = resident.lend_cache(self, state_words)
        self._launch = Launcher(device.index, kernels.STEP, pools, grammar, sequences, self._cache)
        self._reset_all()

    def step(self, logits: Any, tokens: Any = None, *, rows: Any = None, out: Any = None) -> None:
        check_logits(logits, self._engine.vocab_size)
        if logits.device != self._device:
            raise MaskError(f"The batch is on {self._device} and the logits are on {logits.device}.")
        count, width = logits.shape
        if out is None:
            out = logits
        else:
            check_out(out, logits)
        if rows is None and count != len(self):
            raise MaskError(
                f"The batch has {len(self)} rows and the logits have {count}. Pass a row for each."
            )
        # Each upload is named, so that it outlives the launch.
        if not self._is_ready(tokens):
            tokens = _upload(self._integers(tokens, count, "tokens"), self._device)
        if not self._is_ready(rows):
            rows = _upload(self._checked_rows(rows, count), self._device)
        span, spans = kernels.spans_for(count, width)
        columns = (*_column(tokens, count, "tokens"), *_column(rows, count, "rows"))
        if count:
            stream = _stream(self._device)
            self._launch(stream, (count, count * spans), *describe(logits, out), span, spans, *columns)

    @property
    def overruled(self) -> np.ndarray:
        return self._records[:, Row.OVERRULED].cpu().numpy() != 0

    def forget_masks(self) -> None:
        """Empty the caches, so that a benchmark can time the next step without them."""
        self._cache.entries.zero_()
        self._cache.moves.zero_()

    def _is_ready(self, column: Any) -> bool:
        return column is None or (isinstance(column, torch.Tensor) and column.device == self._device)

    def _grow(self, room: Room) -> None:
        raise LimitError(
            "This choice has a larger object than the batch has room for, and a batch on a GPU cannot grow. "
            "Make one that has this choice among its first."
        )

    def _write(self, row: int, start: Start, state: array) -> None:
        record = np.zeros(self._ring_start + len(state), np.int64)
        record[Row.SIZE : Row.SIZE + len(start.allowed)], record[self._ring_start :] = start.allowed, state
        record[Row.SIZE + Allowed.TABLES] = self._tables_of(start.program).data_ptr()
        self._records[row, : len(record)].copy_(_pinned(record), non_blocking=True)

    def _tables_of(self, program: Program) -> torch.Tensor:
        if program not in self._tables:
            in_use = {
                self._engine.program,
                *(binding.start.program for binding in (*self._bindings, *self._leaving)),
            }
            self._tables = {kept: tables for kept, tables in self._tables.items() if kept in in_use}
            self._tables[program] = _upload(program.tables.copy(), self._device)
        return self._tables[program]

    def _reorder(self, parents: list[int]) -> None:
        self._records.copy_(self._records[_upload(np.array(parents), self._device)])

    def _rollback(self, counts: list[int]) -> None:
        """Only the device knows how far a row can go back, so one that is asked for more fails."""
        wanted = _upload(np.array(counts), self._device)
        slots, undoable = self._records[:, Row.SLOT], self._records[:, Row.UNDOABLE]
        undone = wanted.minimum(undoable)
        slots.sub_(undone).remainder_(self._history + 1)
        undoable.sub_(undone)
        places = self._phase_places()
        phases = self._records.gather(1, places).masked_fill_((undone < wanted)[:, None], Phase.FAILED)
        self._records.scatter_(1, places, phases)

    def _phases(self) -> np.ndarray:
        return self._records.gather(1, self._phase_places()).cpu().numpy()[:, 0]

    def _phase_places(self) -> torch.Tensor:
        return self._records[:, Row.SLOT, None] * self._state_words + (self._ring_start + State.PHASE)


def apply_mask_cuda(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    """`apply_mask`, for tensors on one GPU that it has checked."""
    count, width = logits.shape
    span, spans = kernels.spans_for(count, width)
    if count:
        masks = bitmask.data_ptr(), *bitmask.stride(), bitmask.shape[1]
        device = logits.device
        _applier(device.index)(
            _stream(device), (count * spans,), *describe(logits, logits), span, spans, *masks
        )


def fits(state_words: int, device: torch.device) -> bool:
    """Whether a block's shared memory holds a state this long."""
    pools = kernels.step_pools(state_words)
    return max(pools) <= largest_pool(device.index)


class _Resident:
    """What an engine keeps on one device: its tables, and the caches that its batches have finished with."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        lexicon = engine.lexicon
        mask_words = -(-engine.vocab_size // 1_024) * 32
        upload = partial(torch.tensor, device=device)
        self.tables = upload(engine.program.tables)
        self.grammar = Grammar(
            kinds=upload(lexicon.kinds),
            spellings=upload(lexicon.spellings),
            offsets=upload(lexicon.offsets),
            hints=upload(token_hints(lexicon, 32 * mask_words)),
            vocab_size=engine.vocab_size,
            mask_words=mask_words,
            horizon=int(np.diff(lexicon.offsets).max()),
            state_words=0,  # each batch has its own
            frame_words=0,
        )
        self._device = device
        self._idle: defaultdict[tuple[int, int, int], list[Cache]] = defaultdict(list)

    def lend_cache(self, batch: CudaBatch, state_words: int) -> Cache:
        """Like torch's memory, a cache is reused only on its own stream, where its last step comes first."""
        fewest, most = CACHED_MASKS
        entries = min(max(1 << (MASKS_PER_ROW * len(batch) - 1).bit_length(), fewest), most)
        idle = self._idle[_stream(self._device), entries, state_words]
        try:
            lent = idle.pop()
        except IndexError:
            lent = Cache(
                _zeros(self._device, entries, MaskEntry.SIZE + state_words),
                _zeros(self._device, entries, self.grammar.mask_words, dtype=torch.int32),
                _zeros(self._device, MOVES_PER_MASK * entries, Move.SIZE),
                _zeros(self._device, 1) + 1,
                entries // WAYS,
                MOVES_PER_MASK * entries,
            )
        weakref.finalize(batch, idle.append, lent)
        return lent


def _resident(engine: Engine, device: torch.device) -> _Resident:
    if device not in engine.device_copies:
        engine.device_copies[device] = _Resident(engine, device)
    return engine.device_copies[device]


@cache
def _applier(device: int) -> Launcher:
    return Launcher(device, (kernels.APPLY,), (kernels.APPLY_POOL,))


def _column(items: torch.Tensor | None, count: int, name: str) -> tuple[int, int, int]:
    if items is None:
        return _NO_COLUMN
    if items.shape not in ((count,), (count, 1)) or items.dtype not in (torch.int64, torch.int32):
        raise MaskError(
            f"`{name}` needs one int32 or int64 for each of the {count} rows of logits, not {items.dtype} of "
            f"shape {tuple(items.shape)}."
        )
    size = items.element_size()
    return items.data_ptr(), items.stride(0) * size, size


def _stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)  # `current_stream` takes as long as a launch


def _zeros(device: torch.device, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    with torch.inference_mode(False):  # or it could not be changed outside that mode
        return torch.zeros(shape, dtype=dtype, device=device)


def _pinned(items: np.ndarray) -> torch.Tensor:
    """A copy from pinned memory does not make the host wait."""
    return torch.from_numpy(items).pin_memory()


def _upload(items: np.ndarray, device: torch.device) -> torch.Tensor:
    return _pinned(items).to(device, non_blocking=True)
