"""An agent loop that masks and never removes, in parts that each work alone."""

import importlib
from typing import TYPE_CHECKING, Any

from maskdecode.agent.hosted import first_difference, routing_key, with_breakpoints
from maskdecode.agent.mcp import mcp_tools
from maskdecode.agent.observations import Variation
from maskdecode.agent.policy import Event, Policy
from maskdecode.agent.workspace import Plan, Workspace

if TYPE_CHECKING:
    from maskdecode.agent.decoder import Decoder

__all__ = [
    "Decoder",
    "Event",
    "Plan",
    "Policy",
    "Variation",
    "Workspace",
    "first_difference",
    "mcp_tools",
    "routing_key",
    "with_breakpoints",
]


def __getattr__(name: str) -> Any:
    if name == "Decoder":  # loaded on first use, since it imports torch
        return importlib.import_module("maskdecode.agent.decoder").Decoder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
