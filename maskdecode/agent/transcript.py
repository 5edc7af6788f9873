"""A chat as token ids that are only ever appended to.

Chat templates rewrite earlier turns, so the history is never rendered again. A new message is rendered
after a stand-in exchange, and only what follows that exchange is tokenized.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.spec.tools import Tool
from maskdecode.text.chat import Message, encode_rendered, render

if TYPE_CHECKING:
    from maskdecode.guide import Guide

_QUESTION = {"role": "user", "content": "?"}
_TOOL = Tool("stand_in_tool", "?", {"type": "object", "properties": {}})


class Template:
    """A guide's chat template, cut into the pieces that a transcript appends."""

    def __init__(self, guide: "Guide", system: str | None, options: Mapping[str, Any]) -> None:
        if not isinstance(options, Mapping):
            raise MaskdecodeError(f"template_options is a dict, not a {type(options).__name__}.")
        if taken := options.keys() & {"add_generation_prompt", "continue_final_message"}:
            raise MaskdecodeError(f"A Conversation opens each turn itself: drop {min(taken)}.")
        self._guide, self._codec, self._options = guide, guide.engine.codec, dict(options)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self.ends = guide.eos_token_ids
        spellings = self._codec.vocabulary.spellings
        written = [spellings[token].decode(errors="replace") for token in self.ends if token < len(spellings)]
        self._end = re.compile("|".join(map(re.escape, filter(None, written))))
        # Hermes, for one, keeps a second template for chats with tools. So the stand-in has a tool too.
        self._tools = [_TOOL] if guide.tools else []

        question = [*self._system, _QUESTION]
        closed, opened = self._render(question), self._render(question, add_generation_prompt=True)
        exchange = self._render(_stand_in([]))
        ends = [end for end in self._end.finditer(exchange) if end[0]]
        if not ends or not opened.startswith(closed):
            raise TokenizerError(
                "A Conversation needs a chat template that closes each assistant turn with an end token and "
                "opens one by appending to the text. Check eos_token_ids, or use Decoder with guide.prompt."
            )
        self._gap = exchange[ends[-1].end() :]
        self.header = self._encode(opened.removeprefix(closed))  # opens an assistant turn
        self.end = self._encode(ends[-1][0])
        self.gap = self._encode(self._gap)  # between an end token and the next message
        if _TOOL.name in self._behind_stand_in([_QUESTION]):  # Mistral repeats the tools at each question
            self._tools = []

    def opening(self, messages: Sequence[Message]) -> list[int]:
        """The system prompt, every tool and the first messages. Some templates mix them."""
        tools = [_canonical(tool, self._guide) for tool in sorted(self._guide.tools, key=lambda t: t.name)]
        return encode_rendered(self._codec, self._render([*self._system, *messages], tools))

    def following(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._behind_stand_in(messages))

    def _behind_stand_in(self, messages: Sequence[Message]) -> str:
        exchange = _stand_in([message for message in messages if message["role"] == "tool"])
        turns = len(self._end.findall(self._render(exchange)))
        text = self._end.split(self._render([*exchange, *messages]), maxsplit=turns)[-1]
        return text.removeprefix(self._gap)

    def _render(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        return render(self._codec, messages, tools or self._tools, **self._options | options)

    def _encode(self, text: str) -> list[int]:
        return encode_rendered(self._codec, text, first=False)


@dataclass(frozen=True)
class Transcript:
    """Each change returns a new transcript, so one that fails half-way changes nothing."""

    template: Template
    ids: tuple[int, ...] = ()
    owed: tuple[int, ...] = ()  # what must close the model's last turn before anything follows it
    held: tuple[tuple[int, Message], ...] = ()  # ranked results that wait for the rest of their turn

    def hold(self, rank: int, message: Message) -> Self:
        return dataclasses.replace(self, held=(*self.held, (rank, message)))

    def add(self, *messages: Message) -> Self:
        """Append the held results, by rank, and then `messages`."""
        if self.held and messages:  # some templates refuse a question right behind a result
            return self.add().add(*messages)
        batch = [message for _, message in sorted(self.held, key=lambda entry: entry[0])] or messages
        write = self.template.following if self.ids else self.template.opening
        return self._append(write(batch)) if batch else self

    def open_turn(self) -> Self:
        return self.add()._append(self.template.header)

    def close_turn(self, output: Sequence[int]) -> Self:
        missing_end = [] if output[-1] in self.template.ends else self.template.end
        return dataclasses.replace(self._append(output), owed=(*missing_end, *self.template.gap))

    def _append(self, ids: Sequence[int]) -> Self:
        return dataclasses.replace(self, ids=(*self.ids, *self.owed, *ids), owed=(), held=())


def _stand_in(results: Sequence[Message]) -> list[Message]:
    """A question, and a reply that `results` can follow."""
    calls = [{"id": result["tool_call_id"], "name": result["name"]} for result in results]
    return [_QUESTION, {"role": "assistant", "content": "" if calls else "!", "tool_calls": calls}]


def _canonical(tool: Tool, guide: "Guide") -> Tool:
    """With sorted keys. Properties keep their order only where the mask holds the model to it."""
    ordered = guide.engine.program.settings.key_order == "declared"

    def arranged(value: Any, parent: str = "") -> Any:
        if isinstance(value, dict):
            keys = value if ordered and parent == "properties" else sorted(value)
            return {key: arranged(value[key], key) for key in keys}
        return list(map(arranged, value)) if isinstance(value, list) else value

    return dataclasses.replace(tool, parameters=arranged(tool.parameters))
