"""What users and tools add to a conversation, as functions from one ledger to the next."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from maskdecode.agent import notices
from maskdecode.agent.decoder import Decoder
from maskdecode.agent.ledger import Ledger
from maskdecode.agent.observations import Variation, as_data, as_text, is_failure
from maskdecode.agent.policy import Event
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.agent.workspace import Workspace
from maskdecode.errors import ContextError, MaskdecodeError, MaskdecodeWarning
from maskdecode.guide import Guide
from maskdecode.spec.reply import Call
from maskdecode.text.results import Message


@dataclass(frozen=True)
class Scribe:
    """Writes things out for one conversation, and keeps them within its decoder's window."""

    decoder: Decoder
    system: str | None
    template_options: Mapping[str, Any]
    workspace: Workspace | None
    variation: Variation | None

    def begin(self, guide: Guide, history: Sequence[Message] = ()) -> Ledger:
        calls = [call["function"] for message in history for call in message.get("tool_calls", ())]
        parts = [self.system, *(each["content"] for each in history), *(each["arguments"] for each in calls)]
        self.decoder.require_room_for("".join(as_text(part) for part in parts if part))
        ledger = Ledger(guide, Transcript(Template(guide, self.system, self.template_options)))
        return self._with_room(ledger.with_history(history)) if history else ledger

    def user(self, text: str, ledger: Ledger) -> Ledger:
        if not isinstance(text, str):
            raise MaskdecodeError(f"A user's message is a str, not a {type(text).__name__}.")
        self.decoder.require_room_for(text := as_text(text))
        return self._with_room(ledger.with_user(text))

    def task(self, task: str | None, notice: str, ledger: Ledger) -> Ledger:
        """The start of a run. One that continues another is not given the same `notice` again."""
        for call in ledger.open_calls:  # running one again could repeat its effect
            ledger = self.result(call, InterruptedError(notices.NO_RESULT), ledger)
        if task is not None:
            ledger = self.user(task, ledger)
        elif any(notice in message["content"] for message in ledger.messages):
            return ledger
        return ledger if notice in ledger.notices else ledger.with_notices(notice)

    def tools(self, tools: Any, ledger: Ledger) -> Ledger:
        guide = ledger.guide.extend(tools)
        added = guide.tools[len(ledger.guide.tools) :]
        names = (*ledger.added_tools, *(tool.name for tool in added))
        if not ledger.transcript.ids:  # nothing is written yet, so they join the others
            return replace(self.begin(guide), added_tools=names)
        if not added:
            return ledger
        ledger = replace(ledger, guide=guide, added_tools=names).with_notices(notices.new_tools(added))
        written = self._with_room(ledger.with_notices_written())
        return ledger if ledger.open_calls else written

    def result(
        self, given: Call, result: Any, ledger: Ledger, *, failed: bool = False, reply_room: int | None = None
    ) -> Ledger:
        """With `reply_room`, a result that leaves no room for a reply is cut and not refused."""
        call = next((each for each in ledger.open_calls if each.id == given.id), None)
        if call is None:
            raise MaskdecodeError(
                f"This call of {given.name!r} is not waiting for a result. Observe each call of the latest "
                "reply once, before the next step or user message."
            )
        text, data = as_text(result), as_data(result)
        failed = failed or is_failure(result)
        event = Event("failure" if failed else "success", call.name, arguments=call.arguments, result=data)
        if self.workspace:
            text = self.workspace.shorten(text)
        if self.variation:
            text = self.variation.lay_out(call.name, text)
        showing = partial(ledger.with_result, call, event=event)
        if reply_room is not None and (window := self.decoder.window):
            half = max(window - ledger.prompt_length, 0) // 2
            return self._fitted(text, showing, window - min(reply_room, half), window - half)
        self.decoder.require_room_for(text)
        return self._with_room(showing(text))

    def _fitted(self, text: str, showing: Callable[[str], Ledger], most: int, most_if_cut: int) -> Ledger:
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

    def _with_room(self, ledger: Ledger) -> Ledger:
        self.decoder.require_room(ledger.prompt_length)
        return ledger
