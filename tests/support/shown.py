"""What a prompt must hold of tools and histories. It shares nothing with the library's own check."""

import json
import re
import warnings
from itertools import product

import maskdecode as md
from support.templates import stand_in

SYSTEM = {"role": "system", "content": "word_system"}


def guide_under(source, tools):
    """In any format, since a prompt's tools do not depend on it."""
    with warnings.catch_warnings(action="ignore"):
        return md.compile(tools, stand_in(source), format="hermes")


def letters(text):
    """Templates escape, wrap and indent."""
    return re.sub(r"\\u[0-9a-f]{4}|\\[nrt]|&\w+;|[^A-Za-z0-9]", "", re.sub(r"\\+", r"\\", text))


def demanded(schema, root, seen):
    """The keys, listed values and descriptions that a schema leads to."""
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    members = schema.get("properties", {})
    yield from members
    yield schema.get("description") or ""
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield value if isinstance(value, str) else json.dumps(value).strip("truefalsn")
    below = [*members.values(), schema.get("items"), schema.get("additionalProperties")]
    below += [each for key in ("anyOf", "oneOf", "allOf", "prefixItems") for each in schema.get(key, ())]
    if "$ref" in schema:
        below.append(root)
        for step in schema["$ref"].split("/")[1:]:
            below[-1] = below[-1][int(step)] if isinstance(below[-1], list) else below[-1].get(step, {})
    for each in below:
        yield from demanded(each, root, seen)


def words_of(tools):
    words = {text for tool in tools for text in (tool.name, tool.description)}
    words.update(*(demanded(tool.parameters, tool.parameters, set()) for tool in tools))
    return set(map(letters, words))


def missing(words, text):
    text = letters(text)
    return sorted(word for word in words if word not in text)


def prompt_text(guide, messages):
    return guide.tokenizer.spell(guide.prompt(messages)).decode()


def histories(tool, longest):
    """Each order of roles, with and without a system message, and the words that its prompt must hold."""

    def messages(kind, index):
        word = f"word_{index}"
        if kind != "exchange":
            return [{"role": kind, "content": word}]
        call = {"id": f"call_{index}", "function": {"name": tool, "arguments": {"item": f"{word}_asked"}}}
        result = {"role": "tool", "tool_call_id": call["id"], "content": f"{word}_told"}
        return [{"role": "assistant", "tool_calls": [call]}, result]

    for length in range(longest + 1):
        for kinds in product(("user", "assistant", "exchange", "tool", "system"), repeat=length):
            if "tool" in kinds and "exchange" in kinds[: len(kinds) - kinds[::-1].index("tool")]:
                continue  # a result for none of the calls before it is refused
            history = [each for index, kind in enumerate(kinds) for each in messages(kind, index)]
            for whole in filter(None, (history, [SYSTEM, *history])):
                yield whole, re.findall(r"word_\w+", json.dumps(whole))
