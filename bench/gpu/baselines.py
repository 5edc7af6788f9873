"""A parser on the host: fill a bitmask, upload it, apply it. Reading and accepting tokens is not timed."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from bench.gpu.machines import Action
from bench.gpu.workload import CHOICE, Place, Workload
from maskdecode.runtime.apply import unpack


class HostMatcher:
    """Our CPU matcher and torch's `masked_fill_`, for where xgrammar is not installed."""

    name = "host matcher and masked_fill_"

    def __init__(self, workload: Workload, tokenizer: Any) -> None:
        self._guide = workload.guide

    def fillers(self, places: list[Place], bitmask: torch.Tensor) -> dict[str, Action]:
        """Each way to fill `bitmask` with the masks that follow `places`."""
        matchers = [self._guide.matcher(CHOICE) for _ in places]
        for matcher, place in zip(matchers, places, strict=True):
            _feed(matcher.accept, place)
        rows = list(zip(matchers, bitmask.numpy(), strict=True))
        return {"one thread": lambda: [matcher.fill(row) for matcher, row in rows]}

    def apply(self, logits: torch.Tensor, bitmask: torch.Tensor) -> None:
        logits.masked_fill_(~unpack(bitmask, logits.shape[1]), -torch.inf)


class XGrammar(HostMatcher):
    name = "xgrammar"

    def __init__(self, workload: Workload, tokenizer: Any) -> None:
        import xgrammar

        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=workload.guide.vocab_size, stop_token_ids=tokenizer.eos_token_id
        )
        tools = [{"type": "function", "function": tool} for tool in workload.tools]
        tag = xgrammar.get_model_structural_tag("qwen_3", tools, "auto", reasoning="disabled")
        grammar = xgrammar.GrammarCompiler(info, max_threads=os.cpu_count()).compile_structural_tag(tag)
        self._start = lambda: xgrammar.GrammarMatcher(grammar)
        self._batchers = {
            "one thread": xgrammar.BatchGrammarMatcher(1),
            "threads": xgrammar.BatchGrammarMatcher(),
        }
        self.apply = xgrammar.apply_token_bitmask_inplace

    def fillers(self, places: list[Place], bitmask: torch.Tensor) -> dict[str, Action]:
        matchers = [self._start() for _ in places]
        for matcher, place in zip(matchers, places, strict=True):
            _feed(matcher.accept_token, place)
        return {
            way: lambda batcher=batcher: batcher.batch_fill_next_token_bitmask(matchers, bitmask)
            for way, batcher in self._batchers.items()
        }


def best_baseline(workload: Workload, tokenizer: Any) -> HostMatcher:
    return (XGrammar if find_spec("xgrammar") else HostMatcher)(workload, tokenizer)


def _feed(accept: Callable[[int], bool], place: Place) -> None:
    if not all(map(accept, [*place.before, place.token])):
        raise ValueError(f"The baseline refuses a valid turn: {place}")
