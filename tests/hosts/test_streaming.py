"""The framework models while they decode: streams, cancelling, typed answers and several conversations."""

import asyncio
import json
import threading

import pytest
from pydantic import BaseModel
from support.agent_models import call_text, random_model, record_inputs, scripted_model

import maskdecode as md
from maskdecode.hosts._shared.local import Ask, History, LocalModel

pydantic_ai, smolagents = pytest.importorskip("pydantic_ai"), pytest.importorskip("smolagents")
from maskdecode.hosts.pydantic_ai import MaskedModel as PydanticModel  # noqa: E402
from maskdecode.hosts.smolagents import MaskedModel as SmolModel  # noqa: E402

PATH = "a/long/way/down"
READ, HELLO = call_text("read", path=PATH), [{"role": "user", "content": "Hi"}]


class Report(BaseModel):
    count: int


def read(path: str = "") -> list:
    """Read a file.

    Args:
        path: Which one.
    """
    read.paths.append(path)
    return [path]


@pytest.fixture(autouse=True)
def forget_paths():
    read.paths = []


@pytest.fixture
def masked(tiny_tokenizer):
    return lambda kind, *turns, **options: kind(
        scripted_model(tiny_tokenizer, *turns), tiny_tokenizer, **options
    )


def smol_agent(model):
    templates = {**smolagents.EMPTY_PROMPT_TEMPLATES, "system_prompt": "Be brief."}
    return smolagents.ToolCallingAgent(
        [smolagents.tool(read)], model, templates, stream_outputs=True, verbosity_level=-1
    )


def streamed(agent):
    events = []

    async def collect(context, stream):
        events.extend([event async for event in stream])

    return agent.run_sync("Go.", event_stream_handler=collect), events


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "maskdecode":
            thread.join()


def test_pydantic_ai_streams_thinking_arguments_and_text(masked):
    local = masked(PydanticModel, f"<think>\nLet me see.\n</think>\n\n{READ}", "It is all done.")
    result, events = streamed(pydantic_ai.Agent(local, tools=[read]))
    kinds = [event.delta.part_delta_kind for event in events if event.event_kind == "part_delta"]
    assert min(map(kinds.count, ("thinking", "tool_call", "text"))) > 2
    assert (result.output, read.paths) == ("It is all done.", [PATH])
    assert (result.response.finish_reason, result.response.usage.cache_read_tokens > 0) == ("stop", True)


@pytest.mark.parametrize("kept", ['"arguments":', "long"])
def test_a_streamed_call_that_is_cut_off_is_not_run(tiny_tokenizer, masked, kept):
    budget = len(tiny_tokenizer.encode(READ[: READ.index(kept) + len(kept)]))
    with pytest.raises(pydantic_ai.UnexpectedModelBehavior):
        streamed(
            pydantic_ai.Agent(masked(PydanticModel, READ, max_new_tokens=budget), tools=[read], retries=0)
        )
    agent = smol_agent(masked(SmolModel, READ, max_new_tokens=budget))
    agent.run("Go.", max_steps=1)
    assert "max_new_tokens" in str(agent.memory.steps[1].error)
    assert read.paths == []


@pytest.mark.parametrize("streaming", [False, True])
def test_cancelling_a_pydantic_ai_run_stops_within_a_token(tiny_tokenizer, streaming):
    model = scripted_model(tiny_tokenizer, "A long answer, in words.")
    agent, passes = pydantic_ai.Agent(PydanticModel(model, tiny_tokenizer)), record_inputs(model)
    reached, cancelled = threading.Event(), threading.Event()

    def hold(*_):
        if len(passes) == 3:
            reached.set()
            assert cancelled.wait(20)

    async def drain(context, stream):
        return [event async for event in stream]

    async def cancel():
        task = asyncio.create_task(agent.run("Go.", event_stream_handler=drain if streaming else None))
        await asyncio.to_thread(reached.wait, 20)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        return task.cancelled()

    model.register_forward_pre_hook(hold)
    assert asyncio.run(cancel())
    cancelled.set()
    join_workers()
    assert len(passes) == 3
    assert agent.run_sync("Go.").output == "A long answer, in words."


def test_a_pydantic_ai_stream_can_be_cancelled_by_its_reader(masked):
    async def main():
        async with pydantic_ai.Agent(masked(PydanticModel, "word " * 200)).run_stream("Go.") as result:
            async for _ in result.stream_text(debounce_by=None):
                await result.cancel()
            return result.response

    response = asyncio.run(main())
    assert response.state == "interrupted" and len(response.text) < 500


def test_smolagents_streams_arguments_and_keeps_its_history(masked):
    seen = []
    turns = READ, call_text("final_answer", answer="Done.")
    agent = smol_agent(masked(SmolModel, *turns, policy=lambda events: seen.append(events) or md.auto()))
    *items, last = agent.run("Go.", stream=True)
    deltas = [item for item in items if isinstance(item, smolagents.ChatMessageStreamDelta)]
    assert (last.output, read.paths) == ("Done.", [PATH])
    assert sum(bool(delta.tool_calls) for delta in deltas) > 6
    assert deltas[-1].raw.calls[0].steered == [] and deltas[-1].token_usage.output_tokens > 0
    assert (seen[-1][-1], seen[-1][-1].arguments) == (("success", "read"), {"path": PATH})


@pytest.mark.parametrize(("stop", "text"), [("<end>", "a <b> <en c "), ("<end> d!", "a <b> <en c <end> d")])
def test_no_part_of_a_stop_sequence_is_streamed(masked, stop, text):
    local = masked(SmolModel, "a <b> <en c <end> d")
    abandoned = local.generate_stream(HELLO)
    next(abandoned)  # a reader who stops reading holds up no one
    pieces = [delta.content for delta in local.generate_stream(HELLO, [stop])]
    assert "".join(pieces) == local.generate(HELLO, [stop]).content == text
    assert len(pieces) > 3


def test_native_output_is_masked_behind_calls_and_a_policys_values_hold(masked):
    seen = []

    def policy(events):
        seen[:] = events
        return md.auto(values={"read": {"path": ["b"]}}, steer=True)

    def agent():  # a scripted model follows only one cache
        local = masked(PydanticModel, READ, '{"count": 3}', policy=policy)
        return pydantic_ai.Agent(local, tools=[read], output_type=pydantic_ai.NativeOutput(Report))

    for result in (agent().run_sync("Go."), streamed(agent())[0]):
        assert result.output == Report(count=3)
        (call,) = result.all_messages()[1].provider_details["calls"].values()
        assert call["steered"][0]["path"] == "/path"
    assert (read.paths, seen[-1].arguments, seen[-1].result) == (["b", "b"], {"path": "b"}, ["b"])
    prose = masked(PydanticModel, "No JSON here.", finish=True, max_new_tokens=30)
    assert pydantic_ai.Agent(prose, output_type=pydantic_ai.NativeOutput(Report)).run_sync("Go.").output


def test_a_policys_answer_holds_for_text_and_must_agree_with_the_requests(masked):
    local = masked(PydanticModel, "Prose.", policy=lambda _: md.answer({"enum": ["yes"]}, max_thinking=0))
    assert json.loads(pydantic_ai.Agent(local, tools=[read]).run_sync("Go.").output) == "yes"
    with pytest.raises(md.ChoiceError, match="no reply is both"):
        pydantic_ai.Agent(local, tools=[read], output_type=pydantic_ai.NativeOutput(Report)).run_sync("Go.")


def test_response_format_is_masked_and_no_stop_sequence_cuts_it(masked):
    local = masked(SmolModel, '{"thought": "Observation: easy", "code": "final_answer(2)"}')
    agent = smolagents.CodeAgent([], local, use_structured_outputs_internally=True, verbosity_level=-1)
    agent.prompt_templates["system_prompt"] = "Be brief."
    assert agent.run("Go.", max_steps=1) == 2
    flag = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    assert json.loads(local.generate(HELLO, response_format=flag).content) in (True, False)
    with pytest.raises(md.ChoiceError, match="Unknown response_format"):
        local.generate(HELLO, response_format={"type": "regex"})


def test_eight_conversations_that_take_turns_each_keep_their_cache(tiny_tokenizer):
    model = random_model(tiny_tokenizer)

    def hit_rate(order, **options):
        local, histories = LocalModel(model, tiny_tokenizer, None, None, None, 2, **options), {}
        for name in order:
            history = histories.setdefault(name, History())
            history.user(name * 40)
            history.assistant(local.answer(Ask(history, [], md.none())).reply)
        return local.decoder.stats.hit_rate

    alone = hit_rate("aaa")
    assert hit_rate("abcdefgh" * 3) >= 0.9 * alone > 5 * hit_rate("ab" * 3, cache_bytes=0) / 2
