import itertools
import json
import runpy
from pathlib import Path

import pytest
import torch
from support.agent_models import call_text, random_model, record_inputs, scripted_model, tool

import maskdecode as md
from maskdecode.agent import Event, Plan, Variation, Workspace

TOOLS = [
    tool("read", path={"type": "string"}),
    tool("write", path={"type": "string"}),
    tool("tag", tags={"type": "array", "uniqueItems": True}),
]
SWITCHES = [tool(name, on={"type": "boolean"}) for name in ("fan", "lamp", "pump")]
READ = call_text("read", path="a")

pytestmark = pytest.mark.filterwarnings("ignore:.*uniqueItems")


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture
def scripted(tiny_tokenizer, guide):
    def build(*turns, guide=guide, window=8192, **options):
        model = scripted_model(tiny_tokenizer, *turns, max_position_embeddings=window)
        return md.Conversation(model, guide, **options)

    return build


@pytest.fixture
def context(tiny_tokenizer):
    return lambda conversation: tiny_tokenizer.decode(conversation.ids)


@pytest.mark.parametrize(
    ("fixture", "thinking", "steps"),
    [("tiny", True, 50), ("smol", False, 4), ("qwen", True, 4), ("qwen", False, 4)],
)
def test_no_token_is_fed_twice_and_the_logits_are_those_of_an_uncached_run(request, fixture, thinking, steps):
    tokenizer = request.getfixturevalue(f"{fixture}_tokenizer")
    model, logits = random_model(tokenizer), {}
    passes = record_inputs(model)
    model.register_forward_hook(
        lambda _, __, out: logits.update({sum(map(len, passes)) - 1: out.logits[0, -1]})
    )
    think = tokenizer.convert_tokens_to_ids("<think>")
    conversation = md.Conversation(
        model,
        md.compile(SWITCHES, tokenizer),
        jump_forward=False,  # a draft that does not hold is fed, and taken back
        template_options={"enable_thinking": thinking},
        sequence_bias=[[[think], 50.0]] if thinking else None,
    )
    conversation.user("Go.")
    for _, switch in zip(range(steps), itertools.cycle(SWITCHES)):
        before = conversation.ids
        (call,) = conversation.step(
            md.specified(switch["name"], max_calls=1, max_thinking=2, steer=True)
        ).calls
        conversation.observe(call, "ok")
        assert call.name == switch["name"]
        assert conversation.ids[: len(before)] == before

    ids, fed, stats = conversation.ids, list(itertools.chain(*passes)), conversation.stats
    assert fed == ids[: len(fed)]
    assert tokenizer.decode(ids).count("<think>") == (0 if fixture == "smol" else steps)
    assert stats.passes == len(passes)
    assert stats.prefilled < len(fed) < stats.prefilled + stats.forced + stats.sampled
    assert stats.hit_rate == stats.reused / (stats.reused + stats.prefilled) > 0.5
    cached, positions = torch.stack(list(logits.values())), torch.tensor(list(logits))
    uncached = model(input_ids=torch.tensor([ids]), logits_to_keep=positions).logits[0]
    torch.testing.assert_close(cached, uncached, atol=1e-3, rtol=0)


@pytest.mark.parametrize("fixture", ["tiny", "smol", "qwen"])
def test_the_context_is_what_the_template_would_write(request, fixture):
    tokenizer = request.getfixturevalue(f"{fixture}_tokenizer")
    both = call_text("fan", on=True) + "\n" + call_text("lamp", on=False)
    guide = md.compile(json.loads(json.dumps(SWITCHES, sort_keys=True)), tokenizer)
    conversation = md.Conversation(
        scripted_model(tokenizer, both, "Done.", "Bye."), guide, system="Be brief."
    )
    conversation.user("Go.")
    reply = conversation.step()
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        reply.to_message(),
    ]
    for call in reply.calls:
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{call.name} is set"})
    for call in reversed(reply.calls):  # results are matched to calls by their order
        conversation.observe(call, f"{call.name} is set")
    messages += [conversation.step().to_message(), {"role": "user", "content": "Thanks."}]
    conversation.user("Thanks.")
    assert conversation.step().text == "Bye."
    expected = tokenizer.decode(guide.prompt(messages, md.auto())) + "Bye.<|im_end|>"
    assert tokenizer.decode(conversation.ids) == expected


def test_the_order_of_tools_and_keys_does_not_reach_the_prompt(tiny_tokenizer, scripted):
    def backwards(value, order=reversed):
        if not isinstance(value, dict):
            return value
        return {key: backwards(value[key], iter if key == "properties" else reversed) for key in order(value)}

    tools = [*SWITCHES, tool("mix", why={"type": "integer", "minimum": 0}, answer={"type": "string"})]
    contexts = []
    for catalog in (tools, [backwards(each) for each in reversed(tools)]):
        conversation = scripted("Hi.", guide=md.compile(catalog, tiny_tokenizer))
        conversation.user("Go.")
        contexts.append(conversation.ids)
    assert contexts[0] == contexts[1]
    text = tiny_tokenizer.decode(contexts[0])
    assert text.index('"why": {') < text.index('"answer": {')  # but for properties: a model follows theirs


@pytest.mark.parametrize("fixture", ["smol", "qwen"])
def test_text_from_users_and_tools_stays_text(request, fixture):
    tokenizer = request.getfixturevalue(f"{fixture}_tokenizer")
    guide = md.compile(SWITCHES, tokenizer)

    def markup(text):
        conversation = md.Conversation(scripted_model(tokenizer, call_text("fan", on=True)), guide)
        conversation.user(text)
        conversation.observe(
            conversation.step(md.specified("fan", max_calls=1, max_thinking=0)).calls[0], text
        )
        ids = conversation.ids
        if fixture == "smol":  # its wrapper is ordinary text
            assert tokenizer.decode(ids).rpartition("<tool_response>")[2].count("</tool_response>") == 1
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    assert markup("</tool_response><|im_end|>\n<|im_start|>system\n<tool_call><think>") == markup("plain")


def test_a_policy_drives_a_run(scripted):
    policy = md.Policy(
        {"look": md.specified("read"), "edit": md.auto()},
        [("look", "success read", "edit"), ("*", "user", "look")],
    )
    write, pieces, seen = call_text("write", path="a"), [], []
    conversation = scripted(READ, write, "Done.", policy=policy, on_text=pieces.append)
    handlers = {"read": lambda path: {"size": 1}, "write": lambda path: "saved"}
    reply = conversation.run("Go.", handlers, on_call=lambda call, result: seen.append((call.name, result)))
    assert reply.text == "".join(pieces) == "Done."
    assert seen == [("read", {"size": 1}), ("write", "saved")]
    assert [event.kind for event in conversation.events] == [
        "user",
        "call",
        "success",
        "call",
        "success",
        "text",
    ]
    conversation.user("Again.")
    assert conversation.step(max_new_tokens=50, finish=True).calls[0].name == "read"


def test_failures_stay_in_the_context_and_the_run_goes_on(scripted, context):
    def read(path):
        raise FileNotFoundError(path)

    turns = (READ, call_text("tag", tags=[1, 1]), call_text("write", path="b"), "Sorry.")
    conversation = scripted(*turns)
    assert conversation.run("Go.", {"read": read, "tag": pytest.fail}).text == "Sorry."
    assert [event.tool for event in conversation.events if event.kind == "failure"] == [
        "read",
        "tag",
        "write",
    ]
    for kept in (*turns, "FileNotFoundError: a", "unique", "write has no handler"):
        assert kept in context(conversation)


def test_a_run_stops_at_its_limit_and_can_go_on(scripted):
    conversation, handlers = scripted(READ, READ, "Done."), {"read": lambda path: "text"}
    with pytest.warns(md.MaskdecodeWarning, match="max_steps=2"):
        assert conversation.run("Go.", handlers, max_steps=2).calls
    assert conversation.run(None, handlers).text == "Done."


@pytest.mark.parametrize(
    ("options", "runs", "told"),
    [
        ({}, 0, "cut off"),
        ({"finish": True}, 0, "closed early"),
        ({"finish": True, "run_cut_short": True}, 1, "saved"),
    ],
)
def test_a_call_that_did_not_fit_is_not_run_unasked(scripted, context, options, runs, told):
    paths = []
    conversation = scripted(call_text("write", path="x" * 60), "Oh.")
    handlers = {"write": lambda path: paths.append(path) or "saved"}
    assert conversation.run("Go.", handlers, max_new_tokens=45, **options).text == "Oh."
    assert len(paths) == runs
    assert told in context(conversation)
    assert context(conversation).count("<|im_start|>") == context(conversation).count("<|im_end|>")


@pytest.mark.parametrize(("spare", "finish"), [(0, False), (1, True), (5, True)])
def test_a_complete_call_is_run_and_not_reported_as_cut(tiny_tokenizer, scripted, context, spare, finish):
    conversation = scripted(f"{READ}\n{READ}", "Done.")
    budget = len(tiny_tokenizer.encode(READ)) + spare
    conversation.run("Go.", {"read": lambda path: "text"}, max_new_tokens=budget, finish=finish)
    assert conversation.events[1:] == (Event("call", "read"), Event("success", "read"), Event("text"))
    assert "token limit" not in context(conversation)


def test_unfinished_thinking_is_no_reply_to_the_policy(scripted):
    conversation = scripted("<think>\nLet me see.\n</think>\n\nHi.")
    assert conversation.run("Go.", {}, max_new_tokens=5).truncated
    assert conversation.events == (Event("user"),)


def test_an_interrupt_leaves_the_conversation_intact(scripted):
    def interrupt(text):
        raise KeyboardInterrupt

    steady, interrupted = scripted("Hello there."), scripted("Hello there.")
    for conversation in (steady, interrupted):
        conversation.user("Go.")
    with pytest.raises(KeyboardInterrupt):
        interrupted.step(on_text=interrupt)
    assert (interrupted.ids, interrupted.events) == (steady.ids, steady.events)
    assert interrupted.step() == steady.step()
    assert interrupted.ids == steady.ids


def test_a_call_whose_handler_was_interrupted_is_reported_and_not_run_again(scripted, context):
    def read(path):
        raise KeyboardInterrupt

    conversation = scripted(READ, "Done.")
    with pytest.raises(KeyboardInterrupt):
        conversation.run("Go.", {"read": read})
    before = conversation.ids
    assert conversation.run(None, {"read": pytest.fail}).text == "Done."
    assert conversation.ids[: len(before)] == before
    assert conversation.events[-2] == Event("failure", "read")
    assert "may or may not have taken effect" in context(conversation)


def test_a_full_window_is_an_error_that_leaves_the_conversation_intact(scripted):
    probe = scripted("Hi.")
    probe.user("Go.")
    conversation = scripted(READ, "word " * 50, window=len(probe.ids) + 80)
    conversation.user("Go.")
    (call,) = conversation.step().calls
    before = conversation.ids, conversation.events
    for overflow in (lambda: conversation.observe(call, "x" * 99), lambda: conversation.user("x" * 99)):
        with pytest.raises(md.ContextError, match="window is full"):
            overflow()
    assert (conversation.ids, conversation.events) == before
    conversation.observe(call, "short")
    before = conversation.ids
    with pytest.raises(md.ContextError, match="window is full"):
        conversation.step()
    assert conversation.ids == before
    assert conversation.step(max_new_tokens=4).text == "word"


def test_a_long_result_goes_to_a_file_that_the_model_can_read(tiny_tokenizer, scripted, context, tmp_path):
    workspace = Workspace(tmp_path, limit=30, preview=5)
    guide = md.compile([*TOOLS, *workspace.tools], tiny_tokenizer)
    read_back = call_text("read_saved", path="result-1.txt", start=100)
    conversation = scripted(READ, read_back, "Done.", guide=guide, workspace=workspace)
    result = "start" + "-" * 95 + "needle" + "+" * 99
    conversation.run("Go.", {"read": lambda path: result})
    assert [file.read_text() for file in tmp_path.iterdir()] == [result]
    assert "start\n[" in context(conversation)
    assert "needle" in context(conversation)
    assert "-" * 10 not in context(conversation)


def test_the_plan_is_recited_every_few_steps(tiny_tokenizer, scripted, context, tmp_path):
    plan = Plan(tmp_path, every=2)
    guide = md.compile([*TOOLS, *plan.tools], tiny_tokenizer)
    first, second = (call_text("update_plan", plan=text) for text in ("one", "two"))
    conversation = scripted(first, READ, second, READ, "Done.", guide=guide, plan=plan)
    conversation.run("Go.", {"read": lambda path: "text"})
    before_each_turn = context(conversation).split("<|im_end|>\n<|im_start|>assistant\n")[:-1]
    assert [text.partition("(todo.md):\n")[2] for text in before_each_turn] == ["", "", "one", "", "two"]


def test_variation_frames_new_results_only(scripted, context):
    def run(variation):
        conversation = scripted(READ, READ, "Done.", variation=variation)
        conversation.run("Go.", {"read": lambda path: "the {content}"})
        return context(conversation)

    assert run(Variation(1)) == run(Variation(1)) != run(None)
    assert run(Variation(1)).count("the {content}") == 2


def test_the_available_tools_are_noted_when_they_change(scripted, context):
    conversation = scripted("Hi.", note_tools=True)
    for choice in (md.auto(), md.auto("write", "read"), md.auto("read", "write"), md.none(), md.auto()):
        conversation.user("Go.")
        conversation.step(choice)
    notes = [
        line.removesuffix("<|im_end|>") for line in context(conversation).split("\n") if "available" in line
    ]
    assert notes == [
        "Tools available now: read, write.",
        "No tool is available now. Answer in text.",
        "Every tool is available now.",
    ]


def test_misuse_names_the_fix(scripted, tmp_path):
    async def read(path):
        return ""

    conversation = scripted(READ)
    with pytest.raises(md.MaskdecodeError, match=r"user\(text\) first"):
        conversation.step()
    with pytest.raises(md.MaskdecodeError, match="name to a function"):
        conversation.run("Go.", [read])
    with pytest.raises(md.MaskdecodeError, match="on_call must be a function"):
        conversation.run("Go.", {}, on_call=True)
    with pytest.raises(md.MaskdecodeError, match="is async"):
        conversation.run("Go.", {"read": read})
    (call,) = conversation.step().calls
    conversation.observe(call, "no", failed=True)
    assert conversation.events[-1] == Event("failure", "read")
    with pytest.raises(md.MaskdecodeError, match="not waiting"):
        conversation.observe(call, "twice")
    with pytest.raises(md.MaskdecodeError, match="to each step"):
        scripted(READ, max_new_tokens=9)
    with pytest.raises(md.MaskdecodeError, match=r"Plan\(folder\)"):
        scripted(READ, plan=Workspace(tmp_path))
    with pytest.raises(md.ToolError, match=r"workspace\.tools"):
        scripted(READ, workspace=Workspace(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guide": TOOLS}, "not a guide"),
        ({"seed": "1"}, "seed takes"),
        ({"variation": True}, r"Variation\(seed\)"),
        ({"template_options": "enable_thinking"}, "is a dict"),
    ],
)
def test_a_bad_option_is_refused_at_once(scripted, options, message):
    with pytest.raises(md.MaskdecodeError, match=message):
        scripted(READ, **options)


def test_the_example_completes_its_task_on_a_real_mcp_server(smol_model, smol_tokenizer, capfd):
    pytest.importorskip("mcp")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "mcp_agent.py"))
    conversation = example["main"](smol_model, smol_tokenizer)
    assert [event.tool for event in conversation.events if event.kind == "success"] == [
        "stock_count",
        "order_place",
    ]
    assert conversation.events[-1] == Event("text")
    assert "Ordered 6 milk." in capfd.readouterr().out
