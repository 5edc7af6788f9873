"""How far each architecture's cache can be trusted. The tests hold every entry to a pass with no cache."""

import enum
from typing import Any

from transformers import DynamicCache, DynamicLayer, PreTrainedModel
from transformers.cache_utils import DynamicSlidingWindowLayer


class Feeding(enum.Enum):
    """What a model may be given behind its cache."""

    RUNS = "any number of tokens in one pass"
    SINGLES = "one token in each pass, as in generate"
    NOTHING = "no cache: the whole sequence in each pass"


TESTED = {
    **dict.fromkeys(
        (
            *("bamba", "falcon_h1", "granitemoehybrid", "lfm2", "lfm2_moe", "mamba2", "nemotron_h"),
            *("olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
        ),
        Feeding.RUNS,
    ),
    # Given several tokens, these start their recurrence from zero.
    **dict.fromkeys(("falcon_mamba", "jamba", "mamba"), Feeding.SINGLES),
    # Their caches look like plain attention's, and are not.
    **dict.fromkeys(("cpmant", "moshi", "prophetnet", "reformer", "xlm", "xlnet", "xlstm"), Feeding.NOTHING),
    # It keeps its state in its modules, where any other use of the model overwrites it.
    "recurrent_gemma": Feeding.NOTHING,
}


def unwrapped(model: Any) -> Any:
    """PEFT and `torch.compile` pass every keyword on, but their own `forward` names none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)


def is_attention_only(cache: DynamicCache) -> bool:
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def feeding(config: Any, *, names_its_cache: bool) -> Feeding:
    """`names_its_cache`: whether `forward` has the parameter, and would not drop it among its `**kwargs`."""
    tested = TESTED.get(config.get_text_config().model_type)
    if tested is Feeding.NOTHING:
        return tested
    if is_attention_only(DynamicCache(config=config)):
        return Feeding.RUNS
    return tested if tested and names_its_cache else Feeding.NOTHING


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE encodes every position anew, which outdates all that is cached."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):  # some models have a set for each type of layer
        if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
            return int(parameters["original_max_position_embeddings"])
    return None
