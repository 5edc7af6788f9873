"""A choice as run-time data: a set of tools, and the state in which a turn begins. Nothing is compiled."""

from array import array
from itertools import count
from typing import NamedTuple

from maskdecode.compiler.markup import Body, CompiledMarkup
from maskdecode.compiler.program import Catalog
from maskdecode.compiler.tables import bit_set
from maskdecode.errors import ChoiceError
from maskdecode.spec.choice import Choice, select
from maskdecode_kernels.layout import SET_SHIFT, Allowed, Frame, Header, Phase, State

KEPT_CHOICES = 512


class Start(NamedTuple):
    choice: Choice
    allowed: array  # an Allowed record
    state: array
    thinking_node: int  # where the turn would start if the choice let it think


class Starts:
    """The starts of one guide's latest choices."""

    def __init__(self, catalog: Catalog, markup: CompiledMarkup) -> None:
        self._nodes = markup.starts
        self._names = list(catalog.roots)
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._leaves = [catalog.leaves.get(name) for name in self._names]
        self._set_words = len(catalog.leaves) + 31 >> SET_SHIFT
        self.allowed_words = Allowed.SIZE + self._set_words
        self._serials = count(1)
        self._latest: dict[Choice, Start] = {}

        self._blank = array("q", bytes(8 * int(catalog.tables[Header.STATE_WORDS])))
        self._blank[State.PHASE] = Phase.MARKUP
        self._blank[State.FRAME] = State.SIZE
        self._blank[State.TOP] = State.SIZE + Frame.SIZE
        self._blank[State.SIZE + Frame.ALIVE] = 1

    def __getitem__(self, choice: Choice) -> Start:
        if (start := self._latest.get(choice)) is None:
            if len(self._latest) >= KEPT_CHOICES:
                self._latest = {}
            start = self._latest[choice] = self._start(choice)
        return start

    def names(self, choice: Choice) -> tuple[str, ...]:
        return tuple(self._names[index] for index in self._offered(choice))

    def _offered(self, choice: Choice) -> list[int]:
        chosen = select(choice, self._indices)
        offered = [index for index in chosen if self._leaves[index] is not None]
        if chosen and not offered and choice.mode != "auto":
            raise ChoiceError(
                f"{choice!r} demands a call, but no arguments satisfy {self._names[chosen[0]]!r}, nor any "
                "other tool that it allows. See `guide.unenforced`."
            )
        return offered

    def _start(self, choice: Choice) -> Start:
        leaves = [self._leaves[index] for index in self._offered(choice)]
        body: Body = "text" if not leaves else "text or calls" if choice.mode == "auto" else "calls"
        state = self._blank[:]
        state[State.NODE] = self._nodes[body, choice.max_thinking != 0]
        state[State.THINKING_LEFT] = -1 if choice.max_thinking is None else choice.max_thinking
        state[State.CALLS_LEFT] = choice.max_calls or -1
        allowed = array("q", [next(self._serials), *bit_set(leaves, self._set_words)])  # type: ignore[arg-type]
        return Start(choice, allowed, state, self._nodes[body, True])
