"""Tells that the model wants to write prose where the mask takes none, so that this never leads to a call."""

from collections.abc import Sequence

from maskdecode.errors import ChoiceError
from maskdecode.runtime.matcher import Matcher
from maskdecode.spec.choice import none
from maskdecode_kernels.machine.layout import Markup, State

_SIGNS_OF_MARKUP = b"<[{("


def may_be_prose(matcher: Matcher, *, may_answer: bool) -> bool:
    """Whether the turn stands where a call may begin, but an answer or its end may come as well."""
    return matcher.part == "markup" and (may_answer or _may_call_again(matcher))


def is_prose(matcher: Matcher, written: Sequence[int], token: int) -> bool:
    """Whether the masked `token` would begin prose. `matcher` stands behind `written`, the turn so far."""
    engine = matcher.engine
    spelling = engine.codec.vocabulary.spell([token]).strip()
    if token in engine.codec.end_ids:
        spelling = b"."
    if token >= engine.vocab_size or not spelling:
        return False
    if _may_call_again(matcher):
        return spelling[0] not in _SIGNS_OF_MARKUP
    try:
        Matcher(engine, engine.start(none(max_thinking=matcher.position.choice.max_thinking)), written)
    except ChoiceError:  # a call has begun
        return False
    # A thought or a stray tag is no call either.
    opening = engine.codec.format.opening.encode()
    return not (spelling.startswith(opening) or opening.startswith(spelling))


def _may_call_again(matcher: Matcher) -> bool:
    """Behind a call, unless that was the last which the turn may hold."""
    position = matcher.position
    may_end = position.program.tables[position.state[State.NODE] + Markup.MAY_END]
    return bool(may_end) and position.state[State.CALLS_LEFT] != 0 and position.choice.mode != "none"
