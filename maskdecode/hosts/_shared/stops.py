"""Stop strings, in a text that arrives in pieces."""

from collections.abc import Sequence


def before_stop(text: str, stops: Sequence[str]) -> str:
    """`text` up to the first stop string in it."""
    end = min((text.index(stop) for stop in stops if stop in text), default=len(text))
    return text[:end]


def before_partial_stop(text: str, stops: Sequence[str]) -> str:
    """`text` without an end that the next piece could make a stop string."""
    longest = max(map(len, stops), default=0)
    for end in range(max(len(text) - longest, 0), len(text)):
        if any(stop.startswith(text[end:]) for stop in stops):
            return text[:end]
    return text
