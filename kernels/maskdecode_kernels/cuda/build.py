"""From a kernel in Python to a cubin, which is kept on disk where a folder is writable."""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

import contextlib
import hashlib
import os
import re
import uuid
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import numba
from cuda.bindings import nvjitlink
from numba import cuda, types
from numba.extending import intrinsic, overload

from maskdecode_kernels import containers, lexemes, machine

OUT_OF_LINE = (
    containers.admitting_variants,
    containers.closing_variants,
    lexemes.can_become,
    lexemes.read_byte,
    machine.step,
)
"""NVVM would inline these at every call, which makes the step function several times as large."""


class Kernel(NamedTuple):
    function: Callable[..., None]  # each argument is a named tuple of integers and pointers
    threads: int  # in a block
    resident_blocks: int  # that one multiprocessor should hold, which caps the registers


class Cubin(NamedTuple):
    code: bytes
    log: str  # the assembler's report of registers and local memory


def argument_classes(kernel: Kernel) -> list[Any]:
    return [hint for name, hint in get_type_hints(kernel.function).items() if name != "return"]


def compile_cubin(kernel: Kernel, capability: tuple[int, int]) -> Cubin:
    _keep_large_functions_out_of_line()
    code, _ = cuda.compile(
        kernel.function,
        tuple(map(_numba_type, argument_classes(kernel))),
        device=False,
        abi="numba",
        cc=capability,
        output="ltoir",  # linked as a whole program, so that the cap on registers reaches every function
        launch_bounds=(kernel.threads, kernel.resident_blocks),
    )
    options = ["-arch=sm_{}{}".format(*capability), "-lto", "-verbose"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, code, len(code), kernel.function.__name__)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return Cubin(bytes(cubin), log.decode())


def cached_cubin(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted(here.parent.rglob("*.py")))
    build = hashlib.sha256(sources + repr((kernel[1:], capability, nvjitlink.version())).encode())
    folder = Path(numba.config.CACHE_DIR or here / "__pycache__")  # type: ignore[attr-defined]
    path = folder / f"{kernel.function.__name__}-{build.hexdigest()[:12]}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    code = compile_cubin(kernel, capability).code
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{uuid.uuid4().hex}.tmp"  # several processes may be compiling
        draft.write_bytes(code)
        os.replace(draft, path)
    return code


def entry_name(cubin: bytes) -> bytes:
    """The mangled name of the one kernel, which only it has a section of parameters under."""
    return re.findall(rb"\.nv\.constant0\.(\w+)", cubin)[0]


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
