"""All that a conversation has come to, as one value. A change that fails half-way is simply not adopted."""

import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

from maskdecode.agent.notices import NOT_RUN, not_run
from maskdecode.agent.observations import Variation
from maskdecode.agent.policy import Event, reply_events, result_event
from maskdecode.agent.transcript import Transcript
from maskdecode.agent.wanted import Attempt
from maskdecode.guide import Guide, changed
from maskdecode.prompts.results import NO_RESULT, Message
from maskdecode.prompts.tool_changes import ToolChanges
from maskdecode.spec.reply import Call

_OPENAI_KEYS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")


@dataclass(frozen=True, eq=False)
class ConversationState:
    guide: Guide
    transcript: Transcript
    messages: tuple[Message, ...] = ()  # the same chat in OpenAI's shape, without its system prompt
    events: tuple[Event, ...] = ()
    open_calls: tuple[Call, ...] = ()  # those of the latest reply that have no result yet
    steps: int = 0
    noted_tools: tuple[str, ...] | None = None  # those that the latest step allowed
    notices: tuple[str, ...] = ()  # what the model is to be told before its next turn
    added_tools: tuple[str, ...] = ()  # the names of those that `guide` did not begin with
    replaced_tools: tuple[str, ...] = ()  # and of those whose definitions have changed since
    variation: Variation | None = None  # never drawn from: each result draws from a copy

    @property
    def prompt_length(self) -> int:
        """Of a turn that began now."""
        return len(self.transcript.open_turn().ids)

    def with_changes(self, changes: ToolChanges) -> Self:
        """Only the guide follows them. What they have to tell the model is for the caller to write."""
        known = self.guide.engine.program.fragments
        added = [name for name in changes.defined if name not in known]
        replaced = [name for name in changes.defined if name in known and name not in self.replaced_tools]
        return replace(
            self,
            guide=changed(self.guide, list(changes.defined.values()), changes.masked),
            added_tools=(*self.added_tools, *added),
            replaced_tools=(*self.replaced_tools, *replaced),
        )

    def with_user(self, text: str) -> Self:
        return replace(self._with_text(text), events=(*self.events, Event("user")))

    def with_notices(self, *notices: str) -> Self:
        return replace(self, notices=(*self.notices, *filter(None, notices)))

    def with_notices_written(self) -> Self:
        """They go in the user's voice, the only one that every template takes mid-chat, but are no event."""
        return replace(self._with_text("\n\n".join(self.notices)), notices=()) if self.notices else self

    def with_attempt(self, attempt: Attempt, transcript: Transcript, *, unfinished: bool = False) -> Self:
        """`transcript` ends in the attempt's own tokens. An `unfinished` reply is no answer to the policy.

        A refused call gets its result at once. It never began, so the policy hears only that it failed.
        """
        calls = attempt.written.calls
        standing = [call for call in calls if call.id not in {each.id for each in attempt.refused}]
        state = replace(
            self,
            transcript=transcript,
            messages=(*self.messages, attempt.written.to_message()),
            events=(*self.events, *reply_events(standing, is_text=not (calls or unfinished))),
            open_calls=deepcopy(tuple(calls)),  # a handler may change the arguments that it is given
        )
        for call in attempt.refused:
            reason = not_run(call)
            state = state.with_result(call, reason, result_event(call, reason, failed=True))
        return state

    def with_result(self, call: Call, text: str, event: Event) -> Self:
        """Templates put the results of parallel calls in one turn, so those are written out together."""
        start = results_start(self.messages)
        ranks = {each["id"]: rank for rank, each in enumerate(self.messages[start - 1]["tool_calls"])}
        message = {"role": "tool", "tool_call_id": call.id, "content": text}
        results = sorted((*self.messages[start:], message), key=lambda each: ranks[each["tool_call_id"]])
        still_open = tuple(each for each in self.open_calls if each.id != call.id)
        transcript = self.transcript.hold(ranks[call.id], message | {"name": call.name})
        return replace(
            self,
            transcript=transcript if still_open else transcript.add(),
            messages=(*self.messages[:start], *results),
            events=(*self.events, event),
            open_calls=still_open,
        )

    def with_history(self, messages: Sequence[Message]) -> Self:
        """An empty state, begun with these. They are as `read_messages` gives them."""
        events: list[Event] = []
        waiting: dict[str, Call] = {}
        for message in messages:
            if message["role"] != "tool":
                waiting = {each["id"]: _call(each) for each in message.get("tool_calls", ())}
            if message["role"] == "user":
                events.append(Event("user"))
            elif message["role"] == "assistant":
                events += reply_events(list(waiting.values()))
            elif message.get("tool_call_id") in waiting and message["content"] != NO_RESULT:
                call = waiting.pop(message["tool_call_id"])
                has_failed = message.get("is_error") or message["content"].startswith(NOT_RUN)
                events.append(result_event(call, message["content"], failed=has_failed))
        end = results_start(messages) if waiting else len(messages)
        held = [result for result in messages[end:] if result["content"] != NO_RESULT]
        state = replace(
            self,
            transcript=self.transcript.add(*messages[:end]),
            messages=tuple(map(_in_openai_shape, (*messages[:end], *held))),
            events=tuple(events),
            open_calls=deepcopy(tuple(waiting.values())),
        )
        return state.with_results_held()

    def with_results_held(self) -> Self:
        """For a transcript made from ids: while a call is open, the results of the others are not in them."""
        if not self.open_calls:
            return self
        start, transcript = results_start(self.messages), self.transcript
        calls = self.messages[start - 1]["tool_calls"]
        ranks = {each["id"]: rank for rank, each in enumerate(calls)}
        for message in self.messages[start:]:
            rank = ranks[message["tool_call_id"]]
            transcript = transcript.hold(rank, message | {"name": calls[rank]["function"]["name"]})
        return replace(self, transcript=transcript)

    def _with_text(self, text: str) -> Self:
        message = {"role": "user", "content": text}
        messages = (*self.messages, message)
        return replace(self, transcript=self.transcript.add(message), messages=messages, open_calls=())


def results_start(messages: Sequence[Message]) -> int:
    """Where the results at the end of `messages` begin."""
    start = len(messages)
    while start and messages[start - 1]["role"] == "tool":
        start -= 1
    return start


def _call(written: Message) -> Call:
    name, arguments = written["function"]["name"], written["function"]["arguments"]
    if isinstance(arguments, str):
        return Call(name, {}, written["id"], ["the arguments are not a JSON object"])
    return Call(name, deepcopy(arguments), written["id"])


def _in_openai_shape(message: Message) -> Message:
    plain = {key: message[key] for key in _OPENAI_KEYS if key in message}
    if "tool_calls" in plain:
        plain["tool_calls"] = deepcopy(plain["tool_calls"])
        for function in (call["function"] for call in plain["tool_calls"]):
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return plain
