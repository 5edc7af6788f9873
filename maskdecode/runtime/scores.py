"""Logits as hosts hand them over: checked, and described to the CPU kernels."""

from functools import cache
from typing import Any

import numpy as np

from maskdecode.errors import MaskError

# By the name of its type: the bytes of a score, and the bits of -inf as a signed integer.
_TYPES = {"float32": (4, -0x800000), "float16": (2, -0x400), "bfloat16": (2, -0x80)}


def type_name(items: Any) -> str:
    """Of the items in a tensor or an array, or else of the object itself."""
    dtype = getattr(items, "dtype", None)
    return type(items).__name__ if dtype is None else _dtype_name(dtype)


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def score_type(logits: Any) -> tuple[int, int]:
    if (name := type_name(logits)) not in _TYPES:
        raise MaskError(f"Logits are a tensor or array of float32, float16 or bfloat16, not {name}.")
    return _TYPES[name]


def check_logits(logits: Any, width: int) -> None:
    """They must be of shape (rows, at least `width`), and of a type that the kernels take."""
    score_type(logits)
    if logits.ndim != 2:
        raise MaskError(f"Logits have the shape (rows, vocabulary), not {tuple(logits.shape)}.")
    check_width(logits.shape[1], width)


def check_width(width: int, vocab_size: int) -> None:
    if width < vocab_size:
        raise MaskError(
            f"The logits are {width:,} wide, but the guide has {vocab_size:,} tokens. Use the model's "
            f"own tokenizer; if that has more tokens, compile with vocab_size={width}."
        )


def check_out(out: Any, logits: Any) -> None:
    if type(out) is not type(logits) or (out.shape, out.dtype, out.device) != (
        logits.shape,
        logits.dtype,
        logits.device,
    ):
        raise MaskError(
            "`out` must have the shape, type and device of the logits. Use torch.empty_like(logits)."
        )


def is_on_cpu(logits: Any) -> bool:
    return isinstance(logits, np.ndarray) or logits.is_cpu


def memory_of(items: Any, *, written: bool = False) -> tuple[int, ...]:
    """The address of an array or tensor, and then its strides in items."""
    if isinstance(items, np.ndarray):
        if min(items.strides) < 0 or not items.flags.aligned or (written and not items.flags.writeable):
            raise MaskError("The array is read-only, reversed or unaligned. Pass a copy of it.")
        memory = (items.ctypes.data, *(stride // items.itemsize for stride in items.strides))
    else:
        memory = (items.data_ptr(), *items.stride())
    if written and 0 in memory and any(n > 1 and not s for n, s in zip(items.shape, memory[1:], strict=True)):
        raise MaskError("The logits are expanded, so their items share memory. Pass a copy of them.")
    return memory


def describe(source: Any, target: Any) -> tuple[int, ...]:
    """The fields of a Scores record that the CUDA kernels take too."""
    written = memory_of(target, written=True)
    read = written if source is target else memory_of(source)
    return (source.shape[1], *score_type(source), *read, *written)


def scores_record(source: Any, target: Any, peaks: Any = None) -> np.ndarray:
    """For the CPU kernels. With `peaks`, the target may not be the source."""
    return np.array((*describe(source, target), 0 if peaks is None else memory_of(peaks)[0]))
