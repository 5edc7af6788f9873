"""Checks on arguments that several parts share."""

from numbers import Integral

from maskdecode.errors import MaskdecodeError


def require_count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise MaskdecodeError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)
