"""What the agent benchmarks share: options, the model, and where results go."""

import argparse
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.agent.report import PAGE, RESULTS, filled, processor_name

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
OURS, OTHER = "#1f6fb2", "#c8682b"

_VERSIONED = ("torch", "transformers", "xgrammar", "llguidance")


def options(description: str | None, *, bfcl: bool = False, model: str = SMOL) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if bfcl:
        parser.add_argument(
            "bfcl", type=Path, help="a folder with BFCL's sets as .jsonl, and possible_answer/"
        )
    parser.add_argument("--model", default=model)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    return parser


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    torch.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    return model, AutoTokenizer.from_pretrained(args.model)


def save(args: argparse.Namespace, name: str, results: dict[str, Any], figure: Figure | None = None) -> None:
    """Write `name`.json and its plot, and print the summary. In the default folder, update the docs too."""
    setup = {
        "model": args.model,
        "threads": args.threads,
        "processor": processor_name(),
        "versions": ", ".join(f"{name} {version(name)}" for name in _VERSIONED),
    }
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{name}.json").write_text(json.dumps({"setup": setup, **results}, indent=1) + "\n")
    if figure:
        figure.savefig(args.out / f"{name}.png", dpi=110)
    if args.out == RESULTS:
        PAGE.write_text(filled(PAGE.read_text("utf-8"), RESULTS), "utf-8")
    print(json.dumps(results["summary"], indent=1))
