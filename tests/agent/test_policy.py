import subprocess
import sys

import pytest

import maskdecode as md
from maskdecode.agent import Event, Policy
from maskdecode.agent.policy import bind_policy
from maskdecode.errors import ChoiceError

NAMES = ["read_file", "write_file", "browser_open", "browser_click"]
STATES = {"look": md.specified("read_*"), "edit": md.auto(), "answer": "none"}
TRANSITIONS = [
    ("*", "user", "look"),
    ("look", "success read_*", "edit"),
    ("edit", "failure", "look"),
    ("edit", "success write_file", "answer"),
]


@pytest.fixture(scope="module")
def guide(smol_tokenizer):
    return md.compile([{"name": name} for name in NAMES], smol_tokenizer)


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("", "look"),
        ("user, call read_file", "look"),
        ("user, call read_file, failure read_file", "look"),
        ("success read_file", "edit"),
        ("success unread_file", "look"),
        ("success read_file, text", "edit"),
        ("success read_file, failure write_file", "look"),
        ("success read_file, success write_file", "answer"),
        ("success read_file, success write_file, user", "look"),
    ],
)
def test_events_move_the_machine(events, state):
    history = [Event(*event.split()) for event in events.split(",") if event]
    assert Policy(STATES, TRANSITIONS).state(history) == state


def test_a_policy_gives_the_choice_of_its_state(guide):
    policy = Policy(STATES, TRANSITIONS, start="answer").bind(guide)
    assert policy([]) == md.none()
    assert policy([Event("user")]) == md.specified("read_*")


def test_the_first_fitting_transition_fires_and_only_stars_are_wild():
    policy = Policy(dict.fromkeys("abc", "auto"), [("a", "call x.[y]", "b"), ("a", "call *", "c")])
    assert policy.state([Event("call", "x.[y]")]) == "b"
    assert policy.state([Event("call", "x_y")]) == "c"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({},), "needs states"),
        (({"a": "requierd"},), "state 'a'.*required"),
        (({"a": md.auto},), "state 'a'.*Pass the result of"),
        (({"*": "auto"},), "cannot name a state"),
        ((STATES, [("lok", "user", "edit")]), "Did you mean 'look'"),
        ((STATES, [("look", "user", "zzz")]), "no state 'zzz'"),
        ((STATES, [], "begin"), "no state 'begin'"),
        ((STATES, [("look", "sucess", "edit")]), "Unknown trigger"),
        ((STATES, [("look", "user read_*", "edit")]), "Unknown trigger"),
        ((STATES, [("look", "edit")]), "source, trigger, target"),
    ],
)
def test_a_malformed_policy_is_refused(arguments, message):
    with pytest.raises(ChoiceError, match=message):
        Policy(*arguments)


@pytest.mark.parametrize(
    ("states", "transitions", "message"),
    [
        ({"a": md.specified("raed_file")}, [], "state 'a'.*read_file"),
        ({"a": "auto"}, [("a", "call shell_*", "a")], "trigger 'call shell_\\*'"),
        ({"a": "auto", "b": "auto"}, [("b", "user", "a")], "never reach 'b'"),
        ({"a": "required", "b": "auto"}, [("a", "text", "b")], "never reach 'b'"),
        ({"a": md.auto("read_*"), "b": "auto"}, [("a", "success write_file", "b")], "never reach 'b'"),
        ({"a": "auto", "b": "auto"}, [("*", "user", "a"), ("a", "user", "b")], "never reach 'b'"),
    ],
)
def test_binding_checks_the_catalog_and_reachability(guide, states, transitions, message):
    with pytest.raises(ChoiceError, match=message):
        Policy(states, transitions).bind(guide)


def test_a_result_may_arrive_in_a_state_that_forbids_its_tool(guide):
    policy = Policy(
        {"open": md.specified("browser_open"), "wait": "none", "page": md.auto("browser_*")},
        [("open", "call", "wait"), ("wait", "success browser_open", "page")],
    )
    assert policy.bind(guide) is policy


def test_a_function_works_in_its_place(guide):
    choose = bind_policy(lambda events: "none" if events else "required", guide)
    assert (choose([]), choose([Event("user")])) == (md.required(max_calls=1), md.none())
    assert bind_policy(None, guide)([]) == md.auto()
    with pytest.raises(ChoiceError, match="returned None"):
        bind_policy(lambda events: None, guide)([])
    with pytest.raises(ChoiceError, match="one fixed choice"):
        bind_policy(md.required(), guide)


@pytest.mark.parametrize("as_policy", [lambda choice: Policy({"a": choice}), lambda choice: lambda _: choice])
def test_under_a_policy_a_turn_has_one_call_unless_its_choice_says(guide, as_policy):
    assert bind_policy(as_policy(md.auto("read_*")), guide)([]) == md.auto("read_*", max_calls=1)
    assert bind_policy(as_policy(md.required(max_calls=3)), guide)([]) == md.required(max_calls=3)


def one_for_each_read(events):
    return md.auto(max_calls=events.count(("success", "read_file")))  # raises before the first


def test_a_state_may_be_a_function_of_the_events(guide):
    policy = Policy(STATES | {"edit": one_for_each_read, "answer": lambda events: None}, TRANSITIONS)
    choose, read = bind_policy(policy, guide), Event("success", "read_file")
    assert choose([read, read]) == md.auto(max_calls=2)
    with pytest.raises(ChoiceError, match=r"state 'answer'.*returned None"):
        choose([read, Event("success", "write_file")])
    assert {"s1 : one_for_each_read(events)", "s2 : function(events)"} < {*policy.mermaid().split("\n    ")}
    with pytest.raises(ChoiceError, match="never reach 'b'"):
        Policy({"a": one_for_each_read, "b": "auto"}).bind(guide)


def test_events_compare_what_both_have_and_show_it():
    event = Event("success", "refund", arguments={"amount": 15}, result=0)
    assert repr(event) == "Event('success', 'refund', arguments={'amount': 15}, result=0)"
    assert repr(Event("user")) == "Event('user')"
    for same in (("success", "refund"), Event(*event), Event(*event, arguments={"amount": 15})):
        assert (event == same, same == event, event != same) == (True, True, False)
        assert hash(event) == hash(same)
    for other in (Event(*event, arguments={}), Event(*event, result=1), Event("call", "refund"), "success"):
        assert (event == other, event != other) == (False, True)


def test_mermaid_draws_every_edge_and_escapes_names():
    policy = Policy({'say "hi"': "none", "go": md.auto("a_*")}, [("*", "user", "go")])
    assert policy.mermaid().split("\n    ") == [
        "stateDiagram-v2",
        'state "say #34;hi#34;" as s0',
        "s0 : none()",
        'state "go" as s1',
        "s1 : auto('a_*')",
        "[*] --> s0",
        "s0 --> s1 : user",
        "s1 --> s1 : user",
    ]


def test_the_agent_names_load_without_torch():
    code = "import sys; from maskdecode import Conversation, Policy; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("options", [{"transitions": None}, {"start": ["free"]}])
def test_arguments_of_the_wrong_type_are_refused(options):
    with pytest.raises(ChoiceError):
        Policy({"free": md.auto()}, **options)
