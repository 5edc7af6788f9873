"""JSON pointers, by which errors and reports name a place in a schema or a value."""

from collections.abc import Iterable
from functools import reduce


def pointer(path: str, step: str | int) -> str:
    """`path` one step further down."""
    return f"{path}/{str(step).replace('~', '~0').replace('/', '~1')}"


def pointer_to(steps: Iterable[str | int]) -> str:
    return reduce(pointer, steps, "")


def steps_of(path: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in path.split("/")[1:]]
