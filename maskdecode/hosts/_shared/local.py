"""What the agent frameworks share: one masked turn of a local model, from OpenAI-style messages."""

import json
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.agent import Decoder, Event
from maskdecode.agent.attempts import take_turn
from maskdecode.agent.notices import not_run
from maskdecode.agent.observations import as_data
from maskdecode.agent.policy import Chooser, bind_policy, reply_events, require_policy, result_event
from maskdecode.agent.wanted import Attempt
from maskdecode.hosts._shared.definitions import from_definition
from maskdecode.hosts._shared.stops import before_partial_stop, before_stop
from maskdecode.runtime.reports.refusals import steerable_names

CATALOGS = 8
"""Compiled catalogs kept per model. Frameworks send their tools anew with every request."""

CACHE_BYTES = 1 << 30
"""Unless told otherwise, what the KV caches of the conversations that wait for their turn may take."""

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
        self.events += reply_events(reply.calls)

    def result(self, calls: Sequence[md.Call], text: str, *, failed: bool, data: Any = None) -> None:
        """The outcome of one call, or the joint outcome of several. Of `calls`, ids and names are enough."""
        first = calls[0]
        self.messages.append({"role": "tool", "tool_call_id": first.id, "name": first.name, "content": text})
        result = text if data is None else as_data(data)
        for call in calls:
            written = replace(call, arguments=self._arguments.get(call.id, {}))
            self.events.append(result_event(written, result, failed=failed))


@dataclass(frozen=True)
class Ask:
    """One request. `answer_tools` are those through which the framework takes an answer."""

    history: History
    tools: Sequence[Mapping[str, Any]]
    choice: md.Choice
    answer_tools: Collection[str] = ()
    stop: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # those of `Decoder.generate`
    takes_invalid: bool = False  # whether the framework has a place for a call with errors, and never runs it


class Served(NamedTuple):
    reply: md.Reply
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    invalid: Sequence[md.Call] = ()  # the refused calls of the last attempt, if it has no others

    @property
    def details(self) -> dict[str, Any]:
        """What the mask did, as plain JSON for a response's metadata."""

        def of(part: md.Call | md.Reply) -> dict[str, Any]:
            steered = list(map(asdict, part.steered))
            return {"steering": part.steering, "steered": steered, "errors": list(part.errors)}

        calls = {call.id: of(call) | {"cut_short": call.cut_short} for call in self.reply.calls}
        refused = [{"name": call.name, "arguments": call.arguments} | of(call) for call in self.reply.refused]
        return of(self.reply) | {"calls": calls, "refused": refused}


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
        require_policy(policy)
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
            guide, choice, answer_tools = self._catalog(json.dumps(ask.tools)), ask.choice, ask.answer_tools
            answer_tools = [name for name in guide.allowed(choice) if name in answer_tools]
            if ask.tools and self._policy is not None:
                policy = bind_policy(self._policy, guide)(ask.history.events)
                choice = _both(guide, choice, policy, answer_tools)
                answer_tools = [name for name in guide.allowed(choice) if name in answer_tools]
                if not _allows_text(policy):  # then it is the policy that forces the call
                    choice, answer_tools = _steering(guide, choice, answer_tools), []
            messages = list(ask.history.messages)
            self.decoder.require_room_for("".join(message["content"] for message in messages))
            # A prefill would hide whether the model wants to answer.
            prefilled = md.auto() if answer_tools else choice
            prompts = [guide.prompt(messages, prefilled, **self._template_options)]

            def prompt_behind(attempt: Attempt) -> list[int]:
                messages.extend(attempt.to_messages())
                prompts.append(guide.prompt(messages, prefilled, **self._template_options))
                return prompts[-1]

            before = self.decoder.stats
            options = {**self._budget, **ask.options, "answer_tools": answer_tools}
            options["refuses_invalid"] = not ask.takes_invalid
            with closing(
                take_turn(self.decoder, guide, prompts[0], choice, prompt_behind, **options)
            ) as turn:
                reply, invalid = yield from _until(() if choice.answer else ask.stop, turn)
            stats = self.decoder.stats - before
        if invalid:  # the text is all that a framework keeps for the model to read
            reasons = "\n".join(f"{call.name}: {not_run(call)}" for call in invalid)
            added = f"\n\n{reasons}" if reply.text else reasons
            reply, invalid = replace(reply, text=reply.text + added), [] if reply.calls else invalid
            yield [{"content": added}]
        yield Served(reply, sum(map(len, prompts)), stats.reused, stats.forced + stats.sampled, invalid)

    def _compile(self, tools: str) -> md.Guide:
        definitions = list(map(from_definition, json.loads(tools)))
        return md.compile(definitions, self._tokenizer, **self._compile_options)


def _until(
    stop: Sequence[str], progress: Generator[Any, None, None]
) -> Generator[Deltas, None, tuple[md.Reply, list[md.Call]]]:
    """A stop sequence ends prose only: inside a call it is an argument's text. What may begin one waits."""
    sent = waiting = ""
    while isinstance(deltas := next(progress), list):
        settled: Deltas = []
        for delta in deltas:
            if "content" not in delta:
                settled.append(delta)
                continue
            waiting += delta["content"]
            has_stopped = any(sequence in waiting for sequence in stop)
            piece = before_stop(waiting, stop) if has_stopped else before_partial_stop(waiting, stop)
            if piece:
                settled.append({"content": piece})
            sent += piece
            waiting = waiting.removeprefix(piece)
            if has_stopped:
                yield settled
                return md.Reply(text=sent), []
        yield settled
    yield [{"content": waiting}] if waiting else []
    return deltas.reply, deltas.last.refused


def _both(guide: md.Guide, asked: md.Choice, policy: md.Choice, answer_tools: Collection[str]) -> md.Choice:
    """What both choices allow. Where the policy allows text, it allows the framework's ways to answer."""
    permitted = list(guide.allowed(policy))
    if _allows_text(policy):
        permitted += set(answer_tools) & set(guide.allowed(md.auto(exclude=policy.exclude)))
    steered = [name for each in (asked, policy) for name in steerable_names(guide.engine.program, each)]
    if _allows_text(policy) and permitted:
        policy = replace(policy, mode="auto", names=tuple(sorted(set(permitted))))
    try:
        choice = asked & policy
        guide.allowed(choice)
    except md.ChoiceError as error:
        raise md.ChoiceError(
            f"The request asks for {asked} and the policy for {policy}, and no reply is both. "
            "Loosen the tool_choice or the policy."
        ) from error
    # A framework's own choice has no word for steering, so either side may ask for it.
    return _steering(guide, choice, steered)


def _steering(guide: md.Guide, choice: md.Choice, names: Collection[str]) -> md.Choice:
    """`choice`, with these tools steered as well."""
    return replace(choice, steer=tuple(sorted({*steerable_names(guide.engine.program, choice), *names})))


def _allows_text(choice: md.Choice) -> bool:
    return choice.mode in ("auto", "none")
