"""What the agent frameworks share: one masked turn of a local model, from OpenAI-style messages."""

import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.agent import Decoder, Event

CATALOGS = 8
"""Compiled catalogs kept per model. Frameworks send their tools anew with every request."""

Chooser = Callable[[Sequence[Event]], Any]
"""A `Policy`, or a plain function in its place."""


@dataclass
class History:
    """A framework's history, as messages for the chat template and as events for the policy."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def system(self, text: str) -> None:
        if self.messages and self.messages[-1]["role"] == "system":  # most templates take only one
            self.messages[-1]["content"] += f"\n\n{text}"
        else:
            self.messages.append({"role": "system", "content": text})

    def user(self, text: str, *, from_framework: bool = False) -> None:
        self.messages.append({"role": "user", "content": text})
        if not from_framework:
            self.events.append(Event("user"))

    def assistant(self, reply: md.Reply) -> None:
        self.messages.append(reply.to_message())
        self.events += [Event("call", call.name) for call in reply.calls] or [Event("text")]

    def result(self, calls: Sequence[md.Call], text: str, *, failed: bool) -> None:
        """The outcome of one call, or the joint outcome of several."""
        self.messages.append(
            {"role": "tool", "tool_call_id": calls[0].id, "name": calls[0].name, "content": text}
        )
        self.events += [Event("failure" if failed else "success", call.name) for call in calls]


class Answer(NamedTuple):
    reply: md.Reply
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


class LocalModel:
    """A model and its KV cache, which keeps whatever each prompt has in common with the last."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        policy: Chooser | None,
        compile_options: Mapping[str, Any] | None,
        template_options: Mapping[str, Any] | None,
        max_new_tokens: int = 1024,
        finish: bool = False,
        **decoder_options: Any,
    ) -> None:
        if policy is not None and not callable(policy):
            raise md.ChoiceError(
                f"A policy is a Policy or a function from events to a choice, not a {type(policy).__name__}. "
                "For one fixed choice, pass `lambda events: choice`."
            )
        self._budget = {"max_new_tokens": max_new_tokens, "finish": finish}
        self._tokenizer, self._policy = tokenizer, policy
        self._template_options = dict(template_options or {})
        self._catalog = lru_cache(CATALOGS)(self._compile)
        self._lock = threading.Lock()  # concurrent runs take turns at the one cache
        plain = md.compile([], tokenizer, **(compile_options or {}))
        self.decoder = Decoder(model, plain, **decoder_options)
        self._compile_options = {**_fitted(model, plain), **(compile_options or {})}

    def answer(
        self,
        transcript: History,
        tools: Sequence[Mapping[str, Any]],
        choice: md.Choice,
        answer_tools: Collection[str],
        stop: Sequence[str] = (),
        **options: Any,
    ) -> Answer:
        """Decodes under both `choice` and the policy. `options` are those of `Decoder.generate`."""
        with self._lock:
            guide = self._catalog(json.dumps(tools))
            if tools and self._policy is not None:
                if (wanted := self._policy(transcript.events)) is None:  # which would allow every tool
                    raise md.ChoiceError("The policy function returned None. Return a choice on every path.")
                choice = _both(guide, choice, md.as_choice(wanted), answer_tools)
            prompt = guide.prompt(transcript.messages, choice, **self._template_options)
            before = self.decoder.stats
            reply = self._decode(prompt, choice, stop, guide=guide, **self._budget | options)
            after = self.decoder.stats
        written = after.forced + after.sampled - before.forced - before.sampled
        return Answer(reply, len(prompt), after.reused - before.reused, written)

    def _decode(self, prompt: list[int], choice: md.Choice, stop: Sequence[str], **options: Any) -> md.Reply:
        """A stop sequence ends prose only. Inside a call it is an argument's text."""
        pieces: list[str] = []
        chunks = self.decoder.stream(prompt, choice, on_text=pieces.append, **options)
        while True:
            try:
                next(chunks)
            except StopIteration as end:
                reply: md.Reply = end.value.reply
                return reply
            text = "".join(pieces) if stop else ""
            if places := [text.index(sequence) for sequence in stop if sequence in text]:
                return md.Reply(text=text[: min(places)])

    def _compile(self, tools: str) -> md.Guide:
        guide = md.compile(json.loads(tools), self._tokenizer, **self._compile_options)
        if guide.tools and isinstance(self._policy, md.Policy):
            self._policy.bind(guide)
        return guide


def _fitted(model: Any, plain: md.Guide) -> dict[str, Any]:
    """The options for `compile` that the tokenizer alone does not tell."""
    width, own = model.config.get_text_config().vocab_size, model.generation_config.eos_token_id
    ends = [*plain.eos_token_ids, *([own] if isinstance(own, int) else own or ())]
    return {"vocab_size": width, "eos_token_ids": [end for end in ends if 0 <= end < width]}


def _both(guide: md.Guide, asked: md.Choice, policy: md.Choice, answer_tools: Collection[str]) -> md.Choice:
    """What both choices allow. Where the policy allows text, it allows the framework's ways to answer."""
    permitted = set(guide.allowed(policy))
    if _allows_text(policy):
        permitted |= set(answer_tools) & set(guide.allowed(md.auto(exclude=policy.exclude)))
    names = [name for name in guide.allowed(asked) if name in permitted]
    if _allows_text(asked) and _allows_text(policy):
        choice = md.auto(*names) if names else md.none()
    elif names:
        choice = md.specified(*names)
    else:
        raise md.ChoiceError(
            f"The request asks for {asked} and the policy for {policy}, and no reply is both. "
            "Loosen the tool_choice or the policy."
        )
    return replace(
        choice,
        max_calls=_least(asked.max_calls, policy.max_calls),
        max_thinking=_least(asked.max_thinking, policy.max_thinking),
    )


def _allows_text(choice: md.Choice) -> bool:
    return choice.mode in ("auto", "none")


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
