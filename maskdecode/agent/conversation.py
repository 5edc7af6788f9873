"""A conversation that only ever appends, so that its KV cache is never lost."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from maskdecode.agent.observations import Variation, as_text
from maskdecode.agent.policy import Chooser, Event, bind_policy
from maskdecode.agent.transcript import Template, Transcript
from maskdecode.agent.workspace import Plan, Workspace
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning, ToolError
from maskdecode.spec.checks import require_callback, whole_number
from maskdecode.spec.choice import as_choice
from maskdecode.spec.reply import Call, Reply

if TYPE_CHECKING:
    from maskdecode.agent.decoder import Stats
    from maskdecode.guide import Guide

Handlers = Mapping[str, Callable[..., Any]]

_CUT_SHORT = "Not run: the call was closed early to fit the token limit. Call again with shorter arguments."
_CUT_OFF = "Your last call was cut off by the token limit and did not run. Call again with shorter arguments."
_NO_RESULT = "The run was stopped before this call had a result. It may or may not have taken effect."


class Conversation:
    """Token ids that only grow, a model that sees each of them once, and a policy that sets each choice.

    A method that raises, or is interrupted, leaves the conversation as it was before that message or step.
    `template_options` go to the chat template; `jump_forward`, `seed` and `sampling` go to the `Decoder`.
    """

    def __init__(
        self,
        model: Any,
        guide: "Guide",
        *,
        system: str | None = None,
        policy: Chooser | None = None,
        workspace: Workspace | None = None,
        plan: Plan | None = None,
        variation: Variation | None = None,
        note_tools: bool = False,
        on_text: Callable[[str], object] | None = None,
        template_options: Mapping[str, Any] | None = None,
        jump_forward: bool = True,
        seed: int | None = None,
        **sampling: Any,
    ) -> None:
        from maskdecode.agent.decoder import Decoder  # here, so that `import maskdecode` needs no torch

        self._decoder = Decoder(model, guide, jump_forward=jump_forward, seed=seed, **sampling)
        if variation is not None and not isinstance(variation, Variation):
            raise MaskdecodeError(f"Pass variation=maskdecode.agent.Variation(seed), not {variation!r}.")
        self._guide = guide
        self._choose = bind_policy(policy, guide)
        self._provided = _provided_handlers(guide, Workspace, workspace) | _provided_handlers(
            guide, Plan, plan
        )
        self._workspace, self._plan, self._variation = workspace, plan, variation
        self._note_tools, self._on_text = note_tools, on_text
        self._transcript = Transcript(Template(guide, system, template_options or {}))
        self._events: list[Event] = []
        self._unanswered: dict[str, tuple[int, Call]] = {}  # by id, with their places in the latest reply
        self._steps = 0
        self._noted: tuple[str, ...] | None = None  # the tools in the latest note
        self._stopped_in_call = False

    @property
    def ids(self) -> list[int]:
        """The context so far. What it held at any earlier time is a prefix of it."""
        return list(self._transcript.ids)

    @property
    def events(self) -> tuple[Event, ...]:
        """What the policy is given."""
        return tuple(self._events)

    @property
    def stats(self) -> "Stats":
        return self._decoder.stats

    def user(self, text: str) -> None:
        if not isinstance(text, str):
            raise MaskdecodeError(f"A user's message is a str, not a {type(text).__name__}.")
        self._commit(self._transcript.add({"role": "user", "content": as_text(text)}))
        self._events.append(Event("user"))
        self._unanswered = {}

    def step(
        self,
        choice: Any = None,
        *,
        max_new_tokens: int = 256,
        finish: bool = False,
        on_text: Callable[[str], object] | None = None,
        **sampling: Any,
    ) -> Reply:
        """Let the model take one turn, under `choice` or else the policy's."""
        if not self._events:
            raise MaskdecodeError("There is nothing to answer yet. Call user(text) first.")
        choice = self._choose(self.events) if choice is None else as_choice(choice)
        allowed = tuple(sorted(self._guide.allowed(choice)))
        transcript = self._transcript
        if reminder := self._reminder(allowed):
            transcript = transcript.add({"role": "user", "content": reminder})
        transcript = transcript.open_turn()
        turn = self._decoder.generate(
            transcript.ids,
            choice,
            max_new_tokens=max_new_tokens,
            finish=finish,
            on_text=on_text or self._on_text,
            **sampling,
        )
        self._transcript = transcript.close_turn(turn.ids)
        self._steps += 1
        self._noted, self._stopped_in_call = allowed, turn.stopped_in_call
        self._unanswered = {call.id: (rank, call) for rank, call in enumerate(turn.reply.calls)}
        self._events += [Event("call", call.name) for call in turn.reply.calls]
        said_nothing = turn.reply.truncated and not turn.reply.text  # as when the tokens run out in thinking
        if not (turn.reply.calls or turn.stopped_in_call or said_nothing):
            self._events.append(Event("text"))
        return turn.reply

    def observe(self, call: Call, result: Any, *, failed: bool = False) -> None:
        """Append the result of a call in the last reply. An exception as the result means that it failed."""
        if not isinstance(call, Call):
            raise MaskdecodeError(f"observe takes one of reply.calls first, not a {type(call).__name__}.")
        if call.id not in self._unanswered:
            raise MaskdecodeError(
                f"This call of {call.name!r} is not waiting for a result. Observe each call of the latest "
                "reply once, before the next step or user message."
            )
        text = as_text(result)
        if self._workspace:
            text = self._workspace.shorten(text)
        if self._variation:
            text = self._variation.lay_out(call.name, text)
        message = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": text}
        # Templates put the results of parallel calls in one turn, so those are written out together.
        transcript = self._transcript.hold(self._unanswered[call.id][0], message)
        self._commit(transcript if len(self._unanswered) > 1 else transcript.add())
        del self._unanswered[call.id]
        failed = failed or isinstance(result, BaseException)
        self._events.append(Event("failure" if failed else "success", call.name))

    def run(
        self,
        task: str | None,
        handlers: Handlers,
        *,
        max_steps: int = 10,
        run_cut_short: bool = False,
        on_call: Callable[[Call, Any], object] | None = None,
        **step_options: Any,
    ) -> Reply:
        """Step and run the calls until the model answers in text, and return that reply.

        `handlers[name](**arguments)` runs a call. Whatever goes wrong with one is shown to the model, and
        the run goes on. At `max_steps` it warns and returns the last reply; `task=None` continues from there.
        """
        whole_number("max_steps", max_steps)
        require_callback("on_call", on_call)
        handlers = self._provided | _checked(handlers)
        for _, call in list(self._unanswered.values()):  # running one again could repeat its effect
            self.observe(call, InterruptedError(_NO_RESULT))
        if task is not None:
            self.user(task)
        for _ in range(max_steps):
            reply = self.step(**step_options)
            for call in reply.calls:
                result = _execute(call, handlers, run_cut_short)
                self.observe(call, result)
                if on_call:
                    on_call(call, result)
            if not reply.calls and not self._stopped_in_call:
                return reply
        warnings.warn(
            f"The run stopped at max_steps={max_steps} with no answer in text. Raise max_steps, or continue "
            "with run(None, handlers).",
            MaskdecodeWarning,
            stacklevel=2,
        )
        return reply

    def _commit(self, transcript: Transcript) -> None:
        self._decoder.require_room(len(transcript.open_turn().ids))
        self._transcript = transcript

    def _reminder(self, allowed: tuple[str, ...]) -> str:
        """What goes at the very end of the context, where the model attends most."""
        notes = [_CUT_OFF] if self._stopped_in_call else []
        if self._plan and self._steps and self._steps % self._plan.every == 0:
            notes.append(self._plan.recite())
        everything = tuple(sorted(tool.name for tool in self._guide.tools))
        if self._note_tools and allowed != (everything if self._noted is None else self._noted):
            notes.append(tool_note(allowed, len(everything)))
        return "\n\n".join(filter(None, notes))


def tool_note(allowed: tuple[str, ...], total: int) -> str:
    if not allowed:
        return "No tool is available now. Answer in text."
    return (
        "Every tool is available now."
        if len(allowed) == total
        else f"Tools available now: {', '.join(allowed)}."
    )


def _execute(call: Call, handlers: Handlers, run_cut_short: bool) -> Any:
    """The handler's result, or the exception that stands for it."""
    if call.errors:
        return ValueError(f"Not run: {'; '.join(call.errors)}")
    if call.cut_short and not run_cut_short:
        return ValueError(_CUT_SHORT)
    if call.name not in handlers:
        return LookupError(f"Not run: {call.name} has no handler.")
    try:
        result = handlers[call.name](**call.arguments)
    except Exception as error:
        return error
    if inspect.iscoroutine(result):
        result.close()
        raise MaskdecodeError(
            f"The handler of {call.name!r} is async, and run is not. Wrap it in a function that waits for "
            "the result, or write the loop with step and observe."
        )
    return result


def _checked(handlers: Handlers) -> dict[str, Callable[..., Any]]:
    if not isinstance(handlers, Mapping) or not all(map(callable, handlers.values())):
        raise MaskdecodeError("handlers maps each tool's name to a function, as in {'add': add}.")
    return dict(handlers)


def _provided_handlers(guide: "Guide", kind: type[Workspace | Plan], part: Any) -> dict[str, Any]:
    if part is None:
        return {}
    option = kind.__name__.lower()
    if not isinstance(part, kind):
        raise MaskdecodeError(f"Pass {option}=maskdecode.agent.{kind.__name__}(folder), not {part!r}.")
    handlers = {function.__name__: function for function in part.tools}
    if missing := handlers.keys() - {tool.name for tool in guide.tools}:
        raise ToolError(
            f"The {option} needs its tool {min(missing)!r} in the catalog. Compile the guide with "
            f"[*tools, *{option}.tools]."
        )
    return handlers
