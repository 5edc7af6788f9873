"""A model that was trained on tools finds one among hundreds that its prompt does not show."""

import json

import pytest

import maskdecode as md
from maskdecode.agent import ToolSearch

# A model this small seldom searches unasked. Its query, and all that follows the search, are its own.
SEARCH_FIRST = md.Policy(
    {"search": md.specified("search_tools"), "work": md.auto()}, [("search", "success", "work")]
)


def test_granite_finds_and_calls_a_deferred_tool_and_reads_each_token_once(
    data, granite_model, granite_tokenizer
):
    tools = [
        tool | {"name": f"{path.stem}_{tool['name']}"}
        for path in sorted((data / "mcp").glob("*.json"))
        for tool in json.loads(path.read_bytes())["tools"]
    ]
    assert len(tools) == 677
    search = ToolSearch(tools)
    with pytest.warns(md.MaskdecodeWarning, match="cannot enforce"):
        guide = md.compile(search.tools, granite_tokenizer)
    conversation = md.Conversation(granite_model, guide, policy=SEARCH_FIRST, tool_search=search)
    conversation.user("What is the current time in the timezone Asia/Tokyo?")
    assert len(conversation.ids) < 300

    fed = []  # each token, with all that stood before it
    context = []

    def record(module, args, kwargs, output):
        ids = kwargs["input_ids"][0].tolist()
        start = output.past_key_values.get_seq_length() - len(ids)
        context[start:] = ids
        fed.extend(tuple(context[: end + 1]) for end in range(start, len(context)))

    with granite_model.register_forward_hook(record, with_kwargs=True):
        reply = conversation.run(None, {"time_get_current_time": lambda timezone: "21:47"}, max_new_tokens=60)

    calls = [(event.tool, event.arguments) for event in conversation.events if event.kind == "success"]
    print(calls, reply.text, len(conversation.ids), conversation.stats)
    assert [name for name, _ in calls] == ["search_tools", "time_get_current_time"]
    assert calls[1][1] == {"timezone": "Asia/Tokyo"} and "47" in reply.text

    ids = tuple(conversation.ids)
    kept = [len(each) for each in fed if each == ids[: len(each)]]  # not a draft that was taken back
    assert kept == list(range(1, len(kept) + 1)) and len(kept) >= len(ids) - 1
