"""Whether the normal form holds a given JSON value. It takes a microsecond where a validator takes fifty."""

import json
from itertools import chain, repeat
from typing import Any

from maskdecode.automata.dfa import accepts, is_within
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.read.dialects import is_number
from maskdecode.schema.scalars.admitted import admits
from maskdecode.schema.scalars.numbers import number_spellings
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Value


def admits_instance(value: Value, instance: Any) -> bool:
    return any(_has_shape(instance, shape) for shape in value.shapes)


def _has_shape(instance: Any, shape: Shape) -> bool:
    match shape:
        case Strings() | Text():
            return isinstance(instance, str) and admits(shape, instance)
        case Literals():
            return not shape.spellings.isdisjoint(_spellings(instance))
        case Number():
            if not is_number(instance):
                return False
            is_multiple = shape.multiple_of == 1 or instance % shape.multiple_of == 0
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
    if not is_within(len(items), shape.min_items, shape.max_items):
        return False
    return all(map(admits_instance, chain(shape.prefix, repeat(shape.rest)), items))


def _is_object(members: dict[str, Any], shape: Object) -> bool:
    needed = shape.required.union(*(shape.dependents.get(key, ()) for key in members))
    return (
        members.keys() >= needed
        and is_within(len(members), shape.min_properties, shape.max_properties)
        and all(admits_instance(value_at(shape, key), item) for key, item in members.items())
    )
