"""From arguments as written to Python values: strict JSON, and raw XML values typed by their schema."""

import json
import math
from collections.abc import Callable
from typing import Any

from maskdecode.schema.automata import ANY_TEXT, accepts
from maskdecode.schema.references import pointer
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text
from maskdecode.schema.unions import value_at

Validate = Callable[[dict[str, Any]], list[str]]
Read = Callable[[str], tuple[Any, list[str]]]
"""From a value as the format spells it to what `read_json` returns."""

_NOT_NUMBERS = ("true", "false", "null")


def read_json(written: str) -> tuple[Any, list[str]]:
    """The value (None if there is none), and the faults that `json.loads` would raise or overlook."""
    errors: list[str] = []

    def finite(spelling: str) -> float | None:
        if math.isfinite(number := float(spelling)):
            return number
        errors.append(f"{spelling[:40]} is not a finite number")
        return None

    def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return without_duplicates(pairs, errors)

    try:
        value = json.loads(written, parse_float=finite, parse_constant=finite, object_pairs_hook=members)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return None, ["a string holds half of a surrogate pair"]
    except RecursionError:
        return None, ["the arguments are nested too deeply"]
    except ValueError as error:
        return None, [f"the arguments are not valid JSON: {error}"]
    return value, errors


def without_duplicates(pairs: list[tuple[str, Any]], errors: list[str]) -> dict[str, Any]:
    """The last value of each key. Repeated keys are added to `errors`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            errors.append(f"the key {key!r} is given more than once")
        members[key] = value
    return members


def is_always_string(alternatives: list[Object], key: str) -> bool:
    return all(
        isinstance(shape, Strings | Text) for one in alternatives for shape in value_at(one, key).shapes
    )


def type_raw_values(
    raw: dict[str, str], alternatives: list[Object], validate: Validate, read: Read
) -> dict[str, Any]:
    """Decide which of the raw values are strings and which are JSON: `5` may be either."""
    readings = [_read_as(alternative, raw, validate, read) for alternative in alternatives] or [dict(raw)]
    if len(readings) == 1:
        return readings[0]
    return min(readings, key=lambda one: (len(validate(one)), sum(isinstance(v, str) for v in one.values())))


def faults_of_unread_json(arguments: dict[str, Any], alternatives: list[Object], read: Read) -> list[str]:
    """Why an object or array was left as text, where text will not do. "Not an object" would mislead."""
    faults = []
    for key, value in arguments.items():
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            shapes = [shape for one in alternatives for shape in value_at(one, key).shapes]
            takes_json = any(isinstance(shape, Array | Object) for shape in shapes)
            if takes_json and not any(_admits_string(shape, value) for shape in shapes):
                faults += [f"{pointer('', key)}: {fault}" for fault in read(value)[1]]
    return faults


def may_fit(written: str, shapes: list[Shape], read: Read) -> bool:
    """False if a raw value fits none of these. It looks at neither a number's bounds nor members."""
    if any(_admits_string(shape, written) for shape in shapes):
        return True
    value, errors = read(written)
    return not errors and any(
        not isinstance(shape, Literals) or value in map(json.loads, shape.spellings)
        for shape in shapes
        if _is_of_kind(value, shape)
    )


def _read_as(alternative: Object, raw: dict[str, str], validate: Validate, read: Read) -> dict[str, Any]:
    preferred: dict[str, Any] = dict(raw)
    ambiguous = []
    for key, written in raw.items():
        shapes = value_at(alternative, key).shapes
        if all(isinstance(shape, Strings | Text) for shape in shapes):
            continue
        value, errors = read(written)
        if errors or not any(_is_of_kind(value, shape) for shape in shapes):
            continue
        if not any(_admits_string(shape, written) for shape in shapes):
            preferred[key] = value
        elif written == written.strip():
            preferred[key] = value
            ambiguous.append(key)
    if not ambiguous or not validate(preferred):
        return preferred

    # Every ambiguous value fits as a string, so start there and type those that keep the call valid.
    cautious = preferred | {key: raw[key] for key in ambiguous}
    if validate(cautious):
        return preferred
    for key in ambiguous:
        if not validate(typed := cautious | {key: preferred[key]}):
            cautious = typed
    return cautious


def _is_of_kind(value: Any, shape: Shape) -> bool:
    if value is None or isinstance(value, bool):
        return isinstance(shape, Literals) and json.dumps(value) in shape.spellings
    if isinstance(value, int | float):
        listed = isinstance(shape, Literals) and not shape.spellings.issubset(_NOT_NUMBERS)
        return listed or isinstance(shape, Number)
    if isinstance(value, list):
        return isinstance(shape, Array)
    return isinstance(value, dict) and isinstance(shape, Object)


def _admits_string(shape: Shape, text: str) -> bool:
    if not isinstance(shape, Text):
        return isinstance(shape, Strings) and text in shape.values
    if len(text) < shape.min_length or (shape.max_length is not None and len(text) > shape.max_length):
        return False
    return shape.language is ANY_TEXT or accepts(shape.language, text)
