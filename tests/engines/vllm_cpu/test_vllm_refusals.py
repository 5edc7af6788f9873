"""No client gets a call that the model did not mean. The model here wants what a script says."""

import json
import re
from functools import partial
from itertools import product
from urllib.request import urlopen

import openai
from stock_clients import (
    FAILED,
    KEY,
    call_text,
    chat,
    chat_request,
    holding,
    messages,
    openai_client,
    refusal,
    responses,
    together,
    tool,
    wanting,
)

APIS = [chat, responses, messages]
EVERY_WAY = list(product(APIS, [False, True]))
PATH = {"type": "string", "maxLength": 9}
FILES = [tool("read_file", path=PATH), tool("delete_file", path=PATH)]
READ = call_text("read_file", path="a")
PAY = [tool("pay", amount={"type": "integer", "minimum": 1, "maximum": 90})]
TOO_MUCH, FITTING = call_text("pay", amount=1500), call_text("pay", amount=80)
UNMET = {"type": "string", "pattern": "^(?=zz)"}  # the mask cannot enforce a look-ahead


def counts(url):
    with urlopen(f"{url}/metrics") as page:
        found = re.findall(r"^maskdecode_(\w+)_total (\S+)$", page.read().decode(), re.MULTILINE)
    return {name: float(count) for name, count in found}


def test_a_forbidden_tool_is_refused_and_the_model_answers_again(url):
    options = wanting(READ, "I may not.")
    impossible = [tool("read_file", path={"enum": []}), FILES[1]]
    asks = [
        partial(api, url, "Read a.", FILES, stream=stream, maskdecode={"exclude": ["read_*"]}, **options)
        for api, stream in EVERY_WAY
    ]
    asks += [partial(api, url, "Read a.", FILES, ("auto", ["delete_file"]), **options) for api in APIS[:2]]
    asks += [partial(chat, url, "Read a.", impossible, **options)]
    before = counts(url)
    for got in together(*(partial(ask, limit=200) for ask in asks)):
        assert (got.text, got.calls, got.refusal, got.report["attempts"]) == ("I may not.", [], None, 2)
        (refused,) = got.report["refused"]
        assert (refused["name"], refused["arguments"]) == ("read_file", '{"path": "a"}') and refused["errors"]
        assert got.output_tokens > 16  # the bent call, the wanted one, and the answer
    after = counts(url)
    assert after["refused_calls"] - before["refused_calls"] == len(asks)
    assert after["compiles"] > before["compiles"] and after["compile_seconds"] > before["compile_seconds"]


def test_a_model_that_insists_gets_the_apis_own_refusal_and_its_second_choice_stands(url):
    ask = partial(lambda api, **options: api(url, "Pay.", PAY, "required", limit=300, **options))
    before = counts(url)
    steered, second, short, *insisting = together(
        partial(ask, chat, maskdecode={"steer": ["pay"]}, **wanting(TOO_MUCH)),
        partial(ask, messages, stream=True, **wanting(TOO_MUCH, FITTING)),
        partial(chat, url, "Pay.", PAY, "required", limit=10, **wanting(TOO_MUCH)),
        *(partial(ask, api, stream=stream, **wanting(TOO_MUCH)) for api, stream in EVERY_WAY),
    )
    for got in insisting:
        assert (got.text, got.calls, got.report["attempts"]) == ("", [], 3)
        assert "1500" in got.refusal and len(got.report["refused"]) == 3
    assert second.calls == [("pay", {"amount": 80})] and len(second.report["refused"]) == 1
    assert short.refusal and not short.calls and short.output_tokens <= 10
    assert steered.calls == [("pay", {"amount": 15})] and steered.report["steered"][0]["path"] == "/amount"
    assert counts(url)["steered_calls"] - before["steered_calls"] == 1


def test_prose_counts_for_the_answer_and_a_listed_value_is_respelled(url):
    desk = [tool("route", to={"enum": ["billing", "bug", "sales"]})]
    respelled, *answered = together(
        partial(chat, url, "Route.", desk, **wanting(call_text("route", to="Sales"))),
        *(
            partial(
                api,
                url,
                "Well?",
                desk,
                schema=holding(ok={"const": 1}),
                **wanting("Fine."),
            )
            for api in APIS[:2]
        ),
    )
    assert respelled.calls == [("route", {"to": "sales"})] and not respelled.report["refused"]
    assert [(json.loads(got.text), got.calls) for got in answered] == [({"ok": 1}, [])] * 2


def test_what_the_mask_cannot_check_is_refused_logged_and_counted(server):
    url, signing = server.url, wanting(call_text("sign", mark="secret"), "No.")
    tools = [tool("sign", mark=UNMET), tool("link", to={"$ref": "#/nowhere"})]
    request = chat_request("Sign.", schema=holding(mark=UNMET), **wanting('{"mark": "secret"}'))
    script = request.pop("extra_body")
    batch = request | script | {"messages": [request["messages"]] * 2}
    retrying = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    answer = partial(responses, url, "Sign.", schema=holding(mark=UNMET), **wanting('{"mark": "secret"}'))
    before = counts(url)
    signed, linked, *errors = together(
        partial(chat, url, "Sign.", tools, stream=True, **signing),
        partial(chat, url, "Link.", tools, **wanting(call_text("link", to=1), "No.")),
        partial(
            refusal,
            partial(retrying.chat.completions.create, **request, extra_body=script),
            FAILED,
        ),
        partial(refusal, partial(answer, stream=True), FAILED),
    )
    assert [(got.text, got.calls) for got in (signed, linked)] == [("No.", [])] * 2
    assert counts(url)["invalid_turns"] - before["invalid_turns"] == 4  # so the client did not try again
    errors.append(
        refusal(partial(retrying.post, "/chat/completions/batch", body=batch, cast_to=object), FAILED)
    )
    assert all("/mark" in error for error in errors)
    lines = [line for line in server.log.read_text().splitlines() if "Invalid turn" in line]
    assert any("the answer breaks" in line and "pattern" in line for line in lines)
    assert not any("secret" in line for line in lines)


def test_a_call_that_a_stop_token_cuts_off_is_left_out(url):
    stop = {"stop_token_ids": [ord("a")], "maskdecode": {"steer": True}}
    request = chat_request("Read a.", FILES, **stop, **wanting(READ))
    choices = [
        chunk.choices[0] for chunk in openai_client(url).chat.completions.create(**request, stream=True)
    ]
    assert choices[-1].finish_reason == "stop" and not any(choice.delta.tool_calls for choice in choices)


def test_a_rewritten_turn_keeps_the_requests_stop_strings(url):
    script = wanting(f"{TOO_MUCH}\n{FITTING}", "No.")
    got = chat(url, "Pay.", PAY, "auto", limit=300, stop=["</tool_call>"], **script)
    assert (got.calls, got.text, len(got.report["refused"])) == ([], "No.", 1)


def test_each_of_n_samples_has_its_own_attempts(url):
    request = chat_request("Pay.", PAY, limit=200, **wanting(TOO_MUCH, FITTING)) | {
        "n": 2,
        "temperature": 0.1,
        "logprobs": True,
    }
    completion = openai_client(url).chat.completions.create(**request)
    assert [each.message.tool_calls[0].function.arguments for each in completion.choices] == [
        '{"amount": 80}'
    ] * 2
    assert [each["choice"] for each in completion.model_extra["maskdecode"]["refused"]] == [0, 1]
    assert (
        sum(len(each.logprobs.content) for each in completion.choices) == completion.usage.completion_tokens
    )
