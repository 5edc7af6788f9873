"""The parts of `maskdecode serve` that need no vLLM. tests/engines/vllm_cpu runs the whole server."""

import asyncio
import json
import os
import re
import sys
from functools import reduce
from types import SimpleNamespace

import pytest

import maskdecode as md
from maskdecode.cli import main
from maskdecode.cli.serve import vllm_arguments
from maskdecode.hosts._request import Admitted, Guides, read_request
from maskdecode.hosts._vllm_server import responder
from maskdecode.hosts._vllm_server.attempts import InvalidTurn, take_turn
from maskdecode.hosts._vllm_server.fields import Fields
from maskdecode.hosts._vllm_server.relay import Ending, Piece
from maskdecode.hosts._vllm_server.report import Exchange, Report
from maskdecode.hosts._vllm_server.tools import definitions, read_choice
from maskdecode.hosts._vllm_server.wire import Carried
from maskdecode.models.decoder import Decoder
from maskdecode.runtime.watch import read
from maskdecode.testing import ScriptedModel

pytestmark = pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


TOOLS = [tool("say", text={"type": "string"}), tool("wait")]
LOOSE = tool("say", text={"type": "string", "pattern": "^(?=h)"})
SCHEMA = {"type": "boolean"}
SAY = '<tool_call>\n{"name": "say", "arguments": {"text": "hi there"}}\n</tool_call>'
ONLY_WAIT = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"name": "wait"}]}}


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
        (Fields({}, TOOLS, ONLY_WAIT), md.specified("wait")),
        (Fields({}, (), "none", answer=SCHEMA), md.answer(SCHEMA)),
        (Fields({}, (), "none", answer={}), md.answer({})),
        (Fields({}, TOOLS, "auto", answer=SCHEMA), md.auto(answer=SCHEMA)),
        (Fields({}, TOOLS, "required", answer=SCHEMA), md.required()),
        (
            Fields({}, TOOLS, extra={"values": {"say": {"text": ["a"]}}, "exclude": ["w*"]}),
            md.auto(values={"say": {"text": ["a"]}}, exclude="w*"),
        ),
        (Fields({}, TOOLS, extra={"steer": True}), md.auto(steer=True)),
        (Fields({}, TOOLS, extra={"steer": ["s*"]}), md.auto(steer="s*")),
        (Fields({}, (), "none", max_thinking=9), md.none(max_thinking=9)),
        (Fields({"maskdecode_mode": "none"}, TOOLS, {"type": "function", "name": "say"}), md.none()),
        (Fields({"maskdecode_tools": json.dumps(TOOLS)}, (), "none"), md.auto()),
    ],
)
def test_stock_fields_become_a_choice(fields, choice):
    assert read_request(fields.arguments()).choice == choice


def test_a_catalog_far_past_the_context_is_refused_unread():
    Fields({}, [{"name": "a", "description": "日本語" * 100}]).check_size(200)
    with pytest.raises(md.LimitError, match=r"2,000 tools.*context length of 200 tokens"):
        Fields({}, TOOLS * 1000).check_size(200)


def test_the_catalog_is_the_same_under_every_choice_and_strictness():
    strict = [each | {"strict": True} for each in TOOLS]
    variants = [Fields({}, TOOLS), Fields({}, strict, "required", False), Fields({}, TOOLS, answer=SCHEMA)]
    assert len({read_request(fields.arguments()).catalog for fields in variants}) == 1


def test_a_request_with_nothing_to_mask_keeps_its_own_arguments():
    assert Fields({"other": 1}, (), "none").arguments() == {"other": 1}


@pytest.mark.parametrize(
    "raw", [b'{"maskdecode": ', b'["maskdecode"]', b'\xff"maskdecode"', b'{"model": "m"}']
)
def test_a_body_that_is_not_ours_to_read_is_passed_on(raw):
    assert Carried().take_from(raw) is raw


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (Fields({}, (), "required"), "there is none"),
        (Fields({}, TOOLS, "required", extra={"exclude": ["*"]}), "excluded"),
        (Fields({}, [tool("a") | {"defer_loading": True}], "required"), "deferred"),
        (Fields({}, TOOLS, extra={"steer": ["sya"]}), "'sya' matches no tool"),
        (Fields({}, TOOLS, extra={"values": {"say": {"txt": ["a"]}}}), "txt"),
        (Fields({}, TOOLS[:1], ONLY_WAIT), "'wait' matches no tool"),
        (Fields({}, TOOLS, extra={"value": {}}), "any of values"),
        (Fields({}, TOOLS, extra=[]), "Send an object"),
        (Fields({}, [tool("a", b={"minimum": "3"})]), "'minimum' at '#/properties/b' of tool 'a'"),
        (Fields({}, [tool("a", b={"$ref": "#/c"}) | {"strict": True}]), "points at nothing"),
        (Fields({}, [LOOSE | {"strict": True}]), "drop strict"),
        (Fields({}, answer={"type": "text"}), "Correct.*'type'.*the response format"),
        (Fields({}, answer=LOOSE["parameters"], strict_answer=True), "'pattern'.*the response format"),
    ],
)
def test_a_refusal_names_its_cause(guides, fields, cause):
    with pytest.raises(md.MaskdecodeError, match=cause) as raised:
        asked = read_request(fields.arguments())
        fields.check_schemas(guides.prepare(asked), asked.choice)
    assert not re.search(r"\w\(|`|\w=\w", str(raised.value))  # no advice for Python


@pytest.mark.parametrize(
    ("tool_choice", "choice"),
    [
        ({"type": "web_search_preview"}, md.none()),
        ({"type": "tool_search"}, md.specified("tool_search")),
        ({"type": "function", "name": "say", "namespace": "talk"}, md.specified("talk__say")),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}]}, md.none()),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"name": "talk.say"}]}, md.auto("talk__say")),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "talk"}]},
            md.auto("talk__say", "talk__wait"),
        ),
    ],
)
def test_a_choice_may_name_built_in_tools_and_namespaces(tool_choice, choice):
    search, talk = {"type": "tool_search", "execution": "client"}, {"type": "namespace", "name": "talk"}
    tools = definitions([search, {"type": "web_search"}, talk | {"tools": TOOLS * 2}])
    assert len(tools) == 3 and read_choice(tool_choice, tools) == choice


def test_a_choice_allows_only_the_real_members_of_a_namespace():
    spaces = [{"type": "namespace", "name": name, "tools": [tool("write")]} for name in ("git", "git__admin")]
    tools = definitions([*spaces, tool("git__wipe")])

    def allowing(reference):
        return read_choice({"type": "allowed_tools", "mode": "auto", "tools": [reference]}, tools)

    assert allowing({"type": "namespace", "name": "git"}) == md.auto("git__write")
    assert allowing({"name": "wipe"}) == md.auto("wipe")  # which the guide refuses
    with pytest.raises(md.ChoiceError, match="several namespaces"):
        allowing({"name": "write"})


def test_a_tool_that_waits_for_a_hosted_search_is_not_deferred():
    deferred = tool("wait") | {"defer_loading": True}
    assert "defer_loading" not in definitions([{"type": "tool_search"}, deferred])[0]


@pytest.mark.parametrize(("appends_system", "roles"), [(True, ["user", "system", "user"]), (False, ["user"])])
def test_a_removal_is_told_where_it_stands_and_masks_its_tool(guides, appends_system, roles):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "say"}}
    question = {"role": "user", "content": "Hi"}
    body = {"messages": [question, {"role": "system", "content": [removal]}, question]}
    carried = Carried()
    marked = json.loads(carried.take_from(json.dumps(body).encode()))["messages"]
    replayed = carried.history.replay(TOOLS, guides.of(Fields({}, TOOLS).catalog()))
    messages = replayed.written(marked, appends_system=appends_system)
    assert [message["role"] for message in messages] == roles and "say was removed" in json.dumps(messages)
    guide = guides.prepare(read_request(Fields({}, replayed.tools, removed=replayed.removed).arguments()))
    assert guide.parse(SAY).calls[0].errors == ["'say' was removed"] and guide.allowed("auto") == ("wait",)


def test_tools_that_come_before_the_chat_go_to_the_top():
    first, later = ({"type": "additional_tools", "tools": [each]} for each in TOOLS)
    carried = Carried()
    carried.take_from(json.dumps({"input": [first, {"role": "user", "content": "Hi"}, later]}).encode())
    assert carried.tools == TOOLS[:1] and [each.where for each in carried.history.changes.values()] == [
        "input[2]"
    ]


def test_the_servers_template_decides_the_format(guides):
    catalog = read_request(Fields({}, TOOLS).arguments()).catalog
    template, before = guides.of(catalog).tokenizer.chat_template, guides.of(catalog).format
    guides.use_template(template.replace("tool_call>", "call>"))
    try:
        assert guides.of(catalog).prefill(md.required()).text.startswith("<call>")
    finally:
        guides.use_template(template)
    assert guides.of(catalog).format == before


class Scripted:
    """A `ServedModel` in this process. It draws `limit` tokens at most, and stops behind `stop`."""

    def __init__(self, guide, turns, limit=1000, stop=None):
        self.guide, self.decoder = guide, Decoder(ScriptedModel(turns), guide)
        self.left, self.stop, self.prompts = limit, stop, []

    def room(self, length):
        return self.left

    async def write(self, prompt, cursor, *, is_rewrite):
        if is_rewrite:
            steps = self.decoder.rewrite(prompt, cursor, cursor.length + self.left)
            try:
                while True:
                    next(steps)
            except StopIteration as stop:
                end = stop.value
        else:
            self.prompts.append(prompt)
            seen = []
            self.decoder.generate(prompt, cursor.rules.choice, max_new_tokens=self.left, on_token=seen.append)
            spelled = (self.guide.tokenizer.decode(each.output) for each in seen)
            end = next(
                (each for each, text in zip(seen, spelled, strict=True) if self.stop and self.stop in text),
                seen[-1],
            )
        self.steps = read([each.watched for each in end.path()[cursor.length : -1]])
        for token in end.output[cursor.length :]:
            self.left -= 1
            yield [token]

    def watched(self):
        return self.steps

    async def favourite(self, sequence):
        self.left -= 1
        return self.decoder.favourite(sequence)


def served(tokenizer, turns, choice=None, tools=TOOLS, *, begun="", ending=Ending(), streams=True, **options):  # noqa: B008
    """The pieces of a turn, their sum, its report, and the model."""
    admitted, report = Admitted(), Report()
    admitted.guide, admitted.choice = md.compile(tools, tokenizer), md.as_choice(choice)
    prompt = admitted.guide.prompt([{"role": "user", "content": "Hi"}]) + tokenizer.encode(begun)
    model = Scripted(admitted.guide, turns, **options)

    async def collect():
        return [piece async for piece in take_turn(model, admitted, prompt, ending, streams, report)]

    pieces = asyncio.run(collect())
    return SimpleNamespace(pieces=pieces, whole=reduce(Piece.then, pieces), report=report, model=model)


def fragments(turn):
    return [call["function"]["arguments"] for call in turn.whole.calls]


def test_a_steered_call_streams_whatever_else_the_catalog_holds(tiny_tokenizer):
    tools = [*TOOLS, LOOSE | {"name": "other"}]
    turn = served(tiny_tokenizer, [f"<think>\nHm.\n</think>\n\nWell.\n{SAY}"], md.auto(steer=True), tools)
    assert turn.whole[:2] == ("Hm.", "Well.")
    assert len(fragments(turn)) > 2 and json.loads("".join(fragments(turn))) == {"text": "hi there"}


@pytest.mark.parametrize(("tools", "choice"), [(TOOLS, md.auto()), ([LOOSE], md.auto(steer=True))])
def test_any_other_call_waits_for_the_end_of_its_turn(tiny_tokenizer, tools, choice):
    turn = served(tiny_tokenizer, [SAY], choice, tools)
    assert fragments(turn) == ['{"text": "hi there"}'] and turn.pieces[-1].calls


@pytest.mark.parametrize(("streams", "text"), [(True, "Let me.\n\nI cannot."), (False, "I cannot.")])
def test_an_overruled_call_is_never_sent_and_the_model_reads_why(tiny_tokenizer, streams, text):
    turn = served(tiny_tokenizer, [f"Let me.\n{SAY}", "I cannot."], md.auto("wait"), streams=streams)
    assert (turn.whole.text, fragments(turn), turn.report.attempts) == (text, [], 2)
    assert [call.name for call in turn.report.reply.refused] == ["say"] and not turn.report.is_refusal
    first, second = turn.model.prompts
    appended = tiny_tokenizer.decode(second[len(first) :])
    assert second[: len(first)] == first and SAY in appended and "Not run: 'say' may not" in appended


@pytest.mark.parametrize(("limit", "attempts"), [(1000, 3), (30, 1)])
def test_a_model_that_insists_ends_in_a_refusal(tiny_tokenizer, limit, attempts):
    choice = md.required(values={"say": {"text": ["bye"]}})
    turn = served(tiny_tokenizer, [SAY], choice, limit=limit)
    assert turn.report.is_refusal and turn.report.attempts == attempts and turn.model.left >= 0
    assert not fragments(turn) and "/text" in turn.whole.text


def test_a_call_beside_an_invalid_one_stands_and_the_cause_holds_no_text(tiny_tokenizer):
    turn = served(tiny_tokenizer, [SAY.replace("hi", "secret") + "\n" + SAY], tools=[LOOSE])
    assert [(call["index"], call["function"]["arguments"]) for call in turn.whole.calls] == [
        (0, '{"text": "hi there"}')
    ]
    (cause,) = turn.report.invalid
    assert "pattern" in cause and "secret" not in cause


def test_an_invalid_answer_is_an_error(tiny_tokenizer):
    with pytest.raises(InvalidTurn, match="/text"):
        served(tiny_tokenizer, ['{"text": "no"}'], md.answer(LOOSE["parameters"]))


def test_prose_that_was_taken_for_the_answer_is_retraced(tiny_tokenizer):
    turn = served(tiny_tokenizer, ["Fine."], md.auto(answer={"const": 7}))
    assert (turn.whole.text.strip(), fragments(turn), turn.report.attempts) == ("7", [], 1)


def test_a_call_that_a_stop_token_cuts_off_is_left_out(tiny_tokenizer):
    ending = Ending(tokens=tiny_tokenizer.encode(" the"))
    turn = served(tiny_tokenizer, [SAY], md.auto(steer=True), ending=ending, stop=" the")
    assert turn.whole == Piece(calls=[])


def test_text_leaves_out_the_prefill_and_what_stopped_it(tiny_tokenizer):
    for ending, stop in [(Ending(["STOP"]), "STOP"), (Ending(tokens=tiny_tokenizer.encode(" the")), " the")]:
        turn = served(tiny_tokenizer, [f"One two ST{stop} end"], begun="One", ending=ending, stop=stop)
        assert turn.whole.text == " two ST"


@pytest.mark.parametrize(
    ("first", "ping"),
    [
        ({"object": "chat.completion.chunk"}, b": ping\n\n"),
        ({"type": "message_start"}, b'event: ping\ndata: {"type": "ping"}\n\n'),
        ({"type": "response.in_progress", "sequence_number": 0}, b'"sequence_number": 1}\n\n'),
    ],
)
def test_a_silent_stream_gets_its_apis_pings(monkeypatch, first, ping):
    monkeypatch.setattr(responder, "PING_INTERVAL", 0)

    async def stream():
        sent = asyncio.Queue()
        send = responder.Responder(sent.put, Exchange(is_masked=True))
        await send({"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]})
        await send(
            {
                "type": "http.response.body",
                "body": f"data: {json.dumps(first)}\n\n".encode(),
                "more_body": True,
            }
        )
        messages = [await sent.get() for _ in range(3)]
        send.close()
        return messages[-1]["body"]

    assert asyncio.run(stream()).endswith(ping)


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
    *_, flag, config = vllm_arguments("a/model", ["--draft-tokens", "8"])
    assert (flag, json.loads(config)) == (
        "--speculative-config",
        {"method": "maskdecode", "num_speculative_tokens": 8},
    )
    assert "127.0.0.1" not in vllm_arguments("a/model", ["--host", "::1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "pip install '.[vllm]'"),
        (["--tool_call_parser=hermes"], "--tool-call-parser"),
        (["--draft-tokens=-1"], "from 0 to 64"),
        (["--draft-tokens=4", "--speculative-config.method=ngram"], "one kind of drafts"),
    ],
)
def test_the_command_says_why_it_cannot_start(monkeypatch, capsys, flags, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["serve", "a/model", *flags]) == 2
    assert message in capsys.readouterr().err
