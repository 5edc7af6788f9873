"""The rules of the source that import-linter does not hold, and the examples in its docstrings."""

import ast
import doctest
import importlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import maskdecode as md

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for folder in ("maskdecode", "kernels")
    for path in sorted((ROOT / folder).rglob("*.py"))
}
TREES = {path: ast.parse(source) for path, source in SOURCES.items()}

NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}

# Other libraries' private names. Each is read in one module, whose tests fail clearly when it changes.
FOREIGN = {
    "maskdecode/models/backends/transformers/sampling.py": {
        "_get_logits_processor",
        "_prepare_generation_config",
        "_prepare_special_tokens",
    },
    "maskdecode/runtime/batches/cuda_batch.py": {"_C", "_cuda_getCurrentRawStream"},
    "kernels/maskdecode_kernels/build/wrappers.py": {"_getvalue"},  # every CPU kernel is built through it
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLES


def borrowed_private_names(tree):
    own, read = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                own.add(name)
            case ast.Attribute(
                value=ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super")), attr=name
            ):
                own.add(name)
            case ast.Attribute(attr=name) | ast.alias(name=name):
                read.add(name)
    return set(filter(is_private, read - own))


def test_no_module_reads_anothers_private_names():
    assert {path: names for path, tree in TREES.items() if (names := borrowed_private_names(tree))} == FOREIGN


def test_a_public_name_stands_for_one_class():
    places = defaultdict(list)
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and not is_private(node.name):
                places[node.name].append(path)
    del places["MaskedModel"]  # each framework has its own
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_stack_is_inspected_only_for_what_generate_withholds():
    signs = ("_getframe", "currentframe", "inspect.stack", "walk_stack")
    found = [path for path, source in SOURCES.items() if any(sign in source for sign in signs)]
    assert found == ["maskdecode/models/backends/transformers/speculate.py"]


@pytest.mark.parametrize("path", [path for path, source in SOURCES.items() if ">>> " in source])
def test_a_modules_examples_run(path, smol_tokenizer):
    module = importlib.import_module(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."))
    guide = md.compile([{"name": "get_time"}], smol_tokenizer)
    scope = {"md": md, "np": np, "tokenizer": smol_tokenizer, "guide": guide}
    assert doctest.testmod(module, extraglobs=scope, optionflags=doctest.ELLIPSIS).failed == 0
