"""Packs one folder that runs `bench.gpu` on a machine with no network."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from bench.gpu.options import ROOT
from maskdecode_kernels.cuda import archive
from maskdecode_kernels.cuda.kernels import APPLY

MOST_MIB = 60
BESIDE_THE_WHEEL = ("bench", "examples", "tests", "pyproject.toml")
DATA = (
    "bfcl/catalog-500.json",
    "bfcl/multiple.jsonl",
    "bfcl/possible_answer/multiple.jsonl",
    "cases.jsonl",
    "mcp",
    "tokenizers/mistral-v3",
    "tokenizers/qwen3",
)
ON_THE_MACHINE = {"numba", "numpy", "torch", "transformers"}
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("1", "2014", *(f"_2_{minor}" for minor in range(17, 35)))]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu.kit", description="Pack the kit for a GPU machine.")
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", required=True, help="as for the benchmarks")
    add("--out", type=Path, metavar="DIR", default=ROOT / "gpu-kit", help="(default: gpu-kit)")
    add("--python", default="3.12", metavar="VERSION", help="that machine's (default: %(default)s)")
    options = parser.parse_args(argv)
    kit = options.out
    if missing := [name for name in DATA if not (options.data / name).exists()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}")
    if kit.exists() and {path.name for path in kit.iterdir()} - {"data", "project", "run", "wheels"}:
        parser.error(f"{kit} holds more than a kit, and would be emptied. Name another folder with --out")

    archive.read(APPLY, archive.TARGETS[0])  # stale kernels fail here, and not on the other machine

    shutil.rmtree(kit, ignore_errors=True)
    _copy(ROOT, _project_files(), kit / "project")
    _copy(options.data, [file for name in DATA for file in _files(options.data, name)], kit / "data")
    shutil.copy(Path(__file__).with_name("run"), kit)
    _gather_wheels(kit / "wheels", options.python)
    mib = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file()) / 2**20
    if mib > MOST_MIB:
        sys.exit(f"{kit} takes {mib:.1f} MiB, which is over its limit of {MOST_MIB}.")
    print(f"{kit} takes {mib:.1f} MiB. On the GPU machine: {kit.name}/run OUT [PART...]")


def _project_files() -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *BESIDE_THE_WHEEL]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [Path(name) for name in names if (ROOT / name).is_file()]


def _files(root: Path, name: str) -> list[Path]:
    return [path.relative_to(root) for path in (root / name, *(root / name).rglob("*")) if path.is_file()]


def _copy(source: Path, files: list[Path], target: Path) -> None:
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, target / file)


def _gather_wheels(folder: Path, python: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    lacking = [need for need in project["dependencies"] if re.split(r"[^\w-]", need)[0] not in ON_THE_MACHINE]
    (xgrammar,) = [need for need in project["optional-dependencies"]["bench"] if need.startswith("xgrammar")]
    _pip("wheel", "--no-deps", f"--wheel-dir={folder}", str(ROOT))
    download = ["download", "--only-binary=:all:", f"--dest={folder}", f"--python-version={python}"]
    download += [f"--platform={platform}" for platform in PLATFORMS]
    _pip(*download, *lacking, "apache-tvm-ffi")  # the rest of what xgrammar needs is there
    _pip(*download, "--no-deps", xgrammar)  # or it would bring torch


def _pip(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


if __name__ == "__main__":
    main()
