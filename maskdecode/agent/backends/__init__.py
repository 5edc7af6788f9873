"""One package for each library that can run a model. Only the one that is needed is imported.

Each has `read_facts(model)` and `open_backend(model, spare_bytes, settings, seed)`.
"""

import importlib
from types import ModuleType
from typing import Any

from maskdecode.spec.dependencies import require_installed
from maskdecode.tokens.readers import llama_cpp as gguf_reader


def library_of(model: Any) -> ModuleType:
    if gguf_reader.fits(model):
        return importlib.import_module(f"{__name__}.llama_cpp")
    require_installed("Any model but a llama_cpp.Llama", "torch", "transformers")
    return importlib.import_module(f"{__name__}.transformers")
