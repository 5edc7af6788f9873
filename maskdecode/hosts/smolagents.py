"""A smolagents model whose tool calls are always valid."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "smolagents", extra="smolagents")

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from smolagents import ChatMessage, MessageRole, Model, TokenUsage, Tool
from smolagents.models import (
    ChatMessageStreamDelta,
    ChatMessageToolCallFunction,
    ChatMessageToolCallStreamDelta,
    get_tool_json_schema,
)

import maskdecode as md
from maskdecode.agent.policy import Chooser
from maskdecode.hosts._shared.local import Ask, History, LocalModel, Served, with_format
from maskdecode.models.worker import in_thread

__all__ = ["MaskedModel"]

CALLS_HEADING = "\nCalls: "
"""smolagents forgets a call that failed but keeps the reply's text, so the text ends in the calls."""


_UNFINISHED = "The reply reached max_new_tokens before a call was complete."


@dataclass
class _LastDelta(ChatMessageStreamDelta):
    raw: md.Reply | None = None  # as on a whole message


class MaskedModel(Model):
    """A loaded transformers model, or a `Llama`, for `ToolCallingAgent`.

    `options` are `max_new_tokens`, `finish` and those of `Decoder`, such as `temperature`.
    A single `generate` call can override `tool_choice`, the budget and the sampling settings.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        policy: Chooser | None = None,
        tool_choice: Any = "required",
        parallel_tool_calls: bool = False,
        compile_options: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._local = LocalModel(model, tokenizer, policy, compile_options, template_options, **options)
        super().__init__(model_id=self._local.decoder.facts.name)
        self._choice, self._parallel = md.as_choice(tool_choice), parallel_tool_calls

    @property
    def stats(self) -> Any:
        """Tokens reused from the KV cache, prefilled, forced and sampled so far."""
        return self._local.decoder.stats

    def generate(
        self,
        messages: Sequence[ChatMessage | dict[str, Any]],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, Any] | None = None,
        tools_to_call_from: list[Tool] | None = None,
        **options: Any,
    ) -> ChatMessage:
        ask = self._ask(messages, stop_sequences, response_format, tools_to_call_from, options)
        outcome = self._local.answer(ask)
        reply = outcome.reply
        runnable = [{"type": "function", "id": call.id, "function": _fields(call)} for call in reply.calls]
        return ChatMessage(
            role=MessageRole.ASSISTANT,
            content=reply.text + _calls_text(reply),
            tool_calls=runnable or None,
            raw=reply,
            token_usage=TokenUsage(outcome.prompt_tokens, outcome.output_tokens),
        )

    def generate_stream(
        self,
        messages: Sequence[ChatMessage | dict[str, Any]],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, Any] | None = None,
        tools_to_call_from: list[Tool] | None = None,
        **options: Any,
    ) -> Iterator[ChatMessageStreamDelta]:
        """Text and arguments as they are decoded. The last delta has the usage, and the `Reply` as `raw`."""
        ask = self._ask(messages, stop_sequences, response_format, tools_to_call_from, options)
        begun = 0
        with closing(in_thread(self._local.stream(ask))) as items:
            while not isinstance(item := next(items), Served):
                for delta in item:
                    if delta.get("content"):
                        yield ChatMessageStreamDelta(delta["content"])
                    for call in delta.get("tool_calls", ()):
                        begun = call["index"] + 1
                        yield ChatMessageStreamDelta(
                            tool_calls=[_piece(call["index"], call.get("id"), **call["function"])]
                        )
        usage = TokenUsage(item.prompt_tokens, item.output_tokens)
        yield _LastDelta(_calls_text(item.reply), _withdrawals(item.reply, begun) or None, usage, item.reply)

    def parse_tool_calls(self, message: ChatMessage) -> ChatMessage:
        """Says why there is no call, which the agent shows the model. Prose is never searched for one."""
        if message.tool_calls:
            return message
        reply = message.raw or md.Reply()
        if errors := [error for call in reply.refused[-1:] for error in call.errors]:
            raise md.MaskdecodeError(f"Not run: {'; '.join(errors)}")
        if reply.truncated:
            raise md.MaskdecodeError(_UNFINISHED)
        raise md.MaskdecodeError("The reply holds no tool call. To answer, call final_answer.")

    def _ask(
        self,
        messages: Sequence[ChatMessage | dict[str, Any]],
        stop: list[str] | None,
        response_format: Any,
        given_tools: list[Tool] | None,
        options: dict[str, Any],
    ) -> Ask:
        choice = md.as_choice(options.pop("tool_choice", self._choice))
        if not self._parallel:
            choice = replace(choice, max_calls=1)
        tools = [_definition(tool) for tool in given_tools or ()]
        if not tools:  # a plan, a summary or a CodeAgent's code
            choice = md.none(max_thinking=choice.max_thinking)
        choice = with_format(choice, response_format)
        return Ask(_history(messages), tools, choice, ["final_answer"], stop or (), options)


def _fields(call: md.Call) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments, "id": call.id}


def _calls_text(reply: md.Reply) -> str:
    return (
        CALLS_HEADING + json.dumps(list(map(_fields, reply.calls)), ensure_ascii=False) if reply.calls else ""
    )


def _piece(
    index: int, id: str | None = None, name: str = "", arguments: str = ""
) -> ChatMessageToolCallStreamDelta:
    return ChatMessageToolCallStreamDelta(index, id, "function", ChatMessageToolCallFunction(arguments, name))


def _withdrawals(reply: md.Reply, begun: int) -> list[ChatMessageToolCallStreamDelta]:
    """A call that was cut off cannot be taken back, only renamed. The agent shows the model that name."""
    return [_piece(index, name=f"(Not run. {_UNFINISHED})") for index in range(len(reply.calls), begun)]


def _definition(tool: Tool) -> dict[str, Any]:
    """smolagents describes an input of any type as a string, which a mask would then enforce.

    That suits only `final_answer`, where a small model that may write an object copies the schema.
    """
    definition: dict[str, Any] = get_tool_json_schema(tool)
    for name, schema in definition["function"]["parameters"]["properties"].items():
        if tool.inputs[name]["type"] == "any" and tool.name != "final_answer":
            schema["type"] = "any"
    return definition


def _history(messages: Sequence[ChatMessage | dict[str, Any]]) -> History:
    history = History()
    calls: list[md.Call] = []  # of the latest reply
    for given in messages:
        message = ChatMessage.from_dict(dict(given)) if isinstance(given, dict) else given
        text = _text(message.content)
        match message.role:
            case MessageRole.SYSTEM:
                history.system(text)
            case MessageRole.USER:
                # The framework's own request to carry out a plan must not restart a policy.
                history.user(text, from_framework=text == "Now proceed and carry out this plan.")
            case MessageRole.TOOL_CALL if calls:
                pass  # the same calls again, as a Python repr
            case MessageRole.ASSISTANT | MessageRole.TOOL_CALL:
                reply = _reply(text)
                history.assistant(reply)
                calls = reply.calls
            case MessageRole.TOOL_RESPONSE if calls:
                observation = text.removeprefix("Observation:\n")
                history.result(calls, observation, failed=observation == text)
            case _:
                history.user(text, from_framework=True)
    return history


def _reply(content: str) -> md.Reply:
    # smolagents strips the content, and with it the heading's newline if there was no text.
    text, heading, calls = f"\n{content}".rpartition(CALLS_HEADING)
    try:
        if heading:
            return md.Reply(text=text[1:], calls=[md.Call(**call) for call in json.loads(calls)])
    except (ValueError, TypeError):
        pass  # prose that happens to hold the heading
    return md.Reply(text=content)


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := [part["type"] for part in content if part["type"] != "text"]:
        raise md.MaskdecodeError(f"MaskedModel reads text only: remove the {other[0]} from the messages.")
    return "\n".join(part["text"] for part in content)
