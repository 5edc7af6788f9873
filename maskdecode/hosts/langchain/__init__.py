"""A LangChain chat model whose tool calls and structured output are always valid."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "langchain_core", extra="langchain")

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from functools import partial
from typing import Any

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import BaseChatModel, LangSmithParams
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_pydantic_v1_subclass
from typing_extensions import is_typeddict

import maskdecode as md
from maskdecode.agent.notices import answer_schema
from maskdecode.agent.policy import Chooser
from maskdecode.hosts._shared.definitions import to_definition
from maskdecode.hosts._shared.local import Ask, LocalModel, Served, decoding_options, with_format
from maskdecode.hosts.langchain.messages import chunks, read_history, whole_message
from maskdecode.models.worker import in_thread, off_loop
from maskdecode.spec.checks import require_option

__all__ = ["MaskedModel"]

_FOR_A_NETWORK = ("timeout", "max_retries", "api_key")
"""Among LangChain's standard parameters, but of no use to a model in this process."""


class MaskedModel(BaseChatModel):
    """A loaded model for `create_agent`, LangGraph and chains.

    `options` are LangChain's own (`max_tokens`, `temperature`, `stop`, `callbacks` and so on), `finish`,
    and those of `Decoder`. A single call can override the budget and the sampling settings.

        agent = create_agent(MaskedModel(model, tokenizer), [get_weather], response_format=Forecast)
    """

    model_name: str = ""
    stop: list[str] | None = None
    streaming: bool = False

    _local: LocalModel
    _settings: dict[str, Any]

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        policy: Chooser | None = None,
        compile_options: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        fields = {name: options.pop(name) for name in type(self).model_fields if name in options}
        options = decoding_options({key: each for key, each in options.items() if key not in _FOR_A_NETWORK})
        local = LocalModel(model, tokenizer, policy, compile_options, template_options, **options)
        profile: dict[str, Any] = {"tool_calling": True, "tool_choice": True, "structured_output": True}
        if local.decoder.window:
            profile["max_input_tokens"] = local.decoder.window
        defaults: dict[str, Any] = {"model_name": local.decoder.facts.name, "profile": profile}
        super().__init__(**defaults | fields)
        self._local = local
        self._settings = {
            "policy": policy,
            "compile": compile_options,
            "template": template_options,
            **options,
        }

    @property
    def stats(self) -> Any:
        """Tokens reused from the KV cache, prefilled, forced and sampled so far."""
        return self._local.decoder.stats

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **options: Any
    ) -> Runnable[Any, AIMessage]:
        """`tool_choice` is in any of LangChain's forms, or a choice. Every tool stays in the prompt.

        model.bind_tools(tools, tool_choice=md.specified("browser_*")).invoke("Open the news.")
        """
        return self.bind(tools=list(map(_definition, tools)), tool_choice=_choice(tool_choice), **options)

    def with_structured_output(
        self,
        schema: Any,
        *,
        include_raw: bool = False,
        method: str = "json_schema",
        strict: bool | None = None,
        **options: Any,
    ) -> Runnable[Any, Any]:
        """The reply is masked to `schema` by every `method`, whatever `strict` says.

        forecast = model.with_structured_output(Forecast).invoke("Will it rain in Oslo?")
        """
        require_option("method", method, ("json_schema", "json_mode", "function_calling"))
        if method == "function_calling":
            return super().with_structured_output(schema, include_raw=include_raw, **options)
        choice = md.answer(_readable(schema))
        traced = {"kwargs": {"method": method}, "schema": schema}
        masked = self.bind(tool_choice=choice, ls_structured_output_format=traced, **options)
        return masked | RunnableLambda(partial(_with_raw if include_raw else _value, schema, choice))

    # What LangChain has a chat model define. It documents these private names for that.

    @property
    def _llm_type(self) -> str:
        return "maskdecode"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache of replies has them in its key."""
        return {"model_name": self.model_name, "default_stop": self.stop, "settings": repr(self._settings)}

    def _get_ls_params(self, stop: list[str] | None = None, **options: Any) -> LangSmithParams:
        return {**super()._get_ls_params(stop or self.stop, **options), "ls_provider": self._llm_type}

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        return self._result(self._local.answer(self._ask(messages, stop, **options)))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> ChatResult:
        async with aclosing(off_loop(self._local.stream(self._ask(messages, stop, **options)))) as items:
            while not isinstance(outcome := await anext(items), Served):
                pass
        return self._result(outcome)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> Iterator[ChatGenerationChunk]:
        with closing(in_thread(self._local.stream(self._ask(messages, stop, **options)))) as items:
            for item in items:
                yield from chunks(item, self.model_name)

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **options: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        async with aclosing(off_loop(self._local.stream(self._ask(messages, stop, **options)))) as items:
            async for item in items:
                for chunk in chunks(item, self.model_name):
                    yield chunk

    def _result(self, outcome: Served) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=whole_message(outcome, self.model_name))])

    def _ask(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        tools: Sequence[Mapping[str, Any]] = (),
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
        strict: Any = None,  # it always is
        stream: Any = None,  # LangChain has acted on it
        **options: Any,
    ) -> Ask:
        choice = with_format(_choice(tool_choice), response_format)
        if parallel_tool_calls is False:
            choice = replace(choice, max_calls=1)
        history = read_history(messages, answer_schema(choice))
        stops, options = stop or self.stop or (), decoding_options(options)
        return Ask(history, tools, choice, stop=stops, options=options, takes_invalid=True)


def _choice(given: Any) -> md.Choice:
    if isinstance(given, bool):
        return md.required() if given else md.auto()
    if isinstance(given, str) and given not in ("auto", "any", "required", "none"):
        return md.specified(given)
    return md.as_choice(given)


def _definition(given: Any) -> dict[str, Any]:
    """A class or function is described as LangChain would, since it may hold what only LangChain reads."""
    is_read_as_it_is = isinstance(given, BaseTool) or (isinstance(given, dict) and "title" not in given)
    return to_definition(given if is_read_as_it_is else convert_to_openai_tool(given))


def _readable(schema: Any) -> Any:
    """LangChain also takes a tool's definition, pydantic 1, and a TypedDict with annotations of its own."""
    is_tool = isinstance(schema, dict) and ("name" in schema or "function" in schema)
    return convert_to_json_schema(schema) if is_tool or is_typeddict(schema) or _is_v1(schema) else schema


def _is_v1(schema: Any) -> bool:
    return isinstance(schema, type) and is_pydantic_v1_subclass(schema)


def _value(schema: Any, choice: md.Choice, message: AIMessage) -> Any:
    if errors := message.response_metadata["errors"]:
        raise OutputParserException(f"The answer is not valid: {'; '.join(errors)}.", llm_output=message.text)
    assert choice.answer
    value = json.loads(message.text)
    return schema.parse_obj(value) if _is_v1(schema) else choice.answer.declared.convert(value)


def _with_raw(schema: Any, choice: md.Choice, message: AIMessage) -> dict[str, Any]:
    try:
        return {"raw": message, "parsed": _value(schema, choice, message), "parsing_error": None}
    except ValueError as error:
        return {"raw": message, "parsed": None, "parsing_error": error}
