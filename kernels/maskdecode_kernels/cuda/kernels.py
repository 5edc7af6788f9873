"""The three kernels, and the sizes with which they are launched."""

from maskdecode_kernels.cuda import advance, masks, scores
from maskdecode_kernels.cuda.build import Kernel
from maskdecode_kernels.cuda.records import Block

ADVANCE = Kernel(advance.advance_rows, Block.ADVANCE_THREADS, 8)
MASK = Kernel(masks.mask_rows, Block.MASK_THREADS, 4)
STEP = ADVANCE, MASK
APPLY = Kernel(scores.apply_masks, Block.MASK_THREADS, 6)

APPLY_POOL = Block.LONGEST_SPAN // 64
TRIAL_WORDS = 2_048  # of shared memory for trial states, unless one state needs more
BUSY_BLOCKS = 512  # about as many as a large device runs at once


def step_pools(state_words: int) -> tuple[int, int]:
    """The words of shared memory for ADVANCE and for MASK."""
    trials = max(TRIAL_WORDS, state_words)
    bits, candidates = Block.LONGEST_SPAN // 64, Block.LONGEST_SPAN // 4
    return advance.Pool.SIZE + state_words + trials, masks.Pool.SIZE + bits + candidates + trials


def spans_for(rows: int, width: int) -> tuple[int, int]:
    """A span's length, and their number in a row. Few rows need short spans to keep a GPU busy."""
    span = Block.LONGEST_SPAN
    while span > Block.SHORTEST_SPAN and rows * width < span * BUSY_BLOCKS:
        span //= 2
    return span, -(-width // span)
