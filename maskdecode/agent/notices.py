"""What the loop itself tells the model."""

import json
from typing import Any

from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Call, Reply

_CUT_OFF = "Your last call was cut off by the token limit and did not run. Call again with shorter arguments."
NOT_RUN = "Not run: "
NO_RESULT = "The run was stopped before this call had a result. It may or may not have taken effect."


def tool_note(allowed: tuple[str, ...], total: int) -> str:
    if not allowed:
        return "No tool is available now. Answer in text."
    if len(allowed) == total:
        return "Every tool is available now."
    return f"Tools available now: {', '.join(allowed)}."


def answer_schema(choice: Choice | None) -> str:
    """The mask holds the model to the schema, but only the prompt can say what its fields mean."""
    if choice is None or choice.answer is None:
        return ""
    return f"Give your final answer as JSON that fits this schema: {_json(choice.answer.declared.shown)}"


def not_run(call: Call) -> str:
    """What the model reads in place of a result."""
    return NOT_RUN + "; ".join(call.errors)


def complaint(reply: Reply, choice: Choice, *, stopped_in_call: bool) -> str:
    """Why the model must try this turn again, if it must."""
    if choice.answer and reply.text and reply.truncated and not reply.calls:
        return "Your answer was cut off by the token limit. Give a shorter one."
    if stopped_in_call:
        return _CUT_OFF
    if choice.answer and reply.errors and not reply.truncated:
        return f"Your answer is not valid: {'; '.join(reply.errors)}. Answer again."
    return ""


def shortened(text: str, kept: int) -> str:
    return f"{text[:kept]}\n[Cut to fit the context: {kept} of {len(text)} characters.]"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
