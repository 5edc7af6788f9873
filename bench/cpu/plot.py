"""The picture of the comparison: a panel for each of the main measures, a bar for each engine."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.cpu.report import HEADLINE, OURS, WORKLOADS, Results, amount
from bench.cpu.summary import MEASURES
from bench.cpu.workloads import USED_ONCE

OUR_COLOUR, PEER_COLOUR, COLUMNS = "#1f6feb", "#9aa4af", 3
PANELS = [
    *((HEADLINE, measure) for measure in ("warm", "first", "processor-1", "compile", "changed", "install")),
    *((HEADLINE, measure) for measure in ("subset", "values", "answer-plain")),
    *((workload, measure) for workload in USED_ONCE for measure in ("compile-median", "token", "request")),
]


def draw(results: Results, path: Path) -> None:
    panels = [
        (workload, measure, figures)
        for workload, measure in PANELS
        if (figures := results["workloads"].get(workload, {}).get("figures", {}).get(measure))
    ]
    rows = max(1, -(-len(panels) // COLUMNS))
    picture = Figure(figsize=(4 * COLUMNS, 1.8 * rows + 0.3), layout="constrained")
    picture.suptitle("One CPU thread; shorter is better; logarithmic scales", fontsize=11)
    for number, (workload, measure, figures) in enumerate(panels, 1):
        axes = picture.add_subplot(rows, COLUMNS, number)
        measured = [figure for figure in figures.values() if isinstance(figure, float)] or [1]
        left = min(measured) / 3
        for place, (engine, figure) in enumerate(figures.items()):
            end = left if isinstance(figure, str) else max(figure, left)
            axes.barh(place, end - left, left=left, color=OUR_COLOUR if engine == OURS else PEER_COLOUR)
            axes.text(end, place, " " + amount(measure, figure), va="center", fontsize=8)
        axes.set_xscale("log")
        axes.set_xlim(left, max(measured) * (max(measured) / left) ** 0.3)
        axes.set_yticks(range(len(figures)), list(figures), fontsize=8)
        axes.set_ylim(len(figures) - 0.5, -0.5)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_title(f"{WORKLOADS[workload]}: {MEASURES[measure].label}", fontsize=9, loc="left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bench"}):  # small, and stable in git
        picture.savefig(path, metadata={"Date": None}, bbox_inches="tight")
