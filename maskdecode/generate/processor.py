"""The logits processor for transformers' `generate`, and for hosts that borrow its interface."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from maskdecode.errors import ChoiceError, MaskdecodeWarning, MaskError
from maskdecode.generate.outputs import Outputs
from maskdecode.generate.trail import WINDOW, Trail
from maskdecode.generate.tree import OTHER_SEQUENCES, Tree
from maskdecode.runtime.devices import mask_device, new_batch
from maskdecode.runtime.engine import HasEngine
from maskdecode.runtime.steering import Review
from maskdecode.spec.choice import as_choice
from maskdecode.spec.reply import Reply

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

    def __init__(
        self, guide: HasEngine, choice: Any, finish_within: int | None = None, watch: bool = False
    ) -> None:
        choices = choice if isinstance(choice, list | tuple) else [choice]
        if not choices:
            raise ChoiceError("The list of choices is empty: pass one choice, or one per prompt.")
        self._engine = engine = guide.engine
        self._choices = [as_choice(each) for each in choices]
        for each in set(self._choices):
            engine.start(each)  # fails now, not in the middle of `generate`
        needs_tree = watch or finish_within is not None
        self._tree = Tree(engine, self._choices, finish_within, watch) if needs_tree else None
        self._outputs = Outputs()
        self._warned = False
        self.reset()

    def reset(self) -> None:
        """Makes the next call a new prompt, whatever it looks like."""
        self._trail: Trail | None = None
        self._prompts = np.empty((0, 0), np.int64)
        self._undoable = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not (isinstance(input_ids, torch.Tensor) and isinstance(scores, torch.Tensor)):
            raise MaskError("A processor takes torch tensors. For arrays, use guide.batch or guide.matcher.")
        # transformers keeps `scores` for `output_logits` and for later drafts.
        masked = self._outputs.like(scores)
        try:
            self._step(input_ids, scores, masked)
        except BaseException:  # after an interrupt the rows may lag behind the trail
            self._trail = None
            raise
        if not self._warned and self._is_overruled():
            self._warned = True
            warnings.warn(_OVERRULED, MaskdecodeWarning, stacklevel=2)
        return masked

    def cut_short(self, sequences: Any) -> list[bool]:
        """For each sequence that the last `generate` returned, whether `finish_within` changed its turn."""
        rows = self._returned(sequences)
        return [self._tree is not None and self._tree.first_cut(*row) is not None for row in rows]

    def replies(self, sequences: Any) -> list[Reply]:
        """The turn of each sequence that the last `generate` returned, with `cut_short` set.

        With `watch=True`, `steering` and `steered` are set too.

        >>> import torch
        >>> processor, prompt = guide.processor(md.none(), watch=True), tokenizer.encode("Time?")
        >>> _ = processor(torch.tensor([prompt]), torch.zeros(1, guide.vocab_size))
        >>> processor.replies([prompt + tokenizer.encode(" Noon")])[0].steered
        []
        """
        return [self._reply(*row) for row in self._returned(sequences)]

    def _returned(self, sequences: Any) -> list[tuple[int, np.ndarray]]:
        """Each sequence, after the number of its choice."""
        try:
            ids = torch.as_tensor(getattr(sequences, "sequences", sequences))
        except (TypeError, ValueError, RuntimeError):
            raise MaskError(f"Pass the ids that `generate` returned, not {sequences!r:.60}.") from None
        if ids.ndim != 2:
            raise MaskError(f"Pass all that `generate` returned, not a tensor of shape {tuple(ids.shape)}.")
        return list(zip(self._groups(len(ids)), _on_host(ids), strict=True))

    def _reply(self, group: int, sequence: np.ndarray) -> Reply:
        choice, (prompt, output) = self._choices[group], np.split(sequence, [self._prompts.shape[1]])
        if not any(np.array_equal(prompt, known) for known in self._prompts):
            raise MaskError(OTHER_SEQUENCES)
        glances = self._tree.glances(group, sequence) if self._tree else []
        review = Review(self._engine, choice, prompt, output.tolist(), glances)
        stream = self._engine.stream(choice, after=prompt)
        stream.feed(review.legal_output)  # without the padding of a row that was stopped
        stream.finish()
        return review.annotate(stream.reply, self._tree.first_cut(group, sequence) if self._tree else None)

    def _step(self, input_ids: torch.Tensor, scores: torch.Tensor, masked: torch.Tensor) -> None:
        if self._trail and scores.device == self._device and (step := self._trail.follow(input_ids)):
            self._advance(*step, input_ids, scores, masked)
        else:
            _check_shapes(input_ids, scores)
            if not self._step_back(input_ids, scores, masked):
                self._start_over(_on_host(input_ids), scores, masked)
        if self._tree:
            self._tree.visit(scores, masked)

    def _remember(self, ids: np.ndarray) -> None:
        self._trail = Trail(ids, self._groups(len(ids)))
        self._recent: list[int] = ids[0, -WINDOW - DRAFT_HISTORY :].tolist()  # the end of the first row

    def _is_overruled(self) -> bool:
        return any(self._rows.overruled.tolist()) or bool(self._tree and self._tree.overruled)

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
        if self._tree:
            self._tree.advance(parents, tokens)
        self._recent.append(tokens[0])
        self._undoable = min(self._undoable + 1, self._history)

    def _step_back(self, input_ids: torch.Tensor, scores: torch.Tensor, masked: torch.Tensor) -> bool:
        """Serves a draft's jump: one row returns to where it has lately been, and adds a token."""
        if not self._trail or len(self._prompts) != 1 or len(input_ids) != 1 or scores.device != self._device:
            return False
        kept = input_ids.shape[1] - 1
        undone = self._trail.length - kept
        if not 0 < undone <= self._undoable:
            return False
        *window, token = input_ids[0, -WINDOW - 1 :].tolist()
        if window != self._recent[-WINDOW - undone : -undone]:
            return False
        retraced = token == self._recent[-undone]
        self._rows.rollback(undone)
        if self._tree:
            self._tree.rollback(undone)
        self._undoable -= undone
        del self._recent[-undone:]
        self._trail.rewind([*window, token], kept + 1)
        self._advance(None, [token], input_ids, scores, masked)
        # What replaces a rejected draft was chosen under the mask. Anything else is a new prompt.
        return retraced or (not self._rows.failed[0] and (not self._tree or self._tree.is_kept))

    def _start_over(self, ids: np.ndarray, scores: torch.Tensor, masked: torch.Tensor) -> None:
        """Builds every row anew: as the last prompts and a turn in progress, or else as new prompts."""
        prompts = self._prompts
        self.reset()
        groups = self._groups(len(ids))
        choices = [self._choices[group] for group in groups]
        self._device = scores.device
        self._history = DRAFT_HISTORY if len(ids) == 1 else 1
        where = mask_device(scores.device, self._engine)
        self._rows = new_batch(self._engine, choices, where, self._history)
        if not self._replay(prompts, ids, groups):
            prompts = ids.copy()  # the caller may write to its buffer
            self._check_prompts(prompts, groups)
            for row, prompt in enumerate(prompts):
                self._rows.reset(row, after=prompt)
            if self._tree:
                self._tree.start(groups, prompts)
        self._rows.step(scores, out=masked)
        self._prompts = prompts
        self._remember(ids)

    def _replay(self, prompts: np.ndarray, ids: np.ndarray, groups: list[int]) -> bool:
        """Whether `ids` are `prompts` and a valid, unfinished turn each. If so the rows now stand there."""
        length = prompts.shape[1]
        if ids.shape[1] <= length or not np.array_equal(ids[:, :length], prompts):
            return False
        for row, prompt in enumerate(prompts):
            self._rows.reset(row, after=prompt, output=ids[row, length:].tolist())
        if (self._rows.failed | self._rows.finished).any():
            return False
        return not self._tree or self._tree.resume(groups, ids)

    def _groups(self, rows: int) -> list[int]:
        """Which choice each row takes. Beams and `num_return_sequences` repeat prompts as A, A, B, B."""
        repeats, extra = divmod(rows, len(self._choices))
        if extra:
            raise self._miscount(rows)
        return [row // repeats for row in range(rows)]

    def _check_prompts(self, prompts: np.ndarray, groups: list[int]) -> None:
        if len(self._choices) > 1 and any(
            groups[row] == groups[row - 1] and not np.array_equal(prompts[row], prompts[row - 1])
            for row in range(1, len(groups))
        ):
            raise self._miscount(len(prompts))

    def _miscount(self, rows: int) -> ChoiceError:
        return ChoiceError(
            f"The processor has {len(self._choices)} choices, which do not match the prompts of these "
            f"{rows} rows: pass one choice, or one per prompt."
        )


def _on_host(ids: torch.Tensor) -> np.ndarray:
    return ids.to("cpu", torch.int64).numpy()


def _check_shapes(input_ids: torch.Tensor, scores: torch.Tensor) -> None:
    if input_ids.ndim != 2 or scores.ndim != 2 or not 0 < len(input_ids) == len(scores):
        raise MaskError(
            f"input_ids has shape {tuple(input_ids.shape)} and scores {tuple(scores.shape)}: "
            "pass (rows, length) and (rows, vocabulary), with at least one row."
        )
