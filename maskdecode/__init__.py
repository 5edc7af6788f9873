"""Constrained tool calling: keep every tool in the prompt, and mask the logits."""

import importlib
from typing import TYPE_CHECKING, Any

from maskdecode.agent.policy import Policy
from maskdecode.apply import apply_mask
from maskdecode.batch import Batch
from maskdecode.choice import Choice, as_choice, auto, none, required, specified
from maskdecode.errors import (
    BudgetError,
    ChoiceError,
    ContextError,
    LimitError,
    MaskdecodeError,
    MaskdecodeWarning,
    MaskError,
    SchemaError,
    TokenizerError,
    ToolError,
)
from maskdecode.guide import Guide, compile
from maskdecode.matcher import Matcher
from maskdecode.reply import Call, Reply

if TYPE_CHECKING:
    from maskdecode.agent.conversation import Conversation

__all__ = [
    "Batch",
    "BudgetError",
    "Call",
    "Choice",
    "ChoiceError",
    "ContextError",
    "Conversation",
    "Guide",
    "LimitError",
    "MaskError",
    "MaskdecodeError",
    "MaskdecodeWarning",
    "Matcher",
    "Policy",
    "Reply",
    "SchemaError",
    "TokenizerError",
    "ToolError",
    "apply_mask",
    "as_choice",
    "auto",
    "compile",
    "none",
    "required",
    "specified",
]


def __getattr__(name: str) -> Any:
    if name == "Conversation":  # loaded on first use, since it imports torch
        return importlib.import_module("maskdecode.agent.conversation").Conversation
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
