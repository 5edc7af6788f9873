"""The official clients against `maskdecode serve`. Requests go together, since steps are slow here."""

import json
import os
import runpy
from functools import partial
from pathlib import Path

import jsonschema
import openai
import pydantic
import pytest
from conftest import serving
from stock_clients import (
    FAILED,
    KEY,
    called,
    chat,
    chat_request,
    holding,
    messages,
    openai_client,
    refusal,
    responses,
    together,
    tool,
)

MODEL = os.environ.get("MASKDECODE_SERVED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
BLOCK = 32
APIS = [chat, responses, messages]
EXAMPLES = Path(__file__).parents[3] / "examples"


ROOM = {"enum": ["hall", "kitchen"]}
HOUSE = [tool("lights_on", room=ROOM), tool("lights_off", room=ROOM), tool("set_heat", to={"enum": [18, 21]})]
VERDICT = holding(dark={"type": "boolean"})
DARK = "It is dark in the hall. Turn the lights on."
STEER = {"steer": True}  # this model was not trained on tools, and means few of its calls

# The mask cannot enforce a look-ahead, and no string of one letter meets this one.
UNMET = {"type": "string", "maxLength": 1, "pattern": "^(?=zz)"}
MALFORMED = [tool("broken", size={"type": "integer", "minimum": "three"})]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(MODEL, tmp_path_factory.mktemp("server")) as server:
        yield server.url


def test_each_choice_on_each_api(url):
    def check(api):
        ask = partial(api, url, DARK, HOUSE, one=True, maskdecode=STEER)
        strict = [each | {"strict": True} for each in HOUSE]
        values = {"values": {"lights_on": {"room": ["kitchen"]}}} | STEER
        named, required, none, auto = together(
            partial(api, url, DARK, strict, "lights_on", one=True, maskdecode=values),
            partial(ask, "required", stream=True),
            partial(ask, "none", limit=8, stream=True),
            partial(ask, "auto", limit=8),
        )
        assert named.calls == [("lights_on", {"room": "kitchen"})] and len(called(required, HOUSE)) == 1
        assert none.text and not none.calls and "<tool_call>" not in none.text
        assert len({got.prompt_tokens for got in (named, required, none, auto)}) == 1

    def check_allowed_tools(api, stream):
        got = api(
            url,
            DARK,
            HOUSE,
            ("required", ["lights_off", "set_heat"]),
            one=True,
            stream=stream,
            maskdecode=STEER,
        )
        assert called(got, HOUSE) in (["lights_off"], ["set_heat"])

    together(
        *(partial(check, api) for api in APIS),
        partial(check_allowed_tools, chat, stream=True),
        partial(check_allowed_tools, responses, stream=False),
    )


def test_a_response_format_alone_and_beside_tools(url):
    def check(api, stream):
        ask = partial(api, url, DARK, schema=VERDICT, one=True, stream=stream, maskdecode=STEER)
        alone, none, auto = together(ask, partial(ask, HOUSE, "none"), partial(ask, HOUSE, "auto"))
        for got in (alone, none, *([] if called(auto, HOUSE) else [auto])):
            jsonschema.validate(json.loads(got.text), VERDICT)
        assert not none.calls

    together(*(partial(check, api, stream=api is not chat) for api in APIS))
    assert "/mark" in refusal(partial(messages, url, "Sign.", schema=holding(mark=UNMET)), FAILED)


def test_the_clients_own_parse_and_json_object(url):
    class Verdict(pydantic.BaseModel):
        dark: bool

    client, request = openai_client(url), chat_request('Write {"ok": true} as JSON.')
    typed, flat, any_object = together(
        partial(client.chat.completions.parse, **request, response_format=Verdict),
        partial(client.responses.parse, model="model", input=DARK, text_format=Verdict),
        partial(client.chat.completions.create, **request, response_format={"type": "json_object"}),
    )
    assert isinstance(typed.choices[0].message.parsed, Verdict) and isinstance(flat.output_parsed, Verdict)
    assert json.loads(any_object.choices[0].message.content).keys()


def test_each_of_n_samples_is_masked_and_arguments_stream(url):
    # A hot draw may spell the call a byte at a time, with all the spacing that the mask allows.
    request = chat_request(DARK, HOUSE, "set_heat", one=True, limit=1024, maskdecode=STEER) | {
        "n": 2,
        "temperature": 1.5,
    }
    create = partial(openai_client(url).chat.completions.create, **request)
    whole, chunks = together(create, lambda: list(create(stream=True)))
    fragments = {0: [], 1: []}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        fragments[choice.index] += [call.function.arguments for call in choice.delta.tool_calls or ()]
    written = [choice.message.tool_calls[0].function.arguments for choice in whole.choices]
    written += map("".join, fragments.values())
    assert [json.loads(each)["to"] in (18, 21) for each in written] == [True] * 4
    assert all(len(each) > 2 for each in fragments.values())


def test_a_change_of_choice_reuses_all_full_blocks(url):
    question = "What now? " * BLOCK  # other tests have cached the tools, so it must fill blocks of its own
    first = chat(url, question, HOUSE, "auto", limit=1)
    strict = [each | {"strict": True} for each in HOUSE]
    values = {"values": {"set_heat": {"to": [18]}}}
    changes = [partial(api, url, question, HOUSE, "none", limit=1) for api in APIS]
    changes += [partial(api, url, question, strict, "set_heat", one=True, limit=1) for api in APIS]
    changes += [
        partial(api, url, question, HOUSE, schema=VERDICT, limit=1, maskdecode=values) for api in APIS
    ]
    changes += [partial(chat, url, question, HOUSE, ("required", ["lights_on"]), limit=1)]
    full = (first.prompt_tokens - 1) // BLOCK * BLOCK  # the last token is always computed
    assert first.cached_tokens < full and full >= 4 * BLOCK  # long enough to hold the tools
    assert {got[2:4] for got in together(*changes)} == {(first.prompt_tokens, full)}


def test_a_prefilled_call_is_completed_and_its_result_goes_back(url):
    request = chat_request(DARK, HOUSE, "lights_on", one=True)
    create = openai_client(url).chat.completions.create
    begun = {"role": "assistant", "content": '<tool_call>\n{"name": "lights_on", "arguments": {"room": "'}
    continuing = {"continue_final_message": True, "add_generation_prompt": False, "maskdecode": STEER}
    first = create(**request | {"messages": [*request["messages"], begun], "extra_body": continuing})
    message = first.choices[0].message
    request["messages"] += [
        message,
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "On."},
    ]
    second = create(**request | {"tool_choice": "none", "max_completion_tokens": 4})
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= 4 * BLOCK


@pytest.mark.parametrize(("api", "stream"), [(chat, True), (responses, False), (messages, True)])
def test_a_refusal_names_its_cause(url, api, stream):
    ask = partial(api, url, DARK, stream=stream, limit=1)
    deep = {"type": "object"}
    for _ in range(60):
        deep = {"allOf": [{"allOf": [deep]}]}
    assert "minimum" in refusal(partial(ask, MALFORMED))
    assert "minimum" in refusal(partial(ask, schema=MALFORMED[0]["parameters"]))
    assert "not found" in (message := refusal(partial(ask, HOUSE, "lights_of"))) or "lights_of" in message
    assert "both named" in refusal(partial(ask, [*HOUSE, tool("set_heat")]))
    assert "'deep'" in refusal(partial(ask, [tool("deep", value=deep)]))
    assert "strict" in refusal(partial(ask, [tool("sign", mark=UNMET) | {"strict": True}]))
    assert "attic" in refusal(partial(ask, HOUSE, maskdecode={"values": {"lights_on": {"room": ["attic"]}}}))
    assert "max_calls" in refusal(partial(ask, HOUSE, maskdecode={"value": {}}))


def test_what_cannot_be_masked_is_refused(url):
    assert "beam search" in refusal(partial(chat, url, DARK, HOUSE, use_beam_search=True))
    assert "structured_outputs" in refusal(partial(chat, url, DARK, HOUSE, structured_outputs={"regex": "a"}))
    assert "lights_on" in refusal(partial(chat, url, DARK, HOUSE, ("auto", ["light_on"])))
    for count, cause in [(80, "context length"), (2000, "2,000 tools")]:
        assert cause in refusal(partial(chat, url, DARK, [tool(f"t{n}") for n in range(count)]))
    beams = {"use_beam_search": True, "vllm_xargs": {"maskdecode_tools": json.dumps(HOUSE)}}
    complete = partial(openai_client(url).completions.create, model="model", prompt="Hi", extra_body=beams)
    assert "beam search" in refusal(complete)


def test_a_prefill_that_the_choice_forbids_is_refused(url):
    request = chat_request(DARK, HOUSE, "set_heat", continue_final_message=True, add_generation_prompt=False)
    request["messages"].append({"role": "assistant", "content": '<tool_call>\n{"name": "lights'})
    assert "set_heat" in refusal(partial(openai_client(url).chat.completions.create, **request))


def test_nothing_is_compiled_without_the_api_key(url):
    create = openai_client(url).with_options(api_key="other").chat.completions.create
    refusal(partial(create, **chat_request(DARK, MALFORMED)), openai.AuthenticationError)


def test_a_plain_request_is_left_alone(url):
    asks = [partial(api, url, "Say hi.", limit=4, stream=stream) for api in APIS for stream in (False, True)]
    (text,) = {got.text for got in together(*asks)}
    assert text


def test_the_examples(url, capsys):
    body = runpy.run_path(EXAMPLES / "vllm_request.py")["request_body"]()
    body["vllm_xargs"]["maskdecode_steer"] = 1
    create = openai_client(url).chat.completions.create
    legacy, _ = together(
        partial(create, model="model", extra_body={"vllm_xargs": body.pop("vllm_xargs")}, **body),
        partial(runpy.run_path(EXAMPLES / "vllm_clients.py")["main"], url, KEY),
    )
    (call,) = legacy.choices[0].message.tool_calls
    assert call.function.name.startswith("lights_")
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("lights_")
    assert second == "unlock_door {'room': 'hall'}" or second.startswith("refused: unlock_door")
