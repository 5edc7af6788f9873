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
        # A loan is a plain tensor on the host, and `torch.compile` cannot trace one.
        is_plain = type(scores) is torch.Tensor and scores.is_cpu and not torch.compiler.is_compiling()
        if not is_plain or (size := scores.nbytes) < REUSED_FROM_BYTES:
            return torch.empty_like(scores)
        if not self._idle or len(block := self._idle.pop()) != size:
            block = torch.empty(size, dtype=torch.uint8, device="cpu")
        loan = block.numpy()  # a new object, which only the storage of the result holds
        # By default a finalizer also runs at exit, when a thread or a handler may still hold the scores.
        weakref.finalize(loan, self._idle.append, block).atexit = False
        return torch.frombuffer(loan, dtype=scores.dtype).view(scores.shape)
