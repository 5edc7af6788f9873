"""The benchmarks of maskdecode alone, against a floor or against itself. Its catalog is the job's first."""

import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import maskdecode as md
from bench.cpu import samples, startup, workloads
from bench.cpu.engines import Maskdecode
from bench.cpu.jobs import Job
from bench.cpu.timing import Call, generation, resident_bytes, time_calls
from bench.cpu.workloads import OPENING

Record = Callable[[str, Any], None]

REQUIRED = md.required(max_thinking=0)
SHORT, LONG = 1000, 100_000


@pytest.fixture
def guide(job: Job) -> md.Guide:
    return md.compile(job.catalogs[0].tools, job.tokenizer, vocab_size=job.width)


@pytest.fixture
def turns(job: Job) -> list[list[int]]:
    return [turn.tokens for turn in job.catalogs[0].turns]


def test_startup(record: Record) -> None:
    record("kernel-compile", startup.compile_seconds())
    record("kernel-load", startup.in_new_process(startup.load_seconds))


def test_batch(
    benchmark: BenchmarkFixture, job: Job, guide: md.Guide, turns: list[list[int]], record: Record
) -> None:
    rows = list(islice(cycle(turns), 256))
    tokens = torch.tensor([row[: min(map(len, rows))] for row in rows]).T.contiguous()
    logits = torch.empty(len(rows), job.width)

    def calls() -> Iterator[Call]:
        for _ in range(2):
            batch = guide.batch([REQUIRED] * len(rows))
            for last in [None, *tokens[:-1]]:
                yield logits.fill_, (1.0,)
                yield batch.step, (logits, last)
            if batch.failed.any():
                raise ValueError("The batch refused a replayed token.")

    _, (fill, step) = time_calls(benchmark, calls(), 4 * len(tokens)).reshape(2, -1, 2).mean(axis=1)
    record("batch-step", step)
    record("batch-fill", fill)


def test_catalogs(benchmark: BenchmarkFixture, job: Job, turns: list[list[int]], record: Record) -> None:
    """Row `i` calls tool `i % 64`, in one catalog or in one of 64 that each have 20 random other tools."""
    tools, rng, count = job.catalogs[0].tools, random.Random(0), 64
    whole = md.compile(tools, job.tokenizer, vocab_size=job.width)
    drawn = [dict.fromkeys([own, *rng.sample(range(len(tools)), 20)]) for own in range(count)]
    guides = [md.compile([tools[i] for i in draw], job.tokenizer, vocab_size=job.width) for draw in drawn]
    rows = list(islice(cycle(turns[:count]), 256))
    tokens = torch.tensor([row[: min(map(len, rows))] for row in rows]).T.contiguous()
    logits = torch.empty(len(rows), job.width)

    def calls() -> Iterator[Call]:
        for followed in [[whole], guides] * 2:
            batch = whole.batch([REQUIRED] * len(rows))
            for row, guide in zip(range(len(rows)), cycle(followed)):
                batch.reset(row, guide=guide)
            for last in [None, *tokens[:-1]]:
                yield batch.step, (logits.fill_(1.0), last)
            if batch.failed.any():
                raise ValueError("The batch refused a replayed token.")

    one, many = time_calls(benchmark, calls(), 4 * len(tokens)).reshape(2, 2, -1).mean(axis=(0, 2))
    record("one-catalog", one)
    record("many-catalogs", many)


@pytest.mark.parametrize("rows", [1, 32])
def test_processor(
    benchmark: BenchmarkFixture, job: Job, guide: md.Guide, turns: list[list[int]], record: Record, rows: int
) -> None:
    """In turns with a copy into used memory: the floor under a processor that returns a new tensor."""
    prompt, scores = workloads.prompt(job.tokenizer, SHORT), torch.ones(rows, job.width)
    steps, spare = min(map(len, turns)), scores.clone()
    batches = [turns[first : first + rows] for first in range(20 if rows == 1 else 2)]

    def calls() -> Iterator[Call]:
        for batch in batches:
            ids = torch.tensor([prompt + turn[:steps] for turn in batch])
            for call in generation(guide.processor(REQUIRED, watch=False), ids, len(prompt), scores):
                yield spare.copy_, (scores,)
                yield call

    seconds = time_calls(benchmark, calls(), 2 * steps * len(batches))
    copy, call = np.median(seconds.reshape(-1, 2), axis=0)
    record(f"copy-{rows}", copy)
    record(f"beside-copy-{rows}", call)


def test_counted(benchmark: BenchmarkFixture, job: Job, record: Record) -> None:
    engine = Maskdecode(job.tokenizer, job.width)
    tokens = engine.call_start(
        '{"name": "note", "arguments": {"text": "' + samples.prose(random.Random(0), 250)
    )

    def step(fill: Callable[[], object], accept: Callable[[int], object], token: int) -> None:
        fill()
        if not accept(token):
            raise ValueError("A replayed token was refused.")

    def calls() -> Iterator[Call]:
        # The first is there to warm what the others share.
        for rule in ({"maxLength": 3000}, {"minLength": 1, "maxLength": 2000}, {"pattern": "^.{1,2000}$"}):
            tool = {"name": "note", "parameters": {"properties": {"text": {"type": "string", **rule}}}}
            stepper = engine.start(engine.compile([tool], prose=False))
            yield from ((step, (*stepper, token)) for token in tokens)

    seconds = time_calls(benchmark, calls(), 3 * len(tokens)).reshape(3, -1).mean(axis=1)
    record("bounded", seconds[1])
    record("counted", seconds[2])


def test_listing(benchmark: BenchmarkFixture, job: Job, record: Record) -> None:
    to_value, rng, sizes = _to_value(job), random.Random(0), (1000, 10_000)
    calls = ((to_value, (samples.element_ids(rng, size),)) for size in sizes * 5)
    for size, seconds in zip(sizes, time_calls(benchmark, calls, 10).reshape(-1, 2).T, strict=True):
        record(f"values-{size}", np.median(seconds))


@pytest.mark.parametrize("long_part", ["prompt", "output"])
def test_length(
    benchmark: BenchmarkFixture,
    job: Job,
    guide: md.Guide,
    turns: list[list[int]],
    record: Record,
    long_part: str,
) -> None:
    separator = job.tokenizer.encode("\n", add_special_tokens=False)
    calls_in_a_row = [turn[:-1] + separator for turn in turns]
    tail, scores = list(chain.from_iterable(calls_in_a_row[:10])), torch.empty(1, job.width)

    def calls(length: int) -> Iterator[Call]:
        prompt, output = workloads.prompt(job.tokenizer, length if long_part == "prompt" else 100), []
        for call in cycle(calls_in_a_row):
            if long_part == "prompt" or len(output) >= length:
                break
            output += call
        ids, processor = torch.tensor([prompt + output + tail]), guide.processor(REQUIRED, watch=False)
        for seen in range(len(prompt), len(prompt) + len(output)):
            processor(ids[:, :seen], scores.fill_(1.0))
        return generation(processor, ids, len(prompt) + len(output), scores)

    lengths = (SHORT, SHORT, LONG)  # the first run warms the guide
    seconds = time_calls(benchmark, chain.from_iterable(map(calls, lengths)), len(lengths) * len(tail))
    _, short, long = seconds.reshape(len(lengths), -1)[:, 1:].mean(axis=1)  # the first call reads the prompt
    record(f"{long_part}-short", short)
    record(f"{long_part}-long", long)


def test_soak(job: Job, record: Record) -> None:
    tools = list(job.catalogs[0].tools)
    for state in ("bounded-strings", "patterns", "free-json"):
        hard = workloads.catalogs(state, job.tokenizer, None)[0].tools
        tools += [{**tool, "name": f"{state}.{tool['name']}"} for tool in hard]
    guide = md.compile(tools, job.tokenizer, vocab_size=job.width)
    rng, row = random.Random(0), np.zeros(-(-job.width // 32), np.int32)
    names = [tool["name"] for tool in tools]
    up_to_name = job.tokenizer.encode(OPENING + '{"name": "', add_special_tokens=False)

    def walk(tokens: int) -> None:
        """Random legal tokens, so that new states keep coming."""
        for step in range(tokens):
            if step % 200 == 0:
                matcher = guide.matcher(REQUIRED)
            matcher.fill(row)
            words = (row != 0).nonzero()[0]
            word = words.item(rng.randrange(len(words)))
            bits, turn = row.item(word) & 0xFFFFFFFF, rng.randrange(32)
            rotated = (bits | bits << 32) >> turn
            matcher.accept(32 * word + (turn + (rotated & -rotated).bit_length() - 1) % 32)

    def choose(choices: int) -> None:
        for _ in range(choices):
            matcher = guide.matcher(md.specified(*rng.sample(names, 20), max_thinking=0))
            for token in up_to_name:
                matcher.accept(token)
            matcher.fill(row)

    def narrow(turns: int) -> None:
        for _ in range(turns):
            to_value(samples.element_ids(rng, 10))

    to_value = _to_value(job)
    for name, work, amount in (
        ("tokens", walk, 1_000_000),
        ("choices", choose, 100_000),
        ("values", narrow, 100_000),
    ):
        work(amount // 2)  # which fills the bounded caches
        before = resident_bytes()
        work(amount // 2)
        record(f"{name}-memory", resident_bytes() - before)


def test_threads(job: Job, guide: md.Guide, turns: list[list[int]], record: Record) -> None:
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))

    def masks(guide: md.Guide) -> list[int]:
        row, digests = np.zeros(-(-job.width // 32), np.int32), []
        for turn in turns:
            matcher = guide.matcher(REQUIRED)
            for token in turn:
                matcher.fill(row)
                digests.append(hash(row.tobytes()))
                matcher.accept(token)
        return digests

    with ThreadPoolExecutor(8) as pool:
        shared = np.array(list(pool.map(masks, [guide] * 8)))
    alone = masks(md.compile(job.catalogs[0].tools, job.tokenizer, vocab_size=job.width))
    record("thread-differences", int((shared != alone).sum()))


def _to_value(job: Job) -> Callable[[list[str]], None]:
    """From a list of values to the mask at the argument that they narrow."""
    engine = Maskdecode(job.tokenizer, job.width)
    tools, key = workloads.with_a_string_first(job.catalogs[0].tools)
    grammar, tokens = engine.compile(tools, prose=False), engine.value_start(tools[0], key)
    return lambda values: engine.fill_after(engine.with_values(grammar, tools, key, values), tokens)
