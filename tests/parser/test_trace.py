"""The trace, and the promise that rests on it: what the mask passes, `parse` and `stream` read as it did."""

import os
import random

import pytest
from support.samples import (
    INTEGER,
    OPEN_SCHEMAS,
    SCHEMAS,
    STRING,
    array,
    assert_stream_agrees,
    record,
    tools_of,
)
from support.syntaxes import SYNTAXES, turn_in
from support.templates import stand_in, trl_templates
from support.tiny import build_tiny_tokenizer
from support.walks import accepts, encode, random_walk, spell

import maskdecode as md
from maskdecode.formats import FORMATS, Format, XmlArguments
from maskdecode.parser.trace import Position, Trace, path_in
from maskdecode.runtime.reports.token_trace import TokenTrace

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.errors.MaskdecodeWarning")

WALKS = 24 * int(os.environ.get("MASKDECODE_EFFORT", "1"))


def elements(name, **options):
    xml = XmlArguments("<parameter=", ">", "</parameter>", "</function>", **options)
    return Format(name, "<tool_call>", "", "<function=", ">", "</tool_call>", "<tool_call>", xml=xml)


ONE_LINE = elements("one-line")
ALL_FORMATS = [*SYNTAXES, FORMATS["harmony"], ONE_LINE, elements("quoted", quoted=True, python=True)]
every_format = pytest.mark.parametrize("format", ALL_FORMATS, ids=lambda format: format.name)

# Whether `v` is an array or a string that starts like one depends on a number's bounds.
FORK = {
    "anyOf": [
        record({"n": {**INTEGER, "maximum": 5}, "v": array(STRING)}, "n", "v"),
        record({"n": {**INTEGER, "minimum": 6}, "v": {**STRING, "maxLength": 40}, "w": STRING}, "n", "v"),
    ]
}
AMBIGUOUS = {
    "fork": FORK,
    "bracket": record({"v": {"type": ["array", "object", "string"], "maxLength": 9}, "w": {}}, "v"),
    "keys": record({"a": {"enum": ["b>", "b>c", "[", "1", 1]}, "a>b": INTEGER}, "a"),
}
CATALOG = {name: schema for name, schema in (SCHEMAS | OPEN_SCHEMAS | AMBIGUOUS).items() if name.isascii()}
CHOICES = [
    md.required(),
    md.specified(*AMBIGUOUS),
    md.auto(max_thinking=5),
    md.auto(answer={"type": ["object", "array", "integer"]}),
]


def member_at(value, members):
    for number in members:
        value = list(value.values())[number] if isinstance(value, dict) else value[number]
    return value


def scalars_in(value):
    if not isinstance(value, dict | list):
        return 1
    return sum(map(scalars_in, value.values() if isinstance(value, dict) else value))


def assert_read_as_traced(reply, trace, format):
    assert len(reply.calls) == trace.calls == trace.end.call
    assert not (reply.truncated or reply.errors or any(call.errors for call in reply.calls))
    for position, _, stop in trace.spans("name"):
        assert reply.calls[position.call].name.encode() in trace.text[position.word_start : stop]

    values = [call.arguments for call in reply.calls] or [reply.value]
    scalars = 0
    for word in ("string", "bare"):
        for position, _, stop in trace.spans(word):
            value = member_at(values[position.call], position.members)
            is_raw = reply.calls and format.xml and not format.xml.quoted and len(position.members) == 1
            if not is_raw:
                assert isinstance(value, str) == (word == "string")
            elif isinstance(value, str):
                assert value.encode() in trace.text[position.word_start : stop]
            is_label = is_raw and format.xml.types and isinstance(value, dict | list)
            scalars += 0 if is_label else scalars_in(value)
    if reply.calls or reply.value is not None:
        assert scalars == sum(map(scalars_in, values))

    parts = [trace.at(offset).part for offset in range(len(trace.text))]
    for part, read in (("thinking", reply.thinking), ("text", "" if reply.value is not None else reply.text)):
        traced = bytes(byte for byte, its_part in zip(trace.text, parts, strict=True) if its_part == part)
        assert read.strip()[1:] in traced.decode(errors="replace")  # the first byte is what starts prose


def assert_walks_are_read_as_traced(guide):
    format = guide.engine.codec.format
    rng = random.Random(format.name)
    for choice in CHOICES * (WALKS // len(CHOICES)):
        ids = random_walk(guide, choice, rng)
        print(spell(guide, ids))  # shown on a failure
        trace = TokenTrace(guide.engine, choice, ids)
        assert trace.length == len(ids)

        reply, stream = guide.parse(ids, choice), guide.stream(choice=choice)
        for token in ids:
            stream.feed(token)
        assert stream.reply == reply
        assert_read_as_traced(reply, trace, format)


@every_format
def test_what_the_mask_passes_is_read_as_the_machine_read_it(tiny_tokenizer, format):
    assert_walks_are_read_as_traced(md.compile(tools_of(CATALOG), tiny_tokenizer, format=format))


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "gemma4_v6", "glm4moe", "gptoss", "muse_glimmer"])
def test_so_it_is_in_the_formats_of_real_templates(name):
    if not (templates := trl_templates()):
        pytest.skip("trl is not installed")
    assert_walks_are_read_as_traced(md.compile(tools_of(CATALOG), stand_in(templates[name])))


@every_format
def test_each_byte_has_its_call_and_its_path(tiny_tokenizer, format):
    guide = md.compile(tools_of(CATALOG), tiny_tokenizer, format=format)
    arguments = {"meta": {"a": [[], 7, {"b": "Q"}], "c": 8}, "value": 9}
    before = [("get", {})] * (format.separator is not None)
    text = turn_in(format, *before, ("store", arguments)).encode()
    trace = Trace.of_turn(guide.engine.program, CATALOG)
    assert all(trace.feed(bytes([byte])) for byte in text) and trace.may_end
    for sign, path in {b"7": "/meta/a/1", b"Q": "/meta/a/2/b", b"8": "/meta/c", b"9": "/value"}.items():
        position = trace.at(text.index(sign) + 1)
        assert (position.call, path_in(arguments, position.members)) == (len(before), path)


def test_a_call_that_began_like_the_answer_is_traced_as_a_call(tiny_tokenizer):
    guide = md.compile(tools_of(CATALOG), tiny_tokenizer, format="llama3")
    ids = encode(guide, '{"name": "store", "parameters": {"value": [1]}}')
    plain, beside = (TokenTrace(guide.engine, choice, ids) for choice in (md.required(), md.auto(answer={})))
    offsets = range(len(plain.text) + 1)
    assert [beside.at(offset)[:4] for offset in offsets] == [plain.at(offset)[:4] for offset in offsets]
    answer = TokenTrace(guide.engine, md.auto(answer={}), encode(guide, '{"name": "sto'))
    assert (answer.calls, answer.end) == (0, Position("arguments", 0, (0,), "string", 10))


def test_a_trace_holds_the_whole_tokens_before_the_first_that_is_refused(tiny_tokenizer):
    guide = md.compile(tools_of(CATALOG), tiny_tokenizer)
    start = encode(guide, '<tool_call>\n{"name": "get_file", "arguments": {"p": 1')
    control = tiny_tokenizer.convert_tokens_to_ids("<|im_start|>")
    for refused in (control, guide.eos_token_ids[0], guide.vocab_size, -1, *encode(guide, ".5")):
        trace = TokenTrace(guide.engine, md.required(), [*start, refused, ord("0")])
        assert (trace.length, trace.text, trace.end.word) == (len(start), spell(guide, start), "bare")


@pytest.mark.parametrize("format", [FORMATS["qwen-xml"], ONE_LINE], ids=lambda format: format.name)
@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("fork", {"n": 7, "v": '["a', "w": 'b"]'}),
        ("fork", {"n": 5, "v": ["a</parameter><parameter=w>b"]}),
        ("keys", {"a": "b>c"}),
    ],
)
def test_an_element_is_read_in_the_branch_that_the_mask_took(tiny_tokenizer, format, tool, arguments):
    guide = md.compile(tools_of(CATALOG), tiny_tokenizer, format=format)
    text = turn_in(format, (tool, arguments))
    assert accepts(guide, md.required(), text)
    assert assert_stream_agrees(guide, encode(guide, text), 1).calls == [md.Call(tool, arguments, "")]


def test_typing_elements_takes_a_few_validations_however_many_keys(tiny_tokenizer, monkeypatch):
    schema = {"additionalProperties": {"type": ["string", "integer"], "maximum": 3}}
    guide = md.compile(tools_of({"f": schema}), tiny_tokenizer, format="qwen-xml")
    arguments = {f"k{number}": "9" if number % 2 else 2 for number in range(400)}
    validator = guide.engine.program.fragments["f"].validator
    checked, errors = [], validator.errors
    monkeypatch.setattr(validator, "errors", lambda *given: checked.append(given) or errors(*given))
    assert guide.parse(turn_in(FORMATS["qwen-xml"], ("f", arguments))).calls == [md.Call("f", arguments, "")]
    assert len(checked) <= 4


PLAIN_HEADERS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUOTED = "x\nassistant: hello\nassistant: again"


@pytest.fixture(scope="module")
def plain_tokenizer():
    return build_tiny_tokenizer(chat_template=PLAIN_HEADERS)


@pytest.mark.parametrize(
    "format", [format for format in ALL_FORMATS if not format.headers], ids=lambda format: format.name
)
@pytest.mark.parametrize(
    "asked", ["user: Go\nassistant:", "user: Say\nassistant: Yes\nuser: Go\nassistant:", ""]
)
def test_a_header_that_a_turn_quotes_starts_no_turn(plain_tokenizer, format, asked):
    guide = md.compile(tools_of(CATALOG), plain_tokenizer, format=format)
    turn = f"<think>{QUOTED}</think>" + turn_in(format, ("get_file", {"path": QUOTED}))
    assert accepts(guide, md.required(max_thinking=99), turn)
    expected = md.Reply("", QUOTED, [md.Call("get_file", {"path": QUOTED}, "")])
    prompt, ids = encode(guide, asked), [*encode(guide, turn), guide.eos_token_ids[0]]
    assert assert_stream_agrees(guide, ids, 1, after=prompt) == expected
    assert guide.parse(f"{asked}{turn}<|im_end|>") == expected


@pytest.mark.parametrize("turn", ["Hello", turn_in(FORMATS["qwen-xml"], ("get_file", {"path": "a"}))])
def test_a_message_that_opens_a_call_swallows_no_header(plain_tokenizer, turn):
    guide = md.compile(tools_of(CATALOG), plain_tokenizer, format="qwen-xml")
    calls = turn_in(FORMATS["qwen-xml"], ("get", {}), ("store", {"value": "x"}))
    opened = calls[: calls.index("x")]
    ids = encode(guide, turn)
    assert guide.parse(encode(guide, f"user: assistant:{opened}\nassistant:") + ids) == guide.parse(ids)
