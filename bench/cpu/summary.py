"""From the samples of all engines to figures, each taken over the calls that all of them accept."""

from statistics import mean, median
from typing import Any

import numpy as np

from bench.cpu.jobs import Outcome
from bench.cpu.workloads import Catalog

Figures = dict[str, dict[str, float | str]]  # by measure, then by engine; text says why there is no number

STEP_OF = {
    "warm": "warm",
    "warm-p99": "warm",
    "first": "first",
    "compile": "compile",
    "subset": "subset",
    "processor-1": "processor",
    "processor-32": "processor",
    "vocabulary": "vocabulary",
    "install": "install",
    "memory": "memory",
    "vocabulary-memory": "vocabulary",
}


def summarise(catalogs: list[Catalog], runs: dict[str, list[Outcome]]) -> dict[str, Any]:
    """`runs` holds each engine's processes; a figure is the median over them."""
    everything = {(catalog.name, i) for catalog in catalogs for i in range(len(catalog.turns))}
    accepted = {engine: _accepted(outcomes[0]) for engine, outcomes in runs.items()}
    # An engine that gets through less than half of a workload would leave too little to compare on.
    compared = [engine for engine in runs if 2 * len(accepted[engine]) >= len(everything)]
    shared = everything.intersection(*(accepted[engine] for engine in compared))
    names = {name for name, _ in shared} | {""}

    figures: Figures = {}
    for measure, step in STEP_OF.items():
        source = measure.removesuffix("-p99")
        having = [engine for engine in compared if runs[engine][0].values.get(source)]
        common = names.intersection(*(runs[engine][0].values[source] for engine in having))
        for engine, outcomes in runs.items():
            if engine in having and common:
                samples = [o.values[source] for o in outcomes if common <= o.values.get(source, {}).keys()]
                figure: float | str = _round(median(_figure(measure, s, common, shared) for s in samples))
            elif engine not in compared and step != "vocabulary":
                if not any(runs[other][0].values.get(source) for other in runs) and compared:
                    continue
                figure = _excuse(outcomes[0], None) or "refuses calls"
            elif not (figure := _excuse(outcomes[0], step)):
                continue
            figures.setdefault(measure, {})[engine] = figure

    notes = []
    for engine, outcomes in runs.items():
        replayed = outcomes[0].values.get("first", {})
        if refused := sum(times is None for turns in replayed.values() for times in turns):
            notes.append([engine, "", f"refuses {refused} of the valid calls"])
        for catalog, failures in outcomes[0].failures.items():
            notes += [[engine, catalog, f"{step}: {_gist(reason)}"] for step, reason in failures.items()]
    return {"calls": len(everything), "compared": len(shared), "figures": figures, "notes": notes}


def own_figures(outcome: Outcome) -> dict[str, Any]:
    figures = {measure: _round(values[""]) for measure, values in outcome.values.items()}
    failures = [f"{step}: {_gist(why)}" for steps in outcome.failures.values() for step, why in steps.items()]
    return {"figures": figures, "notes": failures}


def _accepted(outcome: Outcome) -> set[tuple[str, int]]:
    replayed = outcome.values.get("first", {})
    return {
        (name, i) for name, turns in replayed.items() for i, times in enumerate(turns) if times is not None
    }


def _figure(measure: str, values: dict[str, Any], catalogs: set[str], turns: set[tuple[str, int]]) -> float:
    if measure not in ("warm", "warm-p99", "first"):
        return mean(float(values[name]) for name in catalogs)
    # A token's time is its median over the passes, which keeps the machine's interruptions out of the p99.
    seconds = np.concatenate([np.median(values[name][i], axis=0) for name, i in turns if name in catalogs])
    return float(np.percentile(seconds, 99) if measure == "warm-p99" else seconds.mean())


def _excuse(outcome: Outcome, step: str | None) -> str:
    """Why the engine has no figure for this step (None: for any), or "" if it did not fail there."""
    reasons = [why for steps in outcome.failures.values() for at, why in steps.items() if step in (at, None)]
    if not reasons:
        return ""
    return next((why for why in reasons if why.startswith(("over ", "not tried"))), "fails").split(" after")[
        0
    ]


def _gist(reason: str) -> str:
    line = " ".join(reason.split())
    return line if len(line) <= 140 else line[:139] + "…"


def _round(figure: float) -> float:
    return float(f"{figure:.4g}")
