"""`--draft-tokens`: the drafter as one of vLLM's speculators. `draft_method` registers it."""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from maskdecode.hosts.vllm import ToolCallProcessor


class MaskSpeculator(BaseSpeculator):
    """Every draft has the same width, and the model is fed its padding too, so that cannot be -1."""

    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        self._width, self._device, self._requests = vllm_config.num_speculative_tokens, device, req_states

    def propose(self, input_batch: Any, *_: Any, dummy_run: bool = False, **__: Any) -> torch.Tensor:
        drafts = torch.zeros((input_batch.num_reqs, self._width), dtype=torch.int64)
        if not dummy_run and (processor := ToolCallProcessor.by_device.get(self._requests.device)):
            slots = input_batch.idx_mapping
            ends = torch.stack(
                [slots, self._requests.total_len.gpu[slots], self._requests.last_sampled_tokens[slots, 0]]
            )
            for row, (slot, length, token) in enumerate(ends.T.tolist()):
                draft = processor.draft(slot, length, token, self._width)
                drafts[row, : len(draft)] = torch.tensor(draft, dtype=torch.int64)
        return drafts.to(self._device)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """It holds no model."""

    def capture(self) -> None:
        """It holds no model."""
