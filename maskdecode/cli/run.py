"""`maskdecode run`: one prompt, one masked reply."""

import argparse
import json
import sys
from typing import Any

import maskdecode
from maskdecode.cli.files import load_answer, load_tools
from maskdecode.cli.terminal import note, paint, progress, safe
from maskdecode.errors import ChoiceError, MaskdecodeError
from maskdecode.spec.choice import Choice, Mode, select
from maskdecode.spec.reply import Reply, Steered
from maskdecode.tokens.vocabulary import read_vocabulary

DEFAULT_PROMPT = "Give one short example."

LEAST_TEMPERATURE = 1e-6
"""Below this, sampling is greedy in effect, and dividing the logits may overflow."""


def run(options: argparse.Namespace) -> int:
    if not options.tools and options.answer is None:
        raise MaskdecodeError("There is nothing to mask. Give --tools FILE, --answer FILE, or both.")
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
            format=options.format,
            vocab_size=config.vocab_size,
            eos_token_ids=ends,
            undeclared_keys=options.undeclared_keys,
            strict=options.strict,
        )
        processor = guide.processor(choice, watch=True)
        messages = [{"role": "system", "content": options.system}] if options.system else []
        prompt = DEFAULT_PROMPT if options.prompt is None else options.prompt
        ids = guide.prompt([*messages, {"role": "user", "content": prompt}], choice)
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
    return _show(processor.replies(output)[0], choice)


def _choice(options: argparse.Namespace) -> Choice:
    answer = None if options.answer is None else load_answer(options.answer)
    mode: Mode = options.mode or ("specified" if options.allow and not answer else "auto")
    if answer and mode in ("required", "specified"):
        raise ChoiceError(f"--mode {mode} demands a call. Drop --answer, or use --mode auto.")
    if mode == "specified" and not options.allow:
        raise ChoiceError("--mode specified needs --allow PATTERN. To allow any tool, use --mode required.")
    if mode == "none" and options.allow:
        raise ChoiceError("--mode none calls no tool. Drop --allow, or use --mode auto.")
    if mode == "required" and options.allow:
        mode = "specified"
    # With no task of the user's, nothing tells the model when it has made enough calls.
    max_calls = options.max_calls or (1 if options.prompt is None else None)
    return Choice(mode, options.allow, options.exclude, max_calls, options.max_thinking, answer=answer)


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


def _show(reply: Reply, choice: Choice) -> int:
    """Text or the answer, then one line of JSON for each call. Thinking and problems go to stderr."""
    if reply.thinking:
        print(paint(safe(reply.thinking), "dim", sys.stderr), file=sys.stderr)
    if choice.answer and not reply.calls and not reply.errors:
        _print_json(reply.value)
    elif reply.text:
        print(safe(reply.text), flush=True)
    for call in reply.calls:
        _print_json({"name": call.name, "arguments": call.arguments})
        _note_faults(f"this call of {call.name}", call.errors, call.steered)
    _note_faults("the reply", [] if reply.truncated else reply.errors, reply.steered)
    if reply.truncated:
        note("the reply ran out of tokens. Raise --max-new-tokens, or set --max-calls or --max-thinking.")
    return int(bool(reply.truncated or reply.errors or any(call.errors for call in reply.calls)))


def _print_json(value: Any) -> None:
    print(safe(json.dumps(value, ensure_ascii=False)), flush=True)


def _note_faults(subject: str, errors: list[str], steered: list[Steered]) -> None:
    for error in errors:
        note(f"{subject} is invalid: {error}")
    for entry in steered:
        note(f"{subject} was steered: {entry}.")
