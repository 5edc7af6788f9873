"""A program under a choice that brings values or an answer: the same tables, and a few more fragments."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

from maskdecode.compiler.fragments import ANSWER, Fragment, fragment_of, narrowed_fragment, prelude_of
from maskdecode.compiler.program import Program, with_fragments, with_only_an_answer
from maskdecode.errors import ChoiceError
from maskdecode.formats import Format
from maskdecode.formats.prose import openings
from maskdecode.formats.spelling import MARKER
from maskdecode.schema.diagnostics.ineffective import refuse_non_schema
from maskdecode.schema.narrowing import (
    Place,
    UnknownArgument,
    find_place,
    narrowings_of,
    refusal,
    refuse_idle,
)
from maskdecode.schema.normalise.normal import NARROWING_PATH
from maskdecode.schema.shapes import Unenforced
from maskdecode.spec.choice import Choice
from maskdecode.spec.patterns import matches
from maskdecode.spec.per_turn import Values

_Narrowings = dict[str, list[tuple[Place, Any]]]
"""By tool: each place, and the schema that it must meet as well."""


def program_under(base: Program, choice: Choice) -> tuple[Program, list[Unenforced]]:
    """Also returns what the mask cannot enforce of the choice's own schemas."""
    prelude, allowed = prelude_of(base.settings), base.allowed(choice)
    narrowings = _read_values(base, choice.values) if choice.values else {}
    narrowed = {
        name: narrowed_fragment(base.fragments[name], [place.within(rule) for place, rule in rules], prelude)
        for name, rules in narrowings.items()
        if name in allowed
    }
    gaps = [gap for name, fragment in narrowed.items() for gap in _new_gaps(fragment, base.fragments[name])]
    if choice.mode in ("required", "specified") and all(
        name in narrowed and not narrowed[name].words for name in allowed
    ):
        places = dict.fromkeys(place.name for name in allowed[:3] for place, _ in narrowings[name])
        raise ChoiceError(
            f"{choice!r} demands a call, but nothing is left for {' and '.join(places)}. Give a value that "
            "fits, allow another tool, or use auto()."
        )
    if choice.answer:
        refuse_non_schema(choice.answer.declared.enforced)
    answer = fragment_of(ANSWER, choice.answer.schema, prelude) if choice.answer else None
    if answer and answer.is_bare and allowed:
        raise ChoiceError("Bare text cannot be told from a call. Use text() for a turn of its own.")
    if answer and answer.is_bare and not answer.words:
        raise ChoiceError(f"No text satisfies {choice!r}, or none that is unlike the format's own markup.")
    if answer and not answer.words:
        raise ChoiceError(f"No value satisfies the answer {choice.answer!r}. Correct its schema.")
    if answer:
        _refuse_names_like_answers(base.format, allowed)
    program = (
        with_only_an_answer(base, answer)
        if answer and not allowed
        else with_fragments(base, narrowed, answer)
    )
    return program, gaps + list(answer.unenforced if answer else ())


def _refuse_names_like_answers(format: Format, names: tuple[str, ...]) -> None:
    """Inside a string of an answer, the mask follows a name byte by byte."""
    is_json = any(
        way.trigger.startswith(("{", "[")) and not MARKER.match(way.trigger) for way in openings(format)
    )
    for name in names if is_json and format.middle.startswith('"') else ():
        if not name.isascii():
            raise ChoiceError(
                f"In the {format.name} format a call begins like an answer, and only an ASCII name tells "
                f"them apart. Rename or exclude {name!r}."
            )


def _new_gaps(narrowed: Fragment, original: Fragment) -> Iterator[Unenforced]:
    """That values leave a key or a branch unsatisfiable is what they are for."""
    for gap in narrowed.unenforced:
        is_own = gap.path.startswith(NARROWING_PATH)
        if is_own and gap.kind == "malformed":
            raise ChoiceError(
                f"The values for {gap.tool!r} have {gap.keyword!r} at {gap.path!r}: {gap.reason}."
            )
        if (is_own or gap.keyword != "schema") and gap not in original.unenforced:
            yield gap


def _read_values(base: Program, values: Values) -> _Narrowings:
    narrowings: _Narrowings = defaultdict(list)
    for pattern in values:
        names = [base.tools[index].name for index in sorted(matches((pattern,), base.indices))]
        for argument, rules in values.rules(pattern).items():
            places = _places(base, names, argument)
            for rule in rules:
                refuse_idle([place for _, place in places], rule)
            for (name, place), rule in product(places, rules):
                narrowings[name] += narrowings_of(place, rule)
                if isinstance(rule, list) and base.fragments[name].unenforced:
                    _check_in_full(base.fragments[name], place, rule)
    return narrowings


def _places(base: Program, names: list[str], argument: str) -> list[tuple[str, Place]]:
    """Of the tools that a pattern matches, at least one must have the argument."""
    places, refusals = [], []
    for name in names:
        try:
            places.append((name, find_place(name, base.fragments[name].root, argument)))
        except UnknownArgument as unknown:
            refusals.append(unknown)
    if not places:
        raise ChoiceError(str(max(refusals, key=lambda refusal: refusal.has_near_miss)))
    return places


def _check_in_full(fragment: Fragment, place: Place, allowed: list[Any]) -> None:
    """The normal form has let these values through, but it lacks some of this tool's keywords."""
    for value in allowed:
        is_item = place.items and not isinstance(value, list) and value is not None
        arguments, path = (place._replace(steps=(*place.steps, None)) if is_item else place).holding(value)
        for error in fragment.validator.errors(arguments):
            if error.startswith((f"{path}:", f"{path}/")):
                raise refusal(place, value, f" ({error})")
