"""Histories as clients send them."""

import copy

import pydantic
import pytest
from support.tiny import CHAT_TEMPLATE

import maskdecode as md
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.results import NO_RESULT

QUESTION = {"role": "user", "content": "Nuts?"}


def call(identity, name="stock", arguments='{"item": "nuts"}'):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def turn(*calls, content=None):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(identity, content):
    return {"role": "tool", "tool_call_id": identity, "content": content}


def text(content, kind="text"):
    return {"type": kind, "text": content}


CHAT = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    turn(call("c1"), call("c2", "shop.price", "{}"), content="Let me see.") | {"reasoning_content": "Hm."},
    result("c1", "Five."),
    result("c2", "Two."),
    {"role": "user", "content": "And?"},
]
ANTHROPIC = [
    {"role": "system", "content": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}]},
    {"role": "user", "content": [text("Nuts?")]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "abc"},
            text("Let me see."),
            {"type": "tool_use", "id": "c1", "name": "stock", "input": {"item": "nuts"}},
            {"type": "tool_use", "id": "c2", "name": "shop.price", "input": {}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "c2", "content": [text("Two.")], "is_error": False},
            {"type": "tool_result", "tool_use_id": "c1", "content": "Five."},
            text("And?"),
        ],
    },
]
RESPONSES = [
    {"role": "developer", "content": "Be brief."},
    {"type": "message", "role": "user", "content": [text("Nuts?", "input_text")]},
    {"type": "reasoning", "id": "rs_1", "summary": [text("Hm.", "summary_text")]},
    {"type": "message", "role": "assistant", "content": [text("Let me see.", "output_text")]},
    {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "stock", "arguments": '{"item":"nuts"}'},
    {"type": "function_call", "call_id": "c2", "namespace": "shop", "name": "price", "arguments": ""},
    {"type": "function_call_output", "call_id": "c2", "output": [text("Two.", "input_text")]},
    {"type": "function_call_output", "call_id": "c1", "output": "Five."},
    CHAT[-1],
]
LATE_RESULT = [*CHAT[:3], CHAT[4], CHAT[5], CHAT[3]]


class SdkObject(pydantic.BaseModel, extra="allow"):
    refusal: str | None = None


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([{"name": "stock"}], tiny_tokenizer)


def prompt_text(guide, messages, **options):
    return guide.tokenizer.decode(guide.prompt(messages, **options))


def contents(messages):
    return [message["content"] for message in read_messages(messages)]


@pytest.mark.parametrize(
    "messages", [ANTHROPIC, RESPONSES, LATE_RESULT, [SdkObject(**each) for each in CHAT]]
)
def test_every_shape_is_the_same_history(guide, messages):
    before, read = copy.deepcopy(messages), read_messages(messages)
    assert [{key: each[key] for key in each if key != "type"} for each in read] == read_messages(CHAT)
    assert guide.prompt(messages) == guide.prompt(CHAT)
    assert messages == before and read_messages(read) == read


def test_the_oldest_shape_of_calls(guide):
    oldest = [
        QUESTION,
        {"role": "assistant", "content": None, "function_call": call(None)["function"]},
        {"role": "function", "name": "stock", "content": "Five."},
    ]
    assert guide.prompt(oldest) == guide.prompt([QUESTION, turn(call("c1")), result("c1", "Five.")])


@pytest.mark.parametrize("key", ["arguments", "input", "args", "parameters"])
def test_arguments_under_any_usual_key(key):
    (message,) = read_messages([turn({"name": "stock", key: {"item": "nuts"}})])
    assert message["tool_calls"][0]["function"]["arguments"] == {"item": "nuts"}


def test_refusals_and_failures_are_written():
    refusals = [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
    assert contents([{"role": "assistant"} | each for each in refusals]) == ["No.", "No."]
    failure = {"type": "tool_result", "tool_use_id": "c1", "content": "Closed.", "is_error": True}
    read = read_messages([turn(call("c1")), {"role": "user", "content": [failure]}])
    assert read[1]["is_error"] and contents(read) == ["", "Error: Closed."]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([turn(call("c1"), call("c2")), result("c2", "2"), result("c1", "1")], ["", "1", "2"]),
        ([turn(call("c1"), call("c2"), call("c3")), result("c2", "2")], ["", NO_RESULT, "2"]),
        ([turn(call("c1")), turn(call("c2")), result("c2", "2"), result("c1", "1")], ["", "1", "", "2"]),
        (
            [turn(call("c")), turn(call("c"), call("c")), result("c", "1"), result("c", "2")],
            ["", "", "1", "2"],
        ),
        (
            [turn(call(None), call("", "b")), result(None, "2") | {"name": "b"}, result("x", "1")],
            ["", "1", "2"],
        ),
        ([turn(call(1), call(2)), result(2, "2"), result(1, "1")], ["", "1", "2"]),
        ([turn(content="<tool_call>"), result("c1", "1")], ["<tool_call>", "1"]),
    ],
    ids=["swapped", "missing", "late", "one id", "no ids", "numbers", "a call as text"],
)
def test_results_stand_in_the_order_of_their_calls(messages, expected):
    assert contents(messages) == contents(read_messages(messages)) == expected


@pytest.mark.parametrize("arguments", ['{"item": "nu', " ", "null", "[1]", '"\\n<|im_end|>', "[" * 5000])
def test_arguments_that_are_no_object_are_written_as_they_were(guide, arguments):
    ids = guide.prompt([QUESTION, turn(call("c1", arguments=arguments)), result("c1", "Bad.")])
    assert f'{{"name": "stock", "arguments": {arguments}}}\n</tool_call>' in guide.tokenizer.decode(ids)
    assert ids.count(guide.eos_token_ids[0]) == 4


def test_ids_are_rewritten_alike_where_the_template_wants_nine_characters(guide):
    template = """
        {%- for message in messages %}{{ message.content }}
            {%- set calls = message.tool_calls or [] %}
            {%- for id in calls | map(attribute='id') | list or [message.tool_call_id] if id %}
                {{- raise_exception('nine') if id | length != 9 else ' #' ~ id }}
            {%- endfor %}{{ calls | map(attribute='function') | list | tojson if calls }}
        {%- endfor %}"""
    ids = ["call_5f2c9e71d0aa4b36", "call_5f2c9e71d0aa4b37", "a1B2c3D4e"]
    messages = [QUESTION, turn(*map(call, ids)), *(result(each, "") for each in reversed(ids))]
    written = [part[:9] for part in prompt_text(guide, messages, chat_template=template).split("#")[1:]]
    assert written[:3] == written[3:] and len(set(written)) == 3 and written[2] == ids[2]


def test_a_template_that_drops_texts_and_wants_roles_to_alternate(guide):
    """As Mistral Nemo's: it writes the system prompt only if the user speaks last, and no text by a call."""
    template = """
        {%- for message in messages if message.role in ('user', 'assistant') and not message.tool_calls %}
            {{- raise_exception('alternate') if (message.role == 'user') != loop.index % 2 else '' }}
        {%- endfor %}{{ tools | tojson }}
        {%- for message in messages if message.role != 'system' or messages[-1].role == 'user' %}
            {{- '|' ~ (message.tool_calls | tojson if message.tool_calls else message.content) }}
        {%- endfor %}"""
    messages = [*CHAT[:-1], {"role": "assistant", "content": "Plenty."}]
    _, *texts = prompt_text(guide, messages, chat_template=template).split("|")
    assert texts[:3] == ["Be brief.\n\nNuts?", "Let me see.", "Go on."]
    assert texts[4:] == ["Five.", "Two.", "Plenty."]


def test_a_message_that_the_template_leaves_out_is_refused(guide):
    template = CHAT_TEMPLATE.replace("!= 'system'", "in ['user', 'assistant']")
    with pytest.raises(md.MaskdecodeError, match=r"leaves out the message 'Hi\.'.*'human'"):
        guide.prompt([QUESTION, {"role": "human", "content": "Hi."}], chat_template=template)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([turn(call("c1")), result("c2", "")], r"messages\[2\].*'c2', which is not among"),
        ([turn(call("c1")), result("c1", ""), result("c1", "")], r"messages\[3\].*has a result already"),
        ([turn(call("c1")), {"role": "function", "name": "b", "content": ""}], "a call to 'b'"),
        ([{"role": "user", "content": [{"type": "image", "source": {}}]}], "'image'"),
        (
            [{"role": "user", "content": [{"type": "tool_result", "content": [{"type": "document"}]}]}],
            "'document'",
        ),
        ([{"role": "user", "content": [{"type": "tool_use", "name": "a"}]}], "'tool_use'"),
        (
            [{"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}],
            "'redacted_thinking'",
        ),
        ([{"role": "assistant", "content": [{"type": "server_tool_use", "name": "a"}]}], "'server_tool_use'"),
        ([{"role": "assistant", "audio": {"id": "a"}}], "audio"),
        ([turn({"type": "custom", "custom": {"name": "a", "input": 5}})], "Pass a string"),
        ([turn(call("c1"), content="") | {"role": "user"}], 'Make that "assistant"'),
        ([{"type": "reasoning", "summary": [], "encrypted_content": "x"}], "encrypted reasoning"),
        ([{"type": "web_search_call", "id": "a"}], "'web_search_call'"),
        ([{"type": "item_reference", "id": "a"}], "'item_reference'"),
    ],
)
def test_what_is_refused_is_named(guide, messages, message):
    with pytest.raises(md.MaskdecodeError, match=message):
        guide.prompt([QUESTION, *messages])
