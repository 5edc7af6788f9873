"""From the samples of all engines to figures, each taken over the calls that all of them accept."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench.cpu.jobs import Outcome
from bench.cpu.workloads import Catalog

Figures = dict[str, dict[str, float | str]]  # by measure, then by engine; text says why there is no number
Turns = set[tuple[str, int]]  # each by its catalog and its place there


class Measure(NamedTuple):
    label: str
    step: str  # the benchmark that takes the samples
    source: str = ""  # the name under which it records them, unless that is `step`
    reduce: Callable[[Any], float] = np.mean


_p99 = partial(np.percentile, q=99)

USUAL = {
    "warm": Measure("A token, warm", "warm"),
    "warm-p99": Measure("A token, warm, p99", "warm", reduce=_p99),
    "first": Measure("A token, first pass", "first"),
    "compile": Measure("New catalog to first mask", "compile"),
    "changed": Measure("One tool changed, to first mask", "changed"),
    "subset": Measure("New subset to the mask at the name", "subset"),
    "values": Measure("100 new values to the mask at that argument", "values"),
    "answer-plain": Measure("New answer schema to first mask", "answer", "answer-plain"),
    "answer-rich": Measure("The same, rich in patterns and ranges", "answer", "answer-rich"),
    "processor-1": Measure("Processor call, batch 1", "processor", "processor-1"),
    "processor-32": Measure("Processor call, batch 32", "processor", "processor-32"),
    "vocabulary": Measure("Preparing the vocabulary", "vocabulary"),
    "install": Measure("Fresh install to first mask", "install"),
    "memory": Measure("Memory for the catalog", "memory"),
    "vocabulary-memory": Measure("Memory for the vocabulary", "vocabulary", "vocabulary-memory"),
}
COLD = {
    "compile-median": Measure("To first mask, median", "compile", reduce=np.median),
    "compile-p99": Measure("To first mask, p99", "compile", reduce=_p99),
    "token": Measure("A token, mean", "first"),
    "token-p99": Measure("A token, p99", "first", reduce=_p99),
    "request": Measure("The whole request, mean", "first"),
}
MEASURES = USUAL | COLD


def summarise(
    catalogs: list[Catalog], runs: dict[str, list[Outcome]], is_cold: bool = False
) -> dict[str, Any]:
    """`runs` holds each engine's processes; a figure is the median over them."""
    everything = {(catalog.name, i) for catalog in catalogs for i in range(len(catalog.turns))}
    accepted = {engine: _accepted(outcomes[0]) for engine, outcomes in runs.items()}
    # An engine that gets through less than half of a workload would leave too little to compare on.
    compared = [engine for engine in runs if 2 * len(accepted[engine]) >= len(everything)]
    shared = everything.intersection(*(accepted[engine] for engine in compared))
    names = {name for name, _ in shared} | {""}

    figures: Figures = {}
    for key, (_, step, source, reduce) in (COLD if is_cold else USUAL).items():
        source = source or step
        having = [engine for engine in compared if runs[engine][0].values.get(source)]
        common = names.intersection(*(runs[engine][0].values[source] for engine in having))
        turns = {(name, i) for name, i in shared if name in common}
        for engine, outcomes in runs.items():
            if engine in having and common:
                whole = [outcome for outcome in outcomes if common <= outcome.values.get(source, {}).keys()]
                samples = [
                    _requests(o, turns) if key == "request" else _samples(o, source, common, turns)
                    for o in whole
                ]
                figure: float | str = _round(median(map(reduce, samples)))
            elif engine not in compared and step != "vocabulary":
                if not any(runs[other][0].values.get(source) for other in runs) and compared:
                    continue
                figure = _excuse(outcomes[0], None) or "refuses calls"
            elif not (figure := _excuse(outcomes[0], step)):
                continue
            figures.setdefault(key, {})[engine] = figure

    notes = []
    for engine, outcomes in runs.items():
        replayed = outcomes[0].values.get("first", {})
        if refused := sum(times is None for turns in replayed.values() for times in turns):
            notes.append([engine, "", f"refuses {refused} of the valid calls"])
        for catalog, failures in outcomes[0].failures.items():
            notes += [[engine, catalog, f"{step}: {_gist(reason)}"] for step, reason in failures.items()]
    counts = {engine: len(accepted[engine]) for engine in compared}
    return {
        "calls": len(everything),
        "compared": len(shared),
        "accepted": counts,
        "figures": figures,
        "notes": notes,
    }


def own_figures(outcome: Outcome) -> dict[str, Any]:
    figures = {measure: _round(values[""]) for measure, values in outcome.values.items()}
    failures = [f"{step}: {_gist(why)}" for steps in outcome.failures.values() for step, why in steps.items()]
    return {"figures": figures, "notes": failures}


def _accepted(outcome: Outcome) -> Turns:
    replayed = outcome.values.get("first", {})
    return {
        (name, i) for name, turns in replayed.items() for i, times in enumerate(turns) if times is not None
    }


def _samples(outcome: Outcome, source: str, catalogs: set[str], turns: Turns) -> Any:
    values = outcome.values[source]
    if source not in ("warm", "first"):
        return [float(values[name]) for name in catalogs]
    # A token's time is its median over the passes, which keeps the machine's interruptions out of the p99.
    return np.concatenate([np.median(values[name][i], axis=0) for name, i in turns])


def _requests(outcome: Outcome, turns: Turns) -> list[float]:
    """Compiling, and then every token of a call."""
    return [outcome.values["compile"][name] + outcome.values["first"][name][i].sum() for name, i in turns]


def _excuse(outcome: Outcome, step: str | None) -> str:
    """Why the engine has no figure for this step (None: for any), or "" if it did not fail there."""
    reasons = [why for steps in outcome.failures.values() for at, why in steps.items() if step in (at, None)]
    if not reasons:
        return ""
    reason = next((why for why in reasons if why.startswith(("over ", "not tried"))), "fails")
    return reason.partition(" after")[0]


def _gist(reason: str) -> str:
    line = " ".join(reason.split())
    return line if len(line) <= 140 else line[:139] + "…"


def _round(figure: float) -> float:
    return float(f"{figure:.4g}")
