"""The microbenchmarks. Before each timed step the logits are written anew, as a model would write them."""

import random
from collections import defaultdict
from functools import partial
from statistics import median

import torch

import maskdecode as md
from bench.gpu.baselines import HostMatcher
from bench.gpu.timing import Action, captured, on_device, on_host
from bench.gpu.workload import CHOICE, Place, Workload

DRAWS = {1: 41, 32: 7, 256: 3, 1_024: 2}
"""By batch size: how many times every row is moved to a random place."""

REPEATS = 5
DECODED_STEPS = 120
Figures = dict[str, float]


class Rig:
    """A batch of one size and type, with its tensors and captured graphs."""

    def __init__(self, workload: Workload, baseline: HostMatcher, rows: int, dtype: torch.dtype) -> None:
        width = workload.guide.vocab_size
        self.workload, self.baseline, self.rows = workload, baseline, rows
        self.batch = workload.guide.batch([CHOICE] * rows, device="cuda")
        self.fresh = torch.randn(rows, width, dtype=dtype, device="cuda")
        self.logits, self.tokens = self.fresh.clone(), torch.full((rows,), -1, device="cuda")
        self.host_mask = torch.zeros(rows, -(-width // 32), dtype=torch.int32).pin_memory()
        self.mask = self.host_mask.cuda()
        self.other_data = torch.empty(
            4 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.uint8, device="cuda"
        )
        self.actions = {
            "step": partial(self.batch.step, self.logits, self.tokens),
            "step into out": partial(self.batch.step, self.fresh, self.tokens, out=self.logits),
            "smallest kernel": torch.zeros(1, device="cuda").zero_,  # what this clock shows for no work
            "fill": partial(self.logits.fill_, -torch.inf),
            "copy": partial(torch.mul, self.fresh, 2, out=self.logits),
            "apply_mask": partial(md.apply_mask, self.logits, self.mask),
            "baseline apply": partial(baseline.apply, self.logits, self.mask),
        }
        for action in self.actions.values():
            action()  # loads its kernel
        self.graphs = {name: captured(action) for name, action in self.actions.items()}

    def in_state(self, kind: str) -> Figures:
        """Medians, with every row in this kind of state."""
        rng, times = random.Random(kind), defaultdict(list)
        for _ in range(DRAWS[self.rows]):
            for name, time in self._at(self.workload.draw(kind, self.rows, rng)):
                times[name].append(time)
        figures = {name: round(median(samples), 1) for name, samples in times.items()}
        ways = [figures[name] for name in figures if name.startswith("baseline from Python")]
        return figures | {"baseline from Python": min(ways)}

    def decoding(self) -> Figures:
        """Mean steps while each row writes one call after another, from an empty cache on."""
        rng, calls = random.Random(0), self.workload.calls
        (newline,) = self.workload.guide._vocabulary.encode("\n", ())
        streams = []
        for row in range(self.rows):
            stream = [
                token for call in rng.choices(calls, k=DECODED_STEPS // 8) for token in (*call, newline)
            ]
            start = rng.randrange(40)
            self.batch.reset(row, output=stream[:start])
            streams.append(stream[start : start + DECODED_STEPS])
        self._empty_cache()
        times = []
        for tokens in torch.tensor(streams, device="cuda").T:
            self.tokens.copy_(tokens)
            times.append(on_device(self.graphs["step"], self._refresh))
        self._check_rows()
        third = DECODED_STEPS // 3
        return {
            "first third": round(sum(times[:third]) / third, 1),
            "last third": round(sum(times[-third:]) / third, 1),
        }

    def _at(self, places: list[Place]) -> list[tuple[str, float]]:
        for row, place in enumerate(places):
            self.batch.reset(row, output=place.before)
        self.tokens.copy_(torch.tensor([place.token for place in places]))
        self._empty_cache()
        self.actions["step"]()
        self._check_rows()
        fillers = self.baseline.fillers(places, self.host_mask)
        times = [("step, empty cache", on_device(self.graphs["step"], self._step_back_and_forget))]
        for _ in range(3):  # rows that claim one entry take a step each to get one
            on_device(self.graphs["step"], self._step_back)
        for _ in range(REPEATS):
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
        self._empty_cache()
        self._step_back()

    def _step_back_and_evict(self) -> None:
        self.batch.rollback(1)
        self.other_data.max()  # as a model's weights push everything else out of the L2 cache
        self._refresh()

    def _empty_cache(self) -> None:
        self.batch._cache.entries.zero_()
        self.batch._cache.moves.zero_()

    def _check_rows(self) -> None:
        if self.batch.failed.any() or self.batch.overruled.any():
            raise RuntimeError("A row failed on a valid turn.")
