"""Finds tokens that end a turn from a given state, within a limit.

The moves form a graph whose paths are texts, and a token is a run of bytes along one, across any number of
moves. The search goes depth first, longest token first, so under a loose limit it never turns back. Under a
tight one it is exhaustive, and what it learns about each place serves all later searches.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from maskdecode.runtime.budget.moves import Move, Moves
from maskdecode.runtime.budget.stepper import (
    Snapshot,
    Stepper,
    with_a_new_key,
    without_thinking_limit,
    words_of,
)
from maskdecode.runtime.engine import Engine, Start
from maskdecode.spec.recent import Recent
from maskdecode_kernels.machine.layout import NO_TOKEN, UNBOUNDED
from maskdecode_kernels.machine.machine import may_end

KEPT_PLACES = 100_000
KEPT_BYTES = 8 << 20  # of the states from which a route was asked for and found

FORWARD_STEPS = 1_000
"""What a search may spend beside its effort, for each token of its path. So a long route is found too."""


class _GivenUp(Exception):
    pass


class Route(NamedTuple):
    """A linked list of tokens. The last is an end token."""

    length: int
    token: int
    rest: Route | None

    def __deepcopy__(self, memo: Any) -> Route:
        return self


@dataclass(slots=True, eq=False)
class _Place:
    """A point within a move: `state` is reached once `unspelled` has been written."""

    unspelled: bytes
    state: Snapshot
    route: Route | None = None  # the shortest so far
    at_least: int = 2
    onward: list[tuple[int, _Place]] | None = None


class Routes:
    """For one choice. One thread at a time may use it."""

    def __init__(self, engine: Engine, start: Start) -> None:
        self.stepper = Stepper(engine, start)
        self._moves_of = Moves(self.stepper)
        self.ending = Route(1, engine.codec.end_ids[0], None)
        self._moves: dict[Snapshot, list[Move]] = {}
        self._places: dict[Move, _Place] = {}
        self._found: Recent[Snapshot, Route] = Recent(KEPT_BYTES)  # so that a token once allowed stays so
        self._given_up: Recent[tuple[Snapshot, int, int], bool] = Recent(KEPT_BYTES)  # and one refused, too
        self._last_step = 0  # of the stepper, that the search may take

    def __deepcopy__(self, memo: Any) -> Routes:
        return Routes(self.stepper.engine, self.stepper.start)  # all the rest is scratch space and caches

    def find(self, state: Snapshot, limit: int, effort: int) -> Route | None:
        """A route of at most `limit` tokens. Gives up after about `effort` steps of work."""
        if len(self._places) > KEPT_PLACES:
            self._moves, self._places = {}, {}
        self._last_step = self.stepper.steps + effort
        try:
            if self._given_up.get((state, limit, effort)):  # what is cached since would take it further
                raise _GivenUp
            route = self._find(state, limit)
        except _GivenUp:
            self._given_up.put((state, limit, effort), True, 2 * len(state))
            route = self._found.get(state)
            return route if route and route.length <= limit else None
        if route:
            self._found.put(state, route, 2 * len(state))
        return route

    def _find(self, state: Snapshot, limit: int) -> Route | None:
        # Each undeclared key makes states of its own. Most go on alike, so they share one search.
        state = without_thinking_limit(state)
        if (typical := with_a_new_key(state)) != state:
            route = self._search(typical, limit)
            if route is None or self._is_legal(route, state):
                return route
        return self._search(state, limit)

    def _is_legal(self, route: Route | None, state: Snapshot | None) -> bool:
        while route and state:
            state = self.stepper.after_token(state, route.token)
            route = route.rest
        return state is not None

    def _search(self, state: Snapshot, limit: int) -> Route | None:
        start = self._place(b"", state)
        if start.route and start.route.length <= limit:
            return start.route
        if start.at_least > limit:
            return None
        path = [(NO_TOKEN, start, iter(self._onward(start)))]
        deepest = 0
        while path and len(path) < KEPT_PLACES:
            if len(path) > deepest:
                deepest = len(path)
                self._last_step += FORWARD_STEPS
            self._spend(2)
            room = limit - len(path)
            for token, place in path[-1][2]:
                if place.route and place.route.length <= room:
                    route = place.route
                    for arrival, passed, _ in reversed(path):
                        passed.route = route = Route(route.length + 1, token, route)
                        token = arrival
                    return route
                if place.at_least <= room:
                    path.append((token, place, iter(self._onward(place))))
                    break
            else:
                _, place, _ = path.pop()
                place.at_least = 1 + min(
                    [after.at_least for _, after in self._onward(place)], default=UNBOUNDED
                )
                self._spend(len(self._onward(place)) // 4)
        return None

    def _spend(self, steps: int) -> None:
        self.stepper.steps += steps
        if self.stepper.steps > self._last_step:
            raise _GivenUp

    def _place(self, unspelled: bytes, state: Snapshot) -> _Place:
        if (place := self._places.get((unspelled, state))) is None:
            place = self._places[unspelled, state] = _Place(unspelled, state)
            if not unspelled and may_end(self.stepper.tables, words_of(state)):
                place.route, place.at_least = self.ending, 1
        return place

    def _onward(self, place: _Place) -> list[tuple[int, _Place]]:
        """Each token that starts at `place`, and where it ends."""
        if place.onward is None:
            found: list[tuple[int, int, _Place]] = []
            self._spell_on(b"", place.unspelled, place.state, found)
            found.sort(key=lambda entry: -entry[0])
            place.onward = [(token, after) for _, token, after in found]
        return place.onward

    def _spell_on(
        self, text: bytes, ahead: bytes, state: Snapshot, found: list[tuple[int, int, _Place]]
    ) -> None:
        for taken in range(1, len(ahead) + 1):
            self._spend(3)
            token, may_grow = self.stepper.spell(text + ahead[:taken])
            if token != NO_TOKEN:
                found.append((len(text) + taken, token, self._place(ahead[taken:], state)))
            if not may_grow:
                return
        if state not in self._moves:
            self._spend(15)
            self._moves[state] = (
                [] if may_end(self.stepper.tables, words_of(state)) else self._moves_of(state)
            )
        for move, after in self._moves[state]:
            self._spell_on(text + ahead, move, after, found)
