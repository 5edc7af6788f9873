"""The masking kernel alone, for a bitmask from `Matcher.fill` or from another engine."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from maskdecode.errors import MaskError
from maskdecode.runtime.scores import check_logits, describe, is_on_cpu, memory_of, score_type, type_name
from maskdecode_kernels.cpu import apply_masks
from maskdecode_kernels.jit import load_kernels


def apply_mask(logits: Any, bitmask: Any) -> None:
    """Set to -inf, in place, each logit whose bit is 0, and those past the end of the mask.

    `logits` is one row or many, and `bitmask` has an int32 row for each, or one row for them all.
    """
    score_type(logits)
    if type_name(bitmask) != "int32":
        raise MaskError(f"A bitmask is an int32 tensor or array, not {type_name(bitmask)}.")
    logits, bitmask = (items[None] if items.ndim == 1 else items for items in (logits, bitmask))
    check_logits(logits, 0)
    rows, width = logits.shape
    if bitmask.ndim != 2 or len(bitmask) not in (1, rows) or not 0 < bitmask.shape[1] <= -(-width // 32):
        raise MaskError(
            f"Logits of shape {(rows, width)} take a bitmask of shape {(rows, -(-width // 32))}, not "
            f"{tuple(bitmask.shape)}."
        )
    if is_on_cpu(logits):
        _apply_on_cpu(logits, np.ascontiguousarray(bitmask if is_on_cpu(bitmask) else bitmask.cpu()))
        return
    import torch

    bitmask = torch.as_tensor(bitmask, device=logits.device).expand(rows, -1)
    if logits.is_cuda and has_cuda_kernels():
        from maskdecode.runtime.cuda_batch import apply_mask_cuda

        apply_mask_cuda(logits, bitmask)
    else:
        logits.masked_fill_(~unpack(bitmask, width), -torch.inf)


@cache
def has_cuda_kernels() -> bool:
    return find_spec("numba_cuda") is not None


def unpack(bitmask: Any, width: int) -> Any:
    """A tensor of int32 rows as `width` booleans each."""
    import torch

    bits = bitmask[..., None] >> torch.arange(32, dtype=torch.int32, device=bitmask.device) & 1
    return torch.nn.functional.pad(bits.flatten(1), (0, width - 32 * bitmask.shape[1])).bool()


def _apply_on_cpu(logits: Any, bitmask: np.ndarray) -> None:
    load_kernels()
    address, row_stride, _ = memory_of(bitmask)
    row_stride = row_stride if len(bitmask) > 1 else 0
    apply_masks(np.array(describe(logits, logits)), len(logits), address, row_stride, bitmask.shape[1])
