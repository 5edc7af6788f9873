"""Everything that the mask does in one turn: restrict, force, finish in time, and measure its steering."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from maskdecode.agent.steering import SteeringMeter
from maskdecode.errors import MaskdecodeWarning, MaskError
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.finishing import Finisher
from maskdecode.spec.reply import Reply

if TYPE_CHECKING:
    from maskdecode.guide import Guide


class Constraint:
    """A matcher behind `prompt`. With a `budget`, the turn ends validly within that many tokens."""

    def __init__(self, guide: "Guide", choice: Any, prompt: Sequence[int], budget: int | None) -> None:
        self.matcher = guide.matcher(choice, after=prompt)
        self.steering = SteeringMeter(guide)
        self._finisher = None if budget is None else Finisher(self.matcher, budget)
        self._position = len(prompt)
        self._first_cut: int | None = None  # the first call that the budget may have changed
        self._settled = 0  # calls whose arguments are complete
        self._bitmask = torch.zeros((1, (guide.vocab_size + 31) // 32), dtype=torch.int32)
        self.matcher.fill(self._bitmask[0])

    def mask(self, scores: torch.Tensor) -> torch.Tensor:
        """Mask one row of `scores` in place. If all that is legal was banned, the constraint wins."""
        apply_mask(scores, self._bitmask.to(scores.device))
        if scores.max() == -torch.inf:
            warnings.warn(
                "The generation config banned every legal token, so its ban was ignored.",
                MaskdecodeWarning,
                stacklevel=1,
            )
            apply_mask(scores.zero_(), self._bitmask.to(scores.device))
        if self._finisher:
            self._finisher.restrict(scores[0])
        return scores

    def jump(self, room: int) -> list[int]:
        """Accept and return the tokens, at most `room`, that need no model."""
        taken = []
        for token in self.matcher.forced()[:room]:
            # A forced token is the template's spelling, which is not always the shortest.
            if self._finisher and not self._finisher.fits(token):
                break
            self.accept(token)
            taken.append(token)
        return taken

    def accept(self, token: int) -> None:
        before = self.matcher.part
        if not (self._finisher or self.matcher).accept(token):
            raise MaskError(f"Token {token} was chosen though masked. Check the model's logits for NaN.")
        self.steering.note(self._position, token, self._bitmask, before, self.matcher.part)
        self._position += 1
        self.matcher.fill(self._bitmask[0])
        if self._first_cut is None and self._finisher and self._finisher.cut_short:
            self._first_cut = self._settled
        if before == "arguments" and self.matcher.part != "arguments":
            self._settled = len(self.steering.removed)

    def stopped_in_call(self, reply: Reply) -> bool:
        """Whether the tokens ran out in a call that `reply` lacks, and not in the markup behind its last."""
        if self.matcher.part == "markup":
            return not reply.calls or len(self.steering.removed) > len(reply.calls)
        return self.matcher.part in ("name", "arguments")

    def annotate(self, reply: Reply) -> Reply:
        """`reply` with `steering` and `cut_short` on its calls."""
        removed = self.steering.removed
        # Calls whose names stood in the prompt were not measured.
        unmeasured = 0 if reply.truncated else max(len(reply.calls) - len(removed), 0)
        shares = [None] * unmeasured + removed + [None] * len(reply.calls)
        cut = self._first_cut
        calls = [
            dataclasses.replace(call, steering=shares[index], cut_short=cut is not None and index >= cut)
            for index, call in enumerate(reply.calls)
        ]
        text_was_cut = cut is not None and not calls
        return dataclasses.replace(reply, calls=calls, truncated=reply.truncated or text_was_cut)
