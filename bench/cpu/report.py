"""Results as Markdown tables, and their place in the docs."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from bench.cpu.workloads import HARD_STATES

Results = dict[str, Any]

OURS, HEADLINE = "maskdecode", "tools-100"
WORKLOADS = {
    "tools-100": "100 tools",
    "tools-10": "10 tools",
    "tools-500": "500 tools",
    "mcp": "MCP catalogs",
    "bounded-strings": "Bounded strings",
    "patterns": "Patterns",
    "free-json": "Free-form JSON",
    "free-text": "Free text",
    "enum-10000": "Enum of 10,000",
}
MEASURES = {
    "warm": "`fill` + `accept`, warm",
    "warm-p99": "`fill` + `accept`, warm, p99",
    "first": "`fill` + `accept`, first pass",
    "compile": "New catalog to first mask",
    "subset": "New subset to first mask",
    "processor-1": "Processor call, batch 1",
    "processor-32": "Processor call, batch 32",
    "vocabulary": "Preparing the vocabulary",
    "install": "Fresh install: loaded tokenizer to first mask",
    "memory": "Memory for the catalog",
    "vocabulary-memory": "Memory for the vocabulary",
}
TARGETS = {  # the most that ours may be, as a multiple of the best peer's
    (HEADLINE, "warm"): 0.5,
    (HEADLINE, "warm-p99"): 1,
    (HEADLINE, "first"): 1,
    (HEADLINE, "compile"): 1,
    (HEADLINE, "subset"): 0.01,
    (HEADLINE, "processor-1"): 0.15,
    (HEADLINE, "processor-32"): 0.15,
    (HEADLINE, "vocabulary"): 1,
    (HEADLINE, "install"): 1,
    ("tools-500", "memory"): 0.25,
    **{(state, "warm"): 1 for state in HARD_STATES},
}
BATCH_TARGET, LENGTH_TARGET, FLAT_BYTES = 1.3, 1.2, 1e6


def sections(results: Results) -> dict[str, str]:
    """The Markdown of each part of the report that has figures, by the name of its markers in the docs."""
    found = {
        "machine": _machine(results),
        **{name: _comparison(results, [name]) for name in WORKLOADS if name not in HARD_STATES},
        "hard-states": _comparison(results, HARD_STATES),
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


def _comparison(results: Results, names: Iterable[str]) -> str:
    workloads = {name: results["workloads"][name] for name in names if name in results["workloads"]}
    engines, rows, notes = results["engines"], [], []
    for name, workload in workloads.items():
        prefix = f"{WORKLOADS[name]}: " if name in HARD_STATES else ""
        for measure, figures in workload["figures"].items():
            best = best_peer(figures)
            cells = [amount(measure, figures.get(engine, "–")) for engine in engines]
            ours, target, verdict = figures.get(OURS), TARGETS.get((name, measure)), ["", ""]
            if best and best[0] > 0 and isinstance(ours, float):
                winner = engines.index(OURS if ours <= best[0] else best[1])
                cells[winner] = f"**{cells[winner]}**"
                ratio = ours / best[0]
                verdict[0] = f"{_digits(ratio)}×" + (f" ({best[1]} wins)" if ratio > 1 else "")
                verdict[1] = _verdict(f"≤ {target}×", ratio <= target) if target else ""
            rows.append([prefix + MEASURES[measure], *cells, *verdict])
        if workload["compared"] < workload["calls"]:
            notes.append(f"- {prefix}Compared on {workload['compared']} of {workload['calls']} calls.")
        notes += [f"- {prefix}{note}" for note in _notes(name, workload["notes"])]
    table = _table(["Measure", *engines, "To best peer", "Target"], rows)
    return "\n\n".join(filter(None, [table, "\n".join(notes)]))


def _notes(workload: str, notes: list[list[str]]) -> list[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for engine, catalog, text in notes:
        places.setdefault((engine, text.replace("`", "'")), []).append(catalog)
    lines = []
    for (engine, text), catalogs in places.items():
        where = ", ".join(catalogs) if len(catalogs) <= 4 else f"{len(catalogs)} catalogs"
        lines.append(f"{engine}{'' if where in ('', workload) else f' on {where}'}: `{text}`")
    return lines


def _alone(alone: Results) -> str:
    figures, rows = alone["figures"], []

    def single(label: str, key: str, show: Callable[[float], str], target: str = "", met: Any = None) -> None:
        if key in figures:
            rows.append([label, show(figures[key]), _verdict(target, met(figures[key])) if target else ""])

    def pair(label: str, key: str, base: str, target: float) -> None:
        if key in figures:
            ratio = figures[key] / figures[base]
            shown = f"{_duration(figures[key])} against {_duration(figures[base])}, {_digits(ratio)}×"
            rows.append([label, shown, _verdict(f"≤ {target}×", ratio <= target)])

    pair("`batch.step` on 256 rows, against filling that tensor", "batch-step", "batch-fill", BATCH_TARGET)
    for part in ("prompt", "output"):
        label = f"Processor call after 100,000 tokens of {part}, against 1,000"
        pair(label, f"{part}-long", f"{part}-short", LENGTH_TARGET)
    for batch in (1, 32):
        single(f"Copying the scores, batch {batch}", f"copy-{batch}", _duration)
    single("Compiling the kernels", "kernel-compile", _duration, "< 30 s", lambda seconds: seconds < 30)
    single("Loading the kernels from disk", "kernel-load", _duration, "< 1 s", lambda seconds: seconds < 1)
    for work, half in (("tokens", "500,000 tokens"), ("choices", "50,000 choices")):
        single(f"Memory growth over the first {half}", f"{work}-first-half", _megabytes)
        label = f"Memory growth over the next {half}"
        single(label, f"{work}-second-half", _megabytes, "< 1 MB", lambda size: size < FLAT_BYTES)
    whole = "{:.0f}".format
    single(
        "Masks that differ when eight threads share a guide",
        "thread-differences",
        whole,
        "0",
        lambda n: not n,
    )
    single("Logits per vector instruction in the apply loop", "apply-lanes", whole, "> 1", lambda n: n > 1)
    notes = "\n".join(f"- `{note}`" for note in alone["notes"])
    return "\n\n".join(filter(None, [_table(["Measure", OURS, "Target"], rows), notes]))


def _machine(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"{results['machine']}. Tokenizer `{results['tokenizer']}` at width {results['width']:,}; "
        f"{results['tools']}.\n{versions}."
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _digits(number: float) -> str:
    return f"{float(f'{number:.3g}' if number >= 1 else f'{number:.2g}'):g}"


def _duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{_digits(seconds * scale)} {unit}"


def _megabytes(size: float) -> str:
    return f"{size / 1e6:.1f} MB"
