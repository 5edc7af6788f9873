"""Shorthand for putting one schema behind the real mask and asking what gets through."""

import json
import random
import warnings

from walks import accepts, random_walk

import maskdecode as md

ONE_CALL = md.required(max_calls=1, max_thinking=0)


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


def turn(arguments, name="f"):
    """`arguments` is JSON text, or a value to write as chat templates do."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>'


def passes(guide, arguments, name="f"):
    return accepts(guide, ONE_CALL, turn(arguments, name))


def errors(guide, arguments):
    return guide.parse(turn(arguments)).calls[0].errors


def gaps(guide):
    return [(entry.path, entry.keyword) for entry in guide.unenforced]


def walked_calls(guide, name, seeds):
    for seed in seeds:
        choice = md.specified(name, max_calls=1, max_thinking=0)
        reply = guide.parse(random_walk(guide, choice, random.Random(seed)))
        assert [call.name for call in reply.calls] == [name]
        yield reply.calls[0]
