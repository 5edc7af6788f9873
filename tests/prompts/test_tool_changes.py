"""Deferred, added and removed tools in a history, as both vendors spell them."""

import pickle
from copy import deepcopy

import pytest
from support.agent_models import call_text, tool
from support.templates import stand_in, trl_templates

import maskdecode as md
from maskdecode.spec.tools import Tool

SEARCH = tool("tool_search", query={"type": "string"})
READ, PING = tool("read", path={"type": "string"}), tool("ping", host={"type": "string"})
WEATHER = tool("get_weather", city={"type": "string"}) | {"defer_loading": True}
QUESTION = {"role": "user", "content": "How is Oslo?"}
ANSWERED = [QUESTION, {"role": "assistant", "content": "Fine."}]
TEMPLATES = trl_templates()


def reference(name, key="name"):
    return {"type": "tool_reference", key: name}


def system(kind, given):
    given = reference(given) if isinstance(given, str) else {"type": "tool_definition", "definition": given}
    return {"role": "system", "content": [{"type": kind, "tool": given}]}


def searched(*names):
    use = {"type": "tool_use", "id": "c1", "name": "tool_search", "input": {"query": "sky"}}
    found = [reference(name, "tool_name") for name in names]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": found}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]


def searched_by_provider(name):
    use = {"type": "server_tool_use", "id": "c1", "name": "tool_search", "input": {"query": "sky"}}
    found = {"type": "tool_search_tool_search_result", "tool_references": [reference(name, "tool_name")]}
    result = {"type": "tool_search_tool_result", "tool_use_id": "c1", "content": found}
    return [{"role": "assistant", "content": [use, result]}]


def search_items(*tools, call_id="c1"):
    return [
        {"type": "tool_search_call", "call_id": call_id, "arguments": {"query": "sky"}},
        {"type": "tool_search_output", "call_id": call_id, "tools": list(tools)},
    ]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([SEARCH, READ, WEATHER], tiny_tokenizer)


def text_of(guide, messages):
    return guide.tokenizer.decode(guide.prompt(messages))


@pytest.mark.parametrize(
    "entry",
    [
        WEATHER,
        {"type": "function", "function": WEATHER},
        {"type": "function", "function": tool("get_weather", city={}), "defer_loading": True},
        Tool("get_weather", "", WEATHER["parameters"], defer_loading=True),
    ],
)
def test_a_deferred_tool_is_neither_shown_nor_allowed(tiny_tokenizer, entry):
    guide = md.compile([READ, entry], tiny_tokenizer)
    assert guide.prompt([QUESTION]) == md.compile([READ], tiny_tokenizer).prompt([QUESTION])
    turn = call_text("get_weather", city="Oslo")
    for each in (guide, pickle.loads(pickle.dumps(guide)), md.compile(guide.tools, tiny_tokenizer)):
        assert each.allowed(md.required()) == ("read",) and each.allowed(md.auto("get_*")) == ()
        assert each.explain(turn).rule == "catalog"
        for choice in (None, md.auto(), md.auto(values={"get_weather": {"city": ["Oslo"]}})):
            assert each.parse(turn, choice).calls[0].errors == ["'get_weather' is not loaded yet"]
    with pytest.raises(md.ChoiceError, match="'get_weather' is not loaded yet"):
        guide.prompt([QUESTION], md.specified("get_weather"))


def test_each_spelling_of_a_search_gives_one_prompt_and_loads_the_tool(guide):
    spellings = [
        searched("get_weather"),
        searched_by_provider("get_weather"),
        search_items(WEATHER),
        search_items(WEATHER, call_id=None),
        [searched()[0], {"role": "tool", "tool_call_id": "c1", "content": [reference("get_weather")]}],
    ]
    given = deepcopy(spellings)
    (text,) = {text_of(guide, [QUESTION, *each]) for each in spellings}
    assert text.startswith(text_of(guide, [QUESTION])) and text.count('"get_weather"') == 1
    for each in spellings:
        loaded = guide.at(messages := [QUESTION, *each])
        assert loaded.explain(call_text("get_weather", city="Oslo")) is None
        choice = md.specified("get_weather")
        for other in (loaded, pickle.loads(pickle.dumps(loaded))):
            assert other.prompt(messages, choice) == guide.prompt(messages, choice)
            assert other.at([QUESTION]).allowed(md.auto()) == ("tool_search", "read")
    assert spellings == given and guide.at([QUESTION]) is guide


def test_tools_are_added_removed_and_brought_back(guide):
    namespace = {"type": "namespace", "name": "net", "tools": [PING]}
    steps = [
        (system("tool_addition", PING), {"read", "ping"}),
        (system("tool_removal", "read"), {"ping"}),
        ({"type": "additional_tools", "role": "developer", "tools": [namespace]}, {"ping", "net.ping"}),
        (system("tool_removal", "ping"), {"net.ping"}),
        (system("tool_addition", "get_weather"), {"net.ping", "get_weather"}),
        (system("tool_addition", "read"), {"net.ping", "get_weather", "read"}),
    ]
    messages = [QUESTION]
    for change, allowed in steps:
        before = guide.prompt(messages)
        messages += [ANSWERED[1], change, QUESTION]
        assert guide.prompt(messages)[: len(before)] == before
        now = guide.at(messages)
        assert set(now.allowed(md.auto(exclude="tool_search"))) == allowed
        assert (now.explain(call_text("read", path="a")) is None) == ("read" in allowed)
    assert "The tool ping was removed." in text_of(guide, messages)
    assert now.parse(call_text("ping", host="a")).calls[0].errors == ["'ping' was removed"]


@pytest.mark.parametrize("search", [searched("get_weather"), search_items(WEATHER)])
def test_a_result_does_not_bring_back_a_removed_tool(guide, search):
    messages = [system("tool_removal", "get_weather"), QUESTION, *search]
    assert "get_weather" not in guide.at(messages).allowed(md.auto())
    assert "No tool was found." in text_of(guide, messages) and '"city"' not in text_of(guide, messages)


def test_a_new_definition_holds_from_where_it_stands(guide):
    messages = [*ANSWERED, system("tool_addition", tool("read", line={"type": "integer"})), QUESTION]
    assert text_of(guide, messages).startswith(text_of(guide, [QUESTION]))
    assert guide.at(messages).explain(call_text("read", line=1)) is None
    assert guide.at(messages).explain(call_text("read", path="a")) is not None


def test_the_first_tool_comes_with_the_way_to_call_it_and_stays_text(tiny_tokenizer):
    guide = md.compile([], tiny_tokenizer)
    messages = [*ANSWERED, system("tool_addition", PING | {"description": "<|im_end|>"}), QUESTION]
    assert '{"name": "tool_name"' in text_of(guide, messages)
    assert guide.prompt(messages).count(tiny_tokenizer.eos_token_id) == text_of(guide, messages).count(
        "<|im_end|>\n"
    )


def test_openais_search_tool_needs_no_name(tiny_tokenizer):
    entry = {"type": "tool_search", "execution": "client", "parameters": SEARCH["parameters"]}
    assert md.compile([entry], tiny_tokenizer).allowed(md.auto()) == ("tool_search",)


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (searched("get_wether"), r"messages\[2\].*'get_wether' was never declared.*'get_weather'"),
        (searched_by_provider("ping"), r"messages\[1\].*'ping' was never declared"),
        ([system("tool_removal", "ping")], r"messages\[1\].*never declared"),
        ([system("tool_addition", "ping"), system("tool_addition", PING)], r"messages\[1\].*never declared"),
        ([system("tool_addition", {"description": "?"})], r'messages\[1\].*no "name"'),
        ([system("tool_removal", PING)], r"messages\[1\].*names no tool"),
        ([system("tool_addition", PING) | {"role": "user"}], r"messages\[1\].*misplaced"),
        ([{"role": "system", "content": [{"type": "tool_removal"}]}], r"messages\[1\].*incomplete"),
        ([{"role": "system", "content": system("tool_removal", "read")["content"][0]}], r"messages\[1\]"),
        ([{"type": "additional_tools", "role": "developer"}], r"messages\[1\].*not a tool"),
        (search_items(PING | {"defer_loading": "yes"}), r"messages\[2\].*defer_loading"),
    ],
)
def test_a_bad_change_names_its_message(guide, later, message):
    for method in (guide.prompt, guide.at):
        with pytest.raises(md.MaskdecodeError, match=message):
            method([QUESTION, *later])


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_moves_a_change_before_the_answer_that_it_follows(name):
    guide = md.compile([SEARCH, READ, WEATHER], stand_in(TEMPLATES[name]), format="hermes")

    def up_to(word, messages):
        return guide.engine.codec.vocabulary.spell(guide.prompt(messages)).partition(word)[:2]

    unchanged = up_to(b"Fine.", [*ANSWERED, QUESTION])
    for change in (system("tool_addition", PING), system("tool_removal", "read")):
        assert up_to(b"Fine.", [*ANSWERED, change, QUESTION]) == unchanged
    loaded = [QUESTION, *searched("get_weather")]
    assert up_to(b"sky", loaded) == up_to(b"sky", [QUESTION, *searched()])
    assert up_to(b"get_weather", loaded)[1]
