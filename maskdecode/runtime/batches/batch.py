"""Many sequences that share a vocabulary, advanced and masked by one call. Subclasses keep the rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskdecode.errors import ChoiceError, MaskError
from maskdecode.parser.turns import open_turn
from maskdecode.runtime.engine import Engine, HasEngine, Start
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.watch import Watched, watch_on_device
from maskdecode.spec.checks import token_ids, whole_number
from maskdecode.spec.choice import as_choice, none
from maskdecode_kernels.machine.layout import Phase, Row, State, state_words

MAX_HISTORY = 4_096


class RowBinding(NamedTuple):
    """What a row follows. Holding it keeps alive the tables that the row's record points to."""

    engine: Engine
    start: Start


class Room(NamedTuple):
    """What each row of a batch has space for. Rows may follow different programs."""

    allowed_words: int
    frame_words: int

    @property
    def ring_start(self) -> int:
        return Row.SIZE + self.allowed_words

    @property
    def state_words(self) -> int:
        return state_words(self.frame_words)

    def widened(self, *starts: Start) -> Room:
        return Room(
            max(self.allowed_words, *(len(start.allowed) for start in starts)),
            max(self.frame_words, *(start.program.frame_words for start in starts)),
        )


class Batch(ABC):
    """Made by `Guide.batch`. One thread at a time may use it."""

    def __init__(self, engine: Engine, choices: Sequence[Any], history: int) -> None:
        """A subclass allocates its rows after this, and then calls `_reset_all`."""
        if not isinstance(choices, list | tuple) or not choices:
            raise ChoiceError("A batch takes a list with one choice for each row, such as [md.auto()] * 8.")
        self._engine = engine
        starts = [engine.start(as_choice(choice)) for choice in choices]
        self._bindings = [RowBinding(engine, start) for start in starts]
        self._leaving: list[RowBinding] = []  # those just replaced, whose tables a record may still point to
        self._history = _up_to("history", history, MAX_HISTORY)
        self._room = Room(0, 0).widened(engine.start(none()), *starts)

    def __len__(self) -> int:
        return len(self._bindings)

    @abstractmethod
    def step(self, logits: Any, tokens: Any = None, *, rows: Any = None, out: Any = None) -> None:
        """Advance each row by its token, and mask its `logits` in place, or into `out`.

        No `tokens`, or a token of -1, masks without advancing. An illegal token marks its row as failed.
        A failed or finished row ignores its tokens and may only end. `rows[i]` is the batch row that
        `logits[i]` belongs to, each at most once; where it is -1, `logits[i]` is left as it is.

        >>> batch, logits = guide.batch([md.required()]), np.zeros((1, guide.vocab_size), np.float32)
        >>> batch.step(logits)
        >>> batch.step(np.zeros_like(logits), logits.argmax(1))
        """

    def step_and_watch(self, logits: Any, tokens: Any, out: Any, rows: Any = None) -> Sequence[Watched]:
        """`step` into `out`, and what that removed from each row. It is for the library's own layers.

        None of the `rows` may be -1.
        """
        self.step(logits, tokens, rows=rows, out=out)
        return watch_on_device(logits, out)

    def reset(
        self,
        row: int,
        choice: Any = None,
        *,
        after: Any = None,
        output: Iterable[int] = (),
        guide: HasEngine | None = None,
    ) -> None:
        """Start a new turn in `row`, under its last choice unless one is given.

        `after` is the prompt, as in `Guide.matcher`, and `output` the tokens already written behind it. With
        `guide`, the row follows that one from now on. It may differ from the batch's in its tools alone.

        >>> guide.batch([md.none()] * 2).reset(1, md.required())
        """
        row, failed = _up_to("row", row, len(self) - 1), False
        engine, start = self._bindings[row]
        if guide is not None:
            engine = self._engine_of(guide)
        if choice is not None or guide is not None:
            start = engine.start(start.choice if choice is None else as_choice(choice))
        matcher = Matcher(engine, start, () if after is None else open_turn(engine.codec, after))
        for token in token_ids("`output`", output):
            if failed or matcher.finished:
                break
            failed = not (0 <= token < engine.vocab_size and matcher.accept(token))
        state = matcher.position.state
        if failed:
            state[State.PHASE] = Phase.FAILED
        if (room := self._room.widened(start)) != self._room:
            self._grow(room)
        self._leaving = [self._bindings[row]]
        self._bindings[row] = RowBinding(engine, start)
        self._write(row, start, state[: state[State.TOP]])

    def reorder(self, parents: Any) -> None:
        """Make each row `i` a copy of what row `parents[i]` is now, as beam search does.

        >>> guide.batch([md.none(), md.required()]).reorder([1, 1])
        """
        parents = self._one_for_each_row(parents, "parents", len(self) - 1)
        self._leaving, self._bindings = self._bindings, [self._bindings[parent] for parent in parents]
        self._reorder(parents)

    def rollback(self, counts: Any) -> None:
        """Undo the last `counts` tokens of every row, or `counts[i]` of row `i`. At most `history`.

        >>> guide.batch([md.none()] * 2, history=4).rollback([0, 0])
        """
        counts = [counts] * len(self) if np.ndim(counts) == 0 else counts
        self._rollback(self._one_for_each_row(counts, "counts", self._history))

    @property
    def finished(self) -> np.ndarray:
        """For each row, whether it has taken an end token."""
        return self._phases() == Phase.ENDED

    @property
    def failed(self) -> np.ndarray:
        """For each row, whether it was given an illegal token."""
        return self._phases() == Phase.FAILED

    @property
    @abstractmethod
    def overruled(self) -> np.ndarray:
        """For each row, whether since its reset all its legal scores were once -inf, and were set to zero.

        Steps in which the row had finished or failed do not count.
        """

    @abstractmethod
    def _write(self, row: int, start: Start, state: array) -> None:
        """Give `row` this choice and this state, with no history and no flag."""

    @abstractmethod
    def _grow(self, room: Room) -> None: ...

    @abstractmethod
    def _reorder(self, parents: list[int]) -> None: ...

    @abstractmethod
    def _rollback(self, counts: list[int]) -> None: ...

    @abstractmethod
    def _phases(self) -> np.ndarray: ...

    def _engine_of(self, guide: HasEngine) -> Engine:
        if not isinstance(getattr(guide, "engine", None), Engine):
            raise MaskError(f"`guide` takes what maskdecode.compile returns, not a {type(guide).__name__}.")
        if not guide.engine.reads_like(self._engine):
            raise MaskError(
                "The rows of a batch share one tokenizer object, a format, a vocab_size and end tokens. Make "
                "another batch for this guide."
            )
        return guide.engine

    def _reset_all(self) -> None:
        for row in range(len(self)):
            self.reset(row)

    def _checked_rows(self, given: Any, count: int) -> np.ndarray:
        rows = self._integers(given, count, "rows")
        used = rows[rows != -1]
        if len(np.unique(used)) < len(used) or ((used < 0) | (used >= len(self))).any():
            raise MaskError(f"`rows` takes -1, and rows from 0 to {len(self) - 1} at most once each.")
        return rows

    @staticmethod
    def _integers(given: Any, count: int, name: str) -> np.ndarray:
        try:
            numbers = np.array(given.tolist() if hasattr(given, "is_cpu") else given)
        except ValueError:  # ragged
            numbers = np.array(None)
        if numbers.shape == (count, 1):
            numbers = numbers[:, 0]
        if numbers.shape != (count,) or (count and numbers.dtype.kind not in "iu"):
            raise MaskError(
                f"`{name}` needs one integer for each of the {count} rows of logits, not {given!r:.80}."
            )
        return numbers.astype(np.int64, copy=False)

    def _one_for_each_row(self, given: Any, name: str, most: int) -> list[int]:
        numbers = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(numbers, Sequence) or len(numbers) != len(self):
            raise MaskError(f"`{name}` needs one number for each of the {len(self)} rows, not {given!r:.80}.")
        return [_up_to(name, number, most) for number in numbers]


def _up_to(name: str, value: Any, most: int) -> int:
    return whole_number(f"`{name}`", value, least=0, most=most, takes_bool=True, error=MaskError)
