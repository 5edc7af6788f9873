"""The few numbers that are kept of each step's scores, to tell later where the mask overruled the model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maskdecode.runtime.apply import apply_mask, apply_on_cpu
from maskdecode.runtime.scores import is_on_cpu

RIVALS = 8
NEGLIGIBLE = 0.01
"""A masked token is a rival if it has this much of the best legal one's probability. Most steps have none."""

_LEAST_GAP = -math.log(NEGLIGIBLE)


class StepProbabilities(NamedTuple):
    """What the mask removed in one step. The last two are left out where that was next to nothing."""

    removed: float
    best_legal: float = 1.0
    rivals: tuple[tuple[int, float], ...] = ()  # the likeliest masked tokens, best first

    @property
    def favourites(self) -> list[int]:
        """The masked tokens that the model preferred to every legal one."""
        return [token for token, chance in self.rivals if chance > self.best_legal]

    @property
    def may_overrule(self) -> bool:
        return bool(self.rivals) and self.rivals[0][1] > self.best_legal


class OnDevice(NamedTuple):
    """The same, still unread: a row of the share removed, the best legal, the rivals and their chances."""

    figures: Any
    row: int

    @property
    def may_overrule(self) -> bool:
        return True


Watched = StepProbabilities | OnDevice

_UNCONTESTED = StepProbabilities(0.0)


def mask_and_watch(scores: Any, bitmasks: np.ndarray) -> tuple[Any, Sequence[Watched]]:
    """A copy of `scores` under a bitmask for each row, and what each has removed."""
    if not is_on_cpu(scores):
        masked = scores.clone()
        apply_mask(masked, bitmasks)
        return masked, watch_on_device(scores, masked)
    masked = np.empty_like(scores) if isinstance(scores, np.ndarray) else scores.new_empty(scores.shape)
    peaks = new_peaks(scores)
    apply_on_cpu(scores, masked, bitmasks, peaks)
    return masked, watch_on_cpu(scores, masked, peaks)


def new_peaks(scores: Any) -> Any:
    """Where the kernel that masks `scores` leaves each row's best masked and best legal score."""
    shape = scores.shape[0], 2
    return np.empty(shape, scores.dtype) if isinstance(scores, np.ndarray) else scores.new_empty(shape)


def watch_on_cpu(scores: Any, masked: Any, peaks: Any) -> list[StepProbabilities]:
    """For each row of `scores`, of which `masked` is the masked copy."""
    return [
        measure(scores[row], masked[row]) if best_legal - best_masked < _LEAST_GAP else _UNCONTESTED
        for row, (best_masked, best_legal) in enumerate(peaks.tolist())
    ]


def measure(scores: Any, masked: Any) -> StepProbabilities:
    """One row on the CPU, in full."""
    scores, masked = _as_array(scores), _as_array(masked)
    if not np.isfinite(best := scores.max()):
        return _UNCONTESTED
    weights = np.exp(scores - best)
    lost = weights * (masked == -np.inf)
    total = float(weights.sum())
    removed = min(float(lost.sum()) / total, 1.0)
    if removed < NEGLIGIBLE:
        return StepProbabilities(removed)
    best_legal = float((weights - lost).max()) / total
    rivals: list[tuple[int, float]] = []
    while len(rivals) < RIVALS and lost[token := int(lost.argmax())] > 0:  # quicker than any sort
        rivals.append((token, float(lost[token]) / total))
        lost[token] = 0
    return StepProbabilities(removed, best_legal, tuple(rivals))


def watch_on_device(scores: Any, masked: Any) -> list[OnDevice]:
    """To ask which rows have a rival would make the host wait, so all are measured."""
    import torch

    chances = scores.detach().softmax(-1, dtype=torch.float32)
    lost = chances * masked.isneginf()
    removed = lost.sum(-1, keepdim=True).clamp_(max=1)
    best_legal = (chances - lost).amax(-1, keepdim=True)
    rivals = lost.topk(min(RIVALS, lost.shape[1]))
    figures = torch.cat([removed, best_legal, rivals.indices.float(), rivals.values], dim=1)
    return [OnDevice(figures, row) for row in range(len(figures))]


def read(steps: Sequence[Watched | None]) -> list[StepProbabilities | None]:
    """Brings over what is on a device, in one copy."""
    rows = [step.figures[step.row] for step in steps if isinstance(step, OnDevice)]
    if rows:
        import torch

        rows = torch.stack(rows).tolist()
    unpacked = map(_unpacked, rows)
    return [next(unpacked) if isinstance(step, OnDevice) else step for step in steps]


def _unpacked(figures: list[float]) -> StepProbabilities:
    removed, best_legal, *rest = figures
    if not removed >= NEGLIGIBLE:
        return StepProbabilities(removed if math.isfinite(removed) else 0.0)
    count = len(rest) // 2
    ranked = zip(rest[:count], rest[count:], strict=True)
    return StepProbabilities(
        removed, best_legal, tuple((int(token), chance) for token, chance in ranked if chance)
    )


def _as_array(row: Any) -> np.ndarray:
    return row.astype(np.float32, copy=False) if isinstance(row, np.ndarray) else row.detach().float().numpy()
