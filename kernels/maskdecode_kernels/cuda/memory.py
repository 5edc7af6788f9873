"""Pointers, atomics and 16-byte accesses. Each has a plain Python body, which numba's simulator runs."""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from maskdecode_kernels.build.jit import Function, Words
from maskdecode_kernels.cpu.memory import view

VECTOR_BYTES = 16
_GLOBAL_MEMORY = 1  # NVVM's address space
_SIMULATED_ATOMICS = threading.Lock()


def compiled_as(implementation: Callable[..., Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        overload(function, target="cuda", strict=False, jit_options={"forceinline": True})(
            lambda *_: implementation
        )
        return function

    return register


@intrinsic
def _global_pointer(_: Any, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = context.get_value_type(signature.return_type)
        known = builder.inttoptr(arguments[0], pointer.pointee.as_pointer(_GLOBAL_MEMORY))
        return builder.addrspacecast(known, pointer)

    return types.CPointer(dtype.dtype)(types.int64, dtype), generate


@compiled_as(lambda address, length, dtype: _global_pointer(address, dtype))
def items_at(address: int, length: int, dtype: type) -> Words:
    return view(address, length, dtype)


@intrinsic
def _inner_pointer(_: Any, words: Any, start: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = arguments[0]
        if isinstance(words, types.Array):
            base = context.make_array(words)(context, builder, base).data
        return builder.bitcast(
            builder.gep(base, [arguments[1]]), context.get_value_type(signature.return_type)
        )

    return types.CPointer(dtype.dtype)(words, types.int64, dtype), generate


@compiled_as(lambda words, start, dtype: _inner_pointer(words, start, dtype))
def region(words: Words, start: int, dtype: type) -> Words:
    """What lies from `words[start]` on, read as `dtype`."""
    return words[start:].view(dtype)


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_: Any, words: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.atomic_rmw(
                operation, builder.gep(arguments[0], [arguments[1]]), arguments[2], "monotonic"
            )

        return words.dtype(words, types.int64, words.dtype), generate

    return compiled_as(lambda words, index, value: update(words, index, value))


@_atomic("add")
def atomic_add(words: Words, index: int, value: int) -> int:
    """Returns the old value, as `atomic_swap` does. Adding also serves to set a bit that is clear."""
    with _SIMULATED_ATOMICS:
        old = words[index]
        words[index : index + 1] += np.int64(value).astype(words.dtype)
    return old


@_atomic("xchg")
def atomic_swap(words: Words, index: int, value: int) -> int:
    with _SIMULATED_ATOMICS:
        old, words[index] = words[index], value
    return old


@intrinsic
def _blend(_: Any, target: Any, source: Any, start: Any, kept: Any, banned: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        written, read, first, bits, filler = arguments
        # In 32-bit words throughout: given 16-bit lanes, NVVM splits the accesses in two.
        word, width = ir.IntType(32), filler.type.width
        vector = ir.VectorType(word, VECTOR_BYTES // 4)
        places = [
            builder.bitcast(builder.gep(items, [first]), vector.as_pointer()) for items in (read, written)
        ]
        ones = (1 << width) - 1
        fillers = builder.mul(builder.zext(filler, word), word(0xFFFFFFFF // ones))
        scores = builder.load(places[0], align=VECTOR_BYTES)
        for lane in range(vector.count):
            keep = word(0)
            for part in range(32 // width):
                is_kept = builder.trunc(builder.lshr(bits, word(lane * 32 // width + part)), ir.IntType(1))
                keep = builder.or_(keep, builder.select(is_kept, word(ones << part * width), word(0)))
            changed = builder.and_(builder.xor(builder.extract_element(scores, word(lane)), fillers), keep)
            scores = builder.insert_element(scores, builder.xor(changed, fillers), word(lane))
        builder.store(scores, places[1], align=VECTOR_BYTES)

    return types.void(target, source, types.int64, types.int32, target.dtype), generate


@compiled_as(lambda target, source, start, kept, banned: _blend(target, source, start, kept, banned))
def blend(target: Words, source: Words, start: int, kept: int, banned: int) -> None:
    """Write an aligned vector: the source's items where `kept` has a one, else `banned`."""
    lanes = np.arange(VECTOR_BYTES // target.itemsize)
    assert target[start:].ctypes.data % VECTOR_BYTES == source[start:].ctypes.data % VECTOR_BYTES == 0
    target[start + lanes] = np.where(kept >> lanes & 1, source[start + lanes], banned)
