"""What a new process pays before its first mask, and how wide the apply loop is."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from bench.cpu.engines import ENGINES
from bench.cpu.samples import Json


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


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` returns in a process that has only its arguments, and no cache of kernels."""
    with tempfile.TemporaryDirectory() as empty:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((function, arguments)),
            env=os.environ | {"NUMBA_CACHE_DIR": empty},
            cwd=Path(__file__).parents[2],
            capture_output=True,
        )
        if done.returncode:
            raise RuntimeError(done.stderr.decode())
        if any(Path(empty).glob("maskdecode/*")):
            raise RuntimeError("The kernels were compiled, so the package has none built for this source.")
    return json.loads(done.stdout.splitlines()[-1])


def start_seconds(engine_name: str, tokenizer: Any, width: int, tools: list[Json], prose: bool) -> float:
    """To the first mask, with the engine's imports. `tools` are already adapted to it."""
    start = time.perf_counter()
    engine = ENGINES[engine_name](tokenizer, width)
    fill, _ = engine.start(engine.compile(tools, prose))
    fill()
    seconds = time.perf_counter() - start
    if not engine.row.any():
        raise ValueError("The first mask is empty.")
    return seconds


def load_seconds() -> float:
    tokenizer = byte_tokenizer()
    start = time.perf_counter()
    first_mask(tokenizer)
    return time.perf_counter() - start


def compile_seconds() -> float:
    from maskdecode_kernels.build import binaries

    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        binaries.build(Path(folder), binaries.usable_cpus()[:1])
        return time.perf_counter() - start


def apply_lanes() -> int:
    """The most 32-bit lanes that the optimised apply kernel selects or stores at once; 1 is scalar code."""
    from maskdecode_kernels.build import binaries, codegen, jit

    module = codegen.translate([kernel for kernel in jit.prepare_numba() if "apply" in kernel.name])
    code = str(codegen.optimise(module, binaries.usable_cpus()[0]))
    lanes = re.findall(r"(?:select <\d+ x i1> \S+ |masked\.store\S*\()<(\d+) x (?:i32|float)>", code)
    return max(map(int, lanes), default=1)


if __name__ == "__main__":
    function, arguments = pickle.load(sys.stdin.buffer)
    print(json.dumps(function(*arguments)))
