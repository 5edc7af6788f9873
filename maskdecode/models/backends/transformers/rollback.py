"""Takes the tokens of a draft back out of a cache. Sliding and recurrent layers must be told beforehand."""

from typing import Any

from transformers import DynamicCache, DynamicLayer

from maskdecode.models.backends.transformers.architectures import Feeding, feeding, is_attention_only
from maskdecode.runtime.drafts.lengths import LONGEST_DRAFT

LONGEST_RECURRENT_DRAFT = 15
"""A recurrent layer keeps a copy of its state for each token of a draft."""


def keeps_all(cache: DynamicCache) -> bool:
    """Sliding-window and recurrent layers forget what it takes to go back."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def longest_draft(cache: Any, config: Any) -> int:
    """0 if the cache is not known to give the right logits behind a draft that was taken back."""
    if type(cache) is not DynamicCache or feeding(config, names_its_cache=True) is not Feeding.RUNS:
        return 0
    if keeps_all(cache):
        return LONGEST_DRAFT
    if not hasattr(cache, "get_recurrent_states_to_keep") or not cache.is_croppable:
        return 0
    return LONGEST_DRAFT if is_attention_only(cache) else LONGEST_RECURRENT_DRAFT


def expect_draft(cache: DynamicCache, length: int) -> None:
    """Before a pass that ends in a draft. `take_back` must follow that pass, if only for no tokens."""
    if not keeps_all(cache):
        cache.activate_past_recording(recurrent_states_to_keep=length)


def take_back(cache: Any, count: int) -> None:
    if count or not keeps_all(cache):
        cache.crop(-count)
    for layer in cache.layers:
        if getattr(layer, "record_past", False):  # or a later prompt would be recorded whole
            layer.activate_past_recording(recurrent_states_to_keep=0)
            layer.record_past = False
