"""The forward passes and the speed of a call: our drafts, the peers' jump-forward, and stock `generate`.

All start from the same prefilled cache and a compiled grammar, so the clock covers decoding alone. Passes are
counted on every question, and the first few are also timed.
"""

import copy
import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers.generation import PromptLookupCandidateGenerator

import maskdecode as md
from bench.agent import common, file_tasks
from bench.agent.bfcl import Question, read_questions
from bench.agent.jumpers import Engines, Jumper
from maskdecode.agent import Decoder
from maskdecode.models.backends.transformers.cache import CachedModel

SETS = ("simple_python", "multiple")
MAX_NEW_TOKENS, PROSE_TOKENS, LOOKUP_TOKENS = 120, 48, 10
ONE_CALL = md.required(max_calls=1)
PROSE = ("Why is the sky blue?", "Tell me a short story about a lighthouse.")

DECODER, SPECULATE, PLAIN, LOOKUP = "Decoder", "md.speculate", "plain generate", "prompt lookup"

Method = Callable[[], list[int]]


class Race:
    """One prompt. The decoder's own cache serves every method, so the prompt is read once."""

    def __init__(
        self, decoder: Decoder, guide: md.Guide, prompt: list[int], choice: md.Choice, limit: int
    ) -> None:
        self._decoder, self._guide, self._prompt, self._choice, self._limit = (
            decoder,
            guide,
            prompt,
            choice,
            limit,
        )
        self._cached: CachedModel = decoder._cached  # type: ignore[assignment]
        self._cached.feed(prompt[self._cached.rewind(prompt[:-2]) : -1])
        self._cache = self._cached.cache
        self._prefilled = copy.deepcopy(self._cache)

    def measure(self, method: Method) -> tuple[list[int], Counter[str]]:
        passes: list[None] = []
        self._cached.rewind(self._prompt[:-1])
        self._cache = copy.deepcopy(self._prefilled)
        with self._decoder.model.register_forward_pre_hook(lambda *_: passes.append(None)):
            start = time.perf_counter()
            ids = method()
            timed: dict[str, Any] = {"seconds": time.perf_counter() - start, "timed tokens": len(ids)}
        return ids, Counter(timed, tokens=len(ids), passes=len(passes))

    def decoder(self) -> list[int]:
        options: dict[str, Any] = {"max_new_tokens": self._limit, "guide": self._guide}
        return self._decoder.generate(self._prompt, self._choice, **options).ids

    def generate(self, **options: Any) -> list[int]:
        ids = torch.tensor([self._prompt])
        options |= {
            "logits_processor": [self._guide.processor(self._choice)],
            self._cached.cache_keyword: self._cache,
        }
        options |= {"max_new_tokens": self._limit, "do_sample": False, "attention_mask": torch.ones_like(ids)}
        return list(self._decoder.model.generate(ids, **options)[0, len(self._prompt) :].tolist())

    def jump(self, jumper: Jumper) -> list[int]:
        """Forced tokens go through the model with the next one that it has to choose."""
        bitmask = torch.zeros(1, -(-self._decoder.facts.vocab_size // 32), dtype=torch.int32)
        ids, ends = list(self._prompt), self._guide.eos_token_ids
        while ids[-1] not in ends and len(ids) < len(self._prompt) + self._limit:
            if not (tokens := jumper.forced()):
                logits = self._cached.feed(ids[len(self._cached.ids) :])
                jumper.fill(bitmask)
                md.apply_mask(logits, bitmask)
                tokens = [int(logits.argmax())]
            if not all(jumper.accept(token) for token in tokens if token not in ends):
                raise SystemExit(f"An engine refused its own tokens {tokens}.")
            ids += tokens
        return ids[len(self._prompt) :]


def replay_jumps(jumper: Jumper, turn: list[int]) -> Counter[str]:
    """The passes that a peer would take for our turn. Nothing, if its fixed order of keys rules that out."""
    position = passes = 0
    while position < len(turn):
        forced = jumper.forced()
        tokens = forced or turn[position : position + 1]
        position, passes = position + len(tokens), passes + (not forced)
        is_legal = all(map(jumper.accept, tokens[: len(tokens) - (position >= len(turn))]))
        if not is_legal or tokens != turn[position - len(tokens) : position]:
            return Counter()
    return Counter(tokens=len(turn), passes=passes)


def replay_lookup(prompt: list[int], turn: list[int]) -> Counter[str]:
    lookup = PromptLookupCandidateGenerator(
        torch.tensor(turn[-1:]), LOOKUP_TOKENS, max_length=len(prompt) + len(turn) + LOOKUP_TOKENS
    )
    position = passes = 0
    while position < len(turn):
        ids = prompt + turn[:position]
        draft = lookup.get_candidates(torch.tensor([ids]))[0][0, len(ids) :].tolist()
        held = next(
            (at for at, pair in enumerate(zip(draft, turn[position:], strict=False)) if len(set(pair)) > 1),
            len(draft),
        )
        position, passes = position + held + 1, passes + 1
    return Counter(tokens=len(turn), passes=passes)


def calls(
    question: Question, decoder: Decoder, engines: Engines, *, is_timed: bool
) -> Iterator[tuple[str, Counter[str]]]:
    guide = md.compile(question.tools, decoder.guide.tokenizer)
    prompt = guide.prompt(question.messages, md.auto())
    race = Race(decoder, guide, prompt, ONE_CALL, MAX_NEW_TOKENS)
    turn, counts = race.measure(race.decoder)
    if not is_timed:
        yield DECODER, Counter(tokens=counts["tokens"], passes=counts["passes"])
        yield LOOKUP, replay_lookup(prompt, turn)
        yield from ((name, replay_jumps(jumper, turn)) for name, jumper in engines.jumpers(question.tools))
        return
    yield DECODER, counts + Counter(same=1)
    methods: dict[str, Method] = {
        SPECULATE: partial(race.generate, custom_generate=md.speculate),
        PLAIN: race.generate,
        LOOKUP: partial(race.generate, prompt_lookup_num_tokens=LOOKUP_TOKENS),
    }
    for name, jumper in engines.jumpers(question.tools):
        jumper.forced()  # loads what the engine loads on first use
        methods[name] = partial(race.jump, jumper)
    for name, method in methods.items():
        ids, counts = race.measure(method)
        yield name, counts + Counter(same=int(ids == turn))


def prose(decoder: Decoder) -> Iterator[tuple[str, Counter[str]]]:
    guide = decoder.guide
    for question in PROSE:
        race = Race(
            decoder, guide, guide.prompt([{"role": "user", "content": question}]), md.none(), PROSE_TOKENS
        )
        methods = {DECODER: race.decoder, SPECULATE: partial(race.generate, custom_generate=md.speculate)}
        turn, counts = race.measure(race.generate)
        yield PLAIN, counts + Counter(same=1)
        for name, method in methods.items():
            ids, counts = race.measure(method)
            yield name, counts + Counter(same=int(ids == turn))


def summarise(results: Iterator[tuple[str, Counter[str]]]) -> dict[str, dict[str, Any]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for name, counts in results:
        totals[name].update(counts)
    rows = {}
    for name, total in totals.items():
        rows[name] = {"tokens": total["tokens"], "passes a token": total["passes"] / max(total["tokens"], 1)}
        if total["seconds"]:
            speed = total["timed tokens"] / total["seconds"]
            plain = totals[PLAIN]["timed tokens"] / totals[PLAIN]["seconds"]
            rows[name] |= {"tokens a second": speed, "to plain": speed / plain, "same tokens": total["same"]}
    return rows


def main(arguments: list[str] | None = None) -> None:
    parser = common.options(__doc__, bfcl=True, model=common.GRANITE)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--timed", type=int, default=8, help="how many of them are timed, the last ones")
    parser.add_argument("--mcp", help="the filesystem server's tools (default: BFCL/../mcp/filesystem.json)")
    args = parser.parse_args(arguments)
    questions = read_questions(args.bfcl, args.prompts, SETS)
    model, tokenizer = common.load(args)
    decoder, engines = Decoder(model, md.compile([], tokenizer)), Engines(tokenizer, model.config.vocab_size)
    timed = questions[-args.timed :]
    results = (
        each
        for question in questions
        for each in calls(question, decoder, engines, is_timed=question in timed)
    )
    summary = {"calls": summarise(results), "prose": summarise(prose(decoder))}
    with open(args.mcp or args.bfcl.parent / "mcp" / "filesystem.json", "rb") as file:
        guide = md.compile(json.load(file), tokenizer)
    summary["files"] = summarise(file_tasks.run(model, guide))
    common.save(args, "agent-decoding", {"summary": summary})


if __name__ == "__main__":
    main()
