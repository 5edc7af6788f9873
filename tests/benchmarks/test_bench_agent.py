"""The agent benchmarks, on a tiny model that follows a script."""

import json

import pytest
import torch
from support.agent_models import call_text, random_model, scripted_model

from bench.agent import accuracy, budgets, common, decoding, file_tasks, refusals, report, trials, watching
from bench.agent.bfcl import SETS, RightCall, has_right_calls
from bench.agent.lockstep import Lockstep
from maskdecode import Call
from maskdecode.models.backends.transformers.cache import CachedModel

PROPERTIES = {"count": {"type": "integer"}, "fast": {"type": "boolean"}}
FUNCTIONS = [
    {
        "name": name,
        "description": "",
        "parameters": {"type": "dict", "properties": properties, "required": required},
    }
    for name, properties, required in (("order", PROPERTIES, ["count"]), ("ping", {}, []))
]


@pytest.fixture
def arguments(tmp_path, monkeypatch, tiny_tokenizer):
    (tmp_path / "possible_answer").mkdir()
    for name in SETS:
        question = {"question": [[{"role": "user", "content": "Order 40."}]], "function": FUNCTIONS}
        answer = {"ground_truth": [{"order": {"count": [40], "fast": ["", False]}}]}
        for folder, row in ((tmp_path, question), (tmp_path / "possible_answer", answer)):
            rows = [json.dumps({"id": f"{name}_{number}"} | row) for number in range(2)]
            (folder / f"{name}.jsonl").write_text("\n".join(rows))
    model = scripted_model(tiny_tokenizer, call_text("order", count=40))
    monkeypatch.setattr(common, "load", lambda args: (model, tiny_tokenizer))
    monkeypatch.setattr(trials, "MAX_NEW_TOKENS", 80)
    return [str(tmp_path), "--out", str(tmp_path / "out")]


@pytest.fixture
def one_lane(monkeypatch):
    """The scripted model reads its context off an ordinary cache."""

    def run(self, work, jobs, lanes):
        for job in jobs:
            work(job, CachedModel(self._model))

    monkeypatch.setattr(Lockstep, "__init__", lambda self, model: setattr(self, "_model", model))
    monkeypatch.setattr(Lockstep, "run", run)


def test_lanes_get_the_logits_of_their_own_sequences(tiny_tokenizer):
    model, found = random_model(tiny_tokenizer, vocab_size=400), {}
    sequences = [
        tuple(range(first, first + length)) for first, length in ((5, 9), (40, 300), (7, 20), (5, 6))
    ]
    expected = {ids: model(torch.tensor([ids])).logits[0, -4:] for ids in sequences}

    def work(ids, lane):
        lane.feed([*ids[lane.rewind(ids[:-4]) : -4], 1, 2], 1)
        found[ids] = lane.feed(ids[lane.rewind(ids[:-4]) :], 4)

    lockstep = Lockstep(model)
    lockstep.run(work, sequences, 3)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ZeroDivisionError):
        lockstep.run(lambda ids, lane: lane.feed(ids, 1) if len(ids) > 9 else 1 / 0, sequences, 2)


def test_every_engine_writes_the_same_call(arguments, tmp_path, monkeypatch):
    (tmp_path / "files.json").write_text('[{"name": "write_file"}]')
    monkeypatch.setattr(file_tasks, "TASKS", file_tasks.TASKS[:1])
    decoding.main([*arguments, "--prompts", "2", "--timed", "1", "--mcp", str(tmp_path / "files.json")])
    summary = json.loads((tmp_path / "out" / "agent-decoding.json").read_text())["summary"]
    rows = summary["calls"]
    assert rows.pop("plain generate")["passes a token"] == 1 > rows.pop("prompt lookup")["passes a token"]
    assert len(rows) == 4 and all(row["passes a token"] < 0.5 and row["same tokens"] for row in rows.values())
    assert all(row["same tokens"] == 2 for row in summary["prose"].values()) and len(summary["files"]) == 2


def test_every_budget_gives_a_valid_call_or_a_refusal(arguments, tmp_path, one_lane, monkeypatch):
    monkeypatch.setattr(budgets, "LARGEST", 26)
    budgets.main([*arguments, "--prompts", "1"])
    (row,) = json.loads((tmp_path / "out" / "agent-budgets.json").read_text())["summary"]["prompt"].values()
    assert row["refuses only below it"] and row["valid"] == row["budgets"] > 0


def test_accuracy_scores_flags_and_resumes(arguments, tmp_path, one_lane, monkeypatch):
    log = tmp_path / "log"
    options = [*arguments, "--skip", "3", "--log", str(log)]
    accuracy.main([*options, "--prompts", "1"])
    accuracy.main([*options, "--prompts", "2"])
    assert [json.loads(line)["id"] for line in log.read_text().splitlines()] == [
        "parallel_multiple_0",
        "irrelevance_0",
    ]
    monkeypatch.setattr(common, "load", None)
    accuracy.main([*options, "--report"])

    summary = json.loads((tmp_path / "out" / "agent-accuracy.json").read_text())["summary"]
    for row in summary["auto"].values():
        assert (row["prompts"], row["valid calls"], row["right arguments"]) == (2, 2, 1)
    assert summary["required"]["maskdecode"]["of those, changed"] == 0
    flags = summary["narrowing"]["all"]
    assert flags["bent"] >= 3 and flags["bent, flagged"].endswith("(100.0%)")
    assert flags["untouched"] >= 3 and flags["untouched, flagged"] == "0 (0.0%)"
    assert summary["forbidden"]["right tools masked"] == {"prompts": 1, "calls another tool": 1, "flagged": 1}
    page = "".join(f"<!-- bench:accuracy.{part} --><!-- /bench -->" for part in summary)
    assert "| maskdecode | 2 | 2 |" in report.filled(page, tmp_path / "out")


def test_no_bent_call_runs_and_no_allowed_one_is_lost(arguments, tmp_path, one_lane):
    refusals.main([*arguments, "--prompts", "2"])
    summary = json.loads((tmp_path / "out" / "agent-refusals.json").read_text())["summary"]
    assert (summary["forbidden"]["all"]["runs"], summary["forbidden"]["all"]["bent call ran"]) == (4, 0)
    assert summary["allowed"]["tight but allowed"] == {"valid calls": 2, "lost": 0}


def test_watching_times_both_processors(arguments, tmp_path):
    watching.main([*arguments, "--prompts", "1"])
    rows = json.loads((tmp_path / "out" / "agent-watching.json").read_text())["summary"]["choice"]
    assert all(row["steps"] > 20 and row["added to a step"].endswith("%") for row in rows.values())


def test_parallel_calls_are_right_in_any_order_but_each_only_once():
    accepted = [RightCall("order", {"count": [1, 2]}), RightCall("order", {"count": [1]})]
    one, two = (Call("order", {"count": count}, "") for count in (1, 2))
    assert has_right_calls([one, two], accepted)
    assert not has_right_calls([two, two], accepted)
    assert not has_right_calls([one], accepted)
