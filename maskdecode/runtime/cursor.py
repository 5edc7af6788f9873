"""A place in a turn, with its budget and its watch. Every host drives this one class.

A cursor never moves: `after(token)` gives the next one, and remembers it. So the cursors of one turn form a
tree, a beam or a draft is one of its branches, and to go back is to take up an earlier cursor again.
"""

from __future__ import annotations

import warnings
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from maskdecode.errors import BudgetError, MaskdecodeWarning, MaskError
from maskdecode.parser.turns import open_turn
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.token_budget import BudgetEffect, Shortening, TokenBudget, checked_budget
from maskdecode.runtime.engine import Engine, Start
from maskdecode.runtime.intent import is_prose, may_be_prose
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.reports.refusals import Judgement, judge
from maskdecode.runtime.reports.steering import Review
from maskdecode.runtime.respelling import ends_a_word, in_listed_value, respellings
from maskdecode.runtime.scores import check_logits, is_on_cpu
from maskdecode.runtime.watch import Watched, mask_and_watch, measure, read
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Reply
from maskdecode_kernels.machine.layout import NO_TOKEN, State, set_words

OUT_OF_THE_RUNNING = 30.0
"""A token whose score is lowered by this stays legal, and is not drawn."""

_NO_EFFECT = BudgetEffect()


@dataclass(frozen=True)
class Rules:
    """What holds for a whole turn. `answer_tools` are those through which a framework takes an answer."""

    engine: Engine
    choice: Choice
    prefill: list[int]  # what the prompt holds of the turn
    budget: int | None
    watches: bool
    answer_tools: tuple[str, ...]

    @cached_property
    def answering(self) -> Choice | None:
        """What is left of the choice once the model has shown that it wants to answer, and not to call."""
        if self.choice.mode != "auto" and self.answer_tools:
            return Choice("specified", self.answer_tools, max_calls=1) & self.choice
        if self.choice.mode == "auto" and self.choice.answer:
            return Choice("none", max_thinking=self.choice.max_thinking, answer=self.choice.answer)
        return None


class _Place(NamedTuple):
    start: Start  # of the choice that holds here
    state: array | None  # up to its top; None behind a token that was masked
    token_budget: TokenBudget | None


class _Decision(NamedTuple):
    """What a step's scores showed the model to mean, where the mask would have led it elsewhere."""

    narrowed: _Place | None = None  # the same place under `Rules.answering`
    respelling: Sequence[int] = ()
    end: int = NO_TOKEN
    spelled_anew: Cursor | None = None


_UNDECIDED = _Decision()


class Cursor:
    """Made by `Cursor.begin`. One thread at a time may use the cursors of a turn."""

    __slots__ = (
        "_decision",
        "_effect",
        "_is_narrowed",
        "_onward",
        "_owed",
        "_place",
        "before",
        "length",
        "rules",
        "token",
        "watched",
    )

    def __init__(self, rules: Rules, before: Cursor | None, token: int) -> None:
        self.rules, self.before, self.token = rules, before, token
        self.length: int = before.length + 1 if before else 0
        self.watched: Watched | None = None  # of the scores for the next token
        self._onward: dict[int, Cursor] = {}
        self._place: _Place | None = None  # found when it is first needed
        self._decision, self._effect = _UNDECIDED, _NO_EFFECT
        self._is_narrowed = False
        self._owed: Sequence[int] = ()  # the rest of a respelling that was begun before

    @classmethod
    def begin(
        cls,
        engine: Engine,
        choice: Choice,
        prompt: Any,
        *,
        budget: int | None = None,
        watch: bool = True,
        answer_tools: Iterable[str] = (),
        routes: Routes | None = None,
    ) -> Cursor:
        """Behind `prompt`. With a `budget`, the turn ends validly within that many tokens.

        Turns under one choice may share their `routes`, and so what those have found out.
        """
        budget = None if budget is None else checked_budget(budget)
        rules = Rules(engine, choice, open_turn(engine.codec, prompt), budget, watch, tuple(answer_tools))
        cursor = cls(rules, None, NO_TOKEN)
        cursor._place = _first_place(Matcher(engine, engine.start(choice), rules.prefill), budget, routes)
        return cursor

    def __deepcopy__(self, memo: Any) -> Cursor:
        return self

    # Moving

    def after(self, token: int) -> Cursor:
        """Behind one more token, which may be a masked one: see `is_legal`."""
        if (cursor := self._onward.get(token)) is None:
            cursor = self._onward[token] = Cursor(self.rules, self, token)
            cursor._is_narrowed = self._is_narrowed or self._decision.narrowed is not None
            if self._respells(token):
                cursor._owed = (self._owed or self._decision.respelling)[1:]
        return cursor

    def follow(self, tokens: Iterable[int]) -> Cursor:
        cursor = self
        for token in tokens:
            cursor = cursor.after(token)
        return cursor

    def accept(self, tokens: Iterable[int]) -> Cursor:
        """`follow`, for tokens that were chosen under the mask."""
        cursor = self.follow(tokens)
        if not cursor.is_legal:
            raise MaskError(
                f"Token {cursor.token} was chosen though masked. Let no later logits processor raise a "
                "masked token, and check the model's logits for NaN."
            )
        return cursor

    def end_of(self, output: Iterable[int]) -> Cursor:
        """`follow`, up to the first end token."""
        cursor = self
        for token in output:
            if not cursor.finished:
                cursor = cursor.after(token)
        return cursor

    def branches(self) -> Iterator[Cursor]:
        """The last cursor of each sequence that goes through this one."""
        pending = [self]
        while pending:
            cursor = pending.pop()
            pending += cursor._onward.values()
            if not cursor._onward:
                yield cursor

    def path(self, first: int = 0) -> list[Cursor]:
        """From the cursor of that length to here."""
        cursors = [self]
        while (before := cursors[-1].before) and before.length >= first:
            cursors.append(before)
        return cursors[::-1]

    @property
    def output(self) -> list[int]:
        return [cursor.token for cursor in self.path()[1:]]

    @property
    def is_legal(self) -> bool:
        """Whether the mask and the budget allowed every token so far."""
        return self._here().state is not None

    @property
    def finished(self) -> bool:
        return self.token in self.rules.engine.codec.end_ids

    @property
    def was_scored(self) -> bool:
        """Under a budget: whether scores for the next token have been seen."""
        return self._effect is not _NO_EFFECT

    @property
    def spelled_anew(self) -> Cursor | None:
        """For a host that can go back: where the turn should stand, if this step's scores have shown that the
        listed value so far is the start of another one's spelling, as `In` of `In Progress` is.
        """
        return self._decision.spelled_anew

    def matcher(self) -> Matcher:
        """A new one that stands here."""
        return _matcher_at(self.rules.engine, self._here())

    # Scores

    def mask(self, scores: Any) -> Any:
        """A masked copy of `scores`, which has one row."""
        return mask_rows([self], scores)

    def observe(self, watched: Watched | None, scores: Any, masked: Any, row: int) -> bool:
        """Takes this step's scores, and adjusts that `row` of `masked`, which has the choice's mask already.

        A model checks a draft after it was scored, so the last scores count. Returns whether another
        processor had banned all that fits the budget.
        """
        self.note(watched)
        if self._decision is not _UNDECIDED or self._is_narrowed or self._owed:
            self._carry_out(scores[row], masked[row])
        if self.rules.budget and (token_budget := self._here().token_budget):
            self._effect = token_budget.restrict(masked[row])
        return self._effect.overruled

    def note(self, watched: Watched | None) -> None:
        """What `observe` keeps of a step. Called alone, it retraces a turn that another process masked."""
        self.watched = watched
        decision = self._decide(watched) if watched and watched.may_overrule else _UNDECIDED
        if decision is not self._decision:
            self._decision, self._onward = decision, {}

    def _decide(self, watched: Watched) -> _Decision:
        """On a GPU this reads the step's figures, but only where the next token may depend on them."""
        if self._owed or not self.is_legal:
            return _UNDECIDED
        matcher = self.matcher()
        answering = None if self._is_narrowed else self.rules.answering
        is_listed = in_listed_value(matcher)
        if not (is_listed or may_be_prose(matcher, may_answer=answering is not None)):
            return _UNDECIDED
        (probabilities,) = read([watched])
        favourites = probabilities.favourites if probabilities else []
        if is_listed:
            return self._respelling(matcher, favourites[0]) if favourites else _UNDECIDED
        written = [*self.rules.prefill, *self.output]
        if not any(is_prose(matcher, written, token) for token in favourites):
            return _UNDECIDED
        end = self.rules.engine.codec.end_ids[0]
        if matcher.accept(end):
            return _Decision(end=end)
        return _Decision(narrowed=self._place_under(answering)) if answering else _UNDECIDED

    def _respelling(self, matcher: Matcher, favourite: int) -> _Decision:
        if respelling := next(respellings(matcher, [favourite]), None):
            return _Decision(respelling=respelling)
        first = self
        while first.before and in_listed_value(first.before.matcher()):
            first = first.before
        written = [cursor.token for cursor in self.path(first.length)[1:]]
        found = list(islice(respellings(first.matcher(), [*written, favourite]), 2))
        if not found and ends_a_word(matcher, favourite):  # a bare text has no quote to show that it is whole
            ends = self.rules.engine.codec.end_ids[:1]
            alike = respellings(first.matcher(), written)
            found = [tokens for tokens in alike if all(map(first.matcher().accept, [*tokens, *ends]))]
        anew = first.follow(found[0]) if len(found) == 1 else None
        is_new = anew is not None and anew.watched is None and anew.is_legal
        return _Decision(spelled_anew=anew) if is_new else _UNDECIDED

    def _carry_out(self, scores: Any, masked: Any) -> None:
        if self._is_narrowed or self._decision.narrowed:
            apply_mask(masked, self.bitmask())
        token = next(iter(self._owed or self._decision.respelling), self._decision.end)
        if token == NO_TOKEN or masked[token] == -np.inf:
            return
        if self._owed:  # the model has said this much already, in a longer token
            masked -= OUT_OF_THE_RUNNING
        masked[token] = scores.max()

    def _respells(self, token: int) -> bool:
        respelling = self._owed or self._decision.respelling
        return bool(respelling) and respelling[0] == token

    def bitmask(self) -> np.ndarray:
        bitmask = np.empty(self.rules.engine.mask_words, np.int32)
        self.matcher().fill(bitmask)
        return bitmask

    # Places

    def _here(self) -> _Place:
        behind, cursor = [], self
        while (place := cursor._decision.narrowed or cursor._place) is None:
            assert cursor.before  # the first has its place
            behind.append(cursor.token)
            cursor = cursor.before
        if behind:
            self._place = place = _place_after(self.rules.engine, place, behind[::-1])
        return place

    def _place_under(self, choice: Choice) -> _Place | None:
        """None if the turn so far, or the tokens that are left, do not allow it."""
        engine, budget = self.rules.engine, self.rules.budget
        matcher = Matcher(engine, engine.start(choice), self.rules.prefill)
        if not all(map(matcher.accept, self.output)):
            return None
        try:
            return _first_place(matcher, budget and budget - self.length)
        except BudgetError:
            return None

    # The turn so far

    @property
    def first_cut(self) -> int | None:
        """The place in the output of the first token that the budget changed."""
        shortening = Shortening()
        for cursor in self.path()[1:]:
            assert cursor.before
            shortening = shortening.after(cursor.before._effect, cursor.token)
            if shortening.cut_short:
                return cursor.length - 1
        return None

    def review(self) -> Review:
        rules, (*steps, _), output = self.rules, self.path(), self.output
        respelled = {step.length for step in steps if step._respells(output[step.length])}
        probabilities = read([step.watched for step in steps])
        return Review(rules.engine, rules.choice, rules.prefill, output, probabilities, respelled)

    def verdict(self, reply: Reply | None = None) -> Judgement:
        """The turn up to here, with all that was measured. `reply` is that turn, if it has been parsed."""
        rules, review = self.rules, self.review()
        if reply is None:
            stream = rules.engine.stream(rules.choice)
            stream.feed([*rules.prefill, *review.legal_output])  # without the padding of a stopped row
            stream.finish()
            reply = stream.reply
        # A model that wanted to answer has no say in the name of the tool that takes the answer.
        choice = rules.answering if self._is_narrowed and rules.answer_tools else None
        return judge(rules.engine, choice or rules.choice, review, reply, self.first_cut, rules.answer_tools)


def mask_rows(cursors: Sequence[Cursor], scores: Any) -> Any:
    """A masked copy of `scores`, a row for each cursor. If all that is legal was banned, the mask wins."""
    check_logits(scores, max(cursor.rules.engine.vocab_size for cursor in cursors))
    bitmasks = np.zeros((len(cursors), set_words(scores.shape[1])), np.int32)
    for bitmask, cursor in zip(bitmasks, cursors, strict=True):
        cursor.matcher().fill(bitmask[: cursor.rules.engine.mask_words])
    masked, steps = mask_and_watch(scores, bitmasks)
    was_banned = False
    for row, cursor in enumerate(cursors):
        watched = steps[row] if cursor.rules.watches else None
        if watched and is_on_cpu(scores) and cursor.matcher().part == "name":
            watched = measure(scores[row], masked[row])  # a call reports this share, however small
        was_banned |= cursor.observe(watched, scores, masked, row)
        if masked[row].max() == -np.inf:
            was_banned = True
            masked[row] = 0
            apply_mask(masked[row], cursor.bitmask())
    if was_banned:
        warnings.warn(
            "The generation config banned every legal token, so its ban was ignored.",
            MaskdecodeWarning,
            stacklevel=1,
        )
    return masked


def _first_place(matcher: Matcher, budget: int | None, routes: Routes | None = None) -> _Place:
    start = matcher.position
    token_budget = (
        None if budget is None else TokenBudget.of(matcher, budget, routes or Routes(matcher.engine, start))
    )
    return _Place(start, start.state[: start.state[State.TOP]], token_budget)


def _place_after(engine: Engine, place: _Place, tokens: Iterable[int]) -> _Place:
    if place.state is None:
        return place
    matcher, token_budget = _matcher_at(engine, place), place.token_budget
    for token in tokens:
        is_legal = 0 <= token < engine.vocab_size and matcher.accept(token)
        if is_legal and token_budget:
            token_budget = token_budget.after(token)
            is_legal = token_budget is not None
        if not is_legal:
            return _Place(place.start, None, None)
    state = matcher.position.state
    return _Place(place.start, state[: state[State.TOP]], token_budget)


def _matcher_at(engine: Engine, place: _Place) -> Matcher:
    assert place.state is not None
    state = place.start.state[:]
    state[: len(place.state)] = place.state
    return Matcher(engine, place.start._replace(state=state))
