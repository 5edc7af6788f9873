"""The logits processor for transformers' `generate`, and for hosts that borrow its interface."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from transformers import LogitsProcessor

from maskdecode.choice import as_choice
from maskdecode.errors import ChoiceError, MaskdecodeWarning, MaskError
from maskdecode.hosts._devices import mask_device
from maskdecode.hosts._finishing import Budget
from maskdecode.hosts._trail import WINDOW, Trail

if TYPE_CHECKING:
    from maskdecode.guide import Guide

DRAFT_HISTORY = 64
"""How far a single row can step back at once. A longer draft is replayed from the prompt."""

_OVERRULED = (
    "Another logits processor (min_new_tokens, a ban or an n-gram rule) removed every token that the tool "
    "call allows. The constraint won; relax that setting to avoid the conflict."
)


class Processor(LogitsProcessor):
    """Masks `generate`'s scores to one choice, or to one choice per prompt.

    `generate` never says what it is doing, so each call is placed by its `input_ids`: as the next step
    of the last one, perhaps with the beams reordered; as a jump within the same output, which drafts
    make; or as a new prompt. One processor serves any number of `generate` calls, one at a time.
    """

    supports_continuous_batching = False

    def __init__(self, guide: Guide, choice: Any, finish_within: int | None = None) -> None:
        choices = choice if isinstance(choice, list | tuple) else [choice]
        if not choices:
            raise ChoiceError("The list of choices is empty: pass one choice, or one per prompt.")
        self._guide = guide
        self._choices = [as_choice(each) for each in choices]
        for each in set(self._choices):
            guide.allowed(each)  # fails now, not in the middle of `generate`
        self._budget = None if finish_within is None else Budget(guide, self._choices, finish_within)
        self._warned = False
        self.reset()

    def reset(self) -> None:
        """Makes the next call a new prompt, whatever it looks like."""
        self._trail: Trail | None = None
        self._prompts: list[list[int]] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        # transformers keeps `scores` for `output_logits` and for later drafts.
        masked = torch.empty_like(scores)
        if self._trail and scores.device == self._device and (step := self._trail.follow(input_ids)):
            self._advance(*step, input_ids, scores, masked)
        else:
            _check_shapes(input_ids, scores)
            if not self._step_back(input_ids, scores, masked):
                self._start_over(input_ids.tolist(), scores, masked)
        if self._budget:
            self._budget.restrict(masked)
        if not self._warned and self._rows.overruled.any():
            self._warned = True
            warnings.warn(_OVERRULED, MaskdecodeWarning, stacklevel=2)
        return masked

    def cut_short(self, sequences: Any) -> list[bool]:
        """For each sequence that the last `generate` returned, whether `finish_within` changed its turn."""
        sequences = getattr(sequences, "sequences", sequences)
        if (ids := torch.as_tensor(sequences)).ndim != 2:
            raise MaskError(f"Pass all that `generate` returned, not a tensor of shape {tuple(ids.shape)}.")
        rows = zip(self._groups(len(ids)), ids.tolist(), strict=True)
        return [self._budget is not None and self._budget.cut_short(*row) for row in rows]

    def _advance(
        self,
        parents: list[int] | None,
        tokens: list[int],
        input_ids: torch.Tensor,
        scores: torch.Tensor,
        masked: torch.Tensor,
    ) -> None:
        if parents:
            self._rows.reorder(parents)
        self._rows.step(scores, tokens if scores.is_cpu else input_ids[:, -1], out=masked)
        if self._budget:
            self._budget.advance(parents, tokens)
        self._first_row.append(tokens[0])
        self._undoable = min(self._undoable + 1, self._history)

    def _step_back(self, input_ids: torch.Tensor, scores: torch.Tensor, masked: torch.Tensor) -> bool:
        """Serves a draft's jump: one row returns to where it has lately been, and adds a token."""
        if not self._trail or len(self._prompts) != 1 or len(input_ids) != 1 or scores.device != self._device:
            return False
        kept = input_ids.shape[1] - 1
        undone = self._trail.length - kept
        if not 0 < undone <= self._undoable:
            return False
        start = max(kept - WINDOW, 0)
        *window, token = input_ids[0, start:].tolist()
        if window != self._first_row[start:kept]:
            return False
        retraced = token == self._first_row[kept]
        self._rows.rollback(undone)
        if self._budget:
            self._budget.rollback(undone)
        self._undoable -= undone
        del self._first_row[kept:]
        self._trail.rewind([*window, token], kept + 1)
        self._advance(None, [token], input_ids, scores, masked)
        # What replaces a rejected draft was chosen under the mask. Anything else is a new prompt.
        return retraced or (not self._rows.failed[0] and (not self._budget or self._budget.is_kept))

    def _start_over(self, ids: list[list[int]], scores: torch.Tensor, masked: torch.Tensor) -> None:
        """Builds every row anew: as the last prompts and a turn in progress, or else as new prompts."""
        prompts = self._prompts
        self.reset()
        groups = self._groups(len(ids))
        choices = [self._choices[group] for group in groups]
        self._device = scores.device
        self._history = DRAFT_HISTORY if len(ids) == 1 else 1
        self._rows = self._guide.batch(choices, device=mask_device(scores.device), history=self._history)
        if not self._replay(prompts, ids, groups):
            prompts = [row.copy() for row in ids]
            self._check_prompts(prompts, groups)
            for row, prompt in enumerate(prompts):
                self._rows.reset(row, after=prompt)
            if self._budget:
                self._budget.start(groups, prompts)
        self._rows.step(scores, out=masked)
        self._prompts, self._trail = prompts, Trail(ids, groups)
        self._first_row, self._undoable = ids[0], 0

    def _replay(self, prompts: list[list[int]], ids: list[list[int]], groups: list[int]) -> bool:
        """Whether `ids` are `prompts` and a valid, unfinished turn each. If so the rows now stand there."""
        length = len(prompts[0]) if prompts else 0
        if len(ids[0]) <= length or [row[:length] for row in ids] != prompts:
            return False
        for row, prompt in enumerate(prompts):
            self._rows.reset(row, after=prompt, output=ids[row][length:])
        if (self._rows.failed | self._rows.finished).any():
            return False
        return not self._budget or self._budget.resume(groups, ids)

    def _groups(self, rows: int) -> list[int]:
        """Which choice each row takes. Beams and `num_return_sequences` repeat prompts as A, A, B, B."""
        repeats, extra = divmod(rows, len(self._choices))
        if extra:
            raise self._miscount(rows)
        return [row // repeats for row in range(rows)]

    def _check_prompts(self, prompts: list[list[int]], groups: list[int]) -> None:
        if len(self._choices) > 1 and any(
            groups[row] == groups[row - 1] and prompts[row] != prompts[row - 1]
            for row in range(1, len(groups))
        ):
            raise self._miscount(len(prompts))

    def _miscount(self, rows: int) -> ChoiceError:
        return ChoiceError(
            f"The processor has {len(self._choices)} choices, which do not match the prompts of these "
            f"{rows} rows: pass one choice, or one per prompt."
        )


def _check_shapes(input_ids: torch.Tensor, scores: torch.Tensor) -> None:
    if input_ids.ndim != 2 or scores.ndim != 2 or not 0 < len(input_ids) == len(scores):
        raise MaskError(
            f"input_ids has shape {tuple(input_ids.shape)} and scores {tuple(scores.shape)}: "
            "pass (rows, length) and (rows, vocabulary), with at least one row."
        )
