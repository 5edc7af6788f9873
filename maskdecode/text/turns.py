"""Finds the last assistant turn in a sequence, reading backwards from its end."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from maskdecode.errors import MaskError
from maskdecode.formats.prose import opener, openings
from maskdecode.formats.spelling import INDEX, LONGEST_INDEX, NAME, filled, loose, parts
from maskdecode.text.codec import Codec
from maskdecode.text.headers import TurnLayout, WrittenTurn, ids_between
from maskdecode.text.prompting import up_to_name


def open_turn(codec: Codec, ids: Any) -> list[int]:
    """The ids after the role header of the assistant turn that `ids` ends in; none if no turn is open.

    Without a header, a prompt that ends in the format's prefill counts as that prefill.
    """
    ids, layout = _flat(ids), codec.layout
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
        if (turn := layout.behind_header(ids, start, stop)) is not None:
            return layout.up_to_end(turn + ids_between(ids, stop, len(ids)))
    return layout.bare_output(ids_between(ids, 0, len(ids)))


def first_index(codec: Codec, ids: Any) -> int:
    """The index that the last turn gives its first call. 0 if it has none."""
    wire = codec.wire
    before, slot, after = (wire.lead + wire.head + NAME + wire.middle).partition(INDEX)
    if not slot:
        return 0
    left, right = "".join(loose(parts(before)[-1])[-2:-1]), "".join(loose(parts(after)[0])[1:2])
    turn = last_turn(codec, ids).spelling.decode(errors="replace")
    calls = turn[turn.find(wire.opening) :]
    found = re.search(rf"{re.escape(left)}\s*([0-9]{{1,{LONGEST_INDEX}}})\s*{re.escape(right)}", calls)
    return int(found[1]) if found else 0


def _trailing_prefill(codec: Codec, ids: Any, start: int) -> list[int]:
    wire, layout = codec.wire, codec.layout
    reach = 64 + max((len(tool.name) for tool in codec.program.tools), default=0) * 4  # bytes, so also tokens
    tokens = ids_between(ids, max(start, len(ids) - reach), len(ids))
    tail = layout.spell(tokens)
    found = tail.rfind(wire.opening.encode())
    if found < 0 or not wire.opening:
        return []
    written = tail[found:].replace(b" ", b"")  # the format's spaces are optional
    for tool in codec.program.tools:
        whole = up_to_name(wire, tool.name) + filled(wire.middle, name=tool.name)
        if whole.encode().replace(b" ", b"").startswith(written):
            return layout.skip(tokens, found)
    return []


def _last_turn_of_text(codec: Codec, text: str) -> WrittenTurn:
    """Text cannot tell a control token from its spelling, so those that stand inside a call are text."""
    layout, spellings = codec.layout, codec.vocabulary.spellings
    ends = [spellings[token].decode(errors="replace") for token in layout.ends if token < len(spellings)]
    ends = [end for end in ends if end]
    starts = [found + len(header) for header in layout.header_texts if (found := text.rfind(header)) >= 0]
    if layout.has_inner_headers:
        vocabulary = codec.vocabulary
        pieces = vocabulary.markup_pattern.split(text.encode(errors="replace").decode())
        return last_turn(codec, vocabulary.encode_template(pieces, first=False))
    if starts and not _is_bare(codec, text):
        text = text[max(starts) :]

    ended = False
    if ends and (end := _first_end(text, ends, layout)) is not None:
        text, ended = text[:end], True
    return WrittenTurn(text.encode(errors="replace"), ended)


def _is_bare(codec: Codec, text: str) -> bool:
    """Whether `text` is output alone. A prompt has a control token before any call."""
    layout, wire = codec.layout, codec.wire
    starts = [*(way.trigger for way in openings(wire) if way.trigger), *map(opener, wire.blocks)]
    if text.lstrip().startswith(tuple(starts)):
        return True
    before, opening, _ = text.partition(wire.opening) if wire.opening else ("", "", "")
    if not opening or any(header.marker is None for header in layout.headers):
        return False
    vocabulary = layout.vocabulary
    return layout.boundaries.isdisjoint(map(vocabulary.markup.get, vocabulary.markup_pattern.findall(before)))


def _first_end(text: str, ends: list[str], layout: TurnLayout) -> int | None:
    """Where the first end token is that only padding, or another turn, follows."""
    markup = layout.vocabulary.markup
    for found in re.finditer(rf"(?:{'|'.join(map(re.escape, ends))})\s*", text):
        following = layout.vocabulary.markup_pattern.match(text, found.end())
        if found.end() < len(text) and not (following and markup[following[0]] in layout.boundaries):
            continue
        line = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        in_string = '{"' in line and re.sub(r"\\.", "", line[line.find('{"') :]).count('"') % 2
        if not in_string or found.end() == len(text):
            return found.start()
    return None


def _flat(ids: Any) -> Any:
    """A list, array or tensor of one sequence, unread but for its shape."""
    shape = getattr(ids, "shape", None)
    if shape is not None and len(shape) == 2 and shape[0] == 1:
        return ids[0]
    is_sequence = isinstance(ids, Sequence) and not isinstance(ids, str | bytes | bytearray)
    if len(shape) == 1 if shape is not None else is_sequence:
        return ids
    given = type(ids).__name__ if shape is None else f"shape {tuple(shape)}"
    raise MaskError(f"Expected the token ids of one sequence, not {given}. Pass one row, such as out[0].")
