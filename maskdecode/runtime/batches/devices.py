"""Where a batch is kept, and where the masks for a host's logits are computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from maskdecode.compiler.program import compile_program
from maskdecode.errors import MaskdecodeError, MaskError
from maskdecode.runtime.batches.batch import Batch
from maskdecode.runtime.batches.cpu_batch import CpuBatch
from maskdecode.runtime.batches.self_check import SelfCheck
from maskdecode.runtime.engine import Engine
from maskdecode.spec.choice import required
from maskdecode.spec.dependencies import require_installed
from maskdecode.spec.tools import read_tools

if TYPE_CHECKING:
    import torch

TRIAL_STEPS = 48
_TRIAL_LAG = 2  # steps; the second row then finds the masks and moves that the first has left
_TRIAL_KEYS = {"s": {"type": "string", "maxLength": 9}, "n": {"type": "integer", "minimum": 0, "maximum": 99}}
_TRIAL_TOOL = {"name": "f", "parameters": {"properties": _TRIAL_KEYS, "required": [*_TRIAL_KEYS]}}


def new_batch(engine: Engine, choices: Sequence[Any], device: Any, history: int = 1) -> Batch:
    kind = str(device).partition(":")[0]
    if kind == "cpu":
        return CpuBatch(engine, choices, history)
    if kind != "cuda":
        raise MaskdecodeError(
            f'A batch is kept on "cpu" or "cuda", not {device!r}. One on the CPU masks logits anywhere.'
        )
    require_installed("A batch on a GPU", "torch")
    gpu = _indexed(device)
    if obstacle := _STEPS.obstacle(gpu, engine):
        raise MaskError(
            f'A batch cannot be kept on {gpu}: {obstacle}. One with device="cpu" serves any logits.'
        )
    from maskdecode.runtime.batches.cuda_batch import CudaBatch

    return CudaBatch(engine, choices, history, gpu)


def mask_device(logits_device: torch.device, engine: Engine) -> torch.device | str:
    """The `device` for `guide.batch`. A CPU batch serves logits anywhere, by uploading its mask."""
    if logits_device.type != "cuda" or not _STEPS.passes(gpu := _indexed(logits_device), engine):
        return "cpu"
    from maskdecode.runtime.batches.cuda_batch import fits

    if fits(engine.program.state_words, gpu):
        return logits_device
    _STEPS.warn("an object in these tools has too many keys for its shared memory")
    return "cpu"


def _indexed(device: Any) -> torch.device:
    """`cuda` as `cuda:0`, which is how a tensor reports it."""
    import torch

    if not torch.cuda.is_available():
        raise MaskError('torch finds no GPU here. Pass device="cpu".')
    return torch.empty(0, device=device).device


def _masks_agree(device: torch.device, like: Engine) -> bool:
    """Writes a call on the device and on the CPU."""
    import torch

    from maskdecode.runtime.batches.cuda_batch import CudaBatch

    program = compile_program(read_tools([_TRIAL_TOOL]), like.program.settings)
    engine = Engine(replace(like.codec, program=program))
    choices = [required(max_thinking=0)] * 2
    on_host, on_device = CpuBatch(engine, choices, 1), CudaBatch(engine, choices, 1, device)
    generator = torch.Generator().manual_seed(0)  # the caller's random numbers are left as they are
    scores = torch.rand(2, engine.vocab_size, generator=generator, dtype=torch.float32, device="cpu")
    written = [-1] * (_TRIAL_LAG + 1)
    for _ in range(TRIAL_STEPS):
        tokens = [written[-1], written[-1 - _TRIAL_LAG]]
        expected, actual = scores.clone(), scores.to(device, copy=True)
        on_host.step(expected, tokens)
        on_device.step(actual, tokens)
        if not torch.equal(actual.cpu(), expected):
            return False
        written.append(int(expected[0].argmax()))
    return True


_STEPS = SelfCheck(_masks_agree, fallback="each mask is made on the CPU and uploaded")
