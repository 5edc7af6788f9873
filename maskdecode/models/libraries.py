"""Finds the back end for a model. Only the one that is needed is imported."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from maskdecode.guide import Guide
from maskdecode.models.backends.interface import Backend
from maskdecode.models.backends.scripted import ScriptedModel, open_script
from maskdecode.spec.dependencies import require_installed
from maskdecode.tokens.readers import llama_cpp as gguf_reader


def library_of(model: Any) -> ModuleType:
    """It has `read_facts(model)` and `open_backend(model, spare_bytes, settings, seed)`."""
    if gguf_reader.fits(model):
        return importlib.import_module("maskdecode.models.backends.llama_cpp")
    require_installed("Any model but a llama_cpp.Llama", "torch", "transformers")
    return importlib.import_module("maskdecode.models.backends.transformers.backend")


def open_backend(
    model: Any, guide: Guide, spare_bytes: int, settings: Mapping[str, Any], seed: int | None
) -> Backend:
    if isinstance(model, ScriptedModel):
        return open_script(model, guide.engine.codec, settings, seed)
    backend: Backend = library_of(model).open_backend(model, spare_bytes, settings, seed)
    return backend
