"""The agent loop and its examples on a model that was trained on tools."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

from langchain_core.messages import HumanMessage, SystemMessage

from maskdecode.hosts.langchain import MaskedModel

EXAMPLES = Path(__file__).parents[2] / "examples"
CITIES = ["Oslo", "Rome", "Lima", "Cairo", "Tokyo", "Quito", "Paris", "Delhi"]


def test_a_run_that_is_killed_resumes_in_a_new_process_and_ends_in_a_typed_answer(tmp_path):
    file = tmp_path / "chat.json"
    command = [sys.executable, EXAMPLES / "mcp_resume.py", file]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        line = first.stdout.readline()
        first.kill()
    assert line == "stock_count({'item': 'bread'}) -> 4 bread in stock\n"
    before = json.loads(file.read_bytes())["ids"]

    second = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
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


def test_the_langchain_example(granite_model, granite_tokenizer):
    result = runpy.run_path(str(EXAMPLES / "langchain_agent.py"))["main"](granite_model, granite_tokenizer)
    assert result["messages"][1].tool_calls[0]["args"] == {"city": "Paris"}
    assert result["structured_response"].model_dump() == {"city": "Paris", "sky": "rainy"}
