"""What users and tools add to a conversation, as functions from one state to the next."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from maskdecode.agent import notices
from maskdecode.agent.observations import as_data, as_text, is_failure
from maskdecode.agent.policy import Event, result_event
from maskdecode.agent.state import ConversationState
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.agent.workspace import Workspace
from maskdecode.errors import ContextError, MaskdecodeError, MaskdecodeWarning, ToolError
from maskdecode.guide import Guide
from maskdecode.models.decoder import Decoder
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.results import Message
from maskdecode.prompts.tool_changes import ToolChanges, is_reference, split_references
from maskdecode.spec.reply import Call
from maskdecode.spec.tools import read_tools


@dataclass(frozen=True)
class MessageWriter:
    """Writes things out for one conversation, and keeps them within its decoder's window."""

    decoder: Decoder
    system: str | None
    template_options: Mapping[str, Any]
    workspace: Workspace | None

    def begin(self, guide: Guide, history: Sequence[Message], changes: ToolChanges) -> ConversationState:
        """`changes` are those that `history` has as text."""
        calls = [call["function"] for message in history for call in message.get("tool_calls", ())]
        parts = [self.system, *(each["content"] for each in history), *(each["arguments"] for each in calls)]
        self.decoder.require_room_for("".join(as_text(part) for part in parts if part))
        state = ConversationState(guide, self._empty_transcript(guide))
        state = state.with_changes(changes)
        return self._with_room(state.with_history(history)) if history else state

    def user(self, text: str, state: ConversationState) -> ConversationState:
        if not isinstance(text, str):
            raise MaskdecodeError(f"A user's message is a str, not a {type(text).__name__}.")
        self.decoder.require_room_for(text := as_text(text))
        return self._with_room(state.with_user(text))

    def task(self, task: str | None, notice: str, state: ConversationState) -> ConversationState:
        """The start of a run. One that continues another is not given the same `notice` again."""
        for call in state.open_calls:  # running one again could repeat its effect
            state = self.result(call, InterruptedError(notices.NO_RESULT), state)
        if task is not None:
            state = self.user(task, state)
        elif any(notice in message["content"] for message in state.messages):
            return state
        return state if notice in state.notices else state.with_notices(notice)

    def add_tools(self, tools: Any, state: ConversationState) -> ConversationState:
        program = state.guide.engine.program
        names: list[str] = []
        if isinstance(tools, list | tuple):
            names = [each for each in tools if isinstance(each, str)]
            tools = [each for each in tools if not isinstance(each, str)]
        listed = tuple(program.listed)  # a name that is in use is not taken over
        changes = ToolChanges(program)
        for tool in read_tools(tools, behind=listed)[len(listed) :]:
            changes.define(tool)
            if tool.defer_loading:
                changes.masked[tool.name] = "deferred"
            else:
                names.append(tool.name)
        return self._announced(changes.add(names), changes, state)

    def remove_tools(self, names: Any, state: ConversationState) -> ConversationState:
        names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if not all(isinstance(name, str) for name in names):
            raise ToolError(f"remove_tools takes the names of tools, not {names!r:.60}.")
        changes = ToolChanges(state.guide.engine.program)
        return self._announced(changes.remove(names), changes, state)

    def _announced(self, notice: str, changes: ToolChanges, state: ConversationState) -> ConversationState:
        state = state.with_changes(changes)
        if not state.transcript.ids:  # nothing is written yet, so the list at the top can still change
            return replace(state, transcript=self._empty_transcript(state.guide))
        if not notice:
            return self._with_room(state)
        state = state.with_notices(as_text(notice))
        written = self._with_room(state.with_notices_written())
        return state if state.open_calls else written

    def _empty_transcript(self, guide: Guide) -> Transcript:
        return Transcript(Template(guide, self.system, self.template_options))

    def result(
        self,
        given: Call,
        result: Any,
        state: ConversationState,
        *,
        failed: bool = False,
        reply_room: int | None = None,
    ) -> ConversationState:
        """With `reply_room`, a result that leaves no room for a reply is cut and not refused."""
        call = next((each for each in state.open_calls if each.id == given.id), None)
        if call is None:
            raise MaskdecodeError(
                f"This call of {given.name!r} is not waiting for a result. Observe each call of the latest "
                "reply once, before the next step or user message."
            )
        text = as_text(result)
        event = result_event(call, as_data(result), failed=failed or is_failure(result))
        if isinstance(result, list | tuple) and any(map(is_reference, result)):
            return self._loaded(call, result, event, state, must_go_on=reply_room is not None)
        if self.workspace:
            text = self.workspace.shorten(text)
        if variation := deepcopy(state.variation):
            text = variation.lay_out(call.name, text)
            state = replace(state, variation=variation)
        showing = partial(state.with_result, call, event=event)
        if reply_room is not None and (window := self.decoder.window):
            half = max(window - state.prompt_length, 0) // 2
            return self._fitted(text, showing, window - min(reply_room, half), window - half)
        self.decoder.require_room_for(text)
        return self._with_room(showing(text))

    def _loaded(
        self, call: Call, blocks: Sequence[Any], event: Event, state: ConversationState, *, must_go_on: bool
    ) -> ConversationState:
        """A result that refers to tools. They are announced as added ones are, or else none is loaded."""
        changes = ToolChanges(state.guide.engine.program)
        try:
            rest, names = split_references(blocks)
            notice = changes.load(names)
            loaded = [name for name in names if name not in changes.masked]
            summary = f"Loaded: {', '.join(loaded)}" if loaded else notice
            (message,) = read_messages([{"role": "tool", "content": [*rest, summary]}])
            shown = state.with_result(call, as_text(message["content"]), event)
            return self._announced(notice if loaded else "", changes, shown)
        except MaskdecodeError as error:
            if not must_go_on:
                raise
            return self.result(call, error, state)

    def _fitted(
        self, text: str, showing: Callable[[str], ConversationState], most: int, most_if_cut: int
    ) -> ConversationState:
        """The limits are on the next prompt's length."""
        with suppress(ContextError):
            self.decoder.require_room_for(text)
            whole = showing(text)
            if whole.prompt_length <= most or len(text) <= len(notices.shortened(text, 0)):
                return whole
        kept = min(len(text) * 3 // 4, 4 * most_if_cut)
        while (cut := showing(notices.shortened(text, kept))).prompt_length > most_if_cut and kept:
            kept = kept * 3 // 4
        warnings.warn(
            f"A result of {len(text):,} characters does not fit the context window, so the model reads only "
            f"the first {kept:,}. Its event has all of it. With a workspace, the model could read the rest.",
            MaskdecodeWarning,
            stacklevel=1,
        )
        return cut

    def _with_room(self, state: ConversationState) -> ConversationState:
        self.decoder.require_room(state.prompt_length)
        return state
