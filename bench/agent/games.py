"""Whether a mask helps an agent win TextWorld's games, and whether `Plan` and `Variation` do on longer ones.

Each game's outcome is logged as it ends. If the run is stopped, the same command resumes it.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from statistics import NormalDist
from tempfile import TemporaryDirectory
from typing import Any

import maskdecode as md
from bench.agent import common, quests
from bench.agent.branching import BranchingLane
from bench.agent.lockstep import Lane
from bench.agent.players import ACT, Masked, SharedModel, Unmasked
from bench.agent.quests import Game, Quest
from bench.agent.resuming import Row, add_options, outcomes_of
from maskdecode.agent import Plan, Variation
from maskdecode.models.decoder import Stats

Player = Masked | Unmasked
Arms = dict[str, Callable[[], Player]]  # the first is the baseline


def mask_arms(model: SharedModel, tokenizer: Any) -> Arms:
    guide = md.compile([ACT], tokenizer)
    return {
        "no mask": partial(Unmasked, model, guide, retries=False),
        "no mask, retry": partial(Unmasked, model, guide, retries=True),
        "`values`": partial(Masked, model, guide, steer=False),
        "`values`, `steer`": partial(Masked, model, guide, steer=True),
    }


def context_arms(model: SharedModel, tokenizer: Any, plan: Plan, seed: int) -> Arms:
    """All have the plan's tool in their prompt, so that they differ in nothing else."""
    steered = partial(Masked, model, md.compile([ACT, *plan.tools], tokenizer), steer=True)
    return {
        "neither": steered,
        "`Plan`": partial(steered, plan=plan),
        "`Variation`": partial(steered, variation=Variation(seed)),
        "both": partial(steered, plan=plan, variation=Variation(seed)),
    }


def play(player: Player, game: Game, steps: int) -> Row:
    """A step at which no call stands is spent all the same."""
    scene = game.reset()
    player.begin(f"{scene.text}\n\n{game.objective}")
    commands: list[str] = []
    inadmissible = 0
    for _ in range(steps):
        if (call := player.call(scene.admissible)) is None:
            continue
        commands.append(call.arguments["command"])
        inadmissible += commands[-1] not in scene.admissible
        scene = game.step(commands[-1])
        if scene.is_over:
            break
        player.observe(call, scene.text)
    counts = {name: getattr(player.stats, name) for name in ("passes", "reused", "prefilled")}
    return {"won": scene.won, "commands": commands, "inadmissible": inadmissible, **counts}


def outcome_of(model: Any, tokenizer: Any, quest: Quest, lane: Lane) -> Row:
    shared = SharedModel(model, BranchingLane(lane))
    runs = {}
    with quests.open_game(quest) as game, TemporaryDirectory() as folder:
        if quest.kind == "short":
            arms = mask_arms(shared, tokenizer)
        else:
            arms = context_arms(shared, tokenizer, Plan(folder), quest.seed)
        for name, new_player in arms.items():
            shared.keep(0)  # each arm is counted as if it began with an empty cache
            runs[name] = play(new_player(), game, quest.size.steps)
    return {"id": quest.id, "kind": quest.kind, "arms": runs}


def wilson_interval(wins: int, games: int) -> tuple[float, float]:
    """At 95%."""
    z = NormalDist().inv_cdf(0.975)
    centre = (wins + z**2 / 2) / (games + z**2)
    radius = z * math.sqrt(wins * (games - wins) / games + z**2 / 4) / (games + z**2)
    return max(centre - radius, 0), centre + radius


def sign_test(gained: int, lost: int) -> float:
    """The two-sided p of so uneven a split, among the games that only one of two arms won."""
    tail = sum(math.comb(gained + lost, count) for count in range(min(gained, lost) + 1))
    return min(2 * tail / 2 ** (gained + lost), 1.0)


def summarise(outcomes: list[Row]) -> dict[str, dict[str, Row]]:
    summary = {}
    for kind in dict.fromkeys(outcome["kind"] for outcome in outcomes):
        games = [outcome["arms"] for outcome in outcomes if outcome["kind"] == kind]
        arms = {name: [game[name] for game in games] for name in games[0]}
        baseline = next(iter(arms.values()))
        summary[kind] = {name: _row(runs, baseline) for name, runs in arms.items()}
    return summary


def _row(runs: list[Row], baseline: list[Row]) -> Row:
    def total(name: str) -> int:
        return sum(run[name] for run in runs)

    low, high = wilson_interval(total("won"), len(runs))
    changes = [run["won"] - other["won"] for run, other in zip(runs, baseline, strict=True)]
    gained, lost = changes.count(1), changes.count(-1)
    commands = sum(len(run["commands"]) for run in runs)
    repeats = commands - sum(len(set(run["commands"])) for run in runs)
    return {
        "won": f"{total('won')} of {len(runs)}",
        "95% interval": f"{low:.0%} to {high:.0%}",
        "gained, lost": "" if runs is baseline else f"{gained}, {lost}",
        "p": "" if runs is baseline else f"{sign_test(gained, lost):.2g}",
        "inadmissible": f"{total('inadmissible') / max(commands, 1):.0%}",
        "repeated": f"{repeats / max(commands, 1):.0%}",
        "passes a game": round(total("passes") / len(runs)),
        "hit rate": Stats(reused=total("reused"), prefilled=total("prefilled")).hit_rate,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = add_options(common.options(__doc__, model=common.GRANITE), prompts=100)
    parser.add_argument("--long", type=int, default=50, help="how many long games follow the short --prompts")
    parser.set_defaults(lanes=10)  # each holds its game's logits, keys and values
    args = parser.parse_args(arguments)
    counts = {"short": args.prompts, "long": args.long}
    games: list[Any] = [Quest(kind, args.skip + n) for kind, count in counts.items() for n in range(count)]
    outcomes = outcomes_of(games, args, "agent-games", lambda *loaded: partial(outcome_of, *loaded))
    common.save(args, "agent-games", {"summary": summarise(outcomes)})
    (args.out / "agent-games.jsonl").write_text("".join(json.dumps(each) + "\n" for each in outcomes))


if __name__ == "__main__":
    main()
