"""llama.cpp on the files of `gguf_files.py`: SmolLM2, and random models with Mistral's vocabulary."""

import gc
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import sentencepiece
import torch
from gguf_files import FOLDER, sentencepiece_file
from support.hosts import TOOLS
from test_docs import blocks
from transformers import generation

import maskdecode as md
from bench.agent import llama_grammar, report
from maskdecode.agent import Decoder
from maskdecode.cli import main
from maskdecode.models.backends.array_sampling import Dials
from maskdecode.models.backends.llama_cpp.cache import CachedLlama
from maskdecode.models.libraries import library_of
from maskdecode.tokens.vocabulary import read_vocabulary

ROOT = Path(__file__).parents[3]
QUESTION = [{"role": "user", "content": "Go."}]
ONE_CALL = md.required(max_calls=1)
TEXTS = ['{"name": "browser_open", "arguments": {"n": 10.5}}\n', " é€😀 日本語\t\r\n  x", "\n\nnuts", ""]


def load(name, **options):
    options = {"n_ctx": 1024, "n_threads": 1, "n_threads_batch": 1, "verbose": False} | options
    return llama_cpp.Llama(str(FOLDER / f"{name}.gguf"), **options)


@pytest.fixture(scope="module")
def smol():
    return load("smollm2")


@pytest.fixture(scope="module")
def llama():
    return load("mistral")


@pytest.fixture(scope="module")
def guide(llama):
    return md.compile(TOOLS, llama)


@pytest.fixture(scope="module")
def prompt(guide):
    return guide.prompt(QUESTION, md.auto())


# Vocabularies


def test_a_byte_level_file_reads_as_its_tokenizer_does(smol, smol_tokenizer):
    ours, theirs = read_vocabulary(smol), read_vocabulary(smol_tokenizer)
    assert ours.spellings == theirs.spellings
    assert (ours.control, ours.end_ids) == (theirs.control, theirs.end_ids)
    for text in [*TEXTS, "<|im_end|> stays text", "a\0b"]:
        assert ours.encode(text) == theirs.encode(text)
    prompts = [md.compile(TOOLS, each).prompt(QUESTION, ONE_CALL) for each in (smol, smol_tokenizer)]
    assert prompts[0] == prompts[1]


def test_a_sentencepiece_file_reads_as_sentencepiece_does(llama, guide):
    reference = sentencepiece.SentencePieceProcessor(str(sentencepiece_file()))
    vocabulary = read_vocabulary(llama)
    for text in [*filter(None, TEXTS), "[INST] and </s> stay text"]:
        assert vocabulary.encode(f" {text}") == reference.encode(text)
    assert guide.eos_token_ids == (2,) and guide.prefill(ONE_CALL).text.startswith("[TOOL_CALLS]")
    first, asks, asked = map(reference.piece_to_id, ["<s>", "[INST]", "[/INST]"])
    ids = guide.prompt(QUESTION, md.auto())
    assert ids[0] == first != ids[1]
    assert ids[ids.index(asks) :] == [asks, *reference.encode("Go."), asked]


@pytest.mark.parametrize("run", ["a", " ", "7", "\n", "😀"])
def test_a_long_run_is_spelled_exactly(smol, run):
    vocabulary = read_vocabulary(smol)
    assert vocabulary.spell(vocabulary.encode(run * 50_000)) == run.encode() * 50_000


def test_a_vocabulary_outlives_its_llama_and_pickles():
    llama = load("mistral")
    vocabulary, guide = md.Vocabulary.from_tokenizer(llama), md.compile(TOOLS, llama)
    expected, decoder = guide.prompt(QUESTION), Decoder(llama, guide)
    assert pickle.loads(pickle.dumps(guide)).prompt(QUESTION) == expected
    llama.close()
    with pytest.raises(md.MaskdecodeError, match="is closed"):
        decoder.generate(expected, ONE_CALL)
    with pytest.raises(md.TokenizerError, match="closed"):
        md.Vocabulary.from_tokenizer(llama)
    del llama, guide, decoder
    gc.collect()
    for each in (vocabulary, pickle.loads(pickle.dumps(vocabulary))):
        assert md.compile(TOOLS, each).prompt(QUESTION) == expected


# Caches


def uncached_logits(llama, ids):
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), True)
    llama.reset()
    llama.eval(ids)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),)).copy()


@pytest.mark.parametrize(
    ("name", "options", "a_little_back", "far_back"),
    [
        ("mistral", {}, 394, 60),
        ("gemma2", {}, 394, 0),
        ("gemma2", {"swa_full": False}, 394, 0),
        ("mamba", {}, 0, 0),
    ],
)
def test_the_cache_gives_the_logits_of_a_fresh_pass(name, options, a_little_back, far_back):
    cached, reference = CachedLlama(load(name, n_batch=16, **options), spare_bytes=10**8), load(name)
    first, second = np.random.default_rng(0).integers(1000, 30_000, (2, 400)).tolist()
    turns = [(first[:300], 0), (second[:50], 0), (first, 300), (first[:395], a_little_back)]
    for ids, least in [*turns, (first[:60] + second[:9], far_back)]:
        reused = cached.rewind(ids[:-1])
        assert reused >= least
        last = min(len(ids) - reused, 20)  # across two batches
        logits = cached.feed(ids[reused:], last)
        np.testing.assert_allclose(
            logits[0], uncached_logits(reference, ids[: len(ids) - last + 1]), atol=0.1
        )
        np.testing.assert_allclose(logits[-1], uncached_logits(reference, ids), atol=0.1)


def test_sequences_beyond_the_spare_bytes_are_dropped_oldest_first(llama):
    cached = CachedLlama(llama, spare_bytes=35_000)  # about 16,000 each
    sequences = [[token] * 30 for token in range(1000, 1004)]
    for ids in sequences:
        cached.feed(ids[cached.rewind(ids) :])
    assert [cached.rewind(sequences[number]) for number in (1, 0)] == [30, 0]


# Decoding


def test_without_jumps_it_writes_what_llama_cpps_own_loop_writes(llama, guide, prompt):
    matcher, row = guide.matcher(ONE_CALL), np.empty(guide.vocab_size // 32, np.int32)

    def mask(ids, logits):
        logits = logits.copy()
        matcher.fill(row)
        md.apply_mask(logits, row)
        return logits

    turn = Decoder(llama, guide, jump_forward=False).generate(prompt, ONE_CALL)
    theirs = llama.generate(prompt, temp=0, logits_processor=llama_cpp.LogitsProcessorList([mask]))
    for ours, token in zip(turn.ids, theirs, strict=False):
        assert ours == token and matcher.accept(token)
    assert matcher.finished


def test_drafted_tokens_cost_no_pass_and_a_new_choice_reuses_the_prompt(llama, guide, prompt):
    decoder = Decoder(llama, guide, temperature=1.5, seed=0)
    decoder.generate(prompt, md.none(), max_new_tokens=2)
    turn = decoder.generate(prompt, md.specified("get_file", max_calls=1, steer=True))
    assert [(call.name, call.errors) for call in turn.reply.calls] == [("get_file", [])]
    assert turn.forced and turn.passes == len(turn.ids) - turn.forced
    assert (turn.reused, turn.prefilled) == (len(prompt) - 1, 1)
    assert turn.reply.calls[0].steering > 0.9


def test_finish_ends_the_turn_in_time(llama):
    guide = md.compile(
        [{"name": "say", "parameters": {"properties": {"a": {"type": "string"}}, "required": ["a"]}}], llama
    )
    turn = Decoder(llama, guide).generate(guide.prompt(QUESTION), ONE_CALL, max_new_tokens=30, finish=True)
    assert len(turn.ids) <= 30 and turn.reply.calls[0].cut_short


def test_others_may_use_the_llama_in_mid_turn_and_from_other_threads(llama, guide, prompt):
    def turn(question, meanwhile=list):
        ids = guide.prompt([{"role": "user", "content": question}])
        return [
            (meanwhile(), chunk)[1]
            for chunk in Decoder(llama, guide).stream(ids, md.none(), max_new_tokens=6)
        ]

    expected = list(map(turn, "abcd"))
    assert turn("a", lambda: llama.create_completion("Other", max_tokens=1)) == expected[0]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(turn, "abcd")) == expected


def test_an_error_stops_decoding_and_the_next_turn_is_right(llama, guide, prompt, monkeypatch):
    decoder = Decoder(llama, guide)
    expected = decoder.generate(prompt, ONE_CALL).ids
    with pytest.raises(ZeroDivisionError):
        decoder.generate(prompt, ONE_CALL, on_delta=lambda delta: 1 / 0)
    nans = np.full(guide.vocab_size, np.nan, np.float32)
    faults = [("llama_decode", 1, "could not decode"), ("llama_get_logits_ith", nans.ctypes.data, "hold nan")]
    for name, result, message in faults:
        with monkeypatch.context() as patch, pytest.raises(md.MaskdecodeError, match=message):
            patch.setattr(llama_cpp, name, lambda *_, result=result: result)
            decoder.generate(prompt, ONE_CALL)
    assert decoder.generate(prompt, ONE_CALL).ids == expected


def test_a_full_window_names_n_ctx(guide, prompt):
    llama = load("mistral", n_ctx=len(prompt) + 3)
    window = len(llama.input_ids)  # later versions round it up
    assert library_of(llama).read_facts(llama).window == window
    with pytest.raises(md.ContextError, match="raise n_ctx"):
        Decoder(llama, guide).generate([1000] * (window - len(prompt) - 3) + prompt, ONE_CALL)


# Sampling


@pytest.mark.parametrize(
    "settings", [{"top_k": 7}, {"top_p": 0.8}, {"min_p": 0.2}, {"top_k": 30, "top_p": 0.6}]
)
def test_the_chances_are_those_of_transformers(settings):
    scores = np.random.default_rng(0).normal(size=200).astype(np.float32)
    scores[::3] = -np.inf
    warpers = {"top_k": generation.TopKLogitsWarper, "top_p": generation.TopPLogitsWarper}
    warpers["min_p"] = generation.MinPLogitsWarper
    expected = torch.from_numpy(scores)[None] / 0.7
    for name, value in settings.items():
        expected = warpers[name](value)(None, expected)
    tokens, chances = Dials.of(settings | {"temperature": 0.7}).chances(scores)
    np.testing.assert_allclose(np.bincount(tokens, chances, 200), expected.softmax(-1)[0], atol=1e-6)


def test_a_seed_repeats_a_draw_and_a_penalty_counts(llama, guide, prompt):
    def ids(**options):
        return Decoder(llama, guide).generate(prompt, md.none(), max_new_tokens=8, **options).ids

    assert ids(temperature=2, seed=1) == ids(temperature=2, seed=1) != ids(temperature=2, seed=2)
    assert ids() == ids(temperature=0) == ids(top_k=1) == ids(temperature=2, do_sample=False)
    assert set(ids(repetition_penalty=0.01)) <= set(prompt)


@pytest.mark.parametrize(
    "settings", [{"num_beams": 2}, {"top_p": 2}, {"temperature": "hot"}, {"top_k": -1}, {"max_length": 9}]
)
def test_a_bad_setting_is_named(llama, guide, settings):
    with pytest.raises(md.MaskdecodeError, match=next(iter(settings))):
        Decoder(llama, guide, **settings)


# As users run it


def without_torch(program, *arguments):
    check = "\nimport sys\nassert not {'torch', 'transformers', 'tokenizers'} & sys.modules.keys()"
    command = [sys.executable, "-c", program + check, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_pages_example_runs(tmp_path, monkeypatch):
    (tmp_path / "model.gguf").symlink_to(FOLDER / "mistral.gguf")
    monkeypatch.chdir(tmp_path)
    ((_, code),) = blocks(llama_grammar.PAGE)
    exec(code, scope := {})
    assert scope["conversation"].stats.forced


def test_the_example_calls_its_tool_and_feeds_each_token_once():
    program = "import runpy\nrunpy.run_path('examples/llama_cpp_agent.py', run_name='__main__')"
    *_, result, _, stats = without_torch(program, FOLDER / "smollm2.gguf").splitlines()
    assert "Sunny in Paris." in result
    assert "reused=0" not in stats and "forced=0" not in stats


def test_the_command_takes_a_file(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    options = [
        "--tools",
        tmp_path / "tools.json",
        "--allow",
        "browser_close",
        "--trace",
        "--temperature",
        0.5,
    ]
    program = "from maskdecode.cli import main\nassert main() == 0"
    out = without_torch(program, "run", "--model", FOLDER / "mistral.gguf", *options)
    assert out == '{"name": "browser_close", "arguments": {}}\n'


@pytest.mark.parametrize("kept", [None, 0, 100, 5_000_000])
def test_the_command_names_a_missing_or_cut_file(tmp_path, capsys, kept):
    path = tmp_path / "my model.GGUF"
    if kept is not None:
        path.write_bytes((FOLDER / "mistral.gguf").read_bytes()[:kept])
    assert main(["run", "--model", str(path), "--tools", str(ROOT / "examples" / "tools.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Cannot load the model" in line


def test_the_frameworks_take_a_llama():
    program = """
import sys
from llama_cpp import Llama
from pydantic_ai import Agent
from maskdecode.hosts import langchain, pydantic_ai, smolagents

def ping() -> str:
    '''Ping.'''

llama = Llama(sys.argv[1], n_ctx=2048, verbose=False)
settings = {"parallel_tool_calls": False, "temperature": 0.5}
agent = Agent(pydantic_ai.MaskedModel(llama, llama, settings=settings), output_type=bool)
print(type(agent.run_sync("?").output))
bound = langchain.MaskedModel(llama, llama).bind_tools([ping], tool_choice="ping", parallel_tool_calls=False)
print(bound.invoke("?").tool_calls[0]["name"])
model = smolagents.MaskedModel(llama, llama, max_new_tokens=3)
print(model.generate([{"role": "user", "content": "?"}]).role.value)
"""
    assert without_torch(program, FOLDER / "mistral.gguf").splitlines() == [
        "<class 'bool'>",
        "ping",
        "assistant",
    ]


def test_the_benchmark_runs(tmp_path):
    function = {"name": "ping", "description": "Ping.", "parameters": {"type": "dict", "properties": {}}}
    (tmp_path / "possible_answer").mkdir()
    (tmp_path / "possible_answer" / "multiple.jsonl").touch()
    (tmp_path / "multiple.jsonl").write_text(
        json.dumps({"id": "0", "question": [QUESTION], "function": [function]})
    )
    llama_grammar.main([str(FOLDER / "smollm2.gguf"), str(tmp_path), "--out", str(tmp_path)])
    rows = json.loads((tmp_path / "agent-llama-grammar.json").read_text())["summary"]["method"]
    assert [row["same call as ours"] for row in rows.values()] == [1, 1, 1, 1]
    assert rows["maskdecode"]["passes"] < rows[llama_grammar.CHECKED]["passes"]
    assert "| maskdecode | 1 |" in report.filled(llama_grammar.PAGE.read_text("utf-8"), tmp_path)
