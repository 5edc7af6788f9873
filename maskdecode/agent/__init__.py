"""An agent loop that masks and never removes, in parts that each work alone."""

from maskdecode.agent.hosted import first_difference, routing_key, with_breakpoints
from maskdecode.agent.mcp import mcp_tools
from maskdecode.agent.observations import Variation
from maskdecode.agent.policy import Event, Policy
from maskdecode.agent.tool_search import ToolSearch
from maskdecode.agent.workspace import Plan, Workspace
from maskdecode.models.decoder import Decoder

__all__ = [
    "Decoder",
    "Event",
    "Plan",
    "Policy",
    "ToolSearch",
    "Variation",
    "Workspace",
    "first_difference",
    "mcp_tools",
    "routing_key",
    "with_breakpoints",
]
