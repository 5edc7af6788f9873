"""vLLM on the CPU, on loopback. These tests need an environment of their own: `make test-vllm`."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

os.environ.update(
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",  # no GPU is wanted, so vLLM keeps Triton although it finds no driver
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
# Two versions of numba would overwrite each other's kernels.
os.environ.setdefault("NUMBA_CACHE_DIR", f"{sys.prefix}/numba-cache")

HERE = Path(__file__).parent
SETTINGS = {
    "PYTHONPATH": os.pathsep.join(
        [str(HERE / "plugin"), str(HERE.parents[2]), os.environ.get("PYTHONPATH", "")]
    ),
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # with any value, several workers may share one node of memory
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker stays in the engine's process
}
FLAGS = (
    "--served-model-name model --api-key key --dtype float32 --enforce-eager --max-model-len 2048 "
    "--max-num-seqs 16 --max-num-batched-tokens 512 --block-size 32 --enable-prompt-tokens-details "
    '--compilation-config {"custom_ops":["none"]} --logits-processors scripted:Script'
)


@contextmanager
def serving(model, folder, *flags):
    """A `maskdecode serve` that has started."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / "log"
    command = [sys.executable, "-m", "maskdecode.cli", "serve", str(model), "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *FLAGS.split(), *flags],
            env=os.environ | SETTINGS,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in (written := log.read_text(errors="replace")):
            assert server.poll() is None and time.monotonic() < deadline, written[-8000:]
            time.sleep(1)
        yield Server(f"http://127.0.0.1:{port}", log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class Server(NamedTuple):
    url: str
    log: Path


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from plugin.scripted import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """For the tests that script their model."""
    with serving(tiny_model, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="session")
def url(server):
    return server.url
