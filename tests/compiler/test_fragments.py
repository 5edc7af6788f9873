"""A tool compiles once, and its fragment masks alike wherever it is placed."""

import random
import warnings
from unittest.mock import Mock

import pytest
from support.samples import OPEN_SCHEMAS, SCHEMAS, record, tools_of
from support.templates import stand_in
from support.walks import accepts, mask_row, random_walk

import maskdecode as md
from maskdecode.compiler import fragments
from maskdecode.compiler import program as program_module
from maskdecode.spec.recent import Recent

TOOLS = tools_of(SCHEMAS | OPEN_SCHEMAS)
UNENFORCED = {"name": "loose", "parameters": record({"s": {"type": "string", "pattern": r"(a)\1"}})}


@pytest.fixture
def compiled(monkeypatch):
    """The names of the tools that have been normalised, from an empty cache on."""
    names, normalise = [], fragments.normalise
    monkeypatch.setattr(fragments, "COMPILED", Recent(fragments.COMPILED.capacity))
    monkeypatch.setattr(
        fragments,
        "normalise",
        lambda name, *more, **options: names.append(name) or normalise(name, *more, **options),
    )
    return names


def call(value):
    return f'<tool_call>\n{{"name": "f", "arguments": {value}}}\n</tool_call>'


def test_only_the_tool_that_differs_is_compiled(tiny_tokenizer, compiled):
    md.compile(TOOLS, tiny_tokenizer)
    compiled.clear()
    md.compile([{"name": "new"}, *TOOLS[1:]], tiny_tokenizer)
    assert compiled == ["new"]


def test_schemas_that_python_calls_equal_are_told_apart(tiny_tokenizer):
    one, true = (md.compile(tools_of({"f": record({"a": {"const": v}})}), tiny_tokenizer) for v in (1, True))
    assert [accepts(guide, md.required(), call('{"a": true}')) for guide in (one, true)] == [False, True]
    for keys in ("ab", "ba"):
        tools = tools_of({"f": record({key: {"type": "null"} for key in keys})})
        guide = md.compile(tools, tiny_tokenizer, key_order="declared")
        assert accepts(guide, md.required(), call('{"a": null, "b": null}')) == (keys == "ab")


def test_changing_one_guides_tool_changes_no_other_guide(tiny_tokenizer):
    tools = tools_of({"f": record({"kept": {"type": "null"}})})
    md.compile(tools, tiny_tokenizer).tools[0].parameters["properties"]["kept"]["type"] = "string"
    guide = md.compile(tools, tiny_tokenizer)
    assert guide.tools[0].parameters == tools[0]["parameters"]
    assert guide.parse(call('{"kept": null}')).calls[0].errors == []


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_a_tool_masks_alike_alone_and_among_others(tiny_tokenizer, format):
    together = md.compile(TOOLS, tiny_tokenizer, format=format)
    for tool in TOOLS:
        alone, choice = md.compile([tool], tiny_tokenizer, format=format), md.specified(tool["name"])
        matchers = alone.matcher(choice), together.matcher(choice)
        for token in random_walk(alone, choice, random.Random(0)):
            first, second = (mask_row(matcher, alone.vocab_size) for matcher in matchers)
            assert (first == second).all() and all(matcher.accept(token) for matcher in matchers)


def test_extend_compiles_only_the_new_tools_and_leaves_the_old_guide(tiny_tokenizer, compiled):
    guide = md.compile(TOOLS, tiny_tokenizer, vocab_size=400)
    fragments.COMPILED.clear()
    compiled.clear()
    extended = guide.extend([{"name": "f"}])
    assert compiled == ["f"] and extended.tools[:-1] == guide.tools and extended.vocab_size == 400
    assert accepts(extended, md.required(), call("{}")) and not accepts(guide, md.required(), call("{}"))
    with pytest.raises(md.ToolError, match="both named 'f'"):
        extended.extend({"name": "f"})


def test_extend_reports_what_is_newly_unenforced(tiny_tokenizer):
    with pytest.warns(md.MaskdecodeWarning, match="'loose'"):
        guide = md.compile([], tiny_tokenizer).extend([UNENFORCED])
    with warnings.catch_warnings(action="error"):
        assert len(guide.extend([{"name": "f"}]).unenforced) == 1
    with pytest.raises(md.SchemaError, match="strict=True"):
        md.compile([], tiny_tokenizer, strict=True).extend([UNENFORCED])


def test_a_cache_drops_what_was_used_longest_ago():
    cache = Recent(10)
    for key in "abc":
        cache.put(key, key, 4)
        cache.get("a")
    cache.put("huge", "huge", 11)
    assert [cache.get(key) for key in ("a", "b", "c", "huge")] == ["a", None, "c", None] and cache.size == 8


def test_a_catalog_that_grows_by_steps_is_linked_once(tiny_tokenizer, monkeypatch):
    tools = [{"name": f"tool_{number * 7 % 40}"} for number in range(40)]
    whole, guide = md.compile(tools, tiny_tokenizer), md.compile([], tiny_tokenizer)
    link = Mock(wraps=program_module.leaf_lexeme)
    monkeypatch.setattr(program_module, "leaf_lexeme", link)
    for tool in tools:
        guide = guide.extend([tool])
    assert guide.explain('<tool_call>{"name": "tool_9", "arguments": {}}</tool_call>') is None
    assert link.call_count == 1 and (guide.engine.program.tables == whole.engine.program.tables).all()


@pytest.mark.filterwarnings("ignore:The chat template")
@pytest.mark.parametrize("names", [("a", "a[ARGS]b"), ("a[ARGS]b", "a")])
def test_extend_refuses_a_name_that_the_format_cannot_tell_from_another(names):
    vocabulary = stand_in("", markers=["[TOOL_CALLS]", "[ARGS]"])
    guide = md.compile([{"name": name} for name in (names[0], "a0", "b")], vocabulary, format="mistral-v13")
    with pytest.raises(md.ToolError, match="reads as a call to 'a'"):
        guide.extend([{"name": names[1]}])
