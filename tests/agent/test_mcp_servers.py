"""MCP servers that answer in other shapes, never answer, or change their tools."""

import asyncio
import functools
import importlib.metadata
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.agent_models import tool

import maskdecode as md
from maskdecode.agent import ToolSearch, mcp_tools
from maskdecode.agent.observations import as_text, is_failure
from maskdecode.testing import ScriptedModel

IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
NO_IMAGE = "[image content, which cannot be shown]"


def texts(*each):
    return [{"type": "text", "text": text} for text in each]


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": texts("2 rows"), "structuredContent": {"rows": [1, 2]}}, '2 rows\n{"rows": [1, 2]}'),
        ({"content": texts("Ok"), "structured_content": {"id": 7}, "is_error": False}, 'Ok\n{"id": 7}'),
        (
            {"content": texts('{\n"a": 1, "b": 2}'), "structuredContent": {"b": 2, "a": 1}},
            '{\n"a": 1, "b": 2}',
        ),
        ({"content": texts("7"), "structuredContent": {"result": "7"}}, "7"),
        ({"content": texts("1", "2"), "structuredContent": {"result": [1, 2]}}, "1\n2"),
        ({"content": [], "structuredContent": {"result": []}}, '{"result": []}'),
        ({"content": [IMAGE], "structuredContent": {"content": [IMAGE]}}, NO_IMAGE),
        ({"content": [IMAGE]}, NO_IMAGE),
        ({"content": [IMAGE], "isError": None}, NO_IMAGE),
        ({"content": texts("a"), "title": "b"}, '{"content": [{"type": "text", "text": "a"}], "title": "b"}'),
        ({"content": []}, '{"content": []}'),
    ],
)
def test_the_model_reads_all_of_a_result_and_nothing_twice(result, shown):
    assert as_text(result) == shown and not is_failure(result)


class Client:
    """Its tool `change` swaps its list for `later`, and `wait` never answers."""

    def __init__(self, tools, later=()):
        self.tools, self.later = tools, later

    async def list_tools(self, cursor):
        if self.tools is None:
            await asyncio.Event().wait()
        return SimpleNamespace(tools=self.tools, next_cursor=None)

    async def call_tool(self, name, arguments):
        if name == "wait":
            await asyncio.Event().wait()
        self.tools = self.later
        return {"content": texts(name)}


@pytest.fixture
def converse(tiny_tokenizer):
    def run(client, *turns, pick=list, **options):
        async def main():
            guide = md.compile(pick(await mcp_tools(client, **options)), tiny_tokenizer)
            conversation = md.Conversation(ScriptedModel([*turns, "Done."]), guide)
            assert (await conversation.arun("Go.")).text == "Done."
            return conversation

        return asyncio.run(main())

    return run


def test_a_server_that_never_answers_is_a_failure(converse):
    failure = converse(Client([tool("wait")]), {"name": "wait"}, timeout=0.01).events[2]
    assert (
        failure == ("failure", "wait") and "may or may not have taken effect, within 0.01 s" in failure.result
    )
    with pytest.raises(TimeoutError, match="did not list its tools"):
        converse(Client(None), timeout=0.01)
    with pytest.warns(md.MaskdecodeWarning, match="stay as they were"):
        converse(Client([tool("change")], None), {"name": "change"}, timeout=0.01)
    with pytest.raises(md.MaskdecodeError, match="seconds above 0"):
        converse(Client([]), timeout=0)


BEFORE = [tool("change"), tool("gone"), tool("edited")]
AFTER = [tool("change"), tool("edited", n={"type": "integer"}), tool("new")]


def test_a_changed_list_is_followed(converse):
    turns = {"name": "change"}, {"name": "gone"}, {"name": "edited", "arguments": {"n": 1}}, {"name": "new"}
    events = converse(Client(BEFORE, AFTER), *turns).events
    results = [event.result for event in events if event.kind in ("success", "failure")]
    assert results == ["change", "Not run: 'gone' was removed", "edited", "new"]


def wrapped(tools):
    def guarded(function):
        return functools.wraps(function)(lambda **arguments: function(**arguments))

    return [replace(each, function=guarded(each.function)) for each in tools]


@pytest.mark.parametrize(
    ("pick", "allowed"),
    [
        (lambda tools: tools[:2], ("change",)),
        (wrapped, ("change", "edited")),
        (lambda tools: [*tools, tool("new") | {"defer_loading": True}], ("change", "edited")),
        (lambda tools: [tools[0], *ToolSearch(tools[1:]).tools], ("change", "search_tools")),
    ],
)
def test_a_server_gets_no_tool_past_what_the_caller_picked(converse, pick, allowed):
    assert converse(Client(BEFORE, AFTER), {"name": "change"}, pick=pick).guide.allowed(md.auto()) == allowed


def test_the_sdks_own_server_may_add_a_tool_or_hang(converse, tiny_tokenizer):
    mcp = pytest.importorskip("mcp")
    server = pytest.importorskip("mcp.server.mcpserver").MCPServer("late", log_level="CRITICAL")

    def count() -> list[int]:
        return [1, 2]

    @server.tool()
    def more() -> str:
        server.add_tool(count)
        return "added"

    @server.tool()
    async def wait() -> str:
        await asyncio.Event().wait()

    async def main():
        async with mcp.Client(server) as client:
            guide = md.compile(await mcp_tools(client), tiny_tokenizer)
            conversation = md.Conversation(ScriptedModel([{"name": "more"}, {"name": "count"}, "Ok."]), guide)
            await conversation.arun("Go.")
            (waits,) = [each for each in await mcp_tools(client, timeout=1) if each.name == "wait"]
            with pytest.raises(TimeoutError, match="within 1 s"):
                await waits.function()
            return [message["content"] for message in conversation.messages if message["role"] == "tool"]

    assert asyncio.run(main()) == ["added", "1\n2"]


def test_an_sdk_that_is_too_old_is_named(monkeypatch, capsys):
    mcp = pytest.importorskip("mcp")
    from maskdecode.cli import main

    monkeypatch.setattr(importlib.metadata, "version", lambda package: "1.30.0")
    message = "needs mcp 2 or later, and this environment has 1.30.0"
    assert main(["run", "--model", "any", "--mcp", "server", "Go."]) == 2
    assert message in capsys.readouterr().err
    with pytest.raises(ImportError, match=message):
        asyncio.run(mcp_tools(object.__new__(mcp.ClientSession)))
