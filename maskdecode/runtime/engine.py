"""A program bound to a vocabulary, with all that its sequences share: starts, caches and device copies."""

from array import array
from itertools import count
from typing import Any, NamedTuple

from maskdecode.compiler.markup import Body
from maskdecode.compiler.tables import bit_set
from maskdecode.spec.choice import Choice
from maskdecode.text.codec import Codec
from maskdecode.tokens.lexicon import Reading, read_lexicon
from maskdecode_kernels.context import Context
from maskdecode_kernels.jit import load_kernels
from maskdecode_kernels.layout import Allowed, Frame, Phase, State, set_words

KEPT_CHOICES = 512


class Start(NamedTuple):
    """A choice as run-time data, and a state under it. Nobody writes to its arrays."""

    choice: Choice
    allowed: array  # an Allowed record
    state: array
    thinking_node: int  # where the turn would start if the choice let it think


class Engine:
    """Safe to share between threads."""

    def __init__(self, codec: Codec) -> None:
        self.codec, self.program, self.vocab_size = codec, codec.program, codec.vocab_size
        self.mask_words = set_words(codec.vocab_size)
        self.allowed_words = Allowed.SIZE + set_words(len(self.program.leaves))
        self.device_copies: dict[Any, Any] = {}  # by device

        load_kernels()
        vocabulary = codec.vocabulary
        tag_ids = frozenset({vocabulary.markup.get(tag, -1) for tag in codec.tags} & vocabulary.control)
        reading = Reading(
            codec.vocab_size, codec.end_ids, tag_ids, self.program.markup.tags, codec.wire.xml is not None
        )
        self.index, self.lexicon = read_lexicon(vocabulary, reading)
        self.context = self._new_context()  # for callers that hold the GIL
        self._spare_contexts: list[Context] = []
        self._serials = count(1)
        self._starts: dict[Choice, Start] = {}

    def __deepcopy__(self, memo: Any) -> "Engine":
        return self  # a copy would hold the addresses of this engine's arrays, and could outlive them

    def start(self, choice: Choice) -> Start:
        """Where a turn under `choice` begins."""
        if (start := self._starts.get(choice)) is None:
            if len(self._starts) >= KEPT_CHOICES:
                self._starts = {}
            start = self._starts[choice] = self._new_start(choice)
        return start

    def borrow_context(self) -> Context:
        """One for a caller that releases the GIL, who hands it back with `return_context`."""
        try:
            return self._spare_contexts.pop()
        except IndexError:
            return self._new_context()

    def return_context(self, context: Context) -> None:
        self._spare_contexts.append(context)

    def _new_context(self) -> Context:
        return Context(self.program.tables, self.lexicon, self.allowed_words)

    def _new_start(self, choice: Choice) -> Start:
        program = self.program
        leaves = [program.leaves[name] for name in program.allowed(choice)]
        body: Body = "text" if not leaves else "text or calls" if choice.mode == "auto" else "calls"
        state = array("q", bytes(8 * program.state_words))
        state[State.PHASE] = Phase.MARKUP
        state[State.FRAME] = State.SIZE
        state[State.TOP] = State.SIZE + Frame.SIZE
        state[State.SIZE + Frame.ALIVE] = 1
        state[State.NODE] = program.markup.starts[body, choice.max_thinking != 0]
        state[State.THINKING_LEFT] = -1 if choice.max_thinking is None else choice.max_thinking
        state[State.CALLS_LEFT] = choice.max_calls or -1
        allowed = array("q", [next(self._serials), *bit_set(leaves, self.allowed_words - Allowed.SIZE)])
        return Start(choice, allowed, state, program.markup.starts[body, True])
