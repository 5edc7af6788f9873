"""The trace of a turn that is given as tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from maskdecode.parser.trace import Trace
from maskdecode.runtime.engine import Engine
from maskdecode.spec.choice import Choice
from maskdecode_kernels.machine.layout import Token


class TokenTrace(Trace):
    """A turn from its very start, as far as `choice` allows whole tokens, with no limit on thinking."""

    def __init__(self, engine: Engine, choice: Choice, tokens: Sequence[int]) -> None:
        start = engine.start(choice).with_free_thinking()
        count = _leading_text_tokens(engine, tokens)
        spellings = engine.codec.vocabulary.spellings
        pieces = [spellings[token] for token in tokens[:count]]
        self.offsets = [0, *accumulate(map(len, pieces))]  # of each legal token, and behind the last

        super().__init__(start.program, start.state, start.allowed)
        if not self.feed(b"".join(pieces)):
            del self.offsets[bisect_right(self.offsets, len(self.text)) :]
            whole_tokens = bytes(self.text[: self.offsets[-1]])
            super().__init__(start.program, start.state, start.allowed)
            self.feed(whole_tokens)
        elif count < len(tokens) and tokens[count] in engine.codec.end_ids and self.may_end:
            self.offsets.append(len(self.text))

    @property
    def length(self) -> int:
        """The number of tokens that were legal, with the end token."""
        return len(self.offsets) - 1

    def tokens_within(self, start: int, stop: int) -> range:
        """The indices of the tokens that hold any of these bytes."""
        first = bisect_right(self.offsets, start) - 1
        return range(first, min(bisect_left(self.offsets, stop), self.length))


def _leading_text_tokens(engine: Engine, tokens: Sequence[int]) -> int:
    ids = np.array(tokens, np.int64)
    is_known = (ids >= 0) & (ids < engine.vocab_size)
    is_text = is_known & (engine.lexicon.kinds.take(ids, mode="clip") == Token.TEXT)
    return len(ids) if is_text.all() else int(is_text.argmin())
