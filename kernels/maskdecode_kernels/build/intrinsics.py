"""What the functions of `memory.py` are compiled as: the few instructions that numba has no words for.

Only `jit.prepare_numba` imports this, so that a process with built kernels does without numba.
"""

from typing import Any

from llvmlite import ir
from numba import carray, extending, types
from numba.core import cgutils

from maskdecode_kernels.build.jit import BOUNDS_CHECKED, OPTIONS
from maskdecode_kernels.cpu.memory import LANES, blend, clear, copy, tail, view

intrinsic: Any = extending.intrinsic  # its declared type keeps the argument that numba supplies


@intrinsic
def _pointer(_: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(types.int64, dtype), generate


@intrinsic
def _offset(_: Any, pointer: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), generate


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, read, items = arguments
        cgutils.raw_memcpy(builder, written, read, items, target.dtype.bitwidth // 8)

    return types.void(target, source, types.int64), generate


@intrinsic
def _memset(_: Any, target: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, items = arguments
        cgutils.memset(builder, pointer, builder.mul(items, items.type(target.dtype.bitwidth // 8)), 0)

    return types.void(target, types.int64), generate


@intrinsic
def _select(_: Any, target: Any, source: Any, bits: Any, banned: Any) -> Any:
    """One vector select, so that the apply loop does not depend on the auto-vectoriser."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, read, mask, filler = arguments
        vector = ir.VectorType(filler.type, LANES)
        fillers = builder.insert_element(vector(ir.Undefined), filler, ir.IntType(32)(0))
        fillers = builder.shuffle_vector(fillers, fillers, ir.VectorType(ir.IntType(32), LANES)(None))
        scores = builder.load(builder.bitcast(read, vector.as_pointer()), align=1)
        kept = builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES))
        builder.store(
            builder.select(kept, scores, fillers), builder.bitcast(written, vector.as_pointer()), align=1
        )

    return types.void(target, source, types.int32, target.dtype), generate


def _checked_copy(target, source, count):  # type: ignore[no-untyped-def]
    for index in range(count):
        target[index] = source[index]


def _checked_clear(target, count):  # type: ignore[no-untyped-def]
    for index in range(count):
        target[index] = 0


def _checked_blend(target, source, bits, banned):  # type: ignore[no-untyped-def]
    for index in range(LANES):
        target[index] = source[index] if bits >> index & 1 else banned


def _compile_as(function: Any, fast: Any, checked: Any) -> None:
    extending.overload(function, jit_options=OPTIONS, strict=False)(
        lambda *_: checked if BOUNDS_CHECKED else fast
    )


_compile_as(
    view,
    lambda address, length, dtype: _pointer(address, dtype),
    lambda address, length, dtype: carray(_pointer(address, dtype), length),
)
_compile_as(tail, lambda words, start: _offset(words, start), tail)
_compile_as(copy, lambda target, source, count: _memcpy(target, source, count), _checked_copy)
_compile_as(clear, lambda target, count: _memset(target, count), _checked_clear)
_compile_as(blend, lambda target, source, bits, banned: _select(target, source, bits, banned), _checked_blend)
