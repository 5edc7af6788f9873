"""What a turn may do: the modes, which tools each leaves open, and with what values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, cast, get_args

from maskdecode.errors import ChoiceError
from maskdecode.spec.checks import whole_number
from maskdecode.spec.grammars import bare_text
from maskdecode.spec.patterns import Patterns, hint, intersect, matches, may_leave_any, read_patterns
from maskdecode.spec.per_turn import Answer, Values

Mode = Literal["auto", "required", "specified", "none"]
MODES: tuple[Mode, ...] = get_args(Mode)

MAX_COUNT = 2**30
"""The largest `max_calls` or `max_thinking`: both are counted in 32-bit registers."""

_Schemas = TypeVar("_Schemas", Values, Answer)


@dataclass(frozen=True)
class Choice:
    """Made by `auto`, `required`, `specified`, `none`, `answer` and `text`. No `names` means every tool.

    With an `answer`, the text that the mode allows must be one JSON value. `a & b` allows what both
    choices allow.

    >>> md.auto("read_*", max_calls=3) & md.required(max_calls=1)
    specified('read_*', max_calls=1)
    """

    mode: Mode
    names: Patterns = ()
    exclude: tuple[str, ...] = ()
    max_calls: int | None = None
    max_thinking: int | None = None
    values: Values | None = None
    answer: Answer | None = None
    steer: bool | Patterns = False  # the tools whose nearest legal call stands

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ChoiceError(f"Unknown mode {self.mode!r}.{hint(self.mode, MODES)} Use {_listed(MODES)}.")
        object.__setattr__(self, "names", read_patterns(self.names))
        object.__setattr__(self, "exclude", _excluded(self.exclude))
        object.__setattr__(self, "steer", _steer(self.steer))
        object.__setattr__(self, "max_calls", _count("max_calls", self.max_calls, least=1))
        object.__setattr__(self, "max_thinking", _count("max_thinking", self.max_thinking, least=0))
        object.__setattr__(self, "values", _values(self.values))
        if self.answer is not None:
            object.__setattr__(self, "answer", Answer.of(self.answer))
            if self.mode in ("required", "specified"):
                raise ChoiceError(f"{self.mode}() takes no answer. For calls or an answer, use auto().")
        if self.mode == "specified" and not self.names:
            raise ChoiceError("specified() needs a tool name or pattern. To allow any tool, use required().")
        if self.mode in ("required", "none") and self.names:
            raise ChoiceError(f"{self.mode}() takes no names. For a subset, use specified() or auto().")

    def __and__(self, other: "Choice") -> "Choice":
        if not isinstance(other, Choice):
            return NotImplemented
        return _conjunction(self, other)

    def __repr__(self) -> str:
        name, given = str(self.mode), [*map(repr, self.names)]
        keywords = ("exclude", "max_calls", "max_thinking", "values", "answer")
        options = {key: getattr(self, key) for key in keywords}
        options["steer"] = self.steer or None
        if self.mode == "none" and self.answer:
            name, given = "text" if self.answer.is_bare else "answer", [repr(options.pop("answer"))]
        given += [f"{key}={value!r}" for key, value in options.items() if value is not None and value != ()]
        return f"{name}({', '.join(given)})"


class _Model(Protocol):
    """A `tool_choice` as an SDK's pydantic object."""

    def model_dump(self, *, exclude_none: bool) -> dict[str, Any]: ...


ChoiceLike: TypeAlias = (
    Choice | Literal["auto", "required", "any", "none"] | Mapping[str, Any] | _Model | None
)
"""What `as_choice` reads."""

ValuesLike: TypeAlias = Mapping[str, Mapping[str, Any]]
"""By tool and then by argument: a list of values, a JSON Schema, or `under(folder)`."""


def auto(
    *names: str,
    exclude: Iterable[str] = (),
    max_calls: int | None = None,
    max_thinking: int | None = None,
    values: ValuesLike | None = None,
    answer: Any = None,
    steer: bool | Iterable[str] = False,
) -> Choice:
    """Text, or calls to the named tools (to any tool if none is named). A name may hold `*`.

    `values` narrows arguments for this turn. With `answer`, a value of that schema takes the place of text.
    A call that the mask overrules is refused, unless `steer` is true or names its tool.

    >>> md.auto("page_*", values={"page_click": {"id": ["ok", "cancel"]}}, answer=bool)
    auto('page_*', values={'page_click': {'id': ['ok', 'cancel']}}, answer=bool)
    """
    return Choice(
        "auto", names, _excluded(exclude), max_calls, max_thinking, _values(values), answer, _steer(steer)
    )


def required(
    *,
    exclude: Iterable[str] = (),
    max_calls: int | None = None,
    max_thinking: int | None = None,
    values: ValuesLike | None = None,
    steer: bool | Iterable[str] = False,
) -> Choice:
    """At least one call, to any tool.

    >>> choice = md.required(exclude="shell_*", values={"refund": {"amount": {"maximum": 80}}})
    """
    return Choice(
        "required", (), _excluded(exclude), max_calls, max_thinking, _values(values), steer=_steer(steer)
    )


def specified(
    *names: str,
    exclude: Iterable[str] = (),
    max_calls: int | None = None,
    max_thinking: int | None = None,
    values: ValuesLike | None = None,
    steer: bool | Iterable[str] = False,
) -> Choice:
    """At least one call, to the named tools. A name may hold `*`.

    >>> choice = md.specified("browser_*", max_calls=1)
    """
    return Choice(
        "specified", names, _excluded(exclude), max_calls, max_thinking, _values(values), steer=_steer(steer)
    )


def none(
    *, exclude: Iterable[str] = (), max_calls: int | None = None, max_thinking: int | None = None
) -> Choice:
    """Text only.

    >>> choice = md.none(max_thinking=200)
    """
    return Choice("none", (), _excluded(exclude), max_calls, max_thinking)


def answer(schema: Any, *, max_thinking: int | None = None) -> Choice:
    """One JSON value and no call. `schema` is a JSON Schema, or any type that pydantic reads.

    >>> md.answer(list[int])
    answer(list[int])
    """
    return Choice("none", max_thinking=max_thinking, answer=Answer.of(schema))


def text(
    *,
    pattern: str | None = None,
    grammar: str | None = None,
    one_of: Iterable[str] | None = None,
    max_thinking: int | None = None,
) -> Choice:
    """Bare text and no call. It must match `pattern` or a Lark or GBNF `grammar`, or be `one_of` these.

    >>> md.text(one_of=["yes", "no"])
    text(one_of=['yes', 'no'])
    """
    return answer(bare_text(pattern, grammar, one_of), max_thinking=max_thinking)


def as_choice(value: ChoiceLike) -> Choice:
    """Reads a `Choice`, or an OpenAI or Anthropic `tool_choice`. As in those APIs, None means auto.

    >>> md.as_choice({"type": "tool", "name": "get_time"})
    specified('get_time')
    """
    if isinstance(value, Choice):
        return value
    if value is None:
        return auto()
    if isinstance(value, str):
        value = {"type": value}
    elif hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        raise ChoiceError(
            f"{value!r:.80} is not a choice. Pass the result of auto(), required(), specified(...) or "
            "none(), or an OpenAI or Anthropic tool_choice."
        )

    max_calls = 1 if value.get("disable_parallel_tool_use") else None
    match value.get("type"):
        case "auto":
            return auto(max_calls=max_calls)
        case "required" | "any":
            return required(max_calls=max_calls)
        case "none":
            return none()
        case "function" | "custom" | "tool":
            return specified(_named(value), max_calls=max_calls)
        case "allowed_tools":
            return _allowed_tools(value.get("allowed_tools", value))
        case None:
            raise ChoiceError(
                f'The tool_choice {value!r:.80} has no "type". Write {{"type": "function", "name": "..."}}.'
            )
        case unknown:
            modes = ("auto", "required", "none")
            raise ChoiceError(
                f"Unknown mode {unknown!r}.{hint(unknown, modes)} Use {_listed(modes)}, "
                "or specified(name) to ask for a tool by name."
            )


def select(choice: Choice, names: Mapping[str, int]) -> list[int]:
    """The indices of the tools that `choice` allows, ascending. `names` maps each tool to its index."""
    named = matches(choice.names, names) if choice.names else set(names.values())
    allowed = named - matches(choice.exclude, names)
    steerable(choice, names)  # refuses a pattern that matches no tool
    if choice.mode == "none":
        return []
    if not allowed and choice.mode != "auto":
        if not names:
            cause = "there are no tools"
        elif named:
            cause = "`exclude` leaves no tool"
        else:
            cause = "the choices that it joins have no tool in common"
        raise ChoiceError(f"{choice!r} demands a call, but {cause}. Allow a tool, or use auto() or none().")
    return sorted(allowed)


def steerable(choice: Choice, names: Mapping[str, int]) -> set[int]:
    """The indices of the tools whose calls stand though the mask overruled the model."""
    if isinstance(choice.steer, bool):
        return set(names.values()) if choice.steer else set()
    return matches(choice.steer, names)


def _conjunction(a: Choice, b: Choice) -> Choice:
    modes = {a.mode, b.mode}
    demands_call = not modes.isdisjoint(("required", "specified"))
    names = intersect(a.names, b.names)
    exclude = tuple(dict.fromkeys(a.exclude + b.exclude))
    if demands_call and ("none" in modes or not may_leave_any(names, exclude)):
        raise ChoiceError(
            f"{a!r} and {b!r} have nothing in common: a call is demanded, and no tool is allowed by both. "
            "Loosen one of them."
        )

    max_calls = _least(a.max_calls, b.max_calls)
    max_thinking = _least(a.max_thinking, b.max_thinking)
    answer = None if demands_call else _both(a.answer, b.answer)
    if "none" in modes:
        return Choice("none", (), exclude, max_calls, max_thinking, answer=answer)
    mode: Mode = "auto"
    if demands_call:
        mode = "specified" if names else "required"
    values = _both(a.values, b.values)
    steer = _steered_by_both(a.steer, b.steer)
    return Choice(mode, names, exclude, max_calls, max_thinking, values, answer, steer)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _both(a: _Schemas | None, b: _Schemas | None) -> _Schemas | None:
    return a & b if a and b else a or b


def _steered_by_both(a: bool | Patterns, b: bool | Patterns) -> bool | Patterns:
    if isinstance(a, bool):
        return b if a else False
    if isinstance(b, bool):
        return a if b else False
    return intersect(a, b)


def _listed(words: tuple[str, ...]) -> str:
    return f"{', '.join(map(repr, words[:-1]))} or {words[-1]!r}"


def _excluded(given: Any) -> tuple[str, ...]:
    return cast(tuple[str, ...], read_patterns(given))  # `&` joins exclusions with no Intersection


def _values(given: ValuesLike | None) -> Values | None:
    if given is None or isinstance(given, Values):
        return given
    return Values(given) or None


def _steer(given: Any) -> bool | Patterns:
    return given if isinstance(given, bool) else read_patterns(given) or False


def _count(keyword: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    return whole_number(keyword, value, least=least, most=MAX_COUNT, error=ChoiceError)


def _named(reference: Any) -> str:
    """The name in a reference to a tool: nested in Chat Completions, flat in Responses and at Anthropic."""
    match reference:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}} | {"name": str(name)}:
            return name
    raise ChoiceError(f'{reference!r:.120} names no tool. Write {{"type": "function", "name": "..."}}.')


def _allowed_tools(subset: Any) -> Choice:
    match subset:
        case {"mode": "auto", "tools": []}:
            return none()
        case {"mode": "auto", "tools": [*tools]}:
            return auto(*map(_named, tools))
        case {"mode": "required", "tools": [*tools]} if tools:
            return specified(*map(_named, tools))
    raise ChoiceError(
        f'allowed_tools needs a "mode" ("auto" or "required") and a list of "tools", which "required" '
        f"cannot leave empty. Got {subset!r:.120}."
    )
