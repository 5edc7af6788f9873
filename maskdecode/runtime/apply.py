"""The masking kernel alone, for a bitmask from `Matcher.fill` or from another engine."""

from itertools import product
from typing import Any

import numpy as np

from maskdecode.errors import MaskError
from maskdecode.runtime.batches.self_check import SelfCheck
from maskdecode.runtime.scores import check_logits, is_on_cpu, memory_of, score_type, scores_record, type_name
from maskdecode_kernels.build.jit import load_kernels
from maskdecode_kernels.cpu.kernels import apply_masks

_TRIAL_WIDTHS = (9_000, 9_001)  # several spans each; only the first keeps rows aligned for vectors


def apply_mask(logits: Any, bitmask: Any) -> None:
    """Set to -inf, in place, each logit whose bit is 0, and those past the end of the mask.

    `logits` is one row or many, and `bitmask` has an int32 row for each, or one row for them all.

    >>> logits = np.zeros(3, np.float32)
    >>> md.apply_mask(logits, np.array([0b101], np.int32))
    >>> logits.tolist()
    [0.0, -inf, 0.0]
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
        apply_on_cpu(logits, logits, np.ascontiguousarray(bitmask if is_on_cpu(bitmask) else bitmask.cpu()))
        return
    import torch

    bitmask = torch.as_tensor(bitmask, device=logits.device).expand(rows, -1)
    if logits.is_cuda and _KERNEL.passes(logits.device):
        _apply_on_gpu(logits, bitmask)
    else:
        logits.masked_fill_(~unpack(bitmask, width), -torch.inf)


def unpack(bitmask: Any, width: int) -> Any:
    """A tensor of int32 rows as `width` booleans each."""
    import torch

    bits = bitmask[..., None] >> torch.arange(32, dtype=torch.int32, device=bitmask.device) & 1
    return torch.nn.functional.pad(bits.flatten(1), (0, width - 32 * bitmask.shape[1])).bool()


def apply_on_cpu(logits: Any, out: Any, bitmask: np.ndarray, peaks: Any = None) -> None:
    load_kernels()
    address, row_stride, _ = memory_of(bitmask)
    row_stride = row_stride if len(bitmask) > 1 else 0
    apply_masks(scores_record(logits, out, peaks), len(logits), address, row_stride, bitmask.shape[1])


def _apply_on_gpu(logits: Any, bitmask: Any) -> None:
    from maskdecode.runtime.batches.cuda_batch import apply_mask_cuda

    apply_mask_cuda(logits, bitmask)


def _applications_agree(device: Any) -> bool:
    """Masks logits of each type on the device and on the CPU."""
    import torch

    rng = np.random.default_rng(0)  # the caller's random numbers are left as they are
    bitmask = rng.integers(-(2**31), 2**31, (3, min(_TRIAL_WIDTHS) // 32), np.int32)
    bitmask[:, 1::4], bitmask[:, 2::4] = 0, -1  # these take shortcuts
    for dtype, width in product((torch.float32, torch.float16, torch.bfloat16), _TRIAL_WIDTHS):
        expected = torch.from_numpy(rng.random((3, width))).to(dtype)
        actual = expected.to(device, copy=True)
        apply_on_cpu(expected, expected, bitmask)
        _apply_on_gpu(actual, torch.from_numpy(bitmask).to(device))
        if not torch.equal(actual.cpu(), expected):
            return False
    return True


_KERNEL = SelfCheck(_applications_agree, fallback="masks are applied by torch, which is slower")
