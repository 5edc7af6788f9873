"""Every kernel compiles for an H100, with or without a GPU. `pytest -s` shows what each one uses."""

import re
from types import SimpleNamespace

import pytest

pytest.importorskip("numba_cuda")

from maskdecode_kernels.cuda import build, kernels

H100 = (9, 0)
REGISTERS = 65_536  # of one multiprocessor
DEFAULT_STACK = 1_024  # bytes; for more, the driver sets memory aside for every thread that could run


@pytest.mark.parametrize("name", ["APPLY", "ADVANCE", "MASK"])
def test_cuda_kernel_compiles_to_an_sm_90_cubin(name, monkeypatch):
    # numba asks the current device which chip a device function is for, even when it has been told.
    card = SimpleNamespace(compute_capability=H100)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)
    kernel = getattr(kernels, name)
    code, log = build.compile_cubin(kernel, H100)
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    local_bytes = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|cumulative stack)", log)))
    print(f"\n{kernel.function.__name__}: {registers} registers, {local_bytes} bytes of local memory")
    assert code.startswith(b"\x7fELF") and f"'{build.entry_name(code).decode()}' for 'sm_90'" in log
    assert registers * kernel.threads * kernel.resident_blocks <= REGISTERS
    assert local_bytes <= DEFAULT_STACK


def test_cuda_cubins_are_compiled_once_and_need_no_writable_folder(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(build, "compile_cubin", lambda *_: compiled.append(1) or build.Cubin(b"code", ""))
    (tmp_path / "file").touch()
    for folder, compiles in ((tmp_path / "new", 1), (tmp_path / "new", 1), (tmp_path / "file" / "in", 2)):
        monkeypatch.setattr("numba.config.CACHE_DIR", str(folder))
        assert build.cached_cubin(kernels.APPLY, H100) == b"code" and len(compiled) == compiles
