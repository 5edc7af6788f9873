"""Keeps a turn within its budget.

A turn always holds a *witness*: a route to its end that fits in the tokens that are left. A token is allowed
if a route fits behind it, and the witness's own next token always is. So the turn cannot run out of tokens.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from maskdecode.errors import BudgetError
from maskdecode.runtime.budget.automata import edges
from maskdecode.runtime.budget.routes import Route, Routes
from maskdecode.runtime.budget.stepper import Snapshot, snapshot_of, words_of
from maskdecode.spec.checks import whole_number
from maskdecode_kernels.machine.layout import NO_TOKEN, Lexeme, Markup, Phase, Slice, State
from maskdecode_kernels.machine.lookahead import slice_of

if TYPE_CHECKING:
    from maskdecode.runtime.matcher import Matcher

FEW_TOKENS, BEST_TOKENS = 512, 64
"""Every candidate is checked if they are few. Otherwise the best are, and the others are masked."""

OPENING_EFFORT, TOKEN_EFFORT, STEP_EFFORT = 1_000_000, 100_000, 200_000
"""In steps of work: to find the first route, one behind a token, and those behind all candidates."""

NEAR_MISS = 512
"""A refusal names the shortest turn, if that is at most this many tokens over the budget."""

SLACK = 24
"""More than a token of plain text can add to a route, by leaving a character or a tag half written."""

NOTICEABLE_SHARE = 0.1


class BudgetEffect(NamedTuple):
    """What the budget did to one row of scores."""

    favourite: int = NO_TOKEN  # the best token before
    lost_favourite: bool = False
    lost_share: float = 0.0  # of the probability
    overruled: bool = False  # another processor had banned all that fits


class Shortening(NamedTuple):
    """Whether the budget has changed a turn, as far as its scores and tokens can tell."""

    cut_short: bool = False
    is_sampled: bool = False  # then a lesser token might have been chosen too

    def after(self, effect: BudgetEffect, token: int) -> Shortening:
        is_sampled = self.is_sampled or effect.favourite not in (NO_TOKEN, token)
        is_cut = effect.lost_favourite or (is_sampled and effect.lost_share >= NOTICEABLE_SHARE)
        return Shortening(self.cut_short or is_cut, is_sampled)


class TokenBudget(NamedTuple):
    """A state, the tokens `left`, and a `witness` that fits in them."""

    routes: Routes
    state: Snapshot
    left: int
    witness: Route

    @classmethod
    def of(cls, matcher: Matcher, budget: int, routes: Routes) -> TokenBudget:
        state = snapshot_of(matcher.position.state)
        if witness := routes.find(state, budget, OPENING_EFFORT):
            return cls(routes, state, budget, witness)
        too_long = shortest = budget + NEAR_MISS
        last_step = routes.stepper.steps + OPENING_EFFORT
        while route := routes.find(state, shortest - 1, last_step - routes.stepper.steps):
            shortest = route.length
            if shortest <= budget:
                return cls(routes, state, budget, route)
        need = f": the shortest takes {shortest:,}, with the end token" if shortest < too_long else ""
        raise BudgetError(
            f"No valid turn for {matcher.position.choice!r} fits in {budget:,} tokens{need}. Raise the "
            "budget, or allow a tool with shorter arguments."
        )

    def after(self, token: int) -> TokenBudget | None:
        """None if `token` is illegal, or no route fits behind it."""
        if (state := self.routes.stepper.after_token(self.state, token)) is None:
            return None
        if words_of(state)[State.PHASE] == Phase.ENDED:
            # Only end tokens follow, as padding
            return TokenBudget(self.routes, state, 1, self.routes.ending)
        witness = self.witness.rest if token == self.witness.token else None
        witness = witness or self.routes.find(state, self.left - 1, TOKEN_EFFORT)
        return witness and TokenBudget(self.routes, state, self.left - 1, witness)

    def restrict(self, scores: Any) -> BudgetEffect:
        """Mask what does not fit, in a tensor or array of scores whose illegal tokens are masked already."""
        values = scores if isinstance(scores, np.ndarray) else scores.detach().float().cpu().numpy()
        doubtful = values > -np.inf
        if (harmless := self._plain_text()) is not None:
            doubtful[: len(harmless)] &= ~harmless
        tokens = np.flatnonzero(doubtful)
        favourite = int(values.argmax())
        if len(tokens) > FEW_TOKENS:
            tokens = tokens[np.argpartition(values[tokens], -BEST_TOKENS)[-BEST_TOKENS:]]
        best_first = tokens[np.argsort(-values[tokens], kind="stable")].tolist()
        checked = dict.fromkeys([self.witness.token, favourite, *best_first])
        stepper = self.routes.stepper
        last_step = stepper.steps + STEP_EFFORT
        fitting = [token for token in checked if stepper.steps <= last_step and self.after(token)]
        doubtful[fitting] = False
        lost = np.flatnonzero(doubtful)

        share = 0.0
        if len(fitting) < len(checked) and np.isfinite(values[favourite]):
            weights = np.exp(values - values[favourite])
            share = float(weights[lost].sum() / weights.sum())
        if len(lost):
            scores[doubtful] = -np.inf
        if overruled := bool(scores.max() == -np.inf):
            scores[fitting] = 0
        return BudgetEffect(favourite, bool(doubtful[favourite]), share, overruled)

    def _plain_text(self) -> np.ndarray | None:
        """Far from the budget, in prose or a string with no pattern: the tokens that stay within it."""
        tables, state = self.routes.stepper.tables, words_of(self.state)
        part, _ = slice_of(tables, state)
        if part == Slice.NONE or state[State.PHASE] == Phase.KEY:
            return None
        node, shapes, spare = state[State.NODE], state[State.SHAPES], self.left - self.witness.length - SLACK
        if state[State.PHASE] == Phase.MARKUP:
            spare += SLACK * tables[node + Markup.MAY_END] - 1
        else:
            exits = {(first, last) for first, last, target in edges(tables, node) if target != node}
            if exits - (self._raw_stops() if part == Slice.RAW else set()) or shapes.bit_count() > 1:
                return None
            spare -= max(tables[state[State.LEXEME] + Lexeme.SETTLED] - state[State.LENGTH], 0)
        costs: np.ndarray = self.routes.stepper.engine.lexicon.slices[part].costs
        return costs >= 0 if spare >= 0 else None

    def _raw_stops(self) -> set[tuple[int, int]]:
        """As edges. They may begin a closing tag, so no plain token of raw text holds one."""
        syntax = self.routes.stepper.engine.program.syntax
        return {(ord(stop), ord(stop)) for stop in syntax.top.stops}


def checked_budget(budget: Any) -> int:
    return whole_number("The number of new tokens", budget, error=BudgetError)
