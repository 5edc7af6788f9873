import json
import random
import re

import pytest
from support.samples import (
    CALLS,
    FORMATS,
    INTEGER,
    OPEN_CALLS,
    OPEN_SCHEMAS,
    SCHEMAS,
    STRING,
    assert_stream_agrees,
    record,
    several,
    streamed,
    tools_of,
    written,
)
from support.walks import accepts, encode

import maskdecode as md
from maskdecode.errors import MaskdecodeError, MaskError

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

GET = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def guides(tiny_tokenizer):
    tools = tools_of(SCHEMAS | OPEN_SCHEMAS)
    return {format: md.compile(tools, tiny_tokenizer, format=format) for format in FORMATS}


@pytest.fixture(scope="module")
def hermes(guides):
    return guides["hermes"]


def read(guide, text):
    """The reply to a finished turn, which must not depend on how its bytes are cut up."""
    end = guide.eos_token_ids[0]
    reply = assert_stream_agrees(guide, [*text.encode(), end], 1)
    assert assert_stream_agrees(guide, [*encode(guide, text), end], 3) == reply
    return reply


def pairs(reply):
    return [(call.name, call.arguments) for call in reply.calls]


@pytest.mark.parametrize("format", FORMATS)
def test_calls_are_read_back_as_the_template_wrote_them(guides, format):
    for calls in [*([call] for call in CALLS + OPEN_CALLS), several(format, CALLS)]:
        reply = read(guides[format], written(format, calls))
        assert pairs(reply) == calls
        assert not (reply.text or reply.truncated or any(call.errors for call in reply.calls))
        assert guides[format].parse(written(format, calls)) == reply


def test_thinking_and_text_lose_only_the_padding_of_the_tags(hermes):
    reply = read(hermes, f"<think>\nA\n\nB\n</think>\n\n  Sure, <tool é.\n{GET}")
    assert (reply.thinking, reply.text, pairs(reply)) == ("A\n\nB", "  Sure, <tool é.", [("get", {})])
    assert read(hermes, " a <tool_cal \n").text == " a <tool_cal \n"


def test_a_tag_inside_thinking_opens_no_call(hermes):
    assert read(hermes, f"<think>{GET}</think>") == md.Reply(thinking=GET)


def test_llama3_reads_a_call_only_where_the_mask_would(guides):
    call = written("llama3", CALLS[:1])
    for text in ("See " + call, "\n" + call, '{"names": 1}'):
        assert read(guides["llama3"], text) == md.Reply(text)


@pytest.mark.parametrize("format", FORMATS)
def test_every_cut_is_reported_and_keeps_the_complete_calls(guides, format):
    guide, calls = guides[format], several(format, [CALLS[2], CALLS[0]])
    ids = list(written(format, calls).encode())
    first_ends = len(written(format, calls[:1]).encode()) - len(guide.engine.codec.format.closing)
    last_ends = len(ids) - len(guide.engine.codec.format.closing)
    for cut in range(1, len(ids) + 1):
        reply = assert_stream_agrees(guide, ids[:cut], 5)
        assert reply.truncated
        assert pairs(reply) == calls[: (cut >= first_ends) + (cut >= last_ends)]
        assert not any(call.errors for call in reply.calls)


@pytest.mark.parametrize(
    ("text", "truncated"),
    [("Hello", False), (GET, False), (GET[:-1], True), (GET + "\n<tool_", True), ("<think>Hm", True)],
)
def test_a_text_needs_no_end_marker(hermes, text, truncated):
    assert hermes.parse(text).truncated == truncated


def test_an_end_token_inside_a_call_is_truncation(hermes):
    assert read(hermes, GET[:30]) == md.Reply(truncated=True)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", '<tool_call>{ "name" :"get_file",\n "arguments" : {\n "path" : "a"\n} }</tool_call>\n'),
        ("hermes", '<tool_call>\n{"arguments": {"path": "a"}, "name": "get_file"}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "get\\u005ffile", "arguments": {"path": "a"}}\n</tool_call>'),
        ("qwen-xml", "<tool_call> <function=get_file><parameter=path>a</parameter> </function></tool_call>"),
        ("mistral", '[TOOL_CALLS] [ {"name": "get_file", "arguments": {"path": "a"} } ]'),
        ("mistral-v13", '[TOOL_CALLS] get_file[ARGS] {"path": "a"}\n'),
        ("llama3", '{"name":"get_file" , "parameters":{"path": "a"}\n}'),
    ],
)
def test_unmasked_output_may_be_laid_out_freely(guides, format, text):
    assert read(guides[format], text) == md.Reply(calls=[md.Call("get_file", {"path": "a"}, "")])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ('{"name": "rm", "arguments": {}}', "no tool named 'rm'"),
        ('{"name": "get_file", "arguments": {}}', "path"),
        ('{"name": "get_file", "arguments": {"path": "a", "path": "b"}}', "'path' is given more than once"),
        ('{"name": "store", "arguments": {"value": NaN}}', "NaN is not a finite number"),
        ('{"name": "store", "arguments": {"value": [1e999]}}', "1e999 is not a finite number"),
        ('{"name": "store", "arguments": {"value": "\\ud800"}}', "half of a surrogate pair"),
        ('{"name": "store", "arguments": {"value": 1,}}', "not valid JSON"),
        ('{"name": "store", "arguments": {"value": [[1}}', "malformed call: expected '}'"),
        ('{"name": "store", "arguments": {"value": 1}', "malformed call: expected '}"),
        ('{"name": "get", "arguments": null}', "malformed call: expected '{'"),
        ('{"name": "get"}', "malformed call"),
        ('{"na me": "get", "arguments": {}}', "malformed call"),
        ('{"name": "get", " arguments": {}}', "malformed call"),
        ("get()", "malformed call"),
        ("", "malformed call"),
        pytest.param(
            '{"name": "store", "arguments": {"value": ' + "[" * 12_000 + "]" * 12_000 + "}}",
            "nested too deeply",
            id="deep",
        ),
    ],
)
def test_a_bad_call_is_reported_and_spoils_no_other(hermes, call, error):
    reply = read(hermes, f"{GET}\n<tool_call>\n{call}\n</tool_call>\n{GET}")
    before, bad, after = reply.calls
    assert error in "\n".join(bad.errors)
    assert before == after == md.Call("get", {}, "")
    assert not (reply.truncated or reply.text)
    json.dumps(reply.to_message(), allow_nan=False, ensure_ascii=False).encode()


def test_a_string_left_open_in_a_finished_turn_is_malformed_and_not_cut_off(hermes):
    reply = read(hermes, '<tool_call>\n{"name": "get_file", "arguments": {"path": "a}}\n</tool_call>')
    assert "never closed" in reply.calls[0].errors[0]
    assert not reply.truncated


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_output_never_raises_and_streams_as_it_parses(guides, format):
    rng = random.Random(format)
    for _ in range(150):
        ids = list(written(format, several(format, rng.sample(CALLS + OPEN_CALLS, 2))).encode())
        for _ in range(rng.randint(1, 4)):
            at, source = rng.randrange(len(ids)), rng.randrange(len(ids))
            ids[at : at + rng.randrange(6)] = rng.choice([[rng.randrange(256)], ids[source : source + 12]])
        reply = assert_stream_agrees(
            guides[format], [*ids, guides[format].eos_token_ids[0]], rng.randint(1, 9)
        )
        json.dumps(reply.to_message(), allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("schema", "raw", "value"),
    [
        (STRING, "5", "5"),
        (STRING, "", ""),
        (STRING, "\n a\n", "\n a\n"),
        (STRING, "</parameter>", "</parameter>"),
        (INTEGER, "5", 5),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, " 5", " 5"),
        ({"type": ["string", "integer"]}, "5.5", "5.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, '"quoted"', '"quoted"'),
        ({}, "NaN", "NaN"),
        ({}, '{"a": 1, "a": 2}', '{"a": 1, "a": 2}'),
        ({}, '{"a": [null]}', {"a": [None]}),
    ],
)
def test_xml_values_are_typed_by_the_schema(tiny_tokenizer, schema, raw, value):
    guide = md.compile(tools_of({"f": record({"v": schema})}), tiny_tokenizer, format="qwen-xml")
    text = written("qwen-xml", [("f", {"v": raw})])
    assert accepts(guide, md.required(), text)
    (call,) = read(guide, text).calls
    assert (call.arguments, type(call.arguments["v"]), call.errors) == ({"v": value}, type(value), [])


def test_xml_values_are_typed_by_the_alternative_that_the_whole_call_fits(tiny_tokenizer):
    large = {"anyOf": [STRING, {"type": "integer", "minimum": 10}]}
    schema = {
        "anyOf": [
            record({"a": INTEGER, "b": INTEGER, "c": INTEGER, "kind": {"const": "x"}}, "kind"),
            record({"a": large, "b": large, "c": large, "kind": {"const": "y"}}, "kind"),
        ]
    }
    guide = md.compile(tools_of({"f": schema}), tiny_tokenizer, format="qwen-xml")
    for arguments in ({"a": 1, "b": 2, "c": 30, "kind": "x"}, {"a": "1", "b": "2", "c": 30, "kind": "y"}):
        assert read(guide, written("qwen-xml", [("f", arguments)])).calls == [md.Call("f", arguments, "")]


def test_an_xml_key_may_hold_the_character_that_ends_keys(tiny_tokenizer):
    guide = md.compile(
        tools_of({"f": record({"a>b": INTEGER, "a": STRING})}), tiny_tokenizer, format="qwen-xml"
    )
    calls = [("f", {"a>b": 1, "a": "b>"})]
    assert pairs(read(guide, written("qwen-xml", calls))) == calls


def test_ids_are_unique_and_mistrals_own_are_kept(guides, hermes):
    ids = [call.id for _ in range(3) for call in hermes.parse(f"{GET}\n{GET}").calls]
    assert len(set(ids)) == 6
    text = written("mistral", [CALLS[0]] * 3).replace("DEF001", "DEF000").replace("abcDEF002", "call_2")
    own, repeated, unfit = (call.id for call in read(guides["mistral"], text).calls)
    assert own == "abcDEF000" != repeated
    assert all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in [*ids, repeated, unfit])


def test_a_message_goes_back_into_the_prompt(hermes):
    turn = "Opening.\n" + written("hermes", CALLS[2:4])
    message = hermes.parse(turn).to_message()
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == CALLS[2][1]
    ids = hermes.prompt(
        [{"role": "user", "content": "Go"}, message, {"role": "user", "content": "On"}], "auto"
    )
    assert turn in hermes.tokenizer.decode(ids)


def test_deltas_come_as_soon_as_they_are_settled(hermes):
    stream = hermes.stream()
    assert stream.feed(b"Caf\xc3") == [{"content": "Caf"}]
    assert stream.feed(b"\xa9\n<tool") == [{"content": "é"}]
    (first,) = stream.feed(b'_call>\n{"name": "get_file"')
    (call,) = first["tool_calls"]
    function = {"name": "get_file", "arguments": ""}
    assert call == {"index": 0, "id": call["id"], "type": "function", "function": function}
    fragments = [one["tool_calls"][0]["function"]["arguments"] for one in stream.feed(b', "arguments": {"pa')]
    assert "".join(fragments) == '{"pa'


def test_an_xml_string_streams_before_it_is_closed(guides):
    text = written("qwen-xml", [("get_file", {"path": 'a"b'})])
    _, message = streamed(guides["qwen-xml"], list(text[: text.index("\n</parameter")].encode()), 1)
    assert message["tool_calls"][0]["arguments"] == '{"path": "a\\"b'


def test_a_stream_starts_inside_the_prompts_prefill(hermes):
    prompt = hermes.prompt([{"role": "user", "content": "Go"}], md.specified("get"), enable_thinking=False)
    rest = GET.removeprefix(hermes.tokenizer.decode(prompt).rpartition("</think>\n\n")[2])
    assert rest != GET
    output = [*encode(hermes, rest), hermes.eos_token_ids[0], *b"padding"]
    assert streamed(hermes, output, 1, after=prompt)[0] == md.Reply(calls=[md.Call("get", {}, "")])


def test_a_stream_takes_tensors_and_refuses_what_is_no_token(hermes):
    import torch

    stream = hermes.stream()
    assert stream.feed(torch.tensor(97)) + stream.feed(torch.tensor([98])) == [{"content": c} for c in "ab"]
    for bad in (-1, [99, hermes.vocab_size], "text", [[97]], 1.5):
        with pytest.raises(MaskError):
            stream.feed(bad)
    with pytest.raises(MaskdecodeError, match="finish"):
        stream.reply  # noqa: B018
    assert stream.finish() == []
    assert stream.reply == md.Reply("ab", truncated=True)
