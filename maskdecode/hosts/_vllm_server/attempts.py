"""One turn of a request: if all its calls are refused, the model reads why and answers again. No vLLM here.

The rules are those of `Cursor` and of `agent/`. This drives them with a model that is in another process.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar, cast

import maskdecode as md
from maskdecode.agent.attempts import ATTEMPTS, with_more_refused
from maskdecode.agent.notices import not_run
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.agent.wanted import Attempt, as_wanted
from maskdecode.hosts._request import Admitted
from maskdecode.hosts._vllm_server.relay import Ending, Piece, Relay
from maskdecode.hosts._vllm_server.report import Report
from maskdecode.models.decoder import Decoder, Turn
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.reports.refusals import with_refused
from maskdecode.runtime.watch import StepProbabilities

Result = TypeVar("Result")

_rewriters = ThreadPoolExecutor(64, "maskdecode-rewriter")  # they wait for the model, so they are their own


class InvalidTurn(Exception):
    """The model wrote something that the mask could not prevent, and that a client must not act on."""


class ServedModel(Protocol):
    """For one sample of one request."""

    def room(self, length: int) -> int:
        """How many tokens the request may still have behind a sequence this long."""

    def write(
        self, prompt: list[int], cursor: Cursor, *, is_rewrite: bool
    ) -> AsyncGenerator[list[int], None]:
        """The tokens behind `cursor`, under its rules. In a rewrite they are the likeliest."""

    def watched(self) -> Sequence[StepProbabilities]:
        """A step for each token of the last `write`."""

    async def favourite(self, sequence: list[int]) -> int:
        """The likeliest next token, with no mask."""


class _Paragraphs:
    """The text that a client gets. That of each attempt is a paragraph of its own."""

    def __init__(self) -> None:
        self.has_any, self._gap = False, ""

    def begin_attempt(self) -> None:
        self._gap = "\n\n" if self.has_any else ""

    def joined(self, piece: Piece) -> Piece:
        if not piece.text:
            return piece
        gap, self._gap, self.has_any = self._gap, "", True
        return piece._replace(text=gap + piece.text)


async def take_turn(
    model: ServedModel, admitted: Admitted, prompt: list[int], ending: Ending, streams: bool, report: Report
) -> AsyncGenerator[Piece, None]:
    """What the client may have so far. Without a stream, that is one piece, of the last attempt."""
    guide, choice = admitted.guide, admitted.choice
    refused: list[md.Call] = []
    text = _Paragraphs()
    while True:
        report.attempts += 1
        beginning = Cursor.begin(guide.engine, choice, prompt)
        relay, output = Relay(guide, choice, prompt, ending, streams, admitted.custom_tools), list[int]()
        unsent = Piece()
        text.begin_attempt()
        async with aclosing(model.write(prompt, beginning, is_rewrite=False)) as chunks:
            async for tokens in chunks:
                output += tokens
                unsent = unsent.then(relay.read(tokens))
                if streams:
                    yield text.joined(unsent)
                    unsent = Piece()
        unsent = unsent.then(relay.finish())
        turn = await asyncio.to_thread(_judged, beginning, output, model.watched(), relay.reply)
        attempt = with_more_refused(
            await _as_wanted(model, guide, prompt, turn), refused, refuses_invalid=True
        )
        refused += attempt.refused
        report.reply = reply = replace(
            with_refused(attempt.written, attempt.refused, choice), refused=refused
        )
        report.invalid += _causes(turn, guide, choice)
        if reply.calls or not attempt.refused or report.attempts == ATTEMPTS:
            break
        try:
            prompt = await asyncio.to_thread(
                _prompt_behind, guide, admitted.template_options, prompt, attempt
            )
        except md.MaskdecodeError:  # the chat template has no place for a result
            break
        if model.room(len(prompt)) < 1:
            break
        if streams and unsent.text:
            yield text.joined(unsent)

    if reply.errors and not (reply.truncated or attempt.refused):
        raise InvalidTurn(f"The model's turn is invalid: {'; '.join(reply.errors[:3])}")
    unsent = text.joined(unsent)
    if refused and not (reply.calls or text.has_any):
        report.is_refusal = True
        unsent = unsent._replace(text=f"The call to {refused[-1].name} did not run: {refused[-1].errors[0]}")
    yield unsent.then(relay.release(reply))


def _retraced(cursor: Cursor, tokens: list[int], steps: Sequence[StepProbabilities]) -> Cursor:
    for token, step in zip(tokens, steps, strict=True):
        if not cursor.finished:  # the request may ignore end tokens
            cursor.note(step)
            cursor = cursor.after(token)
    return cursor


def _judged(
    beginning: Cursor, output: list[int], steps: Sequence[StepProbabilities], reply: md.Reply
) -> Turn:
    end = _retraced(beginning, output, steps)
    verdict = end.verdict(reply)
    return Turn(
        ids=end.output,
        reply=verdict.with_refusals(),
        stopped_in_call=verdict.stopped_in_call,
        verdict=verdict,
    )


def _causes(turn: Turn, guide: md.Guide, choice: md.Choice) -> list[str]:
    """Why this attempt is invalid, if it is, in words that hold nothing of the request or the turn."""
    reply, program = turn.verdict.reply, guide.engine.program_for(choice)
    if broken := [program.fragments.get(call.name) for call in reply.calls if call.errors]:
        subject = "a call"
    elif not reply.errors or reply.truncated:
        return []
    elif program.answer:
        subject, broken = "the answer", [program.answer]
    else:
        return ["it ended without the call that it had to hold"]
    keywords = sorted({gap.keyword for fragment in broken if fragment for gap in fragment.unenforced})
    return [f"{subject} breaks its schema, of which the mask cannot enforce {keywords!r:.200}"]


def _prompt_behind(
    guide: md.Guide, options: Mapping[str, Any] | None, prompt: list[int], attempt: Attempt
) -> list[int]:
    transcript = Transcript(Template(guide, None, options or {}), tuple(prompt)).close_turn(attempt.ids)
    for place, call in enumerate(attempt.refused):
        result = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": not_run(call)}
        transcript = transcript.hold(place, result)
    return list(transcript.open_turn().ids)


async def _as_wanted(model: ServedModel, guide: md.Guide, prompt: list[int], turn: Turn) -> Attempt:
    decoder = _BlockingDecoder(model)
    room = len(turn.ids) + model.room(len(prompt) + len(turn.ids))
    passes = as_wanted(cast(Decoder, decoder), guide, prompt, turn, room)
    if not turn.verdict.overruled:
        return _result_of(passes)
    try:
        return await asyncio.get_running_loop().run_in_executor(_rewriters, _result_of, passes)
    finally:
        decoder.close()


def _result_of(passes: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(passes)
        except StopIteration as stop:
            result: Result = stop.value
            return result


class _BlockingDecoder:
    """What `as_wanted` asks of a `Decoder`, for a thread. The model itself runs on the event loop."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self._loop = model, asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._is_closed = False

    def close(self) -> None:
        """Frees the thread and the engine, if the client has left."""
        self._is_closed = True
        if self._task:
            self._task.cancel()

    def rewrite(self, prompt: list[int], cursor: Cursor, room: int) -> Generator[None, None, Cursor]:
        async def written() -> list[int]:
            async with aclosing(self._model.write(prompt, cursor, is_rewrite=True)) as chunks:
                return [token async for tokens in chunks for token in tokens]

        yield
        with suppress(md.MaskdecodeError):  # the wanted name is none that a catalog may have
            if self._model.room(len(prompt) + cursor.length) > 0:
                return _retraced(cursor, self._wait_for(written), self._model.watched())
        return cursor

    def favourite(self, sequence: list[int]) -> int:
        return self._wait_for(lambda: self._model.favourite(sequence))

    def _wait_for(self, work: Callable[[], Awaitable[Result]]) -> Result:
        async def unless_closed() -> Result:
            if self._is_closed:
                raise asyncio.CancelledError
            self._task = asyncio.current_task()
            return await work()

        return asyncio.run_coroutine_threadsafe(unless_closed(), self._loop).result()
