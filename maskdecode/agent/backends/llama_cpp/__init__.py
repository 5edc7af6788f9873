"""A `llama_cpp.Llama`. Its own loop is not used: that would swallow an error and go on unmasked."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maskdecode.agent.backends.interface import Backend, ModelFacts
from maskdecode.agent.backends.llama_cpp.cache import CachedLlama, require_open
from maskdecode.agent.backends.llama_cpp.sampling import ArraySampling
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.steering import NEGLIGIBLE, RIVALS, Glance


def read_facts(llama: Any) -> ModelFacts:
    require_open(llama)
    window = min(llama.n_ctx(), len(llama.input_ids))  # llama.cpp rounds its own up
    return ModelFacts(llama.model_path, window, llama.n_vocab(), llama.n_vocab(), end_ids=())


def open_backend(llama: Any, spare_bytes: int, settings: Mapping[str, Any], seed: int | None) -> Backend:
    return Backend(read_facts(llama), CachedLlama(llama, spare_bytes), ArraySampling(settings, seed), glance)


def glance(logits: np.ndarray, bitmasks: np.ndarray) -> list[Glance]:
    return list(map(_glance_at_row, logits, bitmasks))


def _glance_at_row(logits: np.ndarray, bitmask: np.ndarray) -> Glance:
    weights = np.exp(logits - logits.max())
    legal = weights.copy()
    apply_mask(legal, bitmask)
    total, lost = float(weights.sum()), weights - np.maximum(legal, 0, out=legal)
    removed = min(float(lost.sum()) / total, 1.0)
    if removed < NEGLIGIBLE:
        return Glance(removed)
    rivals: list[tuple[int, float]] = []
    while len(rivals) < RIVALS and lost[token := int(lost.argmax())] > 0:  # quicker than any sort
        rivals.append((token, float(lost[token]) / total))
        lost[token] = 0
    return Glance(removed, float(legal.max()) / total, tuple(rivals))
