"""Each kind of tokenizer, on the real vocabularies of Llama 3, Llama 4 and Mistral."""

import gc
import importlib
import importlib.resources
import json
import pickle
import random
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tiktoken
from support.tiny import CHAT_TEMPLATE, build_tiny_tokenizer
from support.walks import random_walk

import maskdecode as md
from maskdecode.tokens.vocabulary import read_vocabulary

PARAMETERS = {
    "type": "object",
    "properties": {"item": {"type": "string", "maxLength": 20}},
    "required": ["item"],
}
TOOLS = [
    {"type": "function", "function": {"name": "stock", "description": "Count.", "parameters": PARAMETERS}}
]
QUESTION = [{"role": "user", "content": "How many nuts?"}]
ARGUMENTS = {"item": "é 😀 日本"}
TEXTS = ['{"name": "browser_open", "arguments": {"n": 10.5}}\n', " é€😀 日本語\t\r\n  x", "\n\nnuts", ""]
HERMES_CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "é 😀 日本"}}\n</tool_call>'


def mistral_file(name):
    pytest.importorskip("mistral_common", reason="install tests/without-dependencies.txt")
    return importlib.resources.files("mistral_common") / "data" / name


@pytest.fixture(scope="module", params=["llama3", "llama4"])
def llama(request):
    pytest.importorskip("llama_models", reason="install tests/without-dependencies.txt")
    return importlib.import_module(f"llama_models.{request.param}.tokenizer").Tokenizer.get_instance()


@pytest.fixture(scope="module", params=["tekken_240718.json", "mistral_instruct_tokenizer_240323.model.v3"])
def mistral(request):
    path = mistral_file(request.param)
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(path)


def mask(guide):
    row = np.zeros(-(-guide.vocab_size // 32), np.int32)
    guide.matcher(md.required()).fill(row)
    return row.tolist()


def assert_is_one_call(guide, prompt, turn):
    matcher, stream = guide.matcher(md.required(), after=prompt), guide.stream(after=prompt)
    assert all(map(matcher.accept, turn)) and matcher.finished
    stream.feed(turn)
    assert guide.parse(prompt + turn).calls == stream.reply.calls == [md.Call("stock", ARGUMENTS, "")]


def assert_walks_are_valid(guide):
    for seed in range(3):
        reply = guide.parse(random_walk(guide, md.required(max_calls=1), random.Random(seed)))
        assert [call.errors for call in reply.calls] == [[]] and not reply.truncated


def test_llama_is_read_as_tiktoken_reads_it(llama):
    vocabulary, encoding = read_vocabulary(llama.model), llama.model
    assert vocabulary.spellings == encoding.decode_tokens_bytes(range(llama.n_words))
    assert vocabulary.control == set(llama.special_tokens.values())
    assert set(vocabulary.end_ids) == {llama.eot_id, llama.eom_id, llama.eos_id}
    assert list(map(vocabulary.encode, TEXTS)) == list(map(encoding.encode, TEXTS))
    text = "a<|begin_of_text|>b<|eot_id|><|eot|>"
    ids = vocabulary.encode(text)
    assert encoding.decode(ids) == text and vocabulary.control.isdisjoint(ids)


def test_llama_writes_a_call(llama):
    guide = md.compile(TOOLS, llama.model, format="llama3")
    is_third = "<|eot_id|>" in llama.special_tokens
    header = (
        "<|start_header_id|>{}<|end_header_id|>\n\n" if is_third else "<|header_start|>{}<|header_end|>\n\n"
    )
    question = llama.model.encode(header.format("user") + "Nuts?", allowed_special="all")
    prompt = [*question, llama.eot_id, *llama.model.encode(header.format("assistant"), allowed_special="all")]
    call = llama.model.encode('{"name": "stock", "parameters": {"item": "é 😀 日本"}}')
    assert_is_one_call(guide, prompt, [*call, llama.eom_id])
    assert_is_one_call(guide, prompt + call[:3], [*call[3:], llama.eot_id])
    assert_walks_are_valid(guide)


def test_a_run_of_spaces_that_overflows_tiktoken(llama):
    text = " " * 1_100_000 + "a"
    assert llama.model.decode(read_vocabulary(llama.model).encode(text)) == text


def test_mistral_is_read_as_it_reads_itself(mistral):
    vocabulary, own = read_vocabulary(mistral), mistral.instruct_tokenizer.tokenizer
    assert (len(vocabulary), vocabulary.end_ids) == (own.n_words, (own.eos_id,))
    assert own.get_special_token("[TOOL_CALLS]") in vocabulary.control
    space = " " * vocabulary.adds_space
    for text in TEXTS[:-1]:
        assert vocabulary.encode(space + text) == own.encode(text, bos=False, eos=False)
    text = "a▁b <0x41> e\u0301 </s>[INST]\x01"
    ids = vocabulary.encode(text)
    assert vocabulary.spell(ids) == text.encode() and vocabulary.control.isdisjoint(ids)


def test_mistral_prompts_and_calls_are_mistral_commons(mistral):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    def own(messages):
        return mistral.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools=TOOLS)).tokens

    guide = md.compile(TOOLS, mistral, format="mistral")
    call = md.Reply(calls=[md.Call("stock", ARGUMENTS, "a1B2c3D4e")]).to_message()
    history = [*QUESTION, call, {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": "Five."}]
    prompt, whole = guide.prompt(QUESTION), guide.prompt(history)
    assert prompt == own(QUESTION) and whole == own(history)
    assert_is_one_call(guide, prompt, whole[len(prompt) : whole.index(guide.eos_token_ids[0]) + 1])
    assert_walks_are_valid(guide)


def test_mistral_pickles(mistral):
    vocabulary = read_vocabulary(mistral)
    copy = pickle.loads(pickle.dumps(vocabulary))
    assert (copy.spellings, copy.chat_template) == (vocabulary.spellings, vocabulary.chat_template)
    assert list(map(copy.encode, TEXTS)) == list(map(vocabulary.encode, TEXTS))
    if vocabulary.adds_space:  # the smaller one
        guide = md.compile(TOOLS, mistral, format="mistral")
        assert mask(pickle.loads(pickle.dumps(guide))) == mask(guide)


def test_a_folder_with_tekken_json(tmp_path):
    from transformers import AutoTokenizer

    tekken = json.loads(mistral_file("tekken_240718.json").read_bytes())
    tekken["config"]["default_vocab_size"] = 5000  # the rest only takes time
    (tmp_path / "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:5000]}))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert type(tokenizer).__name__ == "MistralCommonBackend"
    guide = md.compile(TOOLS, tokenizer, format="mistral")
    assert guide.prompt(QUESTION) == tokenizer.apply_chat_template(QUESTION, tools=TOOLS, return_dict=False)
    assert_walks_are_valid(guide)


def tiny_encoding():
    """Its ids have a hole."""
    ranks = {bytes([byte]): byte for byte in range(256)} | {b'{"': 256}
    special = {"<|im_start|>": 260, "<|im_end|>": 261, "<tool_call>": 262, "</tool_call>": 263}
    return tiktoken.Encoding("tiny", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens=special)


def tiny_backend():
    return build_tiny_tokenizer().backend_tokenizer


@pytest.mark.parametrize("build", [tiny_encoding, tiny_backend])
def test_a_tokenizer_without_a_template(build):
    tokenizer = build()
    guide = md.compile(TOOLS, tokenizer)
    with pytest.raises(md.TokenizerError, match=r"no chat template.*from_tokenizer"):
        guide.prompt(QUESTION)
    complete = md.compile(TOOLS, md.Vocabulary.from_tokenizer(tokenizer, chat_template=CHAT_TEMPLATE))
    prompt = complete.prompt(QUESTION)
    assert prompt == guide.prompt(QUESTION, chat_template=CHAT_TEMPLATE)
    turn = [*complete.tokenizer.encode(HERMES_CALL, ["<tool_call>", "</tool_call>"]), guide.eos_token_ids[0]]
    for original in (guide, complete):
        copy = pickle.loads(pickle.dumps(original))
        assert mask(copy) == mask(original)
        assert_is_one_call(copy, prompt, turn)
    assert copy.prompt(QUESTION) == prompt


@pytest.mark.parametrize("build", [tiny_encoding, tiny_backend])
def test_a_tokenizer_is_read_once_and_let_go(build):
    tokenizer = build()
    vocabulary = md.compile(TOOLS, tokenizer).engine.codec.vocabulary
    assert read_vocabulary(tokenizer) is vocabulary
    references = [weakref.ref(tokenizer), weakref.ref(vocabulary)]
    del tokenizer, vocabulary
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_backend_reads_like_the_tokenizer_around_it(smol_tokenizer):
    whole = md.compile(TOOLS, smol_tokenizer)
    backend, template = smol_tokenizer.backend_tokenizer, smol_tokenizer.chat_template
    bare = md.compile(TOOLS, md.Vocabulary.from_tokenizer(backend, chat_template=template))
    assert (bare.eos_token_ids, mask(bare)) == (whole.eos_token_ids, mask(whole))
    assert bare.prompt(QUESTION, md.required()) == whole.prompt(QUESTION, md.required())


WITHOUT_TORCH = """
import pickle, sys
import numpy as np
import maskdecode as md
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

def stock(item: bool): "Count."

question, template, tokenizers = pickle.load(sys.stdin.buffer)
vocabularies = [md.Vocabulary.from_tokenizer(each, chat_template=template) for each in tokenizers]
first = vocabularies[0]
vocabularies.append(md.Vocabulary(first.spellings, control=first.control, chat_template=template))
for tokenizer in [*vocabularies, MistralTokenizer.v3()]:
    guide = md.compile([stock], tokenizer, format="hermes" if tokenizer in vocabularies else "mistral")
    choice = md.required(max_calls=1, max_thinking=0)
    ids = guide.prompt(question, choice)
    matcher, stream = guide.matcher(choice, after=ids), guide.stream(after=ids)
    row, random = np.zeros(-(-guide.vocab_size // 32), np.int32), np.random.default_rng(0)
    while not matcher.finished:
        logits = random.random(guide.vocab_size, np.float32)
        matcher.fill(row)
        md.apply_mask(logits, row)
        ids.append(int(logits.argmax()))
        assert matcher.accept(ids[-1])
        stream.feed(ids[-1])
    assert guide.parse(ids) == stream.reply
    print(stream.reply.calls[0].name)
print(*sys.modules.keys() & {"torch", "transformers"})
"""


def test_neither_torch_nor_transformers_is_imported():
    mistral_file("")
    given = pickle.dumps((QUESTION, CHAT_TEMPLATE, [tiny_encoding(), tiny_backend()]))
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], input=given, capture_output=True)
    assert result.stdout.split() == [b"stock"] * 4 and result.returncode == 0, result.stderr.decode()
