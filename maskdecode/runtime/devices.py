"""Where a batch is kept, and where the masks for a host's logits are computed."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from maskdecode.compiler.program import compile_program
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning
from maskdecode.runtime.batch import Batch
from maskdecode.runtime.cpu_batch import CpuBatch
from maskdecode.runtime.engine import Engine
from maskdecode.spec.choice import required
from maskdecode.spec.tools import read_tools

if TYPE_CHECKING:
    import torch

TRIAL_STEPS = 48
_TRIAL_LAG = 2  # steps; the second row then finds the masks and moves that the first has left
_TRIAL_KEYS = {"s": {"type": "string", "maxLength": 9}, "n": {"type": "integer", "minimum": 0, "maximum": 99}}
_TRIAL_TOOL = {"name": "f", "parameters": {"properties": _TRIAL_KEYS, "required": [*_TRIAL_KEYS]}}

_trusted: dict[torch.device, bool] = {}


def new_batch(engine: Engine, choices: Sequence[Any], device: Any, history: int = 1) -> Batch:
    kind = str(device).partition(":")[0]
    if kind == "cpu":
        return CpuBatch(engine, choices, history)
    if kind != "cuda":
        raise MaskdecodeError(
            f'A batch is kept on "cpu" or "cuda", not {device!r}. One on the CPU masks logits anywhere.'
        )
    import torch

    try:
        from maskdecode.runtime.cuda_batch import CudaBatch
    except ImportError as error:
        raise MaskdecodeError(
            'A batch on a GPU needs maskdecode\'s `cuda` extra. Install it, or pass device="cpu".'
        ) from error
    return CudaBatch(engine, choices, history, torch.device(device))


def mask_device(logits_device: torch.device, engine: Engine) -> torch.device | str:
    """The `device` for `guide.batch`. A CPU batch serves logits anywhere, by uploading its mask."""
    if logits_device.type != "cuda":
        return "cpu"
    if logits_device not in _trusted:
        if obstacle := _obstacle(logits_device, engine):
            _warn_of_host_masks(obstacle)
        _trusted[logits_device] = not obstacle
    if not _trusted[logits_device]:
        return "cpu"
    from maskdecode.runtime.cuda_batch import fits

    if fits(engine, logits_device):
        return logits_device
    _warn_of_host_masks("an object in these tools has too many keys for its shared memory")
    return "cpu"


def _obstacle(device: torch.device, engine: Engine) -> str | None:
    if not find_spec("numba_cuda"):
        return "maskdecode's `cuda` extra is not installed"
    try:
        return None if _masks_agree(device, engine) else "the CUDA kernels gave a wrong mask in a trial"
    except Exception as error:  # a toolkit that does not fit the driver must not stop a generation
        return f"the CUDA kernels could not be run ({type(error).__name__}: {error!s:.300})"


def _masks_agree(device: torch.device, like: Engine) -> bool:
    """Writes a call on the device and on the CPU. The kernels are compiled here, by the user's toolkit."""
    import torch

    program = compile_program(read_tools([_TRIAL_TOOL]), like.program.settings)
    engine = Engine(replace(like.codec, program=program))
    on_host, on_device = (new_batch(engine, [required(max_thinking=0)] * 2, one) for one in ("cpu", device))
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


def _warn_of_host_masks(cause: str) -> None:
    warnings.warn(
        f"The logits are on a GPU but {cause}, so each mask is made on the CPU and uploaded.",
        MaskdecodeWarning,
        stacklevel=3,
    )
