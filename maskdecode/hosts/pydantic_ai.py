"""A pydantic-ai model whose tool calls, structured output included, are always valid."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "pydantic_ai", extra="pydantic-ai")

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from pydantic_ai import messages as parts
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse, sendable_request_parts
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

import maskdecode as md
from maskdecode.agent.policy import Chooser
from maskdecode.hosts._shared.local import Ask, Deltas, History, LocalModel, Served, decoding_options
from maskdecode.models.worker import off_loop

__all__ = ["MaskedModel"]

PROVIDER = "maskdecode"

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed")


class _Notice(parts.UserPromptPart):
    """What pydantic-ai says in the user's voice, such as a validator's feedback. It is no `user` event."""


class MaskedModel(Model):
    """A loaded transformers model, or a `Llama`, for `Agent`.

    `options` are `max_new_tokens`, `finish` and those of `Decoder`, such as `repetition_penalty`.
    pydantic-ai's own model settings take precedence over them.
    """

    unsupported_settings = frozenset({"presence_penalty", "frequency_penalty", "logit_bias"})

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        policy: Chooser | None = None,
        settings: ModelSettings | None = None,
        compile_options: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        profile: Any = {
            "supports_thinking": True,  # or pydantic-ai drops the `thinking` setting before we see it
            "supports_json_schema_output": True,
            "native_output_requires_schema_in_instructions": True,  # a mask cannot say what a field means
        }
        super().__init__(settings=settings, profile=profile)
        self._local = LocalModel(model, tokenizer, policy, compile_options, template_options, **options)

    @property
    def model_name(self) -> str:
        return self._local.decoder.facts.name

    @property
    def system(self) -> str:
        return PROVIDER

    @property
    def stats(self) -> Any:
        """Tokens reused from the KV cache, prefilled, forced and sampled so far."""
        return self._local.decoder.stats

    def prepare_messages(
        self,
        messages: list[parts.ModelMessage],
        model_request_parameters: ModelRequestParameters | None = None,
    ) -> list[parts.ModelMessage]:
        """Marks the user prompts that preparing adds. It may rewrite the real ones, but not their times."""
        times = {
            part.timestamp for each in messages for part in each.parts if type(part) is parts.UserPromptPart
        }

        def marked(part: parts.ModelRequestPart) -> parts.ModelRequestPart:
            if isinstance(part, parts.UserPromptPart) and part.timestamp not in times:
                return _Notice(part.content, timestamp=part.timestamp)
            return part

        return [
            replace(each, parts=list(map(marked, each.parts)))
            if isinstance(each, parts.ModelRequest)
            else each
            for each in super().prepare_messages(messages, model_request_parameters)
        ]

    async def request(
        self,
        messages: list[parts.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> parts.ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        async with aclosing(self._decode(messages, settings or {}, parameters)) as items:
            while not isinstance(outcome := await anext(items), Served):
                pass
        reply = outcome.reply
        return parts.ModelResponse(
            parts=[
                *([parts.ThinkingPart(reply.thinking)] if reply.thinking else []),
                *([parts.TextPart(reply.text)] if reply.text else []),
                *(parts.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls),
            ],
            usage=_usage(outcome),
            model_name=self.model_name,
            provider_name=PROVIDER,
            provider_details=outcome.details,
            finish_reason=_finish_reason(reply),
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[parts.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        async with aclosing(self._decode(messages, settings or {}, parameters)) as items:
            yield _LiveResponse(parameters, self.model_name, items)

    def _decode(
        self, messages: list[parts.ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> AsyncGenerator[Deltas | Served, None]:
        tools = [
            {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.parameters_json_schema,
            }
            for tool in parameters.declared_tool_defs.values()
        ]
        instructions = [part.content for part in self._get_instruction_parts(messages, parameters) or ()]
        choice = _choice(settings.get("tool_choice"), parameters)
        if settings.get("parallel_tool_calls") is False:
            choice = replace(choice, max_calls=1)
        if parameters.thinking is False:
            choice = replace(choice, max_thinking=0)
        native = parameters.output_object if parameters.output_mode == "native" else None
        if native and choice.mode in ("auto", "none"):
            choice = replace(choice, answer=md.answer(native.json_schema).answer)
        outputs = [tool.name for tool in parameters.output_tools]
        options = decoding_options({name: value for name, value in settings.items() if name in _SAMPLING})
        stop = settings.get("stop_sequences") or ()
        ask = Ask(_history(instructions, messages), tools, choice, outputs, stop, options)
        return off_loop(self._local.stream(ask))


@dataclass
class _LiveResponse(StreamedResponse):
    """The private members that it sets and overrides are those that pydantic-ai documents for subclasses."""

    _name: str
    _items: AsyncGenerator[Deltas | Served, None]
    _began: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def _get_event_iterator(self) -> AsyncIterator[parts.ModelResponseStreamEvent]:
        async for item in self._items:
            if self.cancelled:
                await self._items.aclose()
                return
            for delta in self._finish(item) if isinstance(item, Served) else item:
                for event in self._events(delta):
                    yield event

    def _events(self, delta: Mapping[str, Any]) -> Iterator[parts.ModelResponseStreamEvent]:
        manager = self._parts_manager
        if thinking := delta.get("reasoning_content"):
            yield from manager.handle_thinking_delta(vendor_part_id="thinking", content=thinking)
        if text := delta.get("content"):
            yield from manager.handle_text_delta(vendor_part_id="text", content=text)
        for call in delta.get("tool_calls", ()):
            yield from manager.handle_tool_call_delta_events(
                vendor_part_id=call["index"],
                tool_name=call["function"].get("name"),
                args=call["function"]["arguments"],
                tool_call_id=call.get("id"),
            )

    def _finish(self, outcome: Served) -> Deltas:
        """A call that was cut off before its arguments would be run with none. Unfinished JSON is not run."""
        self._usage, self.provider_details = _usage(outcome), outcome.details
        self.finish_reason = _finish_reason(outcome.reply)
        unfinished = self.get().tool_calls[len(outcome.reply.calls) :]
        if not unfinished or unfinished[0].args:
            return []
        return [{"tool_calls": [{"index": len(outcome.reply.calls), "function": {"arguments": "{"}}]}]

    async def close_stream(self) -> None:
        if not self._items.ag_running:  # type: ignore[attr-defined]  # or else its reader closes it
            await self._items.aclose()

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def provider_name(self) -> str:
        return PROVIDER

    @property
    def provider_url(self) -> None:
        return None

    @property
    def timestamp(self) -> datetime:
        return self._began


def _usage(outcome: Served) -> RequestUsage:
    return RequestUsage(
        input_tokens=outcome.prompt_tokens,
        cache_read_tokens=outcome.cached_tokens,
        output_tokens=outcome.output_tokens,
    )


def _finish_reason(reply: md.Reply) -> parts.FinishReason:
    return "length" if reply.truncated else "tool_call" if reply.calls else "stop"


def _choice(tool_choice: Any, parameters: ModelRequestParameters) -> md.Choice:
    """pydantic-ai's `tool_choice` is about function tools: most of its values leave the output tools open."""
    functions = [tool.name for tool in parameters.declared_function_tools]
    match tool_choice:
        case "required":
            return md.required(exclude=[tool.name for tool in parameters.output_tools])
        case [_, *_]:
            return md.specified(*tool_choice)
        case "none" | []:
            functions = []
        case ToolOrOutput():
            functions = tool_choice.function_tools
        case None | "auto":
            pass
        case _:
            raise md.ChoiceError(
                f"Unknown tool_choice {tool_choice!r}: use 'auto', 'none', 'required', a list of tool names "
                "or ToolOrOutput. For maskdecode's own choices, pass a policy."
            )
    names = [*functions, *(tool.name for tool in parameters.output_tools)]
    if not names:
        return md.none()
    return md.auto(*names) if parameters.allow_text_output else md.specified(*names)


def _history(instructions: Sequence[str], messages: Sequence[parts.ModelMessage]) -> History:
    history = History()
    for text in instructions:
        history.system(text)
    for message in messages:
        if isinstance(message, parts.ModelResponse):
            calls = [
                md.Call(call.tool_name, call.args_as_dict(), call.tool_call_id) for call in message.tool_calls
            ]
            history.assistant(md.Reply(message.text or "", message.thinking or "", calls))
            continue
        for part in sendable_request_parts(message.parts):
            match part:
                case parts.SystemPromptPart():
                    history.system(part.content)
                case parts.UserPromptPart():
                    history.user(_text(part.content), from_framework=isinstance(part, _Notice))
                case parts.ToolReturnPart() if not part.files:
                    call = md.Call(part.tool_name, {}, part.tool_call_id)
                    failed = part.outcome != "success"
                    data = None if failed else part.content
                    history.result([call], part.model_response_str(), failed=failed, data=data)
                case _:
                    raise _not_text(part)
    return history


def _text(content: str | Sequence[Any]) -> str:
    texts = []
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, str | parts.TextContent):
            texts.append(item if isinstance(item, str) else item.content)
        elif not isinstance(item, parts.CachePoint):
            raise _not_text(item)
    return "\n".join(texts)


def _not_text(item: object) -> md.MaskdecodeError:
    return md.MaskdecodeError(f"MaskedModel reads text only: replace the {type(item).__name__} with text.")
