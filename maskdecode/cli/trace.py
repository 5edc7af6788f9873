"""`maskdecode run --trace`: each token as it is chosen, and what the mask had to do with it."""

import sys

import numpy as np

from maskdecode.cli.terminal import one_line, paint
from maskdecode.guide import Guide
from maskdecode.runtime.steering import Glance
from maskdecode.text.turns import open_turn

_TOKEN_WIDTH = 24


class Trace:
    """Prints what `prompt` holds of the turn, and then a line whenever the decoder calls it."""

    def __init__(self, guide: Guide, prompt: list[int]) -> None:
        self._guide = guide
        print(f"{'token':<{_TOKEN_WIDTH}} {'legal':>7}", file=sys.stderr)
        for token in open_turn(guide.engine.codec, prompt):
            self._line(token, "dim", "", "in the prompt")

    def __call__(self, token: int, bitmask: np.ndarray, glance: Glance) -> None:
        legal = f"{np.bitwise_count(bitmask.view(np.uint32)).sum():,}"
        rival, chance = glance.rivals[0] if glance.rivals else (token, 0)
        if chance > glance.best_legal:
            self._line(token, "red", legal, f"blocked {self._quoted(rival)} ({chance:.0%})")
        else:
            self._line(token, "green", legal, "")

    def _line(self, token: int, colour: str, legal: str, remark: str) -> None:
        shown = paint(f"{self._quoted(token):<{_TOKEN_WIDTH}}", colour, sys.stderr)
        print(f"{shown} {legal:>7}  {remark}".rstrip(), file=sys.stderr, flush=True)

    def _quoted(self, token: int) -> str:
        spellings = self._guide.engine.codec.vocabulary.spellings
        if token >= len(spellings):
            return f"id {token}"
        return f"'{one_line(spellings[token].decode(errors='backslashreplace'))}'"
