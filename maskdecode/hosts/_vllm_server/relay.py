"""What of a turn may be sent to the client, and when. It needs no vLLM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.hosts._shared.stops import before_partial_stop, before_stop


class InvalidTurn(Exception):
    """The model wrote something that the mask could not prevent, and that a client must not act on."""


class Piece(NamedTuple):
    thinking: str
    text: str
    calls: list[dict[str, Any]]  # OpenAI's deltas, at most one for each call


class Relay:
    """Reads one turn. Its calls go out as they are written only if the mask alone makes them valid."""

    def __init__(
        self, guide: md.Guide, choice: md.Choice, prompt: Sequence[int], stops: Sequence[str], streams: bool
    ) -> None:
        self._stream, self._stops = guide.stream(after=prompt, choice=choice), stops
        self._holds_calls = bool(guide.unenforced or choice.values or stops) or not streams
        self._calls: dict[int, dict[str, Any]] = {}
        self._text = ""
        self._gather(self._stream.feed([]))
        self._text = ""  # the client has the text that it began the turn with

    def read(self, tokens: Sequence[int], finished: bool) -> Piece:
        """Raises `InvalidTurn` with the last tokens, if a call or the answer is invalid."""
        thinking = self._gather(self._stream.feed(tokens) + (self._stream.finish() if finished else []))
        calls = []
        if finished or not self._holds_calls:
            calls, self._calls = list(self._calls.values()), {}
        if finished:
            _check(self._stream.reply)
            if self._holds_calls:
                del calls[len(self._stream.reply.calls) :]  # one that was cut off
        return Piece(thinking, self._take_text(finished), calls)

    def _gather(self, deltas: list[dict[str, Any]]) -> str:
        """Keeps the text and the calls, and returns the thinking."""
        self._text += "".join(delta.get("content", "") for delta in deltas)
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            if (begun := self._calls.setdefault(call["index"], call)) is not call:
                begun["function"]["arguments"] += call["function"]["arguments"]
        return "".join(delta.get("reasoning_content", "") for delta in deltas)

    def _take_text(self, finished: bool) -> str:
        """The tokens include the stop string that ended the turn, which the text must not."""
        cut = before_stop if finished else before_partial_stop
        text = cut(self._text, self._stops)
        self._text = self._text.removeprefix(text)
        return text


def _check(reply: md.Reply) -> None:
    faults = [f"the call to {call.name!r}: {error}" for call in reply.calls for error in call.errors]
    if not reply.truncated:  # which the client learns from the reason for finishing
        faults += reply.errors
    if faults:
        raise InvalidTurn(f"The model's turn is invalid, and may be tried again: {'; '.join(faults[:3])}")
