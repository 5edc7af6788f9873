"""The normal form of a schema: a graph, possibly cyclic, of unions of shapes.

Every shape in it can be satisfied, so a mask that keeps one shape alive never leads to a dead end.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from maskdecode.automata.dfa import ANY_TEXT, Dfa

GapKind = Literal["relaxed", "malformed", "dangling"]
"""A keyword is beyond the mask, has a value of the wrong form, or refers to what is not there."""


@dataclass(frozen=True)
class Unenforced:
    """A keyword that the mask relaxes and `parse` checks. `path` is a JSON pointer into the tool's schema."""

    tool: str
    path: str
    keyword: str
    reason: str
    kind: GapKind = "relaxed"


@dataclass(frozen=True)
class Literals:
    """Unquoted values by their exact JSON spelling: `true`, `false`, `null` and listed numbers."""

    spellings: frozenset[str]


@dataclass(frozen=True)
class Number:
    """The spellings in a finite `language` whose value is a multiple of `multiple_of`."""

    language: Dfa
    multiple_of: int = 1


@dataclass(frozen=True)
class Strings:
    """Listed strings, decoded."""

    values: frozenset[str]


@dataclass(frozen=True)
class Text:
    """The decoded strings in `language` whose length in characters is within the bounds."""

    language: Dfa = ANY_TEXT
    min_length: int = 0
    max_length: int | None = None


@dataclass(eq=False)
class Array:
    prefix: list[Value]
    rest: Value  # the items after `prefix`
    min_items: int = 0
    max_items: int | None = None
    unique: bool = False  # then `rest` has one shape for each value, and there is no `prefix`
    distinct: bool = False  # in place of that, for scalars that are too many: the machine remembers them
    depth: int = 1  # levels of nesting in the shallowest instance, this one included


@dataclass(eq=False)
class Object:
    properties: dict[str, Value]  # in declared order; holds every key that the fields below name
    extras: dict[Text, Value]  # the other keys, in classes whose languages share no key
    required: frozenset[str] = frozenset()
    # Transitively closed. Never set beside a property count or under key_order="declared".
    dependents: dict[str, frozenset[str]] = field(default_factory=dict)
    min_properties: int = 0
    max_properties: int | None = None
    depth: int = 1


Shape = Literals | Number | Strings | Text | Array | Object


@dataclass(eq=False)
class Value:
    """Any one of `shapes`. With none, nothing may stand here: the key or the item is never offered."""

    shapes: list[Shape]
    path: str = ""  # where in the tool's schema it came from, for reports


def shapes_at(root: Value, steps: Iterable[str | int]) -> list[Shape]:
    """All that may stand behind these keys and indices, in any branch of a union."""
    shapes = root.shapes
    for step in steps:
        members = [member for shape in shapes for member in _members_at(shape, step)]
        shapes = list({id(shape): shape for member in members for shape in member.shapes}.values())
    return shapes


def _members_at(shape: Shape, step: str | int) -> list[Value]:
    if isinstance(shape, Object) and isinstance(step, str):
        return [shape.properties[step]] if step in shape.properties else list(shape.extras.values())
    if isinstance(shape, Array) and isinstance(step, int):
        return shape.prefix[step : step + 1] or [shape.rest]
    return []
