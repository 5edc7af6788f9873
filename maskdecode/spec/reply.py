"""What a model said in one turn."""

import json
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

AnswerT = TypeVar("AnswerT", default=Any)


@dataclass(frozen=True)
class Steered:
    """A place where the mask overruled what the model meant."""

    path: str  # a JSON pointer into the arguments or the answer; "" for the whole
    share: float  # of the model's probability, which the mask removed there
    wanted: str  # the value or key as the model would have written it, up to the token that was masked

    def __str__(self) -> str:
        place = f" at {self.path}" if self.path else ""
        return f"the model wanted {self.wanted!r}{place}, and the mask removed {self.share:.0%}"


@dataclass
class Call:
    """One tool call. Run it only if `errors` is empty. Equality ignores `id` and `steered`."""

    name: str
    arguments: dict[str, Any]
    id: str = field(compare=False)
    errors: list[str] = field(default_factory=list)
    cut_short: bool = False  # closed early to fit a token budget, so a value may be incomplete
    steering: float | None = None  # the share of the model's probability that the mask removed at the name
    steered: list[Steered] = field(default_factory=list, compare=False, kw_only=True)  # in the arguments


@dataclass
class Reply(Generic[AnswerT]):
    """An assistant turn. If it is `truncated`, `calls` holds those that were complete.

    A call in which the mask overruled the model is in `refused` instead, with `errors` that say why.
    """

    text: str = ""
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    truncated: bool = False
    refused: list[Call] = field(default_factory=list, kw_only=True)
    # The answer, if the choice has one and `errors` is empty.
    value: AnswerT = field(default=cast(Any, None), kw_only=True)
    errors: list[str] = field(default_factory=list, kw_only=True)  # of the answer, or a missing call
    # In a turn without calls: the share of the model's probability that would have begun one, but was masked.
    steering: float | None = field(default=None, compare=False, kw_only=True)
    # In the answer, and with the path "" where the model wanted another kind of turn or another tool.
    steered: list[Steered] = field(default_factory=list, compare=False, kw_only=True)

    def to_message(self) -> dict[str, Any]:
        """The turn as an OpenAI-style assistant message, which `Guide.prompt` takes back. It has no
        refused call.

        >>> guide.parse("Noon.").to_message()
        {'role': 'assistant', 'content': 'Noon.'}
        """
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
