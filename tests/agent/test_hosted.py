import copy
import json
import re

import pytest

from maskdecode.agent import first_difference, routing_key, with_breakpoints
from maskdecode.errors import MaskdecodeError

READ = {"name": "read", "description": "Read.", "input_schema": {"type": "object", "required": []}}
WRITE = {"name": "write", "description": "Write.", "input_schema": {"type": "object"}}
SHUFFLED_READ = dict(reversed(READ.items()))
MARK = {"type": "ephemeral"}


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def request(system="Be brief.", tools=(READ, WRITE), messages=("hi",)):
    return {"tools": list(tools), "system": system, "messages": chat(*messages)}


def marked(messages):
    return [at for at, message in enumerate(messages) if "cache_control" in json.dumps(message)]


def test_breakpoints_end_the_system_prompt_and_the_last_two_requests():
    messages = [{"role": "system", "content": "Be brief."}, *chat("a", "b", "c", "d", "e")]
    untouched = copy.deepcopy(messages)
    result = with_breakpoints(messages)
    assert marked(result) == [0, 3, 5]
    assert result[0]["content"] == [{"type": "text", "text": "Be brief.", "cache_control": MARK}]
    assert messages == untouched
    assert marked(with_breakpoints(result + chat("x", "f", "g")[1:])) == [0, 5, 7]


def test_breakpoints_on_a_request_skip_blocks_that_cannot_hold_one():
    blocks = [{"type": "tool_result", "content": "ok"}, {"type": "text", "text": ""}]
    result = with_breakpoints(request(messages=[blocks]))
    assert result["system"][0]["cache_control"] == MARK
    assert ["cache_control" in block for block in result["messages"][0]["content"]] == [True, False]
    assert with_breakpoints([]) == []


def test_the_routing_key_depends_on_the_prefix_alone():
    key = routing_key(request())
    assert key == routing_key(with_breakpoints(request(tools=[WRITE, SHUFFLED_READ], messages="abc")))
    assert key == routing_key(
        {"tools": [READ, WRITE], "messages": [{"role": "system", "content": "Be brief."}]}
    )
    assert len({key, routing_key(request(system="Be long.")), routing_key(request(tools=[READ]))}) == 3


def test_appending_and_moving_breakpoints_is_no_difference():
    assert first_difference(with_breakpoints(request()), request(messages=["hi", "yes", "more"])) is None
    assert first_difference("abc", "abcd") is None


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("before", "after", "where", "cause"),
    [
        (request("Now: 2025-01-02T10:00:01."), request("Now: 2025-01-02T10:00:07."), "system", "timestamp"),
        ("It is Monday, March 3, 2025.", "It is Tuesday, March 4, 2025.", "the text", "timestamp"),
        ("Today Date: 26 Jul 2024", "Today Date: 27 Jul 2024", "the text", "timestamp"),
        ("t=1735812001 go", "t=1735812345 go", "the text", "timestamp"),
        (
            "run 0f8fad5b-d9cb-469f-a165-70867728950e",
            "run 7c9e6679-7425-40de-944b-e07fc1f90ae7",
            "",
            "random id",
        ),
        (request(), request(tools=[SHUFFLED_READ, WRITE]), "tools[0]", "key order"),
        ('x {"a": {"p": 1}, "ab": 2} y', 'x {"ab": 2, "a": {"p": 1}} y', "the text", "key order"),
        (calling('{"a": 1, "b": 2}'), calling('{"b": 2, "a": 1}'), "messages[0]", "key order"),
        (calling('{"a":1}'), calling('{"a": 1}'), "messages[0]", "whitespace"),
        (request(), request(tools=[WRITE, READ]), "tools[0]", "tool order"),
        (request(), request(tools=[READ]), "tools[1]", "tool list"),
        (request(), request(tools=[READ, {**WRITE, "description": "No."}]), "tools[1]", "tool list"),
        ("<tools>\nread\nwrite\n</tools> hi", "<tools>\nwrite\n</tools> hi", "the text", "tool list"),
        (chat("at 10:00", "yes"), chat("at 10:00", "no"), "messages[1].content", "edit"),
        (chat("a", "b"), chat("a"), "messages[1]", "edit"),
    ],
)
def test_the_first_difference_names_its_place_and_cause(before, after, where, cause):
    difference = first_difference(before, after)
    assert difference.where.startswith(where)
    assert difference.cause == cause
    assert difference.before != difference.after
    assert cause in str(difference)


def test_token_ids_are_refused_with_the_fix():
    with pytest.raises(MaskdecodeError, match="decode token ids"):
        first_difference([1, 2], [1, 3])


@pytest.mark.parametrize(
    "prompt",
    [
        [{"role": "user", "content": 3}],
        [{"role": "system", "content": {"type": "text", "text": "A block outside a list."}}],
        {"messages": [], "tools": 3},
    ],
)
@pytest.mark.parametrize(
    "function", [with_breakpoints, routing_key, lambda each: first_difference(each, each)]
)
def test_a_request_of_the_wrong_shape_is_refused(function, prompt):
    with pytest.raises(MaskdecodeError, match="list"):
        function(prompt)


def test_null_fields_of_an_sdk_are_compared_like_any_other():
    request = {"tools": [{"name": "a", "function": None}], "messages": [], "system": [{"text": None}]}
    assert first_difference(request, request) is None
    assert first_difference(request, {"messages": []}).before == "a"


@pytest.mark.parametrize(
    ("field", "value"),
    [("model", "large"), ("tool_choice", {"type": "any"}), ("thinking", {"type": "enabled"})],
)
def test_a_changed_setting_is_named(field, value):
    difference = first_difference(request(), request() | {field: value})
    assert (difference.where, difference.cause) == (field, "setting")
    assert first_difference(request() | {field: value}, request() | {field: value}) is None
    assert first_difference(request(), request() | {"tool_choice": {"type": "auto"}}) is None


@pytest.mark.parametrize("automatic", [{}, {"cache_control": MARK}])
@pytest.mark.parametrize(("hours", "kept"), [(0, 0), (2, 1), (3, 2), (4, 4)])
def test_there_are_at_most_four_marks_and_an_hour_is_kept(hours, kept, automatic):
    def block(place, **fields):
        return fields | {"cache_control": MARK | ({"ttl": "1h"} if place < hours else {})}

    result = [{"type": "tool_result", "content": [block(3, type="text", text="ok")]}]
    tools, system = [block(0, **READ), block(1, **WRITE)], [block(2, type="text", text="Be brief.")]
    written = json.dumps(with_breakpoints(request(system, tools, ["a", "b", result]) | automatic))
    lasts_an_hour = ["1h" in mark for mark in re.findall(r'"cache_control": ({.*?})', written)]
    kept -= bool(automatic) and hours == 3  # the tools share the system prompt's mark
    assert lasts_an_hour == [True] * kept + [False] * (4 - kept)
