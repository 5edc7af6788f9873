"""Recognises `generate`'s loop for greedy search and sampling, in which a GPU need not be read.

In general only `input_ids` tell the next step from a reordered beam, a draft or a new prompt, and reading
them waits for the model's forward pass. Within one run of that loop every call is the next step.
"""

import sys
import weakref
from collections.abc import Callable

import torch
from transformers import LogitsProcessorList


class Loop:
    """One run, known by the list of processors that `generate` makes anew for each."""

    def __init__(
        self, processors: LogitsProcessorList, input_ids: torch.Tensor, when_over: Callable[[], None]
    ) -> None:
        self._processors = weakref.ref(processors, lambda _: when_over())
        self.input_ids = input_ids  # the latest

    def goes_on(self, processors: LogitsProcessorList | None, input_ids: torch.Tensor) -> bool:
        rows, length = self.input_ids.shape
        if (
            processors is None
            or processors is not self._processors()
            or input_ids.shape != (rows, length + 1)
        ):
            return False
        self.input_ids = input_ids
        return True


def looping_processors() -> LogitsProcessorList | None:
    """The list through which that loop has called the caller. None for a call from anywhere else."""
    through = sys._getframe(1).f_back
    if not (through and through.f_back and through.f_code is LogitsProcessorList.__call__.__code__):
        return None
    is_looping = through.f_back.f_code.co_qualname == "GenerationMixin._sample"
    return through.f_locals["self"] if is_looping else None
