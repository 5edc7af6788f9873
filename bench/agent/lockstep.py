"""Many decoding loops, each written for one sequence, that share their forward passes. Never used for timing.

A CPU spends most of a short pass reading the weights. So each loop waits until all want a pass, and their
tokens go through the model as one row, in which each attends to its own sequence alone.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface


class Lane:
    """One sequence with its keys and values. It is fed like a `CachedModel`."""

    def __init__(self, lockstep: "Lockstep") -> None:
        self.ids: list[int] = []  # with the new ones, while it waits for a pass
        self.new = self.last = 0
        self.logits: torch.Tensor | None = None
        self._lockstep = lockstep
        self._layers: dict[int, torch.Tensor] = {}  # (keys and values, heads, room, head size)

    def rewind(self, ids: Sequence[int]) -> int:
        pairs = enumerate(zip(self.ids, ids, strict=False))
        del self.ids[next((at for at, (held, given) in pairs if held != given), len(ids)) :]
        return len(self.ids)

    def feed(self, tokens: Sequence[int], last: int) -> torch.Tensor:
        self.ids += tokens
        self.new, self.last, self.logits = len(tokens), last, None
        return self._lockstep.logits_of(self)

    def attend(self, layer: int, query: torch.Tensor, pairs: torch.Tensor, scale: float) -> torch.Tensor:
        end = len(self.ids)
        held = self._layers.get(layer, pairs[:, :, :0])
        if held.shape[2] < end:
            held = self._layers[layer] = torch.nn.functional.pad(held, (0, 0, 0, end + 256 - held.shape[2]))
        held[:, :, end - self.new : end] = pairs
        keys, values = held[:, None, :, :end]
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, causal_lower_right(self.new, end), scale=scale, enable_gqa=True
        )


class Lockstep:
    """Takes over `model`, whose layers must all be full attention. Only one loop runs at any time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._turn = threading.Condition()
        self._waiting: list[Lane] = []
        self._running = 0
        AttentionInterface.register("lockstep", self._attend)
        model.set_attn_implementation("lockstep")
        _pack_weights(model)

    def run(self, work: Callable[[Any, Lane], object], jobs: Iterable[Any], lanes: int) -> None:
        """Calls `work` with each job and a lane. After an error or an interrupt, no more jobs are begun."""
        left = list(jobs)[::-1]

        def loop(lane: Lane) -> None:
            with self._turn:
                try:
                    while left:
                        work(left.pop(), lane)
                finally:
                    left.clear()
                    self._running -= 1
                    self._turn.notify_all()

        self._running = lanes
        with ThreadPoolExecutor(lanes) as pool:
            try:
                list(pool.map(loop, [Lane(self) for _ in range(lanes)]))
            finally:
                left.clear()

    def logits_of(self, lane: Lane) -> torch.Tensor:
        self._waiting.append(lane)
        while lane.logits is None:
            if len(self._waiting) < self._running:
                self._turn.wait()
            else:
                self._forward()
        return lane.logits

    @torch.no_grad()
    def _forward(self) -> None:
        tokens, positions, kept = list[int](), list[int](), list[int]()
        for lane in self._waiting:
            tokens += lane.ids[-lane.new :]
            positions += range(len(lane.ids) - lane.new, len(lane.ids))
            kept += range(len(tokens) - lane.last, len(tokens))
        logits = self._model(
            input_ids=torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            logits_to_keep=torch.tensor(kept),
            use_cache=False,
        ).logits[0]
        for lane, rows in zip(
            self._waiting, logits.split([lane.last for lane in self._waiting]), strict=True
        ):
            lane.logits = rows
        self._waiting.clear()
        self._turn.notify_all()

    def _attend(
        self, module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **_: Any
    ) -> tuple[torch.Tensor, None]:
        sizes = [lane.new for lane in self._waiting]
        parts = zip(
            self._waiting, query.split(sizes, 2), torch.cat([key, value]).split(sizes, 2), strict=True
        )
        attended = [lane.attend(module.layer_idx, queries, pairs, scaling) for lane, queries, pairs in parts]
        return torch.cat(attended, 2).transpose(1, 2), None


def _pack_weights(model: Any) -> None:
    """The same numbers, in the layout that oneDNN would otherwise make again for each product."""
    if torch.backends.mkldnn.is_available():
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), 64)
                module.forward = lambda rows, packed=packed, bias=module.bias: (  # type: ignore[method-assign, misc]
                    torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
                )
