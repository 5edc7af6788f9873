"""What a value was declared to be: a JSON Schema, or a Python type, which is then its own judge."""

import json
import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from maskdecode.errors import MaskdecodeWarning, ToolError
from maskdecode.spec.json_copy import json_copy
from maskdecode.spec.pointers import pointer
from maskdecode.spec.signatures import is_function, stand_in_for, unbound

_MAX_ERRORS = 20
_MAX_MESSAGE = 300


@dataclass(frozen=True, eq=False)
class Declared:
    """`shown` is the schema for a prompt, and `enforced` the one for the mask. Neither may be changed."""

    shown: Any
    enforced: Any = field(repr=False)
    judge: Callable[[Any], Any] | None = None  # converts a JSON value, or raises; a JSON Schema has none

    def __reduce__(self) -> Any:
        loss = "check values against its JSON Schema alone, without its validators, and leave them plain JSON"
        return Declared, (self.shown, self.enforced, if_it_pickles(self.judge, repr(self.judge), loss))

    def __deepcopy__(self, memo: Any) -> "Declared":
        return self

    def convert(self, value: Any) -> Any:
        """A JSON value as an instance of the type. It raises if `errors` finds any."""
        return self.judge(value) if self.judge else value

    def errors(self, value: Any) -> list[str]:
        """Why the Python type refuses a JSON value. What `enforced` says of it is not checked here."""
        if self.judge is None:
            return []
        from pydantic import ValidationError

        try:
            self.judge(value)
        except ValidationError as refusal:
            return list(dict.fromkeys(_located(error, value) for error in refusal.errors()))[:_MAX_ERRORS]
        except Exception as error:  # a validator is the user's code, and may refuse in any way
            return [f"{type(error).__name__}: {error}"[:_MAX_MESSAGE]]
        return []


class TypeJudge:
    """Has pydantic read a JSON value as a type, or as the keywords of a function, which is not called."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __repr__(self) -> str:
        return str(getattr(unbound(self.source), "__qualname__", self.source))

    def __reduce__(self) -> Any:
        return TypeJudge, (self.source,)

    def __call__(self, value: Any) -> Any:
        return validate_as_json(self._validator, value)

    @cached_property
    def _validator(self) -> Any:
        return _adapter(self.source, shares_defaults=True)


def validate_as_json(validator: Any, value: Any) -> Any:
    """A strict type takes a date or a tuple from JSON text, but not from Python's strings and lists."""
    return validator.validate_json(json.dumps(value))


def read_declared(given: Any, where: str) -> Declared:
    """Reads a JSON Schema, or any type that pydantic reads. `where` names it in errors."""
    if isinstance(given, Mapping | bool):
        schema = json_copy(given, where)
        return Declared(schema, schema)
    from maskdecode.spec.type_schemas import EnforcedSchema, ShownSchema  # imports pydantic

    try:
        adapter = _adapter(given)
        shown = adapter.json_schema(schema_generator=ShownSchema)
        enforced = adapter.json_schema(schema_generator=EnforcedSchema)
    except Exception as error:  # a quoted annotation is evaluated, and so can raise anything
        lines = str(error).strip().split("\n")
        cause = lines[-1 if lines[0].endswith(":") else 0].strip().partition(". ")[0].rstrip(".")
        raise ToolError(
            f"{where} has no JSON Schema: {cause}. Annotate it with JSON types or pydantic models."
        ) from error
    return Declared(json_copy(shown, where), json_copy(enforced, where), TypeJudge(given))


def read_arguments(given: Any, where: str) -> Declared:
    """Reads a function's signature, or a class's fields."""
    declared = read_declared(given, where)
    if declared.shown.get("type", "object") != "object":
        raise ToolError(
            f"{where} does not take named arguments. Use a function without positional-only parameters "
            "or *args, or a model with fields."
        )
    return declared


def if_it_pickles(value: Any, name: str, loss: str) -> Any:
    """`value`, or else None and a warning, so that a tool from a local function can still be sent."""
    try:
        pickle.dumps(value)
    except Exception as error:
        warnings.warn(
            f"{name} cannot be pickled ({error}), so the copy will {loss}. Define it at the top of a module.",
            MaskdecodeWarning,
            stacklevel=3,
        )
        return None
    return value


def _adapter(source: Any, *, shares_defaults: bool = False) -> Any:
    import pydantic  # slow to import, and only Python types need it

    if is_function(source):
        source = stand_in_for(source, shares_defaults=shares_defaults)
    return pydantic.TypeAdapter(source)


def _located(error: Mapping[str, Any], value: Any) -> str:
    """One of pydantic's errors, behind a JSON pointer. Its `loc` also names branches of unions."""
    path = ""
    for step in error["loc"]:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and step in range(len(value))
        if is_key or is_index:
            path = pointer(path, step)
            value = value[step]
    is_missing = error["type"].startswith("missing")
    message = f"{error['loc'][-1]!r} is required" if is_missing and error["loc"] else error["msg"]
    return (f"{path}: {message}" if path else message)[:_MAX_MESSAGE]
