"""The CPU kernels as built code. Builds are of a copy of the machinery around a few small kernels."""

import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest

from maskdecode_kernels.build import binaries, jit
from maskdecode_kernels.cpu import kernels as cpu

ROOT = Path(__file__).parents[2]
MACHINERY = ("__init__", "build/__init__", "build/binaries", "build/codegen", "build/jit", "build/wrappers")
SAMPLES = """
import math

from maskdecode_kernels.build.jit import kernel, shared

@shared
def factor():
    return 2

@kernel("int64(int64)")
def scale(number):
    return factor() * number

@kernel("Tuple((float64, boolean, uint64, int32))(float32, boolean, uint64, int32)")
def mix(real, flag, large, small):
    return math.exp(real), not flag, large, small

@kernel("void(int32[:, ::1], int64[:])")
def add_rows(rows, sums):
    for row in range(len(rows)):
        for item in rows[row]:
            sums[row] += item

@kernel("int64(int64[::1], int64)")
def item(items, index):
    assert index >= 0
    return items[index]

@kernel("int64(int64[::1], int64[::1], int64)", nogil=True)
def await_answer(question, answer, patience):
    for count in range(1, patience):
        question[0] = count  # which might change the answer, so that is read again
        if answer[0]:
            break
    return answer[0]
"""
SCALE = "from maskdecode_kernels.samples import *; import sys; print(scale(21), 'numba' in sys.modules)"


def make_project(folder):
    package = folder / "kernels" / "maskdecode_kernels"
    (package / "build").mkdir(parents=True)
    for name in MACHINERY:
        shutil.copy(binaries.PACKAGE / f"{name}.py", package / f"{name}.py")
    (package / "samples.py").write_text(SAMPLES)
    (folder / "maskdecode").mkdir()
    (folder / "maskdecode" / "__init__.py").touch()
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return package


def python(folder, *arguments, **settings):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"XDG_CACHE_HOME": str(folder / "cache"), **settings}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build_wheel(project, **settings):
    pytest.importorskip("hatchling")
    done = python(project, "-m", "hatchling", "build", "-t", "wheel", **settings)
    with zipfile.ZipFile(*project.glob("dist/*.whl")) as wheel:
        wheel.extractall(project / "site")
    return project / "site", done.stderr


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    make_project(project)
    site, _ = build_wheel(project, NUMBA_DISABLE_JIT="1", NUMBA_BOUNDSCHECK="1")  # which a build ignores
    return site


@pytest.fixture
def site(built, tmp_path):
    return shutil.copytree(built, tmp_path / "site")


@pytest.fixture(scope="module", params=binaries.CPUS)
def sample(request, built):
    if request.param not in binaries.usable_cpus():
        pytest.skip("this CPU cannot run that code")
    binary = binaries.Binary(*built.glob(f"maskdecode_kernels/built/*.{request.param}.o.gz"))
    return lambda name: binary.function(f"maskdecode_kernels.samples.{name}")


@pytest.mark.skipif(jit.BOUNDS_CHECKED or jit.JIT_DISABLED, reason="these do without a binary")
def test_this_suite_runs_on_a_binary_of_this_source():
    assert jit.unchecked(cpu.fill).__self__ is np.ndarray
    assert binaries.loaded().path.name.startswith(binaries.fingerprint())


def test_a_wheel_has_code_for_each_cpu_and_runs_without_numba_or_a_word(site):
    assert len(list(site.glob("maskdecode_kernels/built/*"))) == len(binaries.CPUS)
    done = python(site, "-c", SCALE)
    assert (done.stdout.split(), done.stderr) == (["42", "False"], "")
    assert not (site / "cache").exists()


@pytest.mark.skipif(len(binaries.CPUS) == 1, reason="there is nothing to choose from")
@pytest.mark.parametrize(
    ("lacking", "best"), [("", "x86-64-v4"), ("avx512vl", "x86-64-v3"), ("bmi2", "x86-64"), ("avx", "x86-64")]
)
def test_the_code_is_chosen_by_the_cpus_features(monkeypatch, lacking, best):
    features = {name: name != lacking for name in binaries.CPUS["x86-64-v4"].split()}
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: features)
    assert binaries.usable_cpus()[0] == best


def test_numbers_pass_both_ways(sample):
    assert [sample("scale")(number) for number in (-1, np.int32(4), True, 2**61)] == [-2, 8, 2, 2**62]
    assert sample("mix")(-1.0, [], 2**64 - 1, -1) == (pytest.approx(np.exp(-1)), True, 2**64 - 1, -1)
    for wrong in [(), (1, 2), ("1",), (1.5,), (None,)]:
        with pytest.raises(TypeError):
            sample("scale")(*wrong)
    with pytest.raises(OverflowError):
        sample("scale")(2**63)


def test_arrays_pass_with_their_shapes_and_strides(sample):
    class Subclass(np.ndarray):
        pass

    rows, sums = np.arange(300, dtype=np.int32).reshape(3, 100), np.zeros(6, np.int64)
    assert sample("add_rows")(rows.view(Subclass), sums[::-2]) is None
    assert sums.tolist() == [0, 24950, 0, 14950, 0, 4950]


@pytest.mark.parametrize(
    "wrong",
    [
        [0, 0],
        bytearray(16),
        np.int64(0),
        np.zeros(2, np.int32),
        np.zeros(2, np.uint64),
        np.zeros(2, np.float64),
        np.zeros(2, np.dtype(np.int64).newbyteorder()),
        np.zeros((1, 2), np.int64),
        np.zeros(4, np.int64)[::2],
        np.frombuffer(bytes(16), np.int64),
        np.zeros(17, np.uint8)[1:].view(np.int64),
    ],
)
def test_an_array_of_another_kind_is_refused(sample, wrong):
    with pytest.raises(TypeError, match=r"samples\.item takes"):
        sample("item")(wrong, 0)


def test_an_error_in_a_kernel_is_raised(sample):
    with pytest.raises(RuntimeError, match=r"samples\.item raised"):
        sample("item")(np.zeros(1, np.int64), -1)


def test_a_nogil_kernel_lets_python_run(sample):
    question, answer = np.zeros((2, 1), np.int64)

    def respond():
        while not question[0]:
            pass
        answer[0] = 7

    thread = threading.Thread(target=respond, daemon=True)
    thread.start()
    assert sample("await_answer")(question, answer, 10**11) == 7


def test_edited_source_is_compiled_once_and_says_so(site):
    edit(site / "maskdecode_kernels/samples.py", "return 2", "return 10")
    first, second = python(site, "-c", SCALE), python(site, "-c", SCALE)
    assert first.stdout.split() == second.stdout.split() == ["210", "False"]
    assert (first.stderr.count("Compiling them once"), second.stderr) == (1, "")


def test_with_a_damaged_binary_and_no_writable_cache_numba_takes_over(site):
    for path in site.glob("maskdecode_kernels/built/*"):
        code = bytearray(path.read_bytes())
        code[len(code) // 2] ^= 1
        path.write_bytes(code)
    (site / "cache").touch()  # as a file, which stops root too
    done = python(site, "-c", SCALE)
    assert (done.stdout.split(), done.stderr.count("numba's JIT")) == (["42", "True"], 1)


def test_a_failed_build_stops_neither_the_install_nor_the_kernels_and_is_not_repeated(tmp_path):
    edit(make_project(tmp_path) / "build/codegen.py", "    gc.disable()", "    sys.exit('no compiler')")
    site, log = build_wheel(tmp_path)
    assert "The kernels were not built" in log and "no compiler" in log
    first, second = python(site, "-c", SCALE), python(site, "-c", SCALE)
    assert first.stdout.split() == second.stdout.split() == ["42", "True"]
    assert "no compiler" in first.stderr and "Compiling" not in second.stderr


@pytest.mark.parametrize("setting", ["NUMBA_BOUNDSCHECK", "NUMBA_DISABLE_JIT"])
def test_the_debugging_settings_pass_over_the_binary(site, setting):
    code = (
        "import numpy; from maskdecode_kernels.samples import item\n"
        "try: item(numpy.zeros(9, int)[:1], 1)\n"
        "except IndexError: print('caught')"
    )
    assert python(site, "-c", code, **{setting: "1"}).stdout.split() == ["caught"]
