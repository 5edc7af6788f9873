"""The parts of `maskdecode serve` that need no vLLM. tests/engines/vllm_cpu runs the whole server."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

import maskdecode as md
from maskdecode.cli import main
from maskdecode.cli.serve import vllm_arguments
from maskdecode.hosts._request import Guides, read_request
from maskdecode.hosts._vllm_server.fields import CARRIED, Fields, carry
from maskdecode.hosts._vllm_server.relay import InvalidTurn, Relay

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


TOOLS = [tool("say", text={"type": "string"}), tool("wait")]
LOOSE = tool("say", text={"type": "string", "pattern": "^(?=h)"})
SCHEMA = {"type": "boolean"}
SAY = '<tool_call>\n{"name": "say", "arguments": {"text": "hi there"}}\n</tool_call>'
ONLY_WAIT = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"name": "wait"}]}}


def carried(**body):
    return json.loads(carry(json.dumps({"messages": [], **body}).encode()))["vllm_xargs"]


@pytest.fixture(scope="module")
def guides(tmp_path_factory, tiny_tokenizer):
    tiny_tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    described = {"tokenizer": folder, "tokenizer_revision": None, "trust_remote_code": False}
    methods = {"get_vocab_size": lambda: len(tiny_tokenizer), "try_get_generation_config": dict}
    return Guides(SimpleNamespace(**described, **methods))


@pytest.mark.parametrize(
    ("fields", "choice"),
    [
        (Fields({}, TOOLS), md.auto()),
        (Fields({}, TOOLS, "none"), md.none()),
        (Fields({}, TOOLS, "required", False, max_thinking=9), md.required(max_calls=1, max_thinking=9)),
        (Fields(carried(tool_choice=ONLY_WAIT), TOOLS, "auto"), md.specified("wait")),
        (Fields({}, (), "none", answer=SCHEMA), md.answer(SCHEMA)),
        (Fields({}, (), "none", answer={}), md.answer({})),
        (Fields({}, TOOLS, "auto", answer=SCHEMA), md.auto(answer=SCHEMA)),
        (Fields({}, TOOLS, "required", answer=SCHEMA), md.required()),
        (
            Fields(carried(maskdecode={"values": {"say": {"text": ["a"]}}, "exclude": ["w*"]}), TOOLS),
            md.auto(values={"say": {"text": ["a"]}}, exclude="w*"),
        ),
        (Fields({"maskdecode_mode": "none"}, TOOLS, {"type": "function", "name": "say"}), md.none()),
        (Fields({"maskdecode_tools": json.dumps(TOOLS)}, (), "none"), md.auto()),
    ],
)
def test_stock_fields_become_a_choice(fields, choice):
    assert read_request(fields.arguments()).choice == choice


@pytest.mark.parametrize(
    ("fields", "max_thinking"),
    [
        (Fields({}, TOOLS, "required"), 0),
        (Fields({}, TOOLS, "auto", answer=SCHEMA), 0),
        (Fields({}, TOOLS, "auto"), None),
        (Fields(carried(maskdecode={"max_thinking": 9}), TOOLS, "required"), 9),
        (Fields({"maskdecode_mode": "required"}, TOOLS), None),
    ],
)
def test_a_model_that_never_thinks_cannot_hide_prose_in_a_think_block(fields, max_thinking):
    assert read_request(fields.arguments(thinks=False)).choice.max_thinking == max_thinking


def test_the_template_says_whether_a_model_thinks(guides, tiny_tokenizer):
    guides.use_template("{{ messages }}<think>")
    assert guides.thinks
    guides.use_template("{{ messages }}")
    assert not guides.thinks
    guides.use_template(tiny_tokenizer.chat_template)


def test_a_catalog_far_past_the_context_is_refused_unread():
    Fields({}, [{"name": "a", "description": "日本語" * 100}]).check_size(200)
    with pytest.raises(md.LimitError, match=r"2,000 tools.*context length of 200 tokens"):
        Fields({}, TOOLS * 1000).check_size(200)


def test_the_catalog_is_the_same_under_every_choice_and_strictness():
    strict = [each | {"strict": True} for each in TOOLS]
    variants = [Fields({}, TOOLS), Fields({}, strict, "required", False), Fields({}, TOOLS, answer=SCHEMA)]
    assert len({read_request(fields.arguments()).catalog for fields in variants}) == 1


def test_a_request_with_nothing_to_mask_keeps_its_own_arguments():
    assert Fields(carried(vllm_xargs={"other": 1}, user="maskdecode"), (), "none").arguments() == {"other": 1}


@pytest.mark.parametrize(
    "raw", [b'{"maskdecode": ', b'["maskdecode"]', b'\xff"maskdecode"', b'{"model": "m"}']
)
def test_a_body_that_is_not_ours_to_read_is_passed_on(raw):
    assert carry(raw) is raw


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (Fields({}, (), "required"), "there are no tools"),
        (Fields(carried(tool_choice=ONLY_WAIT), TOOLS[:1]), "'wait' matches no tool"),
        (Fields(carried(maskdecode={"value": {}}), TOOLS), "any of values"),
        (Fields(carried(maskdecode=[]), TOOLS), "Send an object"),
        (Fields({CARRIED: "[]"}, TOOLS), CARRIED),
        (Fields({}, [tool("a", b={"minimum": "3"})]), "'minimum' at '#/properties/b' of tool 'a'"),
        (Fields({}, [tool("a", b={"$ref": "#/c"})]), "points at nothing"),
        (Fields({}, [tool("a", b={"$ref": "#/type"})]), "not a schema"),
        (Fields({}, [LOOSE | {"strict": True}]), "drop strict"),
        (Fields({}, answer={"type": "text"}), r"response format: \$.type"),
        (Fields({}, answer=LOOSE["parameters"], strict_answer=True), "'pattern'.*the answer"),
    ],
)
def test_a_refusal_names_its_cause(guides, fields, cause):
    with pytest.raises(md.MaskdecodeError, match=cause):
        asked = read_request(fields.arguments())
        fields.check_schemas(guides, guides.prepare(asked), asked.choice)


def test_the_servers_template_decides_the_format(guides):
    catalog = read_request(Fields({}, TOOLS).arguments()).catalog
    template, before = guides.of(catalog).tokenizer.chat_template, guides.of(catalog).format
    guides.use_template(template.replace("tool_call>", "call>"))
    try:
        assert guides.of(catalog).prefill(md.required()).text.startswith("<call>")
    finally:
        guides.use_template(template)
    assert guides.of(catalog).format == before


def relayed(tokenizer, text, tools=TOOLS, choice=None, *, begun="", stops=(), ends=True):
    """The pieces of a turn that is read token by token."""
    guide = md.compile(tools, tokenizer)
    prompt = guide.prompt([{"role": "user", "content": "Hi"}]) + tokenizer.encode(begun)
    tokens = tokenizer.encode(text) + [guide.eos_token_ids[0]] * ends
    relay = Relay(guide, md.as_choice(choice), prompt, stops, streams=True)
    for count, token in enumerate(tokens, 1):
        yield relay.read([token], finished=count == len(tokens))


def fragments(pieces):
    return [call["function"]["arguments"] for piece in pieces for call in piece.calls]


def test_a_call_that_the_mask_makes_valid_streams(tiny_tokenizer):
    pieces = list(relayed(tiny_tokenizer, f"<think>\nHm.\n</think>\n\nWell.\n{SAY}"))
    assert ["".join(parts) for parts in list(zip(*pieces, strict=True))[:2]] == ["Hm.", "Well."]
    assert len(fragments(pieces)) > 2 and json.loads("".join(fragments(pieces))) == {"text": "hi there"}


def test_any_other_call_waits_for_its_check(tiny_tokenizer):
    *early, last = relayed(tiny_tokenizer, SAY, [LOOSE])
    assert (fragments(early), fragments([last])) == ([], ['{"text": "hi there"}'])
    with pytest.raises(InvalidTurn, match="the call to 'say': /text"):
        for piece in relayed(tiny_tokenizer, SAY + "\n" + SAY.replace("hi", "no"), [LOOSE]):
            assert not piece.calls


def test_a_waiting_call_that_is_cut_off_is_dropped(tiny_tokenizer):
    pieces = relayed(tiny_tokenizer, f"{SAY}\n{SAY[:-20]}", [LOOSE], "required", ends=False)
    assert fragments(pieces) == ['{"text": "hi there"}']


def test_a_turn_that_ends_without_its_call_is_invalid(tiny_tokenizer):
    with pytest.raises(InvalidTurn, match="must hold a call"):
        list(relayed(tiny_tokenizer, "", choice="required"))


def test_text_leaves_out_the_prefill_and_the_stop_string(tiny_tokenizer):
    pieces = relayed(tiny_tokenizer, " two ST three STOP", begun="One", stops=["STOP"], ends=False)
    assert "".join(piece.text for piece in pieces) == " two ST three "


def test_the_command_becomes_vllm_with_the_users_flags(monkeypatch):
    started = []
    monkeypatch.setitem(sys.modules, "vllm", pytest)  # any module will do
    monkeypatch.setattr(os, "execve", lambda *arguments: started.extend(arguments))
    main(["serve", "a/model", "-tp", "2", "--logits-processors", "a:B", "--port=9"])
    _, command, environment = started
    line = " ".join(command)
    assert (
        "serve a/model -tp 2 --port=9 --host 127.0.0.1 --logits-processors a:B maskdecode.hosts.vllm:" in line
    )
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert "127.0.0.1" not in vllm_arguments("a/model", ["--host", "::1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "pip install '.[vllm]'"), (["--tool_call_parser=hermes"], "--tool-call-parser")],
)
def test_the_command_says_why_it_cannot_start(monkeypatch, capsys, flags, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["serve", "a/model", *flags]) == 2
    assert message in capsys.readouterr().err
