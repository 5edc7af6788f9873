"""How a quotation goes on, even where the model has changed some of it, as it does with quotation marks."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

END_OF_PASSAGE = b"\0"

RECENT = 384
"""How many of a quotation's last bytes are compared with its source."""

_MATCH_LENGTHS = (RECENT, 96, 48, 24, 16, 10)
_ANCHOR, _FURTHEST_ANCHOR = 16, 64  # behind a change, the place is found by a stretch before it
_LEAST_LIKENESS = 0.7
_MOST_PAIRS = 8_000  # of equal pieces; a grid of zeros has more, and would take longer to align than a pass

_ESCAPE = re.compile(rb"""\\([ntr"'\\/])""")
_ESCAPED = {b"n": b"\n", b"t": b"\t", b"r": b"\r"}
_JSON_STRING = re.compile(rb'"((?:[^"\\\n]++|\\.)*+)"?')
_PIECE = re.compile(rb"[\w\x80-\xff]+|\s+|.")


class Copy(NamedTuple):
    matched: int  # how many of the last bytes stand in the source too, but for the model's changes
    onward: bytes  # what follows them there, up to the end of its passage


class _Place(NamedTuple):
    source: bytes
    offset: int  # where the quotation has got to; a guess, if nothing is matched
    matched: int


def unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda found: _ESCAPED.get(found[1], found[1]), text)


def sources_in(text: bytes) -> tuple[bytes, bytes]:
    """What is quoted may stand in a JSON string, or as it is."""
    return END_OF_PASSAGE.join(map(unescaped, _JSON_STRING.findall(text))), text


def copy_from(sources: Sequence[bytes], written: bytes, limit: int) -> Copy | None:
    """At most about `limit` bytes, from the first source that has the longest end of `written`."""
    recent = written[-RECENT:]
    place = _likeliest_place(sources, recent)
    if place is None:
        return None
    if place.matched < len(recent) and (copy := _with_changes(place, recent, limit)):
        return copy
    return Copy(place.matched, _passage(place.source, place.offset, limit)) if place.matched else None


def _likeliest_place(sources: Sequence[bytes], recent: bytes) -> _Place | None:
    ends = [(0, length) for length in dict.fromkeys(min(length, len(recent)) for length in _MATCH_LENGTHS)]
    anchors = [(skipped, _ANCHOR) for skipped in range(_ANCHOR // 2, _FURTHEST_ANCHOR + 1, _ANCHOR // 2)]
    for skipped, length in ends + anchors:
        if length < _MATCH_LENGTHS[-1] or skipped + length > len(recent):
            continue
        stretch = recent[-skipped - length :][:length]
        for source in sources:
            stop = source.rfind(stretch) + length
            if length <= stop < len(source):
                return _Place(source, stop + skipped, 0 if skipped else length)
    return None


def _with_changes(place: _Place, recent: bytes, limit: int) -> Copy | None:
    """Aligns the quotation with its source, and makes the same changes in what follows."""
    start = max(place.offset - len(recent) - _ANCHOR, 0)
    stop = place.offset + (0 if place.matched else _ANCHOR)
    original = _PIECE.findall(place.source[start:stop])
    *quoted, unfinished = _PIECE.findall(recent)
    counts = Counter(original)
    if sum(counts[piece] for piece in quoted) > _MOST_PAIRS:
        return None
    alignment = SequenceMatcher(None, original, quoted, autojunk=False)
    *blocks, _ = alignment.get_matching_blocks()
    if sum(block.size for block in blocks) <= _LEAST_LIKENESS * len(quoted):
        return None

    changes: dict[bytes, bytes] = {}  # a piece that was later left alone stands for itself again
    for _, first, last, new_first, new_last in alignment.get_opcodes():
        if last - first == new_last - new_first:
            changes.update(zip(original[first:last], quoted[new_first:new_last], strict=True))

    reached = blocks[-1].a + len(quoted) - blocks[-1].b
    offset = start + sum(map(len, original[:reached]))
    pieces = [changes.get(piece, piece) for piece in _PIECE.findall(_passage(place.source, offset, limit))]
    if pieces and pieces[0].startswith(unfinished):
        return Copy(len(recent), b"".join(pieces).removeprefix(unfinished))
    return Copy(0, b"".join(pieces[1:]))


def _passage(source: bytes, start: int, limit: int) -> bytes:
    return source[start : start + limit].partition(END_OF_PASSAGE)[0]
