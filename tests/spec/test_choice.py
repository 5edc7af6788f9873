import fnmatch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskdecode.errors import ChoiceError
from maskdecode.spec.choice import Choice, as_choice, auto, none, required, select, specified

NAMES = ["browser_open", "browser_click", "shell_run", "read", "read_file", "a*", "ab", "x[0].y?"]
CATALOG = {name: index for index, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        (auto(), NAMES),
        (required(), NAMES),
        (none(), []),
        (auto(exclude="*"), []),
        (specified("read"), ["read"]),
        (specified("read*"), ["read", "read_file"]),
        (specified("shell_run", "browser_*", "browser_open"), NAMES[:3]),
        (specified("*_*", exclude=["*_open", "read_file"]), ["browser_click", "shell_run"]),
        (specified("a*"), ["a*"]),
        (specified("x[0]*?"), ["x[0].y?"]),
    ],
    ids=repr,
)
def test_select(choice, allowed):
    assert [NAMES[index] for index in select(choice, CATALOG)] == allowed


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab*", min_size=1, max_size=6), st.text("ab", min_size=1, max_size=6))
def test_patterns_mean_what_they_do_in_a_shell(pattern, name):
    if fnmatch.fnmatchcase(name, pattern):
        assert select(auto(pattern), {name: 7}) == [7]
    else:
        with pytest.raises(ChoiceError, match="matches no tool"):
            select(auto(pattern), {name: 7})


def function(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("value", "choice"),
    [
        (None, auto()),
        ("auto", auto()),
        ("required", required()),
        ("none", none()),
        (function("f"), specified("f")),
        ({"type": "function", "name": "f"}, specified("f")),
        (
            {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": [function("f"), function("g")]},
            },
            auto("f", "g"),
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "f"}]},
            specified("f"),
        ),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, none()),
        ({"type": "any"}, required()),
        ({"type": "none"}, none()),
        ({"type": "auto", "disable_parallel_tool_use": True}, auto(max_calls=1)),
        ({"type": "tool", "name": "f", "disable_parallel_tool_use": True}, specified("f", max_calls=1)),
    ],
)
def test_openai_and_anthropic_values(value, choice):
    assert as_choice(value) == choice


def test_equal_choices_are_one_key():
    choices = [auto("a", exclude="b", max_calls=2), auto("a", exclude=["b"], max_calls=np.int64(2))]
    assert len({*choices, Choice("auto", ["a"], ["b"], 2)}) == 1
    assert repr(choices[1]) == "auto('a', exclude=('b',), max_calls=2)"
    assert repr(none(max_thinking=0)) == "none(max_thinking=0)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: as_choice("requierd"), "Did you mean 'required'"),
        (lambda: as_choice("read_file"), r"specified\(name\)"),
        (lambda: Choice("specifed", ("a",)), "Did you mean 'specified'"),
        (lambda: as_choice(required), "Pass the result of"),
        (lambda: as_choice({"type": "function"}), "names no tool"),
        (lambda: as_choice({"type": "allowed_tools", "mode": "required", "tools": []}), "cannot leave empty"),
        (lambda: specified(), r"use required\(\)"),
        (lambda: specified(["a", "b"]), "Unpack"),
        (lambda: auto(""), "non-empty"),
        (lambda: auto(exclude=3), "non-empty string"),
        (lambda: as_choice({"name": "read_file"}), 'has no "type"'),
        (lambda: auto(max_calls=0), "max_calls takes .*not 0"),
        (lambda: auto(max_calls=True), "max_calls takes .*not True"),
        (lambda: auto(max_calls=2**31), "whole number"),
        (lambda: auto(max_thinking=-1), "max_thinking takes .*not -1"),
        (lambda: auto(max_thinking=1.5), "whole number"),
        (lambda: select(specified("read_fiel"), CATALOG), "Did you mean 'read_file'"),
        (lambda: select(specified("brwoser_*"), CATALOG), r"Did you mean 'browser_\*'"),
        (lambda: select(specified("browser_"), CATALOG), r"Did you mean 'browser_\*'"),
        (lambda: select(specified("zzzzzz"), CATALOG), "The tools are 'browser_open'"),
        (lambda: select(auto(exclude="Shell_*"), CATALOG), r"Did you mean 'shell_\*'"),
        (lambda: select(required(exclude="*"), CATALOG), "leaves no tool"),
        (lambda: select(required(), {}), "there are no tools"),
    ],
)
def test_a_bad_choice_names_its_cause(make, message):
    with pytest.raises(ChoiceError, match=message):
        make()
