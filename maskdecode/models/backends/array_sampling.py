"""Choosing a token from an array of logits. The settings are named and meant as in transformers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

import numpy as np

from maskdecode.errors import MaskdecodeError, MaskError
from maskdecode.models.backends.interface import Choose, refuse_other_limits
from maskdecode.runtime.cursor import Cursor
from maskdecode.spec.checks import whole_number

_ASK_FOR_A_DRAW = {"temperature", "top_k", "top_p", "min_p"}
_MOST = {"temperature": math.inf, "top_p": 1, "min_p": 1, "repetition_penalty": math.inf}


@dataclass(frozen=True)
class Dials:
    """The settings of one turn, checked."""

    do_sample: bool
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        refuse_other_limits(settings)
        known = [field.name for field in fields(cls)]
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if name not in known:
                raise MaskdecodeError(f"Unknown option {name!r}. With this model, use {', '.join(known)}.")
            if name in _MOST and not (isinstance(value, Real) and 0 <= float(value) <= _MOST[name]):
                raise MaskdecodeError(f"{name} takes numbers from 0 to {_MOST[name]}, not {value!r:.60}.")
        if given.get("repetition_penalty") == 0:
            raise MaskdecodeError("repetition_penalty cannot be 0. For no penalty, pass 1.")
        whole_number("top_k", given.get("top_k", 0), least=0)
        return cls(**{"do_sample": not _ASK_FOR_A_DRAW.isdisjoint(given)} | given)

    def chances(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and the probability of each."""
        tokens = np.flatnonzero(scores > -np.inf)
        if 0 < self.top_k < len(tokens):
            tokens = tokens[np.argpartition(scores[tokens], -self.top_k)[-self.top_k :]]
        weights = np.exp((scores[tokens].astype(float) - scores.max()) / self.temperature)  # the best has 1
        least = self.min_p
        if self.top_p < 1:
            ranked = np.sort(weights)[::-1]
            sums = ranked.cumsum()
            least = max(least, ranked[np.searchsorted(sums, self.top_p * sums[-1])])
        kept = weights >= least
        return tokens[kept], weights[kept] / weights[kept].sum()


class ArraySampling:
    """Greedy, unless `do_sample` or a setting of the draw is given."""

    def __init__(self, settings: Mapping[str, Any], seed: int | None) -> None:
        Dials.of(settings)
        self._settings, self._generator = dict(settings), _generator(seed)

    def turn(self, prompt: Sequence[int], room: int, settings: Mapping[str, Any], seed: int | None) -> Choose:
        dials = Dials.of({**self._settings, **settings})
        generator = self._generator if seed is None else _generator(seed)

        def choose(output: Sequence[int], logits: np.ndarray, cursor: Cursor) -> int:
            scores = logits.copy()
            if (penalty := dials.repetition_penalty) != 1:
                seen = np.unique([*prompt, *output])
                scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
            (scores,) = cursor.mask(scores[None])
            best = int(scores.argmax())
            if not np.isfinite(scores[best]):
                raise MaskError(f"The model's logits hold {scores[best]}. Check that its file is whole.")
            if not (dials.do_sample and dials.temperature):
                return best
            tokens, chances = dials.chances(scores)
            return int(generator.choice(tokens, p=chances))

        return choose


def _generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
