"""`MaskProcessor` in mlx-lm's own loops: on a random model, and in the example on SmolLM2."""

import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import load
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models import llama
from mlx_lm.models.cache import make_prompt_cache
from support.hosts import TOOLS, chat, legal_after

import maskdecode as md
from maskdecode.hosts.mlx_lm import MaskProcessor

ROOT = Path(__file__).parents[3]
LIMIT = 80
ONE_CALL = md.required(max_calls=1, max_thinking=0)


def random_model(tokenizer, seed):
    mx.random.seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"rms_norm_eps": 1e-5, "vocab_size": len(tokenizer) + 45, "tie_word_embeddings": False}
    return llama.Model(llama.ModelArgs(model_type="llama", **sizes, **options))


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_model(tiny_tokenizer, 0)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


def turn_of(guide, steps):
    ids = []
    for token, *_ in steps:
        ids.append(token)
        if token in guide.eos_token_ids:
            break
    return ids


def alone(model, guide, choice, prompt):
    processors = [MaskProcessor(guide, choice, prompt)]
    return turn_of(
        guide, generate_step(mx.array(prompt), model, max_tokens=LIMIT, logits_processors=processors)
    )


@pytest.mark.parametrize("turn", ["", "<tool_call>\n"])
def test_each_step_has_the_matchers_mask(model, guide, turn):
    prompt, output = chat(guide, "a", turn), []
    processors = [MaskProcessor(guide, ONE_CALL, prompt)]
    for token, logprobs in generate_step(
        mx.array(prompt), model, max_tokens=LIMIT, logits_processors=processors
    ):
        assert set(np.flatnonzero(np.isfinite(logprobs))) == legal_after(guide, ONE_CALL, prompt, output)
        output.append(token)
    (call,) = guide.parse(prompt + output, ONE_CALL).calls
    assert not call.errors


def test_it_finishes_in_time_and_refuses_what_it_overruled(model, guide):
    prompt, choice = chat(guide, "a"), md.specified("browser_open", max_thinking=0)
    processor = MaskProcessor(guide, choice, prompt, finish_within=40)
    output = turn_of(
        guide, generate_step(mx.array(prompt), model, max_tokens=40, logits_processors=[processor])
    )
    assert not guide.parse(prompt + output).truncated
    for reply in processor.replies([output, prompt + output]):
        assert not reply.calls and "/tab" in [entry.path for entry in reply.refused[0].steered]


def test_drafts_a_prompt_cache_and_reuse_change_nothing(model, guide):
    prompt = chat(guide, "a", "<tool_call>\n")
    expected, draft = alone(model, guide, ONE_CALL, prompt), random_model(guide.tokenizer, 1)
    options = {"max_tokens": LIMIT, "logits_processors": [MaskProcessor(guide, ONE_CALL, prompt)]}
    for _ in range(2):
        steps = speculative_generate_step(mx.array(prompt), model, draft, num_draft_tokens=3, **options)
        assert turn_of(guide, steps) == expected

    cache = make_prompt_cache(model)
    model(mx.array([prompt[:-1]]), cache=cache)
    assert (
        turn_of(guide, generate_step(mx.array(prompt[-1:]), model, prompt_cache=cache, **options)) == expected
    )


def test_each_row_of_a_batch_has_its_own_catalog_and_choice(model, guide):
    requests = [
        (guide, md.specified("browser_*", max_thinking=2), chat(guide, "a long question")),
        (md.compile(TOOLS[2:], guide.tokenizer), ONE_CALL, chat(guide, "b")),
        (guide, md.none(), chat(guide, "c")),
    ]
    stops = [[end] for end in guide.eos_token_ids]
    generator = BatchGenerator(model, max_tokens=LIMIT, stop_tokens=stops, completion_batch_size=2)
    processors = [[MaskProcessor(*request)] for request in requests]
    turns = {
        uid: [] for uid in generator.insert([prompt for *_, prompt in requests], logits_processors=processors)
    }
    while responses := generator.next_generated():
        for response in responses:
            turns[response.uid].append(response.token)
    assert list(turns.values()) == [alone(model, *request) for request in requests]


def test_a_ban_on_all_that_is_legal_is_overruled_in_half_precision(guide):
    prompt = chat(guide, "a")
    logits = mx.full((1, guide.vocab_size), -mx.inf, mx.bfloat16)
    masked = MaskProcessor(guide, ONE_CALL, prompt)(mx.array(prompt), logits)
    assert masked.dtype == mx.bfloat16
    assert set(np.flatnonzero(mx.isfinite(masked))) == legal_after(guide, ONE_CALL, prompt, [])


def test_misuse_stops_decoding(guide):
    prompt, logits = chat(guide, "a"), mx.zeros((1, guide.vocab_size))
    processor = MaskProcessor(guide, ONE_CALL, prompt)
    with pytest.raises(md.MaskError, match="another prompt"):
        processor(mx.array([0, *prompt]), logits)
    processor(mx.array(prompt), logits)
    with pytest.raises(md.MaskError, match="another prompt"):
        processor(mx.array(chat(guide, "b")), logits)
    with pytest.raises(md.MaskError, match="chosen though masked"):
        processor(mx.array([*prompt, ord("x")]), logits)
    with pytest.raises(md.MaskError, match="vocab_size=9"):
        processor(mx.array(prompt), logits[:, :9])


def test_the_example_calls_its_tool():
    example = runpy.run_path(str(ROOT / "examples" / "mlx_lm_generate.py"))
    model, tokenizer = load(example["MODEL"])
    model.set_dtype(mx.float32)  # half precision is slow on a CPU
    (call,) = example["main"](model, tokenizer).calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Paris"})
