"""Why the mask would not let a turn be written: where it stops, by which rule, and what may come there."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from maskdecode.runtime.course import Course, answer_in, path_in
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.finishing.pace import OPENING_EFFORT
from maskdecode.runtime.finishing.routes import Routes
from maskdecode.runtime.finishing.stepper import Snapshot, Stepper, snapshot_of
from maskdecode.runtime.matcher import Matcher
from maskdecode.spec.checks import token_ids
from maskdecode.spec.choice import Choice, auto
from maskdecode.spec.reply import Call, Reply
from maskdecode_kernels.layout import UNBOUNDED

MOST_TEXTS, LONGEST_TEXT, CONTEXT = 16, 60, 40

_SPACING = b" \t\r\n"
_PRINTABLE = range(0x20, 0x7F)
_UNMET_AT_THE_END = ("required", "dependentRequired", "minProperties", "minItems")


class _Rule(NamedTuple):
    tool: str | None
    path: str | None
    rule: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    """Made by `Guide.explain`. Print it to have all of this as a few sentences."""

    offset: int  # the number of characters that pass
    tool: str | None  # the call's, if the mask stops in one
    path: str | None  # a JSON pointer, if it stops in arguments or an answer
    rule: str  # a schema keyword, or "schema", "key_order", "choice", "catalog" or "format"
    reason: str
    expected: tuple[str, ...]  # texts that may come there; where there are many, their first characters
    may_end: bool  # whether the turn may end there
    text: str

    def __str__(self) -> str:
        before = self.text[max(self.offset - CONTEXT, 0) : self.offset]
        refused = self.text[self.offset : self.offset + CONTEXT // 2]
        stop = (
            f"The mask stops {repr(refused) if refused else 'the end of the turn'} at character {self.offset}"
        )
        owner = f" of {self.tool!r}" * (self.tool is not None) + f" at {self.path}" * bool(self.path)
        options = [*_in_ranges(self.expected), *["the end of the turn"] * self.may_end]
        return (
            f"{stop}{f', after {before!r}' if before else ''}.\n"
            f"Rule {self.rule!r}{owner}: {self.reason}.\n"
            f"What may come there: {', '.join(options) or 'only characters beyond ASCII'}."
        )


def explain(engine: Engine, turn: Any, choice: Choice) -> Explanation | None:
    """`turn` is a text or token ids, from the start of an assistant turn, with or without its end token."""
    tokens = _without_end(engine, turn)
    start = engine.start(choice)
    matcher = Matcher(engine, start)
    passed = _accept_while_legal(matcher, tokens)
    may_end = matcher.fork().accept(engine.codec.end_ids[0])
    if passed == tokens and may_end:
        return None

    vocabulary = engine.codec.vocabulary
    text = vocabulary.spell(tokens).decode(errors="replace")
    offset = len(codecs.utf_8_decode(vocabulary.spell(passed), "replace")[0])  # whole characters only
    # A tag that closes the arguments too early is refused whole, though its start stands within them.
    course = Course(engine, choice, _accept_while_legal(Matcher(engine, start), tokens, splits_markup=True))
    if course.spots[-1].part != "arguments":
        course = Course(engine, choice, passed)
    spot, reply = course.spots[-1], _read(engine, choice, tokens)
    routes, state = Routes(engine, matcher.position), snapshot_of(matcher.position.state)
    call = reply.calls[spot.call] if course.names and spot.call < len(reply.calls) else None
    is_answer = choice.answer and answer_in(reply.text)[0] and text[offset:].lstrip().startswith(reply.text)
    if spot.part == "arguments" or is_answer:
        rule = _value_rule(matcher, course, call, reply.text)
        if rule is None:  # the text is too broken to name the place, so a valid ending stands in
            whole = passed + _ending(routes, state)
            rule = _unread_rule(course, _read(engine, choice, whole), passed == tokens)
    elif spot.part == "name" and call and call.name:
        rule = _name_rule(matcher, call.name)
    else:
        rule = _turn_rule(engine, choice, tokens, passed)
    return Explanation(offset, *rule, _expected(routes.stepper, state), may_end, text)


def _without_end(engine: Engine, turn: Any) -> list[int]:
    codec = engine.codec
    if not isinstance(turn, str):
        tokens = token_ids("A turn", turn, codec.vocab_size)
        return tokens[: next((at for at, token in enumerate(tokens) if token in codec.end_ids), None)]
    for end in filter(
        None, (codec.vocabulary.spell([token]).decode(errors="replace") for token in codec.end_ids)
    ):
        if turn.rstrip().endswith(end):
            return codec.vocabulary.encode(turn.rstrip().removesuffix(end), codec.tags)
    return codec.vocabulary.encode(turn, codec.tags)


def _accept_while_legal(matcher: Matcher, tokens: Sequence[int], splits_markup: bool = False) -> list[int]:
    """The tokens that pass, and then the bytes that pass of the next, unless that one is markup."""
    vocabulary, byte_tokens = matcher.engine.codec.vocabulary, matcher.engine.index.byte_tokens
    for position, token in enumerate(tokens):
        if not matcher.accept(token):
            passed, spelling = list(tokens[:position]), vocabulary.spell([token])
            is_markup = token in vocabulary.control or spelling.decode(errors="replace") in vocabulary.markup
            if splits_markup or not is_markup:
                for byte in spelling[:-1]:
                    if byte not in byte_tokens or not matcher.accept(byte_tokens[byte]):
                        break
                    passed.append(byte_tokens[byte])
            return passed
    return list(tokens)


def _read(engine: Engine, choice: Choice, tokens: list[int]) -> Reply:
    stream = engine.stream(choice)
    stream.feed([*tokens, engine.codec.end_ids[0]])
    return stream.reply


def _ending(routes: Routes, state: Snapshot) -> list[int]:
    tokens, route = [], routes.find(state, UNBOUNDED - 1, OPENING_EFFORT)
    while route:
        tokens.append(route.token)
        route = route.rest
    return tokens


def _value_rule(matcher: Matcher, course: Course, call: Call | None, text: str) -> _Rule | None:
    """The validator's fault that lies nearest to where the mask stops. None if the value cannot be read."""
    program, spot = matcher.position.program, course.spots[-1]
    if not course.names:
        tool, fragment, (is_read, value) = None, program.answer, answer_in(text)
    elif call:
        tool, fragment, value = call.name, program.fragments.get(call.name), call.arguments
        is_read = bool(value) or not any(
            sign in error for error in call.errors for sign in ("malformed", "JSON")
        )
    else:
        return None
    if not (is_read and fragment):
        return None
    path = path_in(value, spot.members)
    following = (*spot.members[:-1], spot.members[-1] + spot.in_scalar) if spot.members else ()
    closes = path_in(value, following) == (container := path_in(value, spot.members[:-1]))
    faults = [
        fault
        for fault in fragment.validator.faults(value)
        if f"{path}/".startswith(f"{fault.path}/")
        and (fault.keyword not in _UNMET_AT_THE_END or (closes and fault.path == container))
    ]
    if faults:
        return _Rule(
            tool, *max(faults, key=lambda fault: (len(fault.path), fault.keyword in _UNMET_AT_THE_END))
        )
    if not spot.in_scalar and program.settings.key_order == "declared" and not closes:
        return _Rule(tool, path, "key_order", "keys must come in the order in which the schema declares them")
    reason = call.errors[0] if call and call.errors else "the value is valid, but may not be spelled this way"
    return _Rule(tool, path, "format", reason)


def _unread_rule(course: Course, completed: Reply, is_incomplete: bool) -> _Rule:
    spot = course.spots[-1]
    call = completed.calls[spot.call] if spot.call < len(completed.calls) else None
    value = call.arguments if call else answer_in(completed.text)[1]
    place = call.name if call else None, path_in(value, spot.members if spot.in_scalar else spot.members[:-1])
    if is_incomplete:
        return _Rule(*place, "format", "the turn ends before the value is complete")
    if spot.word:
        return _Rule(
            *place, "schema", f"no valid {'key' if spot.word == 'key' else 'value'} goes on like this"
        )
    return _Rule(*place, "format", "the value is malformed")


def _name_rule(matcher: Matcher, tool: str) -> _Rule:
    choice, program = matcher.position.choice, matcher.position.program
    if tool not in program.fragments:
        return _Rule(tool, None, "catalog", "there is no tool of this name")
    if tool not in matcher.engine.program.leaves:
        return _Rule(tool, None, "catalog", "no arguments satisfy this tool's schema")
    if tool not in program.allowed(choice):
        return _Rule(tool, None, "choice", f"{choice!r} does not allow this tool")
    return _Rule(tool, None, "format", "the name is not written as the format writes it")


def _turn_rule(engine: Engine, choice: Choice, tokens: list[int], passed: list[int]) -> _Rule:
    """The choice is to blame if the text gets further without one."""
    unchosen = Matcher(engine, engine.start(auto()).with_free_thinking())
    spell = engine.codec.vocabulary.spell
    further = _accept_while_legal(unchosen, tokens)
    is_whole = further == tokens and unchosen.accept(engine.codec.end_ids[0])
    if is_whole or len(spell(further)) > len(spell(passed)):
        return _Rule(None, None, "choice", f"{choice!r} does not allow this kind of turn, or this much of it")
    return _Rule(
        None, None, "format", f"a turn in the {engine.codec.wire.name} format does not go on like this"
    )


def _expected(stepper: Stepper, state: Snapshot) -> tuple[str, ...]:
    firsts = [first for first in range(0x80) if stepper.after_text(state, bytes([first]))]
    if len(firsts) > MOST_TEXTS:
        return tuple(chr(first) for first in firsts if first in _PRINTABLE)
    return tuple(_with_forced(stepper, state, bytes([first])) for first in _visible(firsts))


def _with_forced(stepper: Stepper, state: Snapshot, text: bytes) -> str:
    """`text`, and what has to follow it, but for optional spacing."""
    at = stepper.after_text(state, text)
    while at and len(text) < LONGEST_TEXT:
        onward = _visible([byte for byte in range(256) if stepper.after_text(at, bytes([byte]))])
        if len(onward) != 1:
            break
        text, at = text + bytes(onward), stepper.after_text(at, bytes(onward))
    return text.decode(errors="ignore")


def _visible(options: list[int]) -> list[int]:
    return [byte for byte in options if byte not in _SPACING] or options


def _in_ranges(texts: Sequence[str]) -> list[str]:
    """Quoted, with each run of single characters as its first and last."""
    shown = [repr(text) for text in texts if len(text) != 1]
    characters = enumerate(text for text in texts if len(text) == 1)
    for _, entries in groupby(characters, lambda entry: ord(entry[1]) - entry[0]):
        run = [repr(character) for _, character in entries]
        shown += run if len(run) < 3 else [f"{run[0]} to {run[-1]}"]
    return shown
