"""Choosing a token as `generate` would, by the model's generation config.

transformers has no public way to build `generate`'s processors, so this file calls three private methods.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList

from maskdecode.errors import MaskdecodeError
from maskdecode.models.backends.interface import Choose, refuse_other_limits
from maskdecode.runtime.cursor import Cursor
from maskdecode.spec.checks import whole_number

# Each with its neutral value: these need several sequences, or a pass for every token, or stop mid-call.
_UNSUPPORTED = {"num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1, "stop_strings": None}


class Sampling:
    """A decoder's settings and its random numbers. Without a seed, those are torch's own."""

    def __init__(self, model: Any, settings: Mapping[str, Any], seed: int | None) -> None:
        _config(model, settings)
        self._model, self._settings, self._generator = model, dict(settings), _generator(model, seed)

    def turn(self, prompt: Sequence[int], room: int, settings: Mapping[str, Any], seed: int | None) -> Choose:
        config = _config(self._model, {**self._settings, **settings})
        generator = _generator(self._model, seed) or self._generator
        return Sampler(self._model, config, prompt, room, generator).choose


def _generator(model: Any, seed: int | None) -> torch.Generator | None:
    if seed is None:
        return None
    return torch.Generator(model.device).manual_seed(whole_number("seed", seed, least=0) % 2**64)


def _config(model: Any, settings: Mapping[str, Any]) -> GenerationConfig:
    """The model's generation config with `settings` laid over it."""
    refuse_other_limits(settings)
    with _blaming_the_settings():
        config, unknown = model._prepare_generation_config(None, **settings)
    if unknown:
        raise MaskdecodeError(
            f"Unknown option {next(iter(unknown))!r}. Sampling settings are the fields of transformers' "
            "GenerationConfig, such as do_sample, temperature and top_p."
        )
    for name, neutral in _UNSUPPORTED.items():
        if getattr(config, name, None) not in (None, neutral):
            raise MaskdecodeError(
                f"This decoder does not support {name}. Pass {name}={neutral}, or use model.generate "
                "with guide.processor."
            )
    return config


class Sampler:
    """For one turn: penalties and bans, then the mask, then temperature and truncation, then the draw."""

    _cursor: Cursor  # that of the step

    def __init__(
        self,
        model: Any,
        config: GenerationConfig,
        prompt: Sequence[int],
        room: int,
        generator: torch.Generator | None,
    ) -> None:
        config.max_length = len(prompt) + room
        model._prepare_special_tokens(config, kwargs_has_attention_mask=True, device=model.device)
        with _blaming_the_settings():
            self._processors = model._get_logits_processor(
                generation_config=config,
                input_ids_seq_length=len(prompt),
                logits_processor=LogitsProcessorList([lambda ids, scores: self._cursor.mask(scores)]),
                device=model.device,
            )
        self._draws, self._generator = config.do_sample, generator
        self._prompt = torch.tensor([prompt], device=model.device)

    def choose(self, output: Sequence[int], logits: torch.Tensor, cursor: Cursor) -> int:
        self._cursor = cursor
        ids = torch.cat([self._prompt, self._prompt.new_tensor([output])], dim=1)
        scores = self._processors(ids, logits[None].to(ids.device, copy=True))[0]
        if self._draws:
            return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))
        return int(scores.argmax())


@contextmanager
def _blaming_the_settings() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise MaskdecodeError(f"transformers refuses a sampling setting: {error}") from error
