"""Why the mask would not let a turn be written: where it stops, by which rule, and what may come there."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from maskdecode.compiler.program import Program
from maskdecode.parser.arguments import answer_in
from maskdecode.parser.parsing import TurnParser
from maskdecode.parser.trace import Position, path_in
from maskdecode.runtime.budget.routes import Routes
from maskdecode.runtime.budget.stepper import Snapshot, Stepper, snapshot_of
from maskdecode.runtime.budget.token_budget import OPENING_EFFORT
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.reports.token_trace import TokenTrace
from maskdecode.schema.validation import Fault
from maskdecode.spec.checks import token_ids
from maskdecode.spec.choice import Choice, auto
from maskdecode.spec.reply import Reply
from maskdecode_kernels.machine.layout import UNBOUNDED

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
        stopped = repr(refused) if refused else "the end of the turn"
        after = f", after {before!r}" if before else ""
        of_tool = "" if self.tool is None else f" of {self.tool!r}"
        at_path = f" at {self.path}" if self.path else ""
        options = _in_ranges(self.expected)
        if self.may_end:
            options.append("the end of the turn")
        return (
            f"The mask stops {stopped} at character {self.offset}{after}.\n"
            f"Rule {self.rule!r}{of_tool}{at_path}: {self.reason}.\n"
            f"What may come there: {', '.join(options) or 'only characters beyond ASCII'}."
        )


class _Reading(NamedTuple):
    """What the lenient parser makes of the call or the answer in which the mask stops."""

    tool: str | None = None  # None: an answer
    value: Any = None
    is_readable: bool = False
    errors: Sequence[str] = ()


def explain(engine: Engine, turn: Any, choice: Choice) -> Explanation | None:
    """`turn` is a text or token ids, from the start of an assistant turn, with or without its end token."""
    tokens = _without_end(engine, turn)
    matcher = Matcher(engine, engine.start(choice))
    passed = _accept_while_legal(matcher, tokens)
    may_end = matcher.fork().accept(engine.codec.end_ids[0])
    if passed == tokens and may_end:
        return None

    spell = engine.codec.vocabulary.spell
    text = spell(tokens).decode(errors="replace")
    offset = len(codecs.utf_8_decode(spell(passed), "replace")[0])  # whole characters only
    routes = Routes(engine, matcher.position)
    state = snapshot_of(matcher.position.state)

    stop, in_call = _stop(engine, choice, tokens, passed)
    parser, reply = _parse(engine, choice, tokens)
    reading = _reading(parser, reply, stop, in_call)
    if matcher.position.program.has_bare_answer:
        reading = _Reading(None, reply.text, is_readable=True)
    is_answer = choice.answer and not in_call and reading.is_readable
    if stop.part == "arguments" or (is_answer and text[offset:].lstrip().startswith(reply.text)):
        rule = _value_rule(matcher.position.program, stop, reading)
        if rule is None:  # the text is too broken to name the place, so a valid ending stands in
            completed = _parse(engine, choice, passed + _ending(routes, state))
            rule = _unread_rule(stop, _reading(*completed, stop, in_call), passed == tokens)
    elif stop.part == "name" and reading.tool:
        rule = _name_rule(matcher, reading.tool)
    else:
        rule = _turn_rule(engine, choice, tokens, passed)
    return Explanation(offset, *rule, _expected(routes.stepper, state), may_end, text)


def _without_end(engine: Engine, turn: Any) -> list[int]:
    codec = engine.codec
    if not isinstance(turn, str):
        tokens = token_ids("A turn", turn, codec.vocab_size)
        return list(takewhile(lambda token: token not in codec.end_ids, tokens))
    for token in codec.end_ids:
        end = codec.vocabulary.spell([token]).decode(errors="replace")
        if end and turn.rstrip().endswith(end):
            return codec.vocabulary.encode(turn.rstrip().removesuffix(end), codec.tags)
    return codec.vocabulary.encode(turn, codec.tags)


def _accept_while_legal(matcher: Matcher, tokens: Sequence[int]) -> list[int]:
    """The tokens that pass, and then the bytes that pass of the next, unless that one is markup."""
    vocabulary, byte_tokens = matcher.engine.codec.vocabulary, matcher.engine.index.byte_tokens
    passed = list(takewhile(matcher.accept, tokens))
    if len(passed) == len(tokens):
        return passed
    refused = tokens[len(passed)]
    spelling = vocabulary.spell([refused])
    if refused in vocabulary.control or spelling.decode(errors="replace") in vocabulary.markup:
        return passed
    for byte in spelling[:-1]:
        if byte not in byte_tokens or not matcher.accept(byte_tokens[byte]):
            break
        passed.append(byte_tokens[byte])
    return passed


def _stop(engine: Engine, choice: Choice, tokens: list[int], passed: list[int]) -> tuple[Position, bool]:
    """Where the mask stops, and whether a call has been begun there."""
    trace = TokenTrace(engine, choice, passed)
    stop = trace.end, trace.calls > 0
    # A tag that closes the arguments too early is refused whole, though its start stands within them.
    if tokens[: len(passed)] == passed:
        refused = engine.codec.vocabulary.spell(tokens[len(passed) : len(passed) + 1])
        trace.feed(refused[:-1])
    return (trace.end, trace.calls > 0) if trace.end.part == "arguments" else stop


def _parse(engine: Engine, choice: Choice, tokens: list[int]) -> tuple[TurnParser, Reply]:
    parser = TurnParser(engine.program_for(choice), choice)
    parser.feed(engine.codec.vocabulary.spell(tokens))
    return parser, parser.close(ended=True)


def _reading(parser: TurnParser, reply: Reply, stop: Position, in_call: bool) -> _Reading:
    if not in_call:
        is_readable, value = answer_in(reply.text)
        return _Reading(None, value, is_readable)
    if stop.call >= len(reply.calls):
        return _Reading()
    call = reply.calls[stop.call]
    return _Reading(call.name, call.arguments, stop.call not in parser.unreadable, call.errors)


def _ending(routes: Routes, state: Snapshot) -> list[int]:
    """Tokens that complete the turn, without the end token."""
    tokens = []
    route = routes.find(state, UNBOUNDED - 1, OPENING_EFFORT)
    while route:
        tokens.append(route.token)
        route = route.rest
    return tokens[:-1]


def _value_rule(program: Program, stop: Position, reading: _Reading) -> _Rule | None:
    """The validator's fault that lies nearest to where the mask stops. None if the value cannot be read."""
    tool, value = reading.tool, reading.value
    fragment = program.answer if tool is None else program.fragments.get(tool)
    if not (reading.is_readable and fragment):
        return None
    path = path_in(value, stop.members)
    container = path_in(value, stop.members[:-1])
    following = stop.behind_scalar().members if stop.in_scalar else stop.members
    closes = path_in(value, following) == container

    def is_here(fault: Fault) -> bool:
        if fault.keyword in _UNMET_AT_THE_END:
            return closes and fault.path == container
        return f"{path}/".startswith(f"{fault.path}/")

    def nearness(fault: Fault) -> tuple[int, bool]:
        return len(fault.path), fault.keyword in _UNMET_AT_THE_END

    if faults := list(filter(is_here, fragment.validator.faults(value))):
        return _Rule(tool, *max(faults, key=nearness))
    if not stop.in_scalar and program.settings.key_order == "declared" and not closes:
        return _Rule(tool, path, "key_order", "keys must come in the order in which the schema declares them")
    reason = reading.errors[0] if reading.errors else "the value is valid, but may not be spelled this way"
    return _Rule(tool, path, "format", reason)


def _unread_rule(stop: Position, completed: _Reading, is_incomplete: bool) -> _Rule:
    tool = completed.tool
    path = path_in(completed.value, stop.members if stop.in_scalar else stop.members[:-1])
    if is_incomplete:
        return _Rule(tool, path, "format", "the turn ends before the value is complete")
    if stop.word is None:
        return _Rule(tool, path, "format", "the value is malformed")
    word = "key" if stop.word == "key" else "value"
    return _Rule(tool, path, "schema", f"no valid {word} goes on like this")


def _name_rule(matcher: Matcher, tool: str) -> _Rule:
    choice, program = matcher.position.choice, matcher.position.program
    if tool not in program.fragments:
        return _Rule(tool, None, "catalog", "there is no tool of this name")
    if absence := program.absence(tool):
        return _Rule(tool, None, "catalog", absence)
    if tool not in matcher.engine.program.leaves:
        return _Rule(tool, None, "catalog", "no arguments satisfy this tool's schema")
    if tool not in program.allowed(choice):
        return _Rule(tool, None, "choice", f"{choice!r} does not allow this tool")
    return _Rule(tool, None, "format", "the name is not written as the format writes it")


def _turn_rule(engine: Engine, choice: Choice, tokens: list[int], passed: list[int]) -> _Rule:
    """The choice is to blame if the text gets further without one."""
    spell = engine.codec.vocabulary.spell
    unchosen = Matcher(engine, engine.start(auto()).with_free_thinking())
    further = _accept_while_legal(unchosen, tokens)
    is_whole = further == tokens and unchosen.accept(engine.codec.end_ids[0])
    if is_whole or len(spell(further)) > len(spell(passed)):
        return _Rule(None, None, "choice", f"{choice!r} does not allow this kind of turn, or this much of it")
    reason = f"a turn in the {engine.codec.format.name} format does not go on like this"
    return _Rule(None, None, "format", reason)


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
        text += bytes(onward)
        at = stepper.after_text(at, bytes(onward))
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
