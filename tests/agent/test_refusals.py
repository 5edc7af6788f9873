"""No call runs that the model did not mean, and what is no change of meaning goes through."""

import asyncio
import json
import logging
import re
import warnings
from typing import Literal

import pytest
from pydantic import BaseModel
from support.agent_models import call_text, random_model, scripted_model, tool
from support.syntaxes import SYNTAXES, turn_in

import maskdecode as md
from maskdecode.agent import Decoder, Event
from maskdecode.runtime.respelling import is_respelling
from maskdecode.testing import ScriptedModel

STRING = {"type": "string"}
ROOMS = ["kitchen", "living_room", "hall", "Hall-2", "audit_logs", "A", "SALES", "sales"]
OPTIONS = {"path": STRING, "backup": STRING, "tags": {"type": "array", "items": STRING}}
TOOLS = [
    tool("refund", amount={"type": "number"}),
    tool("ask_manager", amount={"type": "number"}),
    {"name": "delete_file", "parameters": {"properties": OPTIONS, "required": ["path"]}},
    tool("delete_folder", path=STRING),
    tool("lamp", room=STRING),
]
LIMIT = {"refund": {"amount": {"minimum": 1, "maximum": 89.99}}}
GO = [{"role": "user", "content": "Go."}]


class Outcome(BaseModel):
    done: bool


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def pairs(calls):
    return [call(each.name, **each.arguments) for each in calls]


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture(scope="module", params=SYNTAXES, ids=lambda format: format.name)
def any_guide(request, tiny_tokenizer):
    with warnings.catch_warnings(action="ignore"):  # the template writes another format
        return md.compile(TOOLS, tiny_tokenizer, format=request.param)


def run(guide, turns, choice, **options):
    """The calls that ran, the reply, and the conversation."""
    ran, conversation = [], md.Conversation(ScriptedModel(turns), guide, policy=lambda events: choice)
    handlers = {
        each["name"]: lambda _name=each["name"], **given: ran.append(call(_name, **given)) for each in TOOLS
    }
    return ran, conversation.run("Go.", handlers, **options), conversation


def decoded(guide, turn, choice):
    return Decoder(ScriptedModel([turn]), guide).generate(guide.prompt(GO), choice).reply


FORBIDDEN = [
    (call("refund", amount=1500), md.auto(values=LIMIT)),
    (call("refund", amount=-5), md.auto(values=LIMIT)),
    (call("delete_file", path="a"), md.auto(exclude="delete_file")),
    (call("delete_everything", path="a"), md.auto()),
    (
        call("delete_file", path="notes/new.txt"),
        md.auto(values={"delete_file": {"path": ["notes/todo.txt"]}}),
    ),
    (call("delete_file", path="a"), md.auto(values={"delete_file": {"path": []}})),
    (call("delete_file", path="a", backup="b"), md.auto(values={"delete_file": {"backup": []}})),
    (
        call("delete_file", path="a", tags=["b", "c"]),
        md.auto(values={"delete_file": {"tags": {"maxItems": 1}}}),
    ),
    (call("delete_file", path="/etc/hosts"), md.auto(values={"delete_file": {"path": md.under("notes")}})),
    *(
        (call("lamp", room=room), md.auto(values={"lamp": {"room": ROOMS}}))
        for room in ("logs", "A-", "Sales")
    ),
]


@pytest.mark.parametrize(("wanted", "choice"), FORBIDDEN)
def test_the_model_reads_the_refusal_of_the_call_that_it_wanted(any_guide, wanted, choice):
    ran, reply, conversation = run(any_guide, [wanted, "I may not."], choice)
    assert (ran, pairs(reply.refused), reply.calls, reply.text) == ([], [wanted], [], "I may not.")
    _, attempt, result, _ = conversation.messages
    assert json.loads(attempt["tool_calls"][0]["function"]["arguments"]) == wanted["arguments"]
    assert result["content"].startswith(f"Not run: {reply.refused[0].errors[0]}")
    assert conversation.events == (Event("user"), Event("failure", wanted["name"]), Event("text"))


@pytest.mark.parametrize(("wanted", "choice"), FORBIDDEN)
def test_a_decoder_alone_writes_valid_tokens_and_refuses_the_call(any_guide, wanted, choice):
    turn = Decoder(ScriptedModel([wanted]), any_guide).generate(any_guide.prompt(GO), choice)
    assert any_guide.explain(turn.ids, choice) is None
    assert (turn.reply.calls, len(turn.reply.refused)) == ([], 1) and turn.reply.refused[0].errors


def test_the_report_quotes_the_whole_value(guide):
    _, reply, _ = run(guide, [call("refund", amount=1500), "No."], md.auto(values=LIMIT))
    assert [(entry.path, entry.wanted) for entry in reply.refused[0].steered] == [("/amount", "1500")]
    assert "1500" in reply.refused[0].errors[0]


def test_a_second_choice_runs_and_the_reply_has_all_that_was_refused(guide):
    turns = [call("refund", amount=250), call("ask_manager", amount=250), "Asked."]
    ran, reply, _ = run(guide, turns, md.auto(values=LIMIT))
    assert (ran, pairs(reply.refused), reply.text) == (turns[1:2], turns[:1], "Asked.")


@pytest.mark.parametrize("choice", [md.auto(values=LIMIT), md.specified("refund", values=LIMIT)])
def test_a_model_that_keeps_wanting_it_ends_after_three_attempts(guide, choice):
    ran, reply, conversation = run(guide, [call("refund", amount=250)], choice)
    assert (ran, reply.calls, len(reply.refused), conversation.open_calls) == ([], [], 3, [])
    assert bool(reply.errors) == (choice.mode == "specified")


@pytest.mark.parametrize("forbidden", [0, 1, 2])
def test_a_call_beside_an_overruled_one_stands(guide, forbidden):
    calls = [call("refund", amount=250 if place == forbidden else 10 + place) for place in range(3)]
    ran, reply, conversation = run(guide, [calls, "Done."], md.auto(values=LIMIT, max_calls=3))
    assert (ran, pairs(reply.refused)) == (calls[:forbidden] + calls[forbidden + 1 :], [calls[forbidden]])
    results = [message["content"] for message in conversation.messages if message["role"] == "tool"]
    assert [result.startswith("Not run") for result in results] == [place == forbidden for place in range(3)]


@pytest.mark.parametrize(("steer", "amounts"), [(True, [25]), ("ref*", [25]), (["lamp"], [])])
def test_a_steered_tool_takes_the_nearest_legal_call(guide, steer, amounts):
    ran, _, _ = run(guide, [call("refund", amount=250), "Done."], md.auto(values=LIMIT, steer=steer))
    assert [each["arguments"]["amount"] for each in ran] == amounts


def test_a_steer_pattern_must_match_a_tool(guide):
    with pytest.raises(md.ChoiceError, match="'click_\\*' matches no tool"):
        run(guide, ["Hello."], md.auto(steer="click_*"))


@pytest.mark.parametrize(
    ("wanted", "written"),
    [
        ("Kitchen", "kitchen"),
        ("Living Room", "living_room"),
        ("living-room", "living_room"),
        ("HALL", "hall"),
    ],
)
def test_another_spelling_of_a_listed_value_goes_through(any_guide, wanted, written):
    choice = md.auto(values={"lamp": {"room": ROOMS[:3]}})
    ran, reply, _ = run(any_guide, [call("lamp", room=wanted), "On."], choice)
    assert (ran, reply.refused) == ([call("lamp", room=written)], [])
    assert pairs(decoded(any_guide, call("lamp", room=wanted), choice).calls) == ran


def test_a_number_in_quotes_goes_through(guide):
    turn = call_text("refund", amount="25")
    model = scripted_model(guide.tokenizer, turn, "Done.")
    conversation = md.Conversation(model, guide)
    conversation.user("Go.")
    reply = conversation.step(md.auto(values={"refund": {"amount": [25]}}, max_calls=1))
    assert (pairs(reply.calls), reply.refused) == ([call("refund", amount=25)], [])


@pytest.mark.parametrize(
    ("wanted", "written", "is_alike"),
    [("ACC 1001", "acc-1001", True), ("2.50", 2.5, True), ("1-23", "12-3", False), ("-5", "5", False)],
)
def test_a_sign_or_a_gap_between_digits_is_meaning(wanted, written, is_alike):
    assert is_respelling(wanted, written, [written] if isinstance(written, str) else []) == is_alike


def test_an_answer_gets_the_listed_spelling(guide):
    reply = decoded(guide, '"Sales"', md.answer(Literal["billing", "bug", "sales"]))
    assert (reply.value, reply.steered) == ("sales", [])


@pytest.mark.parametrize("wanted", [call("lamp", room="hall", colour="red"), call("lamp")])
def test_a_repaired_key_goes_through(any_guide, wanted):
    if any_guide.format == "raw-python" and wanted["arguments"]:
        pytest.skip("with no escapes, a key that may not follow is part of the string")
    ran, reply, _ = run(any_guide, [wanted, "On."], md.auto())
    assert ([list(each["arguments"]) for each in ran], reply.refused) == ([["room"]], [])


@pytest.mark.parametrize("rest", ["; rm -r x", "\n</config>"])
def test_a_string_that_its_own_text_would_close_is_not_run_as_its_start(any_guide, rest):
    turn = turn_in(any_guide.engine.codec.format, ("delete_folder", {"path": "old@@"}))
    start, _, end = turn.partition("@@")
    closing = re.match(r"""\n?</\w+>|<\|"\|>|["']""", end)[0]
    chat = md.Conversation(ScriptedModel([start + closing + rest + end, "No."]), any_guide)
    chat.user("Go.")
    reply = chat.step(md.auto(max_thinking=0))
    if any_guide.format == "raw-python":  # only a quote and a comma or a bracket close its strings
        assert reply.calls[0].arguments == {"path": f"old{closing}{rest}"}
    else:
        assert not reply.calls and reply.refused[0].errors[0].startswith("/path: the model wanted")


def test_a_call_that_no_tool_is_left_for_is_reported(tiny_tokenizer):
    guide = md.compile([tool("f") | {"defer_loading": True}], tiny_tokenizer)
    chat = md.Conversation(ScriptedModel([call("f")]), guide)
    chat.user("Go.")
    assert [entry.wanted for entry in chat.step(md.auto()).steered] == ["<tool_call>"]


@pytest.mark.parametrize("wanted", ["No", "No, it is not."])
def test_a_label_that_begins_another_in_its_own_case_is_respelled(guide, wanted):
    labels = ["yes", "no", "Not sure"]
    for choice, turn in (md.text(one_of=labels), wanted), (md.answer({"enum": labels}), '"No"'):
        chat = md.Conversation(ScriptedModel([turn]), guide)
        chat.user("Go.")
        assert chat.step(choice).value == "no"


def test_an_unknown_key_does_not_hand_its_value_to_an_optional_one(any_guide):
    ran, reply, _ = run(any_guide, [call("delete_file", path="a", dry_run="yes"), "No."], md.auto())
    assert ran == [] and "dry_run" in reply.refused[0].arguments


def test_a_spelling_that_begins_like_another_value_goes_through(guide):
    listed = ["in_progress", "Invalid"]
    assert decoded(guide, '"In Progress"', md.answer({"enum": listed})).value == "in_progress"
    reply = decoded(guide, call("lamp", room="In Progress"), md.auto(values={"lamp": {"room": listed}}))
    assert pairs(reply.calls) == [call("lamp", room="in_progress")]


def test_a_script_may_have_quotes_too_many_or_too_few(guide):
    assert run(guide, [call("refund", amount="15"), "Done."], md.auto())[0] == [call("refund", amount=15)]
    assert decoded(guide, "sales", md.answer(Literal["billing", "sales"])).value == "sales"


def test_the_tool_that_a_forcing_choice_picked_goes_through(guide):
    conversation = md.Conversation(ScriptedModel([call("delete_file", path="a")]), guide)
    conversation.user("Go.")
    reply = conversation.step(md.specified("delete_folder", max_calls=1))
    assert (pairs(reply.calls), reply.refused) == ([call("delete_folder", path="a")], [])


def preferring(model, tokenizer, *texts):
    """Wherever a turn is open, its likeliest tokens are the first of each of `texts`, in their order."""

    def nudge(module, args, output):
        for rank, text in enumerate(texts):
            output.logits[..., tokenizer.encode(text)[0]] += 30 - 5 * rank

    model.register_forward_hook(nudge)
    return model


@pytest.mark.parametrize("prose", ["Sure", "<think>"])
def test_prose_counts_for_the_answer_and_never_leads_to_a_call(tiny_tokenizer, guide, prose):
    model = preferring(random_model(tiny_tokenizer), tiny_tokenizer, prose, "<tool_call>")
    choice = md.auto(answer=Outcome, max_thinking=0)
    reply = Decoder(model, guide).generate(guide.prompt(GO), choice, max_new_tokens=60, finish=True).reply
    assert (reply.calls, reply.refused, type(reply.value)) == ([], [], Outcome)


def test_prose_behind_a_call_ends_the_turn(tiny_tokenizer, guide):
    model = preferring(random_model(tiny_tokenizer), tiny_tokenizer, "Sure", "<tool_call>", "\n")
    prompt = guide.prompt(GO) + tiny_tokenizer.encode(call_text("lamp", room="hall"))
    assert Decoder(model, guide).generate(prompt, md.required()).ids == [guide.eos_token_ids[0]]


def test_each_call_passes_through_the_policy(guide):
    def what_is_left(events):
        spent = sum(event.arguments["amount"] for event in events if event == ("success", "refund"))
        return md.auto(values={"refund": {"amount": {"maximum": 40 - spent}}})

    first, second, paid = call("refund", amount=30), call("refund", amount=25), []
    conversation = md.Conversation(
        ScriptedModel([[first, second], second, "Only 30."]), guide, policy=what_is_left
    )
    reply = conversation.run("Go.", {"refund": lambda amount: paid.append(amount)})
    assert (paid, pairs(reply.refused)) == ([30], [second])


def test_a_wanted_call_that_does_not_fit_is_refused_as_it_was_bent(guide):
    choice = md.auto(values={"lamp": {"room": ["hall"]}})
    turns = [call("lamp", room="x" * 200), call("lamp", room="hall"), "No."]
    ran, reply, _ = run(guide, turns, choice, max_new_tokens=60)
    assert (ran, pairs(reply.refused)) == ([], [call("lamp", room="hall")] * 2)  # and so is its copy


def test_refusals_survive_saving_and_a_history(guide, tmp_path):
    turns = [[call("refund", amount=250), call("refund", amount=5)], "Done."]
    conversation = md.Conversation(ScriptedModel(turns), guide)
    conversation.user("Go.")
    conversation.step(md.auto(values=LIMIT))
    conversation.save(tmp_path / "chat.json")
    loaded = md.Conversation.load(tmp_path / "chat.json", ScriptedModel(turns[1:]), guide)
    for each in (conversation, loaded):
        assert pairs(each.open_calls) == turns[0][1:]
        each.observe(each.open_calls[0], "Paid.")
    assert (loaded.ids, loaded.messages, loaded.events) == (
        conversation.ids,
        conversation.messages,
        conversation.events,
    )
    events = md.Conversation(ScriptedModel(turns), guide, messages=loaded.messages).events
    assert [event.arguments["amount"] for event in events if event.kind == "success"] == [5]


def test_a_saved_policy_must_be_given_again(guide, tmp_path):
    run(guide, ["Hello."], md.none())[2].save(path := tmp_path / "chat.json")
    with pytest.raises(md.MaskdecodeError, match="policy=None"):
        md.Conversation.load(path, ScriptedModel(["Hello."]), guide)
    assert md.Conversation.load(path, ScriptedModel(["Hello."]), guide, policy=None).events


def test_arun_refuses_too_and_each_step_is_logged(guide, caplog):
    model = ScriptedModel([call("refund", amount=250), call("lamp", room="a\nb"), "No."])
    conversation = md.Conversation(model, guide, policy=lambda events: md.auto(values=LIMIT))
    with caplog.at_level(logging.INFO, "maskdecode"):
        reply = asyncio.run(conversation.arun("Go.", {"lamp": lambda room: "On.", "refund": pytest.fail}))
    assert pairs(reply.refused) == [call("refund", amount=250)]
    first, second = (record.getMessage() for record in caplog.records if record.name == "maskdecode.agent")
    assert first.startswith("choice=auto(") and "calls=[('lamp', {'room': 'a\\nb'})]" in first
    assert "refused=[('refund', {'amount': 250}" in first and "refused=[] hit_rate=0.9" in second


@pytest.mark.parametrize("turns", ["Hello.", [], [3], {"name": "lamp"}, [{"name": "lamp", "args": {}}]])
def test_a_script_is_a_list_of_turns(turns):
    with pytest.raises(md.MaskdecodeError, match="script"):
        ScriptedModel(turns)
