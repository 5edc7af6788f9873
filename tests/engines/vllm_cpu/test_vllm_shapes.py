"""What plain vLLM serves is served here: a table of requests, and tools that come and go."""

import json
from functools import partial

import pytest
from stock_clients import (
    anthropic_client,
    call_text,
    holding,
    openai_client,
    refusal,
    together,
    tool,
    wanting,
)

BLOCK = 32
TEXT = {"type": "string"}
READ, WRITE = tool("read", path=TEXT), tool("write", path=TEXT)
ASK = [{"role": "user", "content": "Go on."}]
PATCH_GRAMMAR = 'start: "begin " WORD " end"\nWORD: /[a-z]+/'
PATCH = {
    "type": "custom",
    "name": "patch",
    "description": "Edits a file.",
    "format": {"type": "grammar", "syntax": "lark", "definition": PATCH_GRAMMAR},
}
CHAT_PATCH = {
    "type": "custom",
    "custom": {
        "name": "patch",
        "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": PATCH_GRAMMAR}},
    },
}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds.",
    "parameters": holding(q=TEXT),
}
FOLDER = {"type": "namespace", "name": "fs", "description": "Files", "tools": [{"type": "function", **WRITE}]}
WEB = {"type": "web_search"}


def flat(definition, **more):
    return {"type": "function", **definition, **more}


def nested(definition, **more):
    return {"type": "function", "function": definition | more}


def anthropic(definition, **more):
    return {"name": definition["name"], "description": "?", "input_schema": definition["parameters"], **more}


def allowed(*references, mode="required"):
    return {"type": "allowed_tools", "mode": mode, "tools": [*references]}


def post(url, path, *turns, **body):
    limit = {"responses": "max_output_tokens"}.get(path, "max_tokens")
    body = {"model": "model", "temperature": 0, limit: 200, **wanting(*turns), **body}
    if body.pop("stream", False):
        with openai_client(url).responses.stream(model="model", input="", extra_body=body) as events:
            return list(events)[-1].response.model_dump(warnings=False)
    return openai_client(url).post(f"/{path}", body=body, cast_to=object)


def calls_in(response):
    """The kind and the name of each call."""
    if "choices" in response:
        calls = response["choices"][0]["message"].get("tool_calls") or ()
        return [(call["type"], call[call["type"]]["name"]) for call in calls]
    items = response.get("output") or response["content"]
    return [(item["type"], item.get("name")) for item in items if item["type"] not in ("message", "text")]


RESPONSES = {"input": "Go on.", "tools": [flat(READ), FOLDER, SEARCH, WEB]}
TO_READ, TO_WRITE = call_text("read", path="a"), call_text("fs__write", path="a")
LOOK_AHEAD = tool("other", name={"type": "string", "pattern": "^(?!_)"})

SHAPES = {
    "Codex": (
        "responses",
        {
            "instructions": "You are an agent.",
            "input": [
                {
                    "type": "message",
                    "role": "developer",
                    "content": [{"type": "input_text", "text": "Be safe."}],
                },
                {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
                {"type": "custom_tool_call", "call_id": "c1", "name": "patch", "input": "begin a end"},
                {"type": "custom_tool_call_output", "call_id": "c1", "output": "Done."},
            ],
            "tools": [flat(READ, strict=False), PATCH, WEB],
            "parallel_tool_calls": False,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "thread",
            "store": False,
            "stream": True,
        },
        call_text("patch", input="begin b end"),
        [("custom_tool_call", "patch")],
    ),
    "Claude Code": (
        "messages",
        {
            "system": [{"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}}],
            "messages": [{"role": "user", "content": [{"type": "text", "text": "Fix it."}]}],
            "tools": [anthropic(READ), anthropic(LOOK_AHEAD), anthropic(WRITE, defer_loading=True)],
            "thinking": {"type": "adaptive"},
            "metadata": {"user_id": "someone"},
        },
        TO_READ,
        [("tool_use", "read")],
    ),
    "OpenCode": (
        "chat/completions",
        {
            "messages": [{"role": "system", "content": "You are an agent."}, *ASK],
            "tools": [
                nested(
                    READ
                    | {
                        "parameters": READ["parameters"]
                        | {
                            "$schema": "http://json-schema.org/draft-07/schema#",
                            "additionalProperties": False,
                        }
                    }
                )
            ],
            "tool_choice": "auto",
            "top_p": 1,
        },
        TO_READ,
        [("function", "read")],
    ),
    "allowed: a built-in tool and a function": (
        "responses",
        RESPONSES | {"tool_choice": allowed(WEB, {"type": "function", "name": "read"})},
        TO_READ,
        [("function_call", "read")],
    ),
    "allowed: the search": (
        "responses",
        RESPONSES | {"tool_choice": allowed({"type": "tool_search"})},
        call_text("tool_search", q="a"),
        [("tool_search_call", None)],
    ),
    "allowed: a namespace": (
        "responses",
        RESPONSES | {"tool_choice": allowed({"type": "namespace", "name": "fs"})},
        TO_WRITE,
        [("function_call", "write")],
    ),
    "allowed: a namespace's member": (
        "responses",
        RESPONSES | {"tool_choice": allowed({"type": "function", "name": "write"}, mode="auto")},
        TO_WRITE,
        [("function_call", "write")],
    ),
    "a built-in tool is chosen": (
        "responses",
        RESPONSES | {"tool_choice": {"type": "web_search_preview"}},
        "Hi.",
        [],
    ),
    "a thinking budget with tools": ("responses", RESPONSES | {"thinking_token_budget": 8}, "Hi.", []),
    "a thinking budget without": (
        "chat/completions",
        {"messages": ASK, "thinking_token_budget": 8},
        "Hi.",
        [],
    ),
    "a tool twice": (
        "chat/completions",
        {"messages": ASK, "tools": [nested(READ)] * 2},
        TO_READ,
        [("function", "read")],
    ),
    "a reference that dangles": (
        "chat/completions",
        {"messages": ASK, "tools": [nested(READ), nested(tool("link", to={"$ref": "#/nowhere"}))]},
        TO_READ,
        [("function", "read")],
    ),
    "a custom tool in a chat": (
        "chat/completions",
        {
            "messages": [
                *ASK,
                {
                    "role": "assistant",
                    "tool_calls": [
                        {"type": "custom", "id": "c1", "custom": {"name": "patch", "input": "begin a end"}}
                    ],
                },
                {"role": "tool", "tool_call_id": "c1", "content": "Done."},
            ],
            "tools": [CHAT_PATCH, nested(READ)],
            "tool_choice": {"type": "custom", "custom": {"name": "patch"}},
        },
        call_text("patch", input="begin b end"),
        [("custom", "patch")],
    ),
    "tools that all come later": (
        "messages",
        {
            "messages": [
                *ASK,
                {
                    "role": "system",
                    "content": [
                        {
                            "type": "tool_addition",
                            "tool": {"type": "tool_definition", "definition": anthropic(READ)},
                        }
                    ],
                },
            ]
        },
        TO_READ,
        [("tool_use", "read")],
    ),
}


@pytest.fixture(scope="module")
def served(url):
    def attempt(path, body, turn, _):
        try:
            return post(url, path, turn, **body)
        except Exception as error:  # it fails its own row only
            return error

    return dict(zip(SHAPES, together(*(partial(attempt, *row) for row in SHAPES.values())), strict=True))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_request_of_this_shape_is_served(served, shape):
    assert isinstance(served[shape], dict), served[shape]
    assert calls_in(served[shape]) == SHAPES[shape][3]


def test_a_custom_tools_grammar_is_shown_and_enforced(url):
    turns = call_text("patch", input="begin 1 end"), call_text("patch", input="begin b end")
    by_response, by_chat = together(
        partial(post, url, "responses", *turns, input="Fix.", tools=[PATCH]),
        partial(
            post, url, "chat/completions", *turns, messages=ASK, tools=[CHAT_PATCH], return_token_ids=True
        ),
    )
    assert by_response["output"][0]["input"] == "begin b end" and by_response["maskdecode"]["attempts"] == 2
    assert by_chat["choices"][0]["message"]["tool_calls"][0]["custom"] == {
        "name": "patch",
        "input": "begin b end",
    }
    prompt = openai_client(url).post(
        f"{url}/detokenize", body={"tokens": by_chat["prompt_token_ids"]}, cast_to=object
    )
    assert "WORD: /[a-z]+/" in prompt["prompt"]


def test_tokens_are_counted_past_the_context(url):
    tools = [anthropic(tool(f"tool_{number}", path=TEXT)) for number in range(200)]
    assert (
        anthropic_client(url).messages.count_tokens(model="model", messages=ASK, tools=tools).input_tokens
        > 2048
    )


def test_a_response_echoes_its_format(url):
    form = {"type": "json_schema", "name": "a", "schema": holding(ok={"const": 1})}
    response = post(url, "responses", '{"ok": 1}', input="Well?", text={"format": form})
    assert response["text"]["format"]["schema"] == form["schema"]


def change(kind, **tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


def test_tools_come_and_go_and_every_full_block_is_reused(url):
    late, to_late, to_write = (
        tool("late", path=TEXT),
        call_text("late", path="a"),
        call_text("write", path="a"),
    )

    def grow(path, field, tools, steps):
        """Each step is what the history gains, the call that the model then wants, and whether it may."""
        history, earlier = [{"role": "user", "content": f"Use {path}. " * BLOCK}], None
        for gained, turn, stands in steps:
            history = [*history, *gained]
            response = post(url, path, turn, "No.", tools=tools, **{field: history})
            assert bool(calls_in(response)) == stands, (path, gained, response)
            usage = response["usage"]
            cached = usage.get("cache_read_input_tokens") or usage.get("input_tokens_details", {}).get(
                "cached_tokens", 0
            )
            total = (
                usage["input_tokens"]
                + usage.get("cache_read_input_tokens", 0)
                + usage.get("cache_creation_input_tokens", 0)
            )
            assert earlier is None or cached >= earlier // BLOCK * BLOCK > 4 * BLOCK
            earlier = total

    said = [{"role": "assistant", "content": "Yes."}, *ASK]
    reference = {"type": "tool_reference", "tool_name": "write"}
    found = [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "s", "name": "read", "input": {"path": "w"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "s", "content": [reference]}]},
    ]
    in_messages = [
        ([], to_write, False),
        (found, to_write, True),
        ([*said, change("tool_addition", type="tool_definition", definition=anthropic(late))], to_late, True),
        ([*said, change("tool_removal", type="tool_reference", name="late")], to_late, False),
    ]
    searched = [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"q": "w"}},
        {
            "type": "tool_search_output",
            "call_id": "s",
            "execution": "client",
            "tools": [flat(WRITE, defer_loading=True)],
        },
    ]
    in_responses = [
        ([], to_write, False),
        (searched, to_write, True),
        ([*said, {"type": "additional_tools", "role": "developer", "tools": [flat(late)]}], to_late, True),
    ]
    together(
        partial(
            grow, "messages", "messages", [anthropic(READ), anthropic(WRITE, defer_loading=True)], in_messages
        ),
        partial(grow, "responses", "input", [SEARCH, flat(WRITE, defer_loading=True)], in_responses),
    )


def test_a_tool_that_is_added_at_the_top_costs_the_blocks_behind_it(url):
    """As with plain vLLM, which writes every tool there."""
    history = [{"role": "user", "content": "Use the top. " * BLOCK}]
    first, second = (
        post(url, "responses", "No.", tools=list(map(flat, tools)), input=history)["usage"]
        for tools in ([READ], [READ, WRITE])
    )
    assert second["input_tokens_details"]["cached_tokens"] < first["input_tokens"] / 2


def test_a_change_of_a_tool_that_was_never_declared_names_the_message(url):
    history = [*ASK, change("tool_removal", type="tool_reference", name="reed")]
    message = refusal(partial(post, url, "messages", "Hi.", messages=history, tools=[anthropic(READ)]))
    assert "messages[1]" in message and "'read'" in json.dumps(message).replace("\\", "")
