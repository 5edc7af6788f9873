"""Finds the last assistant turn in a sequence, reading backwards from its end."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from maskdecode.errors import MaskError
from maskdecode.formats.prose import opener, openings
from maskdecode.formats.spelling import INDEX, LONGEST_INDEX, NAME, filled, loose, parts
from maskdecode.formats.writing import up_to_name
from maskdecode.parser.codec import Codec
from maskdecode.parser.headers import TurnLayout, WrittenTurn, ids_between
from maskdecode.parser.trace import Trace


def open_turn(codec: Codec, ids: Any) -> list[int]:
    """The ids after the role header of the assistant turn that `ids` ends in; none if no turn is open.

    Without a header, a prompt that ends in the format's prefill counts as that prefill.
    """
    ids = _flat(ids)
    layout = codec.layout
    start, stop = next(layout.stretches(ids))
    turn = layout.behind_header(ids, start, stop)
    return turn if turn is not None else _trailing_prefill(codec, ids, start)


def last_turn(codec: Codec, ids_or_text: Any) -> WrittenTurn:
    """The last assistant turn, open or ended. Where there is no role header, the input is bare output."""
    layout = codec.layout
    if isinstance(ids_or_text, str):
        return _last_turn_of_text(codec, ids_or_text)
    ids = _flat(ids_or_text)
    for start, stop in layout.stretches(ids):
        turn = layout.behind_header(ids, start, stop)
        if turn is None:
            continue
        written = layout.up_to_end(turn + ids_between(ids, stop, len(ids)))
        # A header that has no control token can also be spelled within the turn.
        plain = [header.after for header in layout.headers if header.marker is None]
        if not plain:
            return written
        before = layout.spell(ids_between(ids, start, stop)).removesuffix(layout.spell(turn))
        return written._replace(spelling=_whole_turn(codec, before, written.spelling, plain))
    return layout.bare_output(ids_between(ids, 0, len(ids)))


def first_index(codec: Codec, ids: Any) -> int:
    """The index that the last turn gives its first call. 0 if it has none."""
    format = codec.format
    before, slot, after = (format.lead + format.head + NAME + format.middle).partition(INDEX)
    if not slot:
        return 0
    left = "".join(loose(parts(before)[-1])[-2:-1])  # the piece of markup on each side, if there is one
    right = "".join(loose(parts(after)[0])[1:2])
    turn = last_turn(codec, ids).spelling.decode(errors="replace")
    calls = turn[turn.find(format.opening) :]
    found = re.search(rf"{re.escape(left)}\s*([0-9]{{1,{LONGEST_INDEX}}})\s*{re.escape(right)}", calls)
    return int(found[1]) if found else 0


def _trailing_prefill(codec: Codec, ids: Any, start: int) -> list[int]:
    format, layout = codec.format, codec.layout
    longest_name = max((len(tool.name) for tool in codec.program.tools), default=0)
    reach = 64 + 4 * longest_name  # bytes, so also tokens
    tokens = ids_between(ids, max(start, len(ids) - reach), len(ids))
    tail = layout.spell(tokens)
    found = tail.rfind(format.opening.encode())
    if found < 0 or not format.opening:
        return []
    written = tail[found:].replace(b" ", b"")  # the format's spaces are optional
    for tool in codec.program.tools:
        whole = up_to_name(format, tool.name) + filled(format.middle, name=tool.name)
        if whole.encode().replace(b" ", b"").startswith(written):
            return layout.skip(tokens, found)
    return []


def _last_turn_of_text(codec: Codec, text: str) -> WrittenTurn:
    """Text cannot tell a control token from its spelling, so those that stand inside a call are text."""
    layout, vocabulary = codec.layout, codec.vocabulary
    text = text.encode(errors="replace").decode()
    if layout.has_inner_headers:
        pieces = vocabulary.markup_pattern.split(text)
        return last_turn(codec, vocabulary.encode_template(pieces, first=False))

    headers = [header for header in layout.header_texts if header in text]
    if headers and _is_bare(codec, text):
        headers = []
    start = max((text.rfind(header) + len(header) for header in headers), default=0)
    before, rest = text[:start], text[start:]
    end = _first_end(layout, rest)
    spelled = [header.encode() for header in headers]
    return WrittenTurn(_whole_turn(codec, before.encode(), rest[:end].encode(), spelled), end is not None)


def _whole_turn(codec: Codec, before: bytes, rest: bytes, headers: list[bytes]) -> bytes:
    """`rest` follows the last header. A turn that quotes it, anywhere but in prose, starts earlier.

    The machine has to take such a turn to its very end. So a message that opens a call, and leaves it open,
    does not swallow the header behind it.
    """
    found = (match.end() for header in headers for match in re.finditer(re.escape(header), before))
    starts = sorted({0, len(before), *found})
    for index, start in enumerate(starts[:-1]):
        trace = Trace.of_turn(codec.program, codec.program.leaves)
        is_quoted = all(
            trace.feed(before[left:right]) and trace.end.part != "text"
            for left, right in pairwise(starts[index:])
        )
        if is_quoted and trace.feed(rest) and trace.may_end:
            return before[start:] + rest
    return rest


def _is_bare(codec: Codec, text: str) -> bool:
    """Whether `text` is output alone. A prompt has a control token before any call."""
    layout, format = codec.layout, codec.format
    starts = [*(way.trigger for way in openings(format) if way.trigger), *map(opener, format.blocks)]
    if text.lstrip().startswith(tuple(starts)):
        return True
    before, opening, _ = text.partition(format.opening) if format.opening else ("", "", "")
    if not opening or any(header.marker is None for header in layout.headers):
        return False
    vocabulary = layout.vocabulary
    return layout.boundaries.isdisjoint(map(vocabulary.markup.get, vocabulary.markup_pattern.findall(before)))


def _first_end(layout: TurnLayout, text: str) -> int | None:
    """Where the first end token is that only padding, or another turn, follows."""
    vocabulary = layout.vocabulary
    spellings = (vocabulary.spell([token]).decode(errors="replace") for token in layout.ends)
    any_end = "|".join(re.escape(spelling) for spelling in spellings if spelling)
    if not any_end:
        return None
    for found in re.finditer(rf"(?:{any_end})\s*", text):
        if found.end() == len(text):
            return found.start()
        following = vocabulary.markup_pattern.match(text, found.end())
        opens_turn = following and vocabulary.markup[following[0]] in layout.boundaries
        if opens_turn and not _is_in_json_string(text, found.start()):
            return found.start()
    return None


def _is_in_json_string(text: str, offset: int) -> bool:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    _, opening, rest = line.partition('{"')
    unescaped = re.sub(r"\\.", "", opening + rest)
    return unescaped.count('"') % 2 == 1


def _flat(ids: Any) -> Any:
    """A list, array or tensor of one sequence, unread but for its shape."""
    shape = getattr(ids, "shape", None)
    if shape is None:
        if isinstance(ids, Sequence) and not isinstance(ids, str | bytes | bytearray):
            return ids
    elif len(shape) == 1:
        return ids
    elif len(shape) == 2 and shape[0] == 1:
        return ids[0]
    given = type(ids).__name__ if shape is None else f"shape {tuple(shape)}"
    raise MaskError(f"Expected the token ids of one sequence, not {given}. Pass one row, such as out[0].")
