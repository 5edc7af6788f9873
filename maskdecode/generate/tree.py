"""What the beams and drafts of one `generate` wrote, and what a budget and a watch keep of each step."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from maskdecode.errors import MaskError
from maskdecode.generate.glances import glance_at
from maskdecode.runtime.finishing.pace import Pace, Shortening, Squeeze, checked_budget
from maskdecode.runtime.finishing.routes import Routes
from maskdecode.runtime.matcher import Matcher
from maskdecode.text.turns import open_turn

if TYPE_CHECKING:
    import numpy as np
    import torch

    from maskdecode.runtime.engine import Engine
    from maskdecode.runtime.steering import Glance
    from maskdecode.spec.choice import Choice

OTHER_SEQUENCES = "Pass all the sequences that the last `generate` returned, with their prompts."


@dataclass(slots=True, eq=False)
class _Step:
    """One sequence behind a prompt, and the scores that were seen for its next token."""

    pace: Pace | None  # None without a budget, or behind a masked token
    before: _Step | None = None
    squeeze: Squeeze = field(default_factory=Squeeze)
    glance: Glance | None = None
    onward: dict[int, _Step] = field(default_factory=dict)

    def after(self, token: int) -> _Step:
        if token not in self.onward:
            self.onward[token] = _Step(self.pace and self.pace.after(token), self)
        return self.onward[token]


class Tree:
    """Moves in step with the processor's batch.

    With a `budget` it masks the tokens behind which a turn could not end. With `watch` it glances at scores.
    """

    def __init__(self, engine: Engine, choices: Sequence[Choice], budget: int | None, watch: bool) -> None:
        self._engine, self._choices, self._watch = engine, choices, watch
        self._budget = None if budget is None else checked_budget(budget)
        paced = set(choices) if self._budget else ()
        self._routes = {choice: Routes(engine, engine.start(choice)) for choice in paced}
        self._roots: dict[tuple[int, bytes], _Step] = {}  # by group and prompt
        self._prompt_length = 0
        self._steps: list[_Step] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Tree:
        """The tree is as deep as the output is long, so it is copied without recursion."""
        steps = list(self._roots.values())
        for step in steps:
            steps += step.onward.values()
            pace, before = copy.deepcopy(step.pace, memo), memo.get(id(step.before))
            memo[id(step)] = _Step(pace, before, step.squeeze, step.glance)
        for step in steps:
            memo[id(step)].onward = {token: memo[id(after)] for token, after in step.onward.items()}
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def is_kept(self) -> bool:
        """Whether every row's tokens have fitted."""
        return not self._budget or all(step.pace for step in self._steps)

    @property
    def overruled(self) -> bool:
        """Whether in the last step another processor had banned all that fits in some row."""
        return any(step.squeeze.overruled for step in self._steps)

    def start(self, groups: list[int], prompts: np.ndarray) -> None:
        self._roots, self._prompt_length = {}, prompts.shape[1]
        for group, prompt in zip(groups, prompts, strict=True):
            if (key := (group, prompt.tobytes())) not in self._roots:
                self._roots[key] = _Step(self._first_pace(self._choices[group], prompt))
        self._steps = [self._root(*row) for row in zip(groups, prompts, strict=True)]

    def resume(self, groups: list[int], ids: np.ndarray) -> bool:
        """Whether `ids` are one token beyond what has been seen. A longer prefill gets its own budget."""
        self._steps = []
        for group, row in zip(groups, ids, strict=True):
            step = self._root(group, row)
            *seen, latest = row[self._prompt_length :].tolist()
            for token in seen:
                if self._budget and token not in step.onward:
                    return False
                step = step.after(token)
            self._steps.append(step.after(latest))
        return self.is_kept

    def advance(self, parents: list[int] | None, tokens: list[int]) -> None:
        steps = [self._steps[parent] for parent in parents] if parents else self._steps
        self._steps = [step.after(token) for step, token in zip(steps, tokens, strict=True)]

    def rollback(self, count: int) -> None:
        for _ in range(count):
            self._steps = [step.before or step for step in self._steps]

    def visit(self, scores: torch.Tensor, masked: torch.Tensor) -> None:
        """Takes this step's scores. A model checks a draft after it was scored, so the last glance counts."""
        if self._watch:
            for step, glance in zip(self._steps, glance_at(scores, masked), strict=True):
                step.glance = glance
        for row, step in enumerate(self._steps):
            if step.pace:
                step.squeeze = step.pace.restrict(masked[row])

    def first_cut(self, group: int, sequence: np.ndarray) -> int | None:
        """The place in the output of the first token that the budget changed."""
        shortening = Shortening()
        for position, (step, token) in enumerate(self._path(group, sequence)):
            if (shortening := shortening.after(step.squeeze, token)).cut_short:
                return position
        return None

    def glances(self, group: int, sequence: np.ndarray) -> list[Glance | None]:
        return [step.glance for step, _ in self._path(group, sequence)]

    def _path(self, group: int, sequence: np.ndarray) -> Iterator[tuple[_Step, int]]:
        step = self._root(group, sequence)
        for token in sequence[self._prompt_length :].tolist():
            yield step, token
            if token in self._engine.codec.end_ids:
                return
            step = step.after(token)

    def _first_pace(self, choice: Choice, prompt: np.ndarray) -> Pace | None:
        if not self._budget:
            return None
        matcher = Matcher(self._engine, self._engine.start(choice), open_turn(self._engine.codec, prompt))
        return Pace.of(matcher, self._budget, self._routes[choice])

    def _root(self, group: int, sequence: np.ndarray) -> _Step:
        if (root := self._roots.get((group, sequence[: self._prompt_length].tobytes()))) is None:
            raise MaskError(OTHER_SEQUENCES)
        return root
