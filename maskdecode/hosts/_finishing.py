"""The transformers processor under a budget of new tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from maskdecode.errors import MaskError
from maskdecode.finishing.pace import Pace, Squeeze, Verdict, checked_budget
from maskdecode.hosts.transformers import Processor

if TYPE_CHECKING:
    from maskdecode.guide import Guide


@dataclass(slots=True)
class _Step:
    """A node in the tree of what has been written behind one prompt, by any beam or draft."""

    pace: Pace | None  # None behind a masked token
    squeeze: Squeeze = field(default_factory=Squeeze)
    onward: dict[int, _Step] = field(default_factory=dict)

    def after(self, token: int) -> _Step:
        if token not in self.onward:
            self.onward[token] = _Step(self.pace and self.pace.after(token))
        return self.onward[token]


class FinishingProcessor(Processor):
    """Also masks the tokens behind which the turn could not end within `budget`."""

    def __init__(self, guide: Guide, choice: Any, budget: int) -> None:
        self._budget = checked_budget(budget)
        super().__init__(guide, choice)

    def reset(self) -> None:
        super().reset()
        self._roots: dict[tuple[int, ...], _Step] = {}  # by group and prompt

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        masked = super().__call__(input_ids, scores)
        for row, (step, output) in enumerate(self._outputs(input_ids.tolist())):
            for token in output:
                step = step.after(token)
            if step.pace:
                step.squeeze = step.pace.restrict(masked[row])
        return masked

    def cut_short(self, sequences: Any) -> list[bool]:
        """For each sequence that the last `generate` returned, whether the budget changed its turn."""
        verdicts = []
        for step, output in self._outputs(torch.as_tensor(sequences).tolist()):
            verdict = Verdict()
            for token in output:
                verdict, step = verdict.after(step.squeeze, token), step.after(token)
                if token in self._guide.eos_token_ids:
                    break
            verdicts.append(verdict.cut_short)
        return verdicts

    def _start_over(self, ids: list[list[int]], scores: torch.Tensor, masked: torch.Tensor) -> None:
        self._last_roots = self._roots
        super()._start_over(ids, scores, masked)
        try:
            for group, prompt in zip(self._groups(len(ids)), self._prompts, strict=True):
                if (key := (group, *prompt)) not in self._roots:
                    self._roots[key] = self._last_roots.get(key) or self._root(group, prompt)
        except BaseException:
            self.reset()
            raise

    def _replay(self, prompts: list[list[int]], ids: list[list[int]]) -> bool:
        """What these prompts' own tokens never led to is a longer prefill, with a budget of its own."""
        if not super()._replay(prompts, ids):
            return False
        for group, prompt, row in zip(self._groups(len(ids)), prompts, ids, strict=True):
            step: _Step | None = self._last_roots[group, *prompt]
            for token in row[len(prompt) : -1]:
                step = step and step.onward.get(token)
            if not (step and step.after(row[-1]).pace):
                return False
        return True

    def _root(self, group: int, prompt: list[int]) -> _Step:
        return _Step(Pace.of(self._guide.matcher(self._choices[group], after=prompt), self._budget))

    def _outputs(self, sequences: Any) -> Iterator[tuple[_Step, list[int]]]:
        """Each sequence as the root of its prompt, and the tokens behind that prompt."""
        length = len(self._prompts[0]) if self._prompts else 0
        for group, row in zip(self._groups(len(sequences)), sequences, strict=True):
            if not isinstance(row, list) or (group, *row[:length]) not in self._roots:
                raise MaskError("Pass all the sequences that the last `generate` returned, with their prompts.")
            yield self._roots[group, *row[:length]], row[length:]
