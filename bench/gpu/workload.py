"""Places in real turns, by the kind of state that their token leads to."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import maskdecode as md
from bench.cpu import workloads
from maskdecode_kernels.machine.layout import Phase, State

KINDS = ("name", "structure", "string", "free text", "all of a call")
CHOICE = md.auto(max_thinking=0)


class Place(NamedTuple):
    before: list[int]
    token: int


class Workload:
    def __init__(self, tokenizer: Any, width: int, name: str, data: Path | None) -> None:
        (calls,), (prose,) = (workloads.catalogs(one, tokenizer, data) for one in (name, "free-text"))
        self.tools, self.newline = calls.tools, tokenizer.encode("\n", add_special_tokens=False)
        self.guide = md.compile(calls.tools, tokenizer, vocab_size=width)
        self.calls = [turn.tokens[:-1] for turn in calls.turns]
        self._places: dict[str, list[Place]] = {kind: [] for kind in KINDS}
        for tokens in self.calls + [turn.tokens[:-1] for turn in prose.turns]:
            matcher = self.guide.matcher(CHOICE)
            for at, token in enumerate(tokens):
                if not matcher.accept(token):
                    raise ValueError(f"The guide refuses a valid turn: {tokenizer.decode(tokens)!r}")
                is_string = matcher.position.state[State.PHASE] == Phase.STRING
                kind = {"name": "name", "text": "free text"}.get(matcher.part, "structure")
                for one in ["string" if is_string else kind] + ["all of a call"] * (kind != "free text"):
                    self._places[one].append(Place(tokens[:at], token))

    def draw(self, kind: str, count: int, rng: random.Random) -> list[Place]:
        return rng.choices(self._places[kind], k=count)
