"""The call that the model wanted, where the mask made it write another.

A model that finds a bent call in its context imitates it. So it gets to finish its own call, under the format
alone, and that is what it then reads the refusal of.
"""

from collections.abc import Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from maskdecode.agent.notices import refusal
from maskdecode.compiler.program import with_any_arguments
from maskdecode.errors import ToolError
from maskdecode.guide import Guide
from maskdecode.models.decoder import Decoder, Turn
from maskdecode.parser.trace import path_in, steps_in
from maskdecode.prompts.results import Message, result_message
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.reports.refusals import listed_at, value_at
from maskdecode.runtime.reports.steering import Bend
from maskdecode.runtime.respelling import is_respelling
from maskdecode.spec.choice import Choice
from maskdecode.spec.reply import Call, Reply, Steered

LONGEST_NAME = 48  # in tokens


@dataclass(frozen=True)
class Attempt:
    """A turn as it enters the context. `written` has all its calls, and `refused` those that must not run."""

    ids: list[int]
    written: Reply
    refused: list[Call]
    stopped_in_call: bool

    def to_messages(self) -> list[Message]:
        """The turn, and why each refused call did not run."""
        refusals = [result_message(call.id, call.name, refusal(call)) for call in self.refused]
        return [self.written.to_message(), *refusals]


def as_wanted(
    decoder: Decoder, guide: Guide, prompt: list[int], turn: Turn, room: int
) -> Generator[None, None, Attempt]:
    """`turn`, or from its first overruled call on, what the model wanted. Yields at each forward pass."""
    verdict, choice = turn.verdict, turn.verdict.choice
    calls, refused = verdict.reply.calls, {call.id: call for call in turn.reply.refused}
    for index, bends in verdict.overruled.items():
        kept = turn.ids[: bends[0].position]
        names = [tool.name for tool in guide.tools]
        if bends[0].site == "name":
            names += yield from _wanted_name(decoder, guide, prompt, kept, index, room)
        cursor = _under_format(guide.engine, names, choice, prompt).follow(kept)
        if cursor.is_legal:
            cursor = yield from decoder.rewrite(prompt, cursor, room)
        parser = guide.stream(after=prompt, choice=choice)
        parser.feed(cursor.output)
        parser.finish()
        if len(parser.reply.calls) <= index:  # it did not fit, so the bent call has to stand for it
            continue
        if all(_is_alike(guide, choice, bend, parser.reply.calls[index], calls[index]) for bend in bends):
            del refused[calls[index].id]
            continue
        return _rewritten(turn, index, list(refused.values()), cursor, parser.reply)
    return Attempt(turn.ids, verdict.reply, list(refused.values()), turn.stopped_in_call)


def _rewritten(turn: Turn, index: int, refused: list[Call], cursor: Cursor, reply: Reply) -> Attempt:
    """The calls from `index` on are the model's own, so one that has no errors stands."""
    verdict = cursor.verdict(reply)
    *earlier, bent = turn.verdict.reply.calls[: index + 1]
    wanted, *later = verdict.reply.calls[index:]
    if wanted.errors:
        wanted = replace(
            wanted, steering=bent.steering, steered=_in_full(bent, wanted, turn.verdict.overruled[index])
        )
    # Even the format may overrule a call: it cuts a string at its closing, and knows only so many tools.
    overruled = {call.id: call for call in verdict.with_refusals().refused}
    if not wanted.errors:
        wanted = overruled.get(wanted.id, wanted)
    own = [wanted, *(overruled.get(call.id, call) for call in later)]
    refused = [call for call in refused if call.id in {each.id for each in earlier}]
    written = replace(reply, calls=[*earlier, *own], steered=turn.reply.steered)
    refused += [call for call in own if call.errors]
    return Attempt(cursor.output, written, refused, verdict.stopped_in_call)


def _in_full(bent: Call, wanted: Call, bends: Sequence[Bend]) -> list[Steered]:
    """The report of `bent`, which knows only how each wanted value begins."""
    if bent.name != wanted.name:
        return []
    whole = {}
    for bend in bends:
        value = _value_of(wanted, steps_in(bent.arguments, bend.members))
        if bend.site == "value" and isinstance(value, str | int | float) and not isinstance(value, bool):
            whole[path_in(bent.arguments, bend.members)] = str(value)
    return [replace(entry, wanted=whole.get(entry.path, entry.wanted)) for entry in bent.steered]


def _is_alike(guide: Guide, choice: Choice, bend: Bend, wanted: Call, written: Call) -> bool:
    """Whether the mask only found the listed spelling of what the model wanted at `bend`."""
    program = guide.engine.program_for(choice)
    if not is_respelling(wanted.name, written.name, program.fragments) and wanted.name != written.name:
        return False
    if bend.site == "name":
        return True
    steps = steps_in(written.arguments, bend.members)
    wanted_value, written_value = _value_of(wanted, steps), _value_of(written, steps)
    listed = listed_at(program.fragments[written.name].root, steps)
    return bend.site == "value" and is_respelling(wanted_value, written_value, listed)


def _value_of(call: Call, steps: Sequence[str | int]) -> Any:
    with suppress(LookupError, TypeError):
        return value_at(call.arguments, steps)
    return None


def _wanted_name(
    decoder: Decoder, guide: Guide, prompt: list[int], kept: list[int], index: int, room: int
) -> Generator[None, None, list[str]]:
    """It may be no tool's, so no mask can take it."""
    parser, sequence = guide.stream(after=prompt), prompt + kept
    parser.feed(kept)
    for _ in range(min(LONGEST_NAME, room - len(kept))):
        sequence.append(decoder.favourite(sequence))
        yield
        if sequence[-1] >= guide.vocab_size:
            break
        for delta in parser.feed(sequence[-1]):
            for call in delta.get("tool_calls", ()):
                if call["index"] == index and "name" in call["function"]:
                    return [call["function"]["name"]]
    return []


def _under_format(engine: Engine, names: list[str], choice: Choice, prompt: list[int]) -> Cursor:
    """The beginning of a turn that may call these tools with any arguments."""
    try:
        program = with_any_arguments(engine.program, names)
    except ToolError:  # the format cannot tell the wanted name, which is the last, from another
        program = with_any_arguments(engine.program, names[:-1])
    unchosen = Choice("auto", max_calls=choice.max_calls, max_thinking=choice.max_thinking)
    return Cursor.begin(Engine(engine.codec.under(program)), unchosen, prompt)
