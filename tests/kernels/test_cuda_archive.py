"""The built kernels match their source, fit their chips, and reach the driver as their code expects."""

import ctypes
import inspect
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from maskdecode_kernels.cuda import archive
from maskdecode_kernels.cuda.kernels import ADVANCE, APPLY, MASK, STEP

AMPERE, HOPPER, LATER = archive.TARGETS
REGISTERS = 65_536  # of one multiprocessor
DEFAULT_STACK = 1_024  # bytes; for more, the driver sets memory aside for every thread that could run

every_kernel = pytest.mark.parametrize("kernel", [APPLY, ADVANCE, MASK], ids=lambda kernel: kernel.name)


@every_kernel
@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=str)
def test_a_cubin_matches_its_source_and_fits_its_chip(kernel, target):
    binary = archive.read(kernel, target)
    assert binary.code.startswith(b"\x7fELF") and f".nv.constant0.{binary.entry}\0".encode() in binary.code
    assert "maskdecode" in binary.entry  # by which compute-sanitizer is told what to check
    assert binary.registers * kernel.threads * kernel.resident_blocks <= REGISTERS
    assert binary.local_bytes <= DEFAULT_STACK


@every_kernel
def test_the_ptx_is_for_cuda_13_0_and_takes_the_launchers_words(kernel):
    binary = archive.read(kernel, LATER)
    text = binary.code.decode()
    assert ".version 9.0\n.target sm_90\n" in text and text.endswith("\0") and ".extern .func" not in text
    parameters = re.search(rf"\.entry {binary.entry}\((.*?)\)", text, re.DOTALL)[1]
    assert re.findall(r"\.param \.(\w+)", parameters) == ["u64"] * binary.parameters
    overlap = {ADVANCE: ["launch_dependents"], MASK: ["wait"], APPLY: []}
    assert re.findall(r"griddepcontrol\.(\w+)", text) == overlap[kernel]


def test_each_chip_gets_code_that_it_can_run():
    chips = {(8, 0): AMPERE, (8, 9): AMPERE, (9, 0): HOPPER, (10, 0): LATER, (12, 1): LATER}
    assert {chip: archive.target_for(chip, (13, 0)) for chip in chips} == chips
    with pytest.raises(RuntimeError, match=r"capability 7\.5, and the kernels need 8\.0"):
        archive.target_for((7, 5), (13, 2))
    with pytest.raises(RuntimeError, match=r"CUDA 12\.8, and the kernels need 13\.0"):
        archive.target_for((9, 0), (12, 8))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the kernels' package, in another place."""
    copy = shutil.copytree(archive.PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(archive, "PACKAGE", copy)
    monkeypatch.setattr(archive, "PATH", copy / "cuda" / archive.PATH.name)
    return copy


@pytest.mark.parametrize(
    "file", ["machine/machine.py", "machine/layout.py", "cuda/records.py", "cuda/build.py"]
)
def test_kernels_from_other_source_are_never_read(package, file):
    source = (package / file).read_text("utf-8")
    (package / file).write_text(source, "utf-8", newline="\r\n")
    assert archive.read(MASK, HOPPER).code
    (package / file).write_text(source + "EDITED = True\n", "utf-8")
    with pytest.raises(RuntimeError, match=f"before a change to {file}. Run `make cuda-kernels`"):
        archive.read(MASK, HOPPER)


def test_the_build_writes_what_is_read_and_refuses_another_toolchain(tmp_path, monkeypatch):
    """With the smallest kernel, and whichever toolchain the tests have."""
    pytest.importorskip("numba_cuda")
    from maskdecode_kernels.cuda import build

    shipped = archive.read(APPLY, HOPPER)
    monkeypatch.setattr(archive, "PATH", tmp_path / "built.zip")
    monkeypatch.setattr(build, "FUNCTIONS", {APPLY: build.FUNCTIONS[APPLY]})
    monkeypatch.setattr(archive, "CUDA_VERSION", (11, 0))
    with pytest.raises(SystemExit, match=r"must load on 11\.0"):
        build.main()
    monkeypatch.setattr(archive, "CUDA_VERSION", build.nvjitlink.version())
    build.main()
    built = archive.read(APPLY, HOPPER)
    assert built.code.startswith(b"\x7fELF") and built.parameters == shipped.parameters
    with zipfile.ZipFile(archive.PATH) as written:
        contents = b"".join(map(written.read, written.namelist()))
    assert b'"cuda/scores.py"' in contents and bytes(archive.PACKAGE) not in contents


@pytest.fixture
def driver(monkeypatch):
    """Stands in for the driver's functions, and notes what they are given. The bindings' types are real."""
    real = pytest.importorskip("cuda.bindings.driver")
    from maskdecode_kernels.cuda import launch

    card = SimpleNamespace(MAJOR=9, MINOR=0, OPTIN=232_448, launches=[], result=real.CUresult.CUDA_SUCCESS)

    def note(configuration, function, parameters, _):
        pointers = (ctypes.c_void_p * function.parameters).from_address(parameters)
        words = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        sizes = configuration.gridDimX, configuration.blockDimX, configuration.sharedMemBytes
        card.launches.append((function, int(configuration.hStream), sizes, configuration.numAttrs, words))
        return (card.result,)

    def find(module, entry):
        binaries = (archive.read(kernel, target) for kernel in STEP for target in archive.TARGETS)
        return 0, next(one for one in binaries if (one.code, one.entry.encode()) == (module, entry))

    functions = {
        "cuDriverGetVersion": lambda: (0, 13_000),
        "cuDeviceGetAttribute": lambda attribute, _: (0, getattr(card, attribute.name.split("_")[-1])),
        "cuModuleLoadData": lambda code: (0, code),
        "cuModuleGetFunction": find,
        "cuLaunchKernelEx": note,
    }
    for name in re.findall(r"driver\.(cu\w+)\(", inspect.getsource(launch)):
        monkeypatch.setattr(real, name, functions.get(name, lambda *_: (0,)))
    for name in ("largest_pool", "_primary_context", "_target", "_load"):
        monkeypatch.setattr(launch, name, getattr(launch, name).__wrapped__)  # without its cache
    return card


@pytest.mark.parametrize(("major", "target", "overlaps"), [(8, AMPERE, 0), (9, HOPPER, 1), (12, LATER, 1)])
def test_a_step_is_launched_from_the_code_for_its_chip(driver, major, target, overlaps):
    from maskdecode_kernels.cuda.launch import Launcher

    driver.MAJOR = major
    first, second = (archive.read(kernel, target) for kernel in STEP)
    words = [7, 2**40, *range(-1, first.parameters - 3)]
    launcher = Launcher(0, STEP, (10, 20), (7, SimpleNamespace(data_ptr=lambda: 2**40)))
    launcher(99, (3, 12), *words[2:])
    assert driver.launches == [
        (first, 99, (3, ADVANCE.threads, 80), 0, words),
        (second, 99, (12, MASK.threads, 160), overlaps, words),
    ]
    driver.result = type(driver.result).CUDA_ERROR_INVALID_VALUE
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
        launcher(99, (3, 12), *words[2:])


def test_running_the_kernels_imports_no_compiler():
    pytest.importorskip("cuda.bindings")
    code = (
        "import sys, maskdecode_kernels.cuda.launch, maskdecode_kernels.cuda.hints\n"
        "assert not {'numba', 'cuda.core'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
