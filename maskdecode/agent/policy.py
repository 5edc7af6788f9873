"""Which tools may be called now, as a function of what has happened so far."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, cast

from maskdecode.errors import ChoiceError
from maskdecode.guide import Guide, changed
from maskdecode.spec.choice import (
    Choice,
    ChoiceLike,
    answer,
    as_choice,
    auto,
    none,
    required,
    specified,
    text,
)
from maskdecode.spec.patterns import hint
from maskdecode.spec.reply import Call

Kind = Literal["user", "text", "call", "success", "failure"]

ANY_STATE = "*"
_TURN_EVENTS = ("user", "text")
_TOOL_EVENTS = ("call", "success", "failure")
_CHOICE_MAKERS = (answer, auto, none, required, specified, text)


class _EventPair(NamedTuple):
    kind: Kind
    tool: str | None = None


class Event(_EventPair):
    """The user spoke, the model answered in text or called `tool`, or that call succeeded or failed.

    It unpacks as the pair `(kind, tool)`, and equals that pair. An event of a call also has its `arguments`,
    and a success or failure its `result`. Two events compare those where both have them. Both are plain
    JSON, so they are the same in a loaded conversation.

    >>> kind, tool = event = Event("success", "read", arguments={"path": "a.txt"}, result="Hello.")
    >>> event == ("success", "read"), event == Event("success", "read", arguments={"path": "b.txt"})
    (True, False)
    """

    arguments: dict[str, Any] | None = None
    result: Any = None

    def __new__(
        cls,
        kind: Kind,
        tool: str | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        result: Any = None,
    ) -> Self:
        event = super().__new__(cls, kind, tool)
        event.arguments, event.result = arguments, result
        return event

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Event):
            return super().__eq__(other)
        mine, theirs = self._details(), other._details()
        shared = mine.keys() & theirs.keys()
        return super().__eq__(other) and all(mine[name] == theirs[name] for name in shared)

    def __ne__(self, other: object) -> bool:
        return not self == other  # a tuple has its own, which would not ask `__eq__`

    __hash__ = _EventPair.__hash__

    def __repr__(self) -> str:
        shown = [repr(part) for part in self if part is not None]
        shown += [f"{name}={value!r}" for name, value in self._details().items()]
        return f"Event({', '.join(shown)})"

    def _details(self) -> dict[str, Any]:
        details = {"arguments": self.arguments, "result": self.result}
        return {name: value for name, value in details.items() if value is not None}


def reply_events(calls: Sequence[Call], *, is_text: bool = True) -> list[Event]:
    if calls:
        return [Event("call", call.name, arguments=deepcopy(call.arguments)) for call in calls]
    return [Event("text")] if is_text else []


def result_event(call: Call, result: Any, *, failed: bool | None) -> Event:
    arguments = deepcopy(call.arguments)
    return Event("failure" if failed else "success", call.name, arguments=arguments, result=result)


Chooser = Callable[[Sequence[Event]], ChoiceLike]
"""From all the events so far to a choice. A `Policy` is one, and so is a plain function."""


@dataclass(frozen=True)
class _Transition:
    source: str
    kind: str
    pattern: str  # empty: any tool
    target: str

    def fires(self, state: str, event: Event) -> bool:
        if self.kind != event.kind or self.source not in (state, ANY_STATE):
            return False
        expression = ".*".join(map(re.escape, (self.pattern or "*").split("*")))
        return re.fullmatch(expression, event.tool or "", re.DOTALL) is not None

    @property
    def trigger(self) -> str:
        return f"{self.kind} {self.pattern}".strip()


class Policy:
    """A state machine whose states are choices, or functions from the events so far to a choice.

    A transition is `(source, trigger, target)`. The source `"*"` is any state. A trigger is `"user"` or
    `"text"`, or `"call"`, `"success"` or `"failure"` with an optional tool name or pattern after it. The
    first transition that fits an event fires; if none does, the state stays. `start` defaults to the first
    state. A policy keeps no state of its own, so any number of conversations can share one.
    """

    def __init__(
        self,
        states: Mapping[str, ChoiceLike | Chooser],
        transitions: Iterable[Sequence[str]] = (),
        start: str | None = None,
    ) -> None:
        if not isinstance(states, Mapping) or not states:
            raise ChoiceError("A policy needs states: pass a dict such as {'free': md.auto()}.")
        if not isinstance(transitions, Iterable):
            raise ChoiceError(f"transitions is a list of (source, trigger, target), not {transitions!r}.")
        self._states = {name: _read_state(name, state) for name, state in states.items()}
        self._start = self._known(next(iter(states)) if start is None else start)
        self._transitions = [self._read_transition(entry) for entry in transitions]

    def __call__(self, events: Sequence[Event]) -> Choice:
        name = self.state(events)
        state = self._states[name]
        if isinstance(state, Choice):
            return state
        try:
            return _computed(state, events)
        except ChoiceError as error:
            raise ChoiceError(f"In the policy's state {name!r}: {error}") from error

    def state(self, events: Sequence[Event]) -> str:
        """The name of the state that these events lead to.

        print(policy.state(conversation.events))
        """
        state = self._start
        for event in events:
            state = self._after(state, event)
        return state

    def bind(self, guide: Guide) -> Self:
        """Check the policy against a catalog: every tool exists, and every state can be reached.

        A state that is a function is not called, and is taken to allow anything.

        policy = md.Policy({"look": md.specified("read_*")}).bind(guide)
        """
        guide = changed(guide, (), masked={})  # a deferred tool may be loaded by the time that it is needed
        choices = {
            name: state if isinstance(state, Choice) else auto() for name, state in self._states.items()
        }
        allowed = {name: _allowed(guide, choice, f"state {name!r}") for name, choice in choices.items()}
        for transition in self._transitions:
            if transition.pattern:
                _allowed(guide, specified(transition.pattern), f"trigger {transition.trigger!r}")
        reached = self._reachable(choices, allowed)
        if stranded := [name for name in self._states if name not in reached]:
            raise ChoiceError(
                f"The policy can never reach {', '.join(map(repr, stranded))} from {self._start!r}. Add a "
                "transition that leads there, and check that its source state allows the reply it waits for "
                "and that no earlier transition takes the same event."
            )
        return self

    def mermaid(self) -> str:
        """The machine as a Mermaid state diagram.

        Path("policy.mmd").write_text(policy.mermaid())
        """
        nodes = {name: f"s{index}" for index, name in enumerate(self._states)}
        lines = ["stateDiagram-v2"]
        for name, state in self._states.items():
            lines.append(f'state "{_label(name)}" as {nodes[name]}')
            lines.append(f"{nodes[name]} : {_label(_describe(state))}")
        lines.append(f"[*] --> {nodes[self._start]}")
        for transition in self._transitions:
            sources = nodes if transition.source == ANY_STATE else [transition.source]
            lines += [
                f"{nodes[source]} --> {nodes[transition.target]} : {_label(transition.trigger)}"
                for source in sources
            ]
        return "\n    ".join(lines)

    def _after(self, state: str, event: Event) -> str:
        return next((each.target for each in self._transitions if each.fires(state, event)), state)

    def _reachable(self, choices: Mapping[str, Choice], allowed: Mapping[str, Sequence[str]]) -> set[str]:
        """A result arrives after its call has moved the machine on, so it may be of any callable tool."""
        reached = {self._start}
        while True:
            called = {tool for state in reached for tool in allowed[state]}
            found = set(reached)
            for state in reached:
                events = [Event("user")]
                if choices[state].mode in ("auto", "none"):
                    events.append(Event("text"))
                events += [Event("call", tool) for tool in allowed[state]]
                events += [Event("success", tool) for tool in called]
                events += [Event("failure", tool) for tool in called]
                found.update(self._after(state, event) for event in events)
            if found == reached:
                return reached
            reached = found

    def _read_transition(self, entry: Sequence[str]) -> _Transition:
        match entry:
            case [str(source), str(trigger), str(target)]:
                kind, _, pattern = trigger.strip().partition(" ")
            case _:
                raise ChoiceError(
                    f"A transition is (source, trigger, target), like ('*', 'user', 'free'), not {entry!r}."
                )
        if kind not in _TOOL_EVENTS and (kind not in _TURN_EVENTS or pattern):
            raise ChoiceError(
                f"Unknown trigger {trigger!r}: use 'user' or 'text', or 'call', 'success' or 'failure' "
                "with an optional tool pattern, as in 'success read_*'."
            )
        if source != ANY_STATE:
            self._known(source)
        return _Transition(source, kind, pattern.strip(), self._known(target))

    def _known(self, name: str) -> str:
        if not isinstance(name, str) or name not in self._states:
            advice = hint(name, map(str, self._states)) or f" It has {list(self._states)}."
            raise ChoiceError(f"The policy has no state {name!r}.{advice}")
        return name


def bind_policy(policy: Chooser | None, guide: Guide) -> Callable[[Sequence[Event]], Choice]:
    """A `Policy`, a plain function or None (always auto) as a function that returns a `Choice`.

    Under a policy a turn has one call unless its choice gives `max_calls`: a second one would be judged by
    events that lack the first.
    """
    if policy is None:
        return lambda events: auto()
    if isinstance(policy, Policy):
        policy.bind(guide)
    require_policy(policy)

    def choose(events: Sequence[Event]) -> Choice:
        choice = _computed(policy, events)
        if choice.max_calls is None and choice.mode != "none":
            return replace(choice, max_calls=1)
        return choice

    return choose


def require_policy(policy: Any) -> None:
    if policy is not None and not callable(policy):
        raise ChoiceError(
            f"A policy is a Policy or a function from events to a choice, not a {type(policy).__name__}. "
            "For one fixed choice, pass `lambda events: choice`."
        )


def _computed(function: Chooser, events: Sequence[Event]) -> Choice:
    choice = function(events)
    if choice is None:  # as a tool_choice it would mean auto, and so allow every tool
        raise ChoiceError("The policy function returned None. Return a choice on every path.")
    return as_choice(choice)


def _read_state(name: str, state: Any) -> Choice | Chooser:
    if not isinstance(name, str) or name == ANY_STATE:
        raise ChoiceError(f"{name!r} cannot name a state: use any string but {ANY_STATE!r}.")
    if callable(state) and state not in _CHOICE_MAKERS:  # `md.auto` for `md.auto()` is a slip
        return cast(Chooser, state)
    try:
        return as_choice(state)
    except ChoiceError as error:
        raise ChoiceError(f"In the policy's state {name!r}: {error}") from None


def _allowed(guide: Guide, choice: Choice, where: str) -> Sequence[str]:
    try:
        return guide.allowed(choice)
    except ChoiceError as error:
        raise ChoiceError(f"In the policy's {where}: {error}") from None


def _describe(state: Choice | Chooser) -> str:
    if isinstance(state, Choice):
        return repr(state)
    name = getattr(state, "__name__", "")
    return f"{name if name.isidentifier() else 'function'}(events)"


def _label(text: str) -> str:
    """Whatever Mermaid or its Markdown could read as syntax becomes an entity code."""
    return re.sub(r"[^\w ,.*'()=-]", lambda found: f"#{ord(found[0])};", text)
