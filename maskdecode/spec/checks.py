"""Checks on arguments that several parts share."""

from numbers import Integral
from typing import Any

from maskdecode.errors import MaskdecodeError


def require_count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise MaskdecodeError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def require_callback(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise MaskdecodeError(f"{name} must be a function, not {value!r:.60}.")
