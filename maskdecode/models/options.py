"""The keywords that are passed on as `**options`, declared so that a type checker knows a misspelt one."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict


class SamplingOptions(TypedDict, total=False):
    """The fields of transformers' `GenerationConfig` that bear on choosing a token. None turns one off."""

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    top_h: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    min_new_tokens: int | None
    exponential_decay_length_penalty: tuple[int, float] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    sequence_bias: Any
    remove_invalid_values: bool | None
    watermarking_config: Any

    # These only take their neutral value, to undo a model's own config.
    num_beams: int | None
    num_return_sequences: int | None
    guidance_scale: float | None
    stop_strings: None


class SeededOptions(SamplingOptions, total=False):
    seed: int | None


class CacheOptions(SamplingOptions, total=False):
    cache_bytes: int


class TurnOptions(SeededOptions, total=False):
    max_new_tokens: int
    finish: bool
    on_text: Callable[[str], object] | None
