"""From arguments as written to Python values: strict JSON, and raw XML values typed by their schema."""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any

from maskdecode.schema.instances import admits_instance
from maskdecode.schema.normalise.unions import value_at
from maskdecode.schema.scalars.admitted import admits
from maskdecode.schema.shapes import Array, Literals, Number, Object, Shape, Strings, Text, Value
from maskdecode.spec.pointers import pointer

Arguments = dict[str, Any]
Validate = Callable[[Arguments], list[str]]
Read = Callable[[str], tuple[Any, list[str]]]
"""From a value as the format spells it to what `read_json` returns."""

_NOT_NUMBERS = ("true", "false", "null")


def read_json(written: str, subject: str = "the arguments are") -> tuple[Any, list[str]]:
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
        return None, [f"{subject} nested too deeply"]
    except ValueError as error:
        return None, [f"{subject} not valid JSON: {error}"]
    return value, errors


def answer_in(text: str) -> tuple[bool, Any]:
    """Whether `text` begins with a whole JSON value, and that value."""
    try:
        return True, json.JSONDecoder().raw_decode(text.lstrip())[0]
    except (ValueError, RecursionError):
        return False, None


def without_duplicates(pairs: list[tuple[str, Any]], errors: list[str]) -> dict[str, Any]:
    """The last value of each key. Repeated keys are added to `errors`."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            errors.append(f"the key {key!r} is given more than once")
        members[key] = value
    return members


class RawValues:
    """What a tool's schema says of values that have neither quotes nor a label: `5` may be a string."""

    def __init__(self, alternatives: list[Object], read: Read) -> None:
        self._alternatives = alternatives
        self._read = cache(read)  # each alternative asks

    def is_always_string(self, key: str) -> bool:
        return all(map(_is_string, self._shapes(key)))

    def must_nest(self, key: str, bracket: str) -> bool:
        """Whether `bracket` can only open an array or object there."""
        shapes = self._shapes(key)
        container = Object if bracket == "{" else Array
        return any(isinstance(shape, container) for shape in shapes) and not any(map(_is_string, shapes))

    def typed(self, raw: dict[str, str], validate: Validate) -> Arguments:
        """The reading with the fewest errors, and then with the fewest strings."""
        verdicts: dict[frozenset[str], list[str]] = {}

        def strings_in(reading: Arguments) -> frozenset[str]:
            return frozenset(key for key, value in reading.items() if isinstance(value, str))

        def check(reading: Arguments) -> list[str]:
            """Readings differ only in which values are strings, and most alternatives agree."""
            if (strings := strings_in(reading)) not in verdicts:
                verdicts[strings] = validate(reading)
            return verdicts[strings]

        readings = [self._typed_as(alternative, raw, check) for alternative in self._alternatives]
        if len(readings) < 2:
            return readings[0] if readings else dict(raw)

        def rank(reading: Arguments) -> tuple[int, int]:
            return len(check(reading)), len(strings_in(reading))

        return min(readings, key=rank)

    def json_errors(self, arguments: Arguments) -> list[str]:
        """Why an object or array was left as text, where text will not do. "Not an object" would mislead."""
        errors = []
        for key, value in arguments.items():
            if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
                continue
            shapes = self._shapes(key)
            takes_json = any(isinstance(shape, Array | Object) for shape in shapes)
            if takes_json and not _admits_string(shapes, value):
                _, faults = self._read(value)
                errors += [f"{pointer('', key)}: {fault}" for fault in faults]
        return errors

    def _shapes(self, key: str) -> list[Shape]:
        return [shape for alternative in self._alternatives for shape in value_at(alternative, key).shapes]

    def _typed_as(self, alternative: Object, raw: dict[str, str], validate: Validate) -> Arguments:
        typed: Arguments = dict(raw)
        ambiguous: dict[str, Value] = {}  # the keys whose text would do as a string too
        for key, written in raw.items():
            wanted = value_at(alternative, key)
            if all(map(_is_string, wanted.shapes)):
                continue
            value, errors = self._read(written)
            if errors or not any(_is_of_kind(value, shape) for shape in wanted.shapes):
                continue
            if not _admits_string(wanted.shapes, written):
                typed[key] = value
            elif written == written.strip():
                typed[key] = value
                ambiguous[key] = wanted
        if not ambiguous or not validate(typed):
            return typed

        # First only the values that the mask would refuse become strings. Unenforced keywords may need all.
        refused = [key for key, wanted in ambiguous.items() if not _fits(wanted, typed[key])]
        for strings in (refused, ambiguous):
            reading = typed | {key: raw[key] for key in strings}
            if not validate(reading):
                return reading
        return typed


def _is_string(shape: Shape) -> bool:
    return isinstance(shape, Strings | Text)


def _admits_string(shapes: list[Shape], text: str) -> bool:
    return any(isinstance(shape, Strings | Text) and admits(shape, text) for shape in shapes)


def _fits(wanted: Value, value: Any) -> bool:
    try:
        return admits_instance(wanted, value)
    except RecursionError:
        return False


def _is_of_kind(value: Any, shape: Shape) -> bool:
    if value is None or isinstance(value, bool):
        return isinstance(shape, Literals) and json.dumps(value) in shape.spellings
    if isinstance(value, int | float):
        listed = isinstance(shape, Literals) and not shape.spellings.issubset(_NOT_NUMBERS)
        return listed or isinstance(shape, Number)
    if isinstance(value, list):
        return isinstance(shape, Array)
    return isinstance(value, dict) and isinstance(shape, Object)
