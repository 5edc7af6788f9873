"""Everything that the mask does in one turn: restrict, force, finish in time, and measure its steering."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from maskdecode.agent.backends.interface import Glancer, Scores
from maskdecode.errors import MaskdecodeWarning, MaskError
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.finishing import Finisher
from maskdecode.runtime.steering import Glance, Review
from maskdecode.spec.reply import Reply

if TYPE_CHECKING:
    from maskdecode.guide import Guide

Tracer = Callable[[int, np.ndarray, Glance], object]
"""Is told of each token, with the mask that it was chosen under and what that removed."""


class Constraint:
    """A matcher behind `prompt`. With a `budget`, the turn ends validly within that many tokens."""

    def __init__(
        self,
        guide: "Guide",
        choice: Any,
        prompt: Sequence[int],
        budget: int | None,
        glance: Glancer,
        trace: Tracer | None,
    ) -> None:
        self.matcher = guide.matcher(choice, after=prompt)
        self._finisher = None if budget is None else Finisher(self.matcher, budget)
        self._prompt, self._glance, self._trace = prompt, glance, trace
        self._output: list[int] = []
        self._glances: list[Glance] = []
        self._waiting: list[np.ndarray] = []  # the masks of the tokens that have no glance yet
        self._first_cut: int | None = None  # the first token that the budget changed
        self._bitmask = np.zeros((guide.vocab_size + 31) // 32, np.int32)
        self.matcher.fill(self._bitmask)

    @property
    def waiting(self) -> int:
        """How many of the last tokens lack their logits. A forced token is accepted before there are any."""
        return len(self._waiting)

    def mask(self, scores: Scores) -> Scores:
        """Mask one row of `scores` in place. If all that is legal was banned, the constraint wins."""
        apply_mask(scores, self._bitmask)
        if scores.max() == -np.inf:
            warnings.warn(
                "The generation config banned every legal token, so its ban was ignored.",
                MaskdecodeWarning,
                stacklevel=1,
            )
            scores[:] = 0
            apply_mask(scores, self._bitmask)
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
        self._waiting.append(self._bitmask.copy())
        self.matcher.fill(self._bitmask)

    def watch(self, logits: Scores) -> None:
        """Takes a row of logits for each token that is waiting."""
        if self._waiting:
            for bitmask, glance in zip(
                self._waiting, self._glance(logits, np.stack(self._waiting)), strict=True
            ):
                if self._trace:
                    self._trace(self._output[len(self._glances)], bitmask, glance)
                self._glances.append(glance)
            self._waiting.clear()

    def conclude(self, reply: Reply) -> tuple[Reply, bool]:
        """`reply` with all that was measured, and whether the tokens ran out in a call that it lacks."""
        choice, part = self.matcher.position.choice, self.matcher.part
        review = Review(self.matcher.engine, choice, self._prompt, self._output, self._glances)
        # The markup behind the last call is no call of its own.
        in_call = part == "markup" and (not reply.calls or review.course.names > len(reply.calls))
        return review.annotate(reply, self._first_cut), in_call or part in ("name", "arguments")
