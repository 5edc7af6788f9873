"""Shorthand for putting one schema behind the real mask and asking what gets through."""

import json
import random
import warnings
from functools import partial
from typing import NamedTuple

import maskdecode as md
from support.walks import accepts, random_walk

ONE_CALL = md.required(max_calls=1, max_thinking=0)
STRING, INTEGER, NUMBER, NULL = ({"type": name} for name in ("string", "integer", "number", "null"))


class Case(NamedTuple):
    schema: object  # of the argument `v`
    valid: list
    invalid: list
    beside: dict = {}  # noqa: RUF012  (keywords of the root)
    unsatisfiable: tuple = ()  # the paths below `v` that nothing satisfies


def compile_quietly(tools, tokenizer, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", md.MaskdecodeWarning)
        return md.compile(tools, tokenizer, **options)


def guide_for(parameters, tokenizer, **options):
    """A guide with the tool `f`, and one that can always be called."""
    tools = [{"name": "f", "parameters": parameters}, {"name": "spare", "parameters": {}}]
    return compile_quietly(tools, tokenizer, **options)


def as_argument(schema, **beside):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], **beside}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def turn(guide, arguments, name="f"):
    """`arguments` is JSON text, or a dict or list of pairs to write as chat templates do."""
    write = partial(json.dumps, ensure_ascii=False)
    pairs = arguments.items() if isinstance(arguments, dict) else arguments
    if guide.format == "qwen-xml":
        body = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else write(value)}\n</parameter>\n"
            for key, value in pairs
        )
        return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
    if not isinstance(arguments, str):
        arguments = "{" + ", ".join(f"{write(key)}: {write(value)}" for key, value in pairs) + "}"
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def passes(guide, arguments, name="f"):
    return accepts(guide, ONE_CALL, turn(guide, arguments, name))


def parsed(guide, arguments):
    return guide.parse(turn(guide, arguments)).calls[0]


def errors(guide, arguments):
    return parsed(guide, arguments).errors


def gaps(guide):
    return [(entry.path, entry.keyword) for entry in guide.unenforced]


def walked_calls(guide, name, seeds):
    for seed in seeds:
        choice = md.specified(name, max_calls=1, max_thinking=0)
        reply = guide.parse(random_walk(guide, choice, random.Random(seed)))
        assert [call.name for call in reply.calls] == [name]
        yield reply.calls[0]
