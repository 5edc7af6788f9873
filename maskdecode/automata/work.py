"""The one budget of work for compiling a tool, or for checking a call. A step is about a microsecond.

Work is counted and never timed, and a cached result costs what it cost to make. So what a schema compiles
to does not depend on the machine, or on what the process has compiled before.
"""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

MAX_WORK = 1_500_000
USUAL_BYTES = 100_000  # a longer schema or call gets more in proportion
SPARED = "with the rest of its schema, it takes more work than one tool may"


class OutOfWork(Exception):
    """It ends the whole job, so nothing that relaxes a keyword catches it."""


class Work:
    __slots__ = ("cached_steps", "is_sparing", "limit", "paid", "spent", "used")

    def __init__(self, size: float = math.inf, share: float = 1, *, is_sparing: bool = False) -> None:
        """For a job of `size` bytes, which gets this `share` of the usual."""
        self.limit = share * MAX_WORK * max(size / USUAL_BYTES, 1)
        self.is_sparing = is_sparing  # it relaxes from the start all that it can
        self.spent = 0
        self.cached_steps = 0  # those of `spent` that belong to the results in `paid`
        self.paid: dict[Hashable, Any] = {}  # each cached result is paid for once
        self.used: list[Any] = []  # those that the results which are being made have asked for

    def spend(self, steps: int) -> None:
        self.spent += steps
        if self.spent > self.limit:
            raise OutOfWork


CURRENT: ContextVar[Work | None] = ContextVar("work", default=None)


@contextmanager
def metered(work: Work | None = None) -> Iterator[Work]:
    """With no `work` it keeps steps off the current job's bill, as for what is made once for a format."""
    work = work or Work()
    token = CURRENT.set(work)
    try:
        yield work
    finally:
        CURRENT.reset(token)


def spend(steps: int) -> None:
    if work := CURRENT.get():
        work.spend(steps)


def has_spent(share: float) -> bool:
    """Then what can be relaxed should be, to leave the rest for what cannot. No cached function may ask."""
    work = CURRENT.get()
    return work is not None and (work.is_sparing or work.spent > share * work.limit)
