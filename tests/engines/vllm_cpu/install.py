"""Installs vLLM for the CPU into the running environment: enough for its loader and sampler, not its engine.

vLLM's wheel requires CUDA builds of torch and of several kernel libraries, so it is installed without
its requirements, and those that need no GPU are then read from its metadata.
"""

import re
import subprocess
import sys
from importlib import invalidate_caches, metadata
from pathlib import Path

WITHOUT_REQUIREMENTS = [
    "vllm==0.36.0",
    "xgrammar==0.2.9",
    "compressed-tensors==0.20.1",
    "openai-agents==0.24.0",
]
SKIPPED = re.compile(
    r"torch|xgrammar|compressed-tensors|nvidia-|PyNvVideoCodec|flashinfer|tilelang|nvtx|fastsafetensors"
    r"|instanttensor|quack-kernels|tokenspeed|humming-kernels|apache-tvm"
)


def install(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *arguments], check=True)


if __name__ == "__main__":
    install("--no-deps", *WITHOUT_REQUIREMENTS)
    invalidate_caches()
    needed = [
        each for each in metadata.requires("vllm") if "extra ==" not in each and not SKIPPED.match(each)
    ]
    project = str(Path(__file__).parents[3])
    install(
        "--no-warn-conflicts",
        "torch==2.13.0",
        "triton",
        "apache-tvm-ffi",
        "griffelib",
        "loguru",
        "pytest",
        *needed,
        "--editable",
        project,
    )
