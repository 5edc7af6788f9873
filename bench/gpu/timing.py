"""Two clocks, in microseconds: CUDA events around a graph's replay, and the host's around a whole call."""

import time
from collections.abc import Callable

import torch

Action = Callable[[], object]

HEAD_START = 400_000
"""Cycles for which the GPU idles before a replay, so that the events do not time the host's launch."""


def captured(action: Action) -> Action:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        action()
    return graph.replay


def on_device(replay: Action, before: Action) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before()
    torch.cuda._sleep(HEAD_START)
    start.record()
    replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


def on_host(action: Action, before: Action) -> float:
    """From an idle GPU until it is idle again."""
    before()
    wait = torch.cuda.current_stream().synchronize
    wait()
    start = time.perf_counter()
    action()
    wait()
    return 1e6 * (time.perf_counter() - start)
