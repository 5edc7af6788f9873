"""Derives a Format from what a chat template writes for probe calls. The result is a guess, to be proved."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from maskdecode.formats.known import FORMATS
from maskdecode.formats.record import Format, KeywordArguments, XmlArguments
from maskdecode.formats.spelling import (
    HASH,
    ID,
    INDEX,
    NAME,
    NUMBER,
    SLOT,
    SPACING,
    leading_tag,
    parts,
    without_spaces,
)
from maskdecode.templates.prober import ID_STEM, KEYS, TOOL, Underivable, between
from maskdecode.templates.surroundings import Surroundings

DERIVED = "template"
"""The name of a format that is none of the known ones."""

_FIRST, _SECOND = KEYS[:2]
_NUMBERS = {_FIRST: 771, _SECOND: 772}
_JSON = re.compile(rf'\{{\s*"{_FIRST}"\s*:(\s*)771\s*,\s*"{_SECOND}"\s*:\s*772\s*\}}')
_OF_EACH_TYPE = dict(zip(KEYS, ("zqva", 771, True, None, {"zqin": "zq\\\n"}, ["zqitem"]), strict=True))
_STARTS_OF_EACH_TYPE = ("zqva", "771", "[Tt]rue", "null|None", "[{]", r"\[")


class _Arguments(NamedTuple):
    written: str  # the arguments of _NUMBERS, as far as they are no part of `middle` or `tail`
    fields: dict[str, Any]  # of the Format


def derive(around: Surroundings) -> Format:
    """Raises Underivable, or the MaskdecodeError of a Format that cannot be followed."""
    pieces, identity = around.pieces, _id_slot(around)
    one = around.calls([(TOOL, _NUMBERS)])
    arguments = _arguments(around, one)

    def calls(count: int) -> list[str]:
        """The texts around the arguments, with slots for all but the indexes."""
        text = one if count == 1 else around.calls([(TOOL, _NUMBERS)] * count)
        stretches = text.split(arguments.written)
        if len(stretches) != count + 1:
            raise Underivable
        return [re.sub(rf"{ID_STEM}\d", identity, stretch.replace("#", HASH)) for stretch in stretches]

    try:
        first, joint, last = calls(2)
    except Underivable:
        first, last = calls(1)
        joint = None
    if joint and re.search(r"\d", joint):
        first, joint, last = _with_indexes(calls(3))

    before, found, middle = first.partition(TOOL)
    if not found:
        raise Underivable
    margin = before.removesuffix(before.lstrip(SPACING))
    before = before.removeprefix(margin)
    tag = leading_tag(before, around.tokens)
    opening = tag or SLOT.split(before)[0].rstrip(SPACING + '"')
    rest = before.removeprefix(opening)
    if joint is None:
        tail, separator, head = last.rstrip(SPACING), None, rest.lstrip(SPACING)
    else:
        onward = joint.partition(TOOL)[0]
        tail = pieces.common_start([last, onward]).rstrip(SPACING)
        head = pieces.common_end([rest, onward.removeprefix(tail)]).lstrip(SPACING)
        separator = onward.removeprefix(tail).removesuffix(head)
    derived = Format(
        DERIVED,
        opening.replace(HASH, "#"),
        rest.removesuffix(head),
        head,
        middle.replace(TOOL, NAME),
        tail,
        separator,
        closing=last.removeprefix(tail).rstrip(SPACING),
        prose_first=bool(tag or around.text) or (len(opening) > 2 and opening[0] not in "{["),
        margin=around.margin or margin,
        thinking=around.thinking,
        thinking_closes_alone=around.closes_alone,
        text=around.text,
        preamble=around.preamble,
        ends=around.ends,
        headers=around.headers,
        **arguments.fields,
    )
    return next((_named(derived, known) for known in FORMATS.values() if _is_like(derived, known)), derived)


def _id_slot(around: Surroundings) -> str:
    """Mistral's templates take ids of one length alone."""
    try:
        if ID_STEM * 2 in around.calls([(TOOL, _NUMBERS)], id_stem=ID_STEM * 2):
            return ID
    except Underivable:
        pass
    return f"{{id:{len(ID_STEM) + 1}}}"


def _with_indexes(stretches: list[str]) -> tuple[str, str, str]:
    """A number that differs between the two joints of three calls counts them."""
    first, joint, later, last = (re.split(r"(?<!id:)(\d+)", text) for text in stretches)
    if len(joint) != len(later):
        raise Underivable
    slots = {}
    for at in range(1, len(joint), 2):
        if joint[at] != later[at]:
            slots[at] = int(joint[at])
    # A joint starts as the last stretch does, and ends as the first.
    for at, value in slots.items():
        from_end = at - len(joint)
        is_in_first = -from_end < len(first) and first[from_end] == str(value - 1)
        if is_in_first and first[from_end + 1] == joint[at + 1]:
            joint[at] = first[from_end] = INDEX if value == 1 else NUMBER
        elif at < len(last):
            joint[at] = last[at] = INDEX if value == 0 else NUMBER
    return "".join(first), "".join(joint), "".join(last)


def _arguments(around: Surroundings, one: str) -> _Arguments:
    if found := _JSON.search(one):
        return _Arguments(found[0], {"compact": not found[1]})
    strings = around.calls([(TOOL, {_FIRST: "zqva", _SECOND: "zqvb"})])
    typed = around.calls([(TOOL, _OF_EACH_TYPE)])
    to_number, to_string = between(one, _FIRST, "771"), between(strings, _FIRST, "zqva")
    joint, behind = between(one, "771", _SECOND), one.partition("772")[2]
    quote = between(strings, "zqva", _SECOND).removesuffix(joint)
    members = _FIRST + between(one, _FIRST, "772") + "772"
    if len(joint.strip()) == 1:
        keywords = KeywordArguments(
            to_number,
            behind[:1],
            comma=joint.strip(),
            quote=quote,
            escaped=_is_escaped(around, quote),
            nested=not re.search("['\"]zqin", typed),
            python="True" in typed,
        )
        return _Arguments(members + keywords.end, {"keywords": keywords, "compact": joint == keywords.comma})

    pieces = around.pieces
    value_close = pieces.common_start([joint, behind])
    # The end of the call may begin as the next key does, but it does not stand before the first key.
    overlap = pieces.common_end([joint, one.partition(_FIRST)[0]]).lstrip(SPACING)
    key_open = joint.removeprefix(value_close)
    if not leading_tag(key_open, around.tokens) and len(overlap) > len(key_open):
        key_open, value_close = overlap, joint.removesuffix(overlap)
    behind = behind.removeprefix(value_close)
    spacing = behind.removesuffix(behind.lstrip(SPACING))
    end = _first_marker(around, behind.lstrip(SPACING))
    key_close, types = to_number, list[str]()
    if to_string != to_number + quote:
        key_close = pieces.common_start([to_number, to_string])
        for key, start in zip(KEYS, _STARTS_OF_EACH_TYPE, strict=True):
            label = re.match(rf"(?s)(.*)(?:{start})", between(typed, key + key_close, value_close))
            types.append(label[1] if label else "")
    python = "['zqitem']" in typed
    xml = XmlArguments(
        key_open, key_close, value_close, end, types=tuple(types), quoted=bool(quote), python=python
    )
    written = key_open + members + value_close + spacing + end
    return _Arguments(written, {"xml": xml, "compact": '"zqin":"' in typed})


def _first_marker(around: Surroundings, text: str) -> str:
    """What `text` starts with: a marker, or else signs and a word up to the signs that close it."""
    marker = re.match(r"[^\w\s]*[\w:-]*[^\w\s<]?|", text)
    return leading_tag(text, around.tokens) or (marker[0] if marker else "")


def _is_escaped(around: Surroundings, quote: str) -> bool:
    return quote in ("'", '"') and "zq\\\\zq" in around.calls([(TOOL, {_FIRST: "zq\\zq"})])


def _is_like(derived: Format, known: Format) -> bool:
    """Whether the two differ only in whitespace, and in what stands around the calls."""

    def essence(format: Format, middle: str) -> list[Any]:
        texts = [format.opening + format.lead + format.head, middle, format.tail, format.closing]
        if xml := format.xml:
            texts += xml.key_open, xml.key_close, xml.value_close, xml.end
        return [format.keywords, *([without_spaces(part) for part in parts(text)[::2]] for text in texts)]

    own = essence(derived, derived.middle)
    return any(own == essence(known, middle) for middle in (known.middle, *known.other_middles))


def _named(derived: Format, known: Format) -> Format:
    """The template's own spacing, with the known format's name and its other spellings."""
    if derived.opening + derived.lead + derived.head == known.opening + known.lead + known.head:
        onward = "" if derived.separator is None else derived.separator + derived.head
        separator = onward.removesuffix(known.head) if onward else None
        derived = replace(
            derived, opening=known.opening, lead=known.lead, head=known.head, separator=separator
        )
    middles = [text for text in (known.middle, *known.other_middles) if text != derived.middle]
    return replace(
        derived,
        name=known.name,
        tail=known.tail if parts(known.tail)[::2] == parts(derived.tail)[::2] else derived.tail,
        tags=known.tags,
        other_openings=known.other_openings,
        other_middles=tuple(middles) if known.other_middles else (),
        preamble=derived.preamble or (known.preamble if derived.text else None),
        ends=tuple(dict.fromkeys(derived.ends + known.ends)),
    )
