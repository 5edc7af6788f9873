"""The accuracy and watch benchmarks, on a tiny model that follows a script."""

import json

import pytest
from agent_models import call_text, scripted_model

from bench.agent import accuracy, common, report, trials, watching
from bench.agent.bfcl import SETS, RightCall, has_right_calls
from maskdecode import Call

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


def test_accuracy_scores_flags_and_resumes(arguments, tmp_path, monkeypatch):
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
    assert summary["required"]["maskdecode, prefill, jump-forward"]["of those, changed"] == 0
    flags = summary["narrowing"]["all"]
    assert flags["bent"] >= 3 and flags["bent, flagged"].endswith("(100.0%)")
    assert flags["untouched"] >= 3 and flags["untouched, flagged"] == "0 (0.0%)"
    assert summary["forbidden"]["right tools masked"] == {"prompts": 1, "calls another tool": 1, "flagged": 1}
    page = "".join(f"<!-- bench:accuracy.{part} --><!-- /bench -->" for part in summary)
    assert "| maskdecode, jump-forward | 2 | 2 |" in report.filled(page, tmp_path / "out")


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
