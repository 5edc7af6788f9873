"""What only a new process shows: its imports, its cache folder, and the kernels as plain Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_loads_neither_torch_nor_transformers():
    code = "import sys, maskdecode; print(*{'torch', 'transformers', 'numba.cuda'} & set(sys.modules))"
    assert python("-c", code).strip() == ""


def test_importing_loads_no_kernel():
    code = "import sys, maskdecode; print('llvmlite' in sys.modules)"
    assert python("-c", code).strip() == "False"


def test_a_kernel_runs_where_no_cache_folder_is_writable(tmp_path):
    blocked = tmp_path / "__pycache__"  # as a file, which stops root too
    blocked.touch()
    script = tmp_path / "script.py"
    script.write_text(
        "from maskdecode_kernels.build.jit import kernel, load_kernels\n"
        "double = kernel('int64(int64)')(lambda number: 2 * number)\n"
        "load_kernels()\n"
        "print(double(21), double.stats.cache_path)\n"
    )
    folders = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(blocked))
    assert python(script, **folders).split() == ["42", "None"]


def test_the_kernels_pass_as_plain_python_where_numpy_checks_their_bounds():
    files = [TESTS / name for name in ("test_apply.py", "batches/test_batch.py", "test_matcher.py")]
    quick = "not (forced or (rows_follow and not one) or return_to or wrong_row)"
    assert " passed" in python("-m", "pytest", "-q", "-k", quick, *files, NUMBA_DISABLE_JIT="1")


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import maskdecode as md
from maskdecode.cli import main

guide = md.compile([{"name": "f"}], md.Vocabulary([*(bytes([n]) for n in range(256)), b"<e>"], end_ids=[256]))
for use in (
    guide.processor,
    lambda: md.Conversation(object(), guide),
    lambda: __import__("maskdecode.hosts.continuous_batching"),
    lambda: guide.batch([md.auto()], device="cuda"),
):
    try:
        use()
    except ModuleNotFoundError as error:
        print(error)
sys.stderr = sys.stdout
assert main(["run", "--model", "any", "--tools", sys.argv[1]]) == main(["check", "--model", "any"]) == 2
"""


def test_what_needs_torch_or_transformers_says_how_to_get_them():
    lines = python("-c", WITHOUT_TORCH, TESTS.parents[1] / "examples" / "tools.json").splitlines()
    both = "torch transformers"
    assert [line.partition("pip install ")[2] for line in lines] == [
        *[both] * 3,
        "torch",
        both,
        "transformers",
    ]


INTERRUPTED = """
import faulthandler, signal, threading, time
from maskdecode.runtime.batches.threads import run_together

faulthandler.dump_traceback_later(60, exit=True)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for microseconds in range(1, 400):
    try:
        signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
        while True:
            run_together([lambda: time.sleep(1e-4)] * 2)
    except KeyboardInterrupt:
        pass
run_together([threading.Barrier(2).wait] * 2)
print("both ran")
"""


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer signal")
def test_real_interrupts_leave_the_helpers_at_hand_and_let_the_process_end():
    assert python("-c", INTERRUPTED).strip() == "both ran"
