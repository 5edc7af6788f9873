"""One engine on one workload, in a forked process that is stopped when a step passes its time cap."""

import contextlib
import io
import multiprocessing
import os
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from bench.cpu.workloads import Catalog, Tokenizer

PATIENCE = 240.0
"""Seconds for a step that compiles no catalog. It may compile kernels, ours or torch's."""

MOST_CAPPED_CATALOGS = 2


@dataclass(frozen=True)
class Job:
    engine: str
    suite: str  # the file of benchmarks, beside this one
    catalogs: list[Catalog]
    measures: frozenset[str]
    tokenizer: Tokenizer
    width: int
    cap: float


@dataclass
class Outcome:
    values: dict[str, dict[str, Any]] = field(default_factory=dict)  # by measure, then by catalog
    failures: dict[str, dict[str, str]] = field(default_factory=dict)  # by catalog, then by step
    capped: int = 0


def run(job: Job) -> Outcome:
    outcome, left = Outcome(), job.catalogs
    while left and outcome.capped < MOST_CAPPED_CATALOGS:
        stopped_at = _run_process(replace(job, catalogs=left), outcome)
        names = [catalog.name for catalog in left]
        left = left[names.index(stopped_at) + 1 :] if stopped_at in names else []
    for catalog in left:
        outcome.failures[catalog.name] = {
            "compile": f"not tried after {outcome.capped} catalogs passed the cap"
        }
    return outcome


def _run_process(job: Job, outcome: Outcome) -> str | None:
    """Collects what the process reports. Returns the catalog at which it hung or died, if it did."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, sender))
    process.start()
    sender.close()
    catalog, step, cap = job.catalogs[0].name, "start", PATIENCE
    try:
        while receiver.poll(cap):
            match receiver.recv():
                case ("begin", catalog, step, cap):
                    pass
                case ("value", measure, value):
                    outcome.values.setdefault(measure, {})[catalog] = value
                case ("failure", reason):
                    outcome.failures.setdefault(catalog, {})[step] = reason
                case ("done",):
                    return None
        reason = f"over {cap:g} s"
        outcome.capped += 1
    except EOFError:
        reason = "the process died"
    finally:
        process.kill()
        process.join()
    outcome.failures.setdefault(catalog, {})[step] = reason
    return catalog


def _work(job: Job, sender: Connection) -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # one thread, whatever an engine would like
    options = ["-c", os.devnull, "--noconftest", "--assert=plain", "--tb=line", "-W", "ignore"]
    options += ["--disable-plugin-autoload", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"]
    options += ["--benchmark-storage", os.devnull]
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = pytest.main([str(Path(__file__).with_name(job.suite)), *options], [_Reporter(job, sender)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sender.send(("failure", log.getvalue()))
    sender.send(("done",))


class _Reporter:
    """The pytest plugin that hands a suite its job, and the parent process the results."""

    def __init__(self, job: Job, sender: Connection) -> None:
        self._job, self._sender = job, sender

    @pytest.fixture(scope="session")
    def job(self) -> Job:
        return self._job

    @pytest.fixture(scope="session")
    def record(self) -> Any:
        return lambda measure, value: self._sender.send(("value", measure, value))

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "catalog" in metafunc.fixturenames:
            metafunc.parametrize("catalog", self._job.catalogs, scope="module")

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        items[:] = [
            item for item in items if item.get_closest_marker("always") or _step(item) in self._job.measures
        ]

    def pytest_runtest_setup(self, item: pytest.Function) -> None:
        catalog: Any = item.callspec.params.get("catalog") if hasattr(item, "callspec") else None
        cap = self._job.cap if item.get_closest_marker("capped") else PATIENCE
        self._sender.send(("begin", catalog.name if catalog else "", _step(item), cap))

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            self._sender.send(("failure", call.excinfo.exconly()))


def _step(item: pytest.Function) -> str:
    return item.originalname.removeprefix("test_")
