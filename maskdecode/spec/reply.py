"""What a model said in one turn."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Call:
    """One tool call. Run it only if `errors` is empty. Calls that differ only in `id` are equal."""

    name: str
    arguments: dict[str, Any]
    id: str = field(compare=False)
    errors: list[str] = field(default_factory=list)
    cut_short: bool = False  # closed early to fit a token budget, so a value may be incomplete
    steering: float | None = None  # the share of the model's probability that the mask removed at the name


@dataclass
class Reply:
    """An assistant turn. If it is `truncated`, `calls` holds those that were complete."""

    text: str = ""
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    truncated: bool = False

    def to_message(self) -> dict[str, Any]:
        """The turn as an OpenAI-style assistant message, which `Guide.prompt` takes back."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    },
                }
                for call in self.calls
            ]
        return message
