"""Stands around vLLM's rendering of a prompt: all of its APIs pass there, typed and authenticated."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_tool_dicts

import maskdecode as md
from maskdecode.hosts._request import PREFIX, Admitted, Catalog, Guides, Request, read_request
from maskdecode.hosts._vllm_server.fields import Fields

SLOW = 0.01
"""Seconds of compiling above which a request waits for the workers to compile too, so that no batch does."""

_PROBE = {"type": "function", "function": {"name": "probe_4e1f", "description": "?", "parameters": {}}}


class Admission:
    """Any `ValueError` that it raises, vLLM returns as a 400 in the shape of the request's API."""

    def __init__(self, engine: Any, renderer: Any) -> None:
        self._engine, self._renderer = engine, renderer
        self._guides = Guides(engine.model_config)
        self._render_chat, self._render_text = renderer.preprocess_chat, renderer.preprocess_completion
        self._compiling: WeakValueDictionary[Catalog, asyncio.Lock] = WeakValueDictionary()
        self._shows_tools = True

    async def start(self) -> None:
        if self._renderer.use_harmony:
            raise md.MaskdecodeError("vLLM renders and parses gpt-oss itself. Serve it with `vllm serve`.")
        template = self._renderer.chat_template_config.chat_template
        if not any(await self._engine.collective_rpc("maskdecode_start", args=(template,))):
            raise md.MaskdecodeError("The model runner that vLLM chose takes no custom logits processors.")
        self._guides.use_template(template)
        self._guides.of(Catalog("[]", ()))  # reads the tokenizer before any request has to wait
        probe = ChatCompletionRequest(messages=[{"role": "user", "content": "?"}])
        _, (prompt,) = await self._render_chat(probe, probe.messages, [_PROBE])
        self._shows_tools = "probe_4e1f" in self._renderer.renderer.tokenizer.decode(
            prompt["prompt_token_ids"]
        )
        self._renderer.preprocess_chat, self._renderer.preprocess_completion = self._chat, self._completion

    async def _chat(self, request: Any, messages: Any, tool_dicts: Any = None, **options: Any) -> Any:
        shown = tool_dicts and [_without_strict(tool) for tool in tool_dicts]
        if not isinstance(request, ChatCompletionRequest | ResponsesRequest):  # one to tokenize or embed
            return await self._render_chat(request, messages, shown, **options)
        fields = _fields_of(request)
        fields.check_size(self._engine.model_config.max_model_len)
        arguments = fields.arguments(self._guides.thinks)
        if (asked := read_request(arguments)) is None:
            return await self._render_chat(request, messages, shown, **options)
        _take_over(request)
        # First, so that a catalog too large for the context is refused before it is compiled.
        neutral = request.model_copy(update={"tool_choice": "auto", "parallel_tool_calls": True})
        conversation, (prompt,) = await self._render_chat(neutral, messages, shown, **options)
        request.vllm_xargs = admitted = await self._admit(fields, arguments, asked)
        if shown and not self._shows_tools:
            await asyncio.to_thread(_show_tools, admitted.guide, request, conversation, prompt)
        admitted.guide.matcher(asked.choice, after=prompt.get("prompt_token_ids"))  # refuses a bad prefill
        return conversation, [prompt]

    async def _completion(self, request: Any, *inputs: Any, **options: Any) -> Any:
        fields = Fields(getattr(request, "vllm_xargs", None) or {})
        if asked := read_request(arguments := fields.arguments()):
            _refuse_beams(request)
            request.vllm_xargs = await self._admit(fields, arguments, asked)
        return await self._render_text(request, *inputs, **options)

    async def _admit(self, fields: Fields, arguments: dict[str, Any], asked: Request) -> Admitted:
        admitted = Admitted(arguments)
        # A client that leaves must not let the next request for its catalog overtake the workers.
        admitted.guide = await asyncio.shield(self._compile(arguments, asked))
        admitted.choice = asked.choice
        await asyncio.to_thread(fields.check_schemas, self._guides, admitted.guide, asked.choice)
        return admitted

    async def _compile(self, arguments: dict[str, Any], asked: Request) -> md.Guide:
        ours = {key: value for key, value in arguments.items() if key.startswith(PREFIX)}
        async with self._compiling.setdefault(asked.catalog, asyncio.Lock()):
            guide, seconds = await asyncio.to_thread(self._timed_compile, asked)
            if seconds > SLOW:
                while not all(await self._engine.collective_rpc("maskdecode_prepare", args=(ours,))):
                    await asyncio.sleep(seconds / 4)
        return guide

    def _timed_compile(self, asked: Request) -> tuple[md.Guide, float]:
        start = time.thread_time()
        return self._guides.prepare(asked), time.thread_time() - start


def _fields_of(request: Any) -> Fields:
    choice, answer, strict = request.tool_choice, None, False
    if isinstance(request, ResponsesRequest):
        tools = construct_tool_dicts(request.tools, "auto") or []
        if getattr(choice, "type", None) == "custom":  # vLLM shows such a tool as a function
            choice = {"type": "function", "name": choice.name}
        described = form = request.text and request.text.format
        schema = getattr(described, "schema_", None)
    else:
        tools = [tool.model_dump() for tool in request.tools or ()]
        form = request.response_format
        described = getattr(form, "json_schema", None)
        schema = getattr(described, "json_schema", None)
    if form and form.type in ("json_schema", "json_object"):
        answer = {"type": "object", "additionalProperties": True} if schema is None else schema
        strict = bool(getattr(described, "strict", False))
    return Fields(
        request.vllm_xargs or {},
        [tool["function"] for tool in tools],
        choice,
        request.parallel_tool_calls,
        answer,
        strict,
        getattr(request, "thinking_token_budget", None),
    )


def _take_over(request: Any) -> None:
    """Clears the fields that the mask now enforces, and refuses those that would work against it."""
    _refuse_beams(request)
    if isinstance(request, ResponsesRequest):
        request.text = request.text and request.text.model_copy(update={"format": None})
    else:
        if request.chat_template:
            raise md.ChoiceError(
                "A request with its own chat_template cannot be masked. Use --chat-template."
            )
        if request.response_format and request.response_format.type != "structural_tag":
            request.response_format = None
        request.thinking_token_budget = None
    if request.extract_structured_outputs() is not None:
        raise md.ChoiceError(
            "vLLM's structured_outputs and structural tags cannot share a request with tools or a JSON "
            "response format. Describe the output with a JSON Schema in the response format."
        )


def _refuse_beams(request: Any) -> None:
    if getattr(request, "use_beam_search", False):
        raise md.ChoiceError("vLLM's beam search cannot be masked. Drop use_beam_search; `n` gives samples.")


def _without_strict(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A template prints all of a definition, and a change of `strict` would cost the cached prefix."""
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}


def _show_tools(guide: md.Guide, request: Any, conversation: Any, prompt: dict[str, Any]) -> None:
    """For a chat template that drops tools and calls: the guide's prompt describes them in text."""
    if prompt["type"] != "token":
        raise md.ChoiceError("This model's chat template shows no tools, so they cannot go beside media.")
    options = request.build_chat_params().chat_template_kwargs
    prompt["prompt_token_ids"] = guide.prompt(conversation, **options)
    prompt.pop("prompt", None)
