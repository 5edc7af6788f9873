"""One way to ask through each API of the official clients, streaming or not, and to read what came back."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import anthropic
import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

KEY = "key"
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)
FAILED = (openai.APIError, anthropic.APIError)


class Got(NamedTuple):
    text: str
    calls: list  # of (name, arguments)
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    refusal: str | None
    report: dict | None


def holding(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def tool(name, /, **properties):
    return {"name": name, "description": name.replace("_", " "), "parameters": holding(**properties)}


def together(*asks):
    """Steps are slow here, so requests share them."""
    with ThreadPoolExecutor(len(asks)) as pool:
        return list(pool.map(lambda ask: ask(), asks))


def called(got, tools):
    """The names of the calls, which must be valid."""
    schemas = {each["name"]: each["parameters"] for each in tools}
    for name, arguments in got.calls:
        jsonschema.validate(arguments, schemas[name])
    return [name for name, _ in got.calls]


def refusal(ask, errors=REFUSED):
    with pytest.raises(errors) as raised:
        ask()
    return str(raised.value)


def call_text(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def wanting(*turns):
    """A request's options, by which plugin/scripted.py makes the model want these turns."""
    return {"vllm_xargs": {"script": json.dumps(turns)}}


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, auth_token=KEY, max_retries=0)


def chat_request(question, tools=(), choice="auto", *, one=False, schema=None, limit=96, **extra):
    """`choice` is a mode, a tool's name, or a mode and a list of names."""
    request = {"messages": [{"role": "user", "content": question}], "max_completion_tokens": limit}
    if isinstance(choice, tuple):
        allowed = [{"type": "function", "function": {"name": name}} for name in choice[1]]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": choice[0], "tools": allowed}}
    elif choice not in ("auto", "required", "none"):
        choice = {"type": "function", "function": {"name": choice}}
    if tools:
        request["tools"] = [{"type": "function", "function": tool} for tool in tools]
        request |= {"tool_choice": choice, "parallel_tool_calls": not one}
    if schema:
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return request | {"model": "model", "temperature": 0, "extra_body": extra}


def chat(url, *arguments, stream=False, **options):
    request, completions = chat_request(*arguments, **options), openai_client(url).chat.completions
    if stream:
        chunks = list(completions.create(**request, stream=True, stream_options={"include_usage": True}))
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        completion = state.current_completion_snapshot
        report = next(filter(None, (chunk.model_extra.get("maskdecode") for chunk in chunks)), None)
    else:
        completion = completions.create(**request)
        report = completion.model_extra.get("maskdecode")
    message, usage = completion.choices[0].message, completion.usage
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
    return Got(message.content or "", calls, *counts, message.refusal, report)


def responses(
    url, question, tools=(), choice="auto", *, one=False, schema=None, limit=96, stream=False, **extra
):
    request = {"model": "model", "input": question, "max_output_tokens": limit, "temperature": 0}
    if isinstance(choice, tuple):
        allowed = [{"type": "function", "name": name} for name in choice[1]]
        choice = {"type": "allowed_tools", "mode": choice[0], "tools": allowed}
    elif choice not in ("auto", "required", "none"):
        choice = {"type": "function", "name": choice}
    if tools:
        request["tools"] = [{"type": "function", **tool} for tool in tools]
        request |= {"tool_choice": choice, "parallel_tool_calls": not one}
    if schema:
        request["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    if stream:
        with openai_client(url).responses.stream(**request, extra_body=extra) as events:
            response = list(events)[-1].response
    else:
        response = openai_client(url).responses.create(**request, extra_body=extra)
    calls = [
        (item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"
    ]
    usage = response.usage
    counts = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    parts = [part for item in response.output if item.type == "message" for part in item.content]
    refused = next((part.refusal for part in parts if part.type == "refusal"), None)
    return Got(response.output_text, calls, *counts, refused, response.model_extra.get("maskdecode"))


def messages(
    url, question, tools=(), choice="auto", *, one=False, schema=None, limit=96, stream=False, **extra
):
    request = {"model": "model", "messages": [{"role": "user", "content": question}], "max_tokens": limit}
    kind = {"auto": "auto", "required": "any", "none": "none"}.get(choice)
    choice = {"type": kind} if kind else {"type": "tool", "name": choice}
    if tools:
        renamed = {"parameters": "input_schema"}
        request["tools"] = [{renamed.get(key, key): value for key, value in tool.items()} for tool in tools]
        request["tool_choice"] = choice | {"disable_parallel_tool_use": one}
    if schema:
        request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    request["extra_body"] = extra | {"temperature": 0}
    if stream:
        with anthropic_client(url).messages.stream(**request) as events:
            (reporter,) = [event for event in events if event.type == "message_delta"]
            message = events.get_final_message()
    else:
        reporter = message = anthropic_client(url).messages.create(**request)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    usage = message.usage
    cached = usage.cache_read_input_tokens
    counts = usage.input_tokens + cached + usage.cache_creation_input_tokens, cached, usage.output_tokens
    text, refused = ("", text) if message.stop_reason == "refusal" else (text, None)
    return Got(text, calls, *counts, refused, reporter.model_extra.get("maskdecode"))
