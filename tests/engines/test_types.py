"""What a user's type checker makes of the library. It is here because mypy takes long to read torch."""

import dataclasses
import re
import subprocess
import sys
import textwrap

import pytest
from test_docs import BLOCK, PAGES, ROOT
from transformers import GenerationConfig

from maskdecode.models.backends.array_sampling import Dials
from maskdecode.models.options import SamplingOptions

AS_A_USER = "# mypy: allow-untyped-defs, allow-incomplete-defs"

RIGHT = """
from typing import Any, Literal, assert_type

import pydantic

import maskdecode as md
from maskdecode.agent import Decoder

class Report(pydantic.BaseModel):
    city: str

model: Any
guide: md.Guide
chat = md.Conversation(model, guide, temperature=0.7, cache_bytes=1 << 20)
decoder = Decoder(model, guide, top_p=0.9)

chat.step("required", max_new_tokens=5, seed=1)
chat.step({"type": "function", "function": {"name": "f"}})
decoder.generate([1], md.auto(values={"f": {"path": md.under("a") & ["a/b"]}}), finish=True)
guide.processor([md.required(), "none"])
assert_type(chat.run("?", answer=Report, max_steps=3).value, Report | None)
assert_type(chat.run("?", answer=list[int], choice="auto").value, list[int] | None)
assert_type(chat.run("?", answer={"type": "integer"}).value, Any)
chat.run("?", answer=Literal["yes", "no"])

async def main() -> None:
    assert_type((await chat.arun("?", answer=Report)).value, Report | None)
"""

WRONG = [
    'chat.step("requried")',
    "chat.step(max_new_token=5)",
    'chat.step(temperature="low")',
    'chat.run("?", max_new_token=5)',
    'chat.run("?", answer=Report, max_step=5)',
    'chat.run("?", answer=Report).value.city',  # it is None if the run ends without one
    'coroutine = chat.arun("?", choice="requried")',
    "md.Conversation(model, guide, temprature=0.7)",
    'md.Policy({"start": "requried"})',
    "md.auto(values=3)",
    'md.specified("f", values={"f": ["a"]})',
    "md.requried()",
    'guide.processor("requried")',
    'guide.matcher("requried")',
    'guide.batch(["requried"])',
    "Decoder(model, guide, top_q=0.9)",
    'decoder.generate([1], "requried")',
    "decoder.generate([1], None, max_new_token=5)",
    "decoder.stream([1], None, max_new_token=5)",
]


def program_of(page):
    """The page's blocks, on the page's own lines."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n"))
        program += textwrap.dedent(block["code"])
    return program


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's errors by program, each with its line."""
    folder = tmp_path_factory.mktemp("programs")
    programs = {f"page_{page.stem.replace('-', '_')}": program_of(page) for page in PAGES}
    programs["usage"] = RIGHT + "\n".join(WRONG)
    for name, program in programs.items():
        (folder / f"{name}.py").write_text(f"{program}\n{AS_A_USER}\n", encoding="utf-8")
    # With the project's own settings, so that it finds the cache of `make lint`.
    done = subprocess.run([sys.executable, "-m", "mypy", folder], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return re.findall(r"(\w+)\.py:(\d+): error: (.*)", done.stdout)


def test_the_snippets_of_the_docs_pass(errors):
    found = [":".join(error) for error in errors if error[0] != "usage"]
    assert not found, "\n".join(found)


def test_each_mistake_is_caught_and_nothing_else(errors):
    lines = RIGHT.splitlines() + WRONG
    assert {lines[int(line) - 1] for name, line, _ in errors if name == "usage"} == set(WRONG)


def test_the_declared_sampling_options_are_those_that_the_backends_take():
    declared = SamplingOptions.__annotations__.keys()
    assert {field.name for field in dataclasses.fields(Dials)} <= declared <= vars(GenerationConfig()).keys()
