"""A chat as token ids that are only ever appended to.

Chat templates rewrite earlier turns, so the history is never rendered again. New messages are rendered
behind a stand-in for what came last, and only what follows that stand-in is tokenized.
"""

import dataclasses
import os.path
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.parser.turns import first_index
from maskdecode.prompts.chat import encode_rendered, render, traits_of
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.results import Message, missing_result
from maskdecode.spec.tools import Tool
from maskdecode.templates.prober import ASKED, QUESTION, TEXT, TOOL, Manner, said

if TYPE_CHECKING:
    from maskdecode.guide import Guide

Last = Literal["", "user", "tool", "assistant", "ended"]
"""What the ids end in: nothing, a message, a result, or the model's turn without or with its end token."""

_MARK = TEXT  # the last text of a stand-in
_TOOL = Tool(TOOL, "?", {"type": "object", "properties": {}})
_ANSWER = said("assistant", _MARK)
_, _RESULT = Manner().exchange([(TOOL, {})])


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
        # Hermes, for one, keeps a second template for chats with tools. So the stand-in has a tool too.
        self._tools, self._trailer = [_TOOL] if self._codec.program.listed else [], ""
        if TOOL in self._behind([ASKED, _ANSWER, ASKED]):  # Mistral moves them to each question
            self._tools = []
        self._traits = traits_of(self._codec, bool(self._tools), options)

        # Phi-3 ends a chat with a token that it leaves out if anything follows.
        self._trailer, header = self._ending(_stand_in("user"))
        self._headers = {"user": header, "tool": self._ending(_stand_in("tool"))[1]}

        # What closes a chat's last turn, if it is text and if it is calls
        self._last_answer = self._behind([ASKED, _ANSWER])
        endings = self._last_answer, self._behind(_calls([_RESULT]))
        self._last_closers = [text.removeprefix(self._within_turn(text)) for text in endings]
        before_user, before_result = self._behind_turn([ASKED]), self._behind_turn([_RESULT])
        if not before_user.partition(QUESTION)[0].strip():
            raise TokenizerError(
                "A Conversation needs a chat template that closes each assistant turn with an end token or "
                "opens the next message with a marker. Use Decoder with guide.prompt."
            )
        first_tokens = {tuple(self._encode(text)[:1]) for text in (before_user, before_result)}
        # If not, the end token depends on what follows, which the model could only guess.
        self.has_one_end = len(first_tokens) == 1 and min(first_tokens)[0] in self.ends
        self._closer = self._closer_in(before_user)

    def opening(self, messages: Sequence[Message]) -> list[int]:
        """The system prompt, the listed tools and the first messages. Some templates mix them."""
        tools = list(map(_canonical, sorted(self._codec.program.listed, key=lambda tool: tool.name)))
        return encode_rendered(self._codec, self._unclosed(self._render(messages, tools), messages[-1]))

    def following(self, ids: Sequence[int], last: Last, messages: Sequence[Message]) -> list[int]:
        if last == "user" or last == "tool":
            text = self._behind_message(last, messages)
        else:
            text = self._behind_turn(messages, _earlier_calls(first_index(self._codec, ids)))
        return self._encode_behind(last, self._unclosed(text, messages[-1]))

    def header(self, last: Last) -> list[int]:
        """What opens the model's turn."""
        return self._encode_behind(last, self._headers.get(last, self._closer + self._headers["user"]))

    def with_gaps_filled(self, ids: Sequence[int], results: Mapping[int, Message]) -> list[Message]:
        """`results` by the places of their calls in the turn that `ids` end in."""
        places = range(max(results) + 1)
        calls = self._guide.parse(ids).calls if len(results) < len(places) else []
        spare = {place: missing_result(call.id, call.name) for place, call in enumerate(calls)}
        return [message for place in places if (message := results.get(place) or spare.get(place))]

    def _behind_turn(self, messages: Sequence[Message], earlier: Sequence[Message] = ()) -> str:
        count = next((n for n, message in enumerate(messages) if message["role"] != "tool"), len(messages))
        if count > 1 and self._traits.writes_calls and not self._traits.parallel_calls:
            return self._behind_turn(messages[:1], earlier) + self._behind_message("tool", messages[1:])
        turn = [*earlier, *_calls(messages[:count])] if count else [ASKED, _ANSWER]
        own = self._within_turn(self._behind(turn) if count else self._last_answer)  # a call's id is in it
        text = self._behind([*turn, *messages])
        shared, closing = self._shared(own, text), self._codec.format.closing.strip()
        if closing and closing in own.removeprefix(shared) and closing in text:
            return text.partition(closing)[2]  # Apriel gives calls ids once anything follows them
        return text.removeprefix(shared)

    def _behind_message(self, last: str, messages: Sequence[Message]) -> str:
        if messages[0]["role"] != "tool" and (last == "user" or self._traits.user_after_result):
            earlier, text = self._behind(_stand_in(last)), self._behind([*_stand_in(last), *messages])
            if text.startswith(earlier):
                return text.removeprefix(earlier)
        # The template would refuse these here, or rewrite the end of the last message. So they stand alone.
        return self._behind_turn(messages).removeprefix(self._closer)

    def _unclosed(self, text: str, last: Message) -> str:
        """Less what closes an assistant's message at its end, since that depends on what follows."""
        if last["role"] != "assistant":
            return text
        of_text, of_calls = self._last_closers
        return text.removesuffix(of_calls if "tool_calls" in last else of_text)

    def _ending(self, messages: list[Message]) -> tuple[str, str]:
        """What only a closed chat ends in, and what only an open one does."""
        closed, opened = self._behind(messages), self._behind(messages, add_generation_prompt=True)
        shared = self._shared(closed, opened)
        return closed.removeprefix(shared), opened.removeprefix(shared)

    def _within_turn(self, text: str) -> str:
        """What the model writes itself: up to a token that no turn can hold, or a closer in plain text."""
        vocabulary, boundaries = self._codec.vocabulary, self._codec.layout.boundaries
        found = (m for m in vocabulary.markup_pattern.finditer(text) if vocabulary.markup[m[0]] in boundaries)
        return next((text[: marker.start()] for marker in found), text.removesuffix(self._last_answer))

    def _closer_in(self, before_user: str) -> str:
        """gpt-oss and OLMo close the last turn of a chat with another token than the earlier ones."""
        closer = self._last_closers[0]
        if before_user.startswith(closer) and (closer or not self.has_one_end):
            return closer
        found = re.match(rf"{self._codec.vocabulary.markup_pattern.pattern}\s*", before_user)
        return found[0] if found else ""

    def _shared(self, first: str, second: str) -> str:
        """The start that two texts have in common, not cut inside a markup token."""
        split = self._codec.vocabulary.markup_pattern.split
        units = [
            [unit for n, piece in enumerate(split(text)) for unit in ([piece] if n % 2 else piece)]
            for text in (first, second[: 2 * len(first) + 100])
        ]
        return "".join(os.path.commonprefix(units))  # noqa: RUF071 - these are not paths

    def _behind(self, messages: Sequence[Message], **options: Any) -> str:
        return self._render(messages, **options).partition(_MARK)[2]

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        text = render(
            self._codec, [*self._system, *messages], tools or self._tools, **self._options | options
        )
        return text if options else text.removesuffix(self._trailer)

    def _encode(self, text: str) -> list[int]:
        return encode_rendered(self._codec, text, first=False)

    def _encode_behind(self, last: Last, text: str) -> list[int]:
        """Without the end token that `text` begins with, if the model has written it."""
        ids = self._encode(text)
        return ids[1:] if last == "ended" else ids


@dataclass(frozen=True)
class Transcript:
    """Each change returns a new transcript, so one that fails half-way changes nothing."""

    template: Template
    ids: tuple[int, ...] = ()
    last: Last = ""
    held: tuple[tuple[int, Message], ...] = ()  # results that wait for the rest, by the places of their calls

    def hold(self, rank: int, message: Message) -> Self:
        return dataclasses.replace(self, held=(*self.held, (rank, message)))

    def add(self, *messages: Message) -> Self:
        """Append the held results, by rank, and then `messages`."""
        if self.held and messages:  # some templates refuse a question right behind a result
            return self.add().add(*messages)
        if not (self.held or messages):
            return self
        batch = read_messages(messages or self.template.with_gaps_filled(self.ids, dict(self.held)))
        ids = (
            self.template.following(self.ids, self.last, batch) if self.ids else self.template.opening(batch)
        )
        role = batch[-1]["role"]
        return self._append(ids, role if role in ("tool", "assistant") else "user")

    def open_turn(self) -> Self:
        written = self.add()
        return written._append(self.template.header(written.last), "assistant")

    def close_turn(self, output: Sequence[int]) -> Self:
        if output[-1] not in self.template.ends:
            return self._append(output, "assistant")
        if self.template.has_one_end:
            return self._append(output, "ended")
        return self._append(output[:-1], "assistant")  # the model has not been fed its end token

    def _append(self, ids: Sequence[int], last: Last) -> Self:
        return dataclasses.replace(self, ids=(*self.ids, *ids), last=last, held=())


def _stand_in(last: str) -> list[Message]:
    """A chat that ends in a message of this role."""
    if last == "user":
        return [said("user", _MARK)]
    return [*_calls([_RESULT], "?"), _RESULT | {"content": _MARK}]


def _calls(results: Sequence[Message], last_value: str = _MARK) -> list[Message]:
    """A question, and a turn that `results` can follow."""
    calls = [{"id": result["tool_call_id"], "name": result["name"]} for result in results]
    calls[-1]["arguments"] = {"key": last_value}
    return [ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]


def _earlier_calls(count: int) -> list[Message]:
    """Cohere and Kimi number calls through the whole chat, and a result has the number of its call."""
    results = [_RESULT | {"tool_call_id": f"earlier{n}"} for n in range(count)]
    return [*_calls(results, "?"), results[0], said("assistant", "?")] if count else []


def _canonical(tool: Tool) -> Tool:
    """With sorted keys. Properties keep their order, since a model writes them as it reads them."""

    def arranged(value: Any, is_ordered: bool = False) -> Any:
        if isinstance(value, dict):
            keys = value if is_ordered else sorted(value)
            return {key: arranged(value[key], key == "properties" and not is_ordered) for key in keys}
        return list(map(arranged, value)) if isinstance(value, list) else value

    return dataclasses.replace(tool, parameters=arranged(tool.parameters))
