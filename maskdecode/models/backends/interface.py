"""All that the decoder knows of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol, TypeVar

from maskdecode.errors import MaskdecodeError
from maskdecode.runtime.cursor import Cursor

Item = TypeVar("Item")

Scores = Any
"""Rows of float32, one number for each token: a tensor or an array, as the backend likes."""

Choose = Callable[[Sequence[int], Scores, Cursor], int]
"""From the turn so far, the logits that follow it and the cursor that masks them, to the next token."""

# The decoder ends a turn itself, so it would pass over these in silence.
_SET_ELSEWHERE = {
    "max_new_tokens": "Pass max_new_tokens to each step, run or generate.",
    "max_length": "Pass max_new_tokens to each step, run or generate.",
    "max_time": "Pass max_new_tokens to each step, run or generate.",
    "eos_token_id": "Compile the guide with eos_token_ids.",
    "generation_config": "Pass its fields as keywords, or set model.generation_config.",
}


@dataclass(frozen=True)
class ModelFacts:
    """What a model says of itself."""

    name: str
    window: int | None
    known_ids: int  # how many ids it can read
    vocab_size: int  # the width of its logits
    end_ids: tuple[int, ...]  # beside its tokenizer's

    def compile_options(self, end_ids: Sequence[int]) -> dict[str, Any]:
        """The options for `compile` that a tokenizer, whose own ends are `end_ids`, does not tell."""
        ends = [end for end in (*end_ids, *self.end_ids) if 0 <= end < self.vocab_size]
        return {"vocab_size": self.vocab_size, "eos_token_ids": ends}


class Feeder(Protocol):
    """Feeds one sequence at a time to a model, each token once where its cache allows."""

    @property
    def ids(self) -> list[int]:
        """The current sequence, as far as it has been fed."""

    def room_for_draft(self, length: int) -> int:
        """How many tokens it can be fed behind a sequence of this length, and then take back."""

    def rewind(self, ids: Sequence[int]) -> int:
        """Make the longest cached start of `ids` the current sequence, and return how many tokens that is."""

    def keep(self, length: int) -> None:
        """Drop the current sequence's tokens from `length` on, or all of them if the cache cannot go back."""

    def feed(self, tokens: Sequence[int], last: int = 1) -> Scores:
        """Returns the logits that follow each of the `last` tokens."""


class Picker(Protocol):
    """A decoder's sampling settings and its random numbers."""

    def turn(self, prompt: Sequence[int], room: int, settings: Mapping[str, Any], seed: int | None) -> Choose:
        """Penalties, then the mask, then temperature and truncation. `settings` and `seed` hold one turn."""


@dataclass(frozen=True)
class Backend:
    facts: ModelFacts
    cached: Feeder
    sampling: Picker


def refuse_other_limits(settings: Mapping[str, Any]) -> None:
    for name, advice in _SET_ELSEWHERE.items():
        if name in settings:
            raise MaskdecodeError(f"{name} is no sampling setting. {advice}")


def newest_within(capacity: int, items: list[Item], size: Callable[[Item], int]) -> list[Item]:
    """As many of the last `items` as fit together."""
    totals = accumulate(map(size, reversed(items)))
    too_old = sum(total > capacity for total in totals)
    return items[too_old:]


def shared_length(a: Sequence[Item], b: Sequence[Item]) -> int:
    shortest = min(len(a), len(b))
    if a[:shortest] == b[:shortest]:
        return shortest
    return next(index for index in range(shortest) if a[index] != b[index])
