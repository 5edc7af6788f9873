"""A model's chat template, as a function from messages to text."""

from typing import Any

from maskdecode.tokens.readers import transformers
from maskdecode.tokens.readers.contents import tokenizer_name
from maskdecode.tokens.vocabulary import read_vocabulary


class ChatTemplate:
    """A transformers tokenizer is asked each time, so a template that is set after `compile` counts."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = None if transformers.fits(tokenizer) else read_vocabulary(tokenizer)

    @property
    def owner(self) -> str:
        """The tokenizer, as a message names it."""
        return tokenizer_name(self._tokenizer)

    @property
    def source(self) -> str:
        """The Jinja text; of all variants, where there are several. Empty if there is no template."""
        template = (self._vocabulary or self._tokenizer).chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @property
    def eos_token(self) -> str:
        if self._vocabulary:
            return self._vocabulary.named_tokens.get("eos_token", "")
        return self._tokenizer.eos_token or ""

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        """Raises whatever the template does."""
        if self._vocabulary:
            from maskdecode.tokens.jinja import render  # here, since jinja2 is slow to import

            source = options.pop("chat_template", None) or self.source
            return render(source, messages, tools, self._vocabulary.named_tokens | options)
        text: str = self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
        return text
