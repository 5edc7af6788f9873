"""transformers' `generate` gives the same tokens with CUDA masks."""

import pytest
import torch
from support.cuda import device  # noqa: F401
from support.hosts import TOOLS, random_llama
from transformers import LogitsProcessor

import maskdecode as md
from maskdecode.models.backends.transformers import processor as host
from maskdecode.runtime.batches.cuda_batch import CudaBatch

# ruff: noqa: F811

FILE = md.specified("get_file", max_calls=1, max_thinking=0)
PROMPT = '<|im_start|>assistant\n<tool_call>\n{"name": "get_file", "arguments": {"path'
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "num_return_sequences": 2},
    "beams": {"num_beams": 2},
    "lookup": {"prompt_lookup_num_tokens": 3},
    "assistant": {},
}


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture
def generate(guide, device, monkeypatch):
    """Returns the sequences and every step's scores, with masks from the device or from the host."""
    model = random_llama(guide.tokenizer).to(device)
    assistant = random_llama(guide.tokenizer, seed=5).to(device)
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=3)

    def run(processors, strategy="greedy", masks="cuda", prompt=PROMPT):
        ids = guide.tokenizer(prompt, return_tensors="pt").input_ids.to(device)
        options = {"assistant_model": assistant} if strategy == "assistant" else {}
        options |= STRATEGIES[strategy] | {"max_new_tokens": 7 if device.type == "cpu" else 40}
        torch.manual_seed(1)
        with monkeypatch.context() as patch:
            if masks != device.type:
                patch.setattr(host, "mask_device", lambda *_: masks)
            out = model.generate(
                ids, logits_processor=processors, output_scores=True, return_dict_in_generate=True, **options
            )
        return out.sequences.tolist(), torch.cat(out.scores).tolist()

    return run


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuda_masks_in_generate_are_the_hosts(guide, generate, strategy):
    processor, expected = guide.processor(FILE), generate([guide.processor(FILE)], strategy, masks="cpu")
    for _ in range(2):
        assert generate([processor], strategy) == expected
    assert isinstance(processor._rows, CudaBatch)


def test_cuda_drafts_in_generate_roll_back_and_do_not_start_over(guide, generate, monkeypatch):
    starts, start_over = [], host.Processor._start_over
    monkeypatch.setattr(host.Processor, "_start_over", lambda *given: starts.append(start_over(*given)))
    generate([guide.processor(FILE)], "assistant", masks="cpu")
    on_host = len(starts)
    generate([guide.processor(FILE)], "assistant")
    assert len(starts) == 2 * on_host


def test_cuda_warns_when_generate_ends_that_a_ban_was_overruled(guide, generate):
    class BanAllLater(LogitsProcessor):
        calls = 0

        def __call__(self, input_ids, scores):
            self.calls += 1
            return torch.full_like(scores, -torch.inf) if self.calls == 3 else scores

    with pytest.warns(md.MaskdecodeWarning, match="Another logits processor"):
        generate([BanAllLater(), guide.processor(FILE)])
