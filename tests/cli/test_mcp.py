"""`maskdecode run --mcp`, against the example's server."""

import shlex
import sys
from pathlib import Path

import pytest
from agent_models import call_text, scripted_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskdecode.cli import main

pytest.importorskip("mcp")

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVER = shlex.join([sys.executable, str(EXAMPLES / "mcp_server.py")])
COUNT = call_text("stock_count", item="milk")


@pytest.fixture
def command(tiny_tokenizer, monkeypatch, capfd):
    def run(*arguments, turns=("Hi.",)):
        model = scripted_model(tiny_tokenizer, *turns)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)
        monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: tiny_tokenizer)
        return main(["run", "--model", "scripted", *map(str, arguments)]), *capfd.readouterr()

    return run


def test_each_step_is_shown_and_the_answer_is_printed(command, tmp_path):
    (answer := tmp_path / "answer.json").write_text('{"type": "integer"}')
    turns = (
        call_text("stock_count", item="tea"),
        COUNT,
        call_text("order_place", item="milk", quantity=51),
        "5",
    )
    options = "--policy", EXAMPLES / "mcp_policy.json", "--answer", answer
    status, out, err = command("--mcp", SERVER, *options, "Get milk.", turns=turns)
    assert (status, out) == (0, "5\n")
    states = [line.split()[3] for line in err.splitlines() if line.startswith("step ")]
    assert states == ["look:", "look:", "order:", "answer:"]
    for shown in ("failure: Error", "result: 0 milk in stock", "steered: the model wanted '51' at /quantity"):
        assert f"\n  {shown}" in err
    assert err.count("cache: hit rate") == 4


def test_a_demand_for_a_call_ends_with_a_success_and_a_run_with_no_answer_fails(command):
    status, out, err = command("--mcp", SERVER, "--allow", "stock_*", "--max-steps", 2, "Go.", turns=[COUNT])
    assert (status, out) == (1, "")
    assert "state call: specified('stock_*')" in err and "state work: auto('stock_*')" in err
    assert "max_steps=2" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mcp", SERVER], "needs a task"),
        (["--mcp", SERVER, "--trace", "Go."], "Drop --tools and --trace"),
        (["--mcp", "", "Go."], "Cannot use the MCP server"),
        (["--mcp", str(EXAMPLES / "absent"), "Go."], "No such file"),
        (["--mcp", shlex.join([sys.executable, "-c", "pass"]), "Go."], "Cannot use the MCP server"),
        (["--mcp", SERVER, "--policy", EXAMPLES / "tools.json", "Go."], "tools.json is no policy"),
        (["--mcp", SERVER, "--policy", EXAMPLES / "mcp_policy.json", "--mode", "none", "Go."], "Move --mode"),
        (["--tools", EXAMPLES / "tools.json", "--max-steps", "2"], "need --mcp"),
    ],
)
def test_bad_input_names_its_cause(command, arguments, message):
    status, _, err = command(*arguments)
    assert status == 2 and message in err


def test_the_order_of_a_policys_states_does_not_choose_its_start(command, tmp_path):
    (policy := tmp_path / "policy.json").write_text(
        '{"states": {"a": {"mode": "auto"}, "b": {"mode": "none"}}}'
    )
    status, _, err = command("--mcp", SERVER, "--policy", policy, "Go.")
    assert status == 2 and '"start": "a"' in err
