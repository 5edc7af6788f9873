"""The microbenchmarks. Before each timed step the logits are written anew, as a model would write them."""

import random
from collections import defaultdict
from functools import partial
from statistics import fmean, median

import torch

import maskdecode as md
from bench.gpu.baselines import HostMatcher
from bench.gpu.machines import Action, Machine
from bench.gpu.workload import CHOICE, Place, Workload

LATEST_START = 40  # in tokens, of a decoding row, so that rows are out of step
Figures = dict[str, float]


class Rig:
    """A batch of one size and type, with its tensors and captured graphs."""

    def __init__(
        self, machine: Machine, workload: Workload, baseline: HostMatcher, rows: int, dtype: torch.dtype
    ) -> None:
        width, device = workload.guide.vocab_size, machine.device
        self.machine, self.workload, self.baseline, self.rows = machine, workload, baseline, rows
        self.batch = workload.guide.batch([CHOICE] * rows, device=device)
        self.fresh = torch.randn(rows, width, dtype=dtype, device=device)
        self.logits, self.tokens = self.fresh.clone(), torch.full((rows,), -1, device=device)
        self.host_mask = machine.pinned(torch.zeros(rows, -(-width // 32), dtype=torch.int32))
        self.mask = self.host_mask.to(device, copy=True)
        self.other_data = torch.empty(4 * machine.l2_bytes(), dtype=torch.uint8, device=device)
        self.actions = {
            "step": partial(self.batch.step, self.logits, self.tokens),
            "step into out": partial(self.batch.step, self.fresh, self.tokens, out=self.logits),
            "smallest kernel": torch.zeros(1, device=device).zero_,  # what this clock shows for no work
            "fill": partial(self.logits.fill_, -torch.inf),
            "copy": partial(torch.mul, self.fresh, 2, out=self.logits),
            "apply_mask": partial(md.apply_mask, self.logits, self.mask),
            "baseline apply": partial(baseline.apply, self.logits, self.mask),
        }
        for action in self.actions.values():
            self._refresh()
            action()  # loads its kernel
        self.graphs = {name: machine.captured(action) for name, action in self.actions.items()}

    def in_state(self, kind: str) -> Figures:
        """Medians, with every row in this kind of state."""
        rng, times = random.Random(kind), defaultdict(list)
        for _ in range(self.machine.draws[self.rows]):
            for name, time in self._at(self.workload.draw(kind, self.rows, rng)):
                times[name].append(time)
        figures = {name: median(samples) for name, samples in times.items()}
        ways = [figures[name] for name in figures if name.startswith("baseline from Python")]
        return figures | {"baseline from Python": min(ways)}

    def decoding(self) -> Figures:
        """Mean steps while each row writes one call after another, from an empty cache on."""
        rng, steps = random.Random(0), self.machine.decoded_steps
        streams = []
        for row in range(self.rows):
            start, stream = rng.randrange(LATEST_START), []
            while len(stream) < start + steps:
                stream += rng.choice(self.workload.calls) + self.workload.newline
            self.batch.reset(row, output=stream[:start])
            streams.append(stream[start : start + steps])
        self.machine.empty_cache(self.batch)
        times = []
        for tokens in torch.tensor(streams, device=self.machine.device).T:
            self.tokens.copy_(tokens)
            times.append(self.machine.on_device(self.graphs["step"], self._refresh))
        self._check_rows()
        third = steps // 3
        return {"first third": fmean(times[:third]), "last third": fmean(times[-third:])}

    def _at(self, places: list[Place]) -> list[tuple[str, float]]:
        on_device, on_host = self.machine.on_device, self.machine.on_host
        for row, place in enumerate(places):
            self.batch.reset(row, output=place.before)
        self.tokens.copy_(torch.tensor([place.token for place in places]))
        self.machine.empty_cache(self.batch)
        self._refresh()  # the last action may have banned every legal token
        self.actions["step"]()
        self._check_rows()
        fillers = self.baseline.fillers(places, self.host_mask)
        times = [("step, empty cache", on_device(self.graphs["step"], self._step_back_and_forget))]
        for _ in range(3):  # rows that claim one entry take a step each to get one
            on_device(self.graphs["step"], self._step_back)
        for _ in range(self.machine.repeats):
            for way, fill in fillers.items():
                times.append(
                    (f"baseline from Python, {way}", on_host(partial(self._host_step, fill), self._refresh))
                )
            for name, replay in self.graphs.items():
                times.append((name, on_device(replay, self._step_back if "step" in name else self._refresh)))
            times.append(("step, cold L2", on_device(self.graphs["step"], self._step_back_and_evict)))
            times.append(("step from Python", on_host(self.actions["step"], self._step_back)))
            for name in ("apply_mask", "baseline apply"):
                times.append((f"{name} from Python", on_host(self.actions[name], self._refresh)))
        self._check_rows()
        return times

    def _host_step(self, fill: Action) -> None:
        fill()
        self.mask.copy_(self.host_mask, non_blocking=True)
        self.actions["baseline apply"]()

    def _refresh(self) -> None:
        self.logits.copy_(self.fresh)

    def _step_back(self) -> None:
        self.batch.rollback(1)
        self._refresh()

    def _step_back_and_forget(self) -> None:
        self.machine.empty_cache(self.batch)
        self._step_back()

    def _step_back_and_evict(self) -> None:
        self.batch.rollback(1)
        self.other_data.max()  # as a model's weights push everything else out of the L2 cache
        self._refresh()

    def _check_rows(self) -> None:
        if self.batch.failed.any() or self.batch.overruled.any():
            raise RuntimeError("A row failed on a valid turn.")
