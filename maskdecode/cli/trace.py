"""`maskdecode run --trace`: each token as it is chosen, and what the mask had to do with it."""

import sys
from typing import TYPE_CHECKING, Any

import torch

from maskdecode.cli.terminal import one_line, paint
from maskdecode.text.turns import open_turn

if TYPE_CHECKING:
    from maskdecode.guide import Guide

_TOKEN_WIDTH = 24


class Trace:
    """For one sequence, both `generate`'s logits processor, in place of ours, and its streamer."""

    def __init__(self, guide: "Guide", processor: Any) -> None:
        self._guide, self._processor = guide, processor
        self._legal = 0
        self._blocked: tuple[int, float] | None = None  # the model's favourite token, and its probability

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masked = self._processor(input_ids, scores)
        is_legal, favourite = masked[0] > -torch.inf, int(scores[0].argmax())
        self._legal = int(is_legal.sum())
        self._blocked = None if is_legal[favourite] else (favourite, float(scores[0].softmax(0)[favourite]))
        return masked

    def put(self, ids: torch.Tensor) -> None:
        if not self._legal:  # the prompt comes first
            print(f"{'token':<{_TOKEN_WIDTH}} {'legal':>7}", file=sys.stderr)
            for token in open_turn(self._guide.engine.codec, ids[0]):
                self._line(token, "dim", "", "in the prompt")
        elif self._blocked:
            favourite, probability = self._blocked
            remark = f"blocked {self._quoted(favourite)} ({probability:.0%})"
            self._line(int(ids[0]), "red", f"{self._legal:,}", remark)
        else:
            self._line(int(ids[0]), "green", f"{self._legal:,}", "")

    def end(self) -> None:
        print(file=sys.stderr)

    def _line(self, token: int, colour: str, legal: str, remark: str) -> None:
        shown = paint(f"{self._quoted(token):<{_TOKEN_WIDTH}}", colour, sys.stderr)
        print(f"{shown} {legal:>7}  {remark}".rstrip(), file=sys.stderr, flush=True)

    def _quoted(self, token: int) -> str:
        spellings = self._guide.engine.codec.vocabulary.spellings
        if token >= len(spellings):
            return f"id {token}"
        return f"'{one_line(spellings[token].decode(errors='backslashreplace'))}'"
