"""The CPU kernels as machine code: where it is kept, which file fits this process, and how it is linked.

A binary is one compressed object file with every kernel. It calls only Python's stable ABI and the C library,
so it serves any version of Python and numba, and llvmlite links it in memory with no C toolchain.
"""

import contextlib
import ctypes
import gzip
import hashlib
import logging
import os
import platform
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

PACKAGE = Path(__file__).resolve().parents[1]
BUILT = PACKAGE / "built"

_AVX2 = "cx16 sahf popcnt sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
_MACHINE = platform.machine().lower()

CPUS = (
    {"x86-64-v4": _AVX512, "x86-64-v3": _AVX2, "x86-64": ""}
    if _MACHINE in ("x86_64", "amd64")
    else {"generic": ""}
)
"""LLVM's name for each kind of CPU that gets a binary, best first, with the features that it needs."""

_METH_FASTCALL = 0x80
_log = logging.getLogger("maskdecode.kernels")


class BinaryError(Exception):
    """A binary could not be built or linked."""


def sources() -> list[Path]:
    """The modules that a binary is made from."""
    paths = [path for path in PACKAGE.rglob("*.py") if path.stem.isidentifier()]
    return sorted(path for path in paths if not path.is_relative_to(PACKAGE / "cuda"))


def fingerprint() -> str:
    digests = []
    for path in sources():
        name = path.relative_to(PACKAGE).as_posix()  # a kernel's symbol holds its module's name
        digests.append(hashlib.sha256(name.encode() + path.read_bytes()).digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


FINGERPRINT = fingerprint()


def file_name(cpu: str) -> str:
    return f"{FINGERPRINT}.{sys.platform}-{_MACHINE}.{cpu}.o.gz"


def usable_cpus() -> list[str]:
    """Those whose code this machine can run, best first."""
    from llvmlite import binding as llvm

    features = llvm.get_host_cpu_features() if len(CPUS) > 1 else {}
    return [cpu for cpu, needed in CPUS.items() if all(map(features.get, needed.split()))]


def build(folder: Path, cpus: Iterable[str]) -> None:
    """Write a binary for each of `cpus`. It takes a process of its own, since numba's settings are global."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    paths = [str(PACKAGE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    # numba only translates. Optimising is left to one pass over all the kernels, for each CPU.
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "NUMBA_OPT": "0", "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-P", "-m", f"{__package__}.codegen", str(folder), *cpus]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise BinaryError(f"The compiler ended with status {done.returncode}.\n{done.stderr[-2000:]}")


def build_in_place() -> None:
    """Give a checkout the binaries that a wheel would have, unless it has them."""
    current = [BUILT / file_name(cpu) for cpu in CPUS]
    for stale in set(BUILT.glob("*.o.gz")).difference(current):
        stale.unlink(missing_ok=True)
    if not all(path.exists() for path in current):
        build(BUILT, CPUS)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Binary:
    """A binary in memory, where it stays until the process ends."""

    def __init__(self, path: Path) -> None:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.path = path
        try:
            code = gzip.decompress(path.read_bytes())  # its checksum keeps a damaged file from being run
            self._linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            self._held: list[Any] = [library.export_symbol(__package__).link(self._linker, __package__)]
        except (OSError, EOFError, zlib.error, RuntimeError) as error:
            raise BinaryError(f"{path} cannot be loaded: {error}") from error
        # Python frees modules in no set order as it exits, and the functions point into what this holds.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def function(self, name: str) -> Callable[..., Any]:
        """A kernel as a built-in function. Its `self` is the type that its arrays must have."""
        symbol = self._linker.lookup(__package__, name)
        definition = _MethodDef(name.encode(), symbol[name], _METH_FASTCALL, None)
        self._held += [symbol, definition]
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), np.ndarray, None)


@cache
def loaded() -> Binary | None:
    """The binary that came with the package, or else one from the user's cache. None if there can be none."""
    try:
        _check_interpreter()
        cpu = usable_cpus()[0]
        with contextlib.suppress(BinaryError):
            return Binary(BUILT / file_name(cpu))
        return _cached(cpu)
    except (BinaryError, OSError) as error:
        _log.warning("maskdecode is using numba's JIT, which can take a minute to start: %s", error)
        return None


def _check_interpreter() -> None:
    if sys.implementation.name != "cpython" or object.__basicsize__ != 16 or np.__version__[:2] != "2.":
        raise BinaryError("Built kernels need 64-bit CPython with the GIL, and NumPy 2.")
    if not sources():
        raise BinaryError("Built kernels are checked against their source, which is not on disk.")


def _cached(cpu: str) -> Binary:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache, "maskdecode")
    path = folder / file_name(cpu)
    with contextlib.suppress(BinaryError):
        return Binary(path)

    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # processes that start together share one compile
        with contextlib.suppress(BinaryError):
            return Binary(path)
        failure = path.with_suffix(".failed")  # so that later processes do not wait for the same end
        if failure.exists():
            raise BinaryError(f"{failure} says why the kernels did not build. Delete it to try again.")
        _log.warning("maskdecode's built kernels do not fit here. Compiling them once, into %s.", folder)
        try:
            build(folder, [cpu])
        except BinaryError as error:
            failure.write_text(str(error), "utf-8")
            raise
    return Binary(path)
