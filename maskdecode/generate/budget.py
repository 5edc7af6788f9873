"""The rows of a transformers processor under a budget of new tokens."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from maskdecode.errors import MaskError
from maskdecode.runtime.finishing.pace import Pace, Shortening, Squeeze, checked_budget
from maskdecode.runtime.finishing.routes import Routes
from maskdecode.runtime.matcher import Matcher
from maskdecode.text.turns import open_turn

if TYPE_CHECKING:
    import numpy as np
    import torch

    from maskdecode.runtime.engine import Engine
    from maskdecode.spec.choice import Choice


@dataclass(slots=True, eq=False)
class _Step:
    """A node in the tree of what has been written behind one prompt, by any beam or draft."""

    pace: Pace | None  # None behind a masked token
    before: _Step | None = None
    squeeze: Squeeze = field(default_factory=Squeeze)
    onward: dict[int, _Step] = field(default_factory=dict)

    def after(self, token: int) -> _Step:
        if token not in self.onward:
            self.onward[token] = _Step(self.pace and self.pace.after(token), self)
        return self.onward[token]


class PacedRows:
    """Moves in step with the processor's batch, and masks the tokens behind which a turn could not end."""

    def __init__(self, engine: Engine, choices: Sequence[Choice], tokens: int) -> None:
        self._engine, self._choices, self._tokens = engine, choices, checked_budget(tokens)
        self._routes = {choice: Routes(engine, engine.start(choice)) for choice in set(choices)}
        self._roots: dict[tuple[int, bytes], _Step] = {}  # by group and prompt
        self._prompt_length = 0
        self._steps: list[_Step] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> PacedRows:
        """The tree is as deep as the output is long, so it is copied without recursion."""
        steps = list(self._roots.values())
        for step in steps:
            steps += step.onward.values()
            memo[id(step)] = _Step(copy.deepcopy(step.pace, memo), memo.get(id(step.before)), step.squeeze)
        for step in steps:
            memo[id(step)].onward = {token: memo[id(after)] for token, after in step.onward.items()}
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def is_kept(self) -> bool:
        """Whether every row's tokens have fitted."""
        return all(step.pace for step in self._steps)

    @property
    def overruled(self) -> bool:
        """Whether in the last step another processor had banned all that fits in some row."""
        return any(step.squeeze.overruled for step in self._steps)

    def start(self, groups: list[int], prompts: np.ndarray) -> None:
        self._roots, self._prompt_length = {}, prompts.shape[1]
        for group, prompt in zip(groups, prompts, strict=True):
            if (key := (group, prompt.tobytes())) not in self._roots:
                choice = self._choices[group]
                matcher = Matcher(
                    self._engine, self._engine.start(choice), open_turn(self._engine.codec, prompt)
                )
                self._roots[key] = _Step(Pace.of(matcher, self._tokens, self._routes[choice]))
        self._steps = [self._root(*row) for row in zip(groups, prompts, strict=True)]

    def resume(self, groups: list[int], ids: np.ndarray) -> bool:
        """Whether `ids` are one token beyond what has been seen. A longer prefill gets its own budget."""
        self._steps = []
        for group, row in zip(groups, ids, strict=True):
            step = self._root(group, row)
            *seen, latest = row[self._prompt_length :].tolist()
            for token in seen:
                if token not in step.onward:
                    return False
                step = step.onward[token]
            self._steps.append(step.after(latest))
        return self.is_kept

    def advance(self, parents: list[int] | None, tokens: list[int]) -> None:
        steps = [self._steps[parent] for parent in parents] if parents else self._steps
        self._steps = [step.after(token) for step, token in zip(steps, tokens, strict=True)]

    def rollback(self, count: int) -> None:
        for _ in range(count):
            self._steps = [step.before or step for step in self._steps]

    def restrict(self, masked: torch.Tensor) -> None:
        for step, scores in zip(self._steps, masked, strict=True):
            if step.pace:
                step.squeeze = step.pace.restrict(scores)

    def cut_short(self, group: int, sequence: np.ndarray) -> bool:
        step, shortening = self._root(group, sequence), Shortening()
        for token in sequence[self._prompt_length :].tolist():
            shortening, step = shortening.after(step.squeeze, token), step.after(token)
            if token in self._engine.codec.end_ids:
                break
        return shortening.cut_short

    def _root(self, group: int, sequence: np.ndarray) -> _Step:
        if (root := self._roots.get((group, sequence[: self._prompt_length].tobytes()))) is None:
            raise MaskError("Pass all the sequences that the last `generate` returned, with their prompts.")
        return root
