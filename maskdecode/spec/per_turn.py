"""The schemas that a choice brings along: its values and its answer, frozen so that it can be a key."""

import hashlib
import json
import marshal
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from maskdecode.errors import ChoiceError, LimitError, ToolError
from maskdecode.spec.declared import Declared, read_declared
from maskdecode.spec.grammars import BARE, as_keyword, is_bare
from maskdecode.spec.rules import AllOf, Rule, Under, read_rules

_SHAPE = 'Write values={"tool": {"argument": [...]}}.'


class Values(Mapping[str, dict[str, Any]]):
    """By tool or pattern and then by argument: what may stand there. It hands out only copies."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise ChoiceError(f"values is {given!r:.60}. {_SHAPE}")
        self._frozen = {tool: _freeze(_arguments(tool, each)) for tool, each in given.items()}

    def rules(self, tool: str) -> dict[str, list[Rule]]:
        """By argument: the rules, all of which it must meet."""
        return _thaw(self._frozen[tool]) if tool in self._frozen else {}

    def __and__(self, other: "Values") -> "Values":
        both = Values({})
        for tool in self._frozen | other._frozen:
            arguments = self.rules(tool)
            for argument, rules in other.rules(tool).items():
                arguments.setdefault(argument, []).extend(rules)
            both._frozen[tool] = _freeze(arguments)
        return both

    def __getitem__(self, tool: str) -> dict[str, Any]:
        return {
            argument: rules[0] if len(rules) == 1 else AllOf(tuple(rules))
            for argument, rules in _thaw(self._frozen[tool]).items()
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._frozen)

    def __len__(self) -> int:
        return len(self._frozen)

    def __eq__(self, other: object) -> bool:
        """Between two of these, 1 is not true."""
        return self._frozen == other._frozen if isinstance(other, Values) else dict(self) == other

    def __hash__(self) -> int:
        return hash(frozenset(self._frozen.items()))

    def __repr__(self) -> str:
        written = repr(dict(self))
        return written if len(written) <= 120 else f"{written[:116]} ..."


@dataclass(frozen=True, repr=False)
class Answer:
    """What the value that ends a turn must be."""

    schema: bytes  # marshalled
    source: Any = field(hash=False)  # the Python type, or the two answers that it joins; a schema has none
    declared: Declared = field(compare=False)

    @classmethod
    def of(cls, given: Any) -> "Answer":
        if isinstance(given, Answer):
            return given
        if given is None or isinstance(given, str | bytes | os.PathLike):
            raise ChoiceError(f"The answer is {given!r:.60}. Pass a JSON Schema as a dict, or a Python type.")
        try:
            declared = read_declared(given, "the answer")
        except LimitError:
            raise
        except ToolError as error:
            raise ChoiceError(str(error)) from error
        return cls(marshal.dumps(declared.enforced, 2), given if declared.judge else None, declared)

    @property
    def is_bare(self) -> bool:
        """Whether it is a text as it stands, and not JSON."""
        return is_bare(self.declared.enforced)

    def __and__(self, other: "Answer") -> "Answer":
        """A value that both take, as an instance of the first type that is given."""
        mine, theirs = self.declared, other.declared
        if self.schema == other.schema and (other.source is None or self.source == other.source):
            return self
        if self.schema == other.schema and self.source is None:
            return other
        if self.is_bare != other.is_bare:
            raise ChoiceError("One choice asks for bare text, and the other for JSON. Keep one of them.")
        judges = tuple(declared.judge for declared in (mine, theirs) if declared.judge)
        enforced = _all_of(mine.enforced, theirs.enforced)
        if self.is_bare:
            enforced[BARE] = True
        declared = Declared(_all_of(mine.shown, theirs.shown), enforced, _Judges(judges) if judges else None)
        return Answer(marshal.dumps(enforced, 2), _Joined(self, other), declared)

    def __repr__(self) -> str:
        if isinstance(self.source, type):
            return self.source.__name__
        if self.is_bare and self.source is None:
            return as_keyword(self.declared.shown)
        return f"{self.declared.shown if self.source is None else self.source!r:.120}"


@dataclass(frozen=True, repr=False)
class _Joined:
    first: Answer
    second: Answer

    def __repr__(self) -> str:
        return f"{self.first!r} & {self.second!r}"


@dataclass(frozen=True)
class _Judges:
    """Each may refuse a value, and the first converts it."""

    judges: tuple[Callable[[Any], Any], ...]

    def __call__(self, value: Any) -> Any:
        converted = [judge(value) for judge in self.judges]
        return converted[0]


def _all_of(*schemas: Any) -> dict[str, Any]:
    return {"allOf": [_embedded(schema) for schema in schemas]}


def _embedded(schema: Any) -> Any:
    """With an `$id`, a schema's references point into itself wherever it stands."""
    written = json.dumps(schema)
    if '"$ref"' not in written:
        return schema
    return {"$id": hashlib.sha256(written.encode()).hexdigest()[:12]} | schema


def _arguments(tool: Any, given: Any) -> dict[str, list[Rule]]:
    if not isinstance(tool, str) or not tool or not isinstance(given, Mapping):
        raise ChoiceError(f"values has {given!r:.60} for {tool!r:.60}. {_SHAPE}")
    return {str(argument): read_rules(each, f"{argument!r} of {tool!r}") for argument, each in given.items()}


def _freeze(arguments: dict[str, list[Rule]]) -> bytes:
    """Marshalled data tells 1 from true. A folder is written as a string, which no other rule is."""
    plain = {}
    for argument, rules in arguments.items():
        written = [rule.folder if isinstance(rule, Under) else rule for rule in rules]
        distinct = {marshal.dumps(rule, 2): rule for rule in written}
        plain[argument] = list(distinct.values())
    return marshal.dumps(plain, 2)


def _thaw(frozen: bytes) -> dict[str, list[Rule]]:
    return {
        argument: [Under(rule) if isinstance(rule, str) else rule for rule in rules]
        for argument, rules in marshal.loads(frozen).items()
    }
