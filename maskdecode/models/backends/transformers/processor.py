"""The logits processor for transformers' `generate`, and for hosts that borrow its interface."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from maskdecode.errors import ChoiceError, MaskdecodeWarning, MaskError
from maskdecode.models.backends.transformers.beam_tracker import WINDOW, BeamTracker
from maskdecode.models.backends.transformers.outputs import Outputs
from maskdecode.models.backends.transformers.pipelines import is_pipeline_output, pipeline_replies
from maskdecode.runtime.batches.devices import mask_device, new_batch
from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.token_budget import checked_budget
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.engine import HasEngine
from maskdecode.runtime.watch import Watched
from maskdecode.spec.choice import as_choice
from maskdecode.spec.reply import Reply

DRAFT_HISTORY = 64
"""How far a single row can step back at once. A longer draft is replayed from the prompt."""

REMEMBERED_PROMPTS = 256
"""A pipeline calls `generate` for each batch, and `replies` is asked for them all."""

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
        self, guide: HasEngine, choice: Any, finish_within: int | None = None, watch: bool = True
    ) -> None:
        choices = choice if isinstance(choice, list | tuple) else [choice]
        if not choices:
            raise ChoiceError("The list of choices is empty: pass one choice, or one per prompt.")
        self._engine = engine = guide.engine
        self._choices = [as_choice(each) for each in choices]
        for each in set(self._choices):
            engine.start(each)  # fails now, not in the middle of `generate`
        self._budget = None if finish_within is None else checked_budget(finish_within)
        budgeted = set(self._choices) if self._budget else ()
        self._routes = {choice: Routes(engine, engine.start(choice)) for choice in budgeted}
        self._watches = watch
        self._beginnings: dict[tuple[int, bytes], Cursor] = {}  # of the last `generate`, by group and prompt
        self._remembered: deque[Cursor] = deque(maxlen=REMEMBERED_PROMPTS)
        self._outputs = Outputs()
        self._warned = False
        self.reset()

    def reset(self) -> None:
        """Makes the next call a new prompt, whatever it looks like."""
        self._tracker: BeamTracker | None = None
        self._prompts = np.empty((0, 0), np.int64)
        self._undoable = 0
        self._ended: set[int] = set()  # rows
        self._cursors: list[Cursor] = []  # for each row, unless there is neither a budget nor a watch

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not (isinstance(input_ids, torch.Tensor) and isinstance(scores, torch.Tensor)):
            raise MaskError("A processor takes torch tensors. For arrays, use guide.batch or guide.matcher.")
        # transformers keeps `scores` for `output_logits` and for later drafts.
        masked = self._outputs.like(scores)
        try:
            was_banned = self._step(input_ids, scores, masked)
        except BaseException:  # after an interrupt the rows may lag behind the tracker
            self._tracker = None
            raise
        if not self._warned and (was_banned or any(self._rows.overruled.tolist())):
            self._warned = True
            warnings.warn(_OVERRULED, MaskdecodeWarning, stacklevel=2)
        return masked

    def cut_short(self, sequences: Any) -> list[bool]:
        """For each sequence that the last `generate` returned, whether `finish_within` changed its turn."""
        if self._budget is None:
            return [False] * len(_as_ids(sequences))
        return [turn.first_cut is not None for turn in self._returned(sequences)]

    def replies(self, sequences: Any) -> list[Reply]:
        """The turn of each sequence that the last `generate`, or a `pipeline`, returned.

        A call that the mask overruled is in `refused`. With `watch=False` none is known to be.

        >>> import torch
        >>> processor, prompt = guide.processor(md.none()), tokenizer.encode("Time?")
        >>> _ = processor(torch.tensor([prompt]), torch.zeros(1, guide.vocab_size))
        >>> processor.replies([prompt + tokenizer.encode(" Noon")])[0].steered
        []
        """
        if is_pipeline_output(sequences):
            return pipeline_replies(sequences, list(self._remembered))
        return [turn.verdict().with_refusals() for turn in self._returned(sequences)]

    def first_cursor(self, ids: list[int]) -> Cursor:
        """For `speculate`, which drafts before there are scores. It changes nothing here."""
        return Cursor.begin(self._engine, self._choices[0], ids)

    def cursor_behind(self, token: int) -> Cursor | None:
        """For `speculate`: with what the scores have decided. None if they decide nothing."""
        return self._cursors[0].after(token) if self._cursors else None

    def _returned(self, sequences: Any) -> list[Cursor]:
        """The end of each sequence's turn."""
        ids = _as_ids(sequences)
        rows, length = zip(self._groups(len(ids)), _on_host(ids), strict=True), self._prompts.shape[1]
        return [self._beginning(group, row).end_of(row[length:].tolist()) for group, row in rows]

    def _beginning(self, group: int, sequence: np.ndarray, length: int | None = None) -> Cursor:
        prompt = sequence[: self._prompts.shape[1] if length is None else length]
        if (cursor := self._beginnings.get((group, prompt.tobytes()))) is None:
            raise MaskError("Pass all the sequences that the last `generate` returned, with their prompts.")
        return cursor

    def _step(self, input_ids: torch.Tensor, scores: torch.Tensor, masked: torch.Tensor) -> bool:
        """Returns whether another processor had banned all that fits some row's budget."""
        if self._tracker and scores.device == self._device and (step := self._tracker.follow(input_ids)):
            self._advance(*step, input_ids, scores, masked)
        else:
            _check_shapes(input_ids, scores)
            if not self._step_back(input_ids, scores, masked):
                self._start_over(_on_host(input_ids), scores, masked)
        was_banned = False
        for row, cursor in enumerate(self._cursors):
            was_banned |= cursor.observe(self._watched[row], scores, masked, row)
        return was_banned

    def _mask(self, scores: torch.Tensor, tokens: Any, masked: torch.Tensor) -> None:
        self._watched: Sequence[Watched | None] = [None] * len(self._cursors)
        if self._watches:
            self._watched = self._rows.step_and_watch(scores, tokens, masked)
        else:
            self._rows.step(scores, tokens, out=masked)

    def _remember(self, ids: np.ndarray) -> None:
        self._tracker = BeamTracker(ids, self._groups(len(ids)))
        self._recent: list[int] = ids[0, -WINDOW - DRAFT_HISTORY :].tolist()  # the end of the first row

    def _is_within_budget(self) -> bool:
        return not self._budget or all(cursor.is_legal for cursor in self._cursors)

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
        self._mask(scores, tokens if scores.is_cpu else input_ids[:, -1], masked)
        if self._cursors:
            cursors = [self._cursors[parent] for parent in parents] if parents else self._cursors
            self._cursors = list(map(Cursor.after, cursors, tokens))
        self._keep_padding(parents, tokens, scores, masked)
        self._recent.append(tokens[0])
        self._undoable = min(self._undoable + 1, self._history)

    def _keep_padding(
        self, parents: list[int] | None, tokens: list[int], scores: torch.Tensor, masked: torch.Tensor
    ) -> None:
        """`generate` pads a row that has ended, and `compute_transition_scores` reads that token's score."""
        codec = self._engine.codec
        padding = codec.vocabulary.pad_id
        if len(tokens) == 1 or padding is None or padding in codec.end_ids or padding >= scores.shape[1]:
            return
        rows = enumerate(zip(parents or range(len(tokens)), tokens, strict=True))
        self._ended = {
            row for row, (parent, token) in rows if parent in self._ended or token in codec.end_ids
        }
        if self._ended:
            ended = sorted(self._ended)
            masked[ended, padding] = scores[ended, padding]

    def _step_back(self, input_ids: torch.Tensor, scores: torch.Tensor, masked: torch.Tensor) -> bool:
        """Serves a draft's jump: one row returns to where it has lately been, and adds a token."""
        if (
            not self._tracker
            or len(self._prompts) != 1
            or len(input_ids) != 1
            or scores.device != self._device
        ):
            return False
        kept = input_ids.shape[1] - 1
        undone = self._tracker.length - kept
        if not 0 < undone <= self._undoable:
            return False
        *window, token = input_ids[0, -WINDOW - 1 :].tolist()
        if window != self._recent[-WINDOW - undone : -undone]:
            return False
        retraced = token == self._recent[-undone]
        self._rows.rollback(undone)
        for _ in range(undone):
            self._cursors = [cursor.before or cursor for cursor in self._cursors]
        self._undoable -= undone
        del self._recent[-undone:]
        self._tracker.rewind([*window, token], kept + 1)
        self._advance(None, [token], input_ids, scores, masked)
        # What replaces a rejected draft was chosen under the mask. Anything else is a new prompt.
        return retraced or (not self._rows.failed[0] and self._is_within_budget())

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
            self._begin(prompts, groups)
        if not (self._watches or self._budget):
            self._cursors = []
        self._mask(scores, None, masked)
        self._prompts = prompts
        self._remember(ids)

    def _begin(self, prompts: np.ndarray, groups: list[int]) -> None:
        self._beginnings, self._cursors = {}, []
        for group, prompt in zip(groups, prompts, strict=True):
            if (key := (group, prompt.tobytes())) not in self._beginnings:
                choice = self._choices[group]
                self._beginnings[key] = Cursor.begin(
                    self._engine,
                    choice,
                    prompt,
                    budget=self._budget,
                    watch=self._watches,
                    routes=self._routes.get(choice),
                )
            self._cursors.append(self._beginnings[key])
        self._remembered += self._beginnings.values()

    def _replay(self, prompts: np.ndarray, ids: np.ndarray, groups: list[int]) -> bool:
        """Whether `ids` are `prompts` and a valid, unfinished turn each. If so the rows now stand there."""
        length = prompts.shape[1]
        if ids.shape[1] <= length or not np.array_equal(ids[:, :length], prompts):
            return False
        for row, prompt in enumerate(prompts):
            self._rows.reset(row, after=prompt, output=ids[row, length:].tolist())
        if (self._rows.failed | self._rows.finished).any():
            return False
        for group, row in zip(groups, ids, strict=True):
            *seen, latest = row[length:].tolist()
            cursor = self._beginning(group, row, length).follow(seen)
            if self._budget and not cursor.was_scored:  # a longer prefill gets a budget of its own
                return False
            self._cursors.append(cursor.after(latest))
        return self._is_within_budget()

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


def _as_ids(sequences: Any) -> torch.Tensor:
    try:
        ids = torch.as_tensor(getattr(sequences, "sequences", sequences))
    except (TypeError, ValueError, RuntimeError):
        raise MaskError(f"Pass the ids that `generate` returned, not {sequences!r:.60}.") from None
    if ids.ndim != 2:
        raise MaskError(f"Pass all that `generate` returned, not a tensor of shape {tuple(ids.shape)}.")
    return ids


def _on_host(ids: torch.Tensor) -> np.ndarray:
    return ids.to("cpu", torch.int64).numpy()


def _check_shapes(input_ids: torch.Tensor, scores: torch.Tensor) -> None:
    if input_ids.ndim != 2 or scores.ndim != 2 or not 0 < len(input_ids) == len(scores):
        raise MaskError(
            f"input_ids has shape {tuple(input_ids.shape)} and scores {tuple(scores.shape)}: "
            "pass (rows, length) and (rows, vocabulary), with at least one row."
        )
