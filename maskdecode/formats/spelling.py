"""How a format's texts divide: into slots, markers, and pieces between which whitespace is free."""

import re
import string
from collections.abc import Iterable
from functools import lru_cache
from json.encoder import encode_basestring

NAME, ID, INDEX, NUMBER = "{name}", "{id}", "{index}", "{number}"
HASH = "{#}"
"""A plain `#`, which alone stands for a character of an id."""

SLOT = re.compile(r"(\{(?:name|id|id:\d\d?|index|number)\})")
ID_CHARACTER = "#"
ID_MEMBER = re.compile(f'(, "\\w+": ")({ID_CHARACTER}+)"')
"""How a `tail` may start if the model writes an id for each call."""

SPACING = " \n"
ALPHANUMERIC = string.ascii_letters + string.digits
LONGEST_ID, LONGEST_INDEX = 40, 4

MARKER = re.compile(r"<[^<>\n\"={}]{1,60}>|\[/?[A-Z][A-Z_ ]{2,40}\]|\[\[[^\]\n\"={}]{1,60}\]\]")
"""What looks like a tag, whether or not it is a token."""


def slot_text(slot: str) -> tuple[str, int, int]:
    """The characters of an id or an index, and the fewest and the most of them."""
    if slot in (INDEX, NUMBER):
        return string.digits, 1, LONGEST_INDEX
    if slot == ID:
        return ALPHANUMERIC + "_-", 1, LONGEST_ID
    width = int(slot.removeprefix("{id:").removesuffix("}"))
    return ALPHANUMERIC, width, width


def parts(text: str) -> list[str]:
    """`[literal, slot, literal, ..., literal]`."""
    if member := ID_MEMBER.match(text):
        text = f'{member[1]}{{id:{len(member[2])}}}"{text[member.end() :]}'
    return [part.replace(HASH, "#") for part in SLOT.split(text)]


def filled(text: str, *, name: str = "", identity: str = "", index: int = 0) -> str:
    """`text` as it is written for one call."""
    known = {NAME: name, INDEX: str(index), NUMBER: str(index + 1)}

    def fill(slot: str) -> str:
        if slot in known:
            return known[slot]
        characters, fewest, most = slot_text(slot)
        return "".join(filter(characters.__contains__, identity)).rjust(fewest, "0")[-most:]

    return "".join(fill(part) if position % 2 else part for position, part in enumerate(parts(text)))


@lru_cache(maxsize=512)
def loose(literal: str) -> tuple[str, ...]:
    """`[spacing, piece, spacing, ..., spacing]`. Any whitespace may stand for a spacing, even an empty one.

    Pieces part where the literal has whitespace, around markers, and inside brackets.
    """
    found = [""]
    for token in re.finditer(rf"([{SPACING}]+)|({MARKER.pattern})|(?s:.)", literal):
        previous = found[-2] if len(found) > 1 else ""
        if token[1]:
            found[-1] += token[1]
        elif not previous or found[-1] or token[2] or token[0] in "}]" or _ends_piece(previous):
            found += token[0], ""
        else:
            found[-2] += token[0]
    return tuple(found)


def _ends_piece(piece: str) -> bool:
    return piece[-1] in "{[" or MARKER.fullmatch(piece) is not None


def leading_tag(text: str, tags: Iterable[str]) -> str:
    """The token, or else the marker, that `text` starts with. Empty if it starts with neither."""
    marker = MARKER.match(text)
    return max((tag for tag in tags if text.startswith(tag)), key=len, default=marker[0] if marker else "")


def without_spaces(text: str) -> str:
    return "".join(text.split())


def written_name(name: str, middle: str) -> str:
    """A tool's name as it stands before a format's `middle`: escaped if it is in a JSON string."""
    return encode_basestring(name)[1:-1] if middle.startswith('"') else name
