"""A budget followed token by token, beside a matcher that the test goes on using."""

import copy

from maskdecode.runtime.finishing.pace import Pace, Shortening, Squeeze
from maskdecode.runtime.finishing.routes import Routes


class Finisher:
    def __init__(self, matcher, budget):
        self._matcher = matcher
        self._pace = Pace.of(matcher, budget, Routes(matcher.engine, matcher.position))
        self._squeeze, self._shortening = Squeeze(), Shortening()

    @property
    def cut_short(self):
        return self._shortening.cut_short

    def restrict(self, scores):
        self._squeeze = self._pace.restrict(scores)

    def fits(self, token):
        return self._pace.after(token) is not None

    def accept(self, token):
        if (pace := self._pace.after(token)) is None:
            return False
        self._pace, self._shortening = pace, self._shortening.after(self._squeeze, token)
        self._squeeze = Squeeze()
        return self._matcher.accept(token)

    def fork(self):
        fork = copy.copy(self)
        fork._matcher = self._matcher.fork()
        return fork
