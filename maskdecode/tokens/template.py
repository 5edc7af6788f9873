"""A model's chat template, as a function from messages to text."""

from typing import Any

from maskdecode.tokens.vocabulary import tokenizer_name


class ChatTemplate:
    """It asks the tokenizer each time, so a template that is set after `compile` counts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def owner(self) -> str:
        """The tokenizer, as a message names it."""
        return tokenizer_name(self._tokenizer)

    @property
    def source(self) -> str:
        """The Jinja text; of all variants, where there are several. Empty if there is no template."""
        template = self._tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @property
    def eos_token(self) -> str:
        return self._tokenizer.eos_token or ""

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        """Raises whatever the template does."""
        text: str = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        return text
