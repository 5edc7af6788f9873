"""Many greedy decodes of one prompt for little more than the price of one. Never used for timing.

The methods under test mostly write the same tokens. So logits are remembered by the ids that led to them,
and each pass also covers a guess at what follows, which costs a CPU little. A wrong guess is never read.
"""

import json
from collections.abc import Sequence
from typing import Any

import torch

from bench.agent.bfcl import CLOSING, OPENING, Question, example_of
from bench.agent.lockstep import Lane
from maskdecode.agent import Decoder

_GUESSES = {40: 8, 12: 6, 5: 4, 2: 2}  # how many tokens a guess goes by, and how many it then ventures


class MemoModel:
    """Stands in for a decoder's `CachedModel`."""

    def __init__(self, model: Any, lane: Lane) -> None:
        self.model, self.ids = model, list[int]()
        self._real = lane
        self._known: dict[tuple[int, ...], torch.Tensor] = {}
        self._followers: dict[tuple[int, ...], list[int]] = {}

    def decoder(self, guide: Any) -> Decoder:
        """The library's decoder, running on these logits."""
        decoder: Any = Decoder(self.model, guide, do_sample=False)
        decoder._cached = self
        return decoder

    def learn(self, ids: list[int]) -> None:
        """Let later guesses continue as `ids` did."""
        for size, length in _GUESSES.items():
            for end in range(size, len(ids)):
                self._followers[tuple(ids[end - size : end])] = ids[end : end + length]

    def expect(self, question: Question, tokenizer: Any) -> None:
        """Guess that the model will write the right calls. That only saves passes."""
        calls = [{"name": call.name, "arguments": example_of(call.arguments)} for call in question.calls]
        text = "\n".join(f"{OPENING}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSING}" for call in calls)
        header = tokenizer.apply_chat_template(question.messages, add_generation_prompt=True, tokenize=False)
        self.learn(tokenizer.encode(header + text, add_special_tokens=False))

    def room_for_draft(self, length: int) -> int:
        return 0  # it guesses by itself

    def keep(self, length: int) -> None:
        del self.ids[length:]

    def rewind(self, ids: Sequence[int]) -> int:
        self.ids = list(ids)
        return len(self.ids)

    def feed(self, tokens: Sequence[int], last: int = 1) -> torch.Tensor:
        self.ids += tokens
        ids = self.ids
        keys = [tuple(ids[:end]) for end in range(len(ids) - last + 1, len(ids) + 1)]
        if first := next((len(key) for key in keys if key not in self._known), None):
            guesses = (self._followers.get(tuple(ids[-size:])) for size in _GUESSES)
            guessed = ids + next(filter(None, guesses), [])
            seen = self._real.rewind(ids[: first - 1])
            for end, row in enumerate(self._real.feed(guessed[seen:], len(guessed) - first + 1), first):
                self._known.setdefault(tuple(guessed[:end]), row.clone())
        return torch.stack([self._known[key] for key in keys])
