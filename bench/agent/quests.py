"""Seeded TextWorld games, as the little that a player needs of them."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any


@dataclass(frozen=True)
class Size:
    rooms: int
    objects: int
    length: int  # in commands, at most
    steps: int  # that a player may take


SIZES = {
    "short": Size(rooms=2, objects=4, length=2, steps=5),
    "long": Size(rooms=3, objects=6, length=4, steps=9),
}


@dataclass(frozen=True)
class Quest:
    kind: str
    seed: int

    @property
    def id(self) -> str:
        return f"{self.kind}_{self.seed}"

    @property
    def size(self) -> Size:
        return SIZES[self.kind]


@dataclass(frozen=True)
class Scene:
    text: str
    admissible: list[str]
    won: bool = False
    is_over: bool = False


class Game:
    def __init__(self, environment: Any) -> None:
        self._environment = environment

    def reset(self) -> Scene:
        state = self._environment.reset()
        self.objective: str = state.objective
        return Scene(state.description.strip(), state.admissible_commands)

    def step(self, command: str) -> Scene:
        state, _, is_over = self._environment.step(command)
        text = state.feedback.partition(">")[0].strip()  # less any prompt and status line
        return Scene(text, state.admissible_commands, state.won, is_over)


@contextmanager
def open_game(quest: Quest) -> Iterator[Game]:
    import textworld  # it has an extra of its own

    options = textworld.GameOptions()
    options.seeds = quest.seed
    options.nb_rooms = quest.size.rooms
    options.nb_objects = quest.size.objects
    options.quest_length = quest.size.length
    wanted = textworld.EnvInfos(admissible_commands=True, description=True, objective=True, won=True)
    with TemporaryDirectory() as folder:
        options.path = f"{folder}/game.z8"
        path, _ = textworld.make(options)
        with closing(textworld.start(path, wanted)) as environment:
            yield Game(environment)
