"""One request, answered without a mask and then in each mode. Every prompt holds all the tools.

python examples/demo.py [--model NAME] [REQUEST]
"""

import argparse
import json
import textwrap
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import maskdecode as md

CHOICES = [md.auto(), md.required(max_calls=1), md.specified("browser_*", max_calls=1), md.none()]


def answer(model, guide, prompt, processors, max_new_tokens):
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        logits_processor=processors,
        max_new_tokens=max_new_tokens,
        do_sample=False,
    )
    return processors[0].replies(output)[0] if processors else guide.parse(output[0])


def show(title, reply):
    print(f"\n{title}")
    if reply.text:
        print(f"  text: {textwrap.shorten(reply.text, 200)!r}")
    for call in reply.calls:
        print(
            f"  call: {call.name}({json.dumps(call.arguments)})", *map(repr, call.errors), sep="  invalid: "
        )
    for call in reply.refused:
        print(
            f"  refused: {call.name}({json.dumps(call.arguments)})", *map(repr, call.errors), sep="  since "
        )
    if reply.truncated:
        print("  (out of tokens)")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "request", nargs="?", default="What is the weather like in Lisbon today? I prefer celsius."
    )
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--max-new-tokens", type=int, default=80)
    options = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tools = json.loads(Path(__file__).with_name("tools.json").read_bytes())
    guide = md.compile(tools, tokenizer, vocab_size=model.config.vocab_size)

    print(f"Model: {options.model}\n")
    print(f"Tools: {', '.join(tool.name for tool in guide.tools)}\nUser: {options.request}")
    messages = [{"role": "user", "content": options.request}]
    show("no mask", answer(model, guide, guide.prompt(messages, md.auto()), [], options.max_new_tokens))
    for choice in CHOICES:
        processor = guide.processor(choice, finish_within=options.max_new_tokens)
        show(
            choice, answer(model, guide, guide.prompt(messages, choice), [processor], options.max_new_tokens)
        )


if __name__ == "__main__":
    main()
