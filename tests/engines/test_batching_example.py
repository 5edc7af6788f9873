import runpy
from pathlib import Path

import torch

import maskdecode as md

EXAMPLE = Path(__file__).parents[2] / "examples" / "continuous_batching.py"


def test_the_example_writes_the_calls_that_generate_writes(smol_model, smol_tokenizer):
    example = runpy.run_path(str(EXAMPLE))
    replies = example["main"](smol_model, smol_tokenizer)
    assert {name: [call.name for call in reply.calls] for name, reply in replies.items()} == {
        "weather": ["get_weather"],
        "time": ["get_time"],
    }
    guide, choice = md.compile([example["get_weather"]], smol_tokenizer), md.required(max_calls=1)
    prompt = torch.tensor([guide.prompt(example["MESSAGES"], choice)])
    alone = smol_model.generate(prompt, logits_processor=[guide.processor(choice)], max_new_tokens=64)
    assert guide.parse(alone[0]).calls[0].arguments == replies["weather"].calls[0].arguments
