"""The command line of the CPU benchmark."""

import argparse
import gc
import importlib
import json
import os
import platform
import sys
import time
from importlib.metadata import version
from pathlib import Path

from bench.cpu import jobs, report, summary, workloads
from bench.cpu.engines import ENGINES
from bench.cpu.report import HEADLINE, OURS, WORKLOADS, Results
from bench.cpu.workloads import HARD_STATES, USED_ONCE, Tokenizer
from maskdecode_kernels.build import binaries

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "bench" / "results" / "cpu.json", ROOT / "docs" / "benchmarks.md"
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

IN_CATALOGS = ("first", "compile", "subset")
COMPARED = (
    *IN_CATALOGS,
    "warm",
    "changed",
    "values",
    "answer",
    "processor",
    "memory",
    "vocabulary",
    "install",
)
MEASURES_OF = {
    HEADLINE: COMPARED,
    **dict.fromkeys(HARD_STATES + USED_ONCE, ("first", "compile")),
}
ALONE = ("batch", "catalogs", "counted", "length", "listing", "startup", "soak", "threads")
LARGER = {"tools-10": ("tools-100", "tools-500", "mcp"), "tools-100": ("tools-500", "mcp", *USED_ONCE)}


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    partial = options.engines or options.workloads or options.measures
    out = options.out or (None if partial else RESULTS)
    if options.data and not (options.data / "bfcl" / "catalog-500.json").is_file():
        parser.error(f"{options.data} holds no bfcl/catalog-500.json; leave --data out to use seeded tools")
    if options.docs and out != RESULTS:
        parser.error("--docs takes a full run: leave out --engines, --workloads, --measures and --out")
    if options.saved and not (out and out.is_file()):
        parser.error(f"--saved finds no results at {out}; run the benchmark first, or name a file with --out")

    if options.saved:
        results = json.loads(out.read_bytes())
    else:
        try:
            tokenizer, name = _load_tokenizer(options)
            _import_engines(options.engines or list(ENGINES))
        except (OSError, ValueError) as error:
            parser.error(str(error))
        except ImportError as error:
            parser.error(f"{error}. Install the peers with: pip install -e '.[bench]'")
        results = measure(options, tokenizer) | {"tokenizer": name}

    for section, text in report.sections(results).items():
        print(f"\n## {WORKLOADS.get(section, section.replace('-', ' ').capitalize())}\n\n{text}")
    if out:
        from bench.cpu.plot import draw

        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(results, separators=(",", ":")) + "\n")
        draw(results, out.with_suffix(".svg"))
        print(f"\nWrote {out} and {out.with_suffix('.svg')}", file=sys.stderr)
    if options.docs:
        report.rewrite(PAGE, results)
    faults = [
        note[1:] for found in results["workloads"].values() for note in found["notes"] if note[0] == OURS
    ]
    for fault in (faults := faults + results.get("alone", {}).get("notes", [])):
        print(f"{OURS} failed: {fault}", file=sys.stderr)
    return int(bool(faults))


def measure(options: argparse.Namespace, tokenizer: Tokenizer) -> Results:
    engines = list(dict.fromkeys(options.engines or ENGINES))
    measures = frozenset(options.measures or COMPARED + ALONE)
    # Models pad their logits: Qwen3's 151,669 tokens have 151,936.
    width = options.width or (151_936 if len(tokenizer) == 151_669 else len(tokenizer))
    results = _setting(engines) | {"width": width, "engines": engines, "workloads": {}}
    results["tools"] = "tools and calls from BFCL" if options.data else "seeded tools and calls"
    if OURS in engines and measures & {"install", "startup"}:
        binaries.build_in_place()  # as an install does: the source may have been edited since

    def run(
        engine: str, label: str, suite: str, catalogs: list[workloads.Catalog], steps: frozenset[str]
    ) -> jobs.Outcome:
        gc.freeze()  # so that no collection in the new process copies this one's pages
        print(f"{label}: {engine} ...", end="", file=sys.stderr, flush=True)
        start = time.perf_counter()
        outcome = jobs.run(jobs.Job(engine, suite, catalogs, steps, tokenizer, width, options.cap))
        print(f" {time.perf_counter() - start:.1f} s", file=sys.stderr)
        return outcome

    hopeless: set[tuple[str, str]] = set()
    for name in sorted(options.workloads or WORKLOADS, key=lambda name: name != "tools-10"):
        shown = measures & set(MEASURES_OF.get(name, IN_CATALOGS))
        catalogs = workloads.catalogs(name, tokenizer, options.data) if shown else []
        if not catalogs:
            continue
        runs = {
            engine: [
                jobs.Outcome(failures={name: {"compile": "not tried after a smaller catalog passed the cap"}})
            ]
            for engine in engines
            if (engine, name) in hopeless
        }
        for repeat in range(options.repeat):
            for engine in engines:
                if engine not in runs or (repeat and runs[engine][0].values.get("compile")):
                    runs.setdefault(engine, []).append(run(engine, name, "compared.py", catalogs, shown))
        for engine in engines:
            if runs[engine][0].capped and "compile" not in runs[engine][0].values:
                hopeless |= {(engine, larger) for larger in LARGER.get(name, ())}
        found = summary.summarise(catalogs, {engine: runs[engine] for engine in engines}, name in USED_ONCE)
        found["figures"] = {
            key: row for key, row in found["figures"].items() if summary.MEASURES[key].step in shown
        }
        results["workloads"][name] = found

    if OURS in engines and (own := measures & {*ALONE, "processor"}):
        catalogs = workloads.catalogs(HEADLINE, tokenizer, options.data)
        results["alone"] = summary.own_figures(run(OURS, "alone", "alone.py", catalogs, own))
    return results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench", description="Compare maskdecode with its peers on one CPU thread."
    )
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="holds bfcl/catalog-500.json and mcp/ (default: seeded tools)",
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help=f"a byte-level BPE (default: DIR/tokenizers/qwen3, or {DEFAULT_TOKENIZER})",
    )
    add("--width", type=int, help="logits per row (default: the tokenizer's size; 151,936 for Qwen3)")
    for flag, names in (("engines", ENGINES), ("workloads", WORKLOADS), ("measures", COMPARED + ALONE)):
        add(
            f"-{flag[0]}",
            f"--{flag}",
            nargs="+",
            choices=list(names),
            metavar="NAME",
            help=f"only these of: {', '.join(names)}",
        )
    add(
        "--repeat",
        type=int,
        choices=range(1, 10),
        default=3,
        metavar="N",
        help="processes per engine and workload (default: 3)",
    )
    add(
        "--cap", type=float, default=15, metavar="SECONDS", help="for one compile or first pass (default: 15)"
    )
    add(
        "--out",
        type=Path,
        metavar="FILE",
        help="the results; the plot goes beside it (default: bench/results/cpu.json after a full run)",
    )
    add("--docs", action="store_true", help="rewrite the tables in docs/benchmarks.md")
    add("--saved", action="store_true", help="measure nothing; report the saved results")
    return parser


def _load_tokenizer(options: argparse.Namespace) -> tuple[Tokenizer, str]:
    from transformers import AutoTokenizer

    name = options.tokenizer or (
        str(options.data / "tokenizers" / "qwen3") if options.data else DEFAULT_TOKENIZER
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    if tokenizer.tokenize("a b") != ["a", "Ġb"] or not tokenizer.chat_template:
        raise ValueError(
            f"{name} is no byte-level BPE with a chat template; try --tokenizer {DEFAULT_TOKENIZER}"
        )
    return tokenizer, Path(name).name


def _import_engines(engines: list[str]) -> None:
    for engine in engines:
        for module in ENGINES[engine].modules:
            importlib.import_module(module)


def _setting(engines: list[str]) -> Results:
    from cpuinfo import get_cpu_info

    packages = [engine.removesuffix("-dynamic") for engine in engines] + ["numba", "torch", "transformers"]
    return {
        "machine": f"{get_cpu_info()['brand_raw']}, {os.cpu_count()} cores, {platform.system()}",
        "versions": {"Python": platform.python_version()} | {name: version(name) for name in packages},
    }
