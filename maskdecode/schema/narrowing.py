"""A turn's values, checked against the tool and written as further schemas to meet."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from maskdecode.errors import ChoiceError
from maskdecode.schema.diagnostics.ineffective import (
    LIMITED_KIND,
    kinds_of,
    refuse_other_kinds,
    refuse_unknown_keywords,
)
from maskdecode.schema.instances import admits_instance
from maskdecode.schema.normalise.builder import any_value
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.shapes import Array, Object, Text, Value
from maskdecode.spec.patterns import hint
from maskdecode.spec.pointers import pointer, steps_of
from maskdecode.spec.rules import Rule, Under

WHOLE = ""  # the JSON pointer to the arguments object itself
EVERY_ITEM = "*"
_MAX_INDEX = 1_000

_NO_QUOTED_NUMBER = {"not": {"type": "string", "pattern": r"^[+-]?[0-9.]+(?:[Ee][+-]?[0-9]+)?$"}}
"""A bound says nothing of strings, so "250" would slip past it where the argument is a Decimal."""

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
"""The keywords whose subschemas apply to the value that their own schema does."""

Step = str | int | None
"""A key, the index of an item, or None for every item."""


class UnknownArgument(ChoiceError):
    """Among the tools that a pattern matches, some may lack the argument."""

    has_near_miss = False  # whether this one has a key that is spelled almost alike


class Place(NamedTuple):
    """An argument, or something within one."""

    name: str  # for messages
    steps: tuple[Step, ...]
    values: list[Value]  # what may stand there, in any of the tool's alternatives

    @property
    def items(self) -> list[Value]:
        """What its items may be, if it is declared as an array."""
        return [item for value in self.values if value is not any_value() for item in _items(value, None)]

    def below(self, steps: tuple[Step, ...]) -> "Place":
        """The place that `steps` lead to from here. It has no values if the tool has nothing there."""
        values = self.values
        for step in steps:
            if isinstance(step, str):
                values = _under_key(values, step)
            else:
                values = [item for value in values for item in _items(value, step)]
        path = "".join(pointer("", EVERY_ITEM if step is None else step) for step in steps)
        return Place(f"{path!r} in {self.name}" if steps else self.name, self.steps + steps, values)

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
    if argument == WHOLE:
        return Place(f"the arguments of {tool!r}", (), [root])
    is_key = not argument.startswith("/") or argument in _declared_keys([root])
    words = [argument] if is_key else steps_of(argument)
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
            unknown = UnknownArgument(f"{tool!r} has no argument {argument!r}.{_advice(word, values)}")
            unknown.has_near_miss = bool(hint(word, _declared_keys(values)))
            raise unknown
        steps.append(step)
        values = found
    return Place(f"{argument!r} of {tool!r}", tuple(steps), list(dict.fromkeys(values)))


def narrowings_of(place: Place, rule: Rule) -> list[tuple[Place, Any]]:
    """The schemas that `rule` stands for at `place`, each with the place that must meet it."""
    if isinstance(rule, list):
        return [(place, _enumeration(place, rule))]
    if isinstance(rule, Under):
        path = {"type": "string", "pattern": rule.pattern}  # any other type, null included, is no path
        path_or_paths = path | {"type": ["string", "array"], "items": path}
        return [(place, path_or_paths if place.items else path)]
    narrowings: list[tuple[Place, Any]] = [(place, rule)]
    for steps, schema in _subschemas(rule):
        inner = place.below(steps)
        is_bounded = any(LIMITED_KIND.get(keyword) == "numbers" for keyword in schema)
        if is_bounded and {"numbers", "strings"} <= kinds_of(inner.values):
            narrowings.append((inner, _NO_QUOTED_NUMBER))
    return narrowings


def refuse_idle(places: list[Place], rule: Rule) -> None:
    """Refuses a rule that would limit nothing. `places` has its place in each tool that a pattern matches."""
    if isinstance(rule, Under):
        standing = [value for place in places for value in place.values + place.items]
        if "strings" not in kinds_of(standing):
            raise ChoiceError(f"The values for {places[0].name} are {rule!r}, but no path can stand there.")
    if not isinstance(rule, dict):
        return
    refuse_unknown_keywords(places[0].name, rule)
    for steps, schema in _subschemas(rule):
        inner = [place.below(steps) for place in places]
        standing = [value for place in inner for value in place.values]
        if not standing:
            continue
        refuse_other_kinds(inner[0].name, standing, schema)
        for key in _keys_named(schema):
            if not any(_under_key(place.values, key) for place in inner):
                raise ChoiceError(
                    f"The values for {inner[0].name} name the key {key!r}, which is not declared there."
                    f"{_advice(key, standing)}"
                )


def _subschemas(schema: Any, steps: tuple[Step, ...] = ()) -> Iterator[tuple[tuple[Step, ...], Any]]:
    """`schema` and those within it, each behind the steps to the value that it applies to."""
    if not isinstance(schema, dict):
        return
    yield steps, schema
    for keyword, value in schema.items():
        if keyword in _SAME_VALUE:
            for child in value if isinstance(value, list) else [value]:
                yield from _subschemas(child, steps)
        elif keyword in ("items", "contains"):
            yield from _subschemas(value, (*steps, None))
        elif keyword == "prefixItems" and isinstance(value, list):
            for index, child in enumerate(value):
                yield from _subschemas(child, (*steps, index))
        elif keyword == "properties" and isinstance(value, dict):
            for key, child in value.items():
                yield from _subschemas(child, (*steps, key))
        elif keyword == "dependentSchemas" and isinstance(value, dict):
            for child in value.values():
                yield from _subschemas(child, steps)


def _keys_named(schema: dict[str, Any]) -> list[str]:
    """A keyword that is malformed is reported when the schema is compiled."""
    groups = [schema.get(keyword) for keyword in ("properties", "required", "dependentSchemas")]
    if isinstance(dependent := schema.get("dependentRequired"), dict):
        groups += [dependent, *dependent.values()]
    keys = [key for group in groups if isinstance(group, dict | list) for key in group]
    return [key for key in keys if isinstance(key, str)]


def _enumeration(place: Place, allowed: list[Any]) -> Any:
    if not allowed:
        return False
    items = place.items
    takes_any_string = not items and any(Text() in value.shapes for value in place.values)
    if takes_any_string and all(isinstance(value, str) and value.isascii() for value in allowed):
        return {"enum": list(allowed)}  # the usual case, in which no value needs a closer look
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
        return hint(word, keys) or f" There it has {', '.join(map(repr, keys[:8]))}."
    is_array = any(_items(value, None) for value in values)
    return f" For every item of an array, write {EVERY_ITEM} as the step." if is_array else ""
