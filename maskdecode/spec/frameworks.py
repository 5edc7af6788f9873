"""The tool objects of LangChain, smolagents and pydantic-ai. Only a framework that is loaded has any."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from maskdecode.errors import ToolError
from maskdecode.spec.declared import Declared, read_arguments, validate_as_json
from maskdecode.spec.json_copy import json_copy
from maskdecode.spec.signatures import open_parameters


class Exported(NamedTuple):
    """What a framework says of its tool."""

    name: Any
    description: Any
    parameters: Any  # a JSON Schema or a `Declared`
    function: Callable[..., Any] | None = None  # None if only the framework can run it


def reader_for(entry: Any) -> Callable[[Any, str], Exported] | None:
    """For a framework's tool or tool class."""
    kind = entry if isinstance(entry, type) else type(entry)
    for module, name, reader in _READERS:
        if module in sys.modules and issubclass(kind, getattr(sys.modules[module], name)):
            return reader
    return None


def _read_langchain(tool: Any, where: str) -> Exported:
    from langchain_core.tools import Tool
    from langchain_core.utils.function_calling import convert_to_openai_function
    from pydantic import BaseModel, create_model
    from pydantic.json_schema import SkipJsonSchema

    is_async = getattr(tool, "coroutine", None) and not getattr(tool, "func", None)
    function = partial(_ainvoke if is_async else _invoke, tool)
    if isinstance(tool.args_schema, dict):  # as from an MCP server; the export would cut its recursion
        return Exported(tool.name, tool.description, tool.args_schema, function)
    schema = convert_to_openai_function(tool)["parameters"]
    if isinstance(tool, Tool) and not tool.args_schema:
        return Exported(
            tool.name, tool.description, _named_input(tool.func or tool.coroutine, schema), function
        )

    visible, whole = tool.tool_call_schema, tool.get_input_schema()
    if not issubclass(whole, BaseModel):  # pydantic 1
        return Exported(tool.name, tool.description, schema, function)
    if not tool.args_schema and schema["properties"] and {"args", "kwargs"}.issuperset(schema["properties"]):
        raise ToolError(f"{where} takes only *args or **kwargs. Name its arguments, or set `args_schema`.")
    injected = whole.model_fields.keys() - visible.model_fields.keys()
    hidden: dict[str, Any] = dict.fromkeys(injected, (SkipJsonSchema[Any], None))  # type: ignore[misc]
    # `visible` has lost the aliases that `invoke` reads.
    own = read_arguments(create_model(whole.__name__, __base__=whole, **hidden) if hidden else whole, where)
    shown = schema if _names(schema) == _names(own.shown) else own.shown
    declared = Declared(json_copy(shown, where), own.enforced, partial(_judge_for_langchain, tool, injected))
    needs_runtime = any(whole.model_fields[name].is_required() for name in injected)
    return Exported(tool.name, tool.description, declared, None if needs_runtime else function)


def _named_input(function: Any, schema: dict[str, Any]) -> dict[str, Any]:
    """LangChain calls a `Tool`'s one string `__arg1`, but takes it under any name."""
    with suppress(TypeError, ValueError, IndexError):  # no function, no signature, no parameter
        first = open_parameters(function)[0]
        if first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
            return {
                "type": "object",
                "properties": {first.name: {"type": "string"}},
                "required": [first.name],
            }
    return schema


def _judge_for_langchain(tool: Any, injected: set[str], arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments stay plain JSON, since `invoke` converts them. No error asks for an injected one."""
    from pydantic_core import InitErrorDetails, PydanticCustomError, ValidationError

    try:
        tool.get_input_schema().model_validate(dict(arguments))
    except ValidationError as refusal:
        own = [
            InitErrorDetails(type=PydanticCustomError(e["type"], e["msg"]), loc=e["loc"], input=e["input"])
            for e in refusal.errors()
            if injected.isdisjoint(e["loc"][:1])
        ]
        if own:
            raise ValidationError.from_exception_data(refusal.title, own) from None
    return arguments


def _invoke(tool: Any, /, **arguments: Any) -> Any:
    return tool.invoke(arguments)


async def _ainvoke(tool: Any, /, **arguments: Any) -> Any:
    return await tool.ainvoke(arguments)


def _read_smolagents(tool: Any, where: str) -> Exported:
    from smolagents.models import get_tool_json_schema

    schema = get_tool_json_schema(tool)["function"]["parameters"]
    # The export calls an input of any type a string, and gives one branch's `enum` to a whole union.
    return Exported(tool.name, tool.description, schema | {"properties": tool.inputs}, tool)


def _read_pydantic_ai_definition(definition: Any, where: str) -> Exported:
    return Exported(definition.name, definition.description, definition.parameters_json_schema)


def _read_pydantic_ai(tool: Any, where: str) -> Exported:
    definition, signature = tool.tool_def, tool.function_schema
    shown = enforced = json_copy(definition.parameters_json_schema, where)
    with suppress(ToolError, NameError):  # then the export is all that there is
        source = partial(tool.function, None) if tool.takes_ctx else tool.function
        if signature.single_arg_name:  # the fields of its one model are its arguments
            source = get_type_hints(inspect.unwrap(tool.function))[signature.single_arg_name]
        if _names((own := read_arguments(source, where)).shown) == _names(shown) != set():
            enforced = own.enforced
    needs_agent = tool.takes_ctx or tool.requires_approval or tool.prepare or tool.args_validator
    runs_alone = not (needs_agent or signature.positional_fields or signature.var_positional_field)
    declared = Declared(shown, enforced, partial(validate_as_json, signature.validator))
    return Exported(definition.name, definition.description, declared, tool.function if runs_alone else None)


def _names(schema: dict[str, Any]) -> set[str]:
    return set(schema.get("properties", ()))


_READERS = (
    ("langchain_core.tools.base", "BaseTool", _read_langchain),
    ("smolagents.tools", "Tool", _read_smolagents),
    ("pydantic_ai.tools", "ToolDefinition", _read_pydantic_ai_definition),
    ("pydantic_ai.tools", "Tool", _read_pydantic_ai),
)
