"""Another spelling of a listed value is no change of meaning: `Living Room` stands for `living_room`."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

from maskdecode.runtime.matcher import Matcher
from maskdecode_kernels.machine.layout import Lexeme, Markup, Phase, Role, State
from maskdecode_kernels.machine.machine import leave_markup

_SEPARATORS = " _-"
_SEPARATOR = re.compile(r"(?<=\d)[ _-]+(?=\d)|(?<![^\W_])-|-(?![^\W_])|([ _-])")
"""Only its group can be left out: `1-23` is not `12-3`, `-5` is not `5`, and `A-` is not `A`."""


def in_listed_value(matcher: Matcher) -> bool:
    """Whether it stands inside a string that must be one of a list."""
    position = matcher.position
    state, tables = position.state, position.program.tables.data
    is_before_answer = (
        state[State.PHASE] == Phase.MARKUP and tables[state[State.NODE] + Markup.ROLE] == Role.ANSWER_FOLLOWS
    )
    if is_before_answer:  # bare text has no quote, so its first token is inside already
        leave_markup(tables, state, Role.ANSWER_FOLLOWS)
    if state[State.PHASE] not in (Phase.STRING, Phase.RAW_VALUE):
        return False
    return bool(tables[state[State.LEXEME] + Lexeme.LISTED])


def respellings(matcher: Matcher, wanted: Sequence[int]) -> Iterator[list[int]]:
    """Each legal way to go as far through a listed value as the tokens `wanted`, the fewest changes first."""
    vocabulary = matcher.engine.codec.vocabulary
    text = vocabulary.spell(wanted).decode(errors="replace")
    if "\ufffd" in text or not vocabulary.control.isdisjoint(wanted):
        return
    seen = {""}
    for spelling in _spellings(matcher, text):
        if spelling not in seen:
            seen.add(spelling)
            yield vocabulary.encode(spelling)


def ends_a_word(matcher: Matcher, token: int) -> bool:
    codec = matcher.engine.codec
    first = codec.vocabulary.spell([token]).decode(errors="replace")[:1]
    return token in codec.end_ids or (first.isascii() and not first.isalnum() and first not in _SEPARATORS)


def begins_alike(start: str, text: str) -> bool:
    return bool(start) and _folded(text).startswith(_folded(start).rstrip("-"))


def is_respelling(wanted: Any, written: Any, listed: Collection[str]) -> bool:
    """Whether `written` says what `wanted` does, and no other of the `listed` strings could be meant."""
    if isinstance(wanted, str) and isinstance(written, str):
        return [each for each in listed if _folded(each) == _folded(wanted)] == [written]
    first, second = (each if isinstance(each, str) else json.dumps(each) for each in (wanted, written))
    try:
        return first.casefold() == second.casefold() or Decimal(first) == Decimal(second)
    except InvalidOperation:
        return False


def _folded(text: str) -> str:
    return _SEPARATOR.sub(lambda found: "" if found[1] else "-", text.casefold())


def _spellings(matcher: Matcher, wanted: str) -> Iterator[str]:
    """Those with the fewest changes first. What `wanted` has behind the value's end is left out."""
    if not wanted or not in_listed_value(matcher):
        yield ""
        return
    for start in _alternatives(wanted):
        trial = Matcher(matcher.engine, matcher.position)
        if all(map(trial.accept, matcher.engine.codec.vocabulary.encode(start))):
            for rest in _spellings(trial, wanted[1:]):
                yield start + rest


def _alternatives(wanted: str) -> list[str]:
    """What may stand for its first character. A separator comes or goes only before a letter."""
    first = wanted[0]
    if first in _SEPARATORS:
        others = [each for each in _SEPARATORS if each != first]
        return [first, *others, ""] if wanted[1:2].isalpha() else [first, *others]
    if not first.isalpha():
        return [first]
    cases = list(dict.fromkeys([first, first.lower(), first.upper()]))
    return cases + [separator + letter for separator in _SEPARATORS for letter in cases]
