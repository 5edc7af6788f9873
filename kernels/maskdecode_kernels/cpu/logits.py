"""Masking scores on the CPU. They are handled as bit patterns, so one loop serves fp16 and bf16."""

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, shared
from maskdecode_kernels.cpu.memory import LANES, blend, copy, tail, view


@constants
class Scores:
    """Where a batch of scores is read and written: an int64 record. Strides are in items."""

    WIDTH = 0
    ITEM_BYTES = 1  # 2 or 4; 0 if the target is to get the masks themselves
    BANNED = 2  # the bits of -inf
    SOURCE, SOURCE_ROW_STRIDE, SOURCE_STRIDE = 3, 4, 5
    TARGET, TARGET_ROW_STRIDE, TARGET_STRIDE = 6, 7, 8
    PEAKS = 9  # 0, or two scores a row: they get the best that is masked, and the best that is legal


@shared
def _is_legal(mask: Words, words: int, token: int) -> bool:
    return token < words * LANES and mask[token // LANES] >> (token % LANES) & 1 != 0


@shared
def _in_order(bits: int | np.int32, magnitude: int) -> np.int32:
    """Integers that compare as the floats do. Given its own result, it returns the bits again."""
    flipped = np.int32(bits >> 31) & np.int32(magnitude)
    return np.int32(np.int32(bits) ^ flipped)


@shared
def _find_peaks(scores: Words, row: int, source: Words, target: Words, dtype: type) -> None:
    """For a row that has just been masked into another, and so is still in the processor's cache."""
    banned, size = scores[Scores.BANNED], scores[Scores.ITEM_BYTES]
    source_stride, target_stride = scores[Scores.SOURCE_STRIDE], scores[Scores.TARGET_STRIDE]
    magnitude = (1 << (8 * size - 1)) - 1
    lowest = best_masked = best_legal = _in_order(banned, magnitude)
    for token in range(scores[Scores.WIDTH]):
        score = _in_order(source[token * source_stride], magnitude)
        is_masked = np.int32(target[token * target_stride]) == np.int32(banned)
        best_masked = max(best_masked, score if is_masked else lowest)
        best_legal = max(best_legal, lowest if is_masked else score)
    peaks = view(scores[Scores.PEAKS] + 2 * row * size, 2, dtype)
    peaks[0], peaks[1] = _in_order(best_masked, magnitude), _in_order(best_legal, magnitude)


@shared
def _mask_items(scores: Words, row: int, mask: Words, words: int, dtype: type, revive: bool) -> bool:
    width, banned, size = scores[Scores.WIDTH], scores[Scores.BANNED], scores[Scores.ITEM_BYTES]
    source_stride, target_stride = scores[Scores.SOURCE_STRIDE], scores[Scores.TARGET_STRIDE]
    source_address = scores[Scores.SOURCE] + row * scores[Scores.SOURCE_ROW_STRIDE] * size
    target_address = scores[Scores.TARGET] + row * scores[Scores.TARGET_ROW_STRIDE] * size
    source = view(source_address, (width - 1) * source_stride + 1, dtype)
    target = view(target_address, (width - 1) * target_stride + 1, dtype)

    whole_words = min(words, width // LANES) if source_stride == target_stride == 1 else 0
    for index in range(whole_words):
        start, bits = index * LANES, mask[index]
        if bits == 0:  # a constant, so that the source is not read
            blend(tail(target, start), tail(source, start), 0, banned)
        elif bits != -1 or source_address != target_address:
            blend(tail(target, start), tail(source, start), bits, banned)
    for token in range(whole_words * LANES, width):
        target[token * target_stride] = (
            source[token * source_stride] if _is_legal(mask, words, token) else banned
        )
    if scores[Scores.PEAKS]:
        _find_peaks(scores, row, source, target, dtype)
    if not revive:
        return False

    for index in range(words):
        if mask[index]:
            for token in range(index * LANES, min(index * LANES + LANES, width)):
                if target[token * target_stride] != banned:
                    return False
    for token in range(width):
        if _is_legal(mask, words, token):
            target[token * target_stride] = 0
    return True


@shared
def mask_row(scores: Words, row: int, mask: Words, words: int, revive: bool) -> bool:
    """Ban what `mask` lacks. With `revive`, if that leaves nothing, zero the legal scores and return True."""
    if scores[Scores.ITEM_BYTES] == 0:
        address = scores[Scores.TARGET] + row * scores[Scores.TARGET_ROW_STRIDE] * 4
        copy(view(address, words, np.int32), mask, words)
        return False
    if scores[Scores.ITEM_BYTES] == 4:
        return _mask_items(scores, row, mask, words, np.int32, revive)
    return _mask_items(scores, row, mask, words, np.int16, revive)
