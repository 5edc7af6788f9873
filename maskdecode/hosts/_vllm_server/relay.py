"""What of a turn may be sent to the client, and when. It needs no vLLM."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.hosts._shared.stops import before_partial_stop, before_stop
from maskdecode.runtime.reports.refusals import steerable_names


class Piece(NamedTuple):
    thinking: str = ""
    text: str = ""
    calls: Sequence[dict[str, Any]] = ()  # OpenAI's deltas, at most one for each call

    def then(self, later: "Piece") -> "Piece":
        return Piece(self.thinking + later.thinking, self.text + later.text, [*self.calls, *later.calls])


class Ending(NamedTuple):
    """What may end a turn at any place, even inside a call."""

    strings: Sequence[str] = ()
    tokens: Collection[int] = ()
    is_shown: bool = False  # the text keeps it


class Relay:
    """Reads one attempt. A delta cannot be recalled, so calls are held from the first that may be refused."""

    def __init__(
        self,
        guide: md.Guide,
        choice: md.Choice,
        prompt: Sequence[int],
        ending: Ending,
        streams: bool,
        whole: Collection[str] = (),
    ) -> None:
        """The calls of the tools in `whole` are never sent in parts."""
        self._stream = guide.stream(after=prompt, choice=choice)
        self._vocabulary, self._ending = guide.engine.codec.vocabulary, ending
        self._stops = () if ending.is_shown else ending.strings
        program = guide.engine.program_for(choice)
        can_stream = streams and not (ending.strings or ending.tokens)
        steerable = steerable_names(program, choice) if can_stream else ()
        self._will_stand = {name for name in steerable if not program.fragments[name].unenforced}
        self._will_stand -= set(whole)
        self._unsent: dict[int, dict[str, Any]] = {}  # by the call's index
        self._streamed = 0  # calls
        self._text = ""
        self._gather(self._stream.feed([]))
        self._text = ""  # the client has the text that it began the turn with

    @property
    def reply(self) -> md.Reply:
        return self._stream.reply

    def read(self, tokens: Sequence[int]) -> Piece:
        thinking = self._gather(self._stream.feed(tokens))
        if tokens and tokens[-1] in self._ending.tokens and not self._ending.is_shown:
            thinking += self._gather(self._stream.finish())
            self._text = self._text.removesuffix(self._vocabulary.spell(tokens[-1:]).decode(errors="replace"))
        return Piece(thinking, self._take_text(is_last=False), self._take_streamed())

    def finish(self) -> Piece:
        thinking = self._gather(self._stream.finish())
        return Piece(thinking, self._take_text(is_last=True), self._take_streamed())

    def release(self, reply: md.Reply) -> Piece:
        """The calls that stand and were held: as they were written, unless the model wrote them anew."""
        held = {call.get("id"): call for call in self._unsent.values()}
        calls = [held.get(call["id"], call) for call in reply.to_message().get("tool_calls", ())]
        return Piece(calls=[call | {"index": index} for index, call in enumerate(calls)][self._streamed :])

    def _gather(self, deltas: list[dict[str, Any]]) -> str:
        """Keeps the text and the calls, and returns the thinking."""
        self._text += "".join(delta.get("content", "") for delta in deltas)
        for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
            if (begun := self._unsent.setdefault(call["index"], call)) is not call:
                begun["function"]["arguments"] += call["function"]["arguments"]
            elif call["index"] == self._streamed and call["function"].get("name") in self._will_stand:
                self._streamed += 1
        return "".join(delta.get("reasoning_content", "") for delta in deltas)

    def _take_streamed(self) -> list[dict[str, Any]]:
        return [self._unsent.pop(index) for index in list(self._unsent) if index < self._streamed]

    def _take_text(self, *, is_last: bool) -> str:
        """The tokens include the stop string that ended the turn, which the text must not."""
        text = before_stop(self._text, self._stops)
        if not is_last:
            text = before_partial_stop(text, self._stops)
        self._text = self._text.removeprefix(text)
        return text
