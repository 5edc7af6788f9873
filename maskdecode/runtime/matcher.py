"""One sequence under the mask, token by token."""

from __future__ import annotations

import codecs
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from maskdecode.errors import ChoiceError, MaskdecodeError, MaskError
from maskdecode.parser.trace import PARTS, Part
from maskdecode.runtime.budget.stepper import MOST_FORCED_BYTES
from maskdecode.runtime.drafts.drafter import Drafter
from maskdecode.runtime.engine import Engine, Start
from maskdecode.runtime.scores import type_name
from maskdecode.spec.checks import token_id, token_ids, whole_number
from maskdecode_kernels.build.jit import unchecked
from maskdecode_kernels.cpu.kernels import Verdict, accept, address_of_row, fill, forced_bytes
from maskdecode_kernels.cpu.spans import part_of
from maskdecode_kernels.machine.layout import Markup, Phase, State
from maskdecode_kernels.machine.machine import enter_markup

CHECKPOINT_GAP = 32
"""A rollback replays tokens from a saved state, and saves one this often for the rollbacks to come."""

_NO_ROW = object()
_ACCEPTED, _REFUSED = Verdict.ACCEPTED, Verdict.REFUSED


class Matcher:
    """Made by `Guide.matcher`. One thread at a time may use it."""

    __slots__ = (
        "_accept",
        "_checkpoints",
        "_fill",
        "_prefill",
        "_row",
        "_row_address",
        "_start",
        "_state",
        "_tokens",
        "engine",
    )

    def __init__(self, engine: Engine, start: Start, prefill: Sequence[int] = ()) -> None:
        self.engine, self._start = engine, start
        self._state = start.state[:]
        addresses = engine.addresses(start, self._state)
        self._fill = partial(unchecked(fill), *addresses)
        self._accept = partial(unchecked(accept), *addresses)
        self._row: object = _NO_ROW  # the last one filled: while it is held, its address stays good
        self._row_address = 0
        self._prefill, self._tokens = prefill, array("i")
        if prefill:
            self._read_prefill(prefill)
        self._checkpoints = [self._state[: self._state[State.TOP]]]

    def fill(self, row: Any) -> None:
        """Write which tokens are legal now: token `t` is bit `t % 32` of the int32 `row[t // 32]`.

        >>> row = np.empty((guide.vocab_size + 31) // 32, np.int32)
        >>> guide.matcher(md.required()).fill(row)
        """
        if row is self._row or self._hold(row):
            self._fill(self._row_address)
        else:
            self._fill_unusual(row)

    def accept(self, token: int) -> bool:
        """Advance by `token` if it is legal. If it is not, nothing changes.

        >>> guide.matcher(md.none()).accept(guide.eos_token_ids[0])
        True
        """
        if type(token) is not int or not 0 <= token < 0x7FFFFFFF:
            token = token_id(token, self.engine.vocab_size)
        try:
            verdict = self._accept(token)
            if verdict == _ACCEPTED:
                self._tokens.append(token)
                return True
        except BaseException:  # an interrupt may have come between the state and its history
            self._replay()
            raise
        if verdict != _REFUSED:
            token_id(token, self.engine.vocab_size)
        return False

    @property
    def finished(self) -> bool:
        """Whether an end token has been accepted. From then on only end tokens are legal."""
        return self._state[State.PHASE] == Phase.ENDED

    @property
    def part(self) -> Part:
        """What the next byte belongs to."""
        return PARTS[part_of(self._start.program.tables, self._state)]

    @property
    def position(self) -> Start:
        """Where it stands now. Like `engine`, this is for the library's own layers."""
        return self._start._replace(state=self._state[:])

    def forced(self) -> list[int]:
        """The tokens that must come next, as the model's template and tokenizer spell them. Accepts none.

        Trailing tokens are held back if the model might rather write a longer token in their place.

        >>> tokenizer.decode(guide.matcher(md.required(max_thinking=0)).forced())[:11]
        '<tool_call>'
        """
        buffer = np.empty(MOST_FORCED_BYTES, np.uint8)
        ahead = buffer[: forced_bytes(*self.engine.addresses(self._start, self._state), buffer)].tobytes()
        if not ahead or 0x80 <= ahead[0] < 0xC0:  # within a character there is no text to tokenize
            return []
        vocabulary, trial = self.engine.codec.vocabulary, self._copy()
        settled = ahead[: self._settled_length(ahead)]
        for token in vocabulary.encode(codecs.utf_8_decode(ahead)[0], self.engine.codec.tags):
            spelling = vocabulary.spellings[token]
            # No token starts inside a marker, so a marker that is begun is settled.
            is_settled = settled.startswith(spelling) or (settled and token in vocabulary.marker_ids.values())
            if token >= self.engine.vocab_size or not is_settled or not trial.accept(token):
                break
            settled = settled[len(spelling) :]
        return trial._tokens.tolist()

    def draft(self, limit: int, *, context: Sequence[int] = ()) -> list[int]:
        """At most `limit` tokens that are likely to come next. All are legal, and it accepts none.

        `context` is the prompt's ids, with or without the turn so far. Names and values are guessed from it.

        >>> tokenizer.decode(guide.matcher(md.required(max_calls=1)).draft(64))
        '<tool_call>\\n{"name": "get_time", "arguments": {}}\\n</tool_call><|im_end|>'
        """
        limit, before = whole_number("limit", limit, least=0), token_ids("`context`", context)
        output = self._tokens.tolist()
        for own in (output, list(self._prefill)):
            if own and before[-len(own) :] == own:
                del before[-len(own) :]
        return Drafter(self.engine, self._prefill, before).draft(self.position, output, limit).tokens

    def rollback(self, count: int) -> None:
        """Undo the last `count` accepted tokens.

        >>> matcher = guide.matcher(md.none())
        >>> _ = matcher.accept(guide.eos_token_ids[0])
        >>> matcher.rollback(1)
        >>> matcher.finished
        False
        """
        accepted = len(self._tokens)
        try:
            kept = accepted - whole_number("count", count, least=0, most=accepted, takes_bool=True)
        except MaskdecodeError:
            raise MaskError(
                f"Cannot roll back {count!r} tokens: this matcher has accepted {accepted}."
            ) from None
        try:
            del self._tokens[kept:]
            self._replay()
        except BaseException:
            self._replay()
            raise

    def fork(self) -> Matcher:
        """An independent matcher in the same state, with the same tokens to roll back.

        >>> beams = [guide.matcher().fork() for _ in range(4)]
        """
        fork = self._copy()
        fork._prefill = self._prefill
        fork._tokens, fork._checkpoints = self._tokens[:], self._checkpoints[:]
        return fork

    __copy__ = fork

    def __deepcopy__(self, memo: Any) -> Matcher:
        return self.fork()

    def __reduce__(self) -> Any:
        raise TypeError("A matcher cannot be pickled. Store its choice and tokens, and accept them again.")

    def _replay(self) -> None:
        """Bring the state to where the tokens lead."""
        checkpoints, state = self._checkpoints, self._state
        del checkpoints[len(self._tokens) // CHECKPOINT_GAP + 1 :]
        state[: len(checkpoints[-1])] = checkpoints[-1]  # in place: the kernels know its address
        for position in range((len(checkpoints) - 1) * CHECKPOINT_GAP, len(self._tokens)):
            self._accept(self._tokens[position])
            if (position + 1) % CHECKPOINT_GAP == 0:
                checkpoints.append(state[: state[State.TOP]])

    def _settled_length(self, ahead: bytes) -> int:
        """Where the first legal token begins that runs past the end of the forced bytes."""
        index, trial = self.engine.index, self._copy()
        row = np.empty(self.engine.mask_words, np.int32)
        for offset, byte in enumerate(ahead):
            if len(longer := index.longer_than(ahead[offset:])):
                trial.fill(row)
                if (row[longer >> 5] >> (longer & 31) & 1).any():
                    return offset
            if byte not in index.byte_tokens or not trial.accept(index.byte_tokens[byte]):
                return offset
        return len(ahead)

    def _copy(self) -> Matcher:
        return Matcher(self.engine, self.position)

    def _read_prefill(self, prefill: Sequence[int]) -> None:
        """What the prompt has written is no thinking of the model's, so the budget starts after it."""
        state, tables = self._state, self._start.program.tables
        budget, state[State.THINKING_LEFT] = state[State.THINKING_LEFT], -1
        enter_markup(tables.data, state, self._start.thinking_node)
        for position, token in enumerate(prefill):
            if self._accept(token_id(token, self.engine.vocab_size)) != _ACCEPTED:
                written = self.engine.codec.vocabulary.spell(prefill[: position + 1])
                raise ChoiceError(
                    f"The prompt's open turn has {written[-80:].decode(errors='replace')!r}, which "
                    f"{self._start.choice!r} does not allow. Build the prompt with the same choice."
                )
        state[State.THINKING_LEFT] = budget
        if budget == 0 and self.part == "thinking":
            state[State.NODE] = tables[state[State.NODE] + Markup.HURRIED]

    def _hold(self, row: Any) -> bool:
        """Whether the kernel can write straight into `row`."""
        try:
            items = row if type(row) is np.ndarray else row.numpy()
            address = address_of_row(items, self.engine.mask_words)
        except (TypeError, AttributeError, RuntimeError):
            return False
        if address:
            self._row, self._row_address = items, address
        return address != 0

    def _fill_unusual(self, row: Any) -> None:
        """A row that is strided or on a GPU gets a copy. Anything else is wrong."""
        mask = np.empty(self.engine.mask_words, np.int32)
        shape, is_array = tuple(getattr(row, "shape", ())), isinstance(row, np.ndarray)
        if shape != mask.shape or type_name(row) != "int32" or (is_array and not row.flags.writeable):
            given = f"{type_name(row)} of shape {shape}" if shape else type_name(row)
            raise MaskError(
                f"A mask row is a writable int32 array or tensor of shape {mask.shape}, for "
                f"{self.engine.vocab_size:,} tokens, not {given}. If the model's logits are wider than the "
                "tokenizer, compile with vocab_size=."
            )
        self._fill(mask.ctypes.data)
        row[:] = mask if is_array else row.new_tensor(mask)
