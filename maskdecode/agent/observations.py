"""How a handler's result is written out for the model."""

import dataclasses
import json
import random
from typing import Any

_LAYOUTS = (
    "{result}",
    "{tool} returned:\n{result}",
    "Result of {tool}:\n{result}",
    "[{tool}]\n{result}",
    "{result}\n(from {tool})",
    "Output:\n{result}",
)


class Variation:
    """Seeded variety in the frame around a result, since a model imitates a context that repeats itself."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._previous = ""

    def lay_out(self, tool: str, result: str) -> str:
        """`result`, unchanged, in another frame than the last one."""
        self._previous = self._random.choice([each for each in _LAYOUTS if each != self._previous])
        return self._previous.format(tool=tool, result=result)


def as_text(result: Any) -> str:
    """Text as it is, an exception as its type and message, and anything else as JSON."""
    try:
        text = _written(result)
    except Exception as error:  # the call has had its effect, so the model must still hear of it
        text = f"The result is a {type(result).__name__} that cannot be written out: {error!r}"
    # File names from the OS can hold lone surrogates, which no tokenizer takes.
    return text.encode(errors="backslashreplace").decode()


def _written(result: Any) -> str:
    if isinstance(result, BaseException):
        return f"{type(result).__name__}: {result}"
    if isinstance(result, bytes | bytearray):
        return result.decode(errors="backslashreplace")
    if isinstance(result, str):
        return result
    try:
        return json.dumps(result, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError):  # keys that JSON lacks, or a cycle
        return repr(result)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)  # a set's own order differs between processes
    return value.tolist() if hasattr(value, "tolist") else str(value)
