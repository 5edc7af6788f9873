"""A budget followed token by token, beside a matcher that the test goes on using."""

import copy

from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.token_budget import BudgetEffect, Shortening, TokenBudget


class Finisher:
    def __init__(self, matcher, budget):
        self._matcher = matcher
        self._token_budget = TokenBudget.of(matcher, budget, Routes(matcher.engine, matcher.position))
        self._effect, self._shortening = BudgetEffect(), Shortening()

    @property
    def cut_short(self):
        return self._shortening.cut_short

    def restrict(self, scores):
        self._effect = self._token_budget.restrict(scores)

    def fits(self, token):
        return self._token_budget.after(token) is not None

    def accept(self, token):
        if (token_budget := self._token_budget.after(token)) is None:
            return False
        self._token_budget, self._shortening = token_budget, self._shortening.after(self._effect, token)
        self._effect = BudgetEffect()
        return self._matcher.accept(token)

    def fork(self):
        fork = copy.copy(self)
        fork._matcher = self._matcher.fork()
        return fork
