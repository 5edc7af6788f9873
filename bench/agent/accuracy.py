"""Valid calls, right tool and right arguments on BFCL by five methods, and whether a note of the tools helps.

Each prompt's outcome is saved as it ends. If the run is stopped, the same command resumes it. Replies quote
BFCL, so they are printed, and only their digests are saved.
"""

import json
import statistics
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import jsonschema
import torch
from matplotlib.figure import Figure

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question, has_right_arguments, read_questions, xgrammar_processors
from bench.agent.memo import MemoModel, store_weights_by_column
from maskdecode.agent.conversation import tool_note

MAX_NEW_TOKENS = 80
MAX_PROSE_TOKENS = 40  # an unmasked reply that has opened no call by then is scored as having none
JUMP_FORWARD = "maskdecode, jump-forward"
METHODS = ("unmasked", "prefill only", "xgrammar", "maskdecode", JUMP_FORWARD)
DECLARED = "maskdecode, declared key order"  # xgrammar's grammar, to tell why the two differ
NOTE_METHODS = ("subset", "subset, note")
ANSWER_METHODS = ("answer", "answer, note")
ANSWER_TOKENS = 3  # enough to tell prose from the start of a call
SCORES = ("finished", "valid", "right tool", "right arguments")


def greedy(model: MemoModel, guide: md.Guide, prompt: list[int], processor: Any = None) -> list[int]:
    """Calls `processor` as `generate` does. With none, stops after the first call."""
    ids = list(prompt)
    model.rewind(ids[:-1])
    while len(ids) - len(prompt) < MAX_NEW_TOKENS and ids[-1] not in guide.eos_token_ids:
        scores = model.feed(ids[-1:])
        ids.append(int((processor(torch.tensor([ids]), scores) if processor else scores).argmax()))
        if not processor:
            turn = guide.tokenizer.decode(ids[len(prompt) - 8 :])  # with the prefill, if there is one
            in_prose = "<tool_call>" not in turn and len(ids) - len(prompt) >= MAX_PROSE_TOKENS
            if "</tool_call>" in turn or in_prose:
                break
    return ids[len(prompt) :]


def score(question: Question, guide: md.Guide, prompt: list[int], output: list[int]) -> dict[str, Any]:
    """Validity is judged by jsonschema against the schema as given, not by the library's own errors."""
    calls = guide.parse(prompt + output).calls
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in question.tools}
    call = calls[0] if calls else None
    valid = bool(
        call
        and call.name in schemas
        and not any(error.startswith("malformed") for error in call.errors)
        and jsonschema.Draft202012Validator(schemas[call.name]).is_valid(call.arguments)
    )
    right_tool = valid and calls[0].name == question.tool
    return {
        "finished": bool(calls),
        "valid": valid,
        "right tool": right_tool,
        "right arguments": right_tool and has_right_arguments(calls[0].arguments, question.arguments),
        "digest": zlib.crc32(guide.tokenizer.decode(output).encode()),
    }


def answer(
    question: Question, model: MemoModel, tokenizer: Any, xgrammar: Callable[..., Any]
) -> dict[str, Any]:
    guide = md.compile(question.tools, tokenizer)
    choice = md.required(max_calls=1)
    plain, prefilled = (guide.prompt(question.messages, each) for each in (md.auto(), choice))
    outcome: dict[str, Any] = {"id": question.id}
    model.learn(plain)

    def record(method: str, prompt: list[int], output: list[int], **counts: Any) -> None:
        model.learn(prompt[-8:] + output)
        outcome[method] = score(question, guide, prompt, output) | counts
        print(f"{question.id}, {method}: {guide.tokenizer.decode(output)!r}")

    def jump_forward(method: str, prompt: list[int], choice: md.Choice) -> md.Reply:
        turn = model.decoder(guide).generate(prompt, choice, max_new_tokens=MAX_NEW_TOKENS)
        steering = next((call.steering for call in turn.reply.calls), None)
        record(method, prompt, turn.ids, tokens=len(turn.ids), passes=turn.passes, steering=steering)
        return turn.reply

    reply = jump_forward(JUMP_FORWARD, plain, choice)
    record("maskdecode", plain, greedy(model, guide, plain, guide.processor(choice)))
    record("xgrammar", plain, greedy(model, guide, plain, xgrammar(question.tools)))
    declared = md.compile(question.tools, tokenizer, key_order="declared")
    record(DECLARED, plain, greedy(model, declared, plain, declared.processor(choice)))
    record("prefill only", prefilled, greedy(model, guide, prefilled))
    record("unmasked", plain, greedy(model, guide, plain))

    others = [tool.name for tool in guide.tools if tool.name != question.tool]
    if len(others) > 1:  # the policy leaves the right tool and one other
        allowed = tuple(sorted([question.tool, others[0]]))
        note = {"role": "user", "content": tool_note(allowed, len(guide.tools))}
        subset = md.specified(*allowed, max_calls=1)
        jump_forward("subset", plain, subset)
        jump_forward("subset, note", guide.prompt([*question.messages, note], md.auto()), subset)
    return outcome | (answers_after(reply, question, model, guide) if reply.calls else {})


def answers_after(reply: md.Reply, question: Question, model: MemoModel, guide: md.Guide) -> dict[str, Any]:
    """With every tool masked after a call, does the model turn to prose, or imitate another call?"""
    result = {"role": "tool", "tool_call_id": reply.calls[0].id, "content": "42"}
    history = [*question.messages, reply.to_message(), result]
    note = {"role": "user", "content": tool_note((), len(guide.tools))}
    outcome = {}
    for method, messages in zip(ANSWER_METHODS, (history, [*history, note]), strict=True):
        prompt = guide.prompt(messages, md.none())
        text = model.decoder(guide).generate(prompt, md.none(), max_new_tokens=ANSWER_TOKENS).reply.text
        outcome[method] = {"prose": text.lstrip()[:1].isalnum()}
        print(f"{question.id}, {method}: {text!r}")
    return outcome


def summarise(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    def rows(method: str) -> list[dict[str, Any]]:
        return [outcome[method] for outcome in outcomes if method in outcome]

    def counts(method: str, scores: tuple[str, ...] = SCORES) -> dict[str, int]:
        return {"prompts": len(rows(method))} | {
            name: sum(row[name] for row in rows(method)) for name in scores
        }

    def against_xgrammar(method: str) -> dict[str, int]:
        pairs = [(outcome[method], outcome["xgrammar"]) for outcome in outcomes]
        gains = [ours["right arguments"] - theirs["right arguments"] for ours, theirs in pairs]
        return {
            "same text as xgrammar": sum(ours["digest"] == theirs["digest"] for ours, theirs in pairs),
            "right where xgrammar is not": gains.count(1),
            "wrong where xgrammar is not": gains.count(-1),
        }

    def steering(method: str) -> dict[str, float]:
        shares = [row["steering"] for row in rows(method) if row["finished"]]
        return {"mean steering": statistics.mean(shares)} if shares else {}

    calls = [row for row in rows(JUMP_FORWARD) if row["finished"]]
    tokens, passes = (sum(row[count] for row in calls) for count in ("tokens", "passes"))
    work = {
        "calls": len(calls),
        "tokens": tokens,
        "passes": passes,
        "passes per token": passes / max(tokens, 1),
    }
    return {
        "method": {method: counts(method) for method in (*METHODS, DECLARED)},
        "ours": {method: against_xgrammar(method) for method in ("maskdecode", JUMP_FORWARD, DECLARED)},
        "decoder": {JUMP_FORWARD: work},
        "choice": {method: counts(method) | steering(method) for method in NOTE_METHODS},
        "turn": {method: counts(method, ("prose",)) for method in ANSWER_METHODS},
    }


def plot(summary: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    colours = [common.OURS if method.startswith("maskdecode") else common.OTHER for method in METHODS]
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name in zip(panels, SCORES[1:], strict=True):
        axes.bar_label(
            axes.barh(METHODS, [summary[method][name] for method in METHODS], color=colours), padding=3
        )
        axes.set(title=name, xlim=(0, summary["unmasked"]["prompts"] * 1.12), xlabel="prompts")
    panels[0].invert_yaxis()
    return figure


def main() -> None:
    parser = common.options(__doc__, bfcl=True)
    parser.add_argument("--prompts", type=int, default=100)
    args = parser.parse_args()
    questions = read_questions(args.bfcl, args.prompts)
    warnings.simplefilter("ignore", md.MaskdecodeWarning)  # unenforced keywords would show as invalid calls
    model, tokenizer = common.load(args)
    store_weights_by_column(model)
    xgrammar = xgrammar_processors(tokenizer, model.config.vocab_size)

    args.out.mkdir(parents=True, exist_ok=True)
    log = args.out / f"agent-accuracy-{args.model.rstrip('/').rpartition('/')[2]}.partial"
    log.touch()
    done = {outcome["id"]: outcome for outcome in map(json.loads, log.read_bytes().splitlines())}
    for number, question in enumerate(questions, 1):
        if question.id not in done:
            done[question.id] = answer(question, MemoModel(model), tokenizer, xgrammar)
            with log.open("a") as file:
                print(json.dumps(done[question.id]), file=file)
            print(f"{number} of {len(questions)}", flush=True)
    summary = summarise([done[question.id] for question in questions])
    common.save(args, "agent-accuracy", {"summary": summary}, plot(summary["method"]))
    log.replace(args.out / "agent-accuracy.jsonl")


if __name__ == "__main__":
    main()
