"""The nodes of a large trie, written with array operations: a loop over them takes several times as long."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maskdecode_kernels.layout import Edge, Node

_ROOT = -1  # the character that leads to the root, and that no word has


class _Trie(NamedTuple):
    """Nodes are numbered depth first, from the root's 0."""

    characters: np.ndarray  # by node, as are the next two
    firsts: np.ndarray  # the words at or below it
    ends: np.ndarray
    children: np.ndarray  # all nodes but the root, siblings together and in order
    parents: np.ndarray  # of each of `children`
    leaves: np.ndarray  # by word


def append_trie(record: array, words: Sequence[str], shapes: Sequence[int] | None) -> None:
    """`words` are sorted and distinct. They have `shapes` if they are values, and else they are leaves."""
    trie = _grow(words)
    degrees = np.bincount(trie.parents, minlength=len(trie.firsts))
    sizes = Node.SIZE + Edge.SIZE * degrees
    nodes = np.cumsum(sizes) - sizes + len(record)
    record.extend(array("q", [0]) * int(sizes.sum()))
    out = np.frombuffer(record, np.int64)

    out[nodes + Node.EDGES] = degrees
    if shapes is None:
        out[nodes[trie.leaves] + Node.ACCEPTS] = Node.IS_LEAF
        out[nodes + Node.FIRST_LEAF], out[nodes + Node.END_LEAF] = trie.firsts, trie.ends
    else:
        out[nodes[trie.leaves] + Node.ACCEPTS] = shapes
        out[nodes + Node.REACHES] = _shapes_below(trie, shapes)

    order = np.arange(len(trie.children))
    eldest = np.maximum.accumulate(order * (np.diff(trie.parents, prepend=-1) != 0))
    sources = nodes[trie.parents]
    edges = sources + Node.SIZE + Edge.SIZE * (order - eldest)
    out[edges + Edge.FIRST] = out[edges + Edge.LAST] = trie.characters[trie.children]
    out[edges + Edge.TARGET] = nodes[trie.children] - sources


def _grow(words: Sequence[str]) -> _Trie:
    # A *place* is one prefix of one word, the empty one included.
    sizes = np.fromiter(map(len, words), np.int32, len(words)) + 1
    starts = np.cumsum(sizes, dtype=np.int32) - sizes
    text = " ".join(["", *words]).encode("utf-32-le", "surrogatepass")
    characters = np.frombuffer(text, np.int32).copy()
    characters[starts] = _ROOT
    places = np.arange(len(characters), dtype=np.int32)
    depths = places - np.repeat(starts, sizes)

    # A word has nodes of its own from where it first differs from the word before it.
    differs = characters != characters[places - np.repeat(np.roll(sizes, 1), sizes)]
    differs[0] = True
    own = np.minimum.reduceat(np.where(differs, depths, len(places)), starts)
    counts = sizes - own
    leaves = np.cumsum(counts) - 1
    firsts = np.repeat(np.arange(len(words)), counts)
    origins = np.flatnonzero(depths >= np.repeat(own, sizes))  # the first place of each node

    # Level by level, the places of one node are neighbours, and the children of one node too.
    depths = depths.astype(np.min_scalar_type(sizes.max()))  # narrow keys get a radix sort
    by_level = np.argsort(depths[origins], kind="stable")
    ranks = np.empty_like(places)
    ranks[np.argsort(depths, kind="stable")] = places
    spans = np.diff(ranks[origins[by_level]], append=len(places))
    ends = firsts.copy()
    ends[by_level] += spans
    children = by_level[1:]
    parents = np.repeat(by_level, spans)[ranks[origins[children] - 1]]
    return _Trie(characters[origins], firsts, ends, children, parents, leaves)


def _shapes_below(trie: _Trie, shapes: Sequence[int]) -> np.ndarray | int:
    if min(shapes) == max(shapes):
        return shapes[0]
    bounds = np.column_stack([trie.firsts, trie.ends]).ravel()
    return np.bitwise_or.reduceat([*shapes, 0], bounds)[::2]
