"""What ends free text, or may not stand in it. The mask and the parser take the same answers from here."""

import re
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

from maskdecode.formats.record import Format, Markers, XmlArguments
from maskdecode.formats.spelling import HASH, MARKER, NAME, SLOT, SPACING, leading_tag, parts, without_spaces

_DISTINCTIVE = 5  # characters, from which a fixed text is unlikely to be prose


class Opening(NamedTuple):
    """One way to the first name of a turn: `trigger` settles that a call has begun, and `rest` follows."""

    trigger: str
    rest: str
    anywhere: bool  # then the trigger is exact. Otherwise it starts the turn, and its whitespace is free


class Signature(NamedTuple):
    """The text around a name that gives a call away when its opening is missing. Slots stand for words."""

    text: str
    anywhere: bool


@lru_cache(maxsize=64)
def openings(format: Format) -> tuple[Opening, ...]:
    """The format's own comes first."""
    found = [Opening(format.opening, format.lead + format.head, format.prose_first and not format.text)]
    for text in format.other_openings:
        tag = "" if format.text else leading_tag(text, format.tags)
        trigger = tag or SLOT.split(text)[0].rstrip(SPACING + '"')
        anywhere = not format.text and (bool(tag) or format.prose_first)
        found.append(Opening(trigger.replace(HASH, "#"), text.removeprefix(trigger), anywhere))
    # A model that drops the outer tag goes on with the call's own, which can open the call as well.
    head = format.head.lstrip(SPACING)
    trigger = leading_tag(head, format.tags)
    if not trigger and head.startswith("<"):
        trigger = SLOT.split(head)[0].rstrip(SPACING)
    is_apart = format.opening not in trigger and trigger not in format.opening and HASH not in trigger
    if found[0].anywhere and len(trigger) >= _DISTINCTIVE and is_apart:
        found.append(Opening(trigger, head.removeprefix(trigger), anywhere=True))
    return tuple(found)


def opener(block: Markers) -> str:
    """The exact text that opens a block. Whitespace is part of it where nothing else ends its last word."""
    text = block.open.strip(SPACING)
    return block.open.lstrip(SPACING) if text[-1].isalnum() else text


def closer(format: Format, block: Markers) -> tuple[str, str]:
    """The text that ends a block, and the markup that follows it."""
    text = block.close.lstrip(SPACING)
    trigger = leading_tag(text, format.tags) or text.rstrip(SPACING)
    return trigger, text.removeprefix(trigger).replace("#", HASH)


def closing_marker(format: Format) -> str | None:
    """The marker that each call ends in, if there is one."""
    ending = ((format.xml.end if format.xml else "") + parts(format.tail)[-1]).rstrip(SPACING)
    markers = (*format.tags, *MARKER.findall(ending))
    return max((marker for marker in markers if ending.endswith(marker)), key=len, default=None)


def banned_in_thinking(format: Format) -> set[str]:
    """A model may draft a call while it thinks, but it closes the block before it makes one."""
    banned = set(format.tags) if format.text else set()
    if openings(format)[0].anywhere:
        banned.add(format.opening)
    return banned | _thinking_markers(format)


def banned_in_text(format: Format) -> set[str]:
    """The markers that belong to calls and to thinking, unless they lead on from the text."""
    ending = closing_marker(format) or next(iter(MARKER.findall(format.tail + format.closing)), None)
    closers = [closer(format, block)[0] for block in format.blocks]
    triggers = [opening.trigger for opening in openings(format) if opening.anywhere]
    banned = {*format.tags, ending, *closers, *triggers, *_thinking_markers(format)}
    return {text for text in banned if text}


def _thinking_markers(format: Format) -> set[str]:
    if not format.thinking:
        return set()
    text = opener(format.thinking)
    return {leading_tag(text, format.tags) or text, closer(format, format.thinking)[0]}


def thinking_starts(format: Format) -> list[str]:
    """The texts that show, at the start of a turn, that it thinks or passes over thinking."""
    if not format.thinking:
        return []
    trigger, _ = closer(format, format.thinking)
    return [opener(format.thinking), trigger] if format.thinking_closes_alone else [opener(format.thinking)]


def padding(format: Format, adds_space: bool, *, after_thinking: bool) -> str:
    """What templates and tokenizers put before bare text. Each character may be left out, and is not text."""
    space = " " if adds_space else ""
    if format.text or not format.thinking:
        return space
    if after_thinking:
        return space + "\n\n"
    return space + format.thinking.open.removesuffix(format.thinking.open.lstrip(SPACING))


def signature(format: Format) -> Signature | None:
    """None where a marker that is banned in text gives every call away."""
    before, _, after = (format.head + NAME + format.middle).rpartition(NAME)
    if len(without_spaces(format.head)) < _DISTINCTIVE and NAME not in format.middle:
        before = format.opening.replace("#", HASH) + format.lead + format.head
    markers = re.compile("|".join([*map(re.escape, format.tags), MARKER.pattern]))
    before = markers.split(before)[-1].strip(SPACING)
    after = SLOT.split(markers.split(after)[0])[0].strip(SPACING)
    if after and len(without_spaces(before)) >= _DISTINCTIVE:
        # Were a key's colon needed, a model would get round the ban with a space before it.
        return Signature(before + NAME + re.sub('(?<=\\w"):$', "", after), anywhere=True)
    if after and format.keywords:
        return Signature(before + NAME + after + NAME + format.keywords.assign.strip(SPACING), anywhere=False)
    return None


class RawEndings(NamedTuple):
    """How a raw value ends between XML tags."""

    usual: str
    misplaced: tuple[str, ...]  # the closing tag without the whitespace before it, and then one of `starts`
    starts: tuple[str, ...]  # none, or as much of `key_open` and of `end` as tells them from all else
    banned: tuple[str, ...]  # what shows that the closing tag was dropped


@lru_cache(maxsize=64)
def raw_endings(xml: XmlArguments) -> RawEndings:
    usual, tag = xml.value_close.rstrip(SPACING), xml.value_close.strip(SPACING)
    key_open, end = xml.key_open.lstrip(SPACING), xml.end.lstrip(SPACING)
    next_key = xml.value_close.removeprefix(usual) + xml.key_open
    banned = (next_key,) if len(key_open) >= _DISTINCTIVE and not key_open[0].isalnum() else ()

    def start(text: str, rival: str) -> str:
        return text[: max(len(commonprefix([text, other])) for other in (rival, tag)) + 1]  # noqa: RUF071

    starts = start(key_open, end), start(end, key_open)
    are_apart = len({text[-1] for text in (*starts, usual)}) == 3 and {key_open, end}.isdisjoint(starts)
    if usual == tag or not are_apart or not all(text.isascii() and len(text) < 8 for text in starts):
        return RawEndings(usual, (), (), banned)
    misplaced = tuple(tag + spacing + text for spacing in ("", " ", "\n", "\n\n") for text in starts)
    return RawEndings(usual, misplaced, starts, banned)
