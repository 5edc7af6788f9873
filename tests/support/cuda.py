"""Runs the CUDA kernels in numba's simulator or on a GPU, next to the CPU's."""

import sys
from contextlib import contextmanager
from functools import cache
from itertools import islice

import numpy as np
import pytest
import torch

pytest.importorskip("cuda.bindings")

from maskdecode.runtime.batches import cuda_batch, devices
from maskdecode_kernels.cuda.records import Block

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no GPU")

SIMULATED_THREADS = 2


class SimulatedLauncher:
    """The real kernels on host tensors. Here a pointer is an array, so an access past its end raises."""

    def __init__(self, device, kernels, pool_words, *fixed):
        self.kernels = list(zip(kernels, pool_words, strict=True))
        self.fixed = [
            type(part)(*(field if isinstance(field, int) else field.numpy().reshape(-1) for field in part))
            for part in fixed
        ]

    def __call__(self, stream, blocks, *fields):
        from numba.cuda.simulator.kernel import FakeCUDAKernel

        from maskdecode_kernels.cuda.build import FUNCTIONS, argument_classes

        for (kernel, pool), grid in zip(self.kernels, blocks, strict=True):
            words = iter(map(np.int64, fields))
            classes = argument_classes(kernel)[len(self.fixed) :]
            rest = [part(*islice(words, len(part._fields))) for part in classes]
            assert next(words, None) is None
            simulated = FakeCUDAKernel(FUNCTIONS[kernel], device=False)
            simulated[grid, SIMULATED_THREADS, 0, 8 * pool](*self.fixed, *rest)


@contextmanager
def simulator():
    """Makes the host a device. Blocks are small, since each thread is a Python thread."""
    pytest.importorskip("numba_cuda")  # only here, since the tests on a GPU must do without it
    from numba.cuda.simulator.kernelapi import FakeCUDAModule

    from maskdecode_kernels.cuda import moves

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda_batch, "Launcher", SimulatedLauncher)
        patch.setattr(cuda_batch, "largest_pool", lambda device: 48 * 1024 // 8)
        patch.setattr(cuda_batch, "_applier", cache(cuda_batch._applier.__wrapped__))
        patch.setattr(devices._STEPS, "_obstacles", {torch.device("cpu"): None})  # a trial would take long
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(devices, "_indexed", lambda device: torch.device("cpu"))
        patch.setattr(cuda_batch, "_stream", lambda device: 0)
        patch.setattr(cuda_batch, "_pinned", torch.from_numpy)
        patch.setattr(Block, "ADVANCE_THREADS", SIMULATED_THREADS)
        patch.setattr(Block, "MASK_THREADS", SIMULATED_THREADS)
        patch.setattr(Block, "SHORTEST_SPAN", 256)
        # The simulator itself replaces `cuda` only in a kernel's own module.
        patch.setattr(moves, "cuda", FakeCUDAModule((1, 1, 1), (SIMULATED_THREADS, 1, 1), 0))
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)  # the simulator polls its threads in a busy loop
        try:
            yield torch.device("cpu")
        finally:
            sys.setswitchinterval(interval)


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=needs_gpu)])
def device(request):
    """Where the tensors go that a batch made with device="cuda" takes."""
    if request.param == "gpu":
        yield torch.device("cuda", 0)
    else:
        with simulator() as host:
            yield host


class Twins:
    """One batch on the device and one on the CPU, which are held to the same answers."""

    def __init__(self, guide, choices, device, history=1, dtype=torch.float32):
        self.guide, self.device, self.dtype = guide, device, dtype
        self.cuda = guide.batch(choices, device="cuda", history=history)
        self.cpu = guide.batch(choices, history=history)

    def scores(self, count=None):
        return torch.randn(count or len(self.cpu), self.guide.vocab_size, dtype=self.dtype)

    def step(self, tokens=None, rows=None, scores=None):
        """Returns the masked scores."""
        expected = self.scores(rows and len(rows)) if scores is None else scores.clone()
        actual = expected.to(self.device, copy=True)
        self.cpu.step(expected, tokens, rows=rows)
        self.cuda.step(actual, tokens, rows=rows)
        self.check(actual, expected)
        return expected

    def check(self, actual, expected):
        wrong = (actual.cpu() != expected).nonzero()[:10].tolist()
        assert not wrong, f"the scores differ at these rows and tokens: {wrong}"
        for flag in ("failed", "finished", "overruled"):
            assert getattr(self.cuda, flag).tolist() == getattr(self.cpu, flag).tolist(), flag

    def replay(self, turns):
        """Feeds each row its turn, and then -1."""
        self.step()
        for place in range(max(map(len, turns))):
            self.step([turn[place] if place < len(turn) else -1 for turn in turns])

    def both(self, method, *arguments, **options):
        for batch in (self.cuda, self.cpu):
            getattr(batch, method)(*arguments, **options)
