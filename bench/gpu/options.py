"""The command line, which each part reads again in its own process."""

import argparse
import json
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from bench.cpu.workloads import SIZES

ROOT = Path(__file__).parents[2]
PARTS = ("job", "tests", "timings", "drafts", "sanitizer")
QWEN_WIDTH = 151_936


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu", description="Test and time the CUDA kernels.")
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all, in this order)")
    add("--out", type=Path, metavar="DIR", help="for the results (default: bench/results/gpu-<card>)")
    add("--data", type=Path, metavar="DIR", help="holds tokenizers/, bfcl/ and mcp/ (default: seeded tools)")
    add("--tokenizer", metavar="NAME", help="a local byte-level BPE (default: DIR/tokenizers/qwen3)")
    add("--tools", choices=list(SIZES), default="tools-100", help="the timed catalog (default: %(default)s)")
    add("--rehearse", action="store_true", help="run the same code on small CPU batches, and give no figures")
    options = parser.parse_intermixed_args(argv)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"{unknown[0]!r} is not one of the parts: {', '.join(PARTS)}")
    if options.data and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder")
    if options.data and not options.tokenizer:
        options.tokenizer = str(options.data / "tokenizers" / "qwen3")
    if not (options.tokenizer or options.rehearse):
        parser.error("name a tokenizer with --tokenizer, or a folder of data with --data")
    return options


def load_tokenizer(options: argparse.Namespace) -> tuple[Any, int]:
    """And the width of the logits. A rehearsal that names none takes the tests' tiny one."""
    from transformers import AutoTokenizer

    if not options.tokenizer:
        from tests.support.tiny import build_tiny_tokenizer

        tokenizer = build_tiny_tokenizer()
        return tokenizer, len(tokenizer)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.tokenizer, local_files_only=True)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{options.tokenizer} holds no tokenizer: {error}") from None
    return tokenizer, max(QWEN_WIDTH, len(tokenizer))


def setting(options: argparse.Namespace) -> dict[str, Any]:
    """What every file of results begins with."""
    import torch

    wanted = ("cuda-bindings", "numba", "numpy", "torch", "transformers", "xgrammar")
    versions = {found.name: found.version for name in wanted for found in distributions(name=name)}
    return {
        "card": "none: a rehearsal on the CPU" if options.rehearse else torch.cuda.get_device_name(),
        "tokenizer": Path(options.tokenizer or "tiny").name,
        "versions": {"Python": platform.python_version()} | versions,
    }


def save(options: argparse.Namespace, name: str, results: dict[str, Any]) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", "utf-8")
