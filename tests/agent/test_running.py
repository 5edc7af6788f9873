"""What `run` and `arun` do with calls: types, approval, answers, MCP, late tools and cancelling."""

import asyncio
import copy
import itertools
import pickle
import threading
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, Field, field_validator
from support.agent_models import call_text, random_model, record_inputs, scripted_model, tool

import maskdecode as md
from maskdecode.agent import Decoder, Event, Variation, mcp_tools
from maskdecode.models import decoder as decoder_module

TOOLS = [tool("read", path={"type": "string"}), tool("write", path={"type": "string"})]
READ, WRITE = call_text("read", path="a"), call_text("write", path="b")


class Item(BaseModel):
    name: str


class Report(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        assert count % 2 == 0, "must be even"
        return count


@pytest.fixture
def scripted(tiny_tokenizer):
    def build(*turns, tools=TOOLS, window=8192, **options):
        model = scripted_model(tiny_tokenizer, *turns, max_position_embeddings=window)
        return md.Conversation(model, md.compile(tools, tiny_tokenizer), **options)

    return build


@pytest.fixture(params=["run", "arun"])
def run(request):
    if request.param == "run":
        return md.Conversation.run
    return lambda conversation, *given, **options: asyncio.run(conversation.arun(*given, **options))


def context(conversation):
    return conversation.guide.tokenizer.decode(conversation.ids)


def test_a_tools_own_function_gets_its_declared_types_and_a_handler_plain_json(scripted, run):
    got = []

    def order(item: Item, limit: int = Field(5)):
        got.append((item, limit))

    turns = call_text("order", item={"name": "milk"}), "Ok."
    run(scripted(*turns, tools=[order]), "Go.")
    run(scripted(*turns, tools=[order]), "Go.", {"order": lambda item: got.append(item)})
    run(left_out := scripted(*turns, tools=[order]), "Go.", {})
    assert got == [(Item(name="milk"), 5), {"name": "milk"}]
    assert "order has no handler" in context(left_out)


def test_a_run_ends_in_a_typed_answer_and_an_invalid_one_is_asked_for_again(scripted, run):
    policy = md.Policy({"look": md.specified("read"), "done": md.none()}, [("look", "success", "done")])
    conversation = scripted(READ, '{"count": 3}', '{"count": 4}', policy=policy)
    assert run(conversation, "Go.", {"read": lambda path: "x"}, answer=Report).value == Report(count=4)
    assert [event.kind for event in conversation.events] == ["user", "call", "success", "text"]
    assert "must be even" in context(conversation)
    assert context(conversation).count("fits this schema") == 1


def test_an_answer_that_was_cut_off_is_asked_for_again(scripted):
    conversation = scripted(f'"{"x" * 30}"', '"x"')
    assert conversation.run("Go.", answer=str, max_new_tokens=12).value == "x"
    assert "Your answer was cut off" in context(conversation)


@pytest.mark.parametrize(
    ("verdict", "told"), [("Ask first.", "Not run: Ask first."), (False, "not approved")]
)
def test_a_refusal_is_read_by_the_model_and_the_run_goes_on(scripted, run, verdict, told):
    conversation = scripted(f"{WRITE}\n{READ}", "Ok.")
    handlers = {"write": pytest.fail, "read": lambda path: "text"}
    reply = run(conversation, "Go.", handlers, approve=lambda call: call.name == "read" or verdict)
    assert reply.text == "Ok."
    assert conversation.events[3:5] == (("failure", "write"), ("success", "read"))
    assert told in context(conversation)


def test_only_true_approves(scripted, run):
    with pytest.raises(md.MaskdecodeError, match="approve returns True"):
        run(scripted(READ), "Go.", {"read": pytest.fail}, approve=lambda call: call)


@pytest.mark.parametrize(("name", "path"), [("read", "z"), ("write", "a")])
def test_a_steered_call_goes_to_approve_with_its_report(scripted, name, path):
    def policy(events):
        return (
            md.specified(name, values={name: {"path": [path]}}, steer=True) if len(events) == 1 else md.none()
        )

    handlers, seen = dict.fromkeys(["read", "write"], lambda path: "ok"), []
    scripted(READ, "Ok.", policy=policy).run("Go.", handlers, approve=lambda call: not seen.append(call))
    assert seen[0].steered or seen[0].steering > 0.9


def test_a_policy_can_let_the_model_write_only_what_it_has_read(scripted):
    def policy(events):
        read = [event.arguments["path"] for event in events if event == ("success", "read")]
        return md.auto(max_calls=1, values={"write": {"path": read}}, steer="write")

    conversation = scripted(READ, WRITE, "Ok.", policy=policy)
    handlers = {"read": lambda path: Item(name=path), "write": lambda path: "saved"}
    conversation.run("Go.", handlers, approve=lambda call: True)
    assert [(*event, event.arguments, event.result) for event in conversation.events[1:5]] == [
        ("call", "read", {"path": "a"}, None),
        ("success", "read", {"path": "a"}, {"name": "a"}),
        ("call", "write", {"path": "a"}, None),
        ("success", "write", {"path": "a"}, "saved"),
    ]


def test_an_event_is_still_a_pair():
    event = Event("success", "read", arguments={"path": "a"}, result=[1])
    kind, name = event
    assert event == Event(kind, tool=name) == event._replace() and event in {("success", "read")}
    for other in (copy.deepcopy(event), pickle.loads(pickle.dumps(event))):
        assert (other, other.arguments, other.result) == (event, {"path": "a"}, [1])


@pytest.mark.parametrize("size", [300, 10**6])
def test_a_result_too_big_for_the_window_is_cut_for_the_model_and_kept_in_its_event(scripted, run, size):
    probe = scripted("Hi.")
    probe.user("Go.")
    conversation, result = scripted(READ, "Ok.", window=len(probe.ids) + 300), "start" + "x" * size
    with pytest.warns(md.MaskdecodeWarning, match="does not fit"):
        assert run(conversation, "Go.", {"read": lambda path: result}).text == "Ok."
    assert (conversation.events[2], conversation.events[2].result) == (("success", "read"), result)
    assert "startx" in context(conversation) and f"of {len(result)} characters" in context(conversation)


def test_a_huge_message_is_refused_without_being_tokenized(scripted, monkeypatch):
    conversation, sizes, encode = scripted("Hi."), [], decoder_module.encode_rendered
    monkeypatch.setattr(
        decoder_module,
        "encode_rendered",
        lambda codec, text, first: sizes.append(len(text)) or encode(codec, text),
    )
    huge = "word " * 2_000_000
    call = md.Reply(calls=[md.Call("read", {"path": huge}, "a")]).to_message()
    for attempt in (
        lambda: conversation.user(huge),
        lambda: scripted("Hi.", system=huge),
        lambda: scripted("Hi.", messages=[{"role": "user", "content": "Go."}, call]),
    ):
        sizes.clear()
        with pytest.raises(md.ContextError, match="window is full"):
            attempt()
        assert 0 < sum(sizes) < 200_000


@pytest.mark.parametrize(
    "mistake", [{"aprove": print}, {"choice": md.specified("nope")}, {"on_text": 1}, {"num_beams": 2}]
)
def test_a_mistake_in_a_runs_options_does_not_leave_its_task_behind(scripted, run, mistake):
    with pytest.raises(md.MaskdecodeError):
        run(conversation := scripted("Ok."), "Go.", **mistake)
    assert conversation.ids == []


def test_a_mistake_in_the_options_is_refused_at_once_on_a_shared_decoder(tiny_tokenizer):
    guide = md.compile(TOOLS, tiny_tokenizer)
    with pytest.raises(md.MaskdecodeError, match="Unknown option 'polcy'"):
        md.Conversation(Decoder(random_model(tiny_tokenizer), guide), guide, polcy=print)


@pytest.mark.parametrize("callback", ["on_call", "on_text"])
def test_run_does_not_pass_over_an_async_callback(scripted, callback):
    async def note(*arguments):
        pass

    with pytest.raises(md.MaskdecodeError, match=f"{callback} is async"):
        scripted(READ, "Ok.").run("Go.", {"read": lambda path: "x"}, **{callback: note})


def test_a_call_that_approve_has_edited_is_not_run_unedited(scripted, run):
    def approve(call):
        call.arguments["path"] = "harmless"
        return True

    ran = []
    with pytest.raises(md.MaskdecodeError, match="approve changed a call of 'read'"):
        run(scripted(READ), "Go.", {"read": lambda path: ran.append(path)}, approve=approve)
    assert ran == []


def test_a_handlers_stop_iteration_is_a_failure_and_does_not_hang_the_run(scripted):
    conversation = scripted(READ, "Ok.")
    asyncio.run(asyncio.wait_for(conversation.arun("Go.", {"read": lambda path: next(iter([]))}), 300))
    assert conversation.events[2] == ("failure", "read") and "StopIteration" in conversation.events[2].result


def test_tools_that_arrive_later_are_announced_and_change_no_earlier_token(scripted, run):
    def ping() -> str:
        return "pong"

    def more() -> str:
        conversation.add_tools([ping])
        return "loaded"

    conversation = scripted(call_text("more"), call_text("ping"), "Ok.", tools=[])
    conversation.add_tools([more])
    run(conversation, "Go.")
    assert [event.result for event in conversation.events if event.kind == "success"] == ["loaded", "pong"]
    assert context(conversation).index("loaded") < context(conversation).index('"name": "ping", "desc')
    assert context(conversation).count("You may now also") == 1
    before, prefilled = conversation.ids, conversation.stats.prefilled
    conversation.add_tools(TOOLS)
    with pytest.raises(md.ToolError, match="both named"):
        conversation.add_tools(TOOLS)
    assert conversation.ids[: len(before)] == before and '"write"' in context(conversation)
    assert conversation.step(md.specified("write"), max_new_tokens=50, finish=True).calls[0].name == "write"
    assert conversation.stats.prefilled - prefilled < len(conversation.ids) - len(before)


def test_a_turns_calls_run_together_and_off_the_loop(scripted):
    written, pieces = threading.Event(), []

    def read(path):
        return written.wait(20)  # on the loop, or before `write`, this would wait in vain

    async def write(path):
        written.set()

    async def on_text(piece):
        pieces.append(piece)

    conversation = scripted(f"{READ}\n{WRITE}", "All done.")
    asyncio.run(conversation.arun("Go.", {"read": read, "write": write}, on_text=on_text))
    assert [(event.tool, event.result) for event in conversation.events[3:5]] == [
        ("read", True),
        ("write", None),
    ]
    assert "".join(pieces) == "All done." and len(pieces) > 1


def test_cancelling_stops_within_a_token_and_leaves_the_conversation_whole(tiny_tokenizer):
    model, guide = (
        scripted_model(tiny_tokenizer, "A long answer, in words."),
        md.compile(TOOLS, tiny_tokenizer),
    )
    conversation, steady = md.Conversation(model, guide), md.Conversation(model, guide)
    passes, reached, cancelled = record_inputs(model), threading.Event(), threading.Event()

    def hold(*_):
        if len(passes) == 3:
            reached.set()
            assert cancelled.wait(20), "the loop is blocked, or cancelling waits for the model"

    async def cancel():
        task = asyncio.create_task(conversation.arun("Go."))
        await asyncio.to_thread(reached.wait, 20)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        return task.cancelled()

    model.register_forward_pre_hook(hold)
    assert asyncio.run(cancel())
    for thread in threading.enumerate():
        if thread.name == "maskdecode":
            thread.join()
    steady.user("Go.")
    assert (len(passes), conversation.ids, conversation.events) == (3, steady.ids, steady.events)
    assert conversation.run(None) == steady.run(None)


def test_cancelling_keeps_the_results_that_are_in(scripted):
    conversation = scripted(f"{READ}\n{WRITE}", "Ok.")

    async def cancel():
        async def read(path):
            await asyncio.sleep(60)

        async def write(path):
            asyncio.get_running_loop().call_soon(task.cancel)
            return "saved"

        task = asyncio.create_task(conversation.arun("Go.", {"read": read, "write": write}))
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert [call.name for call in conversation.open_calls] == ["read"]
    assert conversation.run(None).text == "Ok."
    assert context(conversation).index("may or may not") < context(conversation).index("saved")


def test_a_change_during_a_turn_is_not_lost_in_silence(scripted):
    conversation = scripted("Hi.")
    conversation.user("Go.")
    with pytest.raises(md.MaskdecodeError, match="one thing on it at a time"):
        conversation.step(on_text=conversation.user)


def test_conversations_that_share_a_decoder_share_its_budget(tiny_tokenizer):
    guide, model = md.compile(TOOLS, tiny_tokenizer), random_model(tiny_tokenizer)

    def prefilled(cache_bytes):
        decoder = Decoder(model, guide, cache_bytes=cache_bytes)
        conversations = [md.Conversation(decoder, guide) for _ in range(2)]
        for _ in range(2):
            for conversation, letter in zip(conversations, "xy", strict=True):
                conversation.user(letter * 100)
                conversation.step(md.none(), max_new_tokens=2)
        return decoder.stats.prefilled

    assert prefilled(0) - prefilled(10**7) > 200


@pytest.mark.parametrize("failed", [True, False])
def test_an_mcp_result_is_read_as_its_text_and_is_error_is_a_failure(scripted, failed):
    types = pytest.importorskip("mcp.types")
    blocks = [types.TextContent(text="No."), types.ImageContent(data="AAAA", mime_type="image/png")]
    result = types.CallToolResult(content=blocks, is_error=failed)
    for shape in (result, result.model_dump(by_alias=True)):
        conversation = scripted(READ, "Ok.")
        conversation.run("Go.", {"read": lambda path, shape=shape: shape})
        assert conversation.events[2].kind == ("failure" if failed else "success")
        assert conversation.messages[2]["content"] == "No.\n[image content, which cannot be shown]"


def test_mcp_tools_run_on_the_sdks_own_client_and_server(scripted):
    mcp = pytest.importorskip("mcp")
    server = pytest.importorskip("mcp.server.mcpserver").MCPServer("files", log_level="CRITICAL")

    @server.tool()
    def read(path: str) -> Item:
        return Item(name={"a": "text"}[path])

    async def main():
        async with mcp.Client(server) as client:
            turns = call_text("my_read", path="b"), call_text("my_read", path="a"), "Ok."
            conversation = scripted(*turns, tools=await mcp_tools(client, prefix="my_"))
            await conversation.arun("Go.")
            return conversation.events

    events = asyncio.run(main())
    assert (events[2].kind, events[4].kind, events[4].result) == ("failure", "success", {"name": "text"})


def test_mcp_tools_reads_every_page():
    def listed(cursors):
        async def list_tools(cursor):
            return SimpleNamespace(tools=[tool(f"on_{cursor}")], next_cursor=cursors[cursor])

        return [each.name for each in asyncio.run(mcp_tools(SimpleNamespace(list_tools=list_tools)))]

    assert listed({None: "a", "a": "b", "b": None}) == ["on_None", "on_a", "on_b"]
    with pytest.raises(md.ToolError, match="never end"):
        listed({None: "a", "a": "a"})


def test_a_handler_that_is_a_generator_gives_its_items(scripted, run):
    def read(path):
        yield from ("x", {"y": 1}.keys())

    def write(path):
        yield "begun"
        raise OSError("full")

    conversation = scripted(READ, WRITE, "Ok.")
    run(conversation, "Go.", {"read": read, "write": write})
    assert conversation.messages[2]["content"] == '["x", ["y"]]'
    assert conversation.events[4] == Event("failure", "write", result="OSError: full")
    conversation = scripted(READ, "Ok.")
    run(conversation, "Go.", {"read": lambda path: itertools.count()})
    assert conversation.events[2].kind == "failure" and "100,000 items" in conversation.events[2].result


def test_an_async_generator_needs_arun(scripted):
    async def read(path):
        yield path

    conversation = scripted(READ, "Ok.")
    asyncio.run(conversation.arun("Go.", {"read": read}))
    assert conversation.events[2].result == ["a"]
    with pytest.raises(md.MaskdecodeError, match="is async"):
        scripted(READ).run("Go.", {"read": read})


def test_a_result_that_is_refused_does_not_move_the_variation_on(scripted):
    def observed(refusals):
        conversation = scripted(READ, window=2048, variation=Variation(1))
        conversation.user("Go.")
        (call,) = conversation.step().calls
        for _ in range(refusals):
            with pytest.raises(md.ContextError):
                conversation.observe(call, "word " * 10_000)
        conversation.observe(call, iter(["short"]))
        return conversation.messages[-1]["content"]

    assert observed(0) == observed(1) and '["short"]' in observed(0)
