"""Many greedy decodes of one prompt for little more than the price of one. Never used for timing.

The methods under test mostly write the same tokens. So logits are remembered by the ids that led to them,
and each pass also covers a guess at what follows, which costs a CPU little. A wrong guess is never read.
"""

from collections.abc import Sequence
from typing import Any

import torch

from maskdecode.agent import Decoder
from maskdecode.agent.backends.transformers.cache import CachedModel

_CONTEXTS = (40, 16, 6, 3, 2)  # how many tokens a guess may go by, the most telling first
_GUESS = 15


class MemoModel:
    """Stands in for a decoder's `CachedModel`."""

    def __init__(self, model: Any) -> None:
        self.model, self.ids = model, list[int]()
        self._real = CachedModel(model)
        self._known: dict[tuple[int, ...], torch.Tensor] = {}
        self._followers: dict[tuple[int, ...], list[int]] = {}

    def decoder(self, guide: Any) -> Decoder:
        """The library's decoder, running on these logits."""
        decoder: Any = Decoder(self.model, guide, do_sample=False)
        decoder._cached = self
        return decoder

    def forget(self) -> None:
        """Frees the logits. The KV cache stays, since the next prompt begins alike."""
        self._known.clear()
        self._followers.clear()

    def learn(self, ids: list[int]) -> None:
        """Let later guesses continue as `ids` did."""
        for size in _CONTEXTS:
            for end in range(size, len(ids)):
                self._followers[tuple(ids[end - size : end])] = ids[end : end + _GUESS]

    def rewind(self, ids: Sequence[int]) -> int:
        self.ids = list(ids)
        return len(self.ids)

    def feed(self, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
        self.ids += tokens
        ids = self.ids
        keys = [tuple(ids[:end]) for end in range(len(ids) - last + 1, len(ids) + 1)]
        if first := next((len(key) for key in keys if key not in self._known), None):
            guesses = (self._followers.get(tuple(ids[-size:])) for size in _CONTEXTS)
            guessed = ids + next(filter(None, guesses), [])
            seen = self._real.rewind(ids[: first - 1])
            for end, row in enumerate(self._real.feed(guessed[seen:], len(guessed) - first + 1), first):
                self._known.setdefault(tuple(guessed[:end]), row)
        return torch.stack([self._known[key] for key in keys])


def store_weights_by_column(model: Any) -> None:
    """The same numbers, in the layout that a CPU multiplies by one or two rows fastest."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(module.weight.t().contiguous().t(), requires_grad=False)
