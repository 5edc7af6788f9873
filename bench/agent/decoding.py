"""The speed of decoding a call, with each engine in the same jump-forward loop.

All start from the same prefilled cache and a compiled grammar, so the clock covers decoding alone.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

import maskdecode as md
from bench.agent import common
from bench.agent.bfcl import Question, read_questions
from bench.agent.jumpers import Engines, Jumper
from maskdecode.models.backends.transformers.cache import CachedModel
from maskdecode.runtime.apply import apply_mask

MAX_NEW_TOKENS = 80


def decode(cached: CachedModel, prompt: list[int], jumper: Jumper, end: int, limit: int) -> Counter[str]:
    """Forced tokens go through the model with the next one that it has to choose."""
    bitmask = torch.zeros(1, -(-cached.model.config.vocab_size // 32), dtype=torch.int32)
    cached.rewind(prompt[:-1])
    ids, passes, start = list(prompt), 0, time.perf_counter()
    while ids[-1] != end and len(ids) < len(prompt) + limit:
        if not (tokens := jumper.forced()):
            logits = cached.feed(ids[len(cached.ids) :])
            jumper.fill(bitmask)
            apply_mask(logits, bitmask)
            tokens, passes = [int(logits.argmax())], passes + 1
        if not all(jumper.accept(token) for token in tokens if token != end):
            raise SystemExit(f"An engine refused its own tokens {tokens}.")
        ids += tokens
    totals: dict[str, Any] = {"tokens": len(ids) - len(prompt), "seconds": time.perf_counter() - start}
    return Counter(totals, passes=passes)


def race(
    question: Question, cached: CachedModel, tokenizer: Any, engines: Engines
) -> Iterator[tuple[str, Counter[str]]]:
    prompt = md.compile(question.tools, tokenizer).prompt(question.messages, md.auto())
    cached.feed(prompt[cached.rewind(prompt[:-2]) : -1])
    for name, jumper in engines.jumpers(question.tools):
        jumper.forced()  # loads what the engine loads on first use
        yield name, decode(cached, prompt, jumper, tokenizer.eos_token_id, MAX_NEW_TOKENS)


def summarise(totals: Counter[str]) -> dict[str, float]:
    return {
        "tokens": totals["tokens"],
        "passes per token": totals["passes"] / totals["tokens"],
        "tokens per second": totals["tokens"] / totals["seconds"],
    }


def main(arguments: list[str] | None = None) -> None:
    parser = common.options(__doc__, bfcl=True, model=common.GRANITE)
    parser.add_argument("--prompts", type=int, default=5)
    args = parser.parse_args(arguments)
    questions = read_questions(args.bfcl, args.prompts)
    model, tokenizer = common.load(args)
    cached, engines = CachedModel(model), Engines(tokenizer, model.config.vocab_size)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for question in questions:
        for name, counts in race(question, cached, tokenizer, engines):
            totals[name].update(counts)
    summary = {name: summarise(each) for name, each in totals.items()}
    common.save(args, "agent-decoding", {"summary": {"engine": summary}})


if __name__ == "__main__":
    main()
