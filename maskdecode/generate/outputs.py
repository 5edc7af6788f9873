"""Memory for the scores that a processor returns, which the host may keep for as long as it likes."""

import weakref
from collections import deque

import torch

REUSED_FROM_BYTES = 1 << 22
"""The allocator hands larger blocks back to the system, and new pages cost several times the masking."""


class Outputs:
    """Lends out blocks, and takes each back when no tensor, view or array of it is left."""

    def __init__(self) -> None:
        self._idle: deque[torch.Tensor] = deque(maxlen=2)  # a loop holds one step's scores during the next

    def like(self, scores: torch.Tensor) -> torch.Tensor:
        size = scores.nbytes
        if size < REUSED_FROM_BYTES or not scores.is_cpu:
            return torch.empty_like(scores)
        if not self._idle or len(block := self._idle.pop()) != size:
            block = torch.empty(size, dtype=torch.uint8, device="cpu")
        loan = block.numpy()  # a new object, which only the storage of the result holds
        weakref.finalize(loan, self._idle.append, block)
        return torch.frombuffer(loan, dtype=scores.dtype).view(scores.shape)
