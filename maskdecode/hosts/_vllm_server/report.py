"""What a response says of its turns, in each API's own shapes. It edits vLLM's JSON, and needs no vLLM."""

import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

import maskdecode as md
from maskdecode.hosts._vllm_server.wire import EXTRA_FIELD, Carried

Json = dict[str, Any]


@dataclass
class Report:
    """Of one sample."""

    attempts: int = 0
    reply: md.Reply = field(default_factory=md.Reply)  # the last attempt's, with all that was refused
    invalid: list[str] = field(default_factory=list)  # causes, for the log
    is_refusal: bool = False  # its only text is the server's, and says why no call came


@dataclass
class Exchange:
    """One HTTP request. The middleware makes it, and all the request's tasks share it."""

    carried: Carried = field(default_factory=Carried)
    is_masked: bool = False
    reports: list[Report] = field(default_factory=list)  # in the order of the response's choices
    custom_tools: frozenset[str] = frozenset()
    fault: str | None = None
    is_final: bool = False  # the fault is the model's, so the same request would pay for it again

    def edit(self, body: Json) -> None:
        """Takes a whole response, or one event of a stream."""
        kind = body.get("object") or body.get("type") or ""
        if not self.reports:
            return
        if kind.startswith("chat.completion"):
            self._edit_completion(body)
        elif kind.startswith("response"):
            self._edit_response(body)
        elif kind in ("message", "message_delta"):
            body[EXTRA_FIELD] = self._summary()
            if self.reports[0].is_refusal:
                body.get("delta", body)["stop_reason"] = "refusal"

    def _edit_completion(self, body: Json) -> None:
        for choice in body["choices"]:
            message = choice.get("message") or choice.get("delta") or {}
            if self.reports[choice["index"]].is_refusal and message.get("content"):
                message["refusal"], message["content"] = message["content"], None
            for call in message.get("tool_calls") or ():
                if call.get("function", {}).get("name") in self.custom_tools:
                    function = call.pop("function")
                    text = json.loads(function["arguments"])["input"]
                    call |= {"type": "custom", "custom": {"name": function["name"], "input": text}}
            if choice.get("finish_reason"):
                body[EXTRA_FIELD] = self._summary()

    def _edit_response(self, body: Json) -> None:
        response = body.get("response", body)
        if response.get("object") == "response" and response["status"] != "in_progress":
            response[EXTRA_FIELD] = self._summary()
        if not self.reports[0].is_refusal:
            return
        if body.get("type", "").startswith("response.output_text."):
            body["type"] = body["type"].replace("output_text", "refusal")
            body.pop("logprobs", None)
            if "text" in body:
                body["refusal"] = body.pop("text")
        items = [*response.get("output", ()), body.get("item", {})]
        for part in (body.get("part", {}), *(part for item in items for part in item.get("content") or ())):
            if part.get("type") == "output_text":
                text = part["text"]
                part.clear()
                part |= {"type": "refusal", "refusal": text}

    def _summary(self) -> Json:
        replies = list(enumerate(report.reply for report in self.reports))
        return {
            "attempts": sum(report.attempts for report in self.reports),
            "refused": [
                {
                    "choice": index,
                    "name": call.name,
                    "arguments": json.dumps(call.arguments),
                    "errors": call.errors,
                }
                for index, reply in replies
                for call in reply.refused
            ],
            "steered": [{"choice": index, **entry} for index, reply in replies for entry in _steered(reply)],
        }


current_exchange: ContextVar[Exchange] = ContextVar("exchange")


def _steered(reply: md.Reply) -> Iterator[Json]:
    for entry in reply.steered:
        yield {"call": None, **asdict(entry)}
    for call in reply.calls:
        for entry in call.steered:
            yield {"call": call.id, **asdict(entry)}
