"""Compiles the kernels into the archive: `python -m maskdecode_kernels.cuda.build`.

It needs no GPU. It runs in the environment of kernels/cuda-toolchain.txt, which `make cuda-kernels` sets up.
"""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

import re
import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints
from unittest.mock import patch

import numba
from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.extending import intrinsic, overload

from maskdecode_kernels.cuda import advance, archive, masks, scores
from maskdecode_kernels.cuda.archive import GpuCode, Target
from maskdecode_kernels.cuda.kernels import ADVANCE, APPLY, MASK, GpuKernel
from maskdecode_kernels.machine import containers, lexemes, machine

FUNCTIONS: dict[GpuKernel, Callable[..., None]] = {
    APPLY: scores.apply_masks,
    ADVANCE: advance.advance_rows,
    MASK: masks.mask_rows,
}
"""Each of their arguments is a named tuple of integers and pointers."""

OUT_OF_LINE = (
    containers.admitting_variants,
    containers.closing_variants,
    lexemes.can_become,
    lexemes.read_byte,
    machine.step,
)
"""NVVM would inline these at every call, which makes the step function several times as large."""


def main() -> None:
    if (found := nvjitlink.version()) != archive.CUDA_VERSION:
        sys.exit(
            "This is the toolchain of CUDA {}.{}, and the kernels must load on {}.{}. "
            "Run `make cuda-kernels`.".format(*found, *archive.CUDA_VERSION)
        )
    sources = archive.digests(_imported_sources())  # now, since they may be edited while this runs
    binaries = {}
    for kernel in FUNCTIONS:
        for target in archive.TARGETS:
            binaries[kernel, target] = binary = compile_kernel(kernel, target)
            use = f", {binary.registers} registers, {binary.local_bytes} bytes of local memory"
            print(f"{kernel.name} as {target}: {len(binary.code):,} bytes{use if target.is_cubin else ''}")
    archive.write(binaries, sources)
    print(f"Wrote {archive.PATH}")


def argument_classes(kernel: GpuKernel) -> list[Any]:
    return [hint for name, hint in get_type_hints(FUNCTIONS[kernel]).items() if name != "return"]


def compile_kernel(kernel: GpuKernel, target: Target) -> GpuCode:
    code, log = _link(_intermediate_code(kernel, target.capability), target)
    parameters = sum(len(part._fields) for part in argument_classes(kernel))
    if not target.is_cubin:
        (entry,) = re.findall(r"\.entry (\w+)", code.decode())
        return GpuCode(code, entry, parameters)
    (entry,) = re.findall(r"entry function '(\w+)'", log)
    (registers,) = re.findall(r"Used (\d+) registers", log)
    local_bytes = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|cumulative stack)", log)))
    return GpuCode(code, entry, parameters, int(registers), local_bytes)


@cache
def _intermediate_code(kernel: GpuKernel, capability: tuple[int, int]) -> bytes:
    """It is not the same for all chips: `overlap` is settled here."""
    _keep_large_functions_out_of_line()
    card = SimpleNamespace(compute_capability=capability)
    with (
        # numba asks the current device which chip a device function is for, even when it has been told.
        patch("numba.cuda.dispatcher.get_current_device", return_value=card),
        # It links functions in the order of a set, which would follow their addresses in this process.
        patch("numba.cuda.codegen.CUDACodeLibrary.__hash__", lambda code: zlib.crc32(code.name.encode())),
    ):
        code, _ = cuda.compile(
            FUNCTIONS[kernel],
            tuple(map(_numba_type, argument_classes(kernel))),
            device=False,
            abi="numba",
            cc=capability,
            output="ltoir",  # linked as a whole program, so that the cap on registers reaches every function
            launch_bounds=(kernel.threads, kernel.resident_blocks),
        )
    return code


def _link(intermediate: bytes, target: Target) -> tuple[bytes, str]:
    """The code, and the assembler's report. PTX ends in a zero byte, as the driver wants it."""
    options = ["-arch=sm_{}{}".format(*target.capability), "-lto", "-verbose" if target.is_cubin else "-ptx"]
    linker = nvjitlink.create(len(options), options)

    def fetch(size: Callable[[int], int], get: Callable[[int, bytearray], None]) -> bytes:
        buffer = bytearray(size(linker))
        get(linker, buffer)
        return bytes(buffer)

    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, intermediate, len(intermediate), "kernel")
        nvjitlink.complete(linker)
        if not target.is_cubin:
            return fetch(nvjitlink.get_linked_ptx_size, nvjitlink.get_linked_ptx), ""
        log = fetch(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
        return fetch(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin), log.decode()
    finally:
        nvjitlink.destroy(linker)


def _imported_sources() -> set[Path]:
    """The files that can have had a say. To bring in another, one of these must change."""
    files = {Path(file) for module in [*sys.modules.values()] if (file := getattr(module, "__file__", None))}
    return {file for file in files if file.is_relative_to(archive.PACKAGE) and file.suffix == ".py"}


def _numba_type(arguments: Any) -> Any:
    fields = [
        types.int64 if hint is int else types.CPointer(numba.from_dtype(*hint.__metadata__))
        for hint in get_type_hints(arguments, include_extras=True).values()
    ]
    return types.BaseTuple.from_types(fields, arguments)


@intrinsic
def _forbid_inlining(_: Any) -> Any:
    return types.void(), lambda context, builder, *_: builder.function.attributes.add("noinline")


@cache
def _keep_large_functions_out_of_line() -> None:
    def keep(function: Callable[..., Any]) -> None:
        body = cuda.jit(device=True, forceinline=True)(function)

        def call(*arguments: Any) -> Any:
            _forbid_inlining()
            return body(*arguments)

        overload(function, target="cuda", strict=False)(lambda *_: call)

    for function in OUT_OF_LINE:
        keep(function)


if __name__ == "__main__":
    main()
