"""Everything that the mask does in one turn: restrict, force, finish in time, and measure its steering."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from maskdecode.errors import MaskdecodeWarning, MaskError
from maskdecode.generate.glances import glance_at
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.finishing import Finisher
from maskdecode.runtime.steering import Glance, Review
from maskdecode.spec.reply import Reply

if TYPE_CHECKING:
    from maskdecode.guide import Guide


class Constraint:
    """A matcher behind `prompt`. With a `budget`, the turn ends validly within that many tokens."""

    def __init__(self, guide: "Guide", choice: Any, prompt: Sequence[int], budget: int | None) -> None:
        self.matcher = guide.matcher(choice, after=prompt)
        self._finisher = None if budget is None else Finisher(self.matcher, budget)
        self._prompt = prompt
        self._output: list[int] = []
        self._glances: list[Glance] = []
        self._waiting: list[torch.Tensor] = []  # the masks of the tokens that have no glance yet
        self._first_cut: int | None = None  # the first token that the budget changed
        self._bitmask = torch.zeros((1, (guide.vocab_size + 31) // 32), dtype=torch.int32)
        self.matcher.fill(self._bitmask[0])

    @property
    def waiting(self) -> int:
        """How many of the last tokens lack their logits. A forced token is accepted before there are any."""
        return len(self._waiting)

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
        if not (self._finisher or self.matcher).accept(token):
            raise MaskError(f"Token {token} was chosen though masked. Check the model's logits for NaN.")
        if self._first_cut is None and self._finisher and self._finisher.cut_short:
            self._first_cut = len(self._output)
        self._output.append(token)
        self._waiting.append(self._bitmask.clone())
        self.matcher.fill(self._bitmask[0])

    def watch(self, logits: torch.Tensor) -> None:
        """Takes a row of logits for each token that is waiting."""
        if self._waiting:
            masked = logits.clone()
            apply_mask(masked, torch.cat(self._waiting).to(logits.device))
            self._glances += glance_at(logits, masked)
            self._waiting.clear()

    def conclude(self, reply: Reply) -> tuple[Reply, bool]:
        """`reply` with all that was measured, and whether the tokens ran out in a call that it lacks."""
        choice, part = self.matcher.position.choice, self.matcher.part
        review = Review(self.matcher.engine, choice, self._prompt, self._output, self._glances)
        # The markup behind the last call is no call of its own.
        in_call = part == "markup" and (not reply.calls or review.course.names > len(reply.calls))
        return review.annotate(reply, self._first_cut), in_call or part in ("name", "arguments")
