"""The agent loop and its examples on a model that was trained on tools.

Decoding is greedy, and each token that an assertion depends on leads the next by more than 2 in its logit.
"""

import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from langchain_core.messages import HumanMessage, SystemMessage

import maskdecode as md
from maskdecode.hosts.langchain import MaskedModel

EXAMPLES = Path(__file__).parents[2] / "examples"
CITIES = ["Oslo", "Rome", "Lima", "Cairo", "Tokyo", "Quito", "Paris", "Delhi"]

# A kill from outside would race with the next step.
KILLED_AT_ITS_FIRST_LINE = """
import runpy, signal, sys

def print_and_die(line, flush):
    print(line, flush=flush)
    signal.raise_signal(signal.SIGKILL)

runpy.run_path(sys.argv.pop(1), {"print": print_and_die}, "__main__")
"""


def test_a_run_that_is_killed_resumes_in_a_new_process_and_ends_in_a_typed_answer(tmp_path):
    file = tmp_path / "chat.json"

    def run(*wrapper):
        command = [sys.executable, *wrapper, EXAMPLES / "mcp_resume.py", file]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=900, check=False)

    first = run("-c", KILLED_AT_ITS_FIRST_LINE)
    assert first.returncode == -signal.SIGKILL
    assert first.stdout == "stock_count({'item': 'bread'}) -> 4 bread in stock\n"
    before = json.loads(file.read_bytes())["ids"]

    second = run()
    assert second.returncode == 0
    assert second.stdout.splitlines() == [
        f"Resuming behind {len(before)} tokens.",
        "order_place({'item': 'bread', 'quantity': 6}) -> Ordered 6 bread.",
        "Report(item='bread', in_stock_before=4, ordered=6)",
    ]
    assert json.loads(file.read_bytes())["ids"][: len(before)] == before


def test_eight_conversations_that_take_turns_keep_the_hit_rate_that_each_has_alone(
    granite_model, granite_tokenizer
):
    def hit_rates(cities):
        local = MaskedModel(granite_model, granite_tokenizer, max_tokens=4)
        chats = {city: [SystemMessage(f"{city} is where you work as a guide. Be brief.")] for city in cities}
        for question in ("Name a sight.", "Name a dish.", "Name a street."):
            for chat in chats.values():
                chat.append(HumanMessage(question))
                chat.append(local.invoke(chat))
        return [hit_rate([reply.usage_metadata for reply in chat[2::2]]) for chat in chats.values()]

    def hit_rate(usages):
        reused = sum(usage["input_token_details"]["cache_read"] for usage in usages)
        return reused / sum(usage["input_tokens"] for usage in usages)

    together, alone = hit_rates(CITIES), [hit_rates([city])[0] for city in CITIES]
    print(f"together {together}\nalone {alone}")
    assert all(shared >= 0.9 * own > 0.4 for shared, own in zip(together, alone, strict=True))


def test_a_tool_that_arrives_later_is_called_with_no_help_from_the_mask(granite_model, granite_tokenizer):
    def stock_count(item: str):
        """Count how many of an item are in stock."""

    def get_weather(city: str):
        """Get the weather in a city."""

    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello!"}]
    chat = md.Conversation(granite_model, md.compile([stock_count], granite_tokenizer), messages=history)
    chat.add_tools([get_weather])
    chat.user("What is the weather in Oslo?")
    (call,) = chat.step(md.auto(max_calls=1), max_new_tokens=40).calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Oslo"})


def test_the_langchain_example(granite_model, granite_tokenizer):
    result = runpy.run_path(str(EXAMPLES / "langchain_agent.py"))["main"](granite_model, granite_tokenizer)
    assert result["messages"][1].tool_calls[0]["args"] == {"city": "Paris"}
    assert result["structured_response"].model_dump() == {"city": "Paris", "sky": "rainy"}
