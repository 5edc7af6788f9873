"""Whether the normal form holds a given JSON value. It takes a microsecond where a validator takes fifty."""

import json
from typing import Any

from maskdecode.schema.automata import accepts
from maskdecode.schema.dialects import is_number
from maskdecode.schema.numbers import number_spellings
from maskdecode.schema.scalars import admits
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Value
from maskdecode.schema.unions import value_at


def admits_instance(value: Value, instance: Any) -> bool:
    return any(_has_shape(instance, shape) for shape in value.shapes)


def _has_shape(instance: Any, shape: Shape) -> bool:
    match shape:
        case Strings() | Text():
            return isinstance(instance, str) and admits(shape, instance)
        case Literals():
            return not shape.spellings.isdisjoint(_spellings(instance))
        case Number():
            is_multiple = is_number(instance) and (
                shape.multiple_of == 1 or instance % shape.multiple_of == 0
            )
            return is_multiple and any(accepts(shape.language, text) for text in _spellings(instance))
        case Array():
            return isinstance(instance, list) and _is_array(instance, shape)
        case Object():
            return isinstance(instance, dict) and _is_object(instance, shape)


def _spellings(instance: Any) -> list[str]:
    if is_number(instance):
        return list(number_spellings(instance, False))
    return [json.dumps(instance)] if instance is None or isinstance(instance, bool) else []


def _is_array(items: list[Any], shape: Array) -> bool:
    return _is_within(len(items), shape.min_items, shape.max_items) and all(
        admits_instance(shape.prefix[index] if index < len(shape.prefix) else shape.rest, item)
        for index, item in enumerate(items)
    )


def _is_object(members: dict[str, Any], shape: Object) -> bool:
    needed = shape.required.union(*(shape.dependents.get(key, ()) for key in members))
    return (
        members.keys() >= needed
        and _is_within(len(members), shape.min_properties, shape.max_properties)
        and all(admits_instance(value_at(shape, key), item) for key, item in members.items())
    )


def _is_within(count: int, least: int, most: int | None) -> bool:
    return least <= count and (most is None or count <= most)
