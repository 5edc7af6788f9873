"""The strings, numbers, booleans and null that a term admits."""

import math
import re
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from functools import partial
from typing import Any

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import (
    ANY_TEXT,
    MAX_STATES,
    Dfa,
    TooManyStates,
    accepts,
    complement,
    from_words,
    intersect,
    is_within,
)
from maskdecode.automata.grammar import compile_grammar
from maskdecode.automata.nfa import concatenate, unite
from maskdecode.automata.regex import UnsupportedPattern, compile_pattern, counted_form
from maskdecode.automata.work import SPARED, has_spent
from maskdecode.schema.limits import MAX_COUNT, RELAXING_SHARE
from maskdecode.schema.normalise.terms import Term
from maskdecode.schema.read.dialects import NUMBERS, Gap, Types, is_number
from maskdecode.schema.scalars.decimals import multiples_with_a_point, not_whole
from maskdecode.schema.scalars.lengths import text_shape
from maskdecode.schema.scalars.numbers import MAX_MULTIPLE, Bound, is_between, number_shape, number_spellings
from maskdecode.schema.scalars.string_formats import UNMASKED, format_shape
from maskdecode.schema.shapes import Literals, Number, Shape, Strings, Text
from maskdecode.spec.grammars import GrammarSource

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "notEnum")
_STRING_RULES = ("format", "pattern", "notFormat", "notPattern")
_ANY_STRING = Text()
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
    if not NUMBERS.isdisjoint(term.types):
        shapes += _number_shapes(term, listed, gaps)
    words = [
        spelling
        for name, values in _WORDS.items()
        if name in term.types
        for spelling, value in values.items()
        if (identity(value) not in _excluded(term) if listed is None else identity(value) in listed)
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
                listed = {identity(value): value for value in values if not isinstance(value, dict | list)}
            common = listed if common is None else {key: listed[key] for key in listed if key in common}
    if common and (excluded := _excluded(term)):
        return {key: value for key, value in common.items() if key not in excluded}
    return common


def _excluded(term: Term) -> frozenset[Any]:
    return frozenset().union(*term.values("notEnum"))


def identity(scalar: Any) -> Hashable:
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
    rules = tuple(
        (keyword, part.keywords[keyword])
        for keyword in _STRING_RULES
        for part in term.parts
        if keyword in part.keywords
    )
    if words is None and (refused := frozenset(w for w in _excluded(term) if isinstance(w, str))):
        rules += (("notEnum", refused),)
    spared: tuple[tuple[str, Any, str], ...] = ()
    if rules and has_spent(RELAXING_SHARE):  # formats are few, so they stay
        spared = tuple((keyword, value, SPARED) for keyword, value in rules if keyword != "format")
        rules = tuple(rule for rule in rules if rule[0] == "format")
    text, relaxed = _text(rules, low, high) if rules or low or high is not None else (_ANY_STRING, ())
    if len(rules) > 1:  # unions multiply these intersections, and each costs far more than a step
        states = (text.language.states if text else 0) + len(relaxed) * MAX_STATES
        part = term.parts[0]
        part.document.budget.spend_once(rules, 20 * len(rules) + states, part.path)
    if text is None:
        return []
    if words is not None:
        words = _admitted(text, words)
        if not words:
            return []
    for keyword, value, reason in relaxed + spared:
        owners = [part for part in term.parts if part.keywords.get(keyword) == value]
        gaps += [part.gap(keyword, reason) for part in owners] or term.gaps(keyword, reason)
    return [text if words is None else Strings(frozenset(words))]


def _admitted(text: Text, words: list[str]) -> list[str]:
    if text == _ANY_STRING and not _SURROGATE.search("".join(words)):
        return words
    return [word for word in words if admits(text, word)]


def admits(shape: Strings | Text, word: str) -> bool:
    if isinstance(shape, Strings):
        return word in shape.values
    if not is_within(len(word), shape.min_length, shape.max_length):
        return False
    return (shape.language is ANY_TEXT and word.isascii()) or accepts(shape.language, word)


@cached
def pattern_language(pattern: str) -> Dfa | str:
    """The strings that `pattern` is found in, or the reason why no automaton here can tell."""
    try:
        return compile_pattern(pattern)
    except (UnsupportedPattern, TooManyStates) as reason:
        return str(reason)


@cached
def pattern_text(pattern: str) -> Text | str | None:
    """As `pattern_language`, with a long repeat left to the length counter. None if no string matches."""
    try:
        if (counted := counted_form(pattern)) is None:
            return text_shape(compile_pattern(pattern))
        language, fewest, most = counted
        if fewest >= MAX_COUNT:
            return None
        return text_shape(language, fewest, None if most is None or most >= MAX_COUNT else most)
    except (UnsupportedPattern, TooManyStates) as reason:
        return str(reason)


@cached
def _text(
    rules: tuple[tuple[str, Any], ...], low: int, high: int | None
) -> tuple[Text | None, tuple[tuple[str, Any, str], ...]]:
    """The strings under all rules and lengths, and the keyword, value and reason of each rule left out."""
    text = text_shape(ANY_TEXT, low, high)
    relaxed = []
    for keyword, value in rules:
        try:
            found = _rule_text(keyword, value)
            if isinstance(found, str):
                relaxed.append((keyword, value, found))
            else:
                text = text and found and intersect_texts(text, found)
                if isinstance(value, GrammarSource) and (nests := compile_grammar(value).nests):
                    relaxed.append((keyword, value, nests))
        except TooManyStates as reason:
            relaxed.append((keyword, value, f"with the keywords beside it, {reason}"))
    return text, tuple(relaxed)


def _rule_text(keyword: str, value: Any) -> Text | str | None:
    """The strings that one keyword admits, or the reason why it is left out."""
    if isinstance(value, GrammarSource):
        grammar = compile_grammar(value)
        text = text_shape(grammar.language, grammar.min_length, grammar.max_length)
        if keyword == "pattern":
            return text
        return grammar.nests or text_shape(complement(without_counter(text)) if text else ANY_TEXT)
    if keyword == "pattern":
        return pattern_text(value)
    if keyword in ("format", "notFormat") and value in UNMASKED:
        return f"no automaton of a useful size tells a valid {value}"
    if keyword == "format":
        return format_shape(value) or Text()
    refused: Dfa | str
    if keyword == "notFormat":
        refused = without_counter(format_shape(value) or Text())
    else:
        refused = pattern_language(value) if keyword == "notPattern" else from_words(sorted(value))
    return refused if isinstance(refused, str) else text_shape(complement(refused))


def without_counter(text: Text) -> Dfa:
    """The same strings with the length bounds folded into states."""
    if (text.min_length, text.max_length) == (0, None):
        return text.language
    most = "" if text.max_length is None else text.max_length
    lengths = pattern_language(f"^[^]{{{text.min_length},{most}}}$")
    if isinstance(lengths, str):
        raise TooManyStates("its alternatives have long length bounds of their own")
    return intersect(text.language, lengths)


def intersect_texts(first: Text, second: Text) -> Text | None:
    highs = [text.max_length for text in (first, second) if text.max_length is not None]
    language = intersect(first.language, second.language)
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
    types = term.types & NUMBERS
    if listed is not None:
        steps = [exact(step) for step in term.values("multipleOf")]
        return _listed_numbers(listed.values(), lower, upper, steps, types)

    excluded = frozenset(filter(is_number, _excluded(term)))
    step, relaxed = _common_step(term)
    number_range = _spared if has_spent(RELAXING_SHARE) else _number_range
    shapes = number_range(lower, upper, excluded, types, step)
    if isinstance(shapes, str) and step and step.denominator > 1:
        relaxed += term.gaps("multipleOf", shapes)
        shapes = number_range(lower, upper, excluded, types, None)
    if isinstance(shapes, str):
        relaxed += [gap for keyword in _BOUNDS for gap in term.gaps(keyword, shapes)]
        whole_step = step if step and step.denominator == 1 else None
        shapes = _number_range(None, None, frozenset(), types, whole_step)
    assert not isinstance(shapes, str)
    if shapes:
        gaps += relaxed
    return [*shapes]


def _spared(*_: Any) -> str:
    return SPARED


@cached
def _number_range(
    lower: Bound | None, upper: Bound | None, excluded: frozenset[Any], types: Types, step: Fraction | None
) -> tuple[Number, ...] | str:
    """The shapes of those numbers, or the reason why they are too large to build."""
    try:
        shapes = _numbers(partial(number_shape, lower=lower, upper=upper, excluded=excluded), types, step)
        if "integer" not in types:
            shapes = [Number(intersect(shape.language, not_whole())) for shape in shapes if shape]
        return tuple(shape for shape in shapes if shape and shape.language.states)
    except TooManyStates as reason:
        return str(reason)


def _numbers(
    in_range: Callable[..., Number | None], types: Types, step: Fraction | None
) -> list[Number | None]:
    integer = "number" not in types
    if step is None:
        return [in_range(integer=integer)]
    if step.denominator > 1:
        numbers = in_range(integer=False)
        decimals = numbers and Number(multiples_with_a_point(numbers.language, step))
        return [in_range(integer=True, multiple_of=step.numerator), decimals]
    shape = in_range(integer=integer or step == 1, multiple_of=step.numerator)
    if shape is None or integer or step != 1:
        return [shape]
    # A whole number may also end in ".0", as far as doubles hold every one.
    small = intersect(shape.language, compile_pattern(r"^-?\d{1,15}$"))
    return [Number(unite(shape.language, concatenate(small, from_words([".0"]))))]


def _common_step(term: Term) -> tuple[Fraction | None, list[Gap]]:
    """What every admitted value is a multiple of, if `multipleOf` says."""
    common = None if "number" in term.types else Fraction(1)
    relaxed = []
    for part in term.parts:
        if "multipleOf" in part.keywords:
            step = exact(part.keywords["multipleOf"])
            if common:
                numerator = math.lcm(common.numerator, step.numerator)
                step = Fraction(numerator, math.gcd(common.denominator, step.denominator))
            if step.numerator <= MAX_MULTIPLE:
                common = step
            else:
                relaxed.append(part.gap("multipleOf", f"multiples are enforced up to {MAX_MULTIPLE:,}"))
    return common, relaxed


def _listed_numbers(
    values: Iterable[Any], lower: Bound | None, upper: Bound | None, steps: list[Fraction], types: Types
) -> list[Number | Literals]:
    spellings = [
        spelling
        for value in values
        if is_number(value)
        and ("integer" if value == int(value) else "number") in types
        and is_between(value, lower, upper)
        and all(exact(value) % step == 0 for step in steps)
        for spelling in number_spellings(value, "number" not in types)
    ]
    return [Literals(frozenset(spellings))] if spellings else []
