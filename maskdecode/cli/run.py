"""`maskdecode run`: one prompt, one masked reply."""

import argparse
import json
import sys
from typing import Any

import maskdecode
from maskdecode.cli.files import load_tools
from maskdecode.cli.terminal import note, paint, progress, safe
from maskdecode.errors import ChoiceError, MaskdecodeError
from maskdecode.spec.choice import Choice, Mode, select
from maskdecode.spec.reply import Reply
from maskdecode.text.prompting import template_format
from maskdecode.tokens.template import ChatTemplate
from maskdecode.tokens.vocabulary import read_vocabulary

LEAST_TEMPERATURE = 1e-6
"""Below this, sampling is greedy in effect, and dividing the logits may overflow."""


def run(options: argparse.Namespace) -> int:
    tools, choice = load_tools(options.tools), _choice(options)
    select(choice, {tool.name: index for index, tool in enumerate(tools)})  # before any download

    with progress("importing torch and transformers"):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer
    device = _device(options.device)
    tokenizer = _load(AutoTokenizer, options.model)
    vocabulary = read_vocabulary(tokenizer)
    # Half precision is slow on most CPUs.
    model = _load(
        AutoModelForCausalLM, options.model, dtype=torch.float32 if device.type == "cpu" else "auto"
    )
    model.to(device)

    config = model.config.get_text_config()
    own_ends = model.generation_config.eos_token_id
    own_ends = [own_ends] if isinstance(own_ends, int) else own_ends or []
    ends = list(dict.fromkeys([*own_ends, *vocabulary.end_ids]))
    with progress("compiling the tools"):
        guide = maskdecode.compile(
            tools,
            tokenizer,
            format=options.format or template_format(ChatTemplate(tokenizer)) or "hermes",
            vocab_size=config.vocab_size,
            eos_token_ids=ends,
            undeclared_keys=options.undeclared_keys,
            strict=options.strict,
        )
        processor = guide.processor(choice)
        messages = [{"role": "system", "content": options.system}] if options.system else []
        ids = guide.prompt([*messages, {"role": "user", "content": options.prompt}], choice)
        processor(torch.tensor([ids], device=device), torch.zeros(1, guide.vocab_size, device=device))
        processor.reset()

    settings: dict[str, Any] = {"do_sample": False, "logits_processor": [processor]}
    if options.temperature >= LEAST_TEMPERATURE:
        settings |= {"do_sample": True, "temperature": options.temperature}
    if options.trace:
        from maskdecode.cli.trace import Trace

        trace = Trace(guide, processor)
        settings |= {"logits_processor": [trace], "streamer": trace}
    inputs = torch.tensor([ids], device=device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=_room(config, len(ids), options.max_new_tokens),
        eos_token_id=ends,
        pad_token_id=ends[0],
        num_beams=1,
        **settings,
    )
    return _show(guide.parse(output[0]))


def _choice(options: argparse.Namespace) -> Choice:
    mode: Mode = options.mode or ("specified" if options.allow else "auto")
    if mode == "specified" and not options.allow:
        raise ChoiceError("--mode specified needs --allow PATTERN. To allow any tool, use --mode required.")
    if mode == "none" and options.allow:
        raise ChoiceError("--mode none calls no tool. Drop --allow, or use --mode auto.")
    if mode == "required" and options.allow:
        mode = "specified"
    return Choice(mode, options.allow, options.exclude, options.max_calls, options.max_thinking)


def _device(name: str) -> Any:
    import torch

    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # "meta" holds no values
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each for some device
        raise MaskdecodeError(f"Cannot use --device {name}: {_first_line(error)} Try --device cpu.") from None


def _load(loader: Any, name: str, **options: Any) -> Any:
    """transformers shows the progress of downloads itself."""
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # a damaged file raises whatever its reader does
        raise MaskdecodeError(
            f"Cannot load the model {name!r}: {_first_line(error)} Give --model the name of a chat model on "
            "the Hugging Face Hub, or its folder."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".: ") + "."


def _room(config: Any, prompt_length: int, wanted: int) -> int:
    window = getattr(config, "max_position_embeddings", None) or sys.maxsize
    if prompt_length >= window:
        raise MaskdecodeError(
            f"The prompt with its tools is {prompt_length:,} tokens long, and the model's context holds "
            f"{window:,}. Use fewer tools, or a model with a longer context."
        )
    return min(wanted, window - prompt_length)


def _show(reply: Reply) -> int:
    """Text, then one line of JSON for each call. Thinking and problems go to stderr."""
    if reply.thinking:
        print(paint(safe(reply.thinking), "dim", sys.stderr), file=sys.stderr)
    if reply.text:
        print(safe(reply.text), flush=True)
    for call in reply.calls:
        print(
            safe(json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)), flush=True
        )
        for error in call.errors:
            note(f"this call of {call.name} is invalid: {error}")
    if reply.truncated:
        note("the reply ran out of tokens. Raise --max-new-tokens, or set --max-calls or --max-thinking.")
    return int(reply.truncated or any(call.errors for call in reply.calls))
