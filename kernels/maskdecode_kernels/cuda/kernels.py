"""The three kernels, and the sizes with which they are launched. It imports no compiler."""

from typing import NamedTuple

from maskdecode_kernels.cuda.records import AdvancePool, Block, MaskPool


class GpuKernel(NamedTuple):
    name: str
    threads: int  # in a block
    resident_blocks: int  # that one multiprocessor should hold, which caps the registers


ADVANCE = GpuKernel("advance_rows", Block.ADVANCE_THREADS, 8)
MASK = GpuKernel("mask_rows", Block.MASK_THREADS, 4)
STEP = ADVANCE, MASK
APPLY = GpuKernel("apply_masks", Block.MASK_THREADS, 6)

FIRST_TO_OVERLAP = (9, 0)  # older chips lack the instructions, and run one kernel after the other

APPLY_POOL = Block.LONGEST_SPAN // 64
TRIAL_WORDS = 2_048  # of shared memory for trial states, unless one state needs more
BUSY_BLOCKS = 512  # about as many as a large device runs at once


def step_pools(state_words: int) -> tuple[int, int]:
    """The words of shared memory for ADVANCE and for MASK."""
    trials = max(TRIAL_WORDS, state_words)
    bits, candidates = Block.LONGEST_SPAN // 64, Block.LONGEST_SPAN // 4
    return AdvancePool.SIZE + state_words + trials, MaskPool.SIZE + bits + candidates + trials


def spans_for(rows: int, width: int) -> tuple[int, int]:
    """A span's length, and their number in a row. Few rows need short spans to keep a GPU busy."""
    span = Block.LONGEST_SPAN
    while span > Block.SHORTEST_SPAN and rows * width < span * BUSY_BLOCKS:
        span //= 2
    return span, -(-width // span)
