"""Searches with Hypothesis for the schemas and calls of up to 100 KB that cost most to compile and to parse.

python -m bench.costly [--examples N] [--seed N]

Each case runs in a forked process, so that it finds the caches cold and can be stopped.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from hypothesis import HealthCheck, Phase, given, seed, settings, target
from hypothesis import strategies as st
from transformers import AutoTokenizer

import maskdecode as md
from maskdecode.formats import FORMATS
from maskdecode.formats.record import Format, KeywordArguments
from maskdecode.formats.writing import write_calls

MOST_BYTES = 100_000
CAP_SECONDS = 10

Schema = dict[str, Any]

PYTHON = Format("python", "<tool_call>", "[", "", "(", "", ", ", "]</tool_call>", keywords=KeywordArguments())
SYNTAXES = {"JSON": FORMATS["hermes"], "elements": FORMATS["qwen-xml"], "keywords": PYTHON}


def _string(**keywords: Any) -> Schema:
    return {"type": "string", **keywords}


# Each takes a number that no other leaf has, so that no cache helps, and a size from 1 to 14.
LEAVES: dict[str, Callable[[int, int], Schema]] = {
    "text": lambda n, size: _string(),
    "subsets": lambda n, size: _string(pattern=f"{chr(0x100 + n)}.{{{size}}}$"),
    "letters": lambda n, size: _string(pattern=f"^{n}\\p{{L}}{{{size * size}}}$"),
    "repeats": lambda n, size: _string(pattern=f"^(a{{1,{size * 5}}}b?){{1,{size * 5}}}{n}$"),
    "backtracking": lambda n, size: _string(pattern=f"^(?!{n})(a|a?)+b$"),
    "window": lambda n, size: _string(pattern="^(aaa)*$", minLength=n + size**3, maxLength=n + size**3 + 1),
    "format": lambda n, size: _string(format="uri", minLength=size, maxLength=size * 20 + n),
    "words": lambda n, size: {"enum": [f"{n}w{each}" for each in range(size**3)]},
    "objects": lambda n, size: {"enum": [{f"k{n}_{each}": [each]} for each in range(size**3)]},
    "not words": lambda n, size: _string(**{"not": {"enum": [f"{n}w{each}" for each in range(size**2)]}}),
    "range": lambda n, size: {
        "type": "number",
        "minimum": -1.37 * (n + 1) ** size,
        "maximum": 1e300 / (n + 1),
    },
    "multiple": lambda n, size: {"type": "number", "multipleOf": (n + size**2) / 1000, "maximum": 10**size},
    "mixed": lambda n, size: {"type": ["string", "integer"], "maximum": n, "maxLength": size},
    "key patterns": lambda n, size: {"patternProperties": {f"{n}{each}": _string() for each in range(size)}},
}


def _keyed(parts: list[Schema]) -> Schema:
    return {"type": "object", "properties": {f"k{index}": part for index, part in enumerate(parts)}}


def _conditions(parts: list[Schema]) -> Schema:
    cases = [{"if": {"required": [f"k{index}"]}, "then": _keyed([part])} for index, part in enumerate(parts)]
    return {"type": "object", "allOf": cases}


JOINS: dict[str, Callable[[list[Schema]], Schema]] = {
    "properties": _keyed,
    "anyOf": lambda parts: {"anyOf": parts},
    "oneOf": lambda parts: {"oneOf": parts},
    "allOf": lambda parts: {"allOf": parts},
    "not": lambda parts: {"not": {"anyOf": parts}},
    "unevaluated": lambda parts: {"allOf": parts, "unevaluatedProperties": False},
    "conditions": _conditions,
    "items": lambda parts: {"type": "array", "items": {"anyOf": parts}, "uniqueItems": True},
    "contains": lambda parts: {"type": "array", "allOf": [{"contains": part} for part in parts]},
    "undeclared": lambda parts: {"type": "object", "additionalProperties": {"anyOf": parts}},
    "names": lambda parts: {"type": "object", "propertyNames": {"anyOf": parts}},
}

# Each fills a call to about this many bytes.
VALUES: dict[str, Callable[[int], Any]] = {
    "text": lambda size: "a" * size,
    "numbers": lambda size: list(range(size // 7)),
    "texts": lambda size: [f"a{each}" for each in range(size // 10)],
    "keys": lambda size: {f"k{each}": "a" * 40 for each in range(size // 53)},
    "objects": lambda size: [{"k0": each} for each in range(size // 15)],
}


class Case(NamedTuple):
    syntax: str
    leaf: str
    size: int
    joins: list[tuple[str, int]]  # with how many parts, from the outside in
    value: str

    def parameters(self, most_bytes: int = MOST_BYTES) -> Schema:
        """The widest join is narrowed until it fits."""
        joins = list(self.joins)
        while (schema := _built(self, joins, most_bytes)) is None:
            widest = max(joins, key=lambda join: join[1])
            if widest[1] == 1:
                return _keyed([])
            joins[joins.index(widest)] = widest[0], widest[1] * 2 // 3
        return schema

    def call(self, most_bytes: int = MOST_BYTES) -> str:
        return write_calls(SYNTAXES[self.syntax], [("f", {"k0": VALUES[self.value](most_bytes)}, "")])


def _built(case: Case, joins: list[tuple[str, int]], most_bytes: int) -> Schema | None:
    numbers, leaves = itertools.count(), 1
    for _, width in joins:
        leaves *= width
    if leaves * len(json.dumps(LEAVES[case.leaf](0, case.size))) > most_bytes:
        return None

    def build(depth: int) -> Schema:
        if depth == len(joins):
            return LEAVES[case.leaf](next(numbers), case.size)
        name, width = joins[depth]
        return JOINS[name]([build(depth + 1) for _ in range(width)])

    schema = _keyed([build(0)])
    return schema if len(json.dumps(schema)) <= most_bytes else None


CASES = st.builds(
    Case,
    st.sampled_from(list(SYNTAXES)),
    st.sampled_from(list(LEAVES)),
    st.integers(1, 14),
    st.lists(
        st.tuples(st.sampled_from(list(JOINS)), st.sampled_from([1, 2, 3, 8, 60, 2_000])),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(list(VALUES)),
)


class Cost(NamedTuple):
    compile_seconds: float
    compile_megabytes: float
    parse_seconds: float


def compiled(parameters: Schema, syntax: str, tokenizer: Any) -> md.Guide | None:
    """None if it is refused."""
    with warnings.catch_warnings(action="ignore"), suppress(md.LimitError):
        return md.compile([{"name": "f", "parameters": parameters}], tokenizer, format=SYNTAXES[syntax])
    return None


def _measure(case: Case, tokenizer: Any, pipe: Any) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CAP_SECONDS, CAP_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (8 << 30, 8 << 30))
    parameters, call = case.parameters(), case.call()
    start, kilobytes = time.process_time(), _peak_kilobytes()
    guide = compiled(parameters, case.syntax, tokenizer)
    seconds, megabytes = time.process_time() - start, (_peak_kilobytes() - kilobytes) / 1e3
    pipe.send(Cost(seconds, megabytes, CAP_SECONDS))
    start = time.process_time()
    if guide:
        guide.parse(call)
    pipe.send(Cost(seconds, megabytes, time.process_time() - start))


def _peak_kilobytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def cost_of(case: Case, tokenizer: Any) -> Cost:
    """A stage that was stopped, or that raised, is given the cap."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_measure, args=(case, tokenizer, theirs))
    child.start()
    child.join()
    cost = Cost(CAP_SECONDS, 0, 0)
    while ours.poll():
        cost = ours.recv()
    return cost


def search(tokenizer: Any, examples: int, number: int) -> Iterator[tuple[Case, Cost]]:
    found: dict[str, tuple[Case, Cost]] = {}

    @seed(number)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate, Phase.target],
        suppress_health_check=list(HealthCheck),
    )
    @given(CASES)
    def try_one(case: Case) -> None:
        if repr(case) not in found:
            found[repr(case)] = case, cost_of(case, tokenizer)
        for label, figure in found[repr(case)][1]._asdict().items():
            target(figure, label=label)

    try_one()
    return iter(found.values())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--worst", type=int, default=3, help="how many cases to show for each figure")
    args = parser.parse_args(arguments)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    for syntax in SYNTAXES:  # the vocabulary, the formats and the validator are prepared once
        if guide := compiled(_keyed([]), syntax, tokenizer):
            guide.parse(Case(syntax, "text", 1, [], "text").call(1))

    gc.freeze()  # or a child's first collection would copy the pages of torch's objects
    results = list(search(tokenizer, args.examples, args.seed))
    for index, label in enumerate(Cost._fields):
        for case, cost in sorted(results, key=lambda result: -result[1][index])[: args.worst]:
            print(f"{label} {cost[index]:.2f}: {case}")


if __name__ == "__main__":
    main()
