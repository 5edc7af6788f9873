"""A logits processor for vLLM: `--logits-processors maskdecode.hosts.vllm:ToolCallProcessor`."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "vllm", extra="vllm")

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

import maskdecode as md
from maskdecode.hosts._request import Admitted, Catalog, Guides, check_request, read_request
from maskdecode.runtime.batches.devices import mask_device

__all__ = ["ToolCallProcessor"]

logger = init_logger("vllm.maskdecode")  # vLLM shows only the loggers below its own

GROWTH = 8
"""The first batch has this many rows, and each further one this many times more."""

BANNED = -1e30
"""Stands for vLLM's own bans under the mask: such a token is drawn only if no other is legal."""


@dataclass(eq=False)
class _SharedBatch:
    """One batch, for any catalogs of a format. Memory follows use: few requests never pay for many rows."""

    format: str
    device: torch.device | str
    batch: md.Batch
    free: list[int]
    row_of_slot: torch.Tensor  # on the logits' device; -1 where the slot is not placed here


class _Placement(NamedTuple):
    shared: _SharedBatch
    row: int


class ToolCallProcessor(LogitsProcessor):
    """Masks each request that carries `maskdecode_tools` to its own catalog and choice."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        if vllm_config.parallel_config.enable_batch_sharded_sampling:
            raise md.MaskdecodeError(
                "Batch-sharded sampling moves a request between ranks, so that none sees all its tokens and "
                "the masks would be wrong. Start vLLM without --enable-batch-sharded-sampling."
            )
        self.guides = Guides(vllm_config.model_config)
        self._requests = req_states
        self._drafts = vllm_config.num_speculative_tokens
        self._shared_batches: list[_SharedBatch] = []
        self._placements: dict[int, _Placement] = {}
        self._admitted: dict[int, Any] = {}  # slot -> arguments, until the request's tokens can be read
        self._refused = np.zeros(req_states.max_num_reqs, dtype=bool)
        self._has_bans = np.zeros(req_states.max_num_reqs, dtype=bool)
        self._read = np.zeros(req_states.max_num_reqs, dtype=np.int64)  # tokens taken, drafts included
        self._warm_up()

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if request := read_request(sampling_params.extra_args):
            if sampling_params.structured_outputs is not None:
                raise md.ChoiceError(
                    "maskdecode cannot share a request with vLLM's structured outputs. Drop response_format, "
                    "a forcing tool_choice, parallel_tool_calls=false and `strict` in the request's tools, "
                    "and set maskdecode_mode and maskdecode_max_calls instead."
                )
            if not isinstance(sampling_params.extra_args, Admitted):
                check_request(request)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._vacate(req_idx)  # vLLM does not say when a request leaves
        arguments = sampling_params.extra_args or {}
        if "maskdecode_tools" in arguments:
            self._admitted[req_idx] = arguments
            bans = (sampling_params.min_tokens, sampling_params.bad_words, sampling_params.allowed_token_ids)
            self._has_bans[req_idx] = any(bans)
        return req_idx in self._admitted

    def apply_staged_writes(self) -> None:
        while self._admitted:
            slot, arguments = self._admitted.popitem()
            try:
                self._admit(slot, arguments)
            except Exception as error:  # raising here would stop the engine for everyone
                is_unforeseen = not isinstance(error, md.MaskdecodeError)
                logger.error("Ending a request with no output: %s", error, exc_info=is_unforeseen)
                self._vacate(slot)
                self._refused[slot] = True

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        placements = {
            slot: self._placements[slot] for slot in ctx.idx_mapping_np.tolist() if slot in self._placements
        }
        if placements:
            slots = ctx.expanded_idx_mapping
            # A row within the prefill brings no new token. A draft of -1 is padding, and never accepted.
            is_output = ctx.pos >= self._requests.prefill_len.gpu[slots]
            tokens = torch.where(is_output, ctx.input_ids.clamp(min=0), -1)
            depths = self._undo_rejected_drafts(placements, ctx) if self._drafts else 1
            for shared in {placement.shared for placement in placements.values()}:
                rows = shared.row_of_slot[slots]
                if self._has_bans[ctx.idx_mapping_np].any():
                    logits.clamp_(min=torch.where(rows >= 0, BANNED, -torch.inf)[:, None])
                for depth in range(depths):
                    now = rows if depths == 1 else torch.where(ctx.expanded_local_pos == depth, rows, -1)
                    shared.batch.step(logits, tokens, rows=now)
        for slot in ctx.idx_mapping_np[self._refused[ctx.idx_mapping_np]].tolist():
            only_end = torch.full_like(logits[0], -torch.inf)
            only_end[self.guides.end_ids[0]] = 0
            logits[ctx.expanded_idx_mapping == slot] = only_end
        return logits

    def _undo_rejected_drafts(self, placements: dict[int, _Placement], ctx: LogitsContext) -> int:
        """Returns the most rows that a request has. Only the device knows which drafts were accepted."""
        layout = torch.stack([ctx.expanded_idx_mapping, ctx.pos, ctx.expanded_local_pos]).T.tolist()
        undo = {placement.shared: [0] * len(placement.shared.batch) for placement in placements.values()}
        depths = 1
        for slot, position, depth in layout:
            if placement := placements.get(slot):
                start = self._requests.prefill_len.np[slot]
                if depth == 0:
                    undo[placement.shared][placement.row] = int(self._read[slot] - max(position, start))
                self._read[slot] = max(position + 1, start)
                depths = max(depths, depth + 1)
        for shared, counts in undo.items():
            if any(counts):
                shared.batch.rollback(counts)
        return depths

    def _admit(self, slot: int, arguments: Any) -> None:
        """Places a new request, or one that was preempted and returns with output."""
        if (request := read_request(arguments)) is None:
            return
        prompt, prefill = int(self._requests.prompt_len.np[slot]), int(self._requests.prefill_len.np[slot])
        ids = self._requests.all_token_ids.gpu[slot, :prefill].tolist()
        guide = self.guides.of(request.catalog)
        self._placements[slot] = placement = self._place(
            guide, request.choice, after=ids[:prompt], output=ids[prompt:]
        )
        placement.shared.row_of_slot[slot] = placement.row
        self._read[slot] = prefill

    def _vacate(self, slot: int) -> None:
        self._admitted.pop(slot, None)
        self._refused[slot] = self._has_bans[slot] = False
        if placement := self._placements.pop(slot, None):
            shared = placement.shared
            shared.free.append(placement.row)
            shared.row_of_slot[slot] = -1
            if len(shared.free) == len(shared.batch):
                self._shared_batches.remove(shared)

    def _place(self, guide: md.Guide, choice: md.Choice, **turn: list[int]) -> _Placement:
        slots, device = self._requests.max_num_reqs, mask_device(self._requests.device, guide.engine)
        alike = [
            shared
            for shared in self._shared_batches
            if (shared.format, shared.device) == (guide.format, device)
        ]
        for shared in reversed(alike):  # the largest first, so that the small ones empty
            if shared.free:
                with suppress(md.LimitError):  # the rows of a batch on a GPU cannot grow wider
                    shared.batch.reset(shared.free[-1], choice, guide=guide, **turn)
                    return _Placement(shared, shared.free.pop())
        size = min(GROWTH * max((len(shared.batch) for shared in alike if not shared.free), default=1), slots)
        batch = guide.batch([choice] * size, device=device, history=max(self._drafts, 1))
        batch.reset(0, guide=guide, **turn)
        nobody = torch.full((slots,), -1, dtype=torch.int32, device=self._requests.device)
        self._shared_batches.append(
            shared := _SharedBatch(guide.format, device, batch, list(range(1, size)), nobody)
        )
        return _Placement(shared, 0)

    def _warm_up(self) -> None:
        """Reads the tokenizer and loads the kernels at start-up, before any request has to wait."""
        device = self._requests.device
        guide = self.guides.of(Catalog("[]", ()))
        batch = guide.batch([md.none()], device=mask_device(device, guide.engine))
        batch.step(torch.zeros(1, self._requests.vocab_size, device=device))
