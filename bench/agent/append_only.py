"""The append-only property, with a random model, on a template that drops earlier thinking as Qwen3 does."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

import maskdecode as md
from bench.agent import common, house


def run(model: Any, guide: md.Guide, steps: int, thinking: bool) -> dict[str, Any]:
    witness = house.Witness(model)
    conversation = md.Conversation(
        model,
        guide,
        system=house.SYSTEM,
        template_options={"enable_thinking": thinking},
        sequence_bias=[[[guide.tokenizer.convert_tokens_to_ids("<think>")], 20.0]],  # think whenever allowed
    )
    conversation.user(house.TASK)
    thoughts, only_appended = 0, True
    for tools in house.subsets(steps):
        before = conversation.ids
        reply = conversation.step(
            md.specified(*(tool["name"] for tool in tools), max_calls=1, max_thinking=3)
        )
        conversation.observe(reply.calls[0], "ok")
        only_appended &= conversation.ids[: len(before)] == before
        thoughts += bool(reply.thinking)
    return {
        "only appended": only_appended,
        "turns with thinking": thoughts,
        **witness.verdict(conversation.ids),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", help="a Qwen3 tokenizer's name or folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--out", type=Path, default=common.RESULTS)
    parser.set_defaults(model="A random Qwen3 of two layers", threads=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=2, head_dim=16, **sizes)).eval()
    guide = md.compile(house.TOOLS, AutoTokenizer.from_pretrained(args.tokenizer))
    runs = {name: run(model, guide, args.steps, name == "on") for name in ("on", "off")}
    common.save(args, "agent-append-only", {"summary": {"thinking": runs}})


if __name__ == "__main__":
    main()
