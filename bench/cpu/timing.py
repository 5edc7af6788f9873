"""Timed loops on pytest-benchmark, in which a round is one token and all else is set up between rounds."""

import ctypes
import gc
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench.cpu.engines import Engine, Grammar, Processor, allows
from bench.cpu.workloads import Turn

Call = tuple[Callable[..., object], tuple[Any, ...]]


def time_calls(benchmark: BenchmarkFixture, calls: Iterator[Call], count: int) -> np.ndarray:
    """The seconds of each call. The iterator runs untimed, and to its end, so it can check each result."""
    benchmark.pedantic(_call, setup=lambda: (next(calls), {}), rounds=count)
    next(calls, None)
    return _take_seconds(benchmark)


def _call(function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    function(*arguments)


def replay(
    benchmark: BenchmarkFixture, engine: Engine, grammar: Grammar, turns: Sequence[Turn], passes: int
) -> list[np.ndarray | None]:
    """For each turn, the seconds of `fill` + `accept` by pass and token; None if the engine refuses it."""
    refused: set[int] = set()

    def step(fill: Callable[[], object], accept: Callable[[int], object], token: int, turn: int) -> None:
        fill()
        if not accept(token):
            refused.add(turn)

    def rounds() -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        for _ in range(passes):
            for number, turn in enumerate(turns):
                fill, accept = engine.start(grammar)
                for token in turn.tokens:
                    if number in refused:
                        fill, accept = tuple, bool  # the number of rounds is fixed, so idle through the rest
                    yield (fill, accept, token, number), {}
                    if not allows(engine.row, token):
                        refused.add(number)

    lengths = [len(turn.tokens) for turn in turns]
    arguments = rounds()
    benchmark.pedantic(step, setup=arguments.__next__, rounds=passes * sum(lengths))
    next(arguments, None)  # checks the last mask
    by_turn = np.split(_take_seconds(benchmark).reshape(passes, -1), np.cumsum(lengths), axis=1)
    return [None if i in refused else by_turn[i][:, turn.timed] for i, turn in enumerate(turns)]


def _take_seconds(benchmark: BenchmarkFixture) -> np.ndarray:
    samples = benchmark.stats.stats.data
    seconds = np.array(samples)
    del samples[1:]  # or they would count as the engine's memory
    return seconds


def generation(processor: Processor, ids: torch.Tensor, first: int, scores: torch.Tensor) -> Iterator[Call]:
    """The calls that `generate` would make to write `ids[:, first:]`, each checked."""
    results: list[torch.Tensor] = []

    def call(seen: torch.Tensor) -> None:
        results.append(processor(seen, scores))

    for length in range(first, ids.shape[1]):
        scores.fill_(1.0)
        yield call, (ids[:, :length].contiguous(),)
        masked = results.pop()
        if not masked.gather(1, ids[:, length, None]).isfinite().all() or not masked[0].min().isinf():
            raise ValueError("The processor masked a replayed token, or masked nothing.")


def resident_bytes() -> int:
    """This process's anonymous resident memory, once what is free has been given back."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])
