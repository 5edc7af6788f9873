"""Accuracy on BFCL by method, what each mask changes, and how often a bent call is flagged.

Each prompt's outcome is logged as it ends. If the run is stopped, the same command resumes it.
"""

import json
from collections.abc import Iterable
from typing import Any

from matplotlib.figure import Figure

from bench.agent import common
from bench.agent.bfcl import SETS, read_questions, xgrammar_processors
from bench.agent.memo import MemoModel
from bench.agent.resuming import Row, add_options, outcomes_of
from bench.agent.trials import UNMASKED, Trial

SCORES = ("valid", "right tools", "right arguments")


def summarise(outcomes: list[Row]) -> dict[str, dict[str, Row]]:
    calling = [outcome for outcome in outcomes if _set_of(outcome) != "irrelevance"]
    methods, subsets = _by_name(outcomes, "methods"), _by_name(outcomes, "subsets")
    flags = [flag for outcome in outcomes for flag in outcome["flags"]]
    by_kind = {
        kind: [flag for flag in flags if flag["kind"] == kind] for kind in sorted({f["kind"] for f in flags})
    }
    return {
        "auto": {
            _short(name): _accuracy(rows) for name, rows in methods.items() if not name.startswith("required")
        },
        "required": {
            _short(name): _accuracy(rows)
            for name, rows in _by_name(calling, "methods").items()
            if not name.startswith("auto")
        },
        "narrowing": {kind: _flagging(rows) for kind, rows in (by_kind | {"all": flags}).items()},
        "tools": {
            name: _counts(rows, SCORES) for name, rows in subsets.items() if not name.startswith("right")
        },
        "forbidden": {name: _forbidden(rows) for name, rows in subsets.items() if name.startswith("right")},
    }


def _set_of(outcome: Row) -> str:
    return str(outcome["id"]).rpartition("_")[0]


def _short(method: str) -> str:
    return method.rpartition(": ")[2]


def _by_name(outcomes: list[Row], part: str) -> dict[str, list[Row]]:
    rows: dict[str, list[Row]] = {}
    for outcome in outcomes:
        for name, row in outcome.get(part, {}).items():
            rows.setdefault(name, []).append(row)
    return rows


def _counts(rows: list[Row], names: Iterable[str]) -> Row:
    return {"prompts": len(rows)} | {name: sum(row[name] for row in rows) for name in names}


def _accuracy(rows: list[Row]) -> Row:
    counts = _counts(rows, []) | {"valid calls": sum(row["valid"] and row["calls"] for row in rows)}
    counts |= {"invalid turns": sum(not row["valid"] for row in rows)} | _counts(rows, SCORES[1:])
    if changes := [row["changed"] for row in rows if "changed" in row]:
        counts |= {"valid unmasked turns": len(changes), "of those, changed": sum(changes)}
    return counts


def _flagging(flags: list[Row]) -> Row:
    row: Row = {}
    for name, is_bent in (("bent", True), ("untouched", False)):
        flagged = [flag["flagged"] for flag in flags if flag.get("bent") is is_bent]
        row |= {name: len(flagged), f"{name}, flagged": _with_share(flagged)}
    placed = [flag["placed"] for flag in flags if "placed" in flag]
    return row | {
        "at the right path": _with_share(placed),
        "no call": sum("unfinished" in flag for flag in flags),
    }


def _with_share(verdicts: list[bool]) -> str:
    return f"{sum(verdicts)} ({sum(verdicts) / len(verdicts):.1%})" if verdicts else ""


def _forbidden(rows: list[Row]) -> Row:
    calls = [row for row in rows if row["calls"]]
    return {
        "prompts": len(rows),
        "calls another tool": len(calls),
        "flagged": sum(row["flagged"] for row in calls),
    }


def plot(methods: dict[str, Row]) -> Figure:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    colours = [common.OURS if method.startswith("maskdecode") else common.OTHER for method in methods]
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name in zip(panels, ("valid calls", *SCORES[1:]), strict=True):
        bars = axes.barh(list(methods), [row[name] for row in methods.values()], color=colours)
        axes.bar_label(bars, padding=3)
        axes.set(title=name, xlim=(0, methods[UNMASKED]["prompts"] * 1.2), xlabel="prompts")
    panels[0].invert_yaxis()
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = add_options(common.options(__doc__, bfcl=True, model=common.GRANITE), prompts=200)
    args = parser.parse_args(arguments)

    def trial(model: Any, tokenizer: Any) -> Any:
        xgrammar = xgrammar_processors(tokenizer, model.config.vocab_size)
        return lambda question, lane: Trial(question, MemoModel(model, lane), tokenizer, xgrammar).outcome()

    outcomes = outcomes_of(
        read_questions(args.bfcl, args.prompts, SETS, args.skip), args, "agent-accuracy", trial
    )
    summary = summarise(outcomes)
    common.save(args, "agent-accuracy", {"summary": summary}, plot(summary["auto"]))
    (args.out / "agent-accuracy.jsonl").write_text("".join(json.dumps(each) + "\n" for each in outcomes))


if __name__ == "__main__":
    main()
