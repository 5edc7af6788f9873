"""What a value was declared to be: a JSON Schema, or a Python type, which is then its own judge."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from maskdecode.errors import ToolError
from maskdecode.spec.json_copy import json_copy

_MAX_ERRORS = 20


@dataclass(frozen=True, eq=False)
class Declared:
    """`shown` is the schema for a prompt, and `enforced` the one for the mask. Neither may be changed."""

    shown: Any
    enforced: Any = field(repr=False)
    source: Any = None  # the type or function; None for a JSON Schema
    validate: Callable[[Any], Any] | None = field(default=None, repr=False)

    def __reduce__(self) -> Any:
        if self.validate is None:
            return Declared, (self.shown, self.enforced)
        return read_declared, (self.source, "the pickled value")

    def convert(self, value: Any) -> Any:
        """A JSON value as an instance of the type. Raises what the type raises, if `errors` finds any."""
        return self.validate(value) if self.validate else value

    def errors(self, value: Any) -> list[str]:
        """Why the Python type refuses a JSON value. What `enforced` says of it is not checked here."""
        if self.validate is None:
            return []
        from pydantic import ValidationError

        try:
            self.validate(value)
        except ValidationError as refusal:
            return [f"{each['loc']}: {each['msg']}" for each in refusal.errors()[:_MAX_ERRORS]]
        except Exception as error:  # a validator is the user's code, and may refuse in any way
            return [f"{type(error).__name__}: {error}"]
        return []


def read_declared(given: Any, where: str) -> Declared:
    """Reads a JSON Schema, or any type that pydantic reads. `where` names it in errors."""
    if isinstance(given, Mapping | bool):
        schema = json_copy(given, where)
        return Declared(schema, schema)
    import pydantic  # slow to import, and only Python types need it
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        adapter = pydantic.TypeAdapter(_stand_in(given) if inspect.isroutine(given) else given)
        schema = adapter.json_schema(schema_generator=WithoutTitles)
    except Exception as error:  # a quoted annotation is evaluated, and so can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ToolError(
            f"{where} has no JSON Schema: {cause}. Annotate it with JSON types or pydantic models."
        ) from error
    schema = json_copy(schema, where)
    return Declared(schema, schema, given, lambda value: adapter.validate_json(json.dumps(value)))


def read_arguments(given: Any, where: str) -> Declared:
    """Reads a function's signature, or a class's fields."""
    declared = read_declared(given, where)
    if declared.shown.get("type", "object") != "object":
        raise ToolError(
            f"{where} does not take named arguments. Use a function without positional-only parameters "
            "or *args, or a model with fields."
        )
    return declared


def _stand_in(function: Any) -> Any:
    """Takes the same parameters, and returns them. pydantic would look quoted types up in this module."""

    def stand_in(**keywords: Any) -> dict[str, Any]:
        return keywords

    signature = inspect.signature(function)
    vars(stand_in)["__signature__"] = signature
    typed = (each for each in signature.parameters.values() if each.annotation is not each.empty)
    stand_in.__annotations__ = {each.name: each.annotation for each in typed}
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    stand_in.__annotations__ = get_type_hints(stand_in, scope, include_extras=True)
    return stand_in
