"""No framework is handed a call that the mask overruled, or one that has errors."""

import pytest
from pydantic import BaseModel
from support.agent_models import call_text, random_model

import maskdecode as md
from maskdecode.hosts._shared.local import Ask, History, LocalModel
from maskdecode.testing import ScriptedModel

pydantic_ai, smolagents = pytest.importorskip("pydantic_ai"), pytest.importorskip("smolagents")
agents = pytest.importorskip("langchain.agents")
from maskdecode.hosts.langchain import MaskedModel as LangChainModel  # noqa: E402
from maskdecode.hosts.pydantic_ai import MaskedModel as PydanticModel  # noqa: E402
from maskdecode.hosts.smolagents import MaskedModel as SmolModel  # noqa: E402

written = []


def write(path: str) -> str:
    """Write a file.

    Args:
        path: Which one.
    """
    written.append(path)
    return "Written."


def erase(path: str) -> str:
    """Erase a file.

    Args:
        path: Which one.
    """
    raise AssertionError(path)


def with_langchain(turns, tokenizer, policy, streams):
    agent = agents.create_agent(
        LangChainModel(ScriptedModel([*turns, "Done."]), tokenizer, policy=policy), [write, erase]
    )
    task = {"messages": [("user", "Go.")]}
    list(agent.stream(task, stream_mode="messages")) if streams else agent.invoke(task)


def with_pydantic_ai(turns, tokenizer, policy, streams):
    async def drain(context, events):
        return [event async for event in events]

    model = PydanticModel(ScriptedModel([*turns, "Done."]), tokenizer, policy=policy)
    pydantic_ai.Agent(model, tools=[write, erase]).run_sync(
        "Go.", event_stream_handler=drain if streams else None
    )


def with_smolagents(turns, tokenizer, policy, streams):
    model = SmolModel(
        ScriptedModel([*turns, call_text("final_answer", answer="Done.")]), tokenizer, policy=policy
    )
    templates = {**smolagents.EMPTY_PROMPT_TEMPLATES, "system_prompt": "Be brief."}
    tools = [smolagents.tool(write), smolagents.tool(erase)]
    smolagents.ToolCallingAgent(tools, model, templates, stream_outputs=streams, verbosity_level=-1).run(
        "Go."
    )


@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("framework", [with_langchain, with_pydantic_ai, with_smolagents])
@pytest.mark.parametrize("refusals", [1, 3])
@pytest.mark.parametrize(
    ("wanted", "choice"),
    [
        (call_text("write", path="new.txt"), md.auto(values={"write": {"path": ["todo.txt"]}})),
        (call_text("erase", path="old.txt"), md.auto(exclude="erase")),
        (call_text("write", path="secret"), md.auto(values={"write": {"path": {"pattern": "^(?!secret)"}}})),
    ],
    ids=["value", "tool", "unenforced"],
)
def test_only_what_the_model_meant_runs(tiny_tokenizer, framework, streams, refusals, wanted, choice):
    written.clear()
    framework(
        [*[wanted] * refusals, call_text("write", path="todo.txt")], tiny_tokenizer, lambda _: choice, streams
    )
    gave_up = refusals == 3 and framework is not with_smolagents  # which asks again by itself
    gave_up |= framework is with_langchain and "secret" in wanted  # which ends at an invalid call
    assert written == ([] if gave_up else ["todo.txt"])


def test_the_response_says_what_was_refused(tiny_tokenizer):
    model = LangChainModel(ScriptedModel([call_text("erase", path="a")]), tiny_tokenizer)
    message = model.bind_tools([write, erase], tool_choice=md.auto("write")).invoke("Go.")
    assert (message.tool_calls, len(message.invalid_tool_calls)) == ([], 1)
    assert [call["name"] for call in message.response_metadata["refused"]] == ["erase"] * 3
    assert message.text == "erase: Not run: 'erase' may not be called in this turn"


def test_a_refusal_beside_a_call_that_stands_is_told_in_the_text(tiny_tokenizer):
    turn = call_text("write", path="a") + "\n" + call_text("erase", path="a")
    model = LangChainModel(ScriptedModel([turn]), tiny_tokenizer)
    message = model.bind_tools([write, erase], tool_choice=md.auto("write")).invoke("Go.")
    assert (len(message.tool_calls), message.invalid_tool_calls) == (1, [])
    assert message.text.startswith("erase: Not run")


def test_a_typed_answer_is_a_value_and_is_only_reported(tiny_tokenizer):
    class Score(BaseModel):
        stars: bool

    model = PydanticModel(ScriptedModel([call_text("final_result", stars=7)]), tiny_tokenizer)
    result = pydantic_ai.Agent(model, tools=[write], output_type=Score).run_sync("Go.")
    (details,) = result.response.provider_details["calls"].values()
    assert (type(result.output), details["steered"][0]["path"]) == (Score, "/stars")


def test_prose_counts_for_the_tool_that_takes_the_answer(tiny_tokenizer):
    def nudge(module, args, output):
        output.logits[..., ord("S")] += 30
        output.logits[..., ord("w")] += 20

    model, history = random_model(tiny_tokenizer), History()
    model.register_forward_hook(nudge)
    history.user("Go.")
    ask = Ask(history, [{"name": "write"}, {"name": "finish"}], md.required(max_thinking=0), ["finish"])
    reply = LocalModel(model, tiny_tokenizer, None, None, None).answer(ask).reply
    assert ([call.name for call in reply.calls], reply.refused) == (["finish"], [])
