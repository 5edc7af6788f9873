"""A causal language model of transformers."""

from collections.abc import Mapping
from typing import Any

from maskdecode.errors import MaskdecodeError
from maskdecode.models.backends.interface import Backend, ModelFacts
from maskdecode.models.backends.transformers.cache import CachedModel
from maskdecode.models.backends.transformers.sampling import Sampling


def read_facts(model: Any) -> ModelFacts:
    if not hasattr(model, "generate") or model.config.is_encoder_decoder:
        raise MaskdecodeError(
            f"A {type(model).__name__} is not a causal language model. Pass one loaded with "
            "AutoModelForCausalLM.from_pretrained, or a llama_cpp.Llama."
        )
    config, ends = model.config.get_text_config(), model.generation_config.eos_token_id
    window = getattr(config, "max_position_embeddings", None)
    return ModelFacts(
        name=model.name_or_path,
        window=window if window and window > 0 else None,
        known_ids=model.get_input_embeddings().num_embeddings,
        vocab_size=config.vocab_size,
        end_ids=(ends,) if isinstance(ends, int) else tuple(ends or ()),
    )


def open_backend(model: Any, spare_bytes: int, settings: Mapping[str, Any], seed: int | None) -> Backend:
    return Backend(read_facts(model), CachedModel(model, spare_bytes), Sampling(model, settings, seed))
