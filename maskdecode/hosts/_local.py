"""What the agent frameworks share: one masked turn of a local model, from OpenAI-style messages."""

import json
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.agent import Decoder, Event
from maskdecode.agent.observations import as_data
from maskdecode.agent.worker import decode
from maskdecode.hosts._definitions import from_definition

CATALOGS = 8
"""Compiled catalogs kept per model. Frameworks send their tools anew with every request."""

CACHE_BYTES = 1 << 30
"""Unless told otherwise, what the KV caches of the conversations that wait for their turn may take."""

Chooser = Callable[[Sequence[Event]], Any]
"""A `Policy`, or a plain function in its place."""

Deltas = list[dict[str, Any]]
"""What one token settles, as `guide.stream` gives it."""


@dataclass
class History:
    """A framework's history, as messages for the chat template and as events for the policy."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    _arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the id of their call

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
        self._arguments |= {call.id: call.arguments for call in reply.calls}
        calls = [Event("call", call.name, arguments=call.arguments) for call in reply.calls]
        self.events += calls or [Event("text")]

    def result(self, calls: Sequence[md.Call], text: str, *, failed: bool, data: Any = None) -> None:
        """The outcome of one call, or the joint outcome of several. Of `calls`, ids and names are enough."""
        self.messages.append(
            {"role": "tool", "tool_call_id": calls[0].id, "name": calls[0].name, "content": text}
        )
        kind: Any = "failure" if failed else "success"
        result = text if data is None else as_data(data)
        self.events += [
            Event(kind, call.name, arguments=self._arguments.get(call.id, {}), result=result)
            for call in calls
        ]


@dataclass(frozen=True)
class Ask:
    """One request. `answer_tools` are those through which the framework takes an answer."""

    history: History
    tools: Sequence[Mapping[str, Any]]
    choice: md.Choice
    answer_tools: Collection[str] = ()
    stop: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # those of `Decoder.generate`


class Served(NamedTuple):
    reply: md.Reply
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def details(self) -> dict[str, Any]:
        """What the mask did, as plain JSON for a response's metadata."""

        def of(part: md.Call | md.Reply) -> dict[str, Any]:
            steered = list(map(asdict, part.steered))
            return {"steering": part.steering, "steered": steered, "errors": list(part.errors)}

        calls = {call.id: of(call) | {"cut_short": call.cut_short} for call in self.reply.calls}
        return of(self.reply) | {"calls": calls}


def with_format(choice: md.Choice, response_format: Any) -> md.Choice:
    """`response_format` is OpenAI's, or a class. It holds for text, so not where a call is demanded."""
    match response_format:
        case None | {"type": "text"}:
            return choice
        case {"type": "json_schema", "json_schema": {"schema": schema}} | (type() as schema):
            pass
        case {"type": "json_object"}:
            schema = {"type": "object", "additionalProperties": True}
        case _:
            raise md.ChoiceError(
                f"Unknown response_format {response_format!r:.80}. Write "
                '{"type": "json_schema", "json_schema": {"schema": ...}}.'
            )
    return replace(choice, answer=md.answer(schema).answer) if _allows_text(choice) else choice


def decoding_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From settings as hosted models take them, where a temperature turns sampling on, and 0 turns it off."""
    options = {name: value for name, value in settings.items() if value is not None}
    if "max_tokens" in options:
        options["max_new_tokens"] = options.pop("max_tokens")
    if options.get("temperature") == 0:
        del options["temperature"]
        options["do_sample"] = False
    elif options.keys() & {"temperature", "top_p", "top_k"}:
        options.setdefault("do_sample", True)
    return options


class LocalModel:
    """A model and its KV caches, which keep whatever a prompt has in common with an earlier one."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        policy: Chooser | None,
        compile_options: Mapping[str, Any] | None,
        template_options: Mapping[str, Any] | None,
        max_new_tokens: int = 1024,
        finish: bool = False,
        cache_bytes: int = CACHE_BYTES,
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
        plain = md.compile([], tokenizer, **(compile_options or {}))
        self.decoder = Decoder(model, plain, cache_bytes=cache_bytes, **decoder_options)
        self._compile_options = self.decoder.facts.compile_options(plain.eos_token_ids)
        self._compile_options |= compile_options or {}

    def answer(self, ask: Ask) -> Served:
        with closing(self.stream(ask)) as items:
            return next(item for item in items if isinstance(item, Served))

    def stream(self, ask: Ask) -> Generator[Deltas | Served, None, None]:
        """Decodes under both the request's choice and the policy's. Yields at each token; last the outcome.

        It holds the model until then. So hand it to a framework through `worker.in_thread` or `off_loop`.
        """
        with self.decoder.lock:
            yield []  # whoever gave up while waiting needs no prompt
            guide, choice = self._catalog(json.dumps(ask.tools)), ask.choice
            if ask.tools and self._policy is not None:
                if (wanted := self._policy(ask.history.events)) is None:  # which would allow every tool
                    raise md.ChoiceError("The policy function returned None. Return a choice on every path.")
                choice = _both(guide, choice, md.as_choice(wanted), ask.answer_tools)
            self.decoder.require_room_for("".join(message["content"] for message in ask.history.messages))
            prompt = guide.prompt(ask.history.messages, choice, **self._template_options)
            before = self.decoder.stats
            progress = decode(self.decoder, prompt, choice, guide=guide, **{**self._budget, **ask.options})
            with closing(progress):
                reply = yield from _until(() if choice.answer else ask.stop, progress)
            after = self.decoder.stats
        written = after.forced + after.sampled - before.forced - before.sampled
        yield Served(reply, len(prompt), after.reused - before.reused, written)

    def _compile(self, tools: str) -> md.Guide:
        definitions = list(map(from_definition, json.loads(tools)))
        guide = md.compile(definitions, self._tokenizer, **self._compile_options)
        if guide.tools and isinstance(self._policy, md.Policy):
            self._policy.bind(guide)
        return guide


def _until(stop: Sequence[str], progress: Generator[Any, None, None]) -> Generator[Deltas, None, md.Reply]:
    """A stop sequence ends prose only: inside a call it is an argument's text. What may begin one waits."""
    text, sent = "", 0
    while isinstance(deltas := next(progress), list):
        settled: Deltas = []
        for delta in deltas:
            text += delta.get("content", "")
            places = [place for sequence in stop if (place := text.find(sequence, sent)) >= 0]
            end = min(places) if places else _start_of_partial(stop, text, sent)
            settled += [{"content": text[sent:end]}] if end > sent else []
            sent = end
            if places:
                yield settled
                return md.Reply(text=text[:end])
            settled += [] if "content" in delta else [delta]
        yield settled
    yield [{"content": text[sent:]}] if text[sent:] else []
    reply: md.Reply = deltas.reply
    return reply


def _start_of_partial(stop: Sequence[str], text: str, first: int) -> int:
    """Where the end of `text` could be the start of a stop sequence; or else its length."""
    places = range(first, len(text))
    return next((at for at in places if any(sequence.startswith(text[at:]) for sequence in stop)), len(text))


def _both(guide: md.Guide, asked: md.Choice, policy: md.Choice, answer_tools: Collection[str]) -> md.Choice:
    """What both choices allow. Where the policy allows text, it allows the framework's ways to answer."""
    permitted = set(guide.allowed(policy))
    if _allows_text(policy):
        permitted |= set(answer_tools) & set(guide.allowed(md.auto(exclude=policy.exclude)))
    names = [name for name in guide.allowed(asked) if name in permitted]
    if asked.values and policy.values and asked.values != policy.values:
        raise md.ChoiceError("Both the tool_choice and the policy have values. Give them all in the policy.")
    if _allows_text(asked) and _allows_text(policy):
        if asked.answer and policy.answer and asked.answer.schema != policy.answer.schema:
            raise _no_reply(asked, policy)
        choice = replace(md.auto(*names) if names else md.none(), answer=asked.answer or policy.answer)
    elif names:
        choice = md.specified(*names)
    else:
        raise _no_reply(asked, policy)
    return replace(
        choice,
        values=policy.values or asked.values,
        max_calls=_least(asked.max_calls, policy.max_calls),
        max_thinking=_least(asked.max_thinking, policy.max_thinking),
    )


def _no_reply(asked: md.Choice, policy: md.Choice) -> md.ChoiceError:
    return md.ChoiceError(
        f"The request asks for {asked} and the policy for {policy}, and no reply is both. "
        "Loosen the tool_choice or the policy."
    )


def _allows_text(choice: md.Choice) -> bool:
    return choice.mode in ("auto", "none")


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
