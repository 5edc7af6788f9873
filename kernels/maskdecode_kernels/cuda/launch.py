"""Loads and launches kernels through the CUDA driver.

numba's own launch spends tens of microseconds on its arguments. Here they are words in one buffer, most
of which is written once.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from maskdecode_kernels.cuda import archive
from maskdecode_kernels.cuda.kernels import FIRST_TO_OVERLAP, GpuKernel

_Attribute = driver.CUdevice_attribute


class Launcher:
    """Launches, one after the other, kernels that take the same arguments.

    Each but the first must call `wait_for_last_kernel`.
    """

    def __init__(
        self, device: int, kernels: Sequence[GpuKernel], pool_words: Sequence[int], *fixed: tuple[Any, ...]
    ) -> None:
        """`fixed` are the leading arguments. Their pointers are objects with a `data_ptr`."""
        self._context, self._fixed = _primary_context(device), fixed
        may_overlap = _target(device).capability >= FIRST_TO_OVERLAP
        self._kernels = [
            (_load(kernel, device), _configuration(kernel, words, overlaps=may_overlap and place > 0))
            for place, (kernel, words) in enumerate(zip(kernels, pool_words, strict=True))
        ]
        leading = [field if isinstance(field, int) else field.data_ptr() for part in fixed for field in part]
        count = archive.read(kernels[0], _target(device)).parameters
        self._words = (ctypes.c_int64 * count)(*leading)
        start = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(start, start + 8 * count, 8))
        self._parameters = ctypes.addressof(self._pointers)
        self._write, self._offset = struct.Struct(f"{count - len(leading)}q").pack_into, 8 * len(leading)
        self._lock = threading.Lock()

    def __call__(self, stream: int, blocks: Sequence[int], *fields: int) -> None:
        """`fields` are those of the remaining arguments, in order."""
        with self._lock:
            self._write(self._words, self._offset, *fields)
            _checked(driver.cuCtxPushCurrent(self._context))
            try:
                for (function, configuration), grid in zip(self._kernels, blocks, strict=True):
                    configuration.gridDimX, configuration.hStream = grid, stream
                    _checked(driver.cuLaunchKernelEx(configuration, function, self._parameters, 0))
            finally:
                driver.cuCtxPopCurrent()


@cache
def largest_pool(device: int) -> int:
    """The most words of shared memory that a block can have."""
    return _attribute(device, _Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) // 8


@cache
def _primary_context(device: int) -> Any:
    _checked(driver.cuInit(0))
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))


def _attribute(device: int, attribute: Any) -> int:
    _primary_context(device)
    return _checked(driver.cuDeviceGetAttribute(attribute, _checked(driver.cuDeviceGet(device))))


@cache
def _target(device: int) -> archive.Target:
    major = _attribute(device, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    minor = _attribute(device, _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    version = _checked(driver.cuDriverGetVersion())
    return archive.target_for((major, minor), (version // 1_000, version % 1_000 // 10))


def _configuration(kernel: GpuKernel, pool_words: int, *, overlaps: bool) -> Any:
    configuration = driver.CUlaunchConfig()
    configuration.gridDimY = configuration.gridDimZ = configuration.blockDimY = configuration.blockDimZ = 1
    configuration.blockDimX, configuration.sharedMemBytes = kernel.threads, 8 * pool_words
    if overlaps:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        configuration.attrs, configuration.numAttrs = [attribute], 1
    return configuration


@cache
def _load(kernel: GpuKernel, device: int) -> Any:
    binary = archive.read(kernel, _target(device))
    _checked(driver.cuCtxPushCurrent(_primary_context(device)))
    try:
        module = _checked(driver.cuModuleLoadData(binary.code))
        function = _checked(driver.cuModuleGetFunction(module, binary.entry.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, limit, 8 * largest_pool(device)))
        return function
    finally:
        driver.cuCtxPopCurrent()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"The CUDA driver reported {result[0].name}.")
    return result[-1]
