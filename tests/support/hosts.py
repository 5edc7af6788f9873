"""A small catalog, a random model, and the matcher's word on what a mask should be."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

TOOLS = [
    {"name": "browser_open", "parameters": {"properties": {"tab": {"enum": [1, 2]}}, "required": ["tab"]}},
    {"name": "browser_close", "parameters": {"properties": {}}},
    {
        "name": "get_file",
        "parameters": {"properties": {"path": {"type": "string", "maxLength": 3}}, "required": ["path"]},
    },
]

STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 5, "temperature": 2.0},
    "several": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "beam-sampling": {"num_beams": 3, "do_sample": True},
}


def random_llama(tokenizer, seed=0, width=16):
    """Its logits are wider than the tokenizer, as many real models' are."""
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer) + 13,
        hidden_size=width,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return LlamaForCausalLM(config).eval()


def encode(guide, text):
    return guide.tokenizer.encode(text, add_special_tokens=False)


def chat(guide, question, turn=""):
    return encode(guide, f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{turn}")


def left_padded(guide, prompts):
    width = max(map(len, prompts))
    return torch.tensor([[guide.tokenizer.pad_token_id] * (width - len(row)) + row for row in prompts])


def legal_after(guide, choice, prompt, output):
    """The legal tokens, by a new matcher. Behind a refused token, only the end is."""
    matcher = guide.matcher(choice, after=prompt)
    for token in output:
        if matcher.finished or token >= guide.vocab_size or not matcher.accept(token):
            return set(guide.eos_token_ids)
    row = np.zeros(-(-guide.vocab_size // 32), dtype=np.int32)
    matcher.fill(row)
    return set(np.unpackbits(row.view(np.uint8), bitorder="little").nonzero()[0].tolist())


def finite(scores):
    return set(scores.isfinite().nonzero().flatten().tolist())
