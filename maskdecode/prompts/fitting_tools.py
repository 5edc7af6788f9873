"""Rewrites a tool's definition so that a chat template shows all of it. What it shows is left alone.

A word such as `to` is in any prompt. So a copy is rendered in which all that must be shown has a number of
its own, and what is hidden is told by the numbers that do not come out.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from maskdecode.errors import MaskdecodeError
from maskdecode.prompts.outlines import (
    UNIONS,
    SchemaPlace,
    needs_its_definitions,
    needs_showing,
    note,
    places,
    required,
    simplified,
)
from maskdecode.prompts.shield import unshield
from maskdecode.spec.recent import Recent
from maskdecode.templates.prober import ASKED, Render

Definition = dict[str, Any]

_FIRST_MARK = 908_170_000_000
_MARK = re.compile(r"90817\d{7}")

_fitted: Recent[tuple[bytes, str], Definition] = Recent(capacity=8 << 20)  # characters of their JSON


def fitted_tools(tools: list[Definition], render: Render, source: str, options: str) -> list[Definition]:
    """`source` is the text of the template, and `options` tell all else that `render` depends on."""
    edition = sha256(ascii((source, options)).encode()).digest()
    fitted = []
    for tool in tools:
        key = edition, json.dumps(tool)
        if (known := _fitted.get(key)) is None:
            known = _fit(tool["function"], lambda function: render([ASKED], [_as_tool(function)]), source)
            _fitted.put(key, known, len(key[1]) + len(json.dumps(known)))
        fitted.append(_as_tool(known))
    return fitted


def _as_tool(function: Definition) -> Definition:
    return {"type": "function", "function": function}


def _fit(function: Definition, show: Callable[[Definition], str], source: str) -> Definition:
    if not needs_its_definitions(function["parameters"]) and (
        fitted := _in_own_notation(function, show, source)
    ):
        return fitted
    whole = json.dumps(function["parameters"], ensure_ascii=False)
    told = _with_text(function, f"The JSON Schema of the arguments: {whole}")
    for parameters in _stand_ins(function["parameters"]):
        try:
            show(told | {"parameters": parameters})
            return told | {"parameters": parameters}
        except MaskdecodeError as error:
            failure = error
    raise MaskdecodeError(f"The tool {unshield(function['name'])!r} cannot be shown. {failure}")


def _in_own_notation(
    function: Definition, show: Callable[[Definition], str], source: str
) -> Definition | None:
    """As it is, or else simpler, with notes on what the template still hides. None if neither will do."""
    with suppress(MaskdecodeError, RecursionError):
        if _notes(function, show, source) == []:
            return function
    with suppress(MaskdecodeError, RecursionError):
        simpler = function | {"parameters": simplified(function["parameters"])}
        if (notes := _notes(simpler, show, source)) is not None:
            return _with_text(simpler, "\n".join(["More on the arguments:", *notes])) if notes else simpler
    return None


def _with_text(function: Definition, text: str) -> Definition:
    return function | {"description": f"{function['description']}\n{text}".lstrip()}


def _stand_ins(schema: Any) -> Iterator[Any]:
    """Ever less of a schema, for a template that fails on it."""
    yield schema
    if isinstance(schema, dict) and isinstance(members := schema.get("properties"), dict):
        keys = {key: {"type": _one_type(member), "description": ""} for key, member in members.items()}
        yield {"type": "object", "properties": keys, "required": required(schema)}
    yield {"type": "object", "properties": {}, "required": []}


def _one_type(schema: Any) -> str:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return kind if isinstance(kind, str) else "any"


def _notes(function: Definition, show: Callable[[Definition], str], source: str) -> list[str] | None:
    """A line for each place where the template hides something. None if it drops a key for its name."""
    found = list(places(function["parameters"]))
    marked = json.loads(json.dumps(function))
    copies = list(places(marked["parameters"]))
    marks: list[tuple[int, str]] = []  # each is for a place, by its index, and a keyword there

    def mark(index: int, keyword: str = "") -> int:
        marks.append((index, keyword))
        return _FIRST_MARK + len(marks) - 1

    for index, copy in enumerate(copies):
        for keyword in needs_showing(copy.schema) if isinstance(copy.schema, dict) else ():
            if index or keyword != "description" or copy.schema[keyword] not in function["description"]:
                copy.schema[keyword] = _with_mark(copy.schema[keyword], keyword, mark(index, keyword))
        if copy.keyword in UNIONS:
            copy.parent[copy.keyword].append({"type": "string", "enum": [str(mark(index))]})

    keys = {index: copy for index, copy in enumerate(copies) if copy.keyword == "properties"}
    # A template can single out a key only if it spells it, or if a dict has a method of that name.
    is_wary = any(_is_special(copy.step, source) for copy in keys.values())
    with_own_keys = show(marked) if is_wary else ""
    _rename([(copy, f"{copy.step}{mark(index)}") for index, copy in keys.items()])
    text = show(marked)
    if is_wary and len(_MARK.sub("", text)) != len(_MARK.sub("", with_own_keys)):
        return None

    shown = {int(number) - _FIRST_MARK for number in _MARK.findall(text)}
    hidden: dict[int, set[str]] = defaultdict(set)
    for number, (index, keyword) in enumerate(marks):
        if number not in shown:
            hidden[index].add(keyword)
    unseen = {id(found[index].schema) for index in hidden if "" in hidden[index]}
    for index, place in enumerate(found):
        if id(place.parent) in unseen:  # such as the items of a hidden array
            unseen.add(id(place.schema))
            hidden[index].add("")
    return [note(found[index], hidden[index]) for index in sorted(hidden)]


def _is_special(key: str, source: str) -> bool:
    return f"'{key}'" in source or f'"{key}"' in source or hasattr(dict, key)


def _with_mark(value: Any, keyword: str, mark: int) -> Any:
    """It keeps its type, on which a template may branch, or fail."""
    if keyword in ("enum", "required"):
        return [*value, _with_mark(value[0], "", mark)]
    if isinstance(value, dict) and keyword not in ("", "const"):
        return value | {str(mark): {}}
    return f"{value}{mark}" if isinstance(value, str) else mark


def _rename(keys: list[tuple[SchemaPlace, str]]) -> None:
    names: dict[int, dict[str, str]] = defaultdict(dict)  # for each object
    for place, name in keys:
        names[id(place.parent)][place.step] = name
    for schema in {id(place.parent): place.parent for place, _ in keys}.values():
        new = names[id(schema)]
        schema["properties"] = {new.get(key, key): value for key, value in schema["properties"].items()}
        if required(schema):
            schema["required"] = [new.get(str(key), key) for key in required(schema)]
