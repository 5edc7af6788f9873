import inspect
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import maskdecode as md
from maskdecode.models.backends.transformers import architectures
from maskdecode.models.backends.transformers.architectures import TESTED, Feeding
from maskdecode.models.backends.transformers.cache import CachedModel

BASE = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
BASE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = BASE | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
MAMBA = ATTENTION | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
LINEAR = ATTENTION | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
CONVOLUTION = ATTENTION | {"layer_types": ["conv", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
STATE = {"n_groups": 1, "chunk_size": 8}

CACHED = {
    "llama": ATTENTION,
    "gpt2": BASE | {"n_head": 4},
    "roberta": ATTENTION | {"is_decoder": True},
    "mistral": ATTENTION | {"sliding_window": 4},
    "gemma3_text": ATTENTION
    | {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": ATTENTION
    | {"head_dim": 8, "attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "lfm2": CONVOLUTION,
    "lfm2_moe": CONVOLUTION | EXPERTS | {"num_dense_layers": 1},
    "mamba2": BASE | STATE | {"state_size": 8, "num_heads": 4, "head_dim": 16},
    "nemotron_h": ATTENTION
    | STATE
    | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16},
    "olmo_hybrid": LINEAR,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS,
    "qwen3_next": LINEAR | EXPERTS,
    "mamba": BASE,
    "falcon_mamba": BASE,
    "jamba": ATTENTION
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
}
UNCACHED = {
    "recurrent_gemma": ATTENTION | {"num_hidden_layers": 3, "lru_width": 32},
    "rwkv": BASE,
    "openai-gpt": BASE | {"n_head": 4},
    "minimax": ATTENTION | {"num_local_experts": 2, "head_dim": 8, "block_size": 4},
    "moshi": ATTENTION | {"sliding_window": 4, "ffn_dim": 16, "head_dim": 8},
    "xlm": BASE | {"n_heads": 4, "causal": True},
}
IDS = list(range(5, 99))


def tiny(architecture, config=None):
    if architecture not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {architecture}")
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **config or (CACHED | UNCACHED)[architecture])
    return AutoModelForCausalLM.from_config(config).eval()


def turn(cached, prompt, *chunks):
    """Holds each pass to one with no cache, and returns how much of the prompt was reused."""
    kept = cached.rewind(prompt[:-1])
    ids = prompt[:kept]
    for chunk in (prompt[kept:], *chunks):
        ids, last = ids + chunk, min(len(chunk), 3)
        with torch.no_grad():
            expected = cached.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -last:]
        torch.testing.assert_close(cached.feed(chunk, last), expected, atol=1e-3 * expected.std(), rtol=0)
    return kept


def two_conversations(model):
    """Single tokens, forced runs and later turns, with another conversation in between."""
    cached = CachedModel(model, spare_bytes=10**8)
    turn(cached, IDS[:8], IDS[8:9], IDS[9:14], IDS[14:15])
    turn(cached, IDS[50:56], IDS[56:57])
    return turn(cached, IDS[:20], IDS[20:21]), turn(cached, [*IDS[:17], 3, 4], [5])


@pytest.mark.filterwarnings("error::maskdecode.MaskdecodeWarning")
@pytest.mark.parametrize("architecture", CACHED)
def test_a_cache_gives_the_logits_of_a_pass_without_one(architecture):
    can_be_cut = architecture in ("llama", "gpt2", "roberta")
    assert two_conversations(tiny(architecture)) == (15, 17 if can_be_cut else 0)


@pytest.mark.parametrize("architecture", CACHED)
def test_a_draft_that_is_taken_back_leaves_no_trace(architecture):
    cached = CachedModel(tiny(architecture))
    if not cached.room_for_draft(8):
        assert TESTED[architecture] is Feeding.SINGLES
        return
    ids = IDS[:8]
    cached.feed(ids[:-1])
    for held in (2, 0, 4, 1):
        draft = IDS[40 + held : 44 + held]
        with torch.no_grad():
            expected = cached.model(input_ids=torch.tensor([ids + draft]), use_cache=False).logits[0, -5:]
        logits = cached.feed(ids[len(cached.ids) :] + draft, 5)
        torch.testing.assert_close(logits, expected, atol=1e-3 * expected.std(), rtol=0)
        ids = [*ids, *draft[:held], 3]
        cached.keep(len(ids) - 1)
        assert cached.ids == ids[:-1]
    assert turn(cached, ids + IDS[60:70], [4]) == len(ids) - 1


@pytest.mark.parametrize("architecture", UNCACHED)
def test_a_cache_that_cannot_be_trusted_is_done_without(architecture):
    with pytest.warns(md.MaskdecodeWarning, match="right, but slow") as caught:
        assert two_conversations(tiny(architecture)) == (0, 0)
    assert sum("right, but slow" in str(each.message) for each in caught) == 1


def test_every_trusted_architecture_is_tested():
    assert {name for name, way in TESTED.items() if way is not Feeding.NOTHING} <= CACHED.keys()


def test_an_unknown_recurrent_architecture_gets_no_cache(monkeypatch):
    monkeypatch.setattr(architectures, "TESTED", {})
    with pytest.warns(md.MaskdecodeWarning, match="right, but slow"):
        assert two_conversations(tiny("mamba")) == (0, 0)


def test_a_long_addition_is_not_fed_token_by_token():
    cached = CachedModel(tiny("mamba"))
    assert (turn(cached, IDS[:8]), turn(cached, IDS[:12]), turn(cached, IDS)) == (0, 8, 0)


def test_longrope_drops_the_cache_on_either_side_of_its_switch():
    original = {"original_max_position_embeddings": 12}
    config = ATTENTION | original | {"max_position_embeddings": 64, "rope_parameters": LONGROPE | original}
    cached = CachedModel(tiny("phi3", config))
    with warnings.catch_warnings(action="error", category=md.MaskdecodeWarning):
        turn(cached, IDS[:8], IDS[8:11], IDS[11:12], IDS[12:13], IDS[13:15])
        assert [turn(cached, IDS[:length]) for length in (20, 13, 12, 10, 13)] == [15, 12, 0, 9, 0]


def test_the_least_recently_used_cache_goes_first():
    bytes_per_token = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, their width, float32
    cached = CachedModel(tiny("llama"), spare_bytes=25 * bytes_per_token)
    a, b, c, d = ([3, 4, *IDS[start : start + 8]] for start in (0, 10, 20, 30))
    prompts = (a, b, c, [*a, 9], d, [*a, 9, 9], [*b, 9], IDS, [*b, 9, 9], [*a, 9, 9, 9], IDS)
    assert [turn(cached, prompt) for prompt in prompts] == [0, 2, 2, 10, 2, 11, 2, 0, 11, 12, 0]


def test_a_rewritten_turn_leaves_no_stale_cache_to_crowd_out_others():
    cached = CachedModel(tiny("llama"), spare_bytes=30 * 256)
    turn(cached, IDS[50:60])
    for length in range(10, 20, 2):
        turn(cached, IDS[:length], [3])
    assert turn(cached, IDS[50:61]) == 10


@pytest.mark.parametrize(
    ("method", "given", "keywords"),
    [
        ("_prepare_generation_config", 1, ["top_k"]),
        ("_prepare_special_tokens", 1, ["kwargs_has_attention_mask", "device"]),
        (
            "_get_logits_processor",
            0,
            ["generation_config", "input_ids_seq_length", "logits_processor", "device"],
        ),
    ],
)
def test_transformers_still_has_the_private_methods_that_sampling_calls(method, given, keywords):
    try:
        signature = inspect.signature(getattr(GenerationMixin, method))
        signature.bind("self", *[None] * given, **dict.fromkeys(keywords))
    except (AttributeError, TypeError) as error:
        pytest.fail(
            f"transformers changed GenerationMixin.{method} ({error}): update its backend's sampling.py."
        )
