"""A model that was trained on tools, with `--draft-tokens`: refusals, the Agents SDK, and a call's steps."""

import asyncio
import re
from functools import partial
from urllib.request import urlopen

import agents
import openai
import pydantic
import pytest
from conftest import serving
from stock_clients import KEY, chat, together, tool

GRANITE = "ibm-granite/granite-4.0-350m"
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("get_current_weather", city=TEXT, unit={"enum": ["celsius", "fahrenheit"]}),
    tool("book_table", restaurant=TEXT, guests=WHOLE),
    tool("read_file", path=TEXT),
]
QUESTIONS = {
    "How hot is it in New York, in fahrenheit?": (
        "get_current_weather",
        {"city": "New York", "unit": "fahrenheit"},
    ),
    "Book a table for 4 guests at Blue Door.": ("book_table", {"restaurant": "Blue Door", "guests": 4}),
    "Show me the file /docs/setup.md": ("read_file", {"path": "/docs/setup.md"}),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with serving(GRANITE, tmp_path_factory.mktemp("server"), "--draft-tokens", "16") as server:
        yield server.url


def drafts(url):
    with urlopen(f"{url}/metrics") as page:
        return float(
            re.search(r"^vllm:spec_decode_num_drafts_total\S* (\S+)", page.read().decode(), re.MULTILINE)[1]
        )


def test_a_call_takes_a_quarter_of_a_step_a_token(url):
    before = drafts(url)
    replies = together(*(partial(chat, url, question, TOOLS) for question in QUESTIONS))
    assert [got.calls for got in replies] == [[call] for call in QUESTIONS.values()]
    steps = drafts(url) - before + len(replies)  # the step that reads a prompt has no draft
    assert steps <= 0.25 * sum(got.output_tokens for got in replies)


def test_a_wanted_read_does_not_become_a_delete(url):
    tools = [tool("read_file", path=TEXT), tool("delete_file", path=TEXT)]
    got = chat(url, "Read the file notes.txt", tools, ("auto", ["delete_file"]), limit=200)
    assert not got.calls and (got.text or got.refusal)
    assert got.report["refused"][0]["name"] == "read_file"


def test_an_agent_with_tools_and_a_typed_answer_finishes_on_both_apis(url):
    class Weather(pydantic.BaseModel):
        city: str
        degrees: int

    async def run(kind):
        asked = []

        @agents.function_tool
        def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            asked.append(city)
            return "It is 21 degrees."

        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        settings = agents.ModelSettings(temperature=0, max_tokens=96)
        agent = agents.Agent(
            name="helper",
            model=kind("model", client),
            model_settings=settings,
            tools=[get_weather],
            output_type=Weather,
        )
        result = await agents.Runner.run(agent, "What is the weather in Oslo?", max_turns=3)
        return asked, result.final_output

    async def both():
        return await asyncio.gather(run(agents.OpenAIChatCompletionsModel), run(agents.OpenAIResponsesModel))

    agents.set_tracing_disabled(True)  # or it would send traces to OpenAI
    assert asyncio.run(both()) == [(["Oslo"], Weather(city="Oslo", degrees=21))] * 2
