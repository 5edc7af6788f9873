"""A `llama_cpp.Llama`. Its own loop is not used: that would swallow an error and go on unmasked."""

from collections.abc import Mapping
from typing import Any

from maskdecode.models.backends.array_sampling import ArraySampling
from maskdecode.models.backends.interface import Backend, ModelFacts
from maskdecode.models.backends.llama_cpp.cache import CachedLlama, require_open


def read_facts(llama: Any) -> ModelFacts:
    require_open(llama)
    window = min(llama.n_ctx(), len(llama.input_ids))  # llama.cpp rounds its own up
    return ModelFacts(llama.model_path, window, llama.n_vocab(), llama.n_vocab(), end_ids=())


def open_backend(llama: Any, spare_bytes: int, settings: Mapping[str, Any], seed: int | None) -> Backend:
    return Backend(read_facts(llama), CachedLlama(llama, spare_bytes), ArraySampling(settings, seed))
