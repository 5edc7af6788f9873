"""`maskdecode run`: one prompt, one masked reply."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

import maskdecode
from maskdecode.agent import Decoder
from maskdecode.agent.attempts import ATTEMPTS, TurnResult, take_turn
from maskdecode.agent.wanted import Attempt
from maskdecode.cli.files import load_answer, load_text, load_tools
from maskdecode.cli.models import Loaded, load
from maskdecode.cli.terminal import call_line, note, one_line, paint, progress, safe
from maskdecode.cli.trace import TokenPrinter
from maskdecode.compiler.fragments import ANSWER
from maskdecode.errors import ChoiceError, MaskdecodeError
from maskdecode.schema.normalise.normal import normalise
from maskdecode.spec.choice import Choice, Mode, select
from maskdecode.spec.grammars import bare_text
from maskdecode.spec.per_turn import Answer
from maskdecode.spec.reply import Call, Reply, Steered
from maskdecode.spec.tools import Tool

DEFAULT_PROMPT = "Give one short example."

LEAST_TEMPERATURE = 1e-6
"""Below this, sampling is greedy in effect, and dividing the logits may overflow."""

_REFUSAL_TOKENS = 512  # llama.cpp must know beforehand how long the sequence may grow


def run(options: argparse.Namespace) -> int:
    answer = _read_answer(options)
    if not options.tools and answer is None:
        raise MaskdecodeError(
            "There is nothing to mask. Give --tools FILE, --answer FILE, or both; or for bare text "
            "--pattern, --grammar or --one-of."
        )
    tools, choice = load_tools(options.tools), read_choice(options, answer)
    select(choice, {tool.name: index for index, tool in enumerate(tools)})  # before any download

    loaded = load(options.model, options.device)
    guide = compile_tools(tools, loaded, options)
    messages = [{"role": "system", "content": options.system}] if options.system else []
    messages.append({"role": "user", "content": DEFAULT_PROMPT if options.prompt is None else options.prompt})
    return show(_reply(loaded, guide, messages, choice, options), choice)


def _read_answer(options: argparse.Namespace) -> Answer | None:
    if options.answer is not None:
        return load_answer(options.answer)
    if options.pattern is None and options.grammar is None and options.one_of is None:
        return None
    grammar = None if options.grammar is None else load_text(options.grammar, "a Lark or GBNF grammar")
    schema = bare_text(options.pattern, grammar, options.one_of)
    normalise(ANSWER, schema, is_answer=True)  # refuses a bad grammar before any download
    return Answer.of(schema)


def _reply(
    loaded: Loaded,
    guide: maskdecode.Guide,
    messages: list[dict[str, Any]],
    choice: Choice,
    options: argparse.Namespace,
) -> Reply:
    """Refusals are noted as they come, and the model reads them as the results of its calls."""
    ids = guide.prompt(messages, choice)
    model = loaded.model_for(len(ids) + ATTEMPTS * (options.max_new_tokens + _REFUSAL_TOKENS))
    decoder = Decoder(model, guide, **sampling_settings(loaded, options))
    room = _room(decoder.window or sys.maxsize, len(ids), options.max_new_tokens)
    trace = TokenPrinter(guide) if options.trace else None

    def prompt_behind(attempt: Attempt) -> list[int]:
        _note_refusals(attempt.refused)
        messages.extend(attempt.to_messages())
        prompt = guide.prompt(messages, choice)
        if trace:
            trace.begin(prompt)
        return prompt

    if trace:
        trace.begin(ids)
    *_, outcome = take_turn(
        decoder, guide, ids, choice, prompt_behind, refuses_invalid=True, max_new_tokens=room, on_token=trace
    )
    assert isinstance(outcome, TurnResult)
    if trace:
        print(file=sys.stderr)
    _note_refusals(outcome.last.refused)
    return outcome.reply


def _note_refusals(calls: list[Call]) -> None:
    for call in calls:
        note(one_line(f"refused {call_line(call.name, call.arguments)}: {'; '.join(call.errors)}"))


def compile_tools(tools: Sequence[Tool], loaded: Loaded, options: argparse.Namespace) -> maskdecode.Guide:
    with progress("compiling the tools"):
        return maskdecode.compile(
            tools,
            loaded.tokenizer,
            format=options.format,
            undeclared_keys=options.undeclared_keys,
            strict=options.strict,
            **loaded.compile_options,
        )


def sampling_settings(loaded: Loaded, options: argparse.Namespace) -> dict[str, Any]:
    if options.temperature < LEAST_TEMPERATURE:
        return loaded.sampling | {"do_sample": False}
    return loaded.sampling | {"do_sample": True, "temperature": options.temperature}


def read_choice(options: argparse.Namespace, answer: Answer | None) -> Choice:
    mode: Mode = options.mode or ("specified" if options.allow and not answer else "auto")
    if answer and answer.is_bare:
        mode = "none"
    if answer and mode in ("required", "specified"):
        raise ChoiceError(f"--mode {mode} demands a call. Drop --answer, or use --mode auto.")
    if mode == "specified" and not options.allow:
        raise ChoiceError("--mode specified needs --allow PATTERN. To allow any tool, use --mode required.")
    if mode == "none" and options.allow:
        raise ChoiceError("--mode none calls no tool. Drop --allow, or use --mode auto.")
    if mode == "required" and options.allow:
        mode = "specified"
    # With no task of the user's, nothing tells the model when it has made enough calls.
    max_calls = options.max_calls or (1 if options.prompt is None else None)
    steer = None in options.steer or options.steer  # a bare --steer appends None
    return Choice(
        mode, options.allow, options.exclude, max_calls, options.max_thinking, answer=answer, steer=steer
    )


def _room(window: int, prompt_length: int, wanted: int) -> int:
    if prompt_length >= window:
        raise MaskdecodeError(
            f"The prompt with its tools is {prompt_length:,} tokens long, and the model's context holds "
            f"{window:,}. Use fewer tools, or a model with a longer context."
        )
    return min(wanted, window - prompt_length)


def show(reply: Reply, choice: Choice) -> int:
    """Text or the answer, then one line of JSON for each call. Thinking and problems go to stderr."""
    if reply.thinking:
        print(paint(safe(reply.thinking), "dim", sys.stderr), file=sys.stderr)
    if choice.answer and not choice.answer.is_bare and not reply.calls and not reply.errors:
        _print_json(reply.value)
    elif reply.text:
        print(safe(reply.text), flush=True)
    for call in reply.calls:
        _print_json({"name": call.name, "arguments": call.arguments})
        _note_faults(f"this call of {call.name}", call.errors, call.steered)
    _note_faults("the reply", [] if reply.truncated else reply.errors, reply.steered)
    if reply.truncated:
        note("the reply ran out of tokens. Raise --max-new-tokens, or set --max-calls or --max-thinking.")
    has_invalid_call = any(call.errors for call in reply.calls)
    return 1 if reply.truncated or reply.errors or reply.refused or has_invalid_call else 0


def _print_json(value: Any) -> None:
    print(safe(json.dumps(value, ensure_ascii=False)), flush=True)


def _note_faults(subject: str, errors: list[str], steered: list[Steered]) -> None:
    for error in errors:
        note(f"{subject} is invalid: {error}")
    for entry in steered:
        note(f"{subject} was steered: {entry}.")
