"""What each token costs inside a string, and the masks of the tokens up to each cost."""

import numpy as np

from maskdecode_kernels.build.jit import Words, kernel, word
from maskdecode_kernels.machine.characters import Pending, decode
from maskdecode_kernels.machine.layout import SET_SHIFT, Slice, set_words


@kernel("void(uint8[::1], int32[::1], int32[::1], int64, uint8[::1], int32[::1])")
def count_characters(
    spellings: Words, offsets: Words, tokens: Words, escapes: int, stops: Words, costs: Words
) -> None:
    """Each token's cost in a string. `stops[byte]`: whether a character that starts so may help end it."""
    for token in tokens:
        pending = code = cost = 0
        for position in range(offsets[token], offsets[token + 1]):
            byte = word(spellings[position])
            if stops[byte] and pending == Pending.NOTHING:
                cost = Slice.TRY
                break
            cost += pending == Pending.NOTHING
            pending, code = decode(pending, code, byte, escapes)
            if pending == Pending.INVALID:
                cost = Slice.NEVER
                break
        costs[token] = cost


def masks_by_cost(costs: np.ndarray) -> np.ndarray:
    tokens = np.flatnonzero(costs >= 0)
    masks = np.zeros((max(costs.max(), 0) + 1, set_words(len(costs))), np.uint32)
    np.add.at(masks, (costs[tokens], tokens >> SET_SHIFT), (1 << (tokens & 31)).astype(np.uint32))
    return np.bitwise_or.accumulate(masks).view(np.int32)
