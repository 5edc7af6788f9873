"""The checks on users' arguments that every layer shares."""

import operator
from collections.abc import Sequence
from typing import Any

from maskdecode.errors import MaskdecodeError, MaskError


def whole_number(
    name: str,
    value: Any,
    *,
    least: int = 1,
    most: int | None = None,
    takes_bool: bool = False,
    error: type[MaskdecodeError] = MaskdecodeError,
) -> int:
    """`value` as an int. It may be NumPy's or torch's. `takes_bool` is for uses like `rollback(rejected)`."""
    try:
        number = None if isinstance(value, bool) and not takes_bool else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        span = f"from {least:,} up" if most is None else f"from {least:,} to {most:,}"
        raise error(f"{name} takes whole numbers {span}, not {value!r:.60}.")
    return number


def token_ids(name: str, given: Any, vocab_size: int | None = None) -> list[int]:
    """The ids of one sequence, from a list, an array or a tensor. With `vocab_size`, all are below it."""
    try:
        ids = list(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))
    except TypeError:
        raise MaskError(
            f"{name} takes the token ids of one row: a flat list of integers, not {given!r:.60}. Pass one "
            "sequence, such as out[0]."
        ) from None
    if ids and vocab_size is not None:
        for extreme in (min(ids), max(ids)):
            token_id(extreme, vocab_size)
    return ids


def token_id(given: Any, vocab_size: int) -> int:
    try:
        return whole_number("token", given, least=0, most=vocab_size - 1, takes_bool=True)
    except MaskdecodeError:
        raise MaskError(
            f"{given!r:.60} is not a token id: those run from 0 to {vocab_size - 1}. Pass ids from the "
            "guide's own tokenizer; if the model's logits are wider, compile with vocab_size=."
        ) from None


def require_option(name: str, value: Any, options: Sequence[str]) -> None:
    if value not in options:
        raise MaskdecodeError(f"{name} is {value!r}: pass {' or '.join(map(repr, options))}.")


def require_callback(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise MaskdecodeError(f"{name} must be a function, not {value!r:.60}.")
