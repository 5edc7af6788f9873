"""Passes and speed with drafts and without, on a large random model that follows recorded calls."""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import maskdecode as md
from bench.agent.bfcl import Question, RightCall, example_of, read_questions
from bench.gpu.options import load_tokenizer, parse, save, setting
from maskdecode.agent import Decoder
from maskdecode.formats.writing import write_calls

QUESTIONS, MAX_NEW_TOKENS = 40, 160
CHOICE = md.required(max_calls=1, max_thinking=0)

EIGHT_BILLION = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}

_STAND_IN = Question(
    "stand-in",
    [{"role": "user", "content": "The weather in Oslo?"}],
    [
        {
            "name": "get_weather",
            "parameters": {"properties": {"city": {"type": "string"}}, "required": ["city"]},
        }
    ],
    [RightCall("get_weather", {"city": ["Oslo"]})],
)


class Follower:
    """A hook that makes each position's favourite the next token of `script`, whatever was fed there."""

    def __init__(self) -> None:
        self.script, self.passes = torch.empty(0), 0

    def __call__(self, module: Any, arguments: Any, output: Any) -> None:
        rows, end = output.logits.shape[1], output[-1].get_seq_length()
        wanted = self.script[end - rows + 1 : end + 1]
        output.logits[0, : len(wanted)].scatter_(1, wanted[:, None], 100.0)
        self.passes += 1


def run(options: argparse.Namespace) -> bool:
    tokenizer, width = load_tokenizer(options)
    model, follower = _random_model(tokenizer, width, options.rehearse), Follower()
    model.register_forward_hook(follower)
    questions = (
        read_questions(options.data / "bfcl", 2 if options.rehearse else QUESTIONS) if options.data else []
    )
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for number, question in enumerate([_STAND_IN, *(questions or [_STAND_IN])]):
        guide = md.compile(question.tools, tokenizer, vocab_size=width)
        prompt, codec = guide.prompt(question.messages), guide.engine.codec
        calls = [(call.name, example_of(call.arguments), "call00000") for call in question.calls[:1]]
        turn = [
            *codec.vocabulary.encode(write_calls(codec.format, calls), codec.tags),
            guide.eos_token_ids[0],
        ]
        if guide.explain(turn, CHOICE):  # the recorded call breaks its own schema
            continue
        follower.script = torch.tensor(prompt + turn + turn[-1:] * 64, device=model.device)
        for name, method in _methods(model, guide, prompt).items():
            follower.passes, start = 0, time.perf_counter()
            is_same = method() == turn
            counts: dict[str, Any] = {"seconds": time.perf_counter() - start, "differs": int(not is_same)}
            if number:  # the first loads the kernels
                totals[name].update(counts, tokens=len(turn), passes=follower.passes)

    rows = {name: _row(total, totals["plain generate"], options.rehearse) for name, total in totals.items()}
    print(*(f"{name}: {row}" for name, row in rows.items()), sep="\n")
    save(options, "drafts", setting(options) | {"methods": rows})
    return not any(total["differs"] for total in totals.values())


def _methods(model: Any, guide: md.Guide, prompt: list[int]) -> dict[str, Callable[[], list[int]]]:
    """Each reads the prompt in its first pass, so the clock covers that too."""

    def generate(**options: Any) -> list[int]:
        options |= {"max_new_tokens": MAX_NEW_TOKENS, "eos_token_id": guide.eos_token_ids, "do_sample": False}
        ids = torch.tensor([prompt], device=model.device)
        sequences = model.generate(ids, logits_processor=[guide.processor(CHOICE)], **options)
        return list(sequences[0, len(prompt) :].tolist())

    return {
        "plain generate": generate,
        "prompt lookup": lambda: generate(prompt_lookup_num_tokens=10),
        "md.speculate": lambda: generate(custom_generate=md.speculate),
        "Decoder": lambda: Decoder(model, guide).generate(prompt, CHOICE, max_new_tokens=MAX_NEW_TOKENS).ids,
    }


def _row(total: Counter[str], plain: Counter[str], is_rehearsal: bool) -> dict[str, Any]:
    speed = {
        "tokens a second": total["tokens"] / total["seconds"],
        "to plain": plain["seconds"] / total["seconds"],
    }
    counts = {"passes a token": total["passes"] / total["tokens"], "other turns": total["differs"]}
    return counts | (dict.fromkeys(speed) if is_rehearsal else speed)


def _random_model(tokenizer: Any, width: int, is_rehearsal: bool) -> LlamaForCausalLM:
    ends = {
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.eos_token_id,
        "bos_token_id": None,
    }
    sizes = TINY if is_rehearsal else EIGHT_BILLION
    config = LlamaConfig(
        vocab_size=width, num_key_value_heads=8, max_position_embeddings=1 << 15, **sizes, **ends
    )
    with torch.device("cpu" if is_rehearsal else "cuda"):
        return LlamaForCausalLM(config).to(torch.float32 if is_rehearsal else torch.bfloat16).eval()


if __name__ == "__main__":
    raise SystemExit(not run(parse()))
