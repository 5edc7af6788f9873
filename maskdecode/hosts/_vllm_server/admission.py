"""Stands around vLLM's rendering of a prompt: all of its APIs pass there, typed and authenticated."""

import asyncio
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionToolsParam
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

import maskdecode as md
from maskdecode.hosts._request import Admitted, Request, read_request
from maskdecode.hosts._vllm_server.fields import Fields
from maskdecode.hosts._vllm_server.probes import Habits, probe
from maskdecode.hosts._vllm_server.report import Exchange, current_exchange
from maskdecode.hosts._vllm_server.tools import Definition, definitions, shown
from maskdecode.hosts._vllm_server.wire import Carried
from maskdecode.hosts._vllm_server.workers import Workers, in_compiler_thread

_SET_BY_A_RETRY = {"add_generation_prompt", "continue_final_message", "tools", "tokenize", "return_dict"}


class Admission:
    """Any `ValueError` that it raises, vLLM returns as a 400 in the shape of the request's API."""

    _habits: Habits

    def __init__(self, workers: Workers, renderer: Any) -> None:
        self._workers, self._renderer, self._model = workers, renderer, renderer.model_config
        self._render_chat, self._render_text = renderer.preprocess_chat, renderer.preprocess_completion

    async def start(self) -> None:
        if self._renderer.use_harmony:
            raise md.MaskdecodeError("vLLM renders and parses gpt-oss itself. Serve it with `vllm serve`.")
        await self._workers.start(self._renderer.chat_template_config.chat_template)
        self._habits = await probe(self._renderer, self._workers.guides)
        self._renderer.preprocess_chat, self._renderer.preprocess_completion = self._chat, self._completion

    async def _chat(self, request: Any, messages: Any, tool_dicts: Any = None, **options: Any) -> Any:
        carried = current_exchange.get(Exchange()).carried
        is_turn = isinstance(request, ChatCompletionRequest | ResponsesRequest)  # and not one to tokenize
        fields = _fields_of(request, carried) if is_turn else Fields({}, definitions(tool_dicts or ()))
        only_counts = not is_turn or request.build_tok_params(self._model).max_total_tokens is None
        if not only_counts:
            fields.check_size(self._model.max_model_len)
        declared, listed = fields, shown(fields.tools) or None
        if carried.history.changes:
            guide = await self._declared_guide(declared)
            replayed = await asyncio.to_thread(carried.history.replay, declared.tools, guide)
            fields = fields._replace(tools=replayed.tools, removed=replayed.removed)
            # In place, since a stored response keeps this list.
            messages[:] = replayed.written(messages, appends_system=self._habits.appends_system)
        arguments = fields.arguments() if is_turn else {}
        if (asked := read_request(arguments)) is None:
            return await self._render_chat(request, messages, listed, **options)
        # First, so that a catalog too large for the context is refused before it is compiled.
        conversation, (prompt,) = await self._render_chat(_neutral(request), messages, listed, **options)
        if fields.tools and not self._habits.shows_tools:
            guide = await self._declared_guide(declared)
            await asyncio.to_thread(_show_tools, guide, request, conversation, prompt)
        if not only_counts:
            request.vllm_xargs = admitted = await self._admit(fields, arguments, asked)
            _check_prefill(admitted, prompt)
            # vLLM drops the calls of a request without `tools`, so those to its `maskdecode_tools` stay text.
            if fields.tools or not admitted.guide.allowed(admitted.choice):
                self._take_turn(request, admitted, fields.tools)
        return conversation, [prompt]

    def _take_turn(self, request: Any, admitted: Admitted, tools: Sequence[Definition]) -> None:
        """Has `generation` read this request's turns, and vLLM pass their calls on."""
        given = self._renderer.effective_chat_template_kwargs(request)
        admitted.template_options = {key: given[key] for key in given.keys() - _SET_BY_A_RETRY}
        current_exchange.get(Exchange()).is_masked = True
        if isinstance(request, ChatCompletionRequest) and tools:
            admitted.custom_tools = frozenset(tool["name"] for tool in tools if tool["type"] == "custom")
            if not request.tools:  # all came with the history
                request.tools = [ChatCompletionToolsParam(function={"name": tool["name"]}) for tool in tools]
            if not request.tool_choice or request.tool_choice == "none":
                request.tool_choice = "auto"  # the mask holds it to its choice

    async def _declared_guide(self, fields: Fields) -> md.Guide:
        """That of the tools at the top, in the request's format. Only the prompt needs it."""
        return await in_compiler_thread(self._workers.guides.of, fields.catalog())

    async def _completion(self, request: Any, *inputs: Any, **options: Any) -> Any:
        fields = Fields(
            getattr(request, "vllm_xargs", None) or {}, extra=current_exchange.get(Exchange()).carried.extra
        )
        arguments = fields.arguments()
        if asked := read_request(arguments):
            _refuse_rivals(request)
            request.vllm_xargs = await self._admit(fields, arguments, asked)
        return await self._render_text(request, *inputs, **options)

    async def _admit(self, fields: Fields, arguments: dict[str, Any], asked: Request) -> Admitted:
        admitted = Admitted(arguments)
        admitted.guide, admitted.choice = await self._workers.compile(arguments, asked), asked.choice
        await asyncio.to_thread(fields.check_schemas, admitted.guide, asked.choice)
        return admitted


def _fields_of(request: Any, carried: Carried) -> Fields:
    answer, strict = None, False
    if isinstance(request, ResponsesRequest):
        described = form = request.text and request.text.format
        schema = getattr(described, "schema_", None)
    else:
        form = request.response_format
        described = getattr(form, "json_schema", None)
        schema = getattr(described, "json_schema", None)
    if form and form.type in ("json_schema", "json_object"):
        answer = {"type": "object", "additionalProperties": True} if schema is None else schema
        strict = bool(getattr(described, "strict", False))
    given = [tool.model_dump() for tool in request.tools or ()] if carried.tools is None else carried.tools
    tools = definitions(given)
    has_grammar = not tools and answer is None and request.extract_structured_outputs() is not None
    return Fields(
        request.vllm_xargs or {},
        tools,
        carried.tool_choice or request.tool_choice,
        request.parallel_tool_calls,
        answer,
        strict,
        None if has_grammar else request.thinking_token_budget,  # such a request is all vLLM's
        extra=carried.extra,
    )


def _neutral(request: Any) -> Any:
    """A copy without the fields that the mask enforces. Those that would work against it are refused."""
    neutral = request.model_copy(update={"tool_choice": "auto", "parallel_tool_calls": True})
    if isinstance(request, ResponsesRequest):
        neutral.text = request.text and request.text.model_copy(update={"format": None})
    elif request.chat_template:
        raise md.ChoiceError("A request with its own chat_template cannot be masked. Use --chat-template.")
    elif request.response_format and request.response_format.type != "structural_tag":
        neutral.response_format = None
    _refuse_rivals(neutral)
    return neutral


def _refuse_rivals(request: Any) -> None:
    if request.extract_structured_outputs() is not None:
        raise md.ChoiceError(
            "vLLM's structured_outputs and structural tags cannot share a request with tools or a JSON "
            "response format. Describe the output with a JSON Schema in the response format."
        )
    if getattr(request, "use_beam_search", False):
        raise md.ChoiceError("vLLM's beam search cannot be masked. Drop use_beam_search; `n` gives samples.")


def _check_prefill(admitted: Admitted, prompt: dict[str, Any]) -> None:
    try:
        admitted.guide.matcher(admitted.choice, after=prompt.get("prompt_token_ids"))
    except md.ChoiceError:
        allowed = ", ".join(admitted.guide.allowed(admitted.choice)) or "no tool"
        raise md.ChoiceError(
            "The last message begins a turn that tool_choice, the tools' schemas or the response format "
            f"forbid. This turn may call {allowed:.200}."
        ) from None


def _show_tools(guide: md.Guide, request: Any, conversation: Any, prompt: dict[str, Any]) -> None:
    """For a chat template that drops tools and calls: the guide's prompt describes them in text."""
    if prompt["type"] != "token":
        raise md.ChoiceError("This model's chat template shows no tools, so they cannot go beside media.")
    options = request.build_chat_params().chat_template_kwargs
    prompt["prompt_token_ids"] = guide.prompt(conversation, **options)
    prompt.pop("prompt", None)
