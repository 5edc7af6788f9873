"""A small shop as an MCP server over stdio. mcp_agent.py starts it."""

from typing import Annotated

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations
from pydantic import Field

server = MCPServer("shop", log_level="WARNING")
stock = {"apples": 12, "bread": 4, "milk": 0}
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def stock_list() -> str:
    """List the items that the shop sells."""
    return ", ".join(stock)


@server.tool(annotations=READ_ONLY)
def stock_count(item: str) -> str:
    """Count how many of an item are in stock."""
    return f"{stock[item]} {item} in stock"


@server.tool()
def order_place(item: str, quantity: Annotated[int, Field(ge=1, le=50)]) -> str:
    """Order more of an item."""
    stock[item] += quantity
    return f"Ordered {quantity} {item}."


if __name__ == "__main__":
    server.run()
