import io
import json
import shutil
import sys

import pytest
import torch
from support.agent_models import call_text, scripted_model
from support.tiny import build_tiny_tokenizer
from templates.test_detection import each_call, each_key, invented
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from maskdecode.cli import main
from maskdecode.cli.check import prefix_groups

TAGS = {"type": "array", "uniqueItems": True}
TOOLS = [
    {
        "name": "tag_café",
        "inputSchema": {"properties": {"tags": TAGS, "n": {"default": float("nan")}}, "required": ["tags"]},
    },
    {"name": "tag_clear"},
    {"name": "ping", "inputSchema": {"type": "object"}},
]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def catalog(tmp_path):
    path = tmp_path / "tools.json"
    path.write_text(json.dumps(TOOLS))
    return path


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    """Its logits are wider than its tokenizer, and it has an end token that the tokenizer does not name."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = build_tiny_tokenizer(control=["<|pad|>", "<|im_start|>", "<|done|>", "<|im_end|>"])
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    done = tokenizer.convert_tokens_to_ids("<|done|>")
    config = LlamaConfig(vocab_size=350, eos_token_id=done, max_position_embeddings=1000, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def scripted(random_model, monkeypatch):
    """From turns to the folder of a model that wants to write them."""

    def load(*turns):
        model = scripted_model(AutoTokenizer.from_pretrained(random_model), *turns)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)
        return random_model

    return load


def test_run_holds_bare_text_to_a_pattern_a_grammar_or_a_list(command, scripted, tmp_path):
    run, grammar = ["run", "--model", scripted("a b")], tmp_path / "words.gbnf"
    grammar.write_text('root ::= [a-z] (" " [a-z])*')
    for held in (["--pattern", "[ab ]+"], ["--grammar", grammar], ["--one-of", "a b", "--one-of", "c"]):
        assert command(*run, *held)[:2] == (0, "a b\n")
    status, out, err = command(*run, "--one-of", "a")
    assert (status, out) == (0, "a\n") and "was steered" in err
    grammar.write_text('root ::= "a"\nx ::= y')
    for held, message in [
        (["--grammar", grammar], "line 2"),
        (["--grammar", tmp_path / "missing"], "Give the path"),
        (["--pattern", "a", "--allow", "ping"], "allow no call"),
    ]:
        status, _, err = command("run", "--model", "never/loaded", *held)
        assert status == 2 and message in err


def test_check_lists_tools_groups_and_gaps(command, catalog):
    status, out, _ = command("check", catalog)
    tools, groups, gaps = out.split("\n\n")
    assert status == 0
    assert tools == "3 tools\n  tag_café(tags, n?)\n  tag_clear()\n  ping(...)"
    assert groups == "1 prefix group\n  tag_*  2 tools"
    assert gaps.startswith("1 unenforced keyword\n  tag_café: uniqueItems at /properties/tags")
    assert command("check", "--strict", catalog)[:2] == (1, out)


def test_check_lists_what_only_the_tables_relax(command, catalog):
    multiples = [{"type": "integer", "multipleOf": 10**9 + odd} for odd in (7, 9)]
    catalog.write_text(json.dumps([{"name": "a", "parameters": {"properties": {"n": {"anyOf": multiples}}}}]))
    status, out, _ = command("check", "--strict", catalog)
    assert status == 1
    assert "a: multipleOf at /properties/n" in out


def saved_tokenizer(folder, calls):
    """Its template thinks, and writes each call as `calls` says."""
    markers = ["<|pad|>", "<|from|>", "<|says|>", "<|muse|>", "<|unmuse|>", "<|zap|>", "<|with|>", "<|over|>"]
    template = invented(each_call(calls), ("<|muse|>", "<|unmuse|>"))
    build_tiny_tokenizer(control=markers, chat_template=template).save_pretrained(folder)
    return folder


def test_check_shows_what_a_models_template_says(command, tmp_path):
    folder = saved_tokenizer(tmp_path, "<|zap|>NAME<|with|>JSON")
    end = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|over|>")
    status, out, err = command("check", "--model", folder, "--strict")
    assert status == 0 and "warning" not in err
    assert out.splitlines() == [
        *("format", "  template, read from the chat template"),
        *("a call", '  <|zap|>get_weather<|with|>{"city": "Paris", "days": 2}'),
        *("think markers", "  <|muse|>", "  <|unmuse|>"),
        *("end tokens", f"  {end} <|over|>"),
    ]


def test_check_holds_the_tools_to_the_models_format(command, catalog, tmp_path):
    folder = saved_tokenizer(tmp_path, "<op NAME>\n" + each_key("<in KEY>RAW</in>\n") + "</op>")
    status, out, _ = command("check", "--model", folder, catalog)
    assert status == 0 and "<in city>Paris</in>" in out and "3 tools" in out
    assert "ping: propertyNames" in out and "ping: propertyNames" not in command("check", catalog)[1]


def test_check_says_when_no_format_fits(command, tmp_path):
    folder = saved_tokenizer(tmp_path, "<op><NAME>JSON</NAME>")
    status, out, err = command("check", "--model", folder)
    assert (status, out) == (2, "") and "no format reproduces" in err and "--format" in err
    status, out, _ = command("check", "--model", folder, "--format", "hermes")
    assert status == 0 and "hermes, as --format says" in out
    assert command("check")[0] == 2


def test_prefix_groups_count_what_their_patterns_match():
    names = ["getUser", "getUserName", "getaway", "git.log", "git.status", "a_b_c", "a_b_d", "solo_x"]
    assert prefix_groups(names) == {"a_*": 2, "get*": 3, "getUser*": 2, "git.*": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(command, catalog, encoding, monkeypatch):
    expected = command("check", catalog)
    for document in (TOOLS, {"tools": TOOLS}, {"jsonrpc": "2.0", "id": 1, "result": {"tools": TOOLS}}):
        content = json.dumps(document, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding)
        catalog.write_bytes(content)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert command("check", catalog) == command("check", "-") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b'[\n{"name": "a"},\n]', "not valid JSON at line"),
        (b'{"name": "a"}\n{"name": "b"}', "should hold only a JSON list"),
        ('[{"name": "café"}]'.encode("cp1252"), "Save the file as UTF-8"),
        (b'[{"name": "a", "name": "b"}]', "two different values"),
        (b'"tools"', "should hold a JSON list"),
        (b'{"jsonrpc": "2.0", "error": {"message": "Not found"}}', "Not found"),
        (b'{"mcpServers": {}}', "holds no tools"),
        (b'[{"name": "a"}, {"name": "a"}]', "both named 'a'"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(command, tmp_path, content, message):
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_bytes(content)
    status, out, err = command("check", path)
    assert (status, out) == (2, "")
    assert err.startswith(f"maskdecode: error: {path}: ")
    assert message in err


def test_a_catalog_cannot_write_to_the_terminal(command, catalog):
    catalog.write_text(json.dumps({"name": "a", "parameters": {"properties": {"\x1b[2J\n\u202e": TAGS}}}))
    out = command("check", catalog)[1]
    assert "a(\\u001b[2J\\n\\u202e?)" in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--allow", "tga_*"], "Did you mean 'tag_*'?"),
        (["--mode", "specified"], "needs --allow"),
        (["--mode", "none", "--allow", "ping"], "Drop --allow"),
        (["--mode", "required", "--exclude", "*"], "leaves no tool"),
        (["--answer", "absent.json"], "absent.json: No such file"),
        (["--device", "abacus"], "Cannot use --device abacus"),
        ([], "Cannot load the model"),
    ],
)
def test_run_refuses_bad_input_before_generating(command, catalog, tmp_path, options, message):
    status, out, err = command("run", "--model", tmp_path, "--tools", catalog, *options, "Hi")
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_run_names_a_damaged_model(command, catalog, random_model, tmp_path, file):
    folder = shutil.copytree(random_model, tmp_path / "damaged")
    (folder / file).write_text("[]")
    status, _, err = command("run", "--model", folder, "--tools", catalog, "Hi")
    assert status == 2
    assert "Cannot load the model" in err


@pytest.mark.parametrize(("option", "status"), [("--device=meta", 2), ("--temperature=1e-60", 1)])
def test_run_survives_what_torch_would_fail_on(command, catalog, random_model, option, status):
    options = ["--model", random_model, "--tools", catalog, "--mode=required", "--max-new-tokens=1", option]
    assert command("run", *options, "Hi")[0] == status


def test_run_makes_even_a_random_model_call_the_allowed_tool(command, catalog, random_model, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    options = ["--allow", "tag_cl*", "--max-calls", 1, "--max-thinking", 0, "--trace"]
    status, out, err = command("run", "--model", random_model, "--tools", catalog, *options, "Hi")
    assert (status, out) == (0, '{"name": "tag_clear", "arguments": {}}\n')
    assert "warning: " in err and "uniqueItems" in err
    lines = [line for line in err.splitlines() if line.startswith("\x1b")]
    assert any(line.startswith("\x1b[2m'<tool_call>'") and line.endswith("in the prompt") for line in lines)
    assert lines[-1].startswith(("\x1b[31m'<|done|>'", "\x1b[31m'<|im_end|>'"))
    assert lines[-1].split()[2:4] in (["5", "blocked"], ["2", "blocked"])  # the ends, and any whitespace


def test_run_needs_no_prompt_and_says_where_the_mask_steered(command, catalog, scripted):
    tool = {"name": "refund", "parameters": {"properties": {"amount": {"type": "integer", "maximum": 100}}}}
    catalog.write_text(json.dumps([tool]))
    model = scripted("\n".join([call_text("refund", amount=250)] * 2))
    status, out, err = command("run", "--model", model, "--tools", catalog, "--max-new-tokens", 99, "--steer")
    assert (status, json.loads(out)["name"]) == (0, "refund")
    assert "this call of refund was steered: the model wanted '250' at /amount" in err


@pytest.mark.parametrize(
    ("then", "refusals", "printed"),
    [
        ("Too much.", 1, "Too much.\n"),
        (call_text("refund", amount=9), 1, '{"name": "refund", "arguments": {"amount": 9}}\n'),
        (call_text("refund", amount=250), 3, ""),
    ],
)
def test_run_shows_a_refusal_and_lets_the_model_answer_again(
    command, catalog, scripted, then, refusals, printed
):
    tool = {"name": "refund", "parameters": {"properties": {"amount": {"type": "integer", "maximum": 100}}}}
    catalog.write_text(json.dumps([tool]))
    model = scripted(call_text("refund", amount=250), then)
    status, out, err = command("run", "--model", model, "--tools", catalog, "--trace", "Refund 250.")
    assert (status, out) == (1, printed)
    assert err.count('maskdecode: refused refund {"amount": 250}: /amount: 250 is greater') == refusals
    assert err.count(" legal\n") == min(refusals + 1, 3)


def test_run_prints_no_call_that_breaks_a_keyword(command, catalog, scripted):
    model = scripted(call_text("tag_café", tags=["\x1b", "\x1b"]).replace("\\u00e9", "é"), "Sorry.")
    status, out, err = command("run", "--model", model, "--tools", catalog, "Tag it.")
    assert (status, out) == (1, "Sorry.\n")
    assert "refused tag_café" in err and "non-unique" in err and "\x1b" not in err


def test_run_prints_an_answer_or_a_call(command, catalog, scripted, tmp_path):
    schema = tmp_path / "answer.json"
    schema.write_text(json.dumps({"type": "array", "items": {"type": "string"}}), "utf-8-sig")
    options = ["run", "--answer", schema, "--max-thinking", 0, "Hi", "--model"]
    assert command(*options, scripted('["a","b"]'))[:2] == (0, '["a", "b"]\n')
    beside = [scripted(call_text("ping")), "--tools", catalog, "--allow", "ping"]
    assert command(*options, *beside)[:2] == (0, '{"name": "ping", "arguments": {}}\n')
    assert "Drop --answer" in command(*options, *beside, "--mode", "required")[2]
    assert "should hold a JSON Schema" in command(*options, *beside, "--answer", catalog)[2]
    assert "Give --tools FILE" in command("run", "--model", tmp_path)[2]


def test_run_reports_running_out_of_tokens_and_of_context(command, catalog, random_model):
    options = ["run", "--model", random_model, "--tools", catalog, "--mode", "required", "--temperature", 1]
    status, out, err = command(*options, "--max-new-tokens", 3, "--max-thinking", 0, "Hi")
    assert (status, out) == (1, "")
    assert "ran out of tokens" in err
    status, _, err = command(*options, "x" * 1000)
    assert status == 2
    assert "context holds 1,000" in err


def test_run_says_what_a_gguf_file_needs(command, catalog, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    status, _, err = command("run", "--model", "model.gguf", "--tools", catalog)
    assert status == 2 and "pip install '.[llama-cpp]'" in err
