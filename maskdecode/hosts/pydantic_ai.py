"""A pydantic-ai model whose tool calls, structured output included, are always valid."""

# ruff: noqa: E402
from maskdecode.hosts._extras import require

require("pydantic_ai", extra="pydantic-ai")

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from anyio import to_thread
from pydantic_ai import messages as parts
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
    sendable_request_parts,
)
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.usage import RequestUsage

import maskdecode as md
from maskdecode.hosts._local import Chooser, History, LocalModel

__all__ = ["MaskedModel"]


class _Notice(parts.UserPromptPart):
    """What pydantic-ai says in the user's voice, such as a validator's feedback. It is no `user` event."""


class MaskedModel(Model):
    """A loaded transformers model for `Agent`.

    `options` are `max_new_tokens`, `finish` and those of `Decoder`, such as `repetition_penalty`.
    pydantic-ai's own model settings take precedence over them.
    """

    unsupported_settings = frozenset({"presence_penalty", "frequency_penalty", "logit_bias", "seed"})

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
        # Under any other profile, pydantic-ai drops the `thinking` setting before we see it.
        super().__init__(settings=settings, profile={"supports_thinking": True})
        self._local = LocalModel(model, tokenizer, policy, compile_options, template_options, **options)
        self._name = model.name_or_path

    @property
    def model_name(self) -> str:
        return self._name

    @property
    def system(self) -> str:
        return "maskdecode"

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
        return await to_thread.run_sync(self._respond, messages, settings or {}, parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[parts.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        """Lets streaming agents run. Each part arrives whole."""
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        response = await to_thread.run_sync(self._respond, messages, settings or {}, parameters)
        yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)

    def _respond(
        self, messages: list[parts.ModelMessage], settings: ModelSettings, parameters: ModelRequestParameters
    ) -> parts.ModelResponse:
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
        answer = self._local.answer(
            _transcript(instructions, messages),
            tools,
            choice,
            [tool.name for tool in parameters.output_tools],
            **_decoding_options(settings),
        )
        reply = answer.reply
        return parts.ModelResponse(
            parts=[
                *([parts.ThinkingPart(reply.thinking)] if reply.thinking else []),
                *([parts.TextPart(reply.text)] if reply.text else []),
                *(parts.ToolCallPart(call.name, call.arguments, call.id) for call in reply.calls),
            ],
            usage=RequestUsage(
                input_tokens=answer.prompt_tokens,
                cache_read_tokens=answer.cached_tokens,
                output_tokens=answer.output_tokens,
            ),
            model_name=self._name,
            provider_name=self.system,
            finish_reason="length" if reply.truncated else "tool_call" if reply.calls else "stop",
        )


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


def _decoding_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = {"max_tokens": "max_new_tokens", "stop_sequences": "stop"}
    names |= {name: name for name in ("temperature", "top_p", "top_k")}
    options = {ours: settings[theirs] for theirs, ours in names.items() if settings.get(theirs) is not None}
    if options.get("temperature") == 0:
        del options["temperature"]
        options["do_sample"] = False
    elif options.keys() & {"temperature", "top_p", "top_k"}:
        options["do_sample"] = True
    return options


def _transcript(instructions: Sequence[str], messages: Sequence[parts.ModelMessage]) -> History:
    transcript = History()
    for text in instructions:
        transcript.system(text)
    for message in messages:
        if isinstance(message, parts.ModelResponse):
            calls = [
                md.Call(call.tool_name, call.args_as_dict(), call.tool_call_id) for call in message.tool_calls
            ]
            transcript.assistant(md.Reply(message.text or "", message.thinking or "", calls))
            continue
        for part in sendable_request_parts(message.parts):
            match part:
                case parts.SystemPromptPart():
                    transcript.system(part.content)
                case parts.UserPromptPart():
                    transcript.user(_text(part.content), from_framework=isinstance(part, _Notice))
                case parts.ToolReturnPart() if not part.files:
                    call = md.Call(part.tool_name, {}, part.tool_call_id)
                    transcript.result([call], part.model_response_str(), failed=part.outcome != "success")
                case _:
                    raise _not_text(part)
    return transcript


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
