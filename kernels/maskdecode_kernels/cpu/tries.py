"""Tries of tokens, by their spellings or by the ends of those.

A trie is one int32 array: the address of its root, its tokens from `FIRST_TOKEN` on, and then its nodes.
"""

import numpy as np

from maskdecode_kernels.build.jit import Words, constants, kernel, shared, word

ROOT, FIRST_TOKEN = 0, 1
ENDED = -1  # in the place of a token's next byte


@constants
class TrieNode:
    """A node. They lie in breadth-first order, so its children end where the next one's begin."""

    BYTE = 0
    CHILDREN = 1
    FIRST = 2  # the tokens at or below it, its own first
    END = 3
    DEPTH = 4  # in bytes, as is the height
    HEIGHT = 5
    SIZE = 6


@shared
def children_end(trie: Words, trie_node: int) -> int:
    return word(trie[trie_node + TrieNode.SIZE + TrieNode.CHILDREN])


@shared
def own_tokens_end(trie: Words, trie_node: int) -> int:
    child = trie[trie_node + TrieNode.CHILDREN]
    return word(
        trie[child + TrieNode.FIRST]
        if child < children_end(trie, trie_node)
        else trie[trie_node + TrieNode.END]
    )


@shared
def most_words(tokens: int, letters: int) -> int:
    """Of a trie whose tokens have that many bytes in all."""
    return FIRST_TOKEN + tokens + (letters + 2) * TrieNode.SIZE


@shared
def grow_trie(
    trie: Words, count: int, places: Words, spellings: Words, offsets: Words, is_sorted: bool
) -> int:
    """Add nodes behind `count` tokens. `trie[i]` is read from `spellings[places[i]]`. Returns the length."""
    trie_node = trie[ROOT] = FIRST_TOKEN + count
    trie[trie_node + TrieNode.FIRST], trie[trie_node + TrieNode.END], trie[trie_node + TrieNode.DEPTH] = (
        FIRST_TOKEN,
        trie_node,
        0,
    )
    size = trie_node + TrieNode.SIZE
    while trie_node < size:
        first, end, byte = word(trie[trie_node + TrieNode.FIRST]), word(trie[trie_node + TrieNode.END]), ENDED
        trie[trie_node + TrieNode.CHILDREN], trie[trie_node + TrieNode.HEIGHT] = size, 0
        for index in range(first, end):
            trie[trie_node + TrieNode.HEIGHT] = max(
                trie[trie_node + TrieNode.HEIGHT], offsets[trie[index] + 1] - places[index]
            )
        while first < end:
            gathered = first  # the tokens that go on with `byte` are moved to the front
            for index in range(first, end):
                token, place = trie[index], places[index]
                if byte == (word(spellings[place]) if place < offsets[token + 1] else ENDED):
                    trie[index], places[index] = trie[gathered], places[gathered]
                    trie[gathered], places[gathered] = token, place + 1
                    gathered += 1
                elif is_sorted:
                    break
            if byte != ENDED:
                trie[size + TrieNode.BYTE], trie[size + TrieNode.DEPTH] = (
                    byte,
                    trie[trie_node + TrieNode.DEPTH] + 1,
                )
                trie[size + TrieNode.FIRST], trie[size + TrieNode.END] = first, gathered
                size += TrieNode.SIZE
            first, byte = gathered, word(spellings[places[gathered]]) if gathered < end else ENDED
        trie_node += TrieNode.SIZE
    trie[size + TrieNode.CHILDREN] = size  # closes the last trie node
    return size + TrieNode.SIZE


@kernel("int64(int32[::1], int32[::1], uint8[::1], int32[::1])")
def _grow_sorted(trie: Words, places: Words, spellings: Words, offsets: Words) -> int:
    return grow_trie(trie, len(places) - FIRST_TOKEN, places, spellings, offsets, True)


def build_trie(spellings: np.ndarray, offsets: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The trie of `tokens`, which are sorted by spelling."""
    trie = np.zeros(most_words(len(tokens), int(np.diff(offsets)[tokens].sum())), np.int32)
    end = FIRST_TOKEN + len(tokens)
    trie[FIRST_TOKEN:end] = tokens
    return trie[: _grow_sorted(trie, offsets[trie[:end]], spellings, offsets)].copy()
