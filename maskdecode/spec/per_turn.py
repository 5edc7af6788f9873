"""The schemas that a choice brings along: its values and its answer, frozen so that it can be a key."""

import marshal
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from maskdecode.errors import ChoiceError, LimitError, ToolError
from maskdecode.spec.declared import Declared, read_declared
from maskdecode.spec.json_copy import json_copy

_SHAPE = 'Write values={"tool": {"argument": [...]}}.'


class Values(Mapping[str, dict[str, Any]]):
    """By tool or pattern and then by argument: a list of values, or a schema. It hands out only copies."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise ChoiceError(f"values is {given!r:.60}. {_SHAPE}")
        self._frozen = {tool: marshal.dumps(_arguments(tool, each), 2) for tool, each in given.items()}

    def __getitem__(self, tool: str) -> dict[str, Any]:
        arguments: dict[str, Any] = marshal.loads(self._frozen[tool])
        return arguments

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
    source: Any = field(hash=False)  # the Python type, if there is one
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

    def __repr__(self) -> str:
        if isinstance(self.source, type):
            return self.source.__name__
        return f"{self.declared.shown if self.source is None else self.source!r:.120}"


def _arguments(tool: Any, given: Any) -> dict[str, Any]:
    if not isinstance(tool, str) or not tool or not isinstance(given, Mapping):
        raise ChoiceError(f"values has {given!r:.60} for {tool!r:.60}. {_SHAPE}")
    return {str(argument): _allowed(each, f"{argument!r} of {tool!r}") for argument, each in given.items()}


def _allowed(given: Any, place: str) -> Any:
    if hasattr(given, "tolist"):
        given = given.tolist()
    if not isinstance(given, Iterable) or isinstance(given, str | bytes):
        raise ChoiceError(
            f"The values for {place} are {given!r:.60}. Pass a list of them, even of one, or a JSON Schema."
        )
    if not isinstance(given, Mapping):
        given = [item if type(item) is str else _plain(item) for item in given]
    try:
        return json_copy(given, f"the values for {place}")
    except ToolError as error:
        raise ChoiceError(str(error)) from None


def _plain(item: Any) -> Any:
    """Paths and NumPy's numbers, as a directory listing or a data frame gives them."""
    if isinstance(item, os.PathLike):
        return os.fspath(item)
    return item.tolist() if hasattr(item, "tolist") else item
