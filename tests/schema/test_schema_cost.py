"""One budget of work for a tool and for a check, and one of memory. Work is counted here, never timed."""

import gc
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from support.schemas import INTEGER, STRING, as_argument, errors, gaps, guide_for, passes, record
from support.syntaxes import SYNTAXES, turn_in
from support.walks import random_walk

import maskdecode as md
from maskdecode.automata import backtracking, cache, dfa, work
from maskdecode.runtime.budget.token_budget import STEP_EFFORT, TOKEN_EFFORT
from maskdecode.runtime.cursor import Cursor
from maskdecode.testing import ScriptedModel
from maskdecode_kernels.automata.dfa import Arc

sys.path.insert(0, str(Path(__file__).parents[2]))

from bench import costly

UNCHECKED = ["the arguments could not be checked: that takes more work than one call may"]


def subsets(number, length=12):
    return {**STRING, "pattern": f"{chr(0x100 + number)}.{{{length}}}$"}


@pytest.fixture
def small_budget(monkeypatch):
    """What is compiled under it must not stay in the cache."""
    monkeypatch.setattr(work, "MAX_WORK", 100_000)
    yield
    cache.COMPILED.clear()


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(case=costly.CASES)
def test_a_costly_schema_is_refused_or_keeps_its_promises(case, tiny_tokenizer, small_budget):
    guide = costly.compiled(case.parameters(3_000), case.syntax, tiny_tokenizer)
    if guide is None or not guide.allowed(md.auto()):
        return
    assert guide.parse(case.call(3_000)).calls[0].name == "f"
    choice = md.required(max_calls=1, max_thinking=0)
    (call,) = guide.parse(random_walk(guide, choice, random.Random(0))).calls
    assert guide.unenforced or not call.errors


@pytest.mark.parametrize("format", ["hermes", "qwen-xml"])
def test_the_same_patterns_are_relaxed_whatever_was_compiled_before(format, tiny_tokenizer):
    parameters = record(**{f"p{n}": subsets(n, 7) for n in range(80)})
    cold = gaps(guide := guide_for(parameters, tiny_tokenizer, format=format))
    assert 0 < len(cold) < 80
    number = int(cold[0][0].removeprefix("/properties/p"))
    assert passes(guide, {f"p{number}": "a"}) and errors(guide, {f"p{number}": "a"})
    assert not errors(guide, {f"p{number}": chr(0x100 + number) + "a" * 7})
    assert gaps(guide_for(parameters | {"title": "warm"}, tiny_tokenizer, format=format)) == cold


def test_a_pattern_that_takes_all_the_work_is_relaxed(tiny_tokenizer):
    guide = guide_for(as_argument(subsets(0)), tiny_tokenizer, format="qwen-xml")
    assert gaps(guide) == [("/properties/v", "pattern")]


def test_listed_objects_count_as_the_schemas_that_they_become(tiny_tokenizer, small_budget):
    few, many = ({"enum": [{f"k{n}": [n]} for n in range(count)]} for count in (200, 300))
    assert passes(guide_for(as_argument(few), tiny_tokenizer), {"v": {"k7": [7]}})
    with pytest.raises(md.LimitError, match="steps of work"):
        guide_for(as_argument(many), tiny_tokenizer)


def test_dropped_guides_leave_no_more_than_the_cache_holds(tiny_tokenizer, monkeypatch):
    cache.COMPILED.clear()
    monkeypatch.setattr(cache.COMPILED, "capacity", 1 << 20)
    for number in range(30):
        guide_for(as_argument(subsets(number, 7)), tiny_tokenizer)
    gc.collect()
    letters = {0x100 + number for number in range(30)}
    kept = letters & {int(first) for each in dfa._ALIVE.values() for first in each.arcs[:, Arc.FIRST]}
    assert 0 < cache.COMPILED.size <= 1 << 20 and 0 < len(kept) < 15


def test_nested_unevaluated_properties_are_checked_once_for_each_level(tiny_tokenizer):
    parameters = record(a=INTEGER)
    for _ in range(25):
        parameters = {"allOf": [parameters], "unevaluatedProperties": False}
    guide = guide_for(parameters, tiny_tokenizer)
    assert errors(guide, {"a": 1}) == []
    assert "unexpected" in errors(guide, {"a": 1, "b": 2})[0]


def test_a_call_that_takes_too_long_to_check_stands_only_on_an_exact_mask(tiny_tokenizer, small_budget):
    items = {"type": "array", "items": {"anyOf": [{"const": n} for n in range(20)]}}
    exact, relaxed = (
        guide_for(as_argument(items | more), tiny_tokenizer) for more in ({}, {"contains": {"const": 0}})
    )
    assert errors(exact, {"v": [19] * 500}) == []
    assert errors(exact, {"v": [19] * 500 + [20]}) == UNCHECKED
    assert errors(relaxed, {"v": [19] * 500}) == UNCHECKED


def test_a_pattern_that_backtracks_without_end_fails_its_call(tiny_tokenizer, monkeypatch):
    monkeypatch.setattr(backtracking, "PATIENCE", 0.05)
    guide = guide_for(as_argument({**STRING, "pattern": r"^(a+)+\1$"}), tiny_tokenizer)
    assert errors(guide, {"v": "aa"}) == []
    assert errors(guide, {"v": "a" * 60 + "!"}) == UNCHECKED


@pytest.mark.parametrize("format", SYNTAXES, ids=lambda format: format.name)
def test_undeclared_keys_are_closed_in_time_with_bounded_work(format, tiny_tokenizer):
    guide = guide_for({"additionalProperties": STRING}, tiny_tokenizer, format=format)
    wanted = tiny_tokenizer.encode(turn_in(format, ("f", {f"key{n}": "v" for n in range(9)})))
    cursor = Cursor.begin(guide.engine, md.specified("f", max_thinking=0), [], budget=len(wanted) * 2 // 3)
    stepper = cursor._here().token_budget.routes.stepper
    while not cursor.finished:
        scores, before = np.zeros((1, guide.vocab_size), np.float32), stepper.steps
        scores[0, wanted[cursor.length]] = 9
        cursor = cursor.accept([int(cursor.mask(scores).argmax())])
        assert stepper.steps - before < STEP_EFFORT + 2 * TOKEN_EFFORT
    (call,) = guide.parse(cursor.output).calls
    assert cursor.length <= cursor.rules.budget and len(call.arguments) > 2 and not call.errors


def test_a_token_is_not_refused_first_and_allowed_later(tiny_tokenizer):
    """A search that gave up has left its caches, with which a second would get further."""
    names = {"pattern": "^[a-z0-9]{2,5}$"}
    guide = guide_for(
        {"additionalProperties": STRING, "minProperties": 12, "propertyNames": names}, tiny_tokenizer
    )
    wanted = {"name": "f", "arguments": {f"key{n}": "value " * 40 for n in range(9)}}
    chat = md.Conversation(ScriptedModel([wanted]), guide)
    chat.user("Go.")
    (call,) = chat.step(md.required(), max_new_tokens=500, finish=True).calls
    assert call.cut_short and len(call.arguments) >= 12


def test_many_values_are_compiled_once(tiny_tokenizer):
    guide = guide_for(as_argument(STRING), tiny_tokenizer, format="qwen-xml")
    choice = md.required(values={"f": {"v": [f"value {n * n}" for n in range(30_000)]}})
    assert guide.engine.start(choice) is guide.engine.start(choice)


def test_the_search_for_costly_inputs_runs(tiny_tokenizer, tmp_path):
    tiny_tokenizer.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "bench.costly", "--tokenizer", tmp_path, "--examples", "1"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert [line.split()[0] for line in printed.splitlines()] == list(costly.Cost._fields)
