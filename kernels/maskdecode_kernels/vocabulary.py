"""Kernels that prepare a vocabulary: its trie, and what each token costs inside a string."""

import numpy as np

from maskdecode_kernels.characters import Pending, decode
from maskdecode_kernels.jit import Words, constants, kernel, word
from maskdecode_kernels.layout import SET_SHIFT, Slice, set_words
from maskdecode_kernels.lookahead import byte_class


@constants
class Twig:
    """A node of a vocabulary trie: int32 records in breadth-first order, so siblings are neighbours.

    A node's children end where the next node's begin. One more record closes the last node.
    """

    BYTE = 0
    CLASS = 1
    TOKEN = 2  # the first with this spelling, or -1
    HAS_TWINS = 3
    CHILDREN = 4  # as an index into the array
    SIZE = 5


@kernel("int64(uint8[::1], int32[::1], int32[::1], int32[::1], int32[::1], int32[:, ::1])")
def _grow_trie(
    spellings: Words, offsets: Words, tokens: Words, twins: Words, trie: Words, spans: Words
) -> int:
    spans[0, 0], spans[0, 1], spans[0, 2] = 0, len(tokens), 0
    node, count = 0, 1
    while node < count:
        first, end, depth = spans[node, 0], spans[node, 1], spans[node, 2]
        trie[node * Twig.SIZE + Twig.TOKEN] = -1
        trie[node * Twig.SIZE + Twig.CHILDREN] = count * Twig.SIZE
        previous = -1
        for index in range(first, end):
            position = offsets[tokens[index]] + depth
            if position == offsets[tokens[index] + 1]:
                trie[node * Twig.SIZE + Twig.TOKEN] = tokens[first]
                trie[node * Twig.SIZE + Twig.HAS_TWINS] = index > first
                if index > first:
                    twins[tokens[index - 1]] = tokens[index]
                continue
            byte = word(spellings[position])
            if byte != previous:
                trie[count * Twig.SIZE + Twig.BYTE] = previous = byte
                trie[count * Twig.SIZE + Twig.CLASS] = byte_class(byte)
                spans[count, 0], spans[count, 2] = index, depth + 1
                count += 1
            spans[count - 1, 1] = index + 1
        node += 1
    trie[count * Twig.SIZE + Twig.CHILDREN] = count * Twig.SIZE
    return count


def build_trie(
    spellings: np.ndarray, offsets: np.ndarray, tokens: np.ndarray, twins: np.ndarray
) -> np.ndarray:
    """The trie of `tokens`, which are sorted by spelling. Those that share one are linked in `twins`."""
    most_nodes = int(np.diff(offsets)[tokens].sum()) + 2
    trie = np.zeros(most_nodes * Twig.SIZE, np.int32)
    count = _grow_trie(spellings, offsets, tokens, twins, trie, np.empty((most_nodes, 3), np.int32))
    return trie[: (count + 1) * Twig.SIZE].copy()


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
