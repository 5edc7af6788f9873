"""How large one tool's schema may be. layout.py has the kernels' own limits; docs/schemas.md states both."""

from collections.abc import Hashable

from maskdecode.automata.work import CURRENT, Work
from maskdecode.errors import LimitError

MAX_STEPS = 100_000
"""Subschemas read, plus combinations of them tried, plus keys laid out, plus a tenth of the listed values."""

MAX_COMBINATIONS = 1_024
"""Alternatives for one value that come from multiplying unions together."""

MAX_CHAIN = 100
"""`$ref`, `allOf`, `anyOf` and `oneOf` followed in a row, with no object or array in between."""

MAX_COUNT = 2**31 - 1
"""Lengths and counts are kept in 32-bit registers."""

RELAXING_SHARE = 0.4
"""Of a tool's work. Past it no more patterns and ranges are built, and no form is built again."""

_STEP_COST = 5  # in steps of that work


class Budget:
    """Meters the work on one tool, so that an exponential schema is refused rather than waited for."""

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.left = MAX_STEPS
        self._work = CURRENT.get() or Work()
        self._paid: set[Hashable] = set()

    def spend_once(self, work: Hashable, steps: int, path: str) -> None:
        """For work whose result is cached."""
        if work not in self._paid:
            self._paid.add(work)
            self.spend(steps, path)

    def spend(self, steps: int, path: str) -> None:
        self.left -= steps
        if self.left < 0:
            raise self.refusal(
                path,
                f"is past the limit of {MAX_STEPS:,} subschemas, keys and combinations of branches. Each "
                "anyOf or oneOf under an allOf multiplies them; flatten those, or split the tool",
            )
        self._work.spend(_STEP_COST * steps)

    def refusal(self, path: str, complaint: str) -> LimitError:
        place = path if len(path) <= 120 else f"{path[:60]}...{path[-57:]}"
        return LimitError(f"The schema of tool {self.tool!r}, at {'#' + place!r}, {complaint}.")
