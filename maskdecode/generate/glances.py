"""The few numbers that are kept of each step's logits, to tell later where the mask overruled the model."""

import torch

from maskdecode.runtime.steering import NEGLIGIBLE, RIVALS, Glance


def glance_at(scores: torch.Tensor, masked: torch.Tensor) -> list[Glance]:
    """One for each row of `scores`, of which `masked` is the masked copy."""
    chances = scores.detach().softmax(-1, dtype=torch.float32)
    lost = chances * masked.isneginf()
    removed = lost.sum(-1).clamp_(max=1).tolist()
    glances = [Glance(share) for share in removed]
    if rows := [row for row, share in enumerate(removed) if share >= NEGLIGIBLE]:
        best_legal = (chances[rows] - lost[rows]).amax(-1)
        rivals = lost[rows].topk(min(RIVALS, lost.shape[1]))
        found = zip(rows, best_legal.tolist(), rivals.indices.tolist(), rivals.values.tolist(), strict=True)
        for row, best, tokens, shares in found:
            ranked = tuple(rival for rival in zip(tokens, shares, strict=True) if rival[1])
            glances[row] = Glance(removed[row], best, ranked)
    return glances
