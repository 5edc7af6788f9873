"""Reads the `Args:` block of a Google-style docstring, as `apply_chat_template(tools=)` does."""

import json
import re
import textwrap
from contextlib import suppress
from typing import Any

_ARGS = re.compile(r"^(?:Args|Arguments):[ \t]*\n((?:[ \t].*\n?|\n)+)", re.M)
_OUTCOME = re.compile(r"^(?:Returns|Raises):.*\n?(?:[ \t].*\n?|\n)*", re.M)
_ENTRY_START = re.compile(r"^(?=\*{0,2}\w+ ?(?:\(.*?\))?:)", re.M)
_ENTRY = re.compile(r"(\w+) ?(?:\([^\n]*?\))?:(.*)", re.S)
_CHOICES = re.compile(r"\(choices:(.*)\)$", re.I)


def with_args_moved(docstring: str, *schemas: Any) -> str:
    """Writes what the block says of each argument into `schemas`, and returns the rest of the docstring."""
    block = _ARGS.search(docstring)
    if not block or not all(isinstance(schema, dict) and schema.get("properties") for schema in schemas):
        return docstring
    kept = [docstring[: block.start()]]
    for entry in _ENTRY_START.split(textwrap.dedent(block[1])):
        if not (found := _ENTRY.fullmatch(entry)):  # such as that of **options
            kept.append(entry)
            continue
        for schema in schemas:
            if isinstance(argument := schema["properties"].get(found[1]), dict):
                _describe(argument, " ".join(found[2].split()))
    return _OUTCOME.sub("", "".join(kept) + docstring[block.end() :]).strip()


def _describe(argument: dict[str, Any], text: str) -> None:
    if choices := _CHOICES.search(text):
        with suppress(ValueError):  # then they are only words
            if isinstance(values := json.loads(choices[1]), list):
                values = [value.strip() if isinstance(value, str) else value for value in values]
                items = argument.get("items")
                (items if isinstance(items, dict) else argument).setdefault("enum", values)
                text = text[: choices.start()].strip()
    if text not in (own := argument.get("description", "")):
        argument["description"] = f"{own} {text}".lstrip()
