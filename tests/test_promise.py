"""A program written against release 0.1.0 keeps working: this one uses all that its manual names.

Arguments are passed by name, and by position too where the manual does that. No line here may have to change.
"""

import dataclasses
import importlib.util
import io
import json
from typing import Literal

import numpy as np
import pydantic
import pytest
import torch
from support.agent_models import call_text, random_model, scripted_model
from transformers import LogitsProcessor

import maskdecode as md
from maskdecode.agent import (
    Decoder,
    Event,
    Plan,
    Variation,
    Workspace,
    first_difference,
    routing_key,
    with_breakpoints,
)
from maskdecode.cli import main
from maskdecode.formats import FORMATS, Format, XmlArguments


def get_weather(city: Literal["Oslo", "Rome"]) -> str:
    """Get the weather."""
    return "sunny"


TOOLS = [get_weather, {"name": "browser_open"}, {"name": "browser_close"}]
QUESTION = [{"role": "user", "content": "Rome?"}]
CALL = call_text("get_weather", city="Rome")
WEATHER = md.specified("get_weather", max_calls=1, max_thinking=0, steer=True)  # the model is random


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_model(tiny_tokenizer)


def written(guide, text):
    return [*guide.tokenizer.encode(text), guide.eos_token_ids[0]]


def passes(guide, text):
    return all(map(guide.matcher(md.required()).accept, written(guide, text)))


def test_exports():
    assert set(md.__all__) >= {
        *("Batch", "Call", "Choice", "Conversation", "Guide", "Matcher", "Policy", "Reply"),
        *("apply_mask", "as_choice", "auto", "compile", "none", "required", "specified"),
        *("BudgetError", "ChoiceError", "ContextError", "LimitError", "MaskError", "MaskdecodeError"),
        *("MaskdecodeWarning", "SchemaError", "TokenizerError", "ToolError"),
    }
    assert all(hasattr(md, name) for name in md.__all__)
    assert md.agent.Policy is md.Policy
    assert importlib.util.find_spec("maskdecode.cli.__main__")


def test_errors():
    assert issubclass(md.MaskdecodeError, ValueError) and issubclass(md.MaskdecodeWarning, UserWarning)
    assert issubclass(md.SchemaError, md.ToolError) and issubclass(md.LimitError, md.ToolError)
    for name in ("Tool", "Choice", "Tokenizer", "Mask", "Budget", "Context"):
        assert issubclass(getattr(md, f"{name}Error"), md.MaskdecodeError)


def test_shapes_of_tools(tiny_tokenizer):
    class Model(pydantic.BaseModel):
        """About."""

        x: int

    @dataclasses.dataclass
    class Record:
        """About."""

        x: int

    def function(x: int):
        """About."""

    schema = {"type": "object", "properties": {"x": {"type": "integer"}}}
    about = {"description": "About."}
    tools = [
        {"type": "function", "function": {"name": "chat", "parameters": schema, **about}},
        {"type": "function", "name": "responses", "parameters": schema, **about},
        {"name": "anthropic", "input_schema": schema, **about},
        {"tools": [{"name": "mcp", "inputSchema": schema, **about}]},
        {"name": "bare", "parameters": Model, **about},
        *(function, Model, Record),
    ]
    read = md.compile(tools, tiny_tokenizer).tools
    assert " ".join(tool.name for tool in read) == "chat responses anthropic mcp bare function Model Record"
    assert all(tool.description == "About." and "x" in tool.parameters["properties"] for tool in read)


def test_options_of_compile(tiny_tokenizer):
    tools = [{"name": "get_weather", "parameters": {"properties": {"city": {"type": "string"}}}}]
    guide = md.compile(
        tools=tools,
        tokenizer=tiny_tokenizer,
        format="hermes",
        vocab_size=400,
        eos_token_ids=[tiny_tokenizer.pad_token_id],
        undeclared_keys="allow",
        key_order="declared",
        strict=True,
    )
    assert isinstance(guide, md.Guide) and guide.tokenizer is tiny_tokenizer
    assert (guide.format, guide.vocab_size) == ("hermes", 400)
    assert guide.eos_token_ids == (tiny_tokenizer.pad_token_id,)
    assert passes(guide, call_text("get_weather", city="Rome", more=1))
    guide = md.compile(tools, tiny_tokenizer, eos_token_ids=0, undeclared_keys="forbid", key_order="any")
    assert not passes(guide, call_text("get_weather", city="Rome", more=1))


def test_unenforced(tiny_tokenizer):
    tools = [{"name": "f", "parameters": {"properties": {"x": {"type": "string", "pattern": r"(a+)b\1"}}}}]
    with pytest.warns(md.MaskdecodeWarning):
        (entry,) = md.compile(tools, tiny_tokenizer).unenforced
    assert (entry.tool, entry.path, entry.keyword) == ("f", "/properties/x", "pattern") and entry.reason
    with pytest.raises(md.SchemaError):
        md.compile(tools, tiny_tokenizer, strict=True)


def test_choices(guide):
    limits = {"exclude": "*_close", "max_calls": 1, "max_thinking": 0}
    assert guide.allowed(md.auto("browser_*", "get_weather", **limits)) == ("get_weather", "browser_open")
    assert guide.allowed(choice=md.required(**limits)) == ("get_weather", "browser_open")
    assert guide.allowed(md.specified("browser_*", **limits)) == ("browser_open",)
    assert guide.allowed(md.none(**limits)) == ()
    choice = md.Choice(mode="specified", names=("a",), exclude=("b",), max_calls=1, max_thinking=2)
    assert choice == md.Choice("specified", ("a",), ("b",), 1, 2)
    assert choice == md.specified("a", exclude=["b"], max_calls=1, max_thinking=2)
    assert (choice.mode, choice.names, choice.exclude) == ("specified", ("a",), ("b",))
    assert (choice.max_calls, choice.max_thinking) == (1, 2)


def test_tool_choices():
    named = {"type": "function", "function": {"name": "f"}}
    for choice, *values in [
        (md.auto(), "auto", {"type": "auto"}, None),
        (md.required(), "required", {"type": "any"}),
        (md.none(), "none", {"type": "none"}),
        (md.specified("f"), named, {"type": "function", "name": "f"}, {"type": "tool", "name": "f"}),
        (md.auto("f"), {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}),
        (md.specified("f"), {"type": "allowed_tools", "mode": "required", "tools": [named]}),
        (md.required(max_calls=1), {"type": "any", "disable_parallel_tool_use": True}),
    ]:
        assert [md.as_choice(value=value) for value in values] == [choice] * len(values)


def test_prompts_and_prefills(guide):
    prefill = guide.prefill(choice=md.specified("browser_*"))
    assert prefill == (prefill.text, prefill.pins) == ('<tool_call>\n{"name": "browser_', True)
    reply = guide.parse(CALL)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rome?"}]},
        reply.to_message(),
        {"role": "tool", "tool_call_id": reply.calls[0].id, "content": "sunny"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
    ]
    ids = guide.prompt(messages=messages, choice=md.required(), enable_thinking=False)
    text = guide.tokenizer.decode(ids)
    assert type(ids) is list and CALL in text and "sunny" in text and "</think>\n\n<tool_call>" in text
    assert guide.prompt(QUESTION) == guide.prompt(QUESTION, md.auto())


def test_parsing(guide):
    text = f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}"
    ids = written(guide, text)
    reply = guide.parse(ids_or_text=text)
    assert reply == guide.parse(ids) == guide.parse(np.array(ids)) == guide.parse(torch.tensor(ids))
    (call,) = reply.calls
    assert (reply.text, reply.thinking, reply.truncated) == ("One moment.", "Hm.", False)
    assert (call.name, call.arguments, len(call.id), call.errors) == ("get_weather", {"city": "Rome"}, 9, [])
    assert (call.cut_short, call.steering) == (False, None)
    fields = {"errors": [], "cut_short": False, "steering": None}
    assert call == md.Call(name="get_weather", arguments={"city": "Rome"}, id="", **fields)
    assert call == md.Call("get_weather", {"city": "Rome"}, "", *fields.values())
    assert reply == md.Reply(text="One moment.", thinking="Hm.", calls=[call], truncated=False)
    assert reply == md.Reply("One moment.", "Hm.", [call], False)
    function = {"name": "get_weather", "arguments": '{"city": "Rome"}'}
    assert reply.to_message()["tool_calls"] == [{"id": call.id, "type": "function", "function": function}]
    assert guide.parse(call_text("remove")).calls[0].errors == ["there is no tool named 'remove'"]


def test_streaming(guide):
    first, *rest = written(guide, f"<think>\nHm.\n</think>\n\nSo.\n{CALL}")
    stream = guide.stream(after=guide.prompt(QUESTION))
    deltas = stream.feed(first) + stream.feed(tokens=rest) + stream.finish()
    assert {key for delta in deltas for key in delta} == {"reasoning_content", "content", "tool_calls"}
    opening = next(delta["tool_calls"][0] for delta in deltas if "tool_calls" in delta)
    assert opening.keys() == {"index", "id", "type", "function"}
    assert stream.reply == guide.parse([first, *rest])
    assert guide.stream().finish() == []


@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")  # the template writes hermes
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", CALL),
        (
            "qwen-xml",
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "mistral",
            '[TOOL_CALLS][{"name": "get_weather", "arguments": {"city": "Rome"}, "id": "a1B2c3D4e"}]',
        ),
        ("mistral-v13", '[TOOL_CALLS]get_weather[ARGS]{"city": "Rome"}'),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "Rome"}}'),
    ],
)
def test_named_formats(tiny_tokenizer, name, text):
    guide = md.compile(TOOLS, tiny_tokenizer, format=name)
    assert guide.format == FORMATS[name].name == name
    assert passes(guide, text) and guide.parse(text).calls == [md.Call("get_weather", {"city": "Rome"}, "")]


@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
def test_a_format_of_ones_own(tiny_tokenizer, monkeypatch):
    fields = {
        "name": "own",
        "opening": "<calls>",
        "lead": "\n",
        "head": '{"to": "',
        "middle": '", "with": ',
        "tail": ', "id": "###"}',
        "separator": ";",
        "closing": "</calls>",
        "tags": ("<calls>",),
        "prose_first": False,
        "xml": None,
    }
    own = Format(**fields)
    assert own == Format(*fields.values()) and {name: getattr(own, name) for name in fields} == fields
    elements = XmlArguments(key_open="<k=", key_close=">\n", value_close="\n</k>\n", end="</f>")
    tagged = Format("own", "<c>", "\n", "<f=", ">\n", "</c>", None, xml=elements)
    one = '{"to": "get_weather", "with": {"city": "Rome"}, "id": "a1B"}'
    for format, text, count in [
        (own, f"<calls>\n{one};{one}</calls>", 2),
        (tagged, "<c>\n<f=get_weather>\n<k=city>\nRome\n</k>\n</f></c>", 1),
    ]:
        monkeypatch.setitem(FORMATS, "own", format)
        guide = md.compile(TOOLS, tiny_tokenizer, format="own")
        assert passes(guide, text)
        assert guide.parse(text).calls == [md.Call("get_weather", {"city": "Rome"}, "")] * count
    with pytest.raises(md.MaskdecodeError):
        Format(**fields | {"opening": " "})


def test_matcher(guide):
    matcher = guide.matcher(choice=WEATHER, after=guide.prompt(QUESTION))
    assert isinstance(matcher, md.Matcher) and guide.matcher().part == "text"
    bitmask, logits = torch.empty((guide.vocab_size + 31) // 32, dtype=torch.int32), torch.zeros(400)
    matcher.fill(row=bitmask.numpy())
    matcher.fill(bitmask)
    md.apply_mask(logits=logits, bitmask=bitmask)
    ids, fork, parts = written(guide, CALL), matcher.fork(), set()
    assert logits[ids[0]] == 0 and logits[ids[-1]] == logits[-1] == -torch.inf
    assert matcher.forced()[:2] == ids[:2]
    for token in ids:
        assert not matcher.finished and matcher.accept(token=token) is True
        parts.add(matcher.part)
    assert matcher.finished and parts == {"markup", "name", "arguments", "end"}
    matcher.rollback(count=len(ids))
    assert matcher.forced() == fork.forced() and fork.accept(ids[-1]) is False


def test_batch(guide):
    batch = guide.batch(choices=[WEATHER, md.none()], device="cpu", history=2)
    assert isinstance(batch, md.Batch)
    ids, logits = written(guide, CALL), torch.zeros(2, guide.vocab_size)
    masked = torch.empty_like(logits)
    batch.step(logits=logits, tokens=torch.tensor([ids[-1], -1]), rows=[1, 0], out=masked)
    assert batch.finished.tolist() == [False, True] and not logits.any() and masked.isinf().any()
    batch.rollback(counts=[0, 1])
    batch.reset(row=1, choice=WEATHER, after=guide.prompt(QUESTION), output=ids[:-1])
    batch.reorder(parents=[1, 1])
    batch.step(logits, torch.tensor([ids[-1], ids[0]]))
    assert batch.finished[0] and batch.failed.tolist() == [False, True] and not batch.overruled.any()
    batch.reset(1, md.auto())
    batch.reset(0)
    batch.step(logits)
    assert not batch.failed.any()


def test_processor(guide, model):
    from maskdecode.hosts.transformers import Processor

    ids = torch.tensor([guide.prompt(QUESTION)] * 2)
    processor = guide.processor(choice=[WEATHER, md.specified("*_open", max_calls=1)], finish_within=60)
    assert isinstance(processor, Processor) and isinstance(guide.processor(), LogitsProcessor)
    out = model.generate(ids, logits_processor=[processor], max_new_tokens=60)
    assert [guide.parse(row).calls[0].name for row in out] == ["get_weather", "browser_open"]
    assert [type(cut) for cut in processor.cut_short(sequences=out)] == [bool, bool]
    processor.reset()
    with pytest.raises(md.BudgetError):
        model.generate(ids, logits_processor=[guide.processor(WEATHER, finish_within=2)], max_new_tokens=2)


def test_policy(guide):
    policy = md.Policy(
        states={"answer": md.none(), "look": WEATHER, "wait": md.auto()},
        transitions=[
            ("*", "user", "look"),
            ("look", "call get_*", "wait"),
            ("wait", "success get_*", "answer"),
            ("wait", "failure", "look"),
            ("answer", "text", "wait"),
        ],
        start="look",
    )
    events = [Event("user"), Event("call", "get_weather"), Event(kind="success", tool="get_weather")]
    assert policy.bind(guide=guide).state(events=events) == "answer" and policy([]) == WEATHER
    assert (events[2].kind, events[2].tool) == ("success", "get_weather")
    assert "answer" in policy.mermaid() and md.Policy({"a": "none"}, []).state([]) == "a"


def test_conversation(tiny_tokenizer, tmp_path):
    workspace, plan = Workspace(tmp_path), Plan(tmp_path)
    guide = md.compile([get_weather, *workspace.tools, *plan.tools], tiny_tokenizer)
    pieces, seen = [], []
    conversation = md.Conversation(
        model=scripted_model(tiny_tokenizer, CALL, CALL, "Sunny."),
        guide=guide,
        system="Be brief.",
        policy=lambda events: md.auto(),
        on_text=pieces.append,
        template_options={"enable_thinking": True},
        note_tools=True,
        workspace=workspace,
        plan=plan,
        variation=Variation(0),
        jump_forward=True,
        seed=0,
        do_sample=False,
    )
    conversation.user(text="Rome?")
    (call,) = conversation.step(choice=WEATHER, max_new_tokens=80, finish=True, on_text=None, top_k=1).calls
    assert not call.cut_short and 0 <= call.steering <= 1
    conversation.observe(call=call, result={"why": "busy"}, failed=True)
    before = conversation.ids
    reply = conversation.run(
        task=None,
        handlers={"get_weather": get_weather},
        max_steps=2,
        run_cut_short=False,
        on_call=lambda call, result: seen.append((call.name, result)),
        max_new_tokens=80,
    )
    assert reply.text == "".join(pieces) == "Sunny." and seen == [("get_weather", "sunny")]
    assert conversation.ids[: len(before)] == before
    assert " ".join(event.kind for event in conversation.events) == "user call failure call success text"
    stats = conversation.stats
    assert min(stats.reused, stats.prefilled, stats.hit_rate, stats.forced, stats.sampled, stats.passes) > 0
    assert conversation.run("Oslo?", {"get_weather": get_weather}).text == "Sunny."


def test_long_runs(tmp_path):
    (tmp_path / "result-1.txt").write_text("saved before")
    (tmp_path / "todo.md").write_text("- planned before")
    workspace, plan = Workspace(folder=tmp_path, limit=500, preview=10), Plan(folder=tmp_path, every=3)
    assert [tool.__name__ for tool in (*workspace.tools, *plan.tools)] == ["read_saved", "update_plan"]
    assert workspace.read_saved(path="result-1.txt", start=6, length=3) == "bef"
    assert "result-2.txt" in workspace.shorten(text="x" * 501) and "planned before" in plan.recite()
    plan.update_plan(plan="- new")
    assert (tmp_path / "todo.md").read_text().strip() == "- new"
    assert "sunny" in Variation(seed=0).lay_out(tool="get_weather", result="sunny")


def test_decoder(guide, model):
    decoder = Decoder(model=model, guide=guide, jump_forward=False, seed=0, do_sample=True, temperature=0.7)
    options = {"max_new_tokens": 60, "finish": True, "on_text": None, "guide": guide, "do_sample": False}
    turn = decoder.generate(prompt=guide.prompt(QUESTION), choice=WEATHER, **options)
    assert turn.reply.calls[0].name == "get_weather" and turn.passes > 0
    chunks = decoder.stream(guide.prompt(QUESTION), WEATHER, **options)
    assert [token for chunk in chunks for token in chunk] == turn.ids


def test_hosted_models():
    first, second = ([{"role": "system", "content": f"It is 09:1{n}."}, *QUESTION] for n in (5, 6))
    assert "cache_control" in json.dumps(with_breakpoints(prompt=first))
    assert int(routing_key(prompt={"messages": first, "tools": []}), 16) != int(routing_key(second), 16)
    difference = first_difference(before=first, after=second)
    assert difference.cause == "timestamp" and difference.where
    assert "09:15" in difference.before and "09:16" in difference.after
    assert first_difference("a", "ab") is None


HOST_OPTIONS = {
    "policy": lambda events: md.auto(),
    "max_new_tokens": 80,
    "finish": True,
    "compile_options": {"format": "hermes"},
    "template_options": {"enable_thinking": False},
    "seed": 0,
    "jump_forward": True,
    "do_sample": True,
    "temperature": 0.7,
}


def test_smolagents(model, tiny_tokenizer):
    from smolagents import FinalAnswerTool

    from maskdecode.hosts.smolagents import MaskedModel

    local = MaskedModel(
        model=model,
        tokenizer=tiny_tokenizer,
        tool_choice="required",
        parallel_tool_calls=False,
        **HOST_OPTIONS,
    )
    (call,) = local.generate(QUESTION, tools_to_call_from=[FinalAnswerTool()]).tool_calls
    assert call.function.name == "final_answer" and local.stats.prefilled > 0


def test_pydantic_ai(model, tiny_tokenizer):
    from pydantic_ai import Agent

    from maskdecode.hosts.pydantic_ai import MaskedModel

    settings = {"parallel_tool_calls": False}
    local = MaskedModel(model=model, tokenizer=tiny_tokenizer, settings=settings, **HOST_OPTIONS)
    assert Agent(local, output_type=bool).run_sync("Cold?").output in (True, False)
    assert local.stats.prefilled > 0


def test_vllm():
    """vLLM has an environment of its own, so this reads the arguments as its processor does."""
    from maskdecode.hosts._request import check_request, read_request

    module = importlib.util.find_spec("maskdecode.hosts.vllm")
    assert "ToolCallProcessor" in module.loader.get_code(module.name).co_names
    arguments = {
        "maskdecode_tools": json.dumps(TOOLS[1:]),
        "maskdecode_mode": "specified",
        "maskdecode_names": ["browser_*"],
        "maskdecode_exclude": ["*_close"],
        "maskdecode_max_calls": 1,
        "maskdecode_max_thinking": 0,
        "maskdecode_format": "hermes",
        "maskdecode_undeclared_keys": "allow",
        "maskdecode_key_order": "declared",
        "maskdecode_strict": 1,
    }
    request = read_request(arguments)
    check_request(request)
    assert request.choice == md.specified("browser_*", exclude="*_close", max_calls=1, max_thinking=0)


def test_command_line(model, tiny_tokenizer, tmp_path, capsys, monkeypatch):
    model.save_pretrained(tmp_path)
    tiny_tokenizer.save_pretrained(tmp_path)
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    first.write_text(json.dumps(TOOLS[1:]))
    second.write_text('{"tools": [{"name": "ping"}]}')
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(second.read_bytes())))
    assert main(["check", str(first), "-", "--undeclared-keys", "allow", "--strict"]) == 0
    assert "browser_*" in capsys.readouterr().out
    assert main(["check", str(tmp_path / "missing.json")]) == 2

    run = ["run", "--model", str(tmp_path), "--tools", str(first), "--tools", str(second), "Open it."]
    flags = (
        "--mode specified --allow browser_* --allow ping --exclude *_close --exclude ping --max-calls 1 "
        "--max-thinking 0 --max-new-tokens 200 --system Brief. --format hermes --temperature 0.5 "
        "--device cpu --trace --undeclared-keys forbid --strict"
    )
    assert main([*run, *flags.split()]) == 0
    call = json.loads(capsys.readouterr().out)
    assert (call["name"], call["arguments"]) == ("browser_open", {})
    assert main([*run, "--mode", "required", "--max-new-tokens", "1"]) == 1
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
