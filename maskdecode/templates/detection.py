"""Finds the format that a chat template writes, and proves it with the mask and the parser."""

import warnings
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple

from maskdecode.compiler.fragments import Settings
from maskdecode.compiler.program import Program, compile_program
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning, TokenizerError
from maskdecode.formats import HERMES, Format, Markers, format_named
from maskdecode.formats.record import KNOWN_THINKING
from maskdecode.parser.parsing import TurnParser
from maskdecode.spec.recent import Recent
from maskdecode.spec.tools import Tool
from maskdecode.templates.derivation import DERIVED, derive
from maskdecode.templates.prober import (
    ASKED,
    KEYS,
    TEXT,
    THINKING_ON,
    THOUGHT,
    TOOL,
    Calls,
    Manner,
    Prober,
    Underivable,
)
from maskdecode.templates.surroundings import Surroundings, named_thinking
from maskdecode.templates.traits import behind_a_turn
from maskdecode.tokens.logits import default_end_ids
from maskdecode.tokens.template import ChatTemplate
from maskdecode.tokens.vocabulary import Vocabulary, read_vocabulary
from maskdecode_kernels.machine.layout import Allowed
from maskdecode_kernels.machine.machine import may_end, step

KEPT_BYTES = 4 << 20

_TYPES = ("string", "object", "boolean", "array", "integer")
_ITEMS = {"type": ["string", "boolean", "null"]}
_SCHEMA: dict[str, Any] = {key: {"type": kind} for key, kind in zip(KEYS, _TYPES, strict=False)}
_SCHEMA[KEYS[1]] |= {"properties": {"n": {"type": "integer"}}, "additionalProperties": False}
_SCHEMA[KEYS[3]] |= {"items": _ITEMS}
_TOOL = Tool(TOOL, "", {"type": "object", "properties": _SCHEMA})
_HARD: Calls = [(TOOL, dict(zip(KEYS, ('"a" it\'s\n\\ é<&', {"n": -1}, True, ["b", None]), strict=False)))]
_SIMPLE: Calls = [(TOOL, {KEYS[4]: 1})]


class Finding(NamedTuple):
    """With neither of the first two, the template writes no calls."""

    format: Format | None = None
    trouble: str | None = None  # why no format was found for the calls that it writes
    thinking: Markers | None = None  # what its prompts open, for a format that is not its own


_FINDINGS: Recent[tuple[Any, ...], Finding] = Recent(KEPT_BYTES)


def choose_format(given: Any, template: ChatTemplate, vocabulary: Vocabulary) -> Format:
    """The format for `compile`'s argument, fitted to the vocabulary."""
    if isinstance(given, Format):
        return _with_template_end(given, template, vocabulary).fitted(vocabulary.markers)
    named = None if isinstance(given, str) and given == "auto" else format_named(given)
    format, trouble, thinking = detect(template, vocabulary)
    own = f"The chat template of {template.owner}"
    if format and named and format.name != named.name:
        kind = "a format of its own" if format.name == DERIVED else f"the {format.name!r} format"
        better = "auto" if format.name == DERIVED else format.name
        _warn(
            f"{own} writes calls in {kind}, but the guide is compiled for {named.name!r}. Pass "
            f"format={better!r}."
        )
    elif format:
        if (
            format.keywords
            and len(endings := format.keywords.string_endings) > 1
            and not format.keywords.escaped
        ):
            _warn(
                f"{own} does not escape quotes, so a string argument ends at the first {endings[0]} or "
                f"{endings[1]} in it. If the model does escape them, pass a Format that says so."
            )
        return format
    elif trouble and not named:
        raise TokenizerError(
            f"{own} {trouble}. Describe its calls with format=maskdecode.formats.Format(...), or name a "
            "format that the model knows, as in format='hermes' (--format hermes on the command line)."
        )
    other = _with_template_end(named or HERMES, template, vocabulary)
    return replace(other, thinking=other.thinking or thinking).fitted(vocabulary.markers)


def _with_template_end(format: Format, template: ChatTemplate, vocabulary: Vocabulary) -> Format:
    """A format that is not the template's own. The model still closes its turn as the template does."""
    behind = behind_a_turn(template).lstrip() if template.source else ""
    tokens = vocabulary.markup_pattern.findall(behind)
    known = default_end_ids(vocabulary, format)
    if not tokens or not behind.startswith(tokens[0]) or any(vocabulary.markup[t] in known for t in tokens):
        return format
    return replace(format, ends=(*format.ends, tokens[0]))


def knows_thinking(given: Any, template: ChatTemplate, format: Format) -> bool:
    """Whether more than the vocabulary speaks for the think block of `format`, which was chosen for `given`.

    A model that only has the tokens, such as Granite 4.0, fills the block with the prose that it was denied.
    """
    if not format.thinking:
        return False
    if format.thinking not in KNOWN_THINKING or (isinstance(given, Format) and given.thinking):
        return True
    return any(word in template.source for word in (*format.thinking, "enable_thinking", "reasoning_content"))


def usual_end_ids(tokenizer: Any) -> list[int]:
    """Those that `compile` takes if it is given neither a format nor `eos_token_ids`."""
    vocabulary = read_vocabulary(tokenizer)
    template = ChatTemplate(tokenizer)
    format = detect(template, vocabulary).format or _with_template_end(HERMES, template, vocabulary)
    return default_end_ids(vocabulary, format)


def _warn(message: str) -> None:
    warnings.warn(message, MaskdecodeWarning, stacklevel=4)


def detect(template: ChatTemplate, vocabulary: Vocabulary) -> Finding:
    """It runs once for a template and the tokens that matter to it."""
    source = template.source
    if not source:
        return Finding()
    ends = tuple(vocabulary.spell([token]).decode(errors="replace") for token in vocabulary.end_ids)
    key = source, template.eos_token, vocabulary.markers, ends, vocabulary.adds_space
    if (finding := _FINDINGS.get(key)) is None:
        prober = Prober(template.render)
        thinking = named_thinking(prober.prompt())
        finding = _detect(prober, source, vocabulary, ends)._replace(thinking=thinking)
        _FINDINGS.put(key, finding, len(source))
    return finding


def _detect(prober: Prober, source: str, vocabulary: Vocabulary, ends: tuple[str, ...]) -> Finding:
    if (call := prober.find_a_call()) is None:
        drops_calls = prober.writes(ASKED, Manner().exchange(_SIMPLE, TEXT)[0])
        if prober.error and "tool_calls" in source and not drops_calls:
            return Finding(trouble=f"fails to write a call ({prober.error})")
        return Finding()
    try:
        around = Surroundings(prober, vocabulary.markers, ends)
        format = derive(around).fitted(vocabulary.markers)
        program = compile_program([_TOOL], Settings(format, vocabulary.adds_space))
        if _is_proved(program, prober, around):
            return Finding(format)
    except (Underivable, MaskdecodeError):
        pass
    return Finding(trouble=f"writes a call as {call.strip()[:400]!r}, which no format reproduces")


class _Proof(NamedTuple):
    turn: str
    calls: Calls = ()
    text: str = ""
    thinking: str = ""


def _proofs(format: Format, prober: Prober, around: Surroundings) -> Iterator[_Proof]:
    calls = _HARD if format.separator is None else [*_HARD, (TOOL, {})]
    yield _Proof(around.whole(prober.turn(calls)), calls)
    yield _Proof(around.whole(around.text_turn), text=TEXT)
    # DeepSeek's first template forgets to close a list of one call, and then to end the turn.
    rendered = prober.turn(_SIMPLE)
    one = around.whole(rendered)
    if format.closing.strip() in one or not rendered.endswith(one) or not format.ends:
        yield _Proof(one, _SIMPLE)
    thought = prober.turn(_SIMPLE, thought=THOUGHT, **THINKING_ON)
    if THOUGHT in thought and format.thinking and format.thinking.open.strip() in thought:
        yield _Proof(around.whole(thought), _SIMPLE, thinking=THOUGHT)


class _Unvalidated(Program):
    """The proof compares arguments itself. To validate them too, every `compile` would import jsonschema."""

    def errors(self, *_: Any) -> list[str]:
        return []


def _is_proved(program: Program, prober: Prober, around: Surroundings) -> bool:
    """Whether the template's own turns pass the mask and parse back, and a wrong name does not pass."""
    proofs = list(_proofs(program.format, prober, around))
    unvalidated = _Unvalidated(*(getattr(program, field.name) for field in fields(program)))
    for turn, calls, text, thinking in proofs:
        parser = TurnParser(unvalidated)
        parser.feed(turn.encode())
        reply = parser.close(ended=True)
        read = [(call.name, call.arguments) for call in reply.calls if not call.errors]
        if (read, reply.thinking.strip(), reply.truncated) != (list(calls), thinking, False):
            return False
        if not reply.text.lstrip().startswith(text) or not _passes(program, turn, must_call=bool(calls)):
            return False
    return not _passes(program, proofs[0].turn.replace(TOOL, TOOL[:-1]), must_call=True)


def _passes(program: Program, turn: str, must_call: bool) -> bool:
    """The step function as plain Python: a few hundred bytes need neither a vocabulary nor a kernel."""
    tables = program.tables.tolist()
    allowed = [0] * Allowed.SIZE + [1]  # the one tool
    state = program.first_state("calls" if must_call else "text or calls", may_think=True).tolist()
    return all(step(tables, state, allowed, byte) for byte in turn.encode()) and may_end(tables, state)
