"""One package for each library that can run a model. Only the one that is needed is imported.

Each has `read_facts(model)` and `open_backend(model, spare_bytes, settings, seed)`.
"""

import importlib
from types import ModuleType
from typing import Any

from maskdecode.tokens.readers import llama_cpp as gguf_reader


def library_of(model: Any) -> ModuleType:
    return importlib.import_module(f"{__name__}.{'llama_cpp' if gguf_reader.fits(model) else 'transformers'}")
