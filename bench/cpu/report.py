"""Results as Markdown tables, and their place in the docs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.cpu.summary import MEASURES
from bench.cpu.workloads import HARD_STATES, USED_ONCE

Results = dict[str, Any]

OURS, HEADLINE = "maskdecode", "tools-100"
WORKLOADS = {
    "tools-100": "100 tools",
    "tools-10": "10 tools",
    "tools-500": "500 tools",
    "mcp": "MCP catalogs",
    "mcp-singly": "MCP tools",
    "open-singly": "Open objects",
    "generated-singly": "Generated",
    "bounded-strings": "Bounded strings",
    "patterns": "Patterns",
    "free-json": "Free-form JSON",
    "free-text": "Free text",
    "enum-10000": "Enum of 10,000",
}
TABLES = {"catalogs": ("tools-10", "tools-500", "mcp"), "used-once": USED_ONCE, "hard-states": HARD_STATES}
"""The workloads that share a table, which has the best peer alone."""

PAIRS = {
    ("batch-step", "batch-fill"): "`batch.step` on 256 rows, against filling that tensor",
    ("many-catalogs", "one-catalog"): "256 rows with 64 different catalogs, against one",
    ("beside-copy-1", "copy-1"): "Processor call, against copying the scores: batch 1",
    ("beside-copy-32", "copy-32"): "The same at batch 32",
    ("prompt-long", "prompt-short"): "Processor call after 100,000 tokens of prompt, against 1,000",
    ("output-long", "output-short"): "The same after 100,000 tokens of output",
    ("counted", "bounded"): "A token under `^.{1,2000}$`, against `maxLength`, first pass",
    ("values-10000", "values-1000"): "10,000 new values to the mask at that argument, against 1,000",
}
SINGLES = {
    "kernel-compile": "Compiling the kernels",
    "kernel-load": "Loading the built kernels",
    "tokens-memory": "Memory growth over the second half of 1,000,000 random tokens",
    "choices-memory": "The same for 100,000 new subsets",
    "values-memory": "The same for 100,000 turns with new values",
}
COUNTS = {"thread-differences": "Masks that differ when eight threads share a guide"}


def sections(results: Results) -> dict[str, str]:
    """The Markdown of each part of the report that has figures, by the name of its markers in the docs."""
    found = {
        "machine": _machine(results),
        HEADLINE: _beside_every_peer(results, HEADLINE),
        **{name: _beside_the_best_peer(results, names) for name, names in TABLES.items()},
        "alone": _alone(results["alone"]) if "alone" in results else "",
    }
    return {name: text for name, text in found.items() if text}


def rewrite(page: Path, results: Results) -> None:
    """Replaces what stands between each `<!-- bench:NAME -->` and the next `<!-- /bench -->`."""
    parts = sections(results)

    def section(marker: re.Match[str]) -> str:
        return f"<!-- bench:{marker[1]} -->\n{parts.get(marker[1], 'Not measured.')}\n<!-- /bench -->"

    text = re.sub(
        r"<!-- bench:(\S+) -->.*?<!-- /bench -->", section, page.read_text("utf-8"), flags=re.DOTALL
    )
    page.write_text(text, "utf-8")


def amount(measure: str, figure: float | str) -> str:
    if isinstance(figure, str):
        return figure
    return _megabytes(figure) if "memory" in measure else _duration(figure)


def best_peer(figures: dict[str, float | str]) -> tuple[float, str] | None:
    peers = [
        (figure, name) for name, figure in figures.items() if name != OURS and not isinstance(figure, str)
    ]
    return min(peers, default=None)


def _beside_every_peer(results: Results, name: str) -> str:
    if not (workload := results["workloads"].get(name)):
        return ""
    engines, rows = results["engines"], []
    for measure, figures in workload["figures"].items():
        cells = {engine: amount(measure, figures.get(engine, "–")) for engine in engines}
        if ratio := _ratio(figures):
            winner = min(
                (engine for engine in figures if isinstance(figures[engine], float)), key=figures.get
            )
            cells[winner] = f"**{cells[winner]}**"
        rows.append([MEASURES[measure].label, *cells.values(), ratio])
    return _paragraphs(_table(["Measure", *engines, "To best peer"], rows), _left_out(name, workload))


def _beside_the_best_peer(results: Results, names: Sequence[str]) -> str:
    workloads = {name: results["workloads"][name] for name in names if name in results["workloads"]}
    rows = []
    for name, workload in workloads.items():
        for place, (measure, figures) in enumerate(workload["figures"].items()):
            best = best_peer(figures)
            peer = f"{amount(measure, best[0])}, {best[1]}" if best else "–"
            ours = amount(measure, figures.get(OURS, "–"))
            rows.append(
                ["" if place else WORKLOADS[name], MEASURES[measure].label, ours, peer, _ratio(figures)]
            )
    table = _table(["Workload", "Measure", OURS, "Best peer", "Ratio"], rows)
    return _paragraphs(table, *(_left_out(name, workload) for name, workload in workloads.items()))


def _ratio(figures: dict[str, float | str]) -> str:
    best, ours = best_peer(figures), figures.get(OURS)
    return f"{_digits(ours / best[0])}×" if best and best[0] > 0 and isinstance(ours, float) else ""


def _left_out(name: str, workload: Results) -> str:
    compared, calls = workload["compared"], workload["calls"]
    if compared == calls:
        return ""
    fewer = ", ".join(f"{engine} {count}" for engine, count in workload["accepted"].items() if count < calls)
    return f"{WORKLOADS[name]}: compared on {compared} of {calls} valid calls. Accepting fewer: {fewer}."


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _alone(alone: Results) -> str:
    figures, rows = alone["figures"], []
    for (key, base), label in PAIRS.items():
        if key in figures:
            ratio = _digits(figures[key] / figures[base])
            rows.append([label, f"{_duration(figures[key])} against {_duration(figures[base])}, {ratio}×"])
    rows += [[label, amount(key, figures[key])] for key, label in SINGLES.items() if key in figures]
    rows += [[label, f"{figures[key]:.0f}"] for key, label in COUNTS.items() if key in figures]
    return _table(["Measure", OURS], rows)


def _machine(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"{results['machine']}. Tokenizer `{results['tokenizer']}` at width {results['width']:,}; "
        f"{results['tools']}.\n{versions}."
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _digits(number: float) -> str:
    return f"{float(f'{number:.3g}' if number >= 1 else f'{number:.2g}'):g}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{_digits(seconds * scale)} {unit}"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:z.1f} MB"
