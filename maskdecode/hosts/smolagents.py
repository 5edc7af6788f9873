"""A smolagents model whose tool calls are always valid."""

# ruff: noqa: E402
from maskdecode.hosts._extras import require

require("smolagents", extra="smolagents")

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from smolagents import ChatMessage, MessageRole, Model, TokenUsage, Tool
from smolagents.models import get_tool_json_schema

import maskdecode as md
from maskdecode.hosts._local import Chooser, History, LocalModel

__all__ = ["MaskedModel"]

CALLS_HEADING = "\nCalls: "
"""smolagents forgets a call that failed but keeps the reply's text, so the text ends in the calls."""


class MaskedModel(Model):
    """A loaded transformers model for `ToolCallingAgent`.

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
        super().__init__(model_id=model.name_or_path)
        self._choice, self._parallel = md.as_choice(tool_choice), parallel_tool_calls

    @property
    def stats(self) -> Any:
        """Tokens reused from the KV cache, prefilled, forced and sampled so far."""
        return self._local.decoder.stats

    def generate(
        self,
        messages: Sequence[ChatMessage | dict[str, Any]],
        stop_sequences: list[str] | None = None,
        response_format: dict[str, str] | None = None,
        tools_to_call_from: list[Tool] | None = None,
        **options: Any,
    ) -> ChatMessage:
        if response_format is not None:
            raise md.MaskdecodeError("MaskedModel masks tool calls only: use a tool, not response_format.")
        choice = md.as_choice(options.pop("tool_choice", self._choice))
        if not self._parallel:
            choice = replace(choice, max_calls=1)
        tools = [_definition(tool) for tool in tools_to_call_from or ()]
        if not tools:  # a plan, a summary or a CodeAgent's code
            choice = md.none(max_thinking=choice.max_thinking)
        answer = self._local.answer(
            _transcript(messages), tools, choice, ["final_answer"], stop_sequences or (), **options
        )
        reply = answer.reply
        calls = [{"name": call.name, "arguments": call.arguments, "id": call.id} for call in reply.calls]
        runnable = [{"type": "function", "id": call["id"], "function": call} for call in calls]
        return ChatMessage(
            role=MessageRole.ASSISTANT,
            content=reply.text + (CALLS_HEADING + json.dumps(calls, ensure_ascii=False) if calls else ""),
            tool_calls=None if any(call.errors for call in reply.calls) else runnable or None,
            raw=reply,
            token_usage=TokenUsage(answer.prompt_tokens, answer.output_tokens),
        )

    def parse_tool_calls(self, message: ChatMessage) -> ChatMessage:
        """Says why there is no call, which the agent shows the model. Prose is never searched for one."""
        if message.tool_calls:
            return message
        reply = message.raw or md.Reply()
        if errors := [error for call in reply.calls for error in call.errors]:
            raise md.MaskdecodeError(f"The arguments are invalid: {'; '.join(errors)}")
        if reply.truncated:
            raise md.MaskdecodeError("The reply reached max_new_tokens before a call was complete.")
        raise md.MaskdecodeError("The reply holds no tool call. To answer, call final_answer.")


def _definition(tool: Tool) -> dict[str, Any]:
    """smolagents describes an input of any type as a string, which a mask would then enforce.

    That suits only `final_answer`, where a small model that may write an object copies the schema.
    """
    definition: dict[str, Any] = get_tool_json_schema(tool)
    for name, schema in definition["function"]["parameters"]["properties"].items():
        if tool.inputs[name]["type"] == "any" and tool.name != "final_answer":
            schema["type"] = "any"
    return definition


def _transcript(messages: Sequence[ChatMessage | dict[str, Any]]) -> History:
    transcript = History()
    calls: list[md.Call] = []  # of the latest reply
    for given in messages:
        message = ChatMessage.from_dict(dict(given)) if isinstance(given, dict) else given
        text = _text(message.content)
        match message.role:
            case MessageRole.SYSTEM:
                transcript.system(text)
            case MessageRole.USER:
                # The framework's own request to carry out a plan must not restart a policy.
                transcript.user(text, from_framework=text == "Now proceed and carry out this plan.")
            case MessageRole.TOOL_CALL if calls:
                pass  # the same calls again, as a Python repr
            case MessageRole.ASSISTANT | MessageRole.TOOL_CALL:
                reply = _reply(text)
                transcript.assistant(reply)
                calls = reply.calls
            case MessageRole.TOOL_RESPONSE if calls:
                observation = text.removeprefix("Observation:\n")
                transcript.result(calls, observation, failed=observation == text)
            case _:
                transcript.user(text, from_framework=True)
    return transcript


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
