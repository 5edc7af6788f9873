"""Where the masks for a host's logits are computed."""

import warnings
from functools import cache
from importlib.util import find_spec

import torch

from maskdecode.errors import MaskdecodeWarning


def mask_device(logits_device: torch.device) -> torch.device | str:
    """The `device` for `guide.batch`. A CPU batch serves logits anywhere, by uploading its mask."""
    return logits_device if logits_device.type == "cuda" and _has_cuda_kernels() else "cpu"


@cache  # so that it is said once
def _has_cuda_kernels() -> bool:
    if find_spec("numba_cuda"):
        return True
    warnings.warn(
        "The logits are on a GPU but numba-cuda is not installed, so each mask is made on the CPU and "
        "uploaded. Install maskdecode's `cuda` extra to keep the whole step on the device.",
        MaskdecodeWarning,
        stacklevel=2,
    )
    return False
