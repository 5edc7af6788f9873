"""A transformers model with its KV caches."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from maskdecode.errors import MaskdecodeWarning
from maskdecode.models.backends.interface import newest_within, shared_length
from maskdecode.models.backends.transformers.architectures import (
    Feeding,
    feeding,
    is_attention_only,
    rope_switch,
)
from maskdecode.models.backends.transformers.rollback import expect_draft, keeps_all, longest_draft, take_back

_MOST_SINGLES = 64
"""For more new tokens than this, one pass over the whole sequence is quicker than a pass for each."""


@dataclass(eq=False)
class _Track:
    """A cache, and the ids that it holds."""

    cache: DynamicCache
    ids: list[int]
    prompt_length: int = 0  # of its latest turn
    torn: bool = False  # after an interrupt, some layers may hold more than `ids`
    drafted: int = 0  # how many of the last ids the cache is ready to take back
    size: int = 0  # in bytes, as of when it was put aside

    def cut(self, length: int) -> "_Track":
        """Its start, on views of the same tensors. A layer grows by copying, so neither changes the other."""
        cache: Any = copy.copy(self.cache)
        cache.layers = list(map(copy.copy, cache.layers))
        for layer in cache.layers:
            if layer.get_seq_length():  # not `crop`: an interrupt can leave more keys than values
                layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
        return _Track(cache, self.ids[:length])


class CachedModel:
    """Feeds one sequence at a time to a causal language model, each token once where its cache allows.

    The caches of earlier sequences are put aside, up to `spare_bytes` in all, the least recently used
    going first.
    """

    def __init__(self, model: Any, spare_bytes: int = 0) -> None:
        self.model, self._spare_bytes = model, spare_bytes
        parameters = inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self._trims_logits = "logits_to_keep" in parameters
        self._rope_switch = rope_switch(model.config)
        self._feeding = feeding(model.config, names_its_cache=self.cache_keyword in parameters)
        if self._feeding is Feeding.NOTHING:
            self._do_without_cache()
        self._track = self._empty()
        self._aside: list[_Track] = []  # the least recently used first
        self._longest_draft = longest_draft(self.cache, model.config) if self._feeding is Feeding.RUNS else 0
        self._attention_only = is_attention_only(self.cache)
        # Attention reads positions off its cache, some of it with an offset. A recurrent layer has no length.
        self._needs_positions = "position_ids" in parameters and not self._attention_only

    @property
    def ids(self) -> list[int]:
        return self._track.ids

    @property
    def cache(self) -> DynamicCache:
        return self._track.cache

    def room_for_draft(self, length: int) -> int:
        """One that crossed LongRoPE's switch would have every position encoded anew, too early."""
        if self._rope_switch is not None and length <= self._rope_switch:
            return min(self._longest_draft, self._rope_switch - length)
        return self._longest_draft

    def keep(self, length: int) -> None:
        track, count = self._track, len(self.ids) - length
        if track.drafted and count <= track.drafted:
            track.torn = True
            take_back(track.cache, count)
            del track.ids[length:]
            track.torn, track.drafted = False, 0
        elif count:
            is_kept = self._feeding is not Feeding.NOTHING and keeps_all(track.cache)
            self._track = track.cut(length) if is_kept else self._empty()
            self._track.prompt_length = track.prompt_length

    def rewind(self, ids: Sequence[int]) -> int:
        tracks, ids = [*self._aside, self._track], list(ids)
        shared = {track: shared_length(track.ids, ids) for track in tracks}
        best = max(reversed(tracks), key=lambda track: self._usable(track, shared[track], len(ids)))
        length = self._usable(best, shared[best], len(ids))
        if length == len(best.ids) and not best.torn:
            current = best
        else:
            current = best.cut(length) if length else self._empty()
        self._track.size = _bytes_in(list(map(vars, self.cache.layers)))
        # A track whose whole prompt is repeated here is an earlier state of this same conversation.
        others = [each for each in tracks if each is not current and shared[each] < each.prompt_length]
        others = [each for each in others if each.size <= self._spare_bytes and each.ids]
        others = newest_within(self._spare_bytes, others, lambda each: each.size)
        current.prompt_length = len(ids)
        self._track, self._aside = current, others
        return length

    @torch.no_grad()
    def feed(self, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
        tokens, held = list(tokens), len(self.ids)
        if held and (self._feeding is Feeding.NOTHING or self._switches_rope(held, held + len(tokens))):
            tokens, self._track = self.ids + tokens, self._empty(self._track.prompt_length)
        if self.ids and self._feeding is Feeding.SINGLES:
            return torch.cat([self._forward([token], 1) for token in tokens])[-last:]
        return self._forward(tokens, last)

    def _forward(self, tokens: list[int], last: int) -> torch.Tensor:
        track, device = self._track, self.model.device
        options: dict[str, Any] = {"use_cache": self._feeding is not Feeding.NOTHING}
        if options["use_cache"]:
            options[self.cache_keyword] = track.cache
            if self._needs_positions:
                options["position_ids"] = torch.arange(len(tokens), device=device)[None] + len(track.ids)
        if self._trims_logits:
            options["logits_to_keep"] = last
        self.keep(len(track.ids))  # ends any recording that an interrupt left on
        track.torn = True
        if last > 1 and self._longest_draft:
            expect_draft(track.cache, last - 1)
            track.drafted = last - 1
        logits = self.model(input_ids=torch.tensor([tokens], device=device), **options).logits
        track.ids += tokens
        if options["use_cache"] and self._attention_only and track.cache.get_seq_length() != len(track.ids):
            self._do_without_cache()  # it ignored this one. That shows at the first pass, which needs none
        track.torn = False
        return logits[0, -last:].float()

    def _usable(self, track: _Track, shared: int, length: int) -> int:
        """How much of `track`, which has `shared` ids in common with it, a sequence of `length` can keep."""
        is_whole = shared == len(track.ids) and not track.torn
        if self._feeding is Feeding.NOTHING or not (is_whole or keeps_all(track.cache)):
            return 0
        if self._feeding is Feeding.SINGLES and length - shared > _MOST_SINGLES:
            return 0
        return 0 if self._switches_rope(len(track.ids), length + 1) else shared

    def _switches_rope(self, before: int, after: int) -> bool:
        return self._rope_switch is not None and (before > self._rope_switch) != (after > self._rope_switch)

    def _empty(self, prompt_length: int = 0) -> _Track:
        config = None if self._feeding is Feeding.NOTHING else self.model.config
        return _Track(DynamicCache(config=config), [], prompt_length)

    def _do_without_cache(self) -> None:
        self._feeding, self._longest_draft = Feeding.NOTHING, 0
        warnings.warn(
            f"The cache of {type(self.model).__name__} is not known to give the right logits here, so the "
            "whole sequence is read again for each token. That is right, but slow: for speed, use "
            "model.generate with guide.processor.",
            MaskdecodeWarning,
            stacklevel=1,
        )


def _bytes_in(value: Any) -> int:
    """Of whole storages, since a view keeps all of its own alive."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_bytes_in, value)) if isinstance(value, list | tuple) else 0
