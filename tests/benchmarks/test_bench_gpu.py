"""The GPU benchmark, rehearsed on the CPU, and the kit that carries it."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from bench.gpu import command, kit, options  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def read(path):
    return json.loads(path.read_bytes())


def test_a_rehearsal_runs_every_part_and_gives_no_figure(tmp_path, capsys):
    assert command.main(["--rehearse", "--tools", "tools-10", "--out", str(tmp_path)]) == 0
    assert list(read(tmp_path / "summary.json").items()) == [(part, "rehearsed") for part in options.PARTS]
    job, timings = read(tmp_path / "job.json"), read(tmp_path / "timings.json")
    assert job["card"] == timings["card"] == "none: a rehearsal on the CPU"
    assert {call["name"] for row in job["rows"] for call in row["calls"]} <= {
        "browser_open",
        "browser_search",
    }
    assert [row["valid"] for row in job["rows"]] == [True] * 4
    tables = [table for by_rows in timings["microseconds"].values() for table in by_rows.values()]
    assert len(tables) == 4 and {"step", "step / fill", "baseline from Python"} < set(tables[0]["string"])
    assert {figure for table in tables for figures in table.values() for figure in figures.values()} == {None}
    assert (tmp_path / "timings.log").read_text("utf-8") in capsys.readouterr().out
    methods = read(tmp_path / "drafts.json")["methods"]
    assert methods["plain generate"]["passes a token"] == 1 > 5 * methods["md.speculate"]["passes a token"]
    for part in ("tests", "sanitizer"):
        assert "test_cuda_masks.py" in (tmp_path / f"{part}.log").read_text("utf-8")


def test_a_part_that_fails_or_hangs_keeps_its_log_and_stops_no_other(tmp_path, monkeypatch):
    scripts = {"job": "exit 1", "tests": "sleep 60", "timings": "true"}
    monkeypatch.setattr(command, "_commands", lambda part, *_: [["sh", "-c", f"echo began; {scripts[part]}"]])
    monkeypatch.setattr(command, "_card", lambda: "a card")
    monkeypatch.setattr(command, "PART_SECONDS", 2)
    given = ["--tokenizer", "unused", "--out", str(tmp_path)]
    assert [command.main([*parts, *given]) for parts in (["tests", "job"], ["timings"])] == [1, 0]
    assert read(tmp_path / "summary.json") == {"job": "failed", "tests": "out of time", "timings": "passed"}
    assert {(tmp_path / f"{part}.log").read_text("utf-8") for part in scripts} == {"began\n"}


def test_the_sanitizer_runs_both_tools_without_the_caching_allocator():
    memcheck, racecheck = command._commands("sanitizer", [], options.parse(["--tokenizer", "unused"]))
    assert {"PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool=memcheck"} < set(memcheck)
    assert set(racecheck) - set(memcheck) == {"--tool=racecheck"}


def test_without_a_gpu_the_command_names_the_rehearsal(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=r"no GPU.*--rehearse"):
        command.main(["--tokenizer", "unused", "--out", str(tmp_path)])


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the kit is packed from a checkout")
def test_the_kit_is_packed_and_its_script_starts_with_no_index(tmp_path, monkeypatch):
    data, packed, asked = tmp_path / "data", tmp_path / "kit", []
    for name in [*kit.DATA, "unneeded"]:
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).touch()

    def run_pip(*arguments):
        asked.extend(arguments)
        (packed / "wheels").mkdir(exist_ok=True)
        with zipfile.ZipFile(packed / "wheels" / "empty-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("empty-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: empty\nVersion: 1\n")
            wheel.writestr("empty-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("empty-1.dist-info/RECORD", "")

    monkeypatch.setattr(kit, "_pip", run_pip)
    monkeypatch.setattr(kit.archive, "read", lambda *_: None)  # whether they are stale has its own test
    kit.main(["--data", str(data), "--out", str(packed)])
    names = {argument.split("=")[0].rstrip(">") for argument in asked}
    assert {"jsonschema", "pydantic", "regress", "xgrammar"} < names and "torch" not in names
    assert (packed / "data" / "cases.jsonl").exists() and not (packed / "data" / "unneeded").exists()
    environment = os.environ | {"PYTHON": sys.executable}
    usage = subprocess.check_output([packed / "run", "out", "--help"], cwd=tmp_path, env=environment)
    assert b"--rehearse" in usage

    monkeypatch.setattr(kit, "MOST_MIB", 0)
    with pytest.raises(SystemExit, match="over its limit"):
        kit.main(["--data", str(data), "--out", str(packed)])
    with pytest.raises(SystemExit):
        kit.main(["--data", str(data), "--out", str(data)])
    assert (data / "unneeded").exists()
