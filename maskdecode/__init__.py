"""Constrained tool calling: keep every tool in the prompt, and mask the logits."""

import importlib
from typing import TYPE_CHECKING, Any

from maskdecode.agent.policy import Policy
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
from maskdecode.runtime.apply import apply_mask
from maskdecode.runtime.batches.batch import Batch
from maskdecode.runtime.matcher import Matcher
from maskdecode.spec.choice import Choice, answer, as_choice, auto, none, required, specified, text
from maskdecode.spec.reply import Call, Reply
from maskdecode.spec.rules import under
from maskdecode.tokens.vocabulary import Vocabulary

if TYPE_CHECKING:
    from maskdecode.agent.conversation import Conversation
    from maskdecode.models.backends.transformers.speculate import speculate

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
    "Vocabulary",
    "answer",
    "apply_mask",
    "as_choice",
    "auto",
    "compile",
    "none",
    "required",
    "specified",
    "speculate",
    "text",
    "under",
]

if not TYPE_CHECKING:  # or a type checker would take any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "Conversation":  # loaded on first use, since asyncio is slow to import
            return importlib.import_module("maskdecode.agent.conversation").Conversation
        if name == "speculate":  # and so is torch
            return importlib.import_module("maskdecode.models.backends.transformers.speculate").speculate
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
