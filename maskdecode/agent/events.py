"""The events that a reply and a result make, whether they happen now or are read from a history."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from maskdecode.agent.policy import Event
from maskdecode.spec.reply import Call


def reply_events(calls: Sequence[Call], *, is_text: bool = True) -> list[Event]:
    if calls:
        return [Event("call", call.name, arguments=deepcopy(call.arguments)) for call in calls]
    return [Event("text")] if is_text else []


def result_event(call: Call, result: Any, *, failed: bool | None) -> Event:
    arguments = deepcopy(call.arguments)
    return Event("failure" if failed else "success", call.name, arguments=arguments, result=result)
