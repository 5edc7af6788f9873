"""Recognises the rows of one decoding step in the next, by reading a bounded number of columns."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

WINDOW = 32
"""How many trailing tokens must agree for a row to be the continuation of another."""


class BeamTracker:
    """What is remembered of the last `input_ids`: their trailing window, and the marks before it.

    Marks are columns that tell apart rows with equal windows, such as two beams that parted long ago
    and have written the same since. There are fewer marks than rows.
    """

    def __init__(self, ids: np.ndarray, groups: Sequence[int]) -> None:
        """A row may descend only from a row of the same group."""
        self._groups = groups
        self._marks: list[int] = []
        self._known: list[list[int]] = []  # for each row, its marks and then its window
        self.length = ids.shape[1]
        start = max(self.length - WINDOW, 0)
        columns = [*sorted(_partings_of_long(ids[:, :start])), *range(start, self.length)]
        self._keep(ids[:, columns].tolist(), columns)

    def follow(self, input_ids: torch.Tensor) -> tuple[list[int] | None, list[int]] | None:
        """Each row's parent (None if no row moved) and new token; None if this is not the next step."""
        if input_ids.shape != (len(self._known), self.length + 1):
            return None
        start = max(self.length - WINDOW, 0)
        if self._marks:
            rows = input_ids[:, [*self._marks, *range(start, self.length + 1)]].tolist()
        else:
            rows = input_ids[:, start:].tolist()
        tokens = [row.pop() for row in rows]
        parents = None
        if rows != self._known and (parents := self._parents(rows)) is None:
            return None
        self.length += 1
        for row, token in zip(rows, tokens, strict=True):
            row.append(token)
        if len(rows) == 1:
            self._known = [rows[0][-WINDOW:]]
        else:
            self._keep(rows, [*self._marks, *range(start, self.length)])
        return parents, tokens

    def rewind(self, window: list[int], length: int) -> None:
        """Moves a single row to `length` tokens, which end in `window`."""
        self.length, self._known = length, [window[-WINDOW:]]

    def _parents(self, rows: list[list[int]]) -> list[int] | None:
        places = {(self._groups[place], *row): place for place, row in enumerate(self._known)}
        try:
            return [places[group, *row] for group, row in zip(self._groups, rows, strict=True)]
        except KeyError:
            return None

    def _keep(self, rows: list[list[int]], columns: Sequence[int]) -> None:
        """Remembers the window and marks of `rows`, which hold these `columns` of the sequences."""
        older = max(len(columns) - WINDOW, 0)
        kept = sorted(place for place in _partings(rows) if place < older)
        self._marks = [columns[place] for place in kept]
        self._known = [[row[place] for place in kept] + row[older:] for row in rows]


def _partings(rows: list[list[int]]) -> set[int]:
    """The depths at which a trie of `rows` branches. Any two unequal rows differ at one of them."""
    return {
        next(place for place, token in enumerate(row) if token != other[place])
        for row, other in pairwise(sorted(rows))
        if row != other
    }


def _partings_of_long(rows: np.ndarray) -> set[int]:
    """The same, without a Python object for each token."""
    ordered = sorted(map(np.ndarray.tobytes, rows)) if len(rows) > 1 else []
    return {
        int((np.frombuffer(row, rows.dtype) != np.frombuffer(other, rows.dtype)).argmax())
        for row, other in pairwise(ordered)
        if row != other
    }
