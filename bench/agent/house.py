"""A long run for the cache benchmarks: a dozen small tools, and another three allowed at every step."""

import random
from collections.abc import Iterator
from typing import Any

import torch

SYSTEM = "You look after a house."
TASK = "Get every room ready for the night."
ROOM = {
    "type": "object",
    "properties": {"room": {"enum": ["hall", "kitchen", "attic"]}},
    "required": ["room"],
}
TOOLS = [
    {"name": f"{thing}_{verb}", "description": f"{verb.title()} the {thing} of a room.", "parameters": ROOM}
    for thing in ("blinds", "door", "vent", "window")
    for verb in ("check", "close", "open")
]


def subsets(steps: int) -> Iterator[list[dict[str, Any]]]:
    generator, previous = random.Random(0), None
    for _ in range(steps):
        while (indices := sorted(generator.sample(range(len(TOOLS)), 3))) == previous:
            pass
        previous = indices
        yield [TOOLS[index] for index in indices]


class Witness:
    """Records from outside the library what a model is fed and what it answers."""

    def __init__(self, model: Any) -> None:
        self.fed: list[int] = []
        self._logits: dict[int, torch.Tensor] = {}
        self._model = model
        self._hook = model.register_forward_hook(self._record, with_kwargs=True)

    def verdict(self, ids: list[int]) -> dict[str, Any]:
        """Stop recording, and compare with one uncached pass over the final `ids`."""
        self._hook.remove()
        with torch.no_grad():
            positions = torch.tensor(list(self._logits))
            uncached = self._model(torch.tensor([ids]), use_cache=False, logits_to_keep=positions).logits[0]
        cached = torch.stack(list(self._logits.values()))
        return {
            "tokens in the context": len(ids),
            "tokens fed": len(self.fed),
            "each token fed once": self.fed == ids[: len(self.fed)],
            "positions compared": len(cached),
            "same best token": int((cached.argmax(-1) == uncached.argmax(-1)).sum()),
            "largest logit difference": float((cached - uncached).abs().max()),
        }

    def _record(self, model: Any, args: Any, kwargs: Any, output: Any) -> None:
        self.fed += kwargs["input_ids"][0].tolist()
        self._logits[len(self.fed) - 1] = output.logits[0, -1].clone()
