"""Where the masks for a host's logits are computed."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from maskdecode.errors import MaskdecodeWarning


def mask_device(logits_device: torch.device) -> torch.device | str:
    """The `device` for `guide.batch`. A CPU batch serves logits anywhere, by uploading its mask."""
    return logits_device if logits_device.type == "cuda" and _has_cuda_kernels(logits_device) else "cpu"


@cache  # so that it is said once
def _has_cuda_kernels(device: torch.device) -> bool:
    cause = "numba-cuda is not installed"
    if find_spec("numba_cuda"):
        try:
            from maskdecode.cuda_batch import load_step_kernels

            load_step_kernels(device)
            return True
        except Exception as error:  # a toolkit that does not fit the driver must not stop a generation
            cause = f"the CUDA kernels could not be built ({type(error).__name__}: {error!s:.300})"
    warnings.warn(
        f"The logits are on a GPU but {cause}, so each mask is made on the CPU and uploaded. Install "
        "maskdecode's `cuda` extra to keep the whole step on the device.",
        MaskdecodeWarning,
        stacklevel=2,
    )
    return False
