"""Everything that maskdecode raises or warns of. A message names the cause and the fix."""


class MaskdecodeError(ValueError):
    """The base of every error below."""


class ToolError(MaskdecodeError):
    """A tool definition, or a file of them, is malformed."""


class SchemaError(ToolError):
    """A tool's schema is malformed, or `strict=True` met a keyword that the mask cannot enforce."""


class LimitError(ToolError):
    """A catalog or a schema is past a documented limit."""


class ChoiceError(MaskdecodeError):
    """A choice is malformed, or does not fit the catalog or the prompt."""


class TokenizerError(MaskdecodeError):
    """A tokenizer cannot be read as exact bytes, or lacks something that is needed."""


class MaskError(MaskdecodeError):
    """A buffer, token id or row has the wrong size, type or range."""


class BudgetError(MaskdecodeError):
    """No valid call fits in the tokens that are left."""


class ContextError(MaskdecodeError):
    """The model's context window is full."""


class MaskdecodeWarning(UserWarning):
    """Decoding goes on, but not quite as asked."""
