"""A long run whose allowed tools change at each step: masked, against removed from the prompt.

Both sides use the same decoder, which keeps whatever prefix two prompts share, and the same history.
"""

import statistics
import time
from typing import Any

from matplotlib.figure import Figure

import maskdecode as md
from bench.agent import common, house
from maskdecode.agent import Decoder

Step = dict[str, float]


def masked(model: Any, tokenizer: Any, count: int) -> tuple[list[Step], list[md.Reply], dict[str, Any]]:
    guide = md.compile(house.TOOLS, tokenizer)
    guide.matcher(md.required()).forced()  # loads the kernels
    witness = house.Witness(model)
    conversation = md.Conversation(model, guide, system=house.SYSTEM, do_sample=False)
    conversation.user(house.TASK)
    steps, replies = [], []
    for tools in house.subsets(count):
        before, start = conversation.stats.prefilled, time.perf_counter()
        reply = conversation.step(md.specified(*(tool["name"] for tool in tools), max_calls=1))
        conversation.observe(reply.calls[0], "ok")
        steps.append(
            {"prefilled": conversation.stats.prefilled - before, "seconds": time.perf_counter() - start}
        )
        replies.append(reply)
    return steps, replies, witness.verdict(conversation.ids) | {"hit rate": conversation.stats.hit_rate}


def removed(model: Any, tokenizer: Any, replies: list[md.Reply], time_every: int) -> list[Step]:
    """Tokens are counted at every step. The model runs at some only, since each takes many seconds."""
    messages = [{"role": "system", "content": house.SYSTEM}, {"role": "user", "content": house.TASK}]
    steps, previous = [], list[int]()
    for number, (tools, reply) in enumerate(zip(house.subsets(len(replies)), replies, strict=True), 1):
        guide = md.compile(tools, tokenizer)
        prompt = guide.prompt(messages, md.auto())
        shared = next((at for at, token in enumerate(previous) if token != prompt[at]), len(previous))
        step: Step = {"prefilled": len(prompt) - shared}
        if number % time_every == 0:
            decoder = Decoder(model, guide, do_sample=False)
            if shared:
                decoder._cached.feed(prompt[:shared])  # what the step before would have left
            start = time.perf_counter()
            decoder.generate(prompt, md.required(max_calls=1))
            step["seconds"] = time.perf_counter() - start
        steps.append(step)
        previous = prompt
        messages += [reply.to_message(), {"role": "tool", "tool_call_id": reply.calls[0].id, "content": "ok"}]
    return steps


def plot(runs: dict[str, list[Step]]) -> Figure:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"prefilled": "prompt tokens through the model", "seconds": "seconds"}
    for axes, measure in zip(figure.subplots(1, 2), titles, strict=True):
        for (name, steps), colour in zip(runs.items(), (common.OURS, common.OTHER), strict=True):
            points = [(number, step[measure]) for number, step in enumerate(steps, 1) if measure in step]
            axes.plot(*zip(*points, strict=True), ".-", label=f"tools {name}", color=colour)
        axes.set(title=titles[measure], xlabel="step", ylim=0)
        axes.legend()
    return figure


def main() -> None:
    parser = common.options(__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--time-every", type=int, default=5, help="time every nth step with tools removed")
    args = parser.parse_args()
    model, tokenizer = common.load(args)
    steps, replies, verdict = masked(model, tokenizer, args.steps)
    runs = {"masked": steps, "removed": removed(model, tokenizer, replies, min(args.time_every, args.steps))}
    timed = [index for index, step in enumerate(runs["removed"]) if "seconds" in step]
    costs = {
        name: {
            f"prompt tokens through the model, all {args.steps} steps": sum(
                step["prefilled"] for step in run
            ),
            f"seconds a step, mean of {len(timed)}": statistics.mean(run[at]["seconds"] for at in timed),
            f"seconds of step {timed[-1] + 1}": run[timed[-1]]["seconds"],
        }
        for name, run in runs.items()
    }
    summary = {"tools": costs, "run": {"masked": verdict}}
    common.save(args, "agent-cache", {"summary": summary, "steps": runs}, plot(runs))


if __name__ == "__main__":
    main()
