"""The speed of decoding a call: jump-forward against `generate` with xgrammar's processor.

Both start from the same prefilled cache and compiled grammar, so the clock covers decoding alone.
"""

import copy
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from matplotlib.figure import Figure

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question, read_questions, xgrammar_processors
from maskdecode.agent import Decoder

MAX_NEW_TOKENS = 80
OURS, THEIRS = "maskdecode, jump-forward", "generate, xgrammar"


@contextmanager
def timed(model: Any, totals: Counter[str]) -> Iterator[None]:
    hook = model.register_forward_pre_hook(lambda *_: totals.update(passes=1))
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    totals.update({"seconds": time.perf_counter() - wall, "cpu seconds": time.process_time() - cpu})
    hook.remove()


def race(
    question: Question, model: Any, tokenizer: Any, xgrammar: Any, limit: int
) -> dict[str, Counter[str]]:
    guide = md.compile(question.tools, tokenizer)
    prompt = guide.prompt(question.messages, md.auto())
    decoder = Decoder(model, guide, do_sample=False)
    decoder._cached.feed(prompt[:-1])
    cache, processor = copy.deepcopy(decoder._cached.cache), xgrammar(question.tools)
    ids = torch.tensor([prompt])
    ours, theirs = Counter[str](), Counter[str]()
    with timed(model, ours):
        ours["tokens"] = len(decoder.generate(prompt, md.required(max_calls=1), max_new_tokens=limit).ids)
    with timed(model, theirs):
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[processor],
            max_new_tokens=limit,
            do_sample=False,
            **{decoder._cached.cache_keyword: cache},
        )
    theirs["tokens"] = output.shape[1] - len(prompt)
    return {OURS: ours, THEIRS: theirs}


def summarise(totals: Counter[str]) -> dict[str, float]:
    return {
        "tokens": totals["tokens"],
        "passes per token": totals["passes"] / totals["tokens"],
        "tokens per second": totals["tokens"] / totals["seconds"],
    }


def plot(decoders: dict[str, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(9, 1.7), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, measure in zip(panels, ("tokens per second", "passes per token"), strict=True):
        values = [each[measure] for each in decoders.values()]
        bars = axes.barh(list(decoders), values, color=[common.OURS, common.OTHER])
        axes.bar_label(bars, fmt="%.3g", padding=3)
        axes.set(title=measure, xlim=(0, max(values) * 1.15))
    panels[0].invert_yaxis()
    return figure


def main() -> None:
    parser = common.options(__doc__, bfcl=True)
    parser.add_argument("--prompts", type=int, default=10)
    args = parser.parse_args()
    questions = read_questions(args.bfcl, args.prompts)
    model, tokenizer = common.load(args)
    xgrammar = xgrammar_processors(tokenizer, model.config.vocab_size)

    race(questions[0], model, tokenizer, xgrammar, limit=16)  # loads the kernels of both
    races = [race(question, model, tokenizer, xgrammar, MAX_NEW_TOKENS) for question in questions]
    decoders = {name: summarise(sum((each[name] for each in races), Counter[str]())) for name in races[0]}
    for figures in decoders.values():
        figures["speed-up"] = figures["tokens per second"] / decoders[THEIRS]["tokens per second"]
    common.save(args, "agent-decoding", {"summary": {"decoder": decoders}, "prompts": races}, plot(decoders))


if __name__ == "__main__":
    main()
