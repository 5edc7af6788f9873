"""`python -m bench` runs every measure. Only the presence of a figure is checked, never its size."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.cpu import report, summary

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def measured(out, options):
    command = [sys.executable, "-m", "bench", *options.split(), "--repeat", "1", "--cap", "120", "--out", out]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return json.loads(out.read_bytes())


def numbers(workload, engine):
    return {key for key, row in workload["figures"].items() if isinstance(row.get(engine), float)}


def test_every_measure_of_ours(tmp_path):
    results = measured(tmp_path / "cpu.json", "-e maskdecode")
    workloads = results["workloads"]
    assert set(workloads) == set(report.WORKLOADS) - {"mcp", "mcp-singly", "open-singly"}
    assert all(workload["compared"] == workload["calls"] for workload in workloads.values())
    assert numbers(workloads["tools-100"], "maskdecode") == set(summary.USUAL)
    assert numbers(workloads["generated-singly"], "maskdecode") == set(summary.COLD)
    alone = {key for pair in report.PAIRS for key in pair} | {*report.SINGLES, *report.COUNTS}
    assert set(results["alone"]["figures"]) == alone
    assert "<svg" in (tmp_path / "cpu.svg").read_text("utf-8")


def test_peers_do_the_same_work(tmp_path):
    options = "-e xgrammar llguidance -w tools-100 -m first subset changed values answer"
    workload = measured(tmp_path / "cpu.json", options)["workloads"]["tools-100"]
    expected = {"first", "subset", "changed", "values", "answer-plain", "answer-rich"}
    assert numbers(workload, "xgrammar") == numbers(workload, "llguidance") == expected
