"""Masking scores: a block applies a span of a mask that it holds in shared memory."""

# numba declares its intrinsics with an argument that callers do not pass.
# mypy: disable-error-code="call-arg"

import numpy as np
from numba import cuda, types

from maskdecode_kernels.build.jit import Words, shared, word
from maskdecode_kernels.cuda.memory import VECTOR_BYTES, blend, items_at, region
from maskdecode_kernels.cuda.records import Bitmask, Block, GpuScores
from maskdecode_kernels.machine.layout import SET_SHIFT


@shared
def span_of(scores: GpuScores, block: int) -> tuple[int, int]:
    """A block's row of the scores, and its first token."""
    index = word(np.uint32(block) // np.uint32(scores.spans))
    return index, (block - index * scores.spans) * scores.span


@shared
def _source_address(scores: GpuScores, index: int) -> int:
    return scores.source + index * scores.source_row_stride * scores.item_bytes


@shared
def _target_address(scores: GpuScores, index: int) -> int:
    return scores.target + index * scores.target_row_stride * scores.item_bytes


@shared
def is_banned(scores: GpuScores, index: int, token: int) -> bool:
    address = _source_address(scores, index) + token * scores.source_stride * scores.item_bytes
    if scores.item_bytes == 4:
        return items_at(address, 1, np.int32)[0] == scores.banned
    return items_at(address, 1, np.int16)[0] == scores.banned


@shared
def set_to_zero(scores: GpuScores, index: int, token: int) -> None:
    address = _target_address(scores, index) + token * scores.target_stride * scores.item_bytes
    if scores.item_bytes == 4:
        items_at(address, 1, np.int32)[0] = 0
    else:
        items_at(address, 1, np.int16)[0] = 0


@shared
def _mask_items(
    scores: GpuScores, index: int, first: int, bits: Words, thread: int, dtype: type, lanes: int
) -> None:
    source_address, target_address = _source_address(scores, index), _target_address(scores, index)
    source_stride, target_stride = scores.source_stride, scores.target_stride
    source = items_at(source_address, (scores.width - 1) * source_stride + 1, dtype)
    target = items_at(target_address, (scores.width - 1) * target_stride + 1, dtype)
    copies = source_address != target_address or source_stride != target_stride
    count, all_kept = min(scores.span, scores.width - first), (1 << lanes) - 1
    is_aligned = (
        source_stride == target_stride == 1 and not (source_address | target_address) & VECTOR_BYTES - 1
    )
    in_vectors = count & -lanes if is_aligned else 0

    place = thread * lanes
    while place < in_vectors:
        kept = bits[place >> SET_SHIFT] >> (place & 31) & all_kept
        if kept == 0:  # as a constant, so that the source is not read
            blend(target, source, first + place, 0, scores.banned)
        elif copies:
            blend(target, source, first + place, kept, scores.banned)
        elif kept != all_kept:  # one by one, since a store waits for nothing and a load does
            for lane in range(lanes):
                if not kept >> lane & 1:
                    target[first + place + lane] = scores.banned
        place += Block.MASK_THREADS * lanes
    place = in_vectors + thread
    while place < count:
        if not bits[place >> SET_SHIFT] >> (place & 31) & 1:
            target[(first + place) * target_stride] = scores.banned
        elif copies:
            target[(first + place) * target_stride] = source[(first + place) * source_stride]
        place += Block.MASK_THREADS


@shared
def mask_span(scores: GpuScores, index: int, first: int, bits: Words, thread: int) -> None:
    """One thread's share of a span. Bit 0 of `bits` is token `first`."""
    if scores.item_bytes == 4:
        _mask_items(scores, index, first, bits, thread, np.int32, VECTOR_BYTES // 4)
    else:
        _mask_items(scores, index, first, bits, thread, np.int16, VECTOR_BYTES // 2)


def apply_masks(scores: GpuScores, bitmask: Bitmask) -> None:
    """The kernel. Tokens past the end of the bitmask are banned."""
    bits = region(cuda.shared.array(0, types.int64), 0, np.int32)
    thread = word(cuda.threadIdx.x)
    index, first = span_of(scores, word(cuda.blockIdx.x))
    address = bitmask.address + 4 * index * bitmask.row_stride
    mask = items_at(address, (bitmask.words - 1) * bitmask.stride + 1, np.int32)
    for place in range(thread, scores.span >> SET_SHIFT, Block.MASK_THREADS):
        position = (first >> SET_SHIFT) + place
        bits[place] = mask[position * bitmask.stride] if position < bitmask.words else 0
    cuda.syncthreads()
    mask_span(scores, index, first, bits, thread)
