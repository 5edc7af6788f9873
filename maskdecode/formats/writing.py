"""Calls as text, the way that a format's template writes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from maskdecode.formats.record import JSON_TYPES, Format, KeywordArguments, XmlArguments
from maskdecode.formats.spelling import filled, written_name

WrittenCall = tuple[str, Mapping[str, Any] | str, str]
"""A name, arguments and an id. Arguments that are a string are written as they are."""


def write_calls(format: Format, calls: Sequence[WrittenCall]) -> str:
    """From the format's `opening` to its `closing`. Where a turn holds one call, each gets a line."""
    texts = []
    for index, (name, arguments, identity) in enumerate(calls):
        slots: dict[str, Any] = {"name": name, "identity": identity, "index": index}
        if index and format.separator is not None:
            texts.append(filled(format.separator, **slots))
        else:
            if index:
                texts.append(filled(format.closing) + "\n")
            texts += format.opening, filled(format.lead, **slots)
        texts += (
            filled(format.head, **slots),
            written_name(name, format.middle),
            filled(format.middle, **slots),
        )
        written = arguments if isinstance(arguments, str) else write_arguments(format, arguments)
        texts += written, filled(format.tail, **slots)
    return "".join([*texts, filled(format.closing)]) if calls else ""


def up_to_name(format: Format, name: str) -> str:
    """A turn's first call, from its opening."""
    return format.opening + filled(format.lead + format.head) + written_name(name, format.middle)


def write_arguments(format: Format, arguments: Mapping[str, Any]) -> str:
    if xml := format.xml:
        return "".join(_element(format, xml, key, value) for key, value in arguments.items()) + xml.end
    if keywords := format.keywords:
        return _keywords(format, keywords, arguments, keywords.comma) + keywords.end
    return _json(format, dict(arguments))


def json_type(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean"
    if isinstance(value, str | int | float):
        return "string" if isinstance(value, str) else "number"
    return "object" if isinstance(value, Mapping) else "array"


def _json(format: Format, value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":") if format.compact else None)


def _element(format: Format, xml: XmlArguments, key: str, value: Any) -> str:
    label = xml.types[JSON_TYPES.index(json_type(value))] if xml.types else ""
    if isinstance(value, str) and not xml.quoted:
        written = value
    else:
        written = repr(value) if xml.python else _json(format, value)
    return f"{xml.key_open}{key}{xml.key_close}{label}{written}{xml.value_close}"


def _keywords(format: Format, keywords: KeywordArguments, members: Mapping[str, Any], comma: str) -> str:
    written = (f"{key}{keywords.assign}{_value(format, keywords, value)}" for key, value in members.items())
    return (comma if format.compact else comma + " ").join(written)


def _value(format: Format, keywords: KeywordArguments, value: Any) -> str:
    kind, quote = json_type(value), keywords.quote
    if kind == "string":
        if keywords.escaped:
            value = _json(format, value)[1:-1]
            value = value.replace('\\"', '"').replace("'", "\\'") if quote == "'" else value
        return f"{quote}{value}{quote}"
    if kind == "object" and keywords.nested:
        return "{" + _keywords(format, keywords, value, ",") + "}"
    if kind == "array" and keywords.nested:
        comma = "," if format.compact else ", "
        return "[" + comma.join(_value(format, keywords, item) for item in value) + "]"
    return repr(value) if keywords.python and kind in ("boolean", "null") else _json(format, value)
