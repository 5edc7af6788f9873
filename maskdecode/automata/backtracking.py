"""Searches for the patterns that have no automaton. That may take exponential time, so it is cut off.

Of the engines at hand only `regex` can be stopped. An ECMAScript pattern is first written in its syntax.
"""

import re
import time
from contextlib import suppress

import regex

from maskdecode.automata.cache import cached
from maskdecode.automata.character_sets import WORD, Characters
from maskdecode.automata.dfa import TooManyStates
from maskdecode.automata.regex_syntax import Anchor, OneOf, UnsupportedPattern, pattern_tokens
from maskdecode.automata.work import OutOfWork, spend

PATIENCE = 0.5
"""Seconds, for all the searches of one check."""

MAX_UNROLLED = 100_000
"""`regex` writes a repeat out as often as its least count says, in some 300 bytes for each atom."""

_CHARACTER_COST = 10  # in steps of work, to compile
_UNLIKE_PYTHON = re.compile(r"\[\[|\[:\^?[a-z]+:\]|--|&&|~~|\|\|")  # nested sets, which it misreads
_BACK_REFERENCE = re.compile(r"\\(?:(\d+)|k<(.+)>)")
_PIECE = re.compile(r"\{(?P<count>\d+)(?:,\d*)?\}|\[(?:\\.|[^\\\]])*\]|\\.|.", re.DOTALL)


class Searcher:
    """For one check. Once its time is spent it raises `OutOfWork`."""

    def __init__(self) -> None:
        self._seconds_left = PATIENCE

    def finds(self, pattern: str, text: str) -> bool | None:
        """None if the pattern is neither ECMAScript's nor Python's."""
        if (compiled := _compiled(pattern)) is None:
            return None
        start = time.thread_time()
        try:
            return compiled.search(text, timeout=max(self._seconds_left, 0)) is not None
        except (TimeoutError, MemoryError):
            raise OutOfWork from None
        finally:
            self._seconds_left -= time.thread_time() - start


@cached
def _compiled(pattern: str) -> regex.Pattern[str] | None:
    try:
        source = "".join(map(_as_python, pattern_tokens(pattern)))
    except TooManyStates:
        raise OutOfWork from None
    except UnsupportedPattern:
        source = pattern.replace("\\z", "\\Z")
        if not _is_python(source):
            return None
    spend(_CHARACTER_COST * len(source))
    if _unrolled_size(source) > MAX_UNROLLED:
        raise OutOfWork
    with suppress(regex.error, OverflowError, RecursionError, ValueError):
        return regex.compile(source, regex.VERSION0, cache_pattern=False)
    return None


def _is_python(pattern: str) -> bool:
    """`regex` takes more than `re`, such as recursion, which no author of a schema means."""
    spend(len(pattern))
    with suppress(re.error, OverflowError, RecursionError, ValueError):
        return not _UNLIKE_PYTHON.search(pattern) and bool(re.compile(pattern))
    return False


def _as_python(token: Anchor | OneOf | str) -> str:
    if isinstance(token, OneOf):
        return _class_of(token.characters)
    if isinstance(token, Anchor):
        return _ANCHORS[token]
    if reference := _BACK_REFERENCE.fullmatch(token):
        group = reference[1] or reference[2]
        return f"(?({group})\\g<{group}>)"  # in ECMAScript, a group that took no part matches nothing
    return token


def _class_of(characters: Characters) -> str:
    ranges = (f"{re.escape(chr(first))}-{re.escape(chr(last))}" for first, last in characters)
    return f"[{''.join(ranges)}]" if characters else "(?:(?!))"


_WORD = _class_of(WORD)
_BOUNDARY = f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))"
_ANCHORS = {
    Anchor.START: r"\A",
    Anchor.END: r"\Z",
    Anchor.BOUNDARY: _BOUNDARY,
    Anchor.NO_BOUNDARY: f"(?!{_BOUNDARY})",
}


def _unrolled_size(source: str) -> int:
    sizes, last = [0], 0  # of each open group so far, and of the latest atom or group
    for piece in _PIECE.finditer(source):
        if piece["count"]:
            repeated = last * max(int(piece["count"][:10]), 1)
            sizes[-1] += repeated - last
            last = repeated
        elif piece[0] == "(":
            sizes.append(0)
        else:
            last = 1 + sizes.pop() if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)
