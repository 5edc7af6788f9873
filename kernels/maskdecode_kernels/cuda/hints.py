"""A Lexicon as the second kernel reads it: one word for each token in each Slice."""

import numpy as np

from maskdecode_kernels.cpu.context import Lexicon
from maskdecode_kernels.cuda.records import Hint
from maskdecode_kernels.machine.layout import Slice
from maskdecode_kernels.machine.lookahead import byte_class


def token_hints(lexicon: Lexicon, width: int) -> np.ndarray:
    """A Hint for each Slice and each of `width` tokens."""
    starts, lengths = lexicon.offsets[:-1], np.diff(lexicon.offsets)
    first, second = (lexicon.spellings.take(starts + n, mode="clip").astype(np.int32) for n in (0, 1))
    classes = np.array([byte_class(byte) for byte in range(256)])
    heads = ~(first << Hint.CLASS_BITS | np.where(lengths > 1, classes[second], Hint.NO_SECOND_BYTE))
    hints = np.full((Slice.COUNT, width), Hint.NEVER, np.int32)
    for row, part in zip(hints, lexicon.slices, strict=True):
        costs = part.costs
        row[: len(costs)] = np.select([costs == Slice.TRY, costs == Slice.NEVER], [heads, Hint.NEVER], costs)
    hints[:, lexicon.ends] = Hint.END
    return hints
