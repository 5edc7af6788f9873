"""Raw memory for the CPU driver, as plain Python. `intrinsics.py` has what each function is compiled as.

Kernels are given addresses, since each array argument costs time at every call. Compiled code sees plain
pointers. Under NUMBA_BOUNDSCHECK, or without the JIT, it sees arrays of the stated length instead.
"""

import ctypes

import numpy as np

from maskdecode_kernels.build.jit import Words

LANES = 32  # the bits of a mask word


def view(address: int, length: int, dtype: type) -> Words:
    """The `length` items at `address`."""
    memory = (ctypes.c_byte * (int(length) * np.dtype(dtype).itemsize)).from_address(int(address))
    return np.frombuffer(memoryview(memory), dtype)


def tail(words: Words, start: int) -> Words:
    return words[start:]


def copy(target: Words, source: Words, count: int) -> None:
    target[:count] = source[:count]


def clear(target: Words, count: int) -> None:
    target[:count] = 0


def blend(target: Words, source: Words, bits: int, banned: int) -> None:
    """Write LANES items: the source's where `bits` has a one, else `banned`."""
    target[:LANES] = np.where(int(bits) >> np.arange(LANES) & 1, source[:LANES], banned)
