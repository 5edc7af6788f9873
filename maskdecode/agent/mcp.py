"""The tools of an MCP server, through a client of the official SDK. Nothing here imports it."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from maskdecode.errors import ToolError
from maskdecode.spec.tools import Tool, read_tools


async def mcp_tools(client: Any, *, prefix: str = "") -> list[Tool]:
    """Every page of a connected `mcp.Client`'s tools, each with a `function` that calls the server.

    `prefix` goes before each name, to keep the tools of several servers apart.

        async with Client(server) as client:
            guide = md.compile(await mcp_tools(client), tokenizer)
            reply = await md.Conversation(model, guide).arun("Count the milk.")
    """
    if not hasattr(client, "list_tools"):
        raise ToolError(f"mcp_tools takes a connected mcp.Client, not a {type(client).__name__}.")
    tools: tuple[Tool, ...] = ()
    cursors: list[str | None] = [None]
    while True:
        page = await client.list_tools(cursor=cursors[-1])
        tools = read_tools(page.tools, behind=tools)
        if not page.next_cursor:
            return [
                replace(tool, name=prefix + tool.name, function=_caller(client, tool.name)) for tool in tools
            ]
        if page.next_cursor in cursors:
            raise ToolError(f"The server's pages of tools never end: {page.next_cursor!r:.60} came twice.")
        cursors.append(page.next_cursor)


def _caller(client: Any, name: str) -> Callable[..., Awaitable[Any]]:
    async def call(**arguments: Any) -> Any:
        return await client.call_tool(name, arguments)

    return call
