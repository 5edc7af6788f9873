"""Runs each part in a process of its own, so that a fault on the device spoils no later part."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from bench.gpu.options import PARTS, ROOT, parse, save

PART_SECONDS = 450  # which leaves a part's start and end within eight minutes
OUT_OF_TIME = 124  # the status of `timeout`

ON_GPU = "gpu and not simulator"
# A graph cannot be captured without torch's caching allocator. The others take too long.
SANITIZED = f"{ON_GPU} and not (captured or host_wait or random_walks or table_of_cases or generate)"
SANITIZER = [
    "compute-sanitizer",
    "--error-exitcode=1",
    "--report-api-errors=no",
    "--kernel-name=kns=maskdecode",
]


def main(argv: list[str]) -> int:
    options = parse(argv)
    options.out = (options.out or _default_folder(options)).resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    summary = options.out / "summary.json"
    outcomes = json.loads(summary.read_bytes()) if summary.exists() else {}  # of parts that were run alone
    parts = [part for part in PARTS if part in (options.parts or PARTS)]
    if not options.rehearse:
        _card()
    for part in parts:
        print(f"\n== {part}{', rehearsed on the CPU' if options.rehearse else ''}", flush=True)
        outcomes[part] = _run(_commands(part, argv, options), options.out / f"{part}.log", options)
        save(options, "summary", outcomes)
    print("", *(f"{part}: {outcomes[part]}" for part in parts), f"The results are in {options.out}", sep="\n")
    return int(any(outcomes[part] not in ("passed", "rehearsed") for part in parts))


def _card() -> str:
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU here. To try this command without one, add --rehearse.")
    return torch.cuda.get_device_name()


def _default_folder(options: argparse.Namespace) -> Path:
    if options.rehearse:
        return Path(tempfile.mkdtemp(prefix="maskdecode-rehearsal-"))
    return ROOT / "bench" / "results" / re.sub(r"\W+", "-", "gpu " + _card().lower().removeprefix("nvidia "))


def _commands(part: str, argv: list[str], options: argparse.Namespace) -> list[list[str]]:
    if part in ("job", "timings", "drafts"):
        return [[sys.executable, "-m", f"bench.gpu.{part}", *argv, "--out", str(options.out)]]
    files = map(str, sorted(ROOT.glob("tests/**/test_cuda*.py")))
    chosen = ON_GPU if part == "tests" else SANITIZED
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", *files, "-k", chosen]
    if options.rehearse:
        return [[*pytest, "--collect-only", "-qq"]]
    if part == "tests":
        workers = ["-n", "auto", "--maxprocesses", "8"] if find_spec("xdist") else []
        return [[*pytest, "-v", "--durations=5", *workers]]
    # In the allocator's large blocks, an access past a tensor's end would pass for a valid one.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *SANITIZER]
    return [[*sanitizer, f"--tool={tool}", *pytest, "-v"] for tool in ("memcheck", "racecheck")]


def _run(commands: list[list[str]], log_path: Path, options: argparse.Namespace) -> str:
    """They share a part's time. Each line that they print is shown and logged at once."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": search_path}
    if options.data:
        environment["MASKDECODE_DATA"] = str(options.data.resolve())
    limited = ["timeout", "--kill-after=5", str(PART_SECONDS / len(commands))]
    statuses = set()
    with log_path.open("w", encoding="utf-8", buffering=1) as log:
        for command in commands:
            pipe = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            with subprocess.Popen([*limited, *command], env=environment, errors="replace", **pipe) as process:
                for line in process.stdout:
                    log.write(line)
                    print(line, end="", flush=True)
            statuses.add(process.returncode)
    if statuses == {0}:
        return "rehearsed" if options.rehearse else "passed"
    return "out of time" if statuses <= {0, OUT_OF_TIME} else "failed"
