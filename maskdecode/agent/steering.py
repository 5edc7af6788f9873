"""How far the mask pushed the model from the tool that it wanted."""

import math
from typing import TYPE_CHECKING

import torch

from maskdecode.runtime.apply import apply_mask

if TYPE_CHECKING:
    from maskdecode.guide import Guide


class SteeringMeter:
    """For each name in a turn: one minus the product, over its tokens, of the probability that was legal.

    A forced token is accepted before the model has seen it, so its mask waits here for the logits.
    """

    def __init__(self, guide: "Guide") -> None:
        wire = guide.engine.codec.wire
        self._spellings = guide.engine.codec.vocabulary.spellings
        self._before_name = (wire.opening + wire.lead + wire.head)[-1].encode()
        self._in_name = False
        self._log_legal: list[float] = []  # one for each name begun
        self._waiting: list[tuple[int, int, torch.Tensor]] = []  # position, name, bitmask

    @property
    def removed(self) -> list[float]:
        return [max(0.0, -math.expm1(log_legal)) for log_legal in self._log_legal]

    @property
    def first_waiting(self) -> int | None:
        """The earliest position whose logits are still needed."""
        return self._waiting[0][0] if self._waiting else None

    def note(self, position: int, token: int, bitmask: torch.Tensor, before: str, after: str) -> None:
        """`token` was taken under `bitmask`, and moved the matcher's `part` from `before` to `after`."""
        # One token can hold both the last of the markup and the name's start, as "=get" does.
        starts_name = after == "name" and not self._spellings[token].endswith(self._before_name)
        if before == "name" or starts_name:
            if not self._in_name:
                self._log_legal.append(0.0)
            self._waiting.append((position, len(self._log_legal) - 1, bitmask.clone()))
            self._in_name = after == "name"

    def settle(self, logits: torch.Tensor, last: int) -> None:
        """The rows of `logits` predict consecutive positions, up to `last`."""
        for position, name, bitmask in self._waiting:
            row = logits[position - last - 1][None]
            legal = row.clone()
            apply_mask(legal, bitmask.to(row.device))
            self._log_legal[name] += float(legal.logsumexp(-1) - row.logsumexp(-1))
        self._waiting.clear()
