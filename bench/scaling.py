"""Shows that compile time and memory grow with the number of tools, and not with the value of a bound.

python -m bench.scaling [--tokenizer NAME]
"""

import argparse
import gc
import random
import time
import tracemalloc
from typing import Any

import numpy as np
from transformers import AutoTokenizer

import maskdecode as md

Catalog = list[dict[str, Any]]

REPEATS = 5
SIZES = [(500, 10), (500, 1_000_000), (5_000, 10)]  # tools, and maxLength


def catalog(rng: random.Random, tools: int, max_length: int) -> Catalog:
    """Tools of six arguments each. No two share a key or a listed word, so no cache has seen them."""

    def word() -> str:
        return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=8))

    def tool() -> dict[str, Any]:
        text = {"type": "string", "maxLength": max_length}
        arguments = [
            text,
            {**text, "pattern": "^[a-z_]+$"},
            {"type": "integer", "minimum": 0, "maximum": rng.choice([10, 100, 1000])},
            {"enum": [word(), word(), word()]},
            {"anyOf": [{"type": "array", "items": text}, {"type": "null"}]},
            {"type": "object", "properties": {word(): {"type": "number"}, word(): {"type": "boolean"}}},
        ]
        properties = {word(): argument for argument in arguments}
        return {"name": word(), "parameters": {"properties": properties, "required": [*properties][:2]}}

    return [tool() for _ in range(tools)]


def to_first_mask(tools: Catalog, tokenizer: Any) -> md.Guide:
    guide = md.compile(tools, tokenizer)
    guide.matcher(md.required()).fill(np.empty(-(-guide.vocab_size // 32), np.int32))
    return guide


def cpu_seconds(tools: Catalog, tokenizer: Any) -> float:
    gc.collect()
    start = time.process_time()
    to_first_mask(tools, tokenizer)
    return time.process_time() - start


def peak_bytes(tools: Catalog, tokenizer: Any) -> int:
    tracemalloc.start()
    to_first_mask(tools, tokenizer)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args(arguments).tokenizer)
    rng = random.Random(0)
    to_first_mask(catalog(rng, 1, 10), tokenizer)  # the vocabulary and the kernels are prepared once

    print("| Tools | `maxLength` | CPU time to the first mask | Peak memory |\n|---|---|---|---|")
    for count, max_length in SIZES:
        seconds = min(cpu_seconds(catalog(rng, count, max_length), tokenizer) for _ in range(REPEATS))
        peak = peak_bytes(catalog(rng, count, max_length), tokenizer)
        print(f"| {count:,} | {max_length:,} | {seconds * 1e3:,.0f} ms | {peak / 1e6:.1f} MB |")


if __name__ == "__main__":
    main()
