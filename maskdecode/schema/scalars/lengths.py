"""A language of strings beside bounds on their length.

The kernel counts characters in a register, and keeps a string alive while its state's shortest completion
fits under the maximum and its longest reaches the minimum. That is exact unless the lengths that remain
possible skip the whole window between the two bounds; only then is the count folded into the automaton.
"""

import math
from dataclasses import dataclass

import numpy as np

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import Dfa, Effort, explore
from maskdecode.schema.shapes import Text
from maskdecode_kernels.automata.dfa import Arc


@cached
def text_shape(language: Dfa, min_length: int = 0, max_length: int | None = None) -> Text | None:
    """The strings of `language` within the bounds, in a form that has no dead end. None if there are none."""
    if not language.states:
        return None
    shortest, longest = language.lengths[0].tolist()
    if max_length is not None and max_length < max(shortest, min_length):
        return None
    if longest < min_length:
        return None
    if min_length <= shortest:
        min_length = 0
    if max_length is not None and longest <= max_length:
        max_length = None
    # From one possible length to the next is never further than the number of states.
    if not min_length or max_length is None or max_length - min_length + 1 >= language.states:
        return Text(language, min_length, max_length)
    first_dead_end = _first_dead_end(language, min_length, max_length)
    if first_dead_end is None:
        return Text(language, min_length, max_length)
    return Text(_folded(language, min_length, max_length)) if first_dead_end else None


@dataclass(frozen=True)
class _Layers:
    """The set of states after 0, 1, 2... steps. Past the last one listed, the final `period` repeat."""

    listed: list[np.ndarray]
    period: int

    def after(self, steps: int) -> np.ndarray:
        if steps >= len(self.listed):
            steps = (steps - len(self.listed)) % self.period - self.period
        return self.listed[steps]


def _layers(first: np.ndarray, tails: np.ndarray, heads: np.ndarray, most: int, effort: Effort) -> _Layers:
    """Follow the arcs from `tails` to `heads` until a set of states recurs, or for `most` steps."""
    listed: list[np.ndarray] = []
    seen: dict[bytes, int] = {}
    layer = first
    while (key := layer.tobytes()) not in seen and len(listed) <= most:
        effort.spend(_cost(tails))
        seen[key] = len(listed)
        listed.append(np.frombuffer(key, bool))
        layer = np.zeros_like(first)
        layer[heads[listed[-1][tails]]] = True
    return _Layers(listed, len(listed) - seen.get(key, 0))


def _cost(array: np.ndarray) -> int:
    """What a few NumPy calls on it take, in steps of interpreted code."""
    return 10 + len(array) // 100


def _first_dead_end(language: Dfa, min_length: int, max_length: int) -> int | None:
    """Whether a prefix passes the kernel's test though nothing completes it: None, 0 for "", or positive."""
    effort = Effort()
    states = np.arange(language.states)
    sources, targets = np.unique(language.arcs[:, [Arc.SOURCE, Arc.TARGET]], axis=0).T
    reached = _layers(states == 0, sources, targets, min_length, effort)
    ending = _layers(language.accepts, targets, sources, max_length, effort)

    # Far from both ends of the string everything repeats, so whole periods can be cut from its middle.
    period = math.lcm(reached.period, ending.period)
    middle = max(0, min_length - len(reached.listed) - len(ending.listed) - period)
    excess = middle - middle % period
    min_length, max_length = min_length - excess, max_length - excess

    shortest, longest = language.lengths.T
    best = np.full(len(states), -1)  # each state's longest completion that fits in `room`
    first = None
    for room in range(max_length + 1):
        effort.spend(_cost(states))
        best[ending.after(room)] = room
        count = max_length - room
        needed = min_length - count
        if needed > 0:
            kept = reached.after(count) & (shortest <= room) & (longest >= needed)
            if (kept & (best < needed)).any():
                first = count
    return first


def _folded(language: Dfa, min_length: int, max_length: int) -> Dfa:
    lengths = language.lengths.tolist()

    def step(key: tuple[int, int]) -> list[tuple[int, int, tuple[int, int]]]:
        state, count = key
        return [
            (first, last, (target, count + 1))
            for first, last, target in language.edges[state]
            if count + lengths[target][0] < max_length
        ]

    return explore((0, 0), step, lambda key: key[0] in language.accepting and key[1] >= min_length)
