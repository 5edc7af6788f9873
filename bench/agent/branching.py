"""A lane for decodes that part ways and come back. No token is fed twice behind the same prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from bench.agent.lockstep import Lane
from maskdecode.models.backends.interface import shared_length


@dataclass
class _TrieNode:
    pairs: torch.Tensor  # one token's: (layers, keys and values, heads, head size)
    children: dict[int, "_TrieNode"] = field(default_factory=dict)


class BranchingLane:
    """Keeps the keys and values of all that `lane` holds or is fed, and puts them back on a rewind."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._root = _TrieNode(torch.empty(0))
        self._remember(0)  # the lane's last job leaves it the system prompt

    def rewind(self, ids: Sequence[int]) -> int:
        path = self._path(ids)
        start, end = shared_length(self._lane.ids, list(ids)), len(path)
        if start < end:
            layers = torch.stack([node.pairs for node in path[start:]], dim=3)
            for held, pairs in zip(self._lane._layers.values(), layers, strict=True):
                held[:, :, start:end] = pairs
        self._lane.ids = list(ids[:end])
        return end

    def feed(self, tokens: Sequence[int], last: int) -> torch.Tensor:
        start = len(self._lane.ids)
        logits = self._lane.feed(tokens, last)
        self._remember(start)
        return logits

    def _path(self, ids: Sequence[int]) -> list[_TrieNode]:
        path, node = [], self._root
        for token in ids:
            if token not in node.children:
                break
            node = node.children[token]
            path.append(node)
        return path

    def _remember(self, start: int) -> None:
        ids = self._lane.ids
        if start == len(ids):
            return
        layers = torch.stack([held[:, :, start : len(ids)] for held in self._lane._layers.values()])
        node = self._path(ids[:start])[-1] if start else self._root
        for token, pairs in zip(ids[start:], layers.unbind(3), strict=True):
            node = node.children.setdefault(token, _TrieNode(pairs))
