"""Runs the Python blocks of README.md and docs/*.md: each page in one namespace, in a folder of its own.

A comment on the line above a block's fence changes that:

    <!-- needs: gpu -->       the block runs only where there is one, so later blocks cannot rely on it
    <!-- needs: server -->    the block is only compiled
    <!-- not run: REASON -->  the same, for any other reason

If a page has `text` blocks right behind its code, they are all that it prints.
"""

import re
import shutil
import sys
import textwrap
import tomllib
import types
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(
    r"^(?: *<!-- (?P<mark>[^\n]*?) -->\n+)?(?P<indent> *)```(?:python|py)\n(?P<code>.*?)^(?P=indent)```",
    re.MULTILINE | re.DOTALL,
)
OUTPUT = re.compile(r"```python\n(?:(?!```).)*```\n\n```text\n(.*?)```", re.DOTALL)


def blocks(page):
    """Each block's mark, and its code, compiled so that a traceback names the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"])
        yield block["mark"], compile(source, str(page), "exec")


def runs_here(mark):
    if mark is None:
        return True
    assert re.fullmatch(r"needs: (gpu|server)|not run: .+", mark), f"unknown mark {mark!r}"
    return mark == "needs: gpu" and torch.cuda.is_available()


def run_page(page, monkeypatch):
    """Returns the page's namespace. It is a real module, where pydantic can look up annotations."""
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for mark, code in blocks(page):
        if runs_here(mark):
            exec(code, vars(module))
    return vars(module)


def loading_once(load):
    loaded = {}

    def from_pretrained(*arguments, **options):
        key = repr(
            (arguments, sorted((name, str(one).removeprefix("torch.")) for name, one in options.items()))
        )
        if key not in loaded or getattr(loaded[key], "device", torch.device("cpu")).type != "cpu":
            loaded[key] = load(*arguments, **options)  # anew if an earlier page moved it to a GPU
        return loaded[key]

    return from_pretrained


@pytest.fixture(scope="module")
def shared_models():
    with pytest.MonkeyPatch.context() as patch:
        for loader in (AutoModelForCausalLM, AutoTokenizer):
            patch.setattr(loader, "from_pretrained", loading_once(loader.from_pretrained))
        yield


@pytest.mark.usefixtures("shared_models")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda p: p.name
)
def test_a_pages_python_runs(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run_page(page, monkeypatch)
    if shown := OUTPUT.findall(page.read_text(encoding="utf-8")):
        assert capsys.readouterr().out == "".join(shown)


def test_marks_decide_which_blocks_run(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nran = [1]\n```\n"
        "<!-- needs: server -->\n```python\nran += [2]\n```\n"
        "<!-- needs: gpu -->\n\n```python\nran += [3]\n```\n"
        "- An item:\n  ```python\n  ran += [4]\n  ```\n"
    )
    assert run_page(page, monkeypatch)["ran"] == ([1, 3, 4] if torch.cuda.is_available() else [1, 4])
    page.write_text("<!-- needs: gup -->\n```python\npass\n```\n")
    with pytest.raises(AssertionError, match="unknown mark"):
        run_page(page, monkeypatch)


def test_links_between_pages_lead_somewhere():
    def prose(page):
        return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))

    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", prose(page))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}".rstrip("#"))
    assert not broken


def test_the_install_without_torch_lists_every_other_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    names = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"]} - {"torch", "transformers"}
    assert f"pip install {' '.join(sorted(names))}\n" in (ROOT / "docs/tools.md").read_text(encoding="utf-8")
