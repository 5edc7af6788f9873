import asyncio
import threading
from typing import Annotated

import pytest
from pydantic import BaseModel, NaiveDatetime, field_validator
from support.agent_models import call_text, record_inputs, scripted_model
from typing_extensions import TypedDict

import maskdecode as md
from maskdecode.testing import ScriptedModel

agents = pytest.importorskip("langchain.agents")
from langchain_core.caches import InMemoryCache  # noqa: E402
from langchain_core.exceptions import OutputParserException  # noqa: E402
from langchain_core.messages import ChatMessage, HumanMessage, ToolMessage  # noqa: E402
from langchain_core.tools import ToolException, tool  # noqa: E402

from maskdecode.hosts.langchain import MaskedModel  # noqa: E402

READ, WRITE = call_text("read", path="a/long/way/down"), call_text("write", path="b")


class Report(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        assert count % 2 == 0, "must be even"
        return count


class Tally(TypedDict):
    count: Annotated[int, ..., "How many."]


@tool
def read(path: str) -> str:
    """Read a file."""
    return f"the text of {path}"


@tool
def write(path: str) -> str:
    """Write a file."""
    raise ToolException("The disk is full.")


write.handle_tool_error = True


@pytest.fixture
def masked(tiny_tokenizer):
    return lambda *turns, **options: MaskedModel(
        scripted_model(tiny_tokenizer, *turns), tiny_tokenizer, **options
    )


@pytest.fixture(params=["invoke", "stream", "ainvoke", "astream"])
def ask(request):
    """The whole message, by each of LangChain's ways to get it."""

    async def collect(stream):
        return [chunk async for chunk in stream]

    def ask(model, prompt="Go."):
        given = getattr(model, request.param)(prompt)
        if request.param.endswith("invoke"):
            return given if request.param == "invoke" else asyncio.run(given)
        first, *rest = given if request.param == "stream" else asyncio.run(collect(given))
        return sum(rest, first)

    return ask


def test_create_agent_follows_a_policy_keeps_the_cache_and_ends_in_a_typed_answer(masked):
    seen = []

    def policy(events):
        seen[:] = events
        return md.none() if ("success", "read") in events else md.required(max_calls=1)

    local = masked(WRITE, READ, '{"count": 4}', policy=policy)
    agent = agents.create_agent(local, [read, write], system_prompt="Be brief.", response_format=Report)
    result = agent.invoke({"messages": "Go."})
    assert result["structured_response"] == Report(count=4)
    assert [event.kind for event in seen] == ["user", "call", "failure", "call", "success"]
    assert (seen[2].arguments, seen[2].result) == ({"path": "b"}, "The disk is full.")
    before, last = (message.usage_metadata for message in result["messages"][3::2])
    assert last["input_token_details"]["cache_read"] >= before["input_tokens"]


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [
        *((each, ["read"]) for each in (None, "auto", "any", "required", True)),
        *((each, ["write"]) for each in ("write", {"type": "function", "function": {"name": "write"}})),
        (md.required(exclude="read"), ["write"]),
        ("none", []),
    ],
)
def test_tool_choice(tiny_tokenizer, tool_choice, names):
    local = MaskedModel(ScriptedModel([READ]), tiny_tokenizer, max_tokens=60, finish=True)
    message = local.bind_tools([read, write], tool_choice=tool_choice, parallel_tool_calls=False).invoke(
        "Go."
    )
    assert [call["name"] for call in message.tool_calls] == names


def test_a_value_that_the_mask_changed_is_in_the_metadata(masked, ask):
    choice = md.required(max_calls=1, values={"read": {"path": ["b"]}}, steer=True)
    message = ask(masked(f"<think>\nHm.\n</think>\n\n{READ}").bind_tools([read], tool_choice=choice))
    (call,) = message.tool_calls
    assert (call["args"], message.content_blocks[0]["reasoning"].strip()) == ({"path": "b"}, "Hm.")
    assert message.response_metadata["calls"][call["id"]]["steered"][0]["path"] == "/path"


def test_a_call_that_is_cut_off_is_no_call(tiny_tokenizer, masked, ask):
    budget = len(tiny_tokenizer.encode(READ[: READ.index("down")]))
    message = ask(masked(READ, max_tokens=budget).bind_tools([read]))
    assert (message.tool_calls, message.response_metadata["finish_reason"]) == ([], "length")


@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
def test_a_call_that_breaks_an_unenforced_keyword_is_invalid_and_stays_in_the_history(tiny_tokenizer, ask):
    tag = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    model = scripted_model(tiny_tokenizer, call_text("tag", tags=[7, 7]), "Sorry.")
    bound = MaskedModel(model, tiny_tokenizer).bind_tools([tag])
    message = ask(bound)
    (call,) = message.invalid_tool_calls
    assert not message.tool_calls and message.response_metadata["calls"][call["id"]]["errors"]
    answer = ask(bound, [HumanMessage("Go."), message, ToolMessage("No.", tool_call_id=call["id"])])
    assert answer.text == "Sorry."
    assert (
        answer.usage_metadata["input_token_details"]["cache_read"]
        >= message.usage_metadata["total_tokens"] - 1
    )


def test_a_tools_own_types_set_the_mask(masked):
    @tool
    def wake(at: NaiveDatetime) -> int:
        """Set an alarm."""
        return at.hour

    (call,) = masked(call_text("wake", at="2031-05-06T09:30:00")).bind_tools([wake]).invoke("Go.").tool_calls
    assert wake.invoke(call["args"]) == 9


@pytest.mark.parametrize(
    ("schema", "turn", "value"),
    [
        (Report, '{"count": 4}', Report(count=4)),
        (Tally, '{"count": 3}', {"count": 3}),
        ({"name": "tally", "parameters": Report.model_json_schema()}, '{"count": 3}', {"count": 3}),
        (tuple[int, int], "[1, 2]", (1, 2)),
        ({"enum": ["yes"]}, "Prose.", "yes"),
    ],
)
def test_a_structured_answer_is_masked(masked, schema, turn, value):
    assert masked(turn).with_structured_output(schema).invoke("Go.") == value


def test_an_answer_that_its_type_refuses_is_a_parsing_error(masked):
    local = masked('{"count": 3}')
    with pytest.raises(OutputParserException, match="must be even"):
        local.with_structured_output(Report).invoke("Go.")
    result = local.with_structured_output(Report, include_raw=True, max_tokens=3).invoke("Go.")
    assert result["parsed"] is None and "cut off" in str(result["parsing_error"])


def test_structured_output_as_a_call(masked):
    local = masked(call_text("Report", count=4))
    assert local.with_structured_output(Report, method="function_calling").invoke("Go.") == Report(count=4)


def test_text_streams_in_pieces_up_to_a_stop_sequence(masked):
    pieces = [chunk.text for chunk in masked("One two three. Four.", stop=["."]).stream("Go.")]
    assert "".join(pieces) == "One two three" and len(pieces) > 3


def test_models_with_other_settings_share_no_cached_reply(masked):
    cache, prompt = InMemoryCache(), [ChatMessage("Go.", role="user")]
    assert masked("A long answer.", cache=cache, max_tokens=2).invoke(prompt).text != "A long answer."
    assert masked("A long answer.", cache=cache).invoke(prompt).text == "A long answer."


def test_cancelling_stops_within_a_token(tiny_tokenizer):
    model = scripted_model(tiny_tokenizer, "A long answer, in words.")
    local, passes = MaskedModel(model, tiny_tokenizer), record_inputs(model)
    reached, cancelled = threading.Event(), threading.Event()

    def hold(*_):
        if len(passes) == 3:
            reached.set()
            assert cancelled.wait(20)

    async def cancel():
        task = asyncio.create_task(local.ainvoke("Go."))
        await asyncio.to_thread(reached.wait, 20)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        return task.cancelled()

    model.register_forward_pre_hook(hold)
    assert asyncio.run(cancel())
    cancelled.set()
    local.invoke("Go.", max_tokens=1)  # which waits for the model to be free
    assert len(passes) == 4


def test_bad_input_names_its_cause(masked):
    image = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    with pytest.raises(md.MaskdecodeError, match="remove the image"):
        masked("Hi.").invoke([HumanMessage([image])])
    with pytest.raises(md.ChoiceError, match="Did you mean 'read'"):
        masked("Hi.").bind_tools([read], tool_choice="reed").invoke("Go.")
    with pytest.raises(md.MaskdecodeError, match="temprature"):
        masked("Hi.", temprature=1)
