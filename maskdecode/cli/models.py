"""Loads what `--model` names: a GGUF file with llama.cpp, and anything else with transformers."""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, NamedTuple

from maskdecode.cli.terminal import progress
from maskdecode.errors import MaskdecodeError
from maskdecode.models.libraries import library_of
from maskdecode.spec.dependencies import require_installed
from maskdecode.templates.detection import usual_end_ids


class Loaded(NamedTuple):
    tokenizer: Any
    compile_options: dict[str, Any]
    model_for: Callable[[int], Any]  # a sequence of this many tokens
    sampling: dict[str, Any]  # what overrules the model's own settings


def load(name: str, device: str) -> Loaded:
    return _load_gguf(name, device) if name.lower().endswith(".gguf") else _load_pretrained(name, device)


def load_tokenizer(name: str) -> Any:
    """No weights are read."""
    if name.lower().endswith(".gguf"):
        return _load_gguf(name, "cpu").tokenizer
    require_installed("Any model but a GGUF file", "transformers")
    with progress("importing transformers"):
        from transformers import AutoTokenizer
    return _from_pretrained(AutoTokenizer, name)


def _load_gguf(path: str, device: str) -> Loaded:
    require_installed("A GGUF file", "llama_cpp", extra="llama-cpp")
    from llama_cpp import llama_supports_gpu_offload

    tokenizer = _open_gguf(path, vocab_only=True)
    if device != "cpu" and not llama_supports_gpu_offload():
        raise MaskdecodeError(f"Cannot use --device {device}: this llama.cpp finds no GPU. Try --device cpu.")
    architecture = tokenizer.metadata.get("general.architecture")
    window = int(tokenizer.metadata.get(f"{architecture}.context_length", sys.maxsize))

    def model_for(length: int) -> Any:
        """llama.cpp allocates its whole cache at once, so it gets no more than is needed."""
        return _open_gguf(path, n_ctx=min(length, window), n_gpu_layers=0 if device == "cpu" else -1)

    return Loaded(tokenizer, {}, model_for, {})


def _open_gguf(path: str, **options: Any) -> Any:
    from llama_cpp import Llama

    with redirect_stderr(io.StringIO()):  # its warnings of window sizes would only mislead
        try:
            return Llama(path, verbose=False, **options)
        except ValueError as error:
            cause = _first_line(error)
    raise MaskdecodeError(
        f"Cannot load the model {path!r}: {cause} Give --model a whole GGUF file, of an architecture that "
        "this llama.cpp knows."
    )


def _load_pretrained(name: str, device_name: str) -> Loaded:
    require_installed("Any model but a GGUF file", "torch", "transformers")
    with progress("importing torch and transformers"):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
    device = _device(device_name)
    tokenizer = _from_pretrained(AutoTokenizer, name)
    ends = usual_end_ids(tokenizer)
    dtype = torch.float32 if device.type == "cpu" else "auto"  # half precision is slow on most CPUs
    model = _from_pretrained(AutoModelForCausalLM, name, dtype=dtype).to(device)
    options = library_of(model).read_facts(model).compile_options(ends)
    return Loaded(tokenizer, options, lambda length: model, {"num_beams": 1, "num_return_sequences": 1})


def _device(name: str) -> Any:
    import torch

    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # "meta" holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some device
        raise MaskdecodeError(f"Cannot use --device {name}: {_first_line(error)} Try --device cpu.") from None


def _from_pretrained(loader: Any, name: str, **options: Any) -> Any:
    """transformers shows the progress of downloads itself."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # a damaged file raises whatever its reader does
        raise MaskdecodeError(
            f"Cannot load the model {name!r}: {_first_line(error)} Give --model the name of a chat model on "
            "the Hugging Face Hub, its folder, or a .gguf file."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".: ") + "."
