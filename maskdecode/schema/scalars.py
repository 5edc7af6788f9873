"""The strings, numbers, booleans and null that a term admits."""

import math
import re
from collections.abc import Hashable, Iterable
from fractions import Fraction
from functools import lru_cache
from typing import Any

from maskdecode.schema.automata import (
    ANY_TEXT,
    MAX_STATES,
    Dfa,
    TooManyStates,
    accepts,
    concatenate,
    from_words,
    intersect,
    unite,
)
from maskdecode.schema.dialects import Gap, is_number
from maskdecode.schema.limits import MAX_COUNT
from maskdecode.schema.numbers import MAX_MULTIPLE, Bound, number_shape, number_spellings
from maskdecode.schema.regex import UnsupportedPattern, compile_pattern
from maskdecode.schema.shapes import Literals, Number, Shape, Strings, Text
from maskdecode.schema.string_formats import format_shape
from maskdecode.schema.terms import Term
from maskdecode.schema.text import text_shape

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS: dict[str, dict[str, bool | None]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}


def scalar_shapes(term: Term, gaps: list[Gap]) -> list[Shape]:
    listed = listed_scalars(term)
    shapes: list[Shape] = []
    if "string" in term.types:
        shapes += string_shapes(term, listed, gaps)
    if "integer" in term.types:
        shapes += _number_shapes(term, listed, gaps)
    words = [
        spelling
        for name, values in _WORDS.items()
        if name in term.types
        for spelling, value in values.items()
        if listed is None or _identity(value) in listed
    ]
    if words:
        shapes.append(Literals(frozenset(words)))
    return shapes


def listed_scalars(term: Term) -> dict[Hashable, Any] | None:
    """The scalars in every `enum` of the term, by their identity in JSON; None if it has no `enum`."""
    common = None
    for part in term.parts:
        if (values := part.keywords.get("enum")) is not None:
            part.document.budget.spend(len(values) // 10, part.path)
            if part.lists_only_strings:
                listed = dict(zip(values, values, strict=True))
            else:
                listed = {_identity(value): value for value in values if not isinstance(value, dict | list)}
            common = listed if common is None else {key: listed[key] for key in listed if key in common}
    return common


def _identity(scalar: Any) -> Hashable:
    return (scalar,) if isinstance(scalar, bool) else scalar  # in JSON, 1 is 1.0 but not true


def count_range(term: Term, least: str, most: str) -> tuple[int, int | None]:
    """The tightest of a pair of keywords such as minItems and maxItems, as a register holds them."""
    low, high = 0, MAX_COUNT
    for part in term.parts:
        low = max(low, part.keywords.get(least, 0))
        high = min(high, part.keywords.get(most, MAX_COUNT))
    if low >= MAX_COUNT:
        return 1, 0  # no call is that long
    return low, high if high < MAX_COUNT else None


# Strings


def string_shapes(term: Term, listed: dict[Hashable, Any] | None, gaps: list[Gap]) -> list[Strings | Text]:
    words = None if listed is None else [word for word in listed if isinstance(word, str)]
    low, high = count_range(term, "minLength", "maxLength")
    if words == [] or (high is not None and low > high):
        return []
    rules = tuple((keyword, value) for keyword in ("format", "pattern") for value in term.values(keyword))
    text, relaxed = _text(rules, low, high)
    if len(rules) > 1:  # unions multiply these intersections, and each costs far more than a step
        states = (len(text.language.edges) if text else 0) + len(relaxed) * MAX_STATES
        part = term.parts[0]
        part.document.budget.spend_once(rules, 20 * len(rules) + states, part.path)
    if text is None:
        return []
    if words is not None and not (words := _admitted(text, words)):
        return []
    for keyword, value, reason in relaxed:
        gaps += [part.gap(keyword, reason) for part in term.parts if part.keywords.get(keyword) == value]
    return [text if words is None else Strings(frozenset(words))]


def _admitted(text: Text, words: list[str]) -> list[str]:
    if text == Text() and not _SURROGATE.search("".join(words)):
        return words
    return [word for word in words if admits(text, word)]


def admits(shape: Strings | Text, word: str) -> bool:
    if isinstance(shape, Strings):
        return word in shape.values
    if len(word) < shape.min_length or (shape.max_length is not None and len(word) > shape.max_length):
        return False
    return (shape.language is ANY_TEXT and word.isascii()) or accepts(shape.language, word)


@lru_cache(maxsize=1024)
def pattern_language(pattern: str) -> Dfa | str:
    """The strings that `pattern` is found in, or the reason why no automaton here can tell."""
    try:
        return compile_pattern(pattern)
    except (UnsupportedPattern, TooManyStates) as reason:
        return str(reason)


@lru_cache(maxsize=1024)
def _text(
    rules: tuple[tuple[str, str], ...], low: int, high: int | None
) -> tuple[Text | None, tuple[tuple[str, str, str], ...]]:
    """The strings under all rules and lengths, and the keyword, value and reason of each rule left out."""
    text = text_shape(ANY_TEXT, low, high)
    relaxed = []
    for keyword, value in rules:
        found = format_shape(value) if keyword == "format" else pattern_language(value)
        if isinstance(found, str):
            relaxed.append((keyword, value, found))
        elif text and found:
            try:
                text = intersect_texts(text, Text(found) if isinstance(found, Dfa) else found)
            except TooManyStates as reason:
                relaxed.append((keyword, value, f"with the keywords beside it, {reason}"))
    return text, tuple(relaxed)


def intersect_texts(first: Text, second: Text) -> Text | None:
    highs = [text.max_length for text in (first, second) if text.max_length is not None]
    language = second.language if first.language is ANY_TEXT else intersect(first.language, second.language)
    return text_shape(language, max(first.min_length, second.min_length), min(highs, default=None))


# Numbers


def exact(number: int | float) -> Fraction:
    """The decimal that was written, rather than the double nearest to it."""
    return Fraction(number if isinstance(number, int) else repr(number))


def _number_shapes(
    term: Term, listed: dict[Hashable, Any] | None, gaps: list[Gap]
) -> list[Number | Literals]:
    lowers = [Bound(value, False) for value in term.values("minimum")]
    lowers += [Bound(value, True) for value in term.values("exclusiveMinimum")]
    uppers = [Bound(value, False) for value in term.values("maximum")]
    uppers += [Bound(value, True) for value in term.values("exclusiveMaximum")]
    lower = max(lowers, key=lambda bound: (bound.value, bound.exclusive), default=None)
    upper = min(uppers, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    integer = "number" not in term.types
    if listed is not None:
        steps = [exact(step) for step in term.values("multipleOf")] + [Fraction(1)] * integer
        return _listed_numbers(listed.values(), lower, upper, steps, integer)

    multiple, relaxed = _common_multiple(term, integer)
    try:
        shapes = _number_range(lower, upper, integer, multiple)
    except TooManyStates as reason:
        shapes = _number_range(None, None, integer, multiple)
        relaxed += [gap for keyword in _BOUNDS for gap in term.gaps(keyword, str(reason))]
    if shapes:
        gaps += relaxed
    return [*shapes]


@lru_cache(maxsize=1024)
def _number_range(
    lower: Bound | None, upper: Bound | None, integer: bool, multiple: int | None
) -> tuple[Number, ...]:
    shape = number_shape(
        integer=integer or multiple == 1, lower=lower, upper=upper, multiple_of=multiple or 1
    )
    if shape is None or integer or multiple != 1:
        return () if shape is None else (shape,)
    # A whole number may also end in ".0", as far as doubles hold every one.
    small = intersect(shape.language, compile_pattern(r"^-?\d{1,15}$"))
    return (Number(unite(shape.language, concatenate(small, from_words([".0"])))),)


def _common_multiple(term: Term, integer: bool) -> tuple[int | None, list[Gap]]:
    """The whole number that every admitted value is a multiple of, if `multipleOf` gives one."""
    steps = [
        (part, exact(part.keywords["multipleOf"])) for part in term.parts if "multipleOf" in part.keywords
    ]
    if not integer and all(step.denominator > 1 for _, step in steps):
        return None, [part.gap("multipleOf", "only whole multiples are enforced") for part, _ in steps]
    multiple, relaxed = 1, []
    for part, step in steps:
        combined = math.lcm(multiple, step.numerator)  # p/q divides a whole number just when p does
        if combined <= MAX_MULTIPLE:
            multiple = combined
        else:
            relaxed.append(part.gap("multipleOf", f"multiples are enforced up to {MAX_MULTIPLE:,}"))
    return multiple, relaxed


def _listed_numbers(
    values: Iterable[Any], lower: Bound | None, upper: Bound | None, steps: list[Fraction], integer: bool
) -> list[Number | Literals]:
    spellings = [
        spelling
        for value in values
        if is_number(value)
        and (lower is None or value > lower.value or (value == lower.value and not lower.exclusive))
        and (upper is None or value < upper.value or (value == upper.value and not upper.exclusive))
        and all(exact(value) % step == 0 for step in steps)
        for spelling in number_spellings(value, integer)
    ]
    return [Literals(frozenset(spellings))] if spellings else []
