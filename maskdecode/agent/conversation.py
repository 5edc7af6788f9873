"""A conversation that only ever appends, so that its KV cache is never lost."""

import asyncio
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack, overload

from maskdecode.agent import notices, saved
from maskdecode.agent.attempts import TurnResult, take_turn
from maskdecode.agent.mcp import ListFollower
from maskdecode.agent.observations import Variation, collected
from maskdecode.agent.policy import Chooser, Event, bind_policy
from maskdecode.agent.runner import Handlers, Runner, awaited, not_async, perform
from maskdecode.agent.state import ConversationState
from maskdecode.agent.tool_search import ToolSearch, search_handlers
from maskdecode.agent.wanted import Attempt
from maskdecode.agent.workspace import Plan, Workspace, provided_handlers
from maskdecode.agent.writer import MessageWriter
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning
from maskdecode.guide import Guide, require_guide
from maskdecode.models.decoder import MAX_NEW_TOKENS, Decoder, Stats
from maskdecode.models.options import CacheOptions, SeededOptions, TurnOptions
from maskdecode.models.worker import off_loop
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.results import Message
from maskdecode.prompts.tool_changes import ToolChanges
from maskdecode.spec.checks import require_callback, whole_number
from maskdecode.spec.choice import Choice, ChoiceLike, as_choice
from maskdecode.spec.choice import answer as answer_choice
from maskdecode.spec.reply import AnswerT, Call, Reply

_SEED_STRIDE = 0x9E3779B97F4A7C15
"""Each step has a seed of its own, this far from the last. So the random state is the seed and the step."""
_NOT_SAMPLING = inspect.signature(Decoder.stream).parameters.keys()

Change = Callable[[ConversationState], ConversationState]


class _RunOptions(TurnOptions, total=False):
    approve: Callable[[Call], Any] | None
    max_steps: int
    run_cut_short: bool
    on_call: Callable[[Call, Any], object] | None
    choice: ChoiceLike


class Conversation:
    """Token ids that only grow, a model that sees each of them once, and a policy that sets each choice.

    A method that raises, or is interrupted, leaves the conversation as it was before that message or step.
    `template_options` go to the chat template; `jump_forward` and `sampling` go to the `Decoder`.
    Conversations that are given one `Decoder` in place of the model share its caches and their budget.
    """

    def __init__(
        self,
        model: Any,
        guide: Guide,
        *,
        system: str | None = None,
        messages: Sequence[Any] | None = None,
        policy: Chooser | None = None,
        workspace: Workspace | None = None,
        plan: Plan | None = None,
        tool_search: ToolSearch | None = None,
        variation: Variation | None = None,
        note_tools: bool = False,
        on_text: Callable[[str], object] | None = None,
        template_options: Mapping[str, Any] | None = None,
        jump_forward: bool = True,
        seed: int | None = None,
        **sampling: Unpack[CacheOptions],
    ) -> None:
        require_guide(guide)
        if messages:  # they are replayed below, so a guide that `at` made must not have their changes yet
            guide = guide.at([])
        shared = isinstance(model, Decoder)
        self._decoder: Decoder = (
            model if shared else Decoder(model, guide, jump_forward=jump_forward, **sampling)
        )
        if variation is not None and not isinstance(variation, Variation):
            raise MaskdecodeError(f"Pass variation=maskdecode.agent.Variation(seed), not {variation!r}.")
        changes = ToolChanges(guide.engine.program)
        history = read_messages(changes.replay(messages)) if messages else []
        self._provided = provided_handlers({tool.name for tool in guide.tools}, workspace, plan)
        self._provided |= search_handlers(tool_search, guide, lambda: self.guide)
        self._plan, self._note_tools, self._on_text = plan, note_tools, on_text
        self._sampling = sampling if shared else {}
        self._decoder.require_settings(self._sampling)
        self._seed = None if seed is None else whole_number("seed", seed, least=0)
        system, history = _split_system(system, history)
        self._writer = MessageWriter(self._decoder, system, template_options or {}, workspace)
        self._state = replace(self._writer.begin(guide, history, changes), variation=deepcopy(variation))
        self._lists = ListFollower()
        self._choose = bind_policy(policy, self.guide)
        self._lock = threading.Lock()
        given: dict[str, Any] = {"system": system, "seed": self._seed, "template_options": template_options}
        given |= {"policy": policy, "workspace": workspace, "plan": plan, "tool_search": tool_search}
        self._saved_options = {name: value for name, value in given.items() if value is not None}
        self._saved_options |= {"note_tools": note_tools, "jump_forward": jump_forward, **sampling}
        self._saved_options.pop("cache_bytes", None)  # the memory of this process, not of the next

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any, guide: Guide, **options: Any) -> Self:
        """A saved conversation. `options` are the constructor's: those that are plain data were saved.

        conversation = md.Conversation.load("chat.json", model, guide, policy=policy)
        """
        document = saved.read(path)
        guide = saved.matching_guide(path, document, require_guide(guide))
        conversation = cls(model, guide, **saved.read_options(document, options))
        conversation._state = saved.read_state(document, conversation._state)
        return conversation

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to one JSON file, atomically. Calls may be open.

        conversation.run(task, on_call=lambda call, result: conversation.save("chat.json"))
        """
        saved.write(path, self._state, self._saved_options)

    @property
    def guide(self) -> Guide:
        """The guide that it was made with, as its tools stand now."""
        return self._state.guide

    @property
    def ids(self) -> list[int]:
        """The context so far. What it held at any earlier time is a prefix of it."""
        return list(self._state.transcript.ids)

    @property
    def messages(self) -> list[Message]:
        """The history in OpenAI's shape, as the model read it."""
        system = [] if self._writer.system is None else [{"role": "system", "content": self._writer.system}]
        return deepcopy([*system, *self._state.messages])

    @property
    def events(self) -> tuple[Event, ...]:
        """What the policy is given."""
        return self._state.events

    @property
    def open_calls(self) -> list[Call]:
        """The calls of the latest reply that wait for `observe`."""
        return deepcopy(list(self._state.open_calls))

    @property
    def stats(self) -> Stats:
        return self._decoder.stats

    def user(self, text: str) -> None:
        """Append a user's message.

        conversation.user("How is the weather in Rome?")
        """
        self._change(partial(self._writer.user, text))

    def add_tools(self, tools: Any) -> None:
        """Extend the guide, and announce the tools at the end of the context, behind any open calls' results.

        A name in the list loads a deferred tool, or brings a removed one back.

        conversation.add_tools([get_date])
        """
        tools = list(tools) if isinstance(tools, Iterator) else tools  # a change may be made twice
        self._change(partial(self._writer.add_tools, tools))

    def remove_tools(self, names: str | Iterable[str]) -> None:
        """Mask these tools under every choice, and say so at the end of the context.

        conversation.remove_tools(["get_date"])
        """
        names = list(names) if isinstance(names, Iterator) else names
        self._change(partial(self._writer.remove_tools, names))

    def step(
        self,
        choice: ChoiceLike = None,
        *,
        max_new_tokens: int = MAX_NEW_TOKENS,
        finish: bool = False,
        on_text: Callable[[str], object] | None = None,
        **sampling: Unpack[SeededOptions],
    ) -> Reply:
        """Let the model take one turn, under `choice` or else the policy's.

        If the mask overrules all its calls, it reads why and answers again, at most twice.

        (call,) = conversation.step(md.required(max_calls=1)).calls
        """
        on_text = on_text or self._on_text
        require_callback("on_text", on_text)
        before, choice = self._state, self._choice(choice)
        turn = self._turn(before, choice, max_new_tokens=max_new_tokens, finish=finish, **sampling)
        with closing(turn):
            while isinstance(piece := next(turn), str):
                if piece and on_text:
                    not_async("on_text", on_text(piece))
        return self._end_turn(before, *piece)

    def observe(self, call: Call, result: Any, *, failed: bool = False) -> None:
        """Append the result of an open call. An exception, or an MCP result with `isError`, is a failure.

        conversation.observe(call, {"temperature": 21})
        """
        if not isinstance(call, Call):
            raise MaskdecodeError(f"observe takes one of reply.calls first, not a {type(call).__name__}.")
        self._change(partial(self._writer.result, call, collected(result), failed=failed))

    @overload
    def run(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: type[AnswerT],
        **options: Unpack[_RunOptions],
    ) -> Reply[AnswerT | None]: ...

    @overload
    def run(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: Any = None,
        **options: Unpack[_RunOptions],
    ) -> Reply: ...

    def run(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: Any = None,
        approve: Callable[[Call], Any] | None = None,
        max_steps: int = 10,
        run_cut_short: bool = False,
        on_call: Callable[[Call, Any], object] | None = None,
        choice: ChoiceLike = None,
        **step_options: Unpack[TurnOptions],
    ) -> Reply:
        """Step and run the calls until the model answers, and return that reply with all that was refused.

        A call goes to its tool's own function, or with `handlers` to `handlers[name](**arguments)`, unless
        `approve(call)` returns a reason against it. Whatever goes wrong with one is shown to the model, and
        the run goes on. At `max_steps` it warns and returns the last reply; `task=None` continues from there.

            report = conversation.run("Count the milk.", answer=Report).value
        """
        runner = Runner(handlers, self._provided, approve, run_cut_short)
        typed = _run_options(answer, max_steps, on_call)
        room = self._reply_room(choice, **step_options)
        self._change(partial(self._writer.task, task, notices.answer_schema(typed)))
        refused: list[Call] = []
        for _ in range(max_steps):
            reply = self.step(self._run_choice(choice, typed), **step_options)
            refused += reply.refused
            reply = replace(reply, refused=list(refused))
            if not reply.calls and not self._state.notices:
                return reply
            for call in reply.calls:
                result = runner.result(call, self.guide)
                self._change(partial(self._writer.result, call, result, reply_room=room))
                if on_call:
                    not_async("on_call", on_call(call, result))
        _warn_of_limit(max_steps)
        return reply

    @overload
    async def arun(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: type[AnswerT],
        **options: Unpack[_RunOptions],
    ) -> Reply[AnswerT | None]: ...

    @overload
    async def arun(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: Any = None,
        **options: Unpack[_RunOptions],
    ) -> Reply: ...

    async def arun(
        self,
        task: str | None,
        handlers: Handlers | None = None,
        *,
        answer: Any = None,
        approve: Callable[[Call], Any] | None = None,
        max_steps: int = 10,
        run_cut_short: bool = False,
        on_call: Callable[[Call, Any], object] | None = None,
        choice: ChoiceLike = None,
        **step_options: Unpack[TurnOptions],
    ) -> Reply:
        """`run` for asyncio. Handlers and callbacks may be async, and a turn's calls run together.

        Cancelling drops the turn that is being written, and keeps the results that are in.

            reply = await asyncio.wait_for(conversation.arun("Count the milk."), 60)
        """
        runner = Runner(handlers, self._provided, approve, run_cut_short)
        typed = _run_options(answer, max_steps, on_call)
        room = self._reply_room(choice, **step_options)
        step_options["max_new_tokens"] = room
        await self._change_off_loop(partial(self._writer.task, task, notices.answer_schema(typed)))
        refused: list[Call] = []
        for _ in range(max_steps):
            await self._lists.update(self)
            reply = await self._step_off_loop(self._run_choice(choice, typed), **step_options)
            refused += reply.refused
            reply = replace(reply, refused=list(refused))
            if not reply.calls and not self._state.notices:
                return reply
            await self._run_together(reply.calls, runner, room, on_call)
        _warn_of_limit(max_steps)
        return reply

    # A turn

    def _reply_room(
        self, choice: ChoiceLike, /, max_new_tokens: int = MAX_NEW_TOKENS, on_text: Any = None, **options: Any
    ) -> int:
        """Checks a run's options for its steps, so that a mistake in one does not leave the task appended."""
        self.guide.allowed(as_choice(choice))
        require_callback("on_text", on_text)
        self._decoder.require_settings({key: options[key] for key in options.keys() - _NOT_SAMPLING})
        return whole_number("max_new_tokens", max_new_tokens)

    def _choice(self, given: ChoiceLike) -> Choice:
        if not self.events:
            raise MaskdecodeError("There is nothing to answer yet. Call user(text) first.")
        return self._choose(self.events) if given is None else as_choice(given)

    def _run_choice(self, given: ChoiceLike, typed: Choice | None) -> Choice:
        """A run's answer takes the place of any text."""
        choice = self._choice(given)
        return replace(choice, answer=typed.answer) if typed and choice.mode in ("auto", "none") else choice

    def _turn(
        self, state: ConversationState, choice: Choice, **options: Any
    ) -> Generator[str | tuple[ConversationState, Reply], None, None]:
        """At each token the new text, if any; and last the state behind the turn, with the reply."""
        allowed = tuple(sorted(state.guide.allowed(choice)))
        state = state.with_notices(*self._reminders(state, allowed)).with_notices_written()
        seed = None if self._seed is None else self._seed + state.steps * _SEED_STRIDE
        options = {**self._sampling, "seed": seed, **options}
        transcript = state.transcript.open_turn()

        def prompt_behind(refused: Attempt) -> list[int]:
            nonlocal state, transcript
            state = state.with_attempt(refused, transcript.close_turn(refused.ids))
            transcript = state.transcript.open_turn()
            return list(transcript.ids)

        turn = take_turn(self._decoder, state.guide, list(transcript.ids), choice, prompt_behind, **options)
        with closing(turn):
            while not isinstance(outcome := next(turn), TurnResult):
                yield "".join(delta.get("content", "") for delta in outcome)
        last = outcome.last
        complaint = notices.complaint(last.written, choice, stopped_in_call=last.stopped_in_call)
        said_nothing = last.written.truncated and not last.written.text  # as when it runs out in thinking
        state = state.with_attempt(
            last, transcript.close_turn(last.ids), unfinished=bool(complaint or said_nothing)
        )
        state = replace(state.with_notices(complaint), noted_tools=allowed, steps=state.steps + 1)
        yield state, outcome.reply

    def _reminders(self, state: ConversationState, allowed: tuple[str, ...]) -> Generator[str, None, None]:
        """What goes at the very end of the context, where the model attends most."""
        if self._plan and state.steps and state.steps % self._plan.every == 0:
            yield self._plan.recite()
        everything = tuple(sorted(tool.name for tool in state.guide.engine.program.listed))
        if self._note_tools and allowed != (everything if state.noted_tools is None else state.noted_tools):
            yield notices.tool_note(allowed, len(everything))

    def _end_turn(self, before: ConversationState, after: ConversationState, reply: Reply) -> Reply:
        if not self._adopt(before, after):
            raise MaskdecodeError("The conversation changed during this turn. Run one thing on it at a time.")
        return reply

    async def _step_off_loop(self, choice: Choice, on_text: Any = None, **options: Any) -> Reply:
        on_text = on_text or self._on_text
        require_callback("on_text", on_text)
        before = self._state
        async with aclosing(off_loop(self._turn(before, choice, **options))) as turn:
            while isinstance(piece := await anext(turn), str):
                if piece and on_text:
                    await awaited(on_text(piece))
        return self._end_turn(before, *piece)

    async def _run_together(self, calls: list[Call], runner: Runner, room: int, on_call: Any) -> None:
        """Results are appended in the order of the calls, so that a policy's events are not left to luck."""
        jobs = [await runner.approved(call, self.guide) for call in calls]
        running = [(call, asyncio.create_task(perform(job))) for call, job in zip(calls, jobs, strict=True)]
        try:
            while running:
                call, task = running[0]
                result = await task
                await self._change_off_loop(partial(self._writer.result, call, result, reply_room=room))
                del running[0]
                if on_call:
                    await awaited(on_call(call, result))
        finally:
            finished = [(call, task) for call, task in running if not (task.cancel() or task.cancelled())]
            for call, task in finished:
                self._change(partial(self._writer.result, call, task.result(), reply_room=room))
            await asyncio.gather(*(task for _, task in running), return_exceptions=True)

    # Adopting a change. If another thread's came first, this one is made again on top of it.

    def _adopt(self, before: ConversationState, after: ConversationState) -> bool:
        with self._lock:
            if self._state is before:
                self._state = after
            return self._state is after

    def _change(self, change: Change) -> None:
        while not self._adopt(before := self._state, change(before)):
            pass

    async def _change_off_loop(self, change: Change) -> None:
        while not self._adopt(before := self._state, await asyncio.to_thread(change, before)):
            pass


def _run_options(answer: Any, max_steps: int, on_call: Any) -> Choice | None:
    """Checked before anything is appended. Returns the choice that ends the run."""
    whole_number("max_steps", max_steps)
    require_callback("on_call", on_call)
    return None if answer is None else answer_choice(answer)


def _split_system(system: str | None, messages: list[Message]) -> tuple[str | None, list[Message]]:
    if not messages or messages[0]["role"] != "system":
        return system, messages
    if system not in (None, messages[0]["content"]):
        raise MaskdecodeError("The messages begin with another system prompt: drop that, or system=.")
    return messages[0]["content"], messages[1:]


def _warn_of_limit(max_steps: int) -> None:
    warnings.warn(
        f"The run stopped at max_steps={max_steps} with no answer. Raise it, or continue with run(None).",
        MaskdecodeWarning,
        stacklevel=3,
    )
