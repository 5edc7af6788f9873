"""The speed of decoding a call with llama.cpp: `Decoder` against llama.cpp's own grammar.

Each starts from the same prefilled cache and a compiled catalog, so the clock covers decoding alone.
"""

import argparse
import ctypes
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import SchemaConverter

import maskdecode as md
from bench.agent.bfcl import Question, read_questions
from bench.agent.report import RESULTS, ROOT, filled, processor_name
from maskdecode.agent import Decoder

PAGE = ROOT / "docs" / "llama-cpp.md"
MAX_NEW_TOKENS = 80
OURS, CHECKED, FILTERED = "maskdecode", "grammar, best token first", "grammar, `Llama.generate`"
ORDERED = "maskdecode, declared key order"  # as the grammar has them
ONE_CALL = md.required(max_calls=1)


def grammar_of(tools: list[dict[str, Any]]) -> str:
    """One call in the Hermes format, by llama.cpp's converter of schemas."""
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool["name"]}, "arguments": tool["parameters"]},
            "required": ["name", "arguments"],
        }
        for tool in (each["function"] for each in tools)
    ]
    converter = SchemaConverter(prop_order={}, allow_fetch=False, dotall=False, raw_pattern=False)
    call = converter.visit({"anyOf": calls}, "call")
    return f'root ::= "<tool_call>\\n" {call} "\\n</tool_call>"\n{converter.format_grammar()}'


def best_token_first(llama: Any, sampler: Any, token: int) -> Iterator[int]:
    """As llama.cpp's server does: all tokens are filtered only if the grammar refuses the favourite."""
    width = llama.n_vocab()
    candidates = np.zeros(width, [("id", np.int32), ("logit", np.float32), ("p", np.float32)])

    def best_legal(tokens: Any, logits: Any) -> int | None:
        some = candidates[: len(tokens)]
        some["id"], some["logit"] = tokens, logits
        data = some.ctypes.data_as(llama_cpp.llama_token_data_p)
        llama_cpp.llama_sampler_apply(
            sampler, ctypes.byref(llama_cpp.llama_token_data_array(data, len(some)))
        )
        best = some[some["logit"].argmax()]
        return int(best["id"]) if best["logit"] > -np.inf else None

    while True:
        llama.eval([token])
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (width,))
        if (token := best_legal([logits.argmax()], 0)) is None:
            token = best_legal(np.arange(width), logits)
        llama_cpp.llama_sampler_accept(sampler, token)
        yield token


def race(question: Question, llama: Any, limit: int) -> dict[str, Counter[str]]:
    guide = md.compile(question.tools, llama, format="hermes")
    prompt, grammar = guide.prompt(question.messages, md.auto()), grammar_of(question.tools)
    decoder = Decoder(llama, guide)
    ordered = Decoder(llama, md.compile(question.tools, llama, format="hermes", key_order="declared"))
    decoder.generate(prompt, md.none(), max_new_tokens=1)  # prefills
    sampler = llama_cpp.llama_sampler_init_grammar(
        llama_cpp.llama_model_get_vocab(llama.model), grammar.encode(), b"root"
    )

    def turn_of(tokens: Iterator[int]) -> tuple[list[int], int]:
        ids = []
        for token in islice(tokens, limit):
            ids.append(token)
            if token in guide.eos_token_ids:
                break
        return ids, len(ids)

    def ours(decoder: Decoder) -> tuple[list[int], int]:
        turn = decoder.generate(prompt, ONE_CALL, max_new_tokens=limit)
        return turn.ids, turn.passes

    compiled = llama_cpp.LlamaGrammar.from_string(grammar)
    methods: dict[str, Callable[[], tuple[list[int], int]]] = {
        OURS: partial(ours, decoder),
        ORDERED: partial(ours, ordered),
        CHECKED: partial(turn_of, best_token_first(llama, sampler, prompt[-1])),
        FILTERED: partial(turn_of, llama.generate(prompt, temp=0, grammar=compiled)),
    }
    totals, calls = {}, {}
    for name, method in methods.items():
        llama.n_tokens = len(prompt) - 1
        wall, cpu = time.perf_counter(), time.process_time()
        ids, passes = method()
        times = {"seconds": time.perf_counter() - wall, "cpu seconds": time.process_time() - cpu}
        calls[name] = [(call.name, call.arguments) for call in guide.parse(prompt + ids).calls]
        totals[name] = Counter(times, tokens=len(ids), passes=passes, same=int(calls[name] == calls[OURS]))
    llama_cpp.llama_sampler_free(sampler)
    return totals


def summary(totals: dict[str, Counter[str]], calls: int) -> dict[str, dict[str, Any]]:
    speed = {name: total["tokens"] / total["seconds"] for name, total in totals.items()}
    return {
        name: {
            "same call as ours": total["same"],
            "tokens": total["tokens"],
            "passes": total["passes"],
            "seconds a call": total["seconds"] / calls,
            "tokens a second": speed[name],
            "tokens a CPU second": total["tokens"] / total["cpu seconds"],
            "to the quickest grammar": speed[name] / max(speed[CHECKED], speed[FILTERED]),
        }
        for name, total in totals.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("bfcl", type=Path, help="a folder with BFCL's sets as .jsonl, and possible_answer/")
    parser.add_argument("--questions", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    args = parser.parse_args(argv)

    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    llama = llama_cpp.Llama(str(args.model), n_ctx=2048, verbose=False, **threads)
    questions = read_questions(args.bfcl, args.questions)
    race(questions[0], llama, 4)  # warms up
    totals = {name: Counter[str]() for name in (OURS, ORDERED, CHECKED, FILTERED)}
    for question in questions:
        for name, counts in race(question, llama, MAX_NEW_TOKENS).items():
            totals[name].update(counts)

    setup = {"calls": len(questions), "processor": processor_name(), "threads": args.threads}
    setup["version of llama-cpp-python"] = llama_cpp.__version__
    tables = {"model": {args.model.name: setup}, "method": summary(totals, len(questions))}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "agent-llama-grammar.json").write_text(json.dumps({"summary": tables}, indent=1) + "\n")
    if args.out == RESULTS:
        PAGE.write_text(filled(PAGE.read_text("utf-8"), RESULTS), "utf-8")
    print(json.dumps(tables, indent=1))


if __name__ == "__main__":
    main()
