"""How functions become numba code."""

import contextlib
import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
Namespace = TypeVar("Namespace", bound=type)

Words = Any
"""Integers that can be indexed: a pointer in compiled code; an array under bounds checks or with no JIT."""

word: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Widens a narrow integer, so that the function it is passed to is compiled for one type only."""

BOUNDS_CHECKED = bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]

# Nothing here allocates or divides by zero, so reference counts and division checks are left out.
# Bounds checks need whole arrays, and those need the counts.
OPTIONS: Any = {"_nrt": BOUNDS_CHECKED, "error_model": "numpy"}

# numba's cache notices a change to a kernel's own file, but not to the files that it calls.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_BUILD = hashlib.sha256(_SOURCES + bytes([BOUNDS_CHECKED])).hexdigest()[:12]


def constants(namespace: Namespace) -> Namespace:
    """Turn a class of integers into a module, whose attributes numba folds at compile time."""
    module = ModuleType(namespace.__name__, namespace.__doc__)
    vars(module).update({name: value for name, value in vars(namespace).items() if name.isupper()})
    return cast(Namespace, module)


def shared(function: Function) -> Function:
    """Plain Python that is compiled into whichever CPU or CUDA kernel calls it."""
    return cast(Function, register_jitable(**OPTIONS)(function))


_unloaded: list[tuple[Any, str]] = []
_loading = threading.Lock()


def kernel(signature: str, **options: bool) -> Callable[[Function], Function]:
    """An entry point from Python, kept on disk where a folder is writable. Call `load_kernels` before it."""

    def declare(function: Function) -> Function:
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return function
        function.__qualname__ += f"_{_BUILD}"
        dispatcher = numba.njit(**OPTIONS | options)(function)
        with contextlib.suppress(RuntimeError):  # no writable cache folder
            dispatcher.enable_caching()
        _unloaded.append((dispatcher, signature))
        return cast(Function, dispatcher)

    return declare


def load_kernels() -> None:
    """Compile the kernels, or load them from disk. From then on they refuse arguments of other types."""
    with _loading:
        while _unloaded:
            dispatcher, signature = _unloaded[-1]
            dispatcher.compile(signature)
            dispatcher.disable_compile()
            _unloaded.pop()


@cache
def unchecked(loaded: Function) -> Function:
    """A kernel without numba's check of its argument types, which is a quarter of a short call."""
    overloads = getattr(loaded, "overloads", None)  # there are none without the JIT
    return next(iter(overloads.values())).entry_point if overloads else loaded
