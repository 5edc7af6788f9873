"""`maskdecode run --trace`: each token as it is chosen, and what the mask had to do with it."""

import sys

import numpy as np

from maskdecode.cli.terminal import one_line, paint
from maskdecode.guide import Guide
from maskdecode.parser.turns import open_turn
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.watch import read

_TOKEN_WIDTH = 24


class TokenPrinter:
    """Prints a line whenever the decoder calls it."""

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def begin(self, prompt: list[int]) -> None:
        """The heading of one attempt, and what `prompt` holds of its turn."""
        print(f"{'token':<{_TOKEN_WIDTH}} {'legal':>7}", file=sys.stderr)
        for token in open_turn(self._guide.engine.codec, prompt):
            self._line(token, "dim", "", "in the prompt")

    def __call__(self, cursor: Cursor) -> None:
        token, before = cursor.token, cursor.before
        assert before
        legal = f"{np.bitwise_count(before.bitmask().view(np.uint32)).sum():,}"
        (step,) = read([before.watched])
        if step and step.favourites:
            rival, chance = step.rivals[0]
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
