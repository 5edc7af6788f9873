"""A turn's values for one argument, checked against the tool and written as one more schema to meet."""

from typing import Any, NamedTuple

from maskdecode.errors import ChoiceError
from maskdecode.schema.builder import any_value
from maskdecode.schema.idle import LIMITED_KIND, kinds_of, nearest, refuse_unknown_keywords
from maskdecode.schema.instances import admits_instance
from maskdecode.schema.references import pointer
from maskdecode.schema.shapes import Array, Object, Value
from maskdecode.schema.unions import value_at

EVERY_ITEM = "*"
_MAX_INDEX = 1_000

_NO_QUOTED_NUMBER = {"not": {"type": "string", "pattern": r"^[+-]?[0-9.]+(?:[Ee][+-]?[0-9]+)?$"}}
"""A bound says nothing of strings, so "250" would slip past it where the argument is a Decimal."""

Step = str | int | None
"""A key, the index of an item, or None for every item."""


class UnknownArgument(ChoiceError):
    """Among the tools that a pattern matches, some may lack the argument."""


class Place(NamedTuple):
    """An argument, or something within one."""

    name: str  # for messages
    steps: tuple[Step, ...]
    values: list[Value]  # what may stand there, in any of the tool's alternatives

    @property
    def items(self) -> list[Value]:
        """What its items may be, if it is declared as an array."""
        return [item for value in self.values if value is not any_value() for item in _items(value, None)]

    def within(self, schema: Any) -> Any:
        """The schema for the whole arguments that asks `schema` of this place alone."""
        for step in reversed(self.steps):
            if isinstance(step, str):
                schema = {"properties": {step: schema}}
            else:
                schema = {"items": schema} if step is None else {"prefixItems": [True] * step + [schema]}
        return schema

    def holding(self, value: Any) -> tuple[Any, str]:
        """Arguments that have nothing but `value` here, and the pointer to it."""
        path = ""
        for step in reversed(self.steps):
            value = {step: value} if isinstance(step, str) else [None] * (step or 0) + [value]
            path = pointer("", 0 if step is None else step) + path
        return value, path


def find_place(tool: str, root: Value, argument: str) -> Place:
    """`argument` is a key of `root`, or a JSON pointer in which `*` stands for every item of an array."""
    is_key = not argument.startswith("/") or argument in _declared_keys([root])
    words = (
        [argument] if is_key else [w.replace("~1", "/").replace("~0", "~") for w in argument.split("/")[1:]]
    )
    steps: list[Step] = []
    values = [root]
    for word in words:
        is_index = word.isascii() and word.isdigit() and len(word) < 9 and int(word) <= _MAX_INDEX
        index = int(word) if is_index else None
        step: Step = index
        found = (
            [item for value in values for item in _items(value, index)]
            if is_index or word == EVERY_ITEM
            else []
        )
        if not found or word in _declared_keys(values):
            step, found = word, _under_key(values, word)
        if not found:
            raise UnknownArgument(f"{tool!r} has no argument {argument!r}.{_advice(word, values)}")
        steps.append(step)
        values = found
    return Place(f"{argument!r} of {tool!r}", tuple(steps), list(dict.fromkeys(values)))


def narrowing_of(place: Place, allowed: Any) -> Any:
    """The schema that `allowed` stands for at `place`: it is a schema already, or a list of values."""
    if isinstance(allowed, dict):
        refuse_unknown_keywords(place.name, allowed)
        is_bounded = any(LIMITED_KIND.get(keyword) == "numbers" for keyword in allowed)
        may_be_quoted = {"numbers", "strings"} <= kinds_of(place.values)
        return {"allOf": [allowed, _NO_QUOTED_NUMBER]} if is_bounded and may_be_quoted else allowed
    if not allowed:
        return False
    items = place.items
    listed = [value for value in allowed if _fits(items, value)] if items else []
    whole = [
        value for value in allowed if not (items and isinstance(value, list)) and _fits(place.values, value)
    ]
    fitting = {*map(id, listed), *map(id, whole)}
    for value in allowed:
        if id(value) not in fitting:
            raise refusal(place, value)
    if not items:
        return {"enum": whole}
    arrays = {"type": "array", "items": {"enum": listed} if listed else False}
    return {"anyOf": [arrays, {"enum": whole}]} if whole else arrays


def refusal(place: Place, value: Any, reason: str = "") -> ChoiceError:
    hint = " For an array, list the values of its items." if place.items and isinstance(value, list) else ""
    return ChoiceError(
        f"The values for {place.name} hold {value!r:.80}, which the tool's own schema refuses{reason}. "
        f"Values can only narrow a schema.{hint}"
    )


def _fits(values: list[Value], instance: Any) -> bool:
    return any(admits_instance(value, instance) for value in values)


def _objects(values: list[Value]) -> list[Object]:
    return [shape for value in values for shape in value.shapes if isinstance(shape, Object)]


def _declared_keys(values: list[Value]) -> list[str]:
    return [key for shape in _objects(values) for key in shape.properties]


def _under_key(values: list[Value], key: str) -> list[Value]:
    """An object that declares keys may take others too, but a name that it lacks is likelier a slip."""
    declared = _declared_keys(values)
    if declared and key not in declared:
        return []
    return [found for shape in _objects(values) if (found := value_at(shape, key)).shapes]


def _items(value: Value, index: int | None) -> list[Value]:
    found: list[Value] = []
    for shape in value.shapes:
        if isinstance(shape, Array):
            items = [*shape.prefix, shape.rest]
            found += items if index is None else [items[min(index, len(shape.prefix))]]
    return [item for item in found if item.shapes]


def _advice(word: str, values: list[Value]) -> str:
    if keys := list(dict.fromkeys(_declared_keys(values))):
        return nearest(word, keys) or f" There it has {', '.join(map(repr, keys[:8]))}."
    is_array = any(_items(value, None) for value in values)
    return f" For every item of an array, write {EVERY_ITEM} as the step." if is_array else ""
