"""`maskdecode run --mcp`, against the example's server."""

import io
import json
import shlex
import sys
from pathlib import Path

import pytest
from support.agent_models import call_text, scripted_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from maskdecode.cli import main

pytest.importorskip("mcp")

EXAMPLES = Path(__file__).parents[2] / "examples"
SERVER = shlex.join([sys.executable, str(EXAMPLES / "mcp_server.py")])
SILENT = shlex.join([sys.executable, "-c", "import sys; sys.stdin.read()"])
POLICY = EXAMPLES / "files_policy.py"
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
        call_text("order_place", item="milk", quantity=5),
        "5",
    )
    options = "--policy", EXAMPLES / "mcp_policy.json", "--answer", answer, "--yes"
    status, out, err = command("--mcp", SERVER, *options, "Get milk.", turns=turns)
    assert (status, out) == (1, "5\n")
    states = [line.split()[3] for line in err.splitlines() if line.startswith("step ")]
    assert states == ["look:", "look:", "order:", "answer:"]
    shown = [
        "failure: Error",
        "result: 0 milk in stock",
        'refused order_place {"item": "milk", "quantity": 51}: /',
    ]
    places = [err.index(f"\n  {line}") for line in [*shown, "result: Ordered 5 milk."]]
    assert places == sorted(places) and err.count("\n  refused ") == 1
    assert err.count("cache: hit rate") == 4


def test_a_demand_for_a_call_ends_with_a_success_and_a_run_with_no_answer_fails(command):
    status, out, err = command("--mcp", SERVER, "--allow", "stock_*", "--max-steps", 2, "Go.", turns=[COUNT])
    assert (status, out) == (1, "")
    assert "state call: specified('stock_*', max_calls=1)" in err and "state work: auto('stock_*'," in err
    assert "max_steps=2" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mcp", SERVER], "needs a task"),
        (["--mcp", SERVER, "--trace", "Go."], "Drop --tools and --trace"),
        (["--mcp", "", "Go."], "Cannot use the MCP server"),
        (["--mcp", str(EXAMPLES / "absent"), "Go."], "No such file"),
        (["--mcp", shlex.join([sys.executable, "-c", "pass"]), "Go."], "Cannot use the MCP server"),
        (["--mcp", SILENT, "--timeout", "1", "Go."], "timed out"),
        (["--mcp", SERVER, "--policy", EXAMPLES / "tools.json", "Go."], "tools.json is no policy"),
        (["--mcp", SERVER, "--policy", EXAMPLES / "mcp_policy.json", "--mode", "none", "Go."], "Move --mode"),
        (["--tools", EXAMPLES / "tools.json", "--max-steps", "2"], "need --mcp"),
        (["--tools", EXAMPLES / "tools.json", "--yes"], "need --mcp"),
        (["--tools", EXAMPLES / "tools.json", "--steer", "brwoser_*"], "Did you mean 'browser_*'"),
        (["--mcp", SERVER, "--env", "MASKDECODE_UNSET", "Go."], "'MASKDECODE_UNSET' is not set"),
        (["--mcp", SERVER, "--policy", POLICY, "Go."], "files_policy.py:policy"),
        (["--mcp", SERVER, "--policy", f"{POLICY}:polcy", "Go."], "Did you mean 'policy'"),
        (["--mcp", SERVER, "--policy", "absent.py:policy", "Go."], "Cannot import absent.py"),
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


NOTES = """
import os
from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("notes", log_level="WARNING")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def variables() -> str:
    return " ".join(sorted(f"{k}={v}" for k, v in os.environ.items() if k.startswith("NOTES_")))

@server.tool(annotations=ToolAnnotations(destructive_hint=False))
def add(text: str) -> str:
    return "Ran."

@server.tool(annotations=ToolAnnotations(read_only_hint=False))
def replace(text: str) -> str:
    return "Ran."

@server.tool()
def erase(text: str) -> str:
    return "Ran."

server.run()
"""


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "server.py").write_text(NOTES)
    return shlex.join([sys.executable, str(tmp_path / "server.py")])


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_server_gets_only_the_variables_that_it_is_given(command, notes, monkeypatch):
    monkeypatch.setenv("NOTES_KEY", "private")
    monkeypatch.setenv("NOTES_USER", "ada")
    options = "--env", "NOTES_USER", "--env", "NOTES_MODE=a=b"
    status, _, err = command("--mcp", notes, *options, "Go.", turns=[call_text("variables"), "Done."])
    assert status == 0 and "result: NOTES_MODE=a=b NOTES_USER=ada\n" in err


@pytest.mark.parametrize(
    ("stdin", "flags", "asked", "ran"),
    [
        (io.StringIO("y\ny\n"), [], 0, ["add"]),
        (io.StringIO(), ["--yes"], 0, ["add", "replace", "erase"]),
        (Terminal("\nYes\n"), [], 2, ["add", "erase"]),
        (Terminal("y\n"), [], 2, ["add", "replace"]),
    ],
)
def test_a_destructive_call_is_asked_for(command, notes, monkeypatch, stdin, flags, asked, ran):
    monkeypatch.setattr(sys, "stdin", stdin)
    names, text = ("add", "replace", "erase"), "\x1b[2K\r"
    turns = [*(call_text(name, text=text) for name in names), "Done."]
    status, _, err = command("--mcp", notes, *flags, "Go.", turns=turns)
    assert [
        name for name in names if f"call {name} {json.dumps({'text': text})}\n  result: Ran." in err
    ] == ran
    assert (status, err.count("[y/N]")) == (int(len(ran) < 3), asked)
    assert ("--yes" in err) == (not flags and not asked) and "\x1b" not in err


def test_a_policy_may_be_a_python_function(command, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "shop_names.py").write_text("LOOK = 'stock_*'")
    (tmp_path / "rules.py").write_text(
        "import maskdecode as md\nfrom shop_names import LOOK\n"
        "def once(events): return md.specified(LOOK) if len(events) == 1 else 'none'"
    )
    policy = f"{tmp_path / 'rules.py'}:once"
    status, out, err = command("--mcp", SERVER, "--policy", policy, "Go.", turns=[COUNT, "None."])
    assert (status, out) == (0, "None.\n")
    assert "step 1: specified('stock_*', max_calls=1)" in err and "step 2: none()" in err


@pytest.mark.parametrize(
    ("flags", "steer"),
    [(["--steer"], "True"), (["--steer", "stock_*", "--steer", "order_place"], "('stock_*', 'order_place')")],
)
def test_steer_is_bare_or_names_tools(command, flags, steer):
    assert f"steer={steer})" in command("Go.", "--mcp", SERVER, *flags)[2]
