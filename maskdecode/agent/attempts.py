"""One turn of a loop that holds the messages: if all calls are refused, the model reads why and retries."""

import logging
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from maskdecode.agent.wanted import Attempt, as_wanted
from maskdecode.guide import Guide
from maskdecode.models.decoder import MAX_NEW_TOKENS, Decoder, Stats
from maskdecode.parser.parsing import Delta
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.reports.refusals import steerable_names, with_refused
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Call, Reply

ATTEMPTS = 3

logger = logging.getLogger("maskdecode.agent")

Result = TypeVar("Result")


@dataclass(frozen=True)
class TurnResult:
    reply: Reply  # the last attempt's, with all that was refused
    last: Attempt
    stats: Stats  # of all the attempts


def take_turn(
    decoder: Decoder,
    guide: Guide,
    prompt: list[int],
    choice: Choice,
    prompt_behind: Callable[[Attempt], list[int]],
    *,
    answer_tools: Collection[str] = (),
    refuses_invalid: bool = False,
    max_new_tokens: int = MAX_NEW_TOKENS,
    on_token: Callable[[Cursor], object] | None = None,
    **options: Any,
) -> Generator[list[Delta] | TurnResult, None, None]:
    """What each forward pass settles, which is often nothing, and last the outcome.

    `prompt_behind` gives the prompt that follows an attempt and its refusals. With `refuses_invalid`, a call
    that breaks a keyword which the mask cannot enforce is refused too. `options` are the decoder's. Threads
    take turns at this.
    """
    options |= {"guide": guide, "answer_tools": answer_tools, "max_new_tokens": max_new_tokens}
    refused: list[Call] = []
    with decoder.lock:
        yield []  # whoever gave up while waiting need not have its prompt read
        before = decoder.stats
        for number in range(1, ATTEMPTS + 1):
            gate = _Gate(guide, choice, answer_tools, on_token)
            passes = decoder.stream(prompt, choice, on_token=gate.see, on_delta=gate.add, **options)
            turn = yield from _settling(passes, gate)
            room = decoder.room_behind(prompt, max_new_tokens)
            attempt = yield from _settling(as_wanted(decoder, guide, prompt, turn, room), gate)
            attempt = with_more_refused(attempt, refused, refuses_invalid)
            refused += attempt.refused
            reply = replace(with_refused(attempt.written, attempt.refused, choice), refused=refused)
            if reply.calls or not attempt.refused or number == ATTEMPTS:
                break
            prompt = prompt_behind(attempt)
        stats = decoder.stats - before
    logger.info(
        "choice=%r calls=%r refused=%r hit_rate=%.3f",
        choice,
        [(call.name, call.arguments) for call in reply.calls],
        [(call.name, call.arguments, call.errors) for call in refused],
        stats.hit_rate,
    )
    yield gate.release(reply, is_as_decoded=attempt.ids is turn.ids and not attempt.refused)
    yield TurnResult(reply, attempt, stats)


def _settling(passes: Generator[Any, None, Result], gate: "_Gate") -> Generator[list[Delta], None, Result]:
    while True:
        try:
            next(passes)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        yield gate.take_passed()


def with_more_refused(attempt: Attempt, earlier: list[Call], refuses_invalid: bool) -> Attempt:
    """A model may copy a bent call from its context. Then nothing is overruled, yet it is not meant."""
    refused = {call.id: call for call in attempt.refused}
    for call in attempt.written.calls:
        twins = [each for each in earlier if (each.name, each.arguments) == (call.name, call.arguments)]
        if twins:
            refused.setdefault(call.id, replace(call, errors=twins[0].errors))
        elif refuses_invalid and call.errors:
            refused.setdefault(call.id, call)
    in_order = [refused[call.id] for call in attempt.written.calls if call.id in refused]
    return replace(attempt, refused=in_order)


class _Gate:
    """Holds deltas back from the first call that may yet be refused, since none can be recalled."""

    def __init__(
        self,
        guide: Guide,
        choice: Choice,
        answer_tools: Collection[str],
        on_token: Callable[[Cursor], object] | None,
    ) -> None:
        self._program, self._on_token = guide.engine.program_for(choice), on_token
        self._steerable = steerable_names(self._program, choice) | set(answer_tools)
        self._passed: list[Delta] = []
        self._held: list[Delta] = []
        self._calls_passed = 0

    def see(self, cursor: Cursor) -> None:
        self._cursor = cursor
        if self._on_token:
            self._on_token(cursor)

    def add(self, delta: Delta) -> None:
        names = [call["function"]["name"] for call in delta.get("tool_calls", ()) if "id" in call]
        if self._held or not all(map(self._will_stand, names)):
            self._held.append(delta)
        else:
            self._passed.append(delta)
            self._calls_passed += len(names)

    def take_passed(self) -> list[Delta]:
        passed, self._passed = self._passed, []
        return passed

    def release(self, reply: Reply, *, is_as_decoded: bool) -> list[Delta]:
        if is_as_decoded:
            return self._passed + self._held
        calls = list(enumerate(reply.to_message().get("tool_calls", ())))
        unsent = [{"tool_calls": [{"index": index, **call}]} for index, call in calls[self._calls_passed :]]
        return self._passed + unsent

    def _will_stand(self, name: str) -> bool:
        if name not in self._steerable or self._program.fragments[name].unenforced:
            return False
        return not any(bend.site == "name" for bend in self._cursor.review().bends)
