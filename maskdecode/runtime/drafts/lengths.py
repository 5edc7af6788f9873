"""How much of a draft to check: what gives the most tokens for the time of a pass, on this machine."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul

WIDTHS = (1, 2, 4, 8, 16, 24, 32, 48, 64)
"""A pass over any number of tokens up to one of these is taken to cost the same."""

LONGEST_DRAFT = WIDTHS[-1] - 1

WORTH_A_PLACE_BEHIND_A_PROMPT = 0.1
"""A pass over a prompt is wide already, so a token more costs little. It is drafted if it is this likely."""

CHANCES = {
    "forced": 0.995,
    "inside a key": 0.99,
    "inside a name": 0.99,
    "long copy": 0.97,
    "required key": 0.96,
    "inside a value": 0.95,
    "twin key": 0.95,
    "glimpsed": 0.9,
    "value end": 0.9,
    "known rest": 0.9,
    "next item": 0.9,
    "last call": 0.9,
    "name": 0.8,
    "opening": 0.8,
    "no more keys": 0.8,
    "end": 0.8,
    "number": 0.8,
    "rest of word": 0.8,
    "copy": 0.75,
    "mentioned value": 0.7,
    "boolean": 0.7,
    "no more items": 0.65,
    "next call": 0.6,
    "sudden end": 0.6,
    "rest of clause": 0.6,
    "other key": 0.6,
    "twin value": 0.55,
    "optional key": 0.55,
    "phrase": 0.55,
    "prose copy": 0.35,
    "filler": 0.05,
}
"""How often a token on each basis is taken to hold, until a model has shown otherwise."""

_PRIOR_WEIGHT, _MEMORY = 8, 400
_OPTIMISM = 1.1  # an untimed width is taken to cost this much more than the last, so that it gets tried
_FADING = 0.998  # of an old time at each pass, so that one slow pass does not rule its width out for good


class Lengths:
    """Learns what passes cost, and how often each kind of guess holds. It serves one model."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}  # by width
        self._held: defaultdict[str, float] = defaultdict(float)
        self._tried: defaultdict[str, float] = defaultdict(float)

    def choose(self, bases: Sequence[str], *, behind_prompt: bool = False) -> int:
        """How many tokens to take of a draft whose tokens were guessed on these bases."""
        reached = list(accumulate(map(self._chance, bases), mul))
        if behind_prompt:
            return sum(chance >= WORTH_A_PLACE_BEHIND_A_PROMPT for chance in reached)
        gains = list(accumulate(reached, initial=1.0))
        lengths = {min(width - 1, len(bases)): cost for width, cost in reversed(self._costs().items())}
        return max(lengths, key=lambda length: (gains[length] / lengths[length], -length))

    def record_guesses(self, bases: Sequence[str], held: int) -> None:
        """The first `held` tokens were the model's own, and the next was not."""
        for position, basis in enumerate(bases[: held + 1]):
            fading = 1 - 1 / _MEMORY
            self._held[basis] = self._held[basis] * fading + (position < held)
            self._tried[basis] = self._tried[basis] * fading + 1

    def record_pass(self, tokens: int, seconds: float) -> None:
        width = next(width for width in WIDTHS if width >= tokens)
        for other in self._seconds.keys() - {width, 1}:
            self._seconds[other] *= _FADING
        earlier = self._seconds.get(width, seconds)
        # A pass may be slow by accident, and is never quick by accident.
        weight = 0.5 if seconds < earlier else 0.15
        self._seconds[width] = earlier + weight * (seconds - earlier)

    def _chance(self, basis: str) -> float:
        return (self._held[basis] + _PRIOR_WEIGHT * CHANCES[basis]) / (self._tried[basis] + _PRIOR_WEIGHT)

    def _costs(self) -> dict[int, float]:
        """A wider pass costs no less than a narrower one, and no more than in proportion."""
        timed = self._seconds
        narrowest = min(timed, default=1)
        costs = {1: timed.get(narrowest, 1.0) / _OPTIMISM ** WIDTHS.index(narrowest)}
        for narrower, width in pairwise(WIDTHS):
            least = costs[narrower]
            costs[width] = min(max(timed.get(width, least * _OPTIMISM), least), least * width / narrower)
        return costs
