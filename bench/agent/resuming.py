"""Long runs over BFCL's questions, which share their forward passes and log each outcome as it ends."""

import argparse
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question
from bench.agent.lockstep import Lane, Lockstep

Row = dict[str, Any]
Trial = Callable[[Question, Lane], Row]


def add_options(parser: argparse.ArgumentParser, *, prompts: int) -> argparse.ArgumentParser:
    parser.add_argument("--prompts", type=int, default=prompts)
    parser.add_argument("--skip", type=int, default=0, help="how many prompts to pass over first")
    parser.add_argument("--lanes", type=int, default=16, help="how many prompts share each forward pass")
    parser.add_argument("--log", type=Path, help="the file of outcomes, to resume or to report")
    parser.add_argument("--report", action="store_true", help="decode nothing, and report what is logged")
    return parser


def outcomes_of(
    questions: list[Question], args: argparse.Namespace, name: str, trial_for: Callable[[Any, Any], Trial]
) -> list[Row]:
    """`trial_for` takes the model and its tokenizer, which are loaded only if a question is left."""
    args.out.mkdir(parents=True, exist_ok=True)
    log = args.log or args.out / f"{name}-{args.model.rstrip('/').rpartition('/')[2]}.partial"
    log.touch()
    done = _read(log)
    if not args.report and (left := [question for question in questions if question.id not in done]):
        model, tokenizer = common.load(args)
        _run(left, Lockstep(model), trial_for(model, tokenizer), args.lanes, log)
        done = _read(log)
    if not (outcomes := [done[question.id] for question in questions if question.id in done]):
        raise SystemExit(f"{log} holds none of these prompts. Run without --report first.")
    if not args.log and not args.report:
        log.unlink()
    return outcomes


def _run(questions: list[Question], lockstep: Lockstep, trial: Trial, lanes: int, log: Path) -> None:
    def answer(question: Question, lane: Lane) -> None:
        outcome = trial(question, lane)
        with log.open("a") as file:
            print(json.dumps(outcome), file=file)
        print(f"{question.id} is logged", flush=True)

    with warnings.catch_warnings(action="ignore", category=md.MaskdecodeWarning):
        lockstep.run(answer, questions, lanes)


def _read(log: Path) -> dict[str, Row]:
    return {outcome["id"]: outcome for outcome in map(json.loads, log.read_bytes().splitlines())}
