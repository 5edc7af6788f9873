"""As a program, prints what a new process pays for the kernels and how wide the apply loop is."""

import json
import re
import sys
import time
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def byte_tokenizer() -> Any:
    """A token for each byte, so that preparing the vocabulary costs next to nothing."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def first_mask(tokenizer: Any = None) -> None:
    """Needs every CPU kernel that a matcher, a batch and `apply_mask` use on float32."""
    import maskdecode as md

    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    guide = md.compile([{"name": "echo", "parameters": parameters}], tokenizer or byte_tokenizer())
    row, logits = np.zeros(-(-guide.vocab_size // 32), np.int32), torch.zeros(1, guide.vocab_size)
    matcher = guide.matcher(md.required())
    matcher.fill(row)
    matcher.accept(0)
    md.apply_mask(logits, torch.from_numpy(row)[None])
    guide.batch([md.required()]).step(logits)


def apply_lanes() -> int:
    """The most 32-bit lanes that a compiled apply kernel selects or stores at once; 1 is scalar code.

    numba shows the code only of what this process compiled, not of what it loaded.
    """
    from numba.core.dispatcher import Dispatcher

    modules = [module for name, module in sys.modules.items() if name.startswith("maskdecode_kernels.")]
    kernels = [
        kernel
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, Dispatcher) and "apply" in name
    ]
    code = "".join(text for kernel in kernels for text in kernel.inspect_llvm().values())
    lanes = re.findall(r"(?:select <\d+ x i1> \S+ |masked\.store\S*\()<(\d+) x (?:i32|float)>", code)
    return max(map(int, lanes), default=1)


if __name__ == "__main__":
    import numba  # noqa: F401  (the libraries' own imports are not ours to count)

    tokenizer = byte_tokenizer()
    start = time.perf_counter()
    first_mask(tokenizer)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "lanes": apply_lanes() if "--inspect" in sys.argv else None}))
