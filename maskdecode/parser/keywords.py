"""Python's values and keyword arguments, turned into JSON text as they arrive. `json` judges the result."""

import json
import re
import string

from maskdecode.formats import KeywordArguments
from maskdecode.parser.scanner import WHITESPACE, Scanner, Sink, Stopped, Unexpected, Waiting

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}

_BARE_RUN = re.compile(r"[0-9A-Za-z_.+-]*")
_STRING_RUNS = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_LONG_ESCAPE = re.compile("U00(0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4}")
_CLOSERS = {"{": "}", "[": "]"}


def inside_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def python_as_json(written: str) -> str:
    """`written` itself, if it is not one Python or JSON value."""
    source, pieces = Scanner(), list[str]()
    source.add(written)
    source.closed = True
    try:
        for _ in read_value(source, pieces.append):
            pass
    except (Stopped, Unexpected):
        return written
    return "".join(pieces) + source.take(len(written))


def read_value(source: Scanner, sink: Sink) -> Waiting[None]:
    """One value, in Python's spelling or JSON's."""
    yield from _read(source, sink, None)


def read_keywords(source: Scanner, sink: Sink, keywords: KeywordArguments) -> Waiting[None]:
    """Arguments up to and with their `end`, as one object."""
    sink("{")
    yield from _read(source, sink, keywords)


def _read(source: Scanner, sink: Sink, keywords: KeywordArguments | None) -> Waiting[None]:
    closers = [keywords.end] if keywords else []
    at_key = bool(keywords)
    while True:
        sink(" " if (yield from source.whitespace()) else "")
        character = yield from source.peek()
        at_top = keywords is not None and len(closers) == 1
        own = keywords if keywords and (at_top or keywords.nested) else None
        comma = keywords.comma if keywords and at_top else ","
        if closers and character == closers[-1]:
            source.take(1)
            sink("}" if at_top else character)
            closers.pop()
            at_key = False
        elif closers and character == comma:
            source.take(1)
            sink(",")
            at_key = at_top or closers[-1] == "}"
        elif own and at_key:
            yield from _bare_key(source, sink, own, (comma, closers[-1]))
            at_key = False
        elif closers and not own and character == ":":
            sink(source.take(1))
        elif character in _CLOSERS:
            sink(source.take(1))
            closers.append(_CLOSERS[character])
            at_key = character == "{"
        elif own and not own.escaped and (yield from source.accept(own.quote)):
            yield from _raw_string(source, sink, own)
        elif character in _STRING_RUNS:
            yield from _escaped_string(source, sink, source.take(1))
        else:
            word = yield from source.word(_BARE_RUN)
            if not word and own and source.stops_inside(own.quote):
                raise Stopped
            if not word:
                raise Unexpected(closers[-1] if closers else "a value")
            sink(PYTHON_LITERALS.get(word, word))
        if not closers:
            return


def _bare_key(
    source: Scanner, sink: Sink, keywords: KeywordArguments, signs: tuple[str, ...]
) -> Waiting[None]:
    pieces: list[str] = []
    assign = keywords.assign.rstrip(WHITESPACE)
    stop = yield from source.until((assign, *signs), pieces.append)
    if stop != assign:
        raise Unexpected(assign) if stop else Stopped
    source.take(len(assign))
    sink(f'"{inside_json_string("".join(pieces).rstrip(WHITESPACE))}": ')


def _raw_string(source: Scanner, sink: Sink, keywords: KeywordArguments) -> Waiting[None]:
    sink('"')
    if not (yield from source.until(keywords.string_endings, lambda text: sink(inside_json_string(text)))):
        raise Stopped
    source.take(len(keywords.quote))
    sink('"')


def _escaped_string(source: Scanner, sink: Sink, quote: str) -> Waiting[None]:
    sink('"')
    while True:
        yield from source.run(_STRING_RUNS[quote], lambda text: sink(inside_json_string(text)))
        if (yield from source.peek()) == quote:
            source.take(1)
            sink('"')
            return
        source.take(1)
        escaped = yield from source.peek()
        if escaped in "'x":
            sink("'" if source.take(1) == "'" else "\\u00")
        elif escaped == "U":
            sink((yield from _long_escape(source)))
        elif escaped in '"\\/bfnrtuNav01234567':  # the last few are Python's alone, which `json` refuses
            sink("\\" + source.take(1))
        else:
            sink("\\\\")  # as in Python, the backslash stands for itself


def _long_escape(source: Scanner) -> Waiting[str]:
    """From its `U`. One that names no character is passed on, for `json` to refuse."""
    written = source.take(1)
    while len(written) < len("U0010ffff") and (yield from source.peek()) in string.hexdigits:
        written += source.take(1)
    if not _LONG_ESCAPE.fullmatch(written):
        return "\\" + written
    return json.dumps(chr(int(written[1:], 16)))[1:-1]
