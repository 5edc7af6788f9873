"""What watching adds to a step of `generate`.

Two processors, one of them watching, get the scores of every step in turn, so both are timed on the same
work under the same load. Reading the replies counts too.
"""

import time
from collections import Counter
from typing import Any

import torch

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question, read_questions

MAX_NEW_TOKENS = 80


def time_turn(question: Question, model: Any, guide: md.Guide, choice: md.Choice) -> Counter[str]:
    processors = {"plain": guide.processor(choice, watch=False), "watching": guide.processor(choice)}
    seconds: dict[str, Any] = {"plain": 0.0, "watching": 0.0, "model": 0.0}
    steps, last_end = 0, None

    def both(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal steps, last_end
        if last_end:  # the first pass reads the prompt, and is no step
            seconds["model"] += time.perf_counter() - last_end
        for name in sorted(processors, reverse=steps % 2 == 1):  # the first finds the caches cold
            start = time.perf_counter()
            masked: torch.Tensor = processors[name](ids, scores)
            seconds[name] += time.perf_counter() - start
        steps, last_end = steps + 1, time.perf_counter()
        return masked

    ids = torch.tensor([guide.prompt(question.messages, md.auto())])
    options = {"max_new_tokens": MAX_NEW_TOKENS, "do_sample": False, "logits_processor": [both]}
    sequences = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    start = time.perf_counter()
    processors["watching"].replies(sequences)
    return Counter(seconds | {"replies": time.perf_counter() - start, "steps": steps, "passes": steps - 1})


def summarise(totals: Counter[str]) -> dict[str, Any]:
    plain, watching, replies = (
        1e3 * totals[name] / totals["steps"] for name in ("plain", "watching", "replies")
    )
    step = 1e3 * totals["model"] / max(totals["passes"], 1) + plain
    return {
        "steps": totals["steps"],
        "step, ms": step,
        "mask, ms": plain,
        "mask and watch, ms": watching,
        "ratio": watching / plain,
        "replies, ms a step": replies,
        "added to a step": f"{(watching - plain + replies) / step:.2%}",
    }


def main(arguments: list[str] | None = None) -> None:
    parser = common.options(__doc__, bfcl=True, model=common.GRANITE)
    parser.add_argument("--prompts", type=int, default=3)
    args = parser.parse_args(arguments)
    questions = read_questions(args.bfcl, args.prompts + 1)
    model, tokenizer = common.load(args)
    totals = {"right tool allowed": Counter[str](), "right tool masked": Counter[str]()}
    for number, question in enumerate(questions):
        guide = md.compile(question.tools, tokenizer)
        for name, exclude in zip(totals, ([], [question.calls[0].name]), strict=True):
            turn = time_turn(question, model, guide, md.required(exclude=exclude, max_calls=1))
            if number:  # the first loads the kernels and the validator
                totals[name].update(turn)
    common.save(
        args,
        "agent-watching",
        {"summary": {"choice": {name: summarise(each) for name, each in totals.items()}}},
    )


if __name__ == "__main__":
    main()
