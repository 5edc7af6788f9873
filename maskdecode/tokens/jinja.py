"""Renders a chat template to the text that transformers would, without importing it."""

import json
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_GO_ON_HERE = secrets.token_hex(12)


def render(
    source: str, messages: list[dict[str, Any]], tools: list[Any] | None, options: dict[str, Any]
) -> str:
    if not source:
        raise ValueError("there is no chat template")
    given = {"documents": None, "add_generation_prompt": False, "tools": tools} | options
    # A template is a stranger's code, so it gets data that has no methods but JSON's.
    variables = json.loads(json.dumps(given | {"messages": list(map(_as_read, messages))}, default=_plain))
    if not (key := variables.pop("continue_final_message", False)):
        return _compile(source).render(variables)

    last = variables["messages"][-1]
    key = "content" if key is True else key
    if variables["add_generation_prompt"] or not isinstance(last.get(key), str):
        raise ValueError(f"continue_final_message needs a text under {key!r}, and no add_generation_prompt")
    for alias in last.keys() & (_REASONING_KEYS if key in _REASONING_KEYS else {key}):
        last[alias] += f"{_GO_ON_HERE} "  # the space shows whether the template trims a message
    text, found, rest = _compile(source).render(variables).rpartition(_GO_ON_HERE)
    if not found:
        raise ValueError("continue_final_message is set, but the template leaves that message out")
    return text if rest.startswith(" ") else text.rstrip()


def _as_read(message: dict[str, Any]) -> dict[str, Any]:
    """Without empty fields, and with its reasoning under both names that templates look for."""
    message = {key: value for key, value in message.items() if value is not None}
    if key := next((key for key in _REASONING_KEYS if key in message), None):
        return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"


@lru_cache(maxsize=128)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise,
        "strftime_now": lambda format: datetime.now().strftime(format),
        "namespace": _Namespace,
        "dict": _DictMaker(),
    }
    return environment.from_string(source)


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks text to train on. Here it only has its own scope."""

    tags = {"generation"}  # noqa: RUF012 - jinja2 declares it so

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(jinja2.utils.Namespace):
    """Takes no names that Python's own machinery looks up."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


class _DictMaker:
    """`dict`, less the methods of its class, with which a template could change what it is given."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
