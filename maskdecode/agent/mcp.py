"""The tools of an MCP server, through a client of the official SDK. Nothing here imports it."""

import asyncio
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from maskdecode.errors import MaskdecodeError, MaskdecodeWarning, ToolError
from maskdecode.guide import Guide
from maskdecode.prompts.tool_changes import definition_text
from maskdecode.spec.dependencies import require_installed
from maskdecode.spec.tools import Tool, read_tools

TIMEOUT = 120.0  # seconds

_Listing = dict[str, Tool]


async def mcp_tools(client: Any, *, prefix: str = "", timeout: float | None = TIMEOUT) -> list[Tool]:
    """Every page of a connected `mcp.Client`'s tools, each with a `function` that calls the server.

    `prefix` goes before each name, to keep the tools of several servers apart. A listing or a call fails
    after `timeout` seconds. `arun` follows the changes in the server's list.

        async with Client(server) as client:
            guide = md.compile(await mcp_tools(client), tokenizer)
            reply = await md.Conversation(model, guide).arun("Count the milk.")
    """
    if not hasattr(client, "list_tools"):
        raise ToolError(f"mcp_tools takes a connected mcp.Client, not a {type(client).__name__}.")
    if type(client).__module__.partition(".")[0] == "mcp":
        require_installed("mcp_tools", "mcp", extra="mcp")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise MaskdecodeError(f"timeout is {timeout!r:.60}. Pass seconds above 0, or None for no limit.")
    server = _Server(client, prefix, timeout)
    server.first_listing = await server.listing()
    return list(server.first_listing.values())


class _Server:
    def __init__(self, client: Any, prefix: str, timeout: float | None) -> None:
        self._client, self._prefix, self._timeout = client, prefix, timeout
        self._callers: dict[str, Callable[..., Awaitable[Any]]] = {}
        self.first_listing: _Listing = {}

    async def listing(self) -> _Listing:
        tools = await self._in_time(self._pages(), "list its tools")
        named = (
            replace(each, name=self._prefix + each.name, function=self._caller(each.name)) for each in tools
        )
        return {tool.name: tool for tool in named}

    async def _pages(self) -> tuple[Tool, ...]:
        tools: tuple[Tool, ...] = ()
        cursors: list[str | None] = [None]
        while True:
            page = await self._client.list_tools(cursor=cursors[-1])
            tools = read_tools(page.tools, behind=tools)
            if not page.next_cursor:
                return tools
            if page.next_cursor in cursors:
                raise ToolError(
                    f"The server's pages of tools never end: {page.next_cursor!r:.60} came twice."
                )
            cursors.append(page.next_cursor)

    def _caller(self, name: str) -> Callable[..., Awaitable[Any]]:
        """The same function in each listing."""

        async def call(**arguments: Any) -> Any:
            answer = self._client.call_tool(name, arguments)
            return await self._in_time(answer, "answer this call, which may or may not have taken effect,")

        vars(call)["mcp_server"] = self
        return self._callers.setdefault(name, call)

    async def _in_time(self, work: Awaitable[Any], what: str) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await work
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(f"The MCP server did not {what} within {self._timeout:g} s.") from None


class _Chat(Protocol):
    @property
    def guide(self) -> Guide: ...

    def add_tools(self, tools: Any) -> None: ...

    def remove_tools(self, names: str) -> None: ...


@dataclass
class _Followed:
    listing: _Listing
    takes_new: bool = True  # until the caller is seen to have picked among the server's tools


class ListFollower:
    """Keeps one conversation's tools as their servers list them.

    It asks before each step, since only whoever made the client can hear its notifications.
    """

    def __init__(self) -> None:
        self._followed: dict[_Server, _Followed] = {}

    async def update(self, chat: _Chat) -> None:
        for server in dict.fromkeys(filter(None, map(_server_of, chat.guide.tools))):
            followed = self._followed.setdefault(server, _Followed(server.first_listing))
            try:
                listing = await server.listing()
            except Exception as error:  # the SDK raises whatever its transport does
                _warn(f"An MCP server's tools stay as they were, since it cannot list them: {error!r}")
                continue
            _follow(chat, server, followed, listing)


def _follow(chat: _Chat, server: _Server, followed: _Followed, listing: _Listing) -> None:
    before, masked = followed.listing, chat.guide.engine.program.masked
    held = {
        tool.name: tool
        for tool in chat.guide.tools
        if _server_of(tool) is server and masked.get(tool.name) != "removed"
    }
    followed.listing = listing
    followed.takes_new &= all(
        name in held and held[name].function is before[name].function for name in before
    )
    defers = any(tool.defer_loading for tool in held.values())
    for name in before | listing:
        old, new = before.get(name), listing.get(name)
        if old and new and definition_text(old) == definition_text(new):
            continue
        try:
            if old and name in held:
                if not (new and name in masked):  # the model has not seen a deferred tool's old definition
                    chat.remove_tools(name)
                if new:
                    chat.add_tools([replace(new, function=held[name].function, defer_loading=name in masked)])
            elif new and not old and followed.takes_new and _is_free(name, chat.guide, server):
                chat.add_tools([replace(new, defer_loading=defers)])
        except MaskdecodeError as error:
            _warn(f"The MCP server's change to {name!r} was not taken over: {error}")


def _is_free(name: str, guide: Guide, server: _Server) -> bool:
    """A server does not get to replace a tool that is not its own."""
    return all(tool.name != name or _server_of(tool) is server for tool in guide.tools)


def _server_of(tool: Tool) -> _Server | None:
    server = getattr(tool.function, "mcp_server", None)
    return server if isinstance(server, _Server) else None


def _warn(message: str) -> None:
    warnings.warn(message, MaskdecodeWarning, stacklevel=1)
