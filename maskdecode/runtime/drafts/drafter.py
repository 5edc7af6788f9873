"""From a turn so far to the tokens that are likely to follow."""

from collections.abc import Sequence
from typing import NamedTuple

from maskdecode.runtime.budget.stepper import Snapshot, Stepper, snapshot_of
from maskdecode.runtime.drafts.evidence import Evidence
from maskdecode.runtime.drafts.lengths import CHANCES
from maskdecode.runtime.drafts.writer import Writer
from maskdecode.runtime.engine import Engine, Start
from maskdecode.runtime.reports.token_trace import TokenTrace

_BYTES_A_TOKEN = 6
_GLIMPSE_TOKENS = 3


class DraftTokens(NamedTuple):
    tokens: list[int]
    bases: list[str]  # for each token, the least sure guess in it


class Drafter:
    """For one turn. `context` is the ids before it, and `prefill` what a prompt holds of it."""

    def __init__(self, engine: Engine, prefill: Sequence[int], context: Sequence[int]) -> None:
        self._engine, self._prefill = engine, prefill
        self._evidence = Evidence(engine.codec, context)
        self._stepper: Stepper | None = None
        self._glimpses: dict[tuple[int, ...], int] = {}  # by the tokens before each

    def draft(self, position: Start, output: Sequence[int], limit: int) -> DraftTokens:
        """At most `limit` legal tokens. `position` is where a matcher stands behind `output`."""
        if self._stepper is None or self._stepper.start.allowed is not position.allowed:
            self._stepper = Stepper(self._engine, position)
        stepper, turn = self._stepper, [*self._prefill, *output]
        draft, state = DraftTokens([], []), snapshot_of(position.state)
        is_whole = False
        while not is_whole:
            planned = self._plan(stepper, state, turn + draft.tokens, limit - len(draft.tokens))
            state, is_whole = self._extend(stepper, state, draft, planned, turn)
        return draft

    def learn(
        self, output: Sequence[int], draft: Sequence[int], held: int, favourites: Sequence[int]
    ) -> None:
        """Takes the model's favourite behind each token of a draft, of which the first `held` were its own.

        Behind a wrong value it still shows the next key, or how the next value begins.
        """
        turn = [*output, *draft]
        glimpses: dict[tuple[int, ...], int] = {}
        for position in range(held + 1, len(draft) + 1):
            glimpses.setdefault(_last_tokens(turn[: len(output) + position]), favourites[position])
        for position in range(held + 1):
            self._glimpses.pop(_last_tokens(turn[: len(output) + position]), None)
        self._glimpses |= glimpses

    def _extend(
        self, stepper: Stepper, state: Snapshot, draft: DraftTokens, planned: DraftTokens, turn: list[int]
    ) -> tuple[Snapshot, bool]:
        """Adds the plan to `draft`, up to a glimpse that differs from it. Returns whether there was none."""
        for token, basis in zip(*planned, strict=True):
            before = _last_tokens(turn[-_GLIMPSE_TOKENS:] + draft.tokens[-_GLIMPSE_TOKENS:])
            # A long text has the same few tokens in many places, so its source is the better guide.
            glimpsed = None if basis == "long copy" else self._glimpses.get(before)
            is_glimpsed = glimpsed is not None and stepper.after_token(state, glimpsed) is not None
            chosen = glimpsed if is_glimpsed and glimpsed is not None else token
            if (onward := stepper.after_token(state, chosen)) is None:
                break
            state = onward
            draft.tokens.append(chosen)
            draft.bases.append("glimpsed" if is_glimpsed and CHANCES[basis] < CHANCES["glimpsed"] else basis)
            if chosen in self._engine.codec.end_ids:
                break
            if chosen != token:
                return state, False
        return state, True

    def _plan(self, stepper: Stepper, state: Snapshot, turn: list[int], limit: int) -> DraftTokens:
        codec = self._engine.codec
        if limit <= 0 or (turn and turn[-1] in codec.end_ids):
            return DraftTokens([], [])
        trace = TokenTrace(self._engine, stepper.start.choice, turn)
        writer = Writer(stepper, state, trace, self._evidence, limit * _BYTES_A_TOKEN)
        text = writer.write()
        if text and text[0] & 0xC0 == 0x80:  # within a character there is no text to tokenize
            return DraftTokens([], [])
        tokens, bases, offset = codec.vocabulary.encode(text.decode(errors="ignore"), codec.tags), [], 0
        for token in tokens[:limit]:
            length = len(codec.vocabulary.spellings[token])
            bases.append(
                min(writer.bases[offset : offset + length], key=CHANCES.__getitem__, default="filler")
            )
            offset += length
        if writer.ends_turn:
            tokens, bases = [*tokens, codec.end_ids[0]], [*bases, "end"]
        return DraftTokens(tokens[:limit], bases[:limit])


def _last_tokens(tokens: Sequence[int]) -> tuple[int, ...]:
    return tuple(tokens[-_GLIMPSE_TOKENS:])
