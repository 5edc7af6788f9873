"""The one cache of what schemas compile to, for the whole process: automata, and the fragments of tools."""

import sys
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from maskdecode.automata.dfa import Dfa
from maskdecode.automata.work import CURRENT, Work, metered
from maskdecode.spec.recent import Recent

KEPT_BYTES = 128 << 20
COMPILED: Recent[Hashable, Any] = Recent(KEPT_BYTES)

_ENTRY_BYTES = 600
_EDGE_BYTES, _STATE_BYTES = 160, 200  # with the tuples that Python reads them from
_COLLECTIONS = tuple, list, frozenset

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Entry(NamedTuple):
    key: Hashable
    result: Any
    steps: int  # beside those of its parts
    parts: tuple["_Entry", ...]  # the cached results that it was made from
    size: int  # in bytes, with its parts and without automata
    automata: dict[Hashable, int]  # all that it keeps alive, with their bytes


def cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps results in COMPILED, and bills each job for them as if it had made them itself."""

    @wraps(function)
    def look_up(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        key = function, arguments, *options.items()
        if (work := CURRENT.get()) is None:
            with metered():
                return look_up(*arguments, **options)
        if (entry := work.paid.get(key)) is None:
            if (entry := COMPILED.get(key)) is None:
                entry = _make(key, lambda: function(*arguments, **options), work)
            else:
                _pay(entry, work)
        work.used.append(entry)
        result: Result = entry.result
        return result

    return look_up


def automata_of(entries: Iterable[_Entry]) -> dict[Hashable, int]:
    automata: dict[Hashable, int] = {}
    for entry in entries:
        automata |= entry.automata
    return automata


def _make(key: tuple[Any, ...], make: Callable[[], Any], work: Work) -> _Entry:
    first, own_before = len(work.used), work.spent - work.cached_steps
    result = make()
    steps = work.spent - work.cached_steps - own_before
    parts = tuple({id(part): part for part in work.used[first:]}.values())
    del work.used[first:]
    automata = automata_of(parts)
    size = _ENTRY_BYTES + _weigh([*key[1:], result], automata) + sum(part.size for part in parts)
    entry = work.paid[key] = _Entry(key, result, steps, parts, size, automata)
    work.cached_steps += steps
    COMPILED.put(key, entry, size, automata)
    return entry


def _pay(entry: _Entry, work: Work) -> None:
    work.paid[entry.key] = entry
    for part in entry.parts:
        if part.key not in work.paid:
            _pay(part, work)
    if entry.steps:
        work.cached_steps += entry.steps
        work.spend(entry.steps)


def _weigh(items: list[Any], automata: dict[Hashable, int]) -> int:
    """The bytes of `items` and all within them, but for automata, which go to `automata`."""
    size = 0
    for item in items:
        if item is None or isinstance(item, int):
            continue
        if isinstance(item, Dfa):
            automata[item] = _EDGE_BYTES * len(item.arcs) + _STATE_BYTES * item.states
            continue
        size += sys.getsizeof(item)
        if isinstance(item, _COLLECTIONS):
            items += item
        elif isinstance(item, dict):
            items += item.items()
        elif hasattr(item, "__dataclass_fields__"):
            items += vars(item).values()
    return size
