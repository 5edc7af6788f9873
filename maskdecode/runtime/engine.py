"""A program bound to a vocabulary, with all that its sequences share: starts, caches and device copies."""

from array import array
from itertools import count
from typing import Any, NamedTuple, Protocol

from maskdecode.compiler.fragments import report_unenforced
from maskdecode.compiler.markup import Body
from maskdecode.compiler.per_turn import program_under
from maskdecode.compiler.program import Program
from maskdecode.compiler.tables import bit_set
from maskdecode.parser.codec import Codec
from maskdecode.parser.streaming import Stream
from maskdecode.spec.choice import Choice
from maskdecode.spec.recent import Recent
from maskdecode.tokens.lexicon import Reading, read_lexicon
from maskdecode_kernels.build.jit import load_kernels
from maskdecode_kernels.machine.layout import Allowed, State, Style, set_words
from maskdecode_kernels.machine.machine import enter_markup

KEPT_CHOICES = 512
KEPT_BYTES = 32 << 20
"""An engine keeps the starts of its latest choices, and fewer of those that have tables of their own."""

_serials = count(1)


class Start(NamedTuple):
    """A choice as run-time data, and a state under it. Nobody writes to its arrays."""

    choice: Choice
    program: Program  # whose tables `allowed` points to
    allowed: array  # an Allowed record
    state: array
    thinking_node: int  # where the turn would start if the choice let it think

    def with_free_thinking(self) -> "Start":
        """For reading a whole turn again, of which the prompt may have written a think block."""
        state = self.state[:]
        state[State.THINKING_LEFT] = -1
        enter_markup(self.program.tables.data, state, self.thinking_node)
        return self._replace(state=state)

    def __deepcopy__(self, memo: Any) -> "Start":
        return self


class Engine:
    """Safe to share between threads."""

    def __init__(self, codec: Codec, strict: bool = False) -> None:
        """With `strict`, a choice is refused if the mask cannot enforce its values or its answer."""
        self.strict = strict
        self.codec, self.program, self.vocab_size = codec, codec.program, codec.vocab_size
        self.mask_words = set_words(codec.vocab_size)
        self.device_copies: dict[Any, Any] = {}  # by device

        load_kernels()
        vocabulary = codec.vocabulary
        tag_ids = frozenset({vocabulary.markup.get(tag, -1) for tag in codec.tags} & vocabulary.control)
        syntax, prose_tags = self.program.syntax, self.program.markup.tags
        has_python = bool((syntax.top.style | syntax.nested.style) & Style.PYTHON)
        self._reading = Reading(
            codec.vocab_size, codec.end_ids, tag_ids, prose_tags, syntax.top.stops, has_python
        )
        self.index, self.lexicon = read_lexicon(vocabulary, self._reading)
        self._serial = next(_serials)
        self._starts: Recent[Choice, Start] = Recent(KEPT_BYTES)

    def __deepcopy__(self, memo: Any) -> "Engine":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("A batch or a processor cannot be pickled. Pickle its guide, and make a new one.")

    def start(self, choice: Choice) -> Start:
        """Where a turn under `choice` begins."""
        if (start := self._starts.get(choice)) is None:
            start = self._new_start(choice)
            own_bytes = 0 if start.program is self.program else start.program.tables.nbytes
            own_bytes = min(own_bytes, KEPT_BYTES // 4)  # or the slowest to compile would never be kept
            self._starts.put(choice, start, KEPT_BYTES // KEPT_CHOICES + own_bytes)
        return start

    def reads_like(self, other: "Engine") -> bool:
        """Whether each token means the same to both, so that their sequences can share a batch."""
        return self.index is other.index and self._reading == other._reading

    def program_for(self, choice: Choice) -> Program:
        """The guide's program, with the values and the answer of `choice`."""
        return self.start(choice).program if choice.values or choice.answer else self.program

    def codec_for(self, choice: Choice | None) -> Codec:
        """What reads a turn under `choice`, or else under the tools' own schemas."""
        return self.codec if choice is None else self.codec.under(self.program_for(choice))

    def stream(self, choice: Choice | None, after: Any = None) -> Stream:
        return Stream(self.codec_for(choice), after=after, choice=choice)

    def addresses(self, start: Start, state: array) -> tuple[int, int, int]:
        """The first arguments of a kernel that steps `state`, for a caller that holds the GIL."""
        context = self.lexicon.contexts(len(state)).shared
        return context.address, start.allowed.buffer_info()[0], state.buffer_info()[0]

    def _new_start(self, choice: Choice) -> Start:
        program, tables_serial = self.program, self._serial
        if choice.values or choice.answer:
            (program, unenforced), tables_serial = program_under(program, choice), next(_serials)
            report_unenforced(unenforced, self.strict, "`parse` checks a turn in full, given its choice.")
        leaves = [program.leaves[name] for name in program.allowed(choice)]
        body: Body = "text" if not leaves else "text or calls" if choice.mode == "auto" else "calls"
        if program.answer and program.answer.is_bare:
            body = "bare text or nothing" if program.answer.may_be_empty else "bare text"
        elif program.answer:
            body = "answer or calls" if leaves else "answer"
        state = program.first_state(body, may_think=program.may_think(choice))
        state[State.THINKING_LEFT] = -1 if choice.max_thinking is None else choice.max_thinking
        state[State.CALLS_LEFT] = choice.max_calls or -1
        allowed = array("q", [0] * Allowed.SIZE + bit_set(leaves, set_words(len(program.leaves))))
        allowed[Allowed.SERIAL], allowed[Allowed.TABLES_SERIAL] = next(_serials), tables_serial
        allowed[Allowed.TABLES], allowed[Allowed.TABLE_WORDS] = (
            program.tables.ctypes.data,
            len(program.tables),
        )
        return Start(choice, program, allowed, state, program.markup.starts[body, True])


class HasEngine(Protocol):
    """Such as a guide."""

    engine: Engine
