"""The command line of the GPU checks and benchmark."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from bench.cpu.workloads import SIZES
from bench.gpu.baselines import best_baseline
from bench.gpu.measures import DRAWS, Rig
from bench.gpu.workload import KINDS, Workload

ROOT = Path(__file__).parents[2]
WIDTH = 151_936
TESTS = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "--durations=5",
    *map(str, sorted(ROOT.glob("tests/*/test_cuda*.py"))),
]
ON_GPU = "gpu and not simulator"
SANITIZED = f"{ON_GPU} and not (host_wait or random_walks or table_of_cases or generate)"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description="Test and time the CUDA kernels.")
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="holds tokenizers/qwen3 and bfcl/ (default: seeded tools)")
    add("--tokenizer", metavar="NAME", help="a local byte-level BPE (default: DIR/tokenizers/qwen3)")
    add("--tools", choices=list(SIZES), default="tools-100", help="the catalog (default: %(default)s)")
    add("--sanitize", action="store_true", help="also run the tests under compute-sanitizer")
    add("--out", type=Path, metavar="FILE", help="(default: bench/results/gpu-<card>.json)")
    options = parser.parse_args(argv)
    if not (options.data or options.tokenizer):
        parser.error("name a tokenizer with --tokenizer, or a folder of data with --data")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU here")
    name = options.tokenizer or str(options.data / "tokenizers" / "qwen3")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
    except (OSError, ValueError) as error:
        parser.error(f"{name} holds no tokenizer: {error}")

    card = torch.cuda.get_device_name()
    results: dict[str, Any] = {
        "card": card,
        "tokenizer": Path(name).name,
        "width": max(WIDTH, len(tokenizer)),
    }
    results["tools"] = f"{SIZES[options.tools]} {'from BFCL' if options.data else 'seeded'}"
    results |= measure(tokenizer, results["width"], options)
    packages = ["torch", "numba", "numba-cuda"] + ["xgrammar"] * (results["baseline"] == "xgrammar")
    results["versions"] = {"Python": platform.python_version()} | {name: version(name) for name in packages}
    workers = ["-n", "auto", "--maxprocesses", "12"] if find_spec("xdist") else []
    results["checks"] = {"tests": _run([*TESTS, *workers, "-k", ON_GPU], options.data)}
    for tool in ("memcheck", "racecheck") * options.sanitize:
        sanitizer = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=maskdecode",
        ]
        results["checks"][tool] = _run([*sanitizer, *TESTS, "-k", SANITIZED], options.data)

    slug = re.sub(r"\W+", "-", card.lower().removeprefix("nvidia "))
    out = options.out or ROOT / "bench" / "results" / f"gpu-{slug}.json"
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {out}")
    return int(not all(check["passed"] for check in results["checks"].values()))


def measure(tokenizer: Any, width: int, options: argparse.Namespace) -> dict[str, Any]:
    workload = Workload(tokenizer, width, options.tools, options.data)
    baseline = best_baseline(workload, tokenizer)
    times: dict[str, Any] = {}
    for dtype in ("float32", "bfloat16"):
        for rows in DRAWS:
            rig = Rig(workload, baseline, rows, getattr(torch, dtype))
            found = {kind: rig.in_state(kind) for kind in KINDS} | {"decoding": rig.decoding()}
            times.setdefault(dtype, {})[rows] = found
            _show(f"{dtype}, batch {rows}", found)
    return {"baseline": baseline.name, "microseconds": times}


def _show(title: str, found: dict[str, dict[str, float]]) -> None:
    print(f"\n{title:34}" + "".join(f"{kind:>14}" for kind in KINDS))
    for name in found[KINDS[0]]:
        print(f"{name:34}" + "".join(f"{found[kind][name]:14.1f}" for kind in KINDS))
    print("decoding:", ", ".join(f"{name} {time}" for name, time in found["decoding"].items()), flush=True)


def _run(command: list[str], data: Path | None) -> dict[str, Any]:
    environment = (
        os.environ | {"HF_HUB_OFFLINE": "1"} | ({"MASKDECODE_DATA": str(data.resolve())} if data else {})
    )
    done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    summary = re.findall(r"^(?:\d+ (?:passed|failed).*|=+ \w+ SUMMARY.*)", done.stdout, re.MULTILINE)
    return {"passed": done.returncode == 0, "summary": [line.strip("= ") for line in summary]}
