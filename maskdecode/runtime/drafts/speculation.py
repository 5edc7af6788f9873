"""The drafts of one turn, for a loop that checks them: it proposes one, and learns from how that went."""

import time
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.drafts.drafter import Draft, Drafter
from maskdecode.runtime.drafts.lengths import Lengths

RESTS_IN_PROSE = 3
"""Where prose gave no draft, this many passes go without a search for one."""

_lengths: WeakKeyDictionary[Any, Lengths] = WeakKeyDictionary()


def lengths_for(model: Any) -> Lengths:
    """What is learnt of a model outlasts any one decoder, or call of `generate`."""
    return _lengths.setdefault(model, Lengths())


class Speculation:
    """Each pass calls `propose`, `run` and `settle`, in that order."""

    def __init__(self, first: Cursor, prompt: Sequence[int], lengths: Lengths) -> None:
        rules = first.rules
        self._drafter = Drafter(rules.engine, rules.prefill, prompt[: len(prompt) - len(rules.prefill)])
        self._ends, self._lengths = rules.engine.codec.end_ids, lengths
        self._guess, self._length = Draft([], []), 0
        self._favourites: list[int] = []
        self._is_behind_prompt, self._rests = False, 0

    def propose(self, cursor: Cursor, output: Sequence[int], limit: int, *, behind_prompt: bool) -> list[int]:
        """The tokens to feed behind `output`. `behind_prompt`: the same pass reads more than one token."""
        self._guess, self._length, self._is_behind_prompt = Draft([], []), 0, behind_prompt
        self._rests -= 1
        if limit <= 0 or self._rests >= 0 or not cursor.is_legal:
            return []
        matcher = cursor.matcher()
        self._guess = tokens, bases = self._drafter.draft(matcher.position, output, limit)
        fed = len(tokens) - bool(tokens and tokens[-1] in self._ends)  # nothing is read behind an end token
        self._length = self._lengths.choose(bases[:fed], behind_prompt=behind_prompt)
        if not self._length and output and matcher.part in ("text", "thinking"):
            self._rests = RESTS_IN_PROSE
        return tokens[: self._length]

    def run(self, forward: Callable[[], Any]) -> Any:
        """Times `forward`, which gives a row of logits for each token of the draft and one more."""
        start = time.perf_counter()
        logits = forward()
        self._favourites = logits.argmax(-1).tolist()  # which also waits for a GPU
        if not self._is_behind_prompt:
            self._lengths.record_pass(self._length + 1, time.perf_counter() - start)
        return logits

    def settle(self, output: Sequence[int], count: int) -> None:
        """The pass added the last `count` tokens of `output`."""
        tokens, bases = self._guess
        if tokens:
            last_held = tokens[count - 1 : count] == [output[-1]]
            self._lengths.record_guesses(bases[:count], count - 1 + last_held)
            self._drafter.learn(output[:-count], tokens[: self._length], count - 1, self._favourites)
