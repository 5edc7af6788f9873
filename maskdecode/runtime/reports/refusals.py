"""Which of a turn's calls the model did not mean. Such a call is refused, and nothing runs in its place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any

from maskdecode.compiler.program import Program
from maskdecode.parser.arguments import answer_in
from maskdecode.parser.trace import path_in, steps_in
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.reports.steering import Bend, Review, combined
from maskdecode.runtime.respelling import begins_alike, is_respelling
from maskdecode.schema.shapes import Object, Strings, Value, shapes_at
from maskdecode.spec.choice import Choice, steerable
from maskdecode.spec.reply import Call, Reply, Steered


@dataclass(frozen=True)
class Judgement:
    """A turn as it was written. Its `reply` has every call, the overruled ones too."""

    choice: Choice
    reply: Reply
    overruled: dict[int, list[Bend]]  # by call: the steps that changed its meaning, and its respellings
    stopped_in_call: bool  # the tokens ran out inside a call, which `reply` therefore lacks

    def with_refusals(self) -> Reply:
        """As a caller gets it."""
        refused = [
            replace(call, errors=[*call.errors, *reasons(call, self.overruled[index])])
            for index, call in enumerate(self.reply.calls)
            if index in self.overruled
        ]
        return with_refused(self.reply, refused, self.choice)


def with_refused(reply: Reply, refused: Sequence[Call], choice: Choice) -> Reply:
    """`reply` without the calls that have these ids, and with an error if its choice then lacks something."""
    ids = {call.id for call in refused}
    calls = [call for call in reply.calls if call.id not in ids]
    errors = reply.errors
    if reply.calls and not calls:
        if choice.mode in ("required", "specified"):
            errors = ["this turn must hold a call, and each that the model wrote was refused"]
        elif choice.answer:
            errors = ["there is no answer, only calls that were refused"]
    return replace(reply, calls=calls, refused=list(refused), errors=errors)


def reasons(call: Call, bends: Sequence[Bend]) -> list[str]:
    """One for each place."""
    found: dict[str, str] = {}
    for bend in bends:
        if bend.site == "opening":
            found.setdefault("opening", "the model wanted to write text, and no call")
        elif bend.site == "name":
            found.setdefault("name", f"the model wanted another tool, whose name begins {bend.wanted!r}")
        elif not bend.is_respelling:
            path = path_in(call.arguments, bend.members) or "/"
            found.setdefault(path, f"{path}: the model wanted {bend.wanted!r}, which is not allowed there")
    return list(found.values())


def judge(
    engine: Engine,
    choice: Choice,
    review: Review,
    reply: Reply,
    first_cut: int | None,
    answer_tools: Collection[str],
) -> Judgement:
    """`first_cut` is the first token of the output that a budget changed."""
    program = engine.program_for(choice)
    bends = [_at_cut_string(_checked(bend, program, reply), review, reply) for bend in review.bends]
    rules = _Rules(engine.program, choice, answer_tools)
    # Behind a cut the model wants the rest of its value. Such a call is marked as cut short.
    before_cut = [bend for bend in bends if first_cut is None or bend.position <= first_cut]
    overruled = {}
    for index, call in enumerate(reply.calls):
        own = [bend for bend in before_cut if bend.call == index]
        changes = [bend for bend in own if bend.is_respelling or rules.changes_meaning(bend, call)]
        if not all(bend.is_respelling for bend in changes):
            overruled[index] = changes
    # The markup behind the last call is no call of its own.
    in_markup = review.last_part == "markup" and (not reply.calls or review.calls_begun > len(reply.calls))
    stopped_in_call = reply.truncated and (in_markup or review.last_part in ("name", "arguments"))
    reported = [bend for bend in bends if not bend.is_respelling]
    return Judgement(choice, _annotated(reply, review, reported, first_cut), overruled, stopped_in_call)


def listed_at(root: Value, steps: Sequence[str | int]) -> set[str]:
    return {value for shape in shapes_at(root, steps) if isinstance(shape, Strings) for value in shape.values}


def value_at(value: Any, steps: Sequence[str | int]) -> Any:
    return reduce(getitem, steps, value)


def is_free_not_to_call(program: Program, choice: Choice, answer_tools: Collection[str]) -> bool:
    """A framework may force a call only because its answer is a tool."""
    return choice.mode == "auto" or bool(answer_tools and set(program.allowed(choice)) - set(answer_tools))


def steerable_names(program: Program, choice: Choice) -> set[str]:
    return {program.tools[index].name for index in steerable(choice, program.indices)}


@dataclass(frozen=True)
class _Rules:
    program: Program  # without the choice's values
    choice: Choice
    answer_tools: Collection[str]

    def changes_meaning(self, bend: Bend, call: Call) -> bool:
        if not bend.is_decisive or bend.site == "other":
            return False
        if call.name in steerable_names(self.program, self.choice):
            return False
        if call.name in self.answer_tools and bend.site != "name":  # an answer is a value, and no action
            return False
        if bend.site in ("opening", "name"):
            return is_free_not_to_call(self.program, self.choice, self.answer_tools)
        return bend.site == "value" or not self._is_repair(bend, call)

    def _is_repair(self, bend: Bend, call: Call) -> bool:
        """Whether a required key was added, or one was left out that the tool does not have."""
        steps = steps_in(call.arguments, bend.members[:-1])
        written = value_at(call.arguments, steps)
        if not isinstance(written, dict):  # an item was added or cut
            return False
        if (start := bend.key_start) is None:
            return True
        shapes = shapes_at(self.program.fragments[call.name].root, steps)
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        for shape in objects:
            has_key = any(key.startswith(start) and key not in written for key in shape.properties)
            if has_key or shape.extras:
                return False
        # An optional key in its place would take its value, as `recursive` would that of `dry_run`.
        for key in steps_in(written, bend.members[-1:]):
            is_required = any(key in shape.required for shape in objects)
            return is_required or begins_alike(start, str(key))
        return True


def _checked(bend: Bend, program: Program, reply: Reply) -> Bend:
    """A respelling is none if the model could as well have meant another of the listed values."""
    if not bend.is_respelling:
        return bend
    value: Any
    if bend.call < len(reply.calls):
        call = reply.calls[bend.call]
        fragment, value = program.fragments[call.name], call.arguments
    elif program.answer and not reply.calls:
        fragment, value = program.answer, reply.text if program.answer.is_bare else answer_in(reply.text)[1]
    else:
        return bend
    steps = steps_in(value, bend.members)
    written = value_at(value, steps)
    return bend._replace(is_respelling=is_respelling(written, written, listed_at(fragment.root, steps)))


def _at_cut_string(bend: Bend, review: Review, reply: Reply) -> Bend:
    """A string ends at a quote or a closing tag, even where the model meant that as a part of it."""
    if bend.site != "key" or not bend.is_decisive or bend.call >= len(reply.calls) or not bend.members[-1]:
        return bend
    previous = (*bend.members[:-1], bend.members[-1] - 1)
    arguments = reply.calls[bend.call].arguments
    is_string = isinstance(value_at(arguments, steps_in(arguments, previous)), str)
    if is_string and review.is_stray(bend, [call.name for call in reply.calls]):
        return bend._replace(site="value", members=previous)
    return bend


def _annotated(reply: Reply, review: Review, bends: Sequence[Bend], first_cut: int | None) -> Reply:
    cut = None if first_cut is None else review.call_at(first_cut)
    inside = [bend for bend in bends if bend.site in ("key", "value")]
    names = review.name_shares()
    calls = [
        replace(
            call,
            steering=names.get(index),
            steered=_merged([bend for bend in inside if bend.call == index], call.arguments),
            cut_short=cut is not None and index >= cut,
        )
        for index, call in enumerate(reply.calls)
    ]
    steered = _merged([bend for bend in bends if bend.site not in ("key", "value")], None)
    if not review.calls_begun:
        steered += _merged(inside, answer_in(reply.text)[1])
    truncated = reply.truncated or (cut is not None and not calls)
    return replace(reply, calls=calls, truncated=truncated, steering=review.call_share, steered=steered)


def _merged(bends: Sequence[Bend], value: Any) -> list[Steered]:
    """One entry for each place in `value`. The first bend there tells what the model had in mind."""
    places: dict[tuple[int, str], list[Bend]] = {}
    for bend in bends:
        places.setdefault((bend.call, path_in(value, bend.members)), []).append(bend)
    return [
        Steered(path, combined([bend.share for bend in at]), at[0].wanted) for (_, path), at in places.items()
    ]
