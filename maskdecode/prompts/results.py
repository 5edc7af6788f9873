"""Pairs each result in a history with its call. Most templates write no ids, so only the order tells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maskdecode.errors import MaskdecodeError

Message = dict[str, Any]

NO_RESULT = "This call has no result."
"""Keeps the place of a result that is missing before another."""


@dataclass
class _Pair:
    call: Message
    given_id: Any
    result: Message | None = None


def with_results_in_place(messages: Sequence[tuple[str, Message]]) -> list[Message]:
    """Each message comes with its name in errors. Calls are given ids where they lack one of their own."""
    turns: list[tuple[Message, list[_Pair]]] = []
    latest_by_id: dict[str, list[_Pair]] = {}  # the calls of the last turn that used each id
    for where, message in messages:
        latest = turns[-1][1] if turns else []
        pairs = latest_by_id.get(str(message.get("tool_call_id")), latest)
        if message["role"] == "tool" and pairs:
            pair = _answered(pairs, message, where)
            pair.result = message | {"tool_call_id": pair.call["id"], "name": pair.call["function"]["name"]}
        else:  # a result too, if its call was written as text or cut off with the start of the history
            pairs = _pairs(message.get("tool_calls", ()), len(turns))
            latest_by_id |= {pair.given_id: pairs for pair in pairs if pair.given_id}
            if pairs:
                message = message | {"tool_calls": [pair.call for pair in pairs]}
            turns.append((message, pairs))
    return [each for message, pairs in turns for each in (message, *_results(pairs))]


def result_message(identity: str, name: str, text: str) -> Message:
    return {"role": "tool", "content": text, "tool_call_id": identity, "name": name}


def missing_result(identity: str, name: str) -> Message:
    return result_message(identity, name, NO_RESULT)


def _pairs(calls: Sequence[Message], turn: int) -> list[_Pair]:
    pairs, taken = [], set()
    for position, call in enumerate(calls):
        given = None if call["id"] in (None, "") else str(call["id"])
        identity = f"call{turn}x{position}" if given is None or given in taken else given
        taken.add(identity)
        pairs.append(_Pair(call | {"id": identity}, given))
    return pairs


def _answered(pairs: list[_Pair], result: Message, where: str) -> _Pair:
    """The first open call with the result's id. Where either lacks an id, the first of its name."""
    identity, name = result.get("tool_call_id"), result.get("name")
    fitting = [pair for pair in pairs if pair.given_id == str(identity)] or [
        pair
        for pair in pairs
        if (identity in (None, "") or not pair.given_id) and name in (None, pair.call["function"]["name"])
    ]
    waiting = [pair for pair in fitting if pair.result is None]
    if not waiting:
        by_name = f"a call to {name!r}" if name else "a call"
        call = f"the call {identity!r}" if identity else by_name
        fault = "has a result already" if fitting else "is not among those before it"
        raise MaskdecodeError(
            f"{where} holds a result for {call}, which {fault}. Give each call one result, with its id."
        )
    return next((pair for pair in waiting if pair.call["function"]["name"] == name), waiting[0])


def _results(pairs: list[_Pair]) -> list[Message]:
    count = max((position + 1 for position, pair in enumerate(pairs) if pair.result), default=0)
    return [
        pair.result or missing_result(pair.call["id"], pair.call["function"]["name"])
        for pair in pairs[:count]
    ]
