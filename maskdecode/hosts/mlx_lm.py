"""A logits processor for mlx-lm."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "mlx_lm", extra="mlx-lm")

from collections.abc import Iterable, Sequence

import mlx.core as mx
import numpy as np

import maskdecode as md
from maskdecode.guide import require_guide
from maskdecode.runtime.cursor import Cursor
from maskdecode.spec.checks import token_ids
from maskdecode.spec.choice import ChoiceLike

__all__ = ["MaskProcessor"]


class MaskProcessor:
    """Masks the turn that follows the ids `prompt`. Put it last in `logits_processors`.

    `finish_within` and `watch` are those of `guide.processor`.

        processor = MaskProcessor(guide, choice, prompt)
        steps = generate_step(mx.array(prompt), model, logits_processors=[processor])
    """

    def __init__(
        self,
        guide: md.Guide,
        choice: ChoiceLike,
        prompt: Sequence[int],
        *,
        finish_within: int | None = None,
        watch: bool = True,
    ) -> None:
        engine, self._prompt = require_guide(guide).engine, token_ids("A prompt", prompt)
        self._first = Cursor.begin(
            engine, md.as_choice(choice), self._prompt, budget=finish_within, watch=watch
        )
        self._shown: list[int] = []  # with a prompt cache or a draft model, only the prompt's end

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        ids = np.array(tokens).tolist()
        shown = self._shown or self._prompt[-len(ids) :]
        if ids[: len(shown)] != shown or (not self._shown and ids != shown):
            raise md.MaskError(
                "This processor was made for another prompt. Make one for each sequence, and give mlx-lm "
                "the same ids, not a text."
            )
        self._shown = shown
        cursor = self._first.accept(ids[len(shown) :])
        masked = cursor.mask(np.array(logits.astype(mx.float32)).reshape(1, -1))
        return mx.array(masked).astype(logits.dtype).reshape(logits.shape)

    def replies(self, sequences: Iterable[Sequence[int]]) -> list[md.Reply]:
        """The turn of each sequence, with or without the prompt. An overruled call is in `refused`.

        (reply,) = processor.replies([[step.token for step in steps]])
        """
        replies, length = [], len(self._prompt)
        for sequence in sequences:
            ids = token_ids("Each sequence", sequence)
            output = ids[length:] if ids[:length] == self._prompt else ids
            replies.append(self._first.end_of(output).verdict().with_refusals())
        return replies
