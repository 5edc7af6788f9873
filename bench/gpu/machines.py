"""All that differs between a run on a GPU and its rehearsal. Times are in microseconds."""

import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch

Action = Callable[[], object]

HEAD_START = 400_000
"""Cycles for which the GPU idles before a replay, so that the events do not time the host's launch."""


class Machine:
    """A rehearsal: small batches on the CPU, where a graph is a plain call."""

    device = "cpu"
    repeats, decoded_steps = 1, 12
    draws: ClassVar = {1: 2, 3: 1}
    """By batch size: how many times every row is moved to a random place."""

    def l2_bytes(self) -> int:
        return 64

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def empty_cache(self, batch: Any) -> None:
        """A CPU batch keeps its masks where the benchmark cannot reach."""

    def captured(self, action: Action) -> Action:
        return action

    def wait(self) -> None:
        pass

    def on_device(self, replay: Action, before: Action) -> float:
        return self.on_host(replay, before)

    def on_host(self, action: Action, before: Action) -> float:
        """From an idle device until it is idle again."""
        before()
        self.wait()
        start = time.perf_counter()
        action()
        self.wait()
        return 1e6 * (time.perf_counter() - start)


class Gpu(Machine):
    device = "cuda"
    repeats, decoded_steps = 5, 120
    draws: ClassVar = {1: 41, 32: 7, 256: 3, 1_024: 2}

    def __init__(self) -> None:
        self.wait = torch.cuda.current_stream().synchronize

    def l2_bytes(self) -> int:
        return torch.cuda.get_device_properties(self.device).L2_cache_size

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def empty_cache(self, batch: Any) -> None:
        batch.forget_masks()

    def captured(self, action: Action) -> Action:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            action()
        return graph.replay

    def on_device(self, replay: Action, before: Action) -> float:
        """CUDA events around a graph's replay."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before()
        torch.cuda._sleep(HEAD_START)
        start.record()
        replay()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)
