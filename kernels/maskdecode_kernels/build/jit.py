"""How functions become machine code. numba is imported only where something has to be compiled."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from maskdecode_kernels.build import binaries

Function = TypeVar("Function", bound=Callable[..., Any])
Namespace = TypeVar("Namespace", bound=type)

Words = Any
"""Integers that can be indexed: a pointer in compiled code; an array under bounds checks or with no JIT."""

word: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Widens a narrow integer, so that the function it is passed to is compiled for one type only."""


def _is_switched_on(setting: str) -> bool:
    return f"NUMBA_{setting}" in os.environ and bool(vars(importlib.import_module("numba").config)[setting])


BOUNDS_CHECKED, JIT_DISABLED = _is_switched_on("BOUNDSCHECK"), _is_switched_on("DISABLE_JIT")

# Nothing here allocates or divides by zero, so reference counts and division checks are left out.
# Bounds checks need whole arrays, and those need the counts.
OPTIONS: Any = {"_nrt": BOUNDS_CHECKED, "error_model": "numpy"}


class Kernel(NamedTuple):
    name: str  # with its module's
    function: Callable[..., Any]
    signature: str
    options: dict[str, bool]
    entry: Any  # what callers hold: a partial that is aimed at the code once it loads, or numba's dispatcher


_unregistered: list[tuple[Callable[..., Any], bool]] = []
_unloaded: list[Kernel] = []
_loading = threading.Lock()


def constants(namespace: Namespace) -> Namespace:
    """Turn a class of integers into a module, whose attributes numba folds at compile time."""
    module = ModuleType(namespace.__name__, namespace.__doc__)
    vars(module).update({name: value for name, value in vars(namespace).items() if name.isupper()})
    return cast(Namespace, module)


def shared(function: Function, *, is_inlined: bool = False) -> Function:
    """Plain Python that is compiled into whichever CPU or CUDA kernel calls it."""
    _unregistered.append((function, is_inlined))
    if "numba.extending" in sys.modules:  # as it is in any module that compiles
        _register_shared()
    return function


def inlined(function: Function) -> Function:
    """A shared function that is always copied into its callers: for the body of a hot loop."""
    return shared(function, is_inlined=True)


def kernel(signature: str, **options: bool) -> Callable[[Function], Function]:
    """An entry point from Python. It takes numbers and arrays by position, and refuses any of another type.

    It returns nothing, a number or a tuple of numbers. Compiled code calls `shared` functions, not kernels.
    """

    def declare(function: Function) -> Function:
        if JIT_DISABLED:
            return function

        def load_and_call(*arguments: Any) -> Any:
            load_kernels()
            return entry(*arguments)

        name = f"{function.__module__}.{function.__qualname__}"
        is_ours = name.startswith(f"{binaries.PACKAGE.name}.")  # a binary has no others
        entry = partial(load_and_call) if is_ours else _dispatcher(function, options)
        _unloaded.append(Kernel(name, function, signature, options, entry))
        return cast(Function, entry)

    return declare


def load_kernels() -> None:
    """Load the kernels' machine code, which is compiled first if none fits."""
    with _loading:
        for declared in list(_unloaded):
            if isinstance(declared.entry, partial):
                declared.entry.__setstate__((_code(declared), (), {}, None))  # type: ignore[attr-defined]
            else:
                _compile(declared.entry, declared.signature)
            del _unloaded[0]


def unchecked(entry: Function) -> Function:
    """The shortest way into a kernel, for a caller that is sure of its argument types."""
    if _unloaded:
        load_kernels()
    code = getattr(entry, "func", entry)
    overloads = getattr(code, "overloads", None)
    return next(iter(overloads.values())).entry_point if overloads else cast(Function, code)


def prepare_numba() -> list[Kernel]:
    """Tell numba of every shared function and intrinsic. Returns the kernels that are not yet loaded."""
    for path in binaries.sources():
        parts = path.relative_to(binaries.PACKAGE.parent).with_suffix("").parts
        importlib.import_module(".".join(parts).removesuffix(".__init__"))
    _register_shared()
    return list(_unloaded)


def _register_shared() -> None:
    from numba.extending import register_jitable

    while _unregistered:
        function, is_inlined = _unregistered.pop()
        register_jitable(**OPTIONS, forceinline=is_inlined)(function)


def _code(declared: Kernel) -> Any:
    binary = None if BOUNDS_CHECKED else binaries.loaded()
    if binary:
        return binary.function(declared.name)
    return _compile(_dispatcher(declared.function, declared.options), declared.signature)


def _dispatcher(function: Callable[..., Any], options: dict[str, bool]) -> Any:
    import numba

    # numba's cache notices a change to a kernel's own file, but not to the files that it calls.
    function.__qualname__ += f"_{binaries.FINGERPRINT}_{BOUNDS_CHECKED:d}"
    dispatcher = numba.njit(**OPTIONS | options)(function)
    with contextlib.suppress(RuntimeError):  # no writable cache folder
        dispatcher.enable_caching()
    return dispatcher


def _compile(dispatcher: Any, signature: str) -> Any:
    prepare_numba()
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher
