"""The kernels as they ship: one zip file, with their code for each target and the digests of their source."""

import hashlib
import json
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from maskdecode_kernels.cuda.kernels import GpuKernel

PATH = Path(__file__).with_name("built.zip")
PACKAGE = Path(__file__).parents[1]
MANIFEST = "manifest.json"

CUDA_VERSION = (13, 0)
"""Of the toolchain. A driver refuses the PTX of a toolchain that is newer than itself."""


class Target(NamedTuple):
    """A cubin runs on the chips of one major capability. The driver assembles PTX for any later chip."""

    capability: tuple[int, int]
    is_cubin: bool

    def __str__(self) -> str:
        return ("sm_{}{}.cubin" if self.is_cubin else "compute_{}{}.ptx").format(*self.capability)


TARGETS = Target((8, 0), is_cubin=True), Target((9, 0), is_cubin=True), Target((9, 0), is_cubin=False)


class GpuCode(NamedTuple):
    code: bytes
    entry: str  # the kernel's mangled name
    parameters: int  # each is a word
    registers: int | None = None  # these two are known only of a cubin
    local_bytes: int | None = None


def target_for(capability: tuple[int, int], driver_version: tuple[int, int]) -> Target:
    if driver_version < CUDA_VERSION:
        raise RuntimeError(
            "The driver is for CUDA {}.{}, and the kernels need {}.{} or later.".format(
                *driver_version, *CUDA_VERSION
            )
        )
    for target in TARGETS:
        if target.capability <= capability and (target.capability[0] == capability[0] or not target.is_cubin):
            return target
    raise RuntimeError(
        "The GPU has compute capability {}.{}, and the kernels need {}.{} or later.".format(
            *capability, *TARGETS[0].capability
        )
    )


def read(kernel: GpuKernel, target: Target) -> GpuCode:
    """Refuses code from any other source than the package's, since it would misread the tables."""
    name = _member_name(kernel, target)
    with zipfile.ZipFile(PATH) as archive:
        manifest = json.loads(archive.read(MANIFEST))
        if changed := [file for file, digest in manifest["sources"].items() if _digest(file) != digest]:
            raise RuntimeError(
                f"The CUDA kernels were built before a change to {', '.join(changed)}. "
                "Run `make cuda-kernels`."
            )
        return GpuCode(archive.read(name), **manifest["binaries"][name])


def digests(sources: Iterable[Path]) -> dict[str, str | None]:
    return {file: _digest(file) for file in sorted(path.relative_to(PACKAGE).as_posix() for path in sources)}


def write(binaries: Mapping[tuple[GpuKernel, Target], GpuCode], sources: Mapping[str, str | None]) -> None:
    """The file holds no date and no path, so that the same source gives the same bytes."""
    facts = {_member_name(*key): binary._asdict() for key, binary in binaries.items()}
    members = {name: binary.pop("code") for name, binary in facts.items()}
    members[MANIFEST] = json.dumps({"sources": sources, "binaries": facts}, indent=1).encode()
    with zipfile.ZipFile(PATH, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_LZMA)


def _member_name(kernel: GpuKernel, target: Target) -> str:
    return f"{kernel.name}.{target}"


def _digest(file: str) -> str | None:
    """Of the text, so that a checkout's line ends do not count."""
    path = PACKAGE / file
    return hashlib.sha256(path.read_text("utf-8").encode()).hexdigest() if path.exists() else None
