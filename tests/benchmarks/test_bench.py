"""The benchmark's own arithmetic and checks. Only the last test needs the peers."""

import json
import random
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest

pytest.importorskip("pytest_benchmark")
ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from bench import scaling  # noqa: E402
from bench.cpu import report, rich, samples, startup, summary  # noqa: E402
from bench.cpu.jobs import Outcome  # noqa: E402
from bench.cpu.workloads import Catalog, Turn  # noqa: E402


def replayed(*microseconds):
    turns = [None if time is None else np.array([[time * 1e-6]]) for time in microseconds]
    return [Outcome(values={"first": {"c": turns}, "warm": {"c": turns}})]


@pytest.fixture
def results():
    turns = [Turn([0], slice(None))] * 3
    runs = {
        "maskdecode": replayed(3, 5, 1000),
        "glrmask": replayed(1, 3, None),
        "outlines": [Outcome(failures={"c": {"compile": "over 15 s"}}, capped=1)],
    }
    workload = summary.summarise([Catalog("c", [], turns, turns)], runs)
    setting = {"machine": "M", "versions": {}, "tokenizer": "T", "width": 32, "tools": "seeded"}
    return setting | {"engines": list(runs), "workloads": {"tools-100": workload}}


def test_figures_cover_only_the_calls_that_all_accept(results):
    figures = results["workloads"]["tools-100"]["figures"]
    assert figures["warm"] == {"maskdecode": 4e-6, "glrmask": 2e-6, "outlines": "over 15 s"}


def test_a_winning_peer_and_a_refusal_both_show(results):
    text = report.sections(results)["tools-100"]
    assert "| 4 µs | **2 µs** | over 15 s | 2× |" in text
    assert "compared on 2 of 3 valid calls" in text and "glrmask 2" in text


def test_the_other_tables_name_the_best_peer(results):
    results["workloads"]["mcp"] = results["workloads"]["tools-100"]
    assert (
        "| MCP catalogs | A token, warm | 4 µs | 2 µs, glrmask | 2× |" in report.sections(results)["catalogs"]
    )


def test_rewriting_the_page_changes_only_its_tables(results, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- bench:tools-100 -->\nold\n<!-- /bench -->\nb\n", "utf-8")
    report.rewrite(page, results)
    table = report.sections(results)["tools-100"]
    assert page.read_text("utf-8") == f"a\n<!-- bench:tools-100 -->\n{table}\n<!-- /bench -->\nb\n"


def test_the_published_tables_are_the_saved_results(tmp_path):
    saved, published = ROOT / "bench/results/cpu.json", (ROOT / "docs/benchmarks.md").read_bytes()
    if not saved.exists():
        pytest.skip("no saved results")
    page = tmp_path / "page.md"
    page.write_bytes(published)
    report.rewrite(page, json.loads(saved.read_bytes()))
    assert page.read_bytes() == published


def test_seeded_tools_repeat_and_have_valid_calls():
    tools = samples.catalog(random.Random(0), 50)
    assert tools == samples.catalog(random.Random(0), 50)
    for tool in tools:
        jsonschema.validate(samples.valid_arguments(random.Random(1), tool["parameters"]), tool["parameters"])


def test_generated_schemas_have_valid_values():
    for seed in range(30):
        schema, value = rich.record(random.Random(seed))
        jsonschema.validate(value, schema)


def test_the_apply_loop_is_vector_code():
    assert startup.in_new_process(startup.apply_lanes) > 1


def test_scaling_compiles_only_tools_that_no_cache_has_seen(monkeypatch, capsys):
    names, first_mask = [], scaling.to_first_mask

    def noting(tools, tokenizer):
        names.extend(tool["name"] for tool in tools)
        return first_mask(tools, tokenizer)

    monkeypatch.setattr(scaling, "SIZES", [(3, 10), (3, 1_000)])
    monkeypatch.setattr(scaling, "to_first_mask", noting)
    scaling.main([])
    assert len(set(names)) == len(names) == 1 + 2 * 3 * (scaling.REPEATS + 1)
    assert capsys.readouterr().out.splitlines()[-1].startswith("| 3 | 1,000 | ")


def test_the_patch_grammar_is_replayed_by_every_engine(tiny_tokenizer, tmp_path, capsys):
    pytest.importorskip("xgrammar")
    pytest.importorskip("llguidance")
    from bench import grammars

    tiny_tokenizer.save_pretrained(tmp_path)
    grammars.main(["--tokenizer", str(tmp_path), "--rounds", "1", "--files", "1"])
    header, _, *rows = capsys.readouterr().out.splitlines()
    assert "| maskdecode | xgrammar | xgrammar-dynamic | llguidance |" in header
    assert [(row.count("µs"), row.count("×")) for row in rows] == [(4, 1)] * 3
