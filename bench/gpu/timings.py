"""The microbenchmarks, for every batch size and type. The results are saved after each."""

import argparse
import warnings
from typing import Any

import torch

import maskdecode as md
from bench.cpu.workloads import SIZES
from bench.gpu.baselines import best_baseline
from bench.gpu.machines import Gpu, Machine
from bench.gpu.measures import Rig
from bench.gpu.options import load_tokenizer, parse, save, setting
from bench.gpu.workload import KINDS, Workload

Table = dict[str, dict[str, Any]]  # by the kind of state, and then by measure

RATIOS = {
    "step / fill": ("step", "fill"),
    "step / baseline, from Python": ("step from Python", "baseline from Python"),
}


def run(options: argparse.Namespace) -> None:
    machine = Machine() if options.rehearse else Gpu()
    tokenizer, width = load_tokenizer(options)
    workload = Workload(tokenizer, width, options.tools, options.data)
    baseline = best_baseline(workload, tokenizer)
    tools = f"{SIZES[options.tools]} {'from BFCL' if options.data else 'seeded'}"
    times: dict[str, dict[int, Table]] = {}
    results = setting(options) | {"width": width, "tools": tools, "baseline": baseline.name}
    warnings.simplefilter("error", md.MaskdecodeWarning)  # a fallback must not be timed as the kernel
    for dtype in ("float32", "bfloat16"):
        for rows in machine.draws:
            table = _measure(Rig(machine, workload, baseline, rows, getattr(torch, dtype)))
            if options.rehearse:  # a CPU's figures must never pass for a GPU's
                table = {kind: dict.fromkeys(figures) for kind, figures in table.items()}
            times.setdefault(dtype, {})[rows] = table
            save(options, "timings", results | {"microseconds": times})
            _show(f"{dtype}, batch {rows}", table)


def _measure(rig: Rig) -> Table:
    table = {kind: rig.in_state(kind) for kind in KINDS}
    for figures in table.values():
        figures |= {name: figures[ours] / figures[theirs] for name, (ours, theirs) in RATIOS.items()}
    table["decoding"] = rig.decoding()
    return {kind: {name: round(one, 3) for name, one in figures.items()} for kind, figures in table.items()}


def _show(title: str, table: Table) -> None:
    def cell(figure: float | None) -> str:
        return "-" if figure is None else f"{figure:.2f}"

    print(f"\n{title:34}" + "".join(f"{kind:>14}" for kind in KINDS))
    for name in table[KINDS[0]]:
        print(f"{name:34}" + "".join(f"{cell(table[kind][name]):>14}" for kind in KINDS))
    print("decoding:", ", ".join(f"{name} {cell(time)}" for name, time in table["decoding"].items()))


if __name__ == "__main__":
    run(parse())
