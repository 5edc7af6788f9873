"""The benchmarks that every engine runs. They run in this order, and each builds on the one before."""

import gc
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from bench.cpu import rich, samples, startup, workloads
from bench.cpu.engines import ENGINES, Engine, Grammar, allows, with_property
from bench.cpu.jobs import Job
from bench.cpu.samples import Json
from bench.cpu.timing import Call, generation, replay, resident_bytes, time_calls
from bench.cpu.workloads import Catalog, Turn

Record = Callable[[str, Any], None]

SUBSET = 20
VALUES = 100
CHANGES = 30  # the most rounds of something new
PROMPT_TOKENS = 1000
SECONDS_PER_MEASURE = 1.0  # roughly; it sets the number of rounds


@dataclass
class Session:
    engine: Engine = field(init=False)
    resident: int = 0  # before the catalog was compiled


@dataclass
class Compiled:
    tools: list[Json]
    turns: list[Turn]
    seconds: float  # the share of SECONDS_PER_MEASURE that falls to this catalog
    grammar: Grammar = None
    compile_seconds: float = 0.0
    pass_seconds: float = 0.0
    accepted: list[Turn] = field(default_factory=list)


@pytest.fixture(scope="session")
def session() -> Session:
    return Session()


@pytest.fixture(scope="module")
def compiled(job: Job, session: Session, catalog: Catalog) -> Compiled:
    engine = session.engine
    turns = catalog.turns if engine.reads_tags else catalog.bare_turns
    return Compiled(engine.adapt(catalog.tools), turns, SECONDS_PER_MEASURE / len(job.catalogs))


@pytest.fixture
def ready(compiled: Compiled) -> Compiled:
    if compiled.grammar is None:
        pytest.skip("the catalog did not compile")
    return compiled


@pytest.mark.always
def test_vocabulary(benchmark: BenchmarkFixture, job: Job, session: Session, record: Record) -> None:
    starter = workloads.starter(job.tokenizer)
    if job.engine == "maskdecode":
        startup.first_mask()  # loading the kernels has a measure of its own

    def prepare() -> None:
        engine = session.engine = ENGINES[job.engine](job.tokenizer, job.width)
        fill, accept = engine.start(engine.compile(engine.adapt(starter.tools), prose=False))
        for token in (starter.turns if engine.reads_tags else starter.bare_turns)[0].tokens:
            fill()
            accept(token)

    before = resident_bytes()
    record("vocabulary", time_calls(benchmark, iter([(prepare, ())]), 1)[0])
    session.resident = resident_bytes()
    record("vocabulary-memory", session.resident - before)
    gc.freeze()  # a collection during a measure then walks only what that measure made


@pytest.mark.always
@pytest.mark.capped
def test_compile(
    benchmark: BenchmarkFixture, session: Session, catalog: Catalog, compiled: Compiled, record: Record
) -> None:
    engine = session.engine

    def to_first_mask() -> None:
        grammar = engine.compile(compiled.tools, catalog.prose)
        engine.start(grammar)[0]()
        compiled.grammar = grammar

    compiled.compile_seconds = time_calls(benchmark, iter([(to_first_mask, ())]), 1)[0]
    if not catalog.prose and allows(engine.row, engine.end):
        raise ValueError("The first mask lets the turn end before any call.")
    record("compile", compiled.compile_seconds)


@pytest.mark.always
@pytest.mark.capped
def test_first(benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record) -> None:
    seconds = replay(benchmark, session.engine, ready.grammar, ready.turns, passes=1)
    ready.accepted = [turn for turn, times in zip(ready.turns, seconds, strict=True) if times is not None]
    ready.pass_seconds = sum(times.sum() for times in seconds if times is not None)
    record("first", seconds)


def test_memory(session: Session, ready: Compiled, record: Record) -> None:
    record("memory", resident_bytes() - session.resident)


def test_warm(benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record) -> None:
    passes = _rounds(ready.seconds / 2, ready.pass_seconds, most=10)
    record("warm", replay(benchmark, session.engine, ready.grammar, ready.turns, passes))


@pytest.mark.parametrize("rows", [1, 32])
def test_processor(
    benchmark: BenchmarkFixture, job: Job, session: Session, ready: Compiled, record: Record, rows: int
) -> None:
    if not session.engine.has_processor or not ready.accepted:
        pytest.skip("nothing to run")
    prompt, scores = workloads.prompt(job.tokenizer, PROMPT_TOKENS), torch.empty(rows, job.width)
    batches = []
    for number in range(20 if rows == 1 else 1):
        turns = [ready.accepted[(number + row) % len(ready.accepted)].tokens for row in range(rows)]
        steps = min(map(len, turns))  # so that no row is finished, and cheap
        batches.append(torch.tensor([prompt + turn[:steps] for turn in turns]))

    def calls(ids: torch.Tensor) -> Iterator[Call]:
        return generation(session.engine.processor(ready.grammar), ids, len(prompt), scores)

    for call, arguments in calls(batches[0][:, : len(prompt) + 2]):  # some processors compile a kernel
        call(*arguments)
    count = sum(ids.shape[1] - len(prompt) for ids in batches)
    record(f"processor-{rows}", time_calls(benchmark, chain.from_iterable(map(calls, batches)), count).mean())


@pytest.mark.capped
def test_subset(benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record) -> None:
    engine, size = session.engine, min(SUBSET, len(ready.tools) // 2)
    if size < 2:
        pytest.skip("too few tools")
    rng = random.Random(0)
    draws = (tuple(sorted(rng.sample(range(len(ready.tools)), size))) for _ in range(CHANGES))
    subsets = [[ready.tools[i] for i in draw] for draw in dict.fromkeys(draws)]
    rounds = _rounds(ready.seconds, ready.compile_seconds * size / len(ready.tools), most=len(subsets))

    up_to_name = engine.call_start('{"name": "')

    def to_name(tools: list[Json]) -> None:
        engine.fill_after(engine.narrow(ready.grammar, tools), up_to_name)

    calls = ((to_name, (tools,)) for tools in subsets[:rounds])
    record("subset", time_calls(benchmark, calls, rounds).mean())


@pytest.mark.capped
def test_changed(benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record) -> None:
    engine, rounds = session.engine, _rounds(2 * ready.seconds, ready.compile_seconds, most=CHANGES)

    def to_first_mask(tools: list[Json]) -> None:
        engine.fill_after(engine.compile(tools, prose=False), [])

    def calls() -> Iterator[Call]:
        tools = list(ready.tools)
        for number in range(rounds):
            place = number % len(tools)
            tools[place] = with_property(tools[place], f"added_{number}", {"type": "string"})
            yield to_first_mask, (json.loads(json.dumps(tools)),)  # new objects, as from a request

    record("changed", np.median(time_calls(benchmark, calls(), rounds)))


@pytest.mark.capped
def test_values(benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record) -> None:
    engine, rng = session.engine, random.Random(0)
    rounds = _rounds(2 * ready.seconds, ready.compile_seconds, most=CHANGES)
    tools, key = workloads.with_a_string_first(ready.tools)
    up_to_value = engine.value_start(tools[0], key)
    listed, unlisted = (engine.tokenizer.convert_tokens_to_ids(letter) for letter in "ez")

    def to_value(values: list[str]) -> None:
        engine.fill_after(engine.with_values(ready.grammar, tools, key, values), up_to_value)

    def calls() -> Iterator[Call]:
        for _ in range(rounds):
            yield to_value, (samples.element_ids(rng, VALUES),)
            if not allows(engine.row, listed) or allows(engine.row, unlisted):
                raise ValueError("The mask does not follow the values.")

    record("values", np.median(time_calls(benchmark, calls(), rounds)))


@pytest.mark.capped
@pytest.mark.parametrize("kind", ["plain", "rich"])
def test_answer(
    benchmark: BenchmarkFixture, session: Session, ready: Compiled, record: Record, kind: str
) -> None:
    engine, rng = session.engine, random.Random(1)
    if kind == "plain":
        tools = engine.adapt(samples.catalog(rng, CHANGES))
    else:
        tools = engine.adapt([{"parameters": rich.record(rng)[0]} for _ in range(CHANGES)])

    def to_first_mask(schema: Json) -> None:
        engine.fill_after(engine.answer(ready.grammar, schema), [])

    def calls() -> Iterator[Call]:
        for tool in tools:
            yield to_first_mask, (tool["parameters"],)
            if allows(engine.row, engine.tokenizer.convert_tokens_to_ids("z")):
                raise ValueError("The mask does not follow the answer.")

    record(f"answer-{kind}", np.median(time_calls(benchmark, calls(), len(tools))))


def test_install(job: Job, catalog: Catalog, ready: Compiled, record: Record) -> None:
    setting = job.engine, job.tokenizer, job.width, ready.tools, catalog.prose
    record("install", startup.in_new_process(startup.start_seconds, *setting))


def _rounds(budget: float, each: float, most: int) -> int:
    return max(1, min(most, int(budget / max(each, 1e-9))))
