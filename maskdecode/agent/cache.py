"""A model together with its KV cache and the ids that the cache holds."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer


class CachedModel:
    """Feeds one sequence to a causal language model, each token once."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.ids: list[int] = []
        self._cache = DynamicCache(config=model.config)
        self._torn = False  # after an interrupt, some layers may hold more than `ids`
        parameters = inspect.signature(model.forward).parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self._trims_logits = "logits_to_keep" in parameters

    def rewind(self, ids: Sequence[int]) -> int:
        """Keep what the cache shares with the start of `ids`, and return how many tokens that is."""
        shared = min(len(ids), len(self.ids))
        if list(ids[:shared]) != self.ids[:shared]:
            shared = next(index for index in range(shared) if ids[index] != self.ids[index])
        if shared == len(self.ids) and not self._torn:
            return shared
        # Sliding-window and recurrent layers have forgotten what it takes to go back.
        layers: list[Any] = self._cache.layers
        self._torn = True
        del self.ids[shared if all(type(layer) is DynamicLayer for layer in layers) else 0 :]
        if self.ids:
            for layer in layers:
                if layer.get_seq_length():  # not `crop`: an interrupt can leave more keys than values
                    layer.keys, layer.values = layer.keys[..., :shared, :], layer.values[..., :shared, :]
        else:
            self._cache = DynamicCache(config=self.model.config)
        self._torn = False
        return len(self.ids)

    @torch.no_grad()
    def feed(self, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
        """One forward pass. Returns the float32 logits that follow each of the `last` tokens."""
        options: dict[str, Any] = {self._cache_keyword: self._cache, "use_cache": True}
        if self._trims_logits:
            options["logits_to_keep"] = last
        self._torn = True
        logits = self.model(input_ids=torch.tensor([tokens], device=self.model.device), **options).logits
        self.ids += tokens
        self._torn = False
        return logits[0, -last:].float()
