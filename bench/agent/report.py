"""Saved results as the tables of docs/agent-benchmarks.md. A summary is named tables, of named rows."""

import json
import platform
import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
RESULTS, PAGE = ROOT / "bench" / "results", ROOT / "docs" / "agent-benchmarks.md"


def filled(page: str, results: Path) -> str:
    """`page` with a table between each `<!-- bench:NAME.PART -->` and the next `<!-- /bench -->`."""

    def section(marker: re.Match[str]) -> str:
        name, part = marker[1].split(".")
        file, text = results / f"agent-{name}.json", "Not measured."
        if file.exists():
            saved = json.loads(file.read_bytes())
            text = _setup(saved["setup"]) if part == "setup" else _by_row(saved["summary"][part], part)
        return f"<!-- bench:{marker[1]} -->\n{text}\n<!-- /bench -->"

    return re.sub(r"<!-- bench:(\S+) -->.*?<!-- /bench -->", section, page, flags=re.DOTALL)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def _setup(setup: dict[str, Any]) -> str:
    return "{model} in float32; {processor}, {threads} thread(s); {versions}.".format(**setup)


def _by_row(rows: dict[str, dict[str, Any]], part: str) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [
        [part.capitalize(), *(column[0].upper() + column[1:] for column in columns)],
        ["---"] * (len(columns) + 1),
        *([name, *(_cell(row.get(column, "")) for column in columns)] for name, row in rows.items()),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "**no**"
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):g}"
    return f"{value:,}" if isinstance(value, int) else value
