"""Under every real chat template, a prompt shows all of the tools and all of the history."""

import functools
import json

import pytest
from prompts.test_fitting import HARD, check_histories
from support.shown import guide_under, missing, prompt_text, words_of
from support.templates import llama_cpp_templates, trl_templates

from maskdecode.prompts.chat import render
from maskdecode.prompts.shield import unshield
from maskdecode.spec.tools import read_tools

REAL = trl_templates() | llama_cpp_templates()
ASKED = [{"role": "user", "content": "Go."}]


@functools.cache
def catalogs(folder):
    tools = [
        read_tools(json.loads(path.read_text(encoding="utf-8"))) for path in sorted(folder.glob("*.json"))
    ]
    return [(each, words_of(each)) for each in tools]


@pytest.mark.parametrize("name", REAL)
def test_all_of_each_mcp_catalog_is_shown(name, data):
    codec = guide_under(REAL[name], []).engine.codec
    assert catalogs(data / "mcp")
    for tools, words in catalogs(data / "mcp"):  # as text: compiling and tokenizing would take minutes
        assert missing(words, unshield(render(codec, ASKED, tools))) == []


@pytest.mark.parametrize("name", REAL)
def test_all_of_unusual_schemas_is_shown(name):
    guide = guide_under(REAL[name], HARD)
    assert missing(words_of(guide.tools), prompt_text(guide, ASKED)) == []


@pytest.mark.parametrize("name", REAL)
def test_each_order_of_roles_is_written_with_the_tools(name):
    check_histories(REAL[name], longest=2)
