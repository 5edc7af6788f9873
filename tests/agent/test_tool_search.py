"""Tools that come and go in a conversation, and the search that loads them."""

import asyncio

import pytest
from support.agent_models import tool

import maskdecode as md
from maskdecode.agent import ToolSearch, Workspace
from maskdecode.testing import ScriptedModel


def get_weather(city: str):
    """Tell the temperature and the sky."""
    return "sunny"


def listPullRequests(repository: str):
    """Show what waits for a review on GitHub."""


def send_mail(recipient: str):
    """Send a letter."""
    return "sent"


CATALOG = [get_weather, listPullRequests, send_mail]
WEATHER = {"name": "get_weather", "arguments": {"city": "Oslo"}}
MAIL = {"name": "send_mail", "arguments": {"recipient": "Ann"}}


def searching(query):
    return {"name": "search_tools", "arguments": {"query": query}}


def found(result):
    return [] if isinstance(result, str) else [block["tool_name"] for block in result]


def results(conversation):
    return [message["content"] for message in conversation.messages if message["role"] == "tool"]


@pytest.fixture
def start(tiny_tokenizer):
    def build(*turns, **options):
        search = ToolSearch(CATALOG)
        guide = md.compile(search.tools, tiny_tokenizer)
        return md.Conversation(ScriptedModel(turns), guide, **{"tool_search": search} | options)

    return build


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("temperatures", ["get_weather"]),
        ("pull request", ["listPullRequests"]),
        ("github", ["listPullRequests"]),
        ("recipient", ["send_mail"]),
        ("send_mail", ["send_mail"]),
        ("mail sky", ["send_mail", "get_weather"]),
        ('weather" OR NOT (* ^ \x00 \udc80', ["get_weather"]),
        ("zebra", []),
        ("", []),
    ],
)
def test_a_search_ranks_by_name_description_and_arguments(query, names):
    assert found(ToolSearch(CATALOG).search_tools(query)) == names
    assert found(ToolSearch(CATALOG, limit=1).search_tools(query)) == names[:1]


@pytest.mark.parametrize("query", ["status", "http", "天气"])
def test_a_search_splits_acronyms_and_text_without_spaces(query):
    search = ToolSearch([{"name": "getHTTPStatus", "description": "查询城市的天气"}, {"name": "other"}])
    assert [block["tool_name"] for block in search.search_tools(query)] == ["getHTTPStatus"]


def test_a_conversation_keeps_the_removals_of_its_guide(tiny_tokenizer):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    guide = md.compile([tool("f"), tool("g")], tiny_tokenizer).at([{"role": "system", "content": [removal]}])
    assert md.Conversation(ScriptedModel(["No."]), guide).guide.allowed(md.auto()) == ("g",)


def test_a_tool_is_refused_until_it_is_found_and_no_earlier_token_changes(start, tiny_tokenizer):
    conversation = start(WEATHER, searching("weather"), WEATHER, "Sunny.")
    conversation.user("How is Oslo?")
    opening = conversation.ids
    assert "get_weather" not in tiny_tokenizer.decode(opening)
    reply = asyncio.run(conversation.arun(None))
    assert (reply.text, reply.refused[0].errors) == ("Sunny.", ["'get_weather' is not loaded yet"])
    assert results(conversation)[1:] == ["Loaded: get_weather", "sunny"]
    assert '"name": "get_weather"' in conversation.messages[5]["content"]
    assert conversation.ids[: len(opening)] == opening
    assert conversation.guide.allowed(md.auto()) == ("search_tools", "get_weather")


def test_definitions_are_not_shortened_and_a_policy_may_name_a_deferred_tool(tiny_tokenizer, tmp_path):
    search, workspace = ToolSearch(), Workspace(tmp_path, limit=10)
    deferred = tool("get_weather", city={"type": "string"}) | {"defer_loading": True}
    guide = md.compile([deferred, *search.tools, *workspace.tools], tiny_tokenizer)
    policy = md.Policy(
        {"find": md.specified("search_tools"), "use": md.specified("get_weather"), "end": md.none()},
        [("find", "success", "use"), ("use", "success get_weather", "end")],
    )
    model = ScriptedModel([searching("weather"), WEATHER, "Sunny."])
    conversation = md.Conversation(model, guide, policy=policy, workspace=workspace, tool_search=search)
    assert conversation.run("Go.", {"get_weather": get_weather}).text == "Sunny."
    assert '"city"' in conversation.messages[3]["content"] and results(conversation)[1] == "sunny"


def test_a_removed_tool_is_not_found_or_run_until_the_caller_brings_it_back(start):
    conversation = start(searching("mail"), MAIL, "No.", [WEATHER, MAIL], "Done.")
    conversation.user("Hello.")
    before = conversation.ids
    conversation.remove_tools("send_mail")
    assert conversation.run(None).refused[0].errors == ["'send_mail' was removed"]
    assert conversation.ids[: len(before)] == before and "was removed" in conversation.messages[1]["content"]
    conversation.add_tools(["send_mail", "get_weather"])
    conversation.run("Again.", on_call=lambda call, result: conversation.remove_tools(["send_mail"]))
    assert results(conversation)[-2:] == ["sunny", "LookupError: Not run: 'send_mail' was removed."]


def test_a_history_changes_a_conversations_tools_as_it_does_a_prompts(start):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search_tools"}}
    messages = [
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Hello!"},
        {"type": "additional_tools", "role": "developer", "tools": [tool("ping")]},
        {"role": "system", "content": [removal]},
    ]
    conversation = start({"name": "ping"}, messages=messages)
    assert conversation.events == (("user", None), ("text", None))
    assert conversation.guide.allowed(md.auto()) == ("ping",)
    assert conversation.step().calls[0].name == "ping"


def test_what_was_loaded_added_replaced_and_removed_is_saved(start, tmp_path):
    conversation = start(searching("weather"), "Found.")
    guide = conversation.guide
    conversation.run("Go.")
    conversation.add_tools([tool("ping"), tool("pong") | {"defer_loading": True}])
    conversation.remove_tools(["ping", "send_mail"])
    conversation.add_tools([tool("send_mail", to={"type": "integer"})])
    for _ in range(2):
        conversation.save(path := tmp_path / "chat.json")
        model = ScriptedModel([searching("ping pong"), WEATHER, "Done."])
        loaded = md.Conversation.load(path, model, guide, tool_search=ToolSearch())
        assert (loaded.ids, loaded.guide.tools) == (conversation.ids, conversation.guide.tools)
        assert loaded.guide.allowed(md.auto()) == ("search_tools", "get_weather", "send_mail")
        conversation = loaded
    loaded.run("Go on.")
    assert loaded.guide.allowed(md.auto("p*")) == ("pong",) and results(loaded)[-1] == "sunny"


def test_a_bad_change_leaves_the_conversation_as_it_was(start, tiny_tokenizer):
    conversation = start(searching("x"), searching("x"), "Done.")
    conversation.user("Go.")
    (call,) = conversation.step().calls
    before = conversation.ids, conversation.guide
    references = [{"type": "tool_reference", "tool_name": name} for name in ("get_weather", "nothing")]
    for change, message in [
        (lambda: conversation.observe(call, references), "'nothing' was never declared"),
        (lambda: conversation.add_tools(["get_weather", "nothing"]), "never declared"),
        (lambda: conversation.add_tools([tool("search_tools")]), "both named"),
        (lambda: conversation.remove_tools(["search_tools", "nothing"]), "never declared"),
        (lambda: conversation.remove_tools([get_weather]), "takes the names"),
        (lambda: ToolSearch(limit=0), "limit"),
        (lambda: ToolSearch().search_tools("x"), "has no tools"),
        (lambda: start("", tool_search=True), "Pass tool_search="),
    ]:
        with pytest.raises(md.MaskdecodeError, match=message):
            change()
        assert (conversation.ids, conversation.guide) == before
    assert conversation.run(None, {"search_tools": lambda query: references}).text == "Done."
    assert conversation.events[-2] == ("failure", "search_tools") and conversation.guide is before[1]
    with pytest.raises(md.ToolError, match="needs its tool 'search_tools'"):
        md.Conversation(ScriptedModel([""]), md.compile([], tiny_tokenizer), tool_search=ToolSearch())
