"""The main job: a small random model, masked on the GPU, must write a valid call to an allowed tool."""

import argparse
import json
import warnings
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import maskdecode as md
from bench.gpu.options import ROOT, load_tokenizer, parse, save, setting

ROWS = 4
NEW_TOKENS = 96


def run(options: argparse.Namespace) -> bool:
    device = "cpu" if options.rehearse else "cuda"
    tokenizer, width = load_tokenizer(options)
    if options.data:
        catalog, pattern = options.data / "mcp" / "filesystem.json", "list_*"
    else:
        catalog, pattern = ROOT / "examples" / "tools.json", "browser_*"
    guide = md.compile(json.loads(catalog.read_bytes()), tokenizer, vocab_size=width)
    choice = md.specified(pattern, max_calls=1, max_thinking=0)
    prompt = guide.prompt([{"role": "user", "content": "What is in /srv/reports?"}], md.auto())
    ids, model = torch.tensor([prompt], device=device), _random_model(tokenizer, width).to(device)

    with warnings.catch_warnings():
        warnings.simplefilter("error", md.MaskdecodeWarning)  # as when the masks fall back to the CPU
        sequences = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=[guide.processor(choice, finish_within=NEW_TOKENS)],
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            num_return_sequences=ROWS,
        )

    allowed, rows = guide.allowed(choice), []
    for sequence in sequences:
        reply = guide.parse(sequence)
        is_valid = [call.name in allowed and not call.errors for call in reply.calls] == [True]
        calls = [{"name": call.name, "arguments": call.arguments} for call in reply.calls]
        rows.append({"valid": is_valid and not reply.truncated, "calls": calls})
        print("valid" if rows[-1]["valid"] else "INVALID", f"{json.dumps(calls):.150}")
    save(options, "job", setting(options) | {"catalog": catalog.name, "allowed": allowed, "rows": rows})
    return all(row["valid"] for row in rows)


def _random_model(tokenizer: Any, width: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=width,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=1 << 15,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config).eval()


if __name__ == "__main__":
    raise SystemExit(not run(parse()))
