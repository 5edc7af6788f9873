"""A decoding loop for transformers' `generate` that checks drafts: `custom_generate=md.speculate`."""

import inspect
import traceback
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING

from maskdecode.errors import MaskdecodeError
from maskdecode.models.backends.transformers.architectures import rope_switch
from maskdecode.models.backends.transformers.processor import Processor
from maskdecode.models.backends.transformers.rollback import expect_draft, longest_draft, take_back
from maskdecode.runtime.drafts.speculation import Speculation, lengths_for

_CACHE_NAMES = ("cache", "past_key_values")
_TEXT_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *_CACHE_NAMES}
_ONE_SEQUENCE = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_BEAMS = (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)


def speculate(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_inputs: Any,
) -> Any:
    """Writes what `generate` would, in fewer forward passes. What it cannot speed up is decoded as usual.

    model.generate(ids, logits_processor=[guide.processor(choice)], custom_generate=md.speculate)
    """
    streamer, assistant, synced_gpus = _withheld_arguments()
    mode = generation_config.get_generation_mode(assistant)
    processors = [processor for processor in logits_processor if isinstance(processor, Processor)]
    if not processors:
        raise MaskdecodeError(
            "speculate drafts from a mask. Pass logits_processor=[guide.processor(choice)]."
        )
    if mode not in (*_ONE_SEQUENCE, *_BEAMS):
        raise MaskdecodeError(
            f"speculate cannot be combined with {mode.value.replace('_', ' ')}. Drop assistant_model, "
            "prompt_lookup_num_tokens or whichever option asks for that, or else custom_generate."
        )
    if streamer is not None and mode in _BEAMS:
        raise MaskdecodeError("A streamer cannot follow beams. Drop streamer or num_beams.")

    settings = logits_processor, stopping_criteria, generation_config
    if mode in _BEAMS or synced_gpus or not _can_draft(model, input_ids, generation_config, model_inputs):
        plain = getattr(model, GENERATION_MODES_MAPPING[mode])
        streaming = {} if streamer is None else {"streamer": streamer}
        return plain(input_ids, *settings, synced_gpus=synced_gpus, **streaming, **model_inputs)
    return _decode(_Passes(model, model_inputs), input_ids, processors[-1], streamer, *settings)


def _withheld_arguments() -> tuple[Any, Any, bool]:
    """`generate` hands a custom loop none of these, and does not say so. Only its frame has them."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        given = frame.f_locals
        if frame.f_code.co_name == "generate" and "custom_generate" in given and "streamer" in given:
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            synced_gpus = is_distributed if given["synced_gpus"] is None else given["synced_gpus"]
            return given["streamer"], given["assistant_model"], synced_gpus
    raise MaskdecodeError(
        "speculate is not called directly. Pass model.generate(custom_generate=md.speculate)."
    )


def _can_draft(model: Any, input_ids: torch.Tensor, config: GenerationConfig, inputs: dict[str, Any]) -> bool:
    given = {name for name, value in inputs.items() if value is not None}
    needs_each_pass = config.output_attentions or config.output_hidden_states or config.prefill_chunk_size
    is_plain_text = len(input_ids) == 1 and given <= _TEXT_INPUTS and not model.config.is_encoder_decoder
    cache: Any = next((inputs[name] for name in _CACHE_NAMES if name in given), None)
    # Where LongRoPE changes its frequencies, `generate` starts the cache again.
    switch = rope_switch(model.config)
    switches_rope = switch is not None and input_ids.shape[1] <= switch < config.max_length
    if needs_each_pass or switches_rope or not (is_plain_text and config.use_cache):
        return False
    if _prepares_its_own_inputs(model) or not longest_draft(cache, model.config):
        return False
    # A caller with a cache may pass only the new ids, and then the mask or the positions are longer.
    lengths = [inputs[name].shape[-1] for name in given & {"attention_mask", "position_ids"}]
    lengths.append(getattr(config, "_mask_length", None) or input_ids.shape[1])
    return set(lengths) == {input_ids.shape[1]} and cache.get_seq_length() < input_ids.shape[1]


def _prepares_its_own_inputs(model: Any) -> bool:
    """As PEFT does, or a model with remote code. A pass with a draft would go round that."""
    module = getattr(model.prepare_inputs_for_generation, "__module__", None) or ""
    return not module.startswith("transformers.")


class _Passes:
    """The model with the cache, the padding and the positions that `generate` prepared for the prompt."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        self.model, self._inputs = model, {name: value for name, value in inputs.items() if value is not None}
        self.cache = next(self._inputs[name] for name in _CACHE_NAMES if name in self._inputs)
        self.seen = int(self.cache.get_seq_length())

    def feed(self, sequence: torch.Tensor, draft: list[int]) -> torch.Tensor:
        """The logits behind `sequence`, and behind each token of `draft`."""
        ids = torch.cat([sequence[:, self.seen :], sequence.new_tensor([draft])], dim=1)
        length, inputs = self.seen + ids.shape[1], dict(self._inputs)
        if (mask := inputs.get("attention_mask")) is not None:
            inputs["attention_mask"] = torch.nn.functional.pad(mask, (0, length - mask.shape[1]), value=1)
        if (positions := inputs.get("position_ids")) is not None:
            later = torch.arange(1, length - positions.shape[-1] + 1, device=positions.device)
            inputs["position_ids"] = torch.cat([positions, positions[..., -1:] + later], -1)[..., self.seen :]
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = len(draft) + 1
        if draft:
            expect_draft(self.cache, len(draft))
        device = self.model.device
        inputs = {name: each.to(device) if torch.is_tensor(each) else each for name, each in inputs.items()}
        logits: torch.Tensor = self.model(input_ids=ids.to(device), return_dict=True, **inputs).logits
        self.seen = length
        return logits[0, -len(draft) - 1 :].to(sequence.device, torch.float32)

    def keep(self, length: int) -> None:
        take_back(self.cache, self.seen - length)
        self.seen = length


def _draw(scores: torch.Tensor, config: GenerationConfig) -> torch.Tensor:
    return torch.multinomial(scores.softmax(-1), 1)[0] if config.do_sample else scores.argmax(-1)


def _decode(
    passes: _Passes,
    sequence: Any,
    processor: Processor,
    streamer: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    config: Any,
) -> Any:
    """Processors, criteria and the streamer see each token in its turn, never one that was only drafted."""
    prompt, longest = sequence[0].tolist(), longest_draft(passes.cache, passes.model.config)
    cursor = processor.first_cursor(prompt)
    speculation = Speculation(cursor, prompt, lengths_for(passes.model))
    output: list[int] = []
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    is_done = False
    while not is_done:
        limit = min(longest, config.max_length - sequence.shape[1] - 1)
        draft = speculation.propose(cursor, output, limit, behind_prompt=sequence.shape[1] - passes.seen > 1)
        logits, before = speculation.run(partial(passes.feed, sequence, draft)), len(output)
        try:
            for row, drafted in zip(logits, [*draft, None], strict=True):
                raw = row[None].clone()
                processed = logits_processor(sequence, raw)
                if scores is not None:
                    scores += (processed,)
                if raw_logits is not None:
                    raw_logits += (raw,)
                token = _draw(processed, config)
                sequence = torch.cat([sequence, token[None]], dim=1)
                output.append(int(token))
                if streamer is not None:
                    streamer.put(token.cpu())
                is_done = bool(stopping_criteria(sequence, scores).all())
                if is_done or output[-1] != drafted:
                    break
        finally:  # the caller's cache must hold no draft, even if a streamer or a criterion raises
            if draft:
                passes.keep(sequence.shape[1] - 1)
        speculation.settle(output, len(output) - before)
        cursor = processor.cursor_behind(output[-1]) or cursor.follow(output[before:])
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequence
    cache_field = next(name for name in _CACHE_NAMES if name in GenerateDecoderOnlyOutput.__annotations__)
    return GenerateDecoderOnlyOutput(sequence, scores, raw_logits, **{cache_field: passes.cache})
