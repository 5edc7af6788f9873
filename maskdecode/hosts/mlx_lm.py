"""A logits processor for mlx-lm."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "mlx_lm", extra="mlx-lm")

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

import maskdecode as md
from maskdecode.hosts._follower import Follower
from maskdecode.spec.checks import token_ids

__all__ = ["MaskProcessor"]


class MaskProcessor:
    """Masks the turn that follows the ids `prompt`. Put it last in `logits_processors`.

    processor = MaskProcessor(guide, choice, prompt)
    steps = generate_step(mx.array(prompt), model, logits_processors=[processor])
    """

    def __init__(self, guide: md.Guide, choice: Any, prompt: Sequence[int]) -> None:
        self._prompt = token_ids("A prompt", prompt)
        self._follower = Follower(guide, choice, self._prompt)
        self._shown: list[int] = []  # with a prompt cache or a draft model, only the prompt's end

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        ids, width = np.array(tokens).tolist(), logits.shape[-1]
        shown = self._shown or self._prompt[-len(ids) :]
        if ids[: len(shown)] != shown or (not self._shown and ids != shown):
            raise md.MaskError(
                "This processor was made for another prompt. Make one for each sequence, and give mlx-lm "
                "the same ids, not a text."
            )
        self._shown = shown
        bitmask = self._follower.bitmask(ids[len(shown) :], width)
        legal = mx.array(np.unpackbits(bitmask.view(np.uint8), count=width, bitorder="little").view(bool))
        masked = mx.where(legal, logits, -mx.inf)
        # If an earlier processor has banned all that is legal, the constraint wins.
        return mx.where(legal & mx.isneginf(masked.max()), 0, masked)
