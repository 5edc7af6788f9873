"""For hosts that show a sequence at each step, and do not say what has changed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import maskdecode as md


class Follower:
    """One turn behind `prompt`. A deep copy goes on by itself."""

    def __init__(self, guide: md.Guide, choice: Any, prompt: Sequence[int]) -> None:
        if not isinstance(guide, md.Guide):
            raise md.MaskdecodeError(
                f"A {type(guide).__name__} is not a guide. Pass maskdecode.compile(tools, tokenizer)."
            )
        self._matcher = guide.matcher(choice, after=prompt)
        self._output: list[int] = []
        self._vocab_size, self.prompt_length = guide.vocab_size, len(prompt)

    def require_width(self, width: int) -> None:
        if width < self._vocab_size:
            raise md.MaskError(
                f"The model has {width:,} tokens, but the guide has {self._vocab_size:,}. Use the model's "
                f"own tokenizer; if that has more tokens, compile with vocab_size={width}."
            )

    def bitmask(self, output: list[int], width: int) -> np.ndarray:
        """For `width` logits, the tokens that may follow `output`, which is the whole turn so far."""
        self.require_width(width)
        while self._output != output[: len(self._output)]:  # a draft was rejected
            self._matcher.rollback(1)
            self._output.pop()
        for token in output[len(self._output) :]:
            if not self._matcher.accept(token):
                raise md.MaskError(
                    f"Token {token} was chosen though masked. Let no later logits processor raise a masked "
                    "token, and check the model's logits for NaN."
                )
            self._output.append(token)
        bitmask = np.zeros((width + 31) // 32, np.int32)
        self._matcher.fill(bitmask[: (self._vocab_size + 31) // 32])
        return bitmask
