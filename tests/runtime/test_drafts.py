"""`matcher.draft`: legal in every format, and right where the context says what comes."""

import json
import random
import warnings

import pytest
from support.agent_models import call_text, tool
from support.syntaxes import SYNTAXES, turn_in
from support.walks import walk

import maskdecode as md
from maskdecode.runtime.drafts import copies
from maskdecode.runtime.drafts.drafter import Drafter
from maskdecode.runtime.drafts.lengths import WIDTHS, Lengths

STRING, NUMBER = {"type": "string"}, {"type": "integer"}
PLACE = {"type": "object", "properties": {"city": STRING}, "required": ["city"]}
TOOLS = [
    tool("get_weather", city=STRING, days=NUMBER, unit={"enum": ["celsius", "fahrenheit"]}),
    tool("ship_parcels", to=PLACE, weights={"type": "array", "items": NUMBER}),
    tool("edit_file", path=STRING, old=STRING),
]
FILE = "".join(
    f'def step_{number}(rows):\n    return rows["{number * 7}"] * {number}\n' for number in range(10)
)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture(scope="module", params=SYNTAXES, ids=lambda format: format.name)
def syntax(request, tiny_tokenizer):
    with warnings.catch_warnings(action="ignore"):  # the template writes another format
        return request.param, md.compile(TOOLS, tiny_tokenizer, format=request.param)


def asking(guide, question):
    return guide.tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")


def passes_for(guide, choice, context, turn):
    """Each pass takes what holds of a draft, and one token more."""
    matcher, passes = guide.matcher(choice), 0
    left = [*guide.tokenizer.encode(turn), guide.tokenizer.eos_token_id]
    while left:
        passes += 1
        for drafted in [*matcher.draft(200, context=context), None]:
            token = left.pop(0)
            assert matcher.accept(token)
            if token != drafted or not left:
                break
    return passes


@pytest.mark.parametrize(
    ("question", "name", "arguments"),
    [
        (
            "The weather in New York for 12 days, in fahrenheit?",
            "get_weather",
            {"city": "New York", "days": 12, "unit": "fahrenheit"},
        ),
        (
            "Ship parcels of 3, 14 and 15 kg to Oslo.",
            "ship_parcels",
            {"to": {"city": "Oslo"}, "weights": [3, 14, 15]},
        ),
    ],
)
def test_a_call_that_the_question_spells_out_takes_few_passes(syntax, question, name, arguments):
    format, guide = syntax
    turn = turn_in(format, (name, arguments))
    has_id = format.name == "mistral"  # which nothing foretells
    assert passes_for(guide, md.required(max_thinking=0), asking(guide, question), turn) <= 2 + 9 * has_id


@pytest.mark.parametrize("shown", [FILE, json.dumps({"text": FILE})])
def test_a_long_quotation_is_copied(syntax, shown):
    format, guide = syntax
    if format.keywords and not format.keywords.escaped and len(format.keywords.quote) == 1:
        pytest.skip("its strings cannot hold this text")
    context = asking(guide, f"Edit src/steps.py, which has:\n{shown}")
    turn = turn_in(format, ("edit_file", {"path": "src/steps.py", "old": FILE}))
    assert passes_for(guide, md.required(max_thinking=0), context, turn) < len(turn) / 20


@pytest.mark.parametrize(
    ("old", "new"), [('"', "'"), ("rows", "records"), ("step_4(rows)", "fourth(rows, more)"), (" * 5", "")]
)
def test_a_quotation_is_followed_through_the_models_changes(guide, old, new):
    context = asking(guide, f"Edit src/steps.py, which has:\n{FILE}")
    exact, changed = (
        passes_for(guide, md.required(max_thinking=0), context, call_text("edit_file", path="a", old=text))
        for text in (FILE, FILE[:80] + FILE[80:].replace(old, new))
    )
    assert changed <= exact + len(new) + 10  # a token is a byte here


def test_a_quotation_goes_on_within_an_escape_and_ends_with_its_message(guide):
    matcher, turn = guide.matcher(md.auto(max_calls=1)), call_text("edit_file", path="a", old=FILE)
    cut = turn.rindex("\\n    return") + 1
    assert all(map(matcher.accept, guide.tokenizer.encode(turn[:cut])))
    draft = matcher.draft(99, context=asking(guide, FILE))
    assert guide.tokenizer.decode(draft) == f"{turn[cut:]}<|im_end|>"


def test_a_grid_is_copied_without_aligning_it(monkeypatch):
    monkeypatch.delattr(copies, "SequenceMatcher")
    assert copies.copy_from([b"0," * 300 + b"end"], b"0;" * 186 + b"0," * 6, 99) == (10, b"end")


def test_a_second_call_takes_after_the_first(guide):
    calls = [call_text("get_weather", unit="celsius", days=3, city=city) for city in ("Oslo", "Rome")]
    context, matcher = asking(guide, "The weather for 3 days in Oslo and in Rome?"), guide.matcher()
    assert all(map(matcher.accept, guide.tokenizer.encode(calls[0])))
    assert guide.tokenizer.decode(matcher.draft(200, context=context)) == f"\n{calls[1]}<|im_end|>"


def test_an_answer_and_a_prefill_are_drafted_too(guide):
    matcher = guide.matcher(md.answer(PLACE, max_thinking=0))
    assert (
        guide.tokenizer.decode(matcher.draft(99, context=asking(guide, "Say Oslo.")))
        == '{"city": "Oslo"}<|im_end|>'
    )
    choice = md.specified("edit_file", max_thinking=0)
    prompt = guide.prompt([{"role": "user", "content": "In a/b.txt, drop 'x y'."}], choice)
    whole = guide.tokenizer.decode(prompt + guide.matcher(choice, after=prompt).draft(99, context=prompt))
    assert whole.endswith(call_text("edit_file", path="a/b.txt", old="x y") + "<|im_end|>")


def test_from_any_state_a_draft_is_legal_and_nothing_is_accepted(syntax):
    format, guide = syntax
    rng, context = random.Random(format.name), asking(guide, "Ship 3 to Oslo, then edit 'é€😀' in a.txt.")
    for choice in (md.auto(), md.required(max_thinking=2), md.auto("get_*", answer={"type": "array"})):
        matcher = guide.matcher(choice)
        for _, _ in zip(range(60), walk(guide, matcher, rng), strict=False):
            before, limit = matcher.position.state, rng.choice([0, 1, 7, 40])
            draft = matcher.draft(limit, context=context)
            assert len(draft) <= limit and matcher.position.state == before
            assert all(map(matcher.fork().accept, draft))


@pytest.mark.parametrize(
    "question", ["Ship parcels of 1, 2, 1, 2 kg to Oslo.", "Ship " + "a" * 2000, "Ship " + "/" * 2000]
)
def test_a_draft_ends_whatever_the_context_holds(syntax, question):
    format, guide = syntax
    context = [-200, *asking(guide, question), 10**6]  # media have such ids
    turn = turn_in(format, ("ship_parcels", {"to": {"city": "Oslo"}, "weights": [1, 2, 1, 2]}))
    assert passes_for(guide, md.required(max_thinking=0), context, turn) < len(turn) / 3


def test_what_the_model_showed_behind_a_wrong_value_is_drafted_next(guide):
    encode, matcher = guide.tokenizer.encode, guide.matcher(md.specified("get_weather", max_thinking=0))
    drafter = Drafter(guide.engine, [], asking(guide, "How is it there?"))
    wrong = encode('<tool_call>\n{"name": "get_weather", "arguments": {"city": "x", "days": 1')
    favourites = [*wrong[:-1], ord("7"), ord(",")]
    drafter.learn([], wrong, wrong.index(ord("x")), favourites)
    output = encode('<tool_call>\n{"name": "get_weather", "arguments": {"city": "here')
    assert all(map(matcher.accept, output))
    assert '"days": 7' in guide.tokenizer.decode(drafter.draft(matcher.position, output, 40).tokens)


@pytest.mark.parametrize(("limit", "context"), [(-1, ()), (2.5, ()), (3, "text")])
def test_bad_input_is_refused(guide, limit, context):
    with pytest.raises(md.MaskdecodeError, match=r"limit|context"):
        guide.matcher().draft(limit, context=context)


def timed(cost):
    lengths = Lengths()
    for width in WIDTHS:
        lengths.record_pass(width, cost(width))
    return lengths


def test_a_draft_is_as_long_as_pays_on_this_machine():
    bases = ["forced"] * 15 + ["phrase"] + ["forced"] * 40
    assert timed(lambda width: 1).choose(bases) == len(bases)
    assert timed(lambda width: 1 if width <= 16 else width).choose(bases) == 15
    assert timed(lambda width: width).choose(bases[15:]) == 0


def test_guesses_that_seldom_hold_are_given_up():
    lengths, bases = timed(lambda width: 1 if width == 1 else 2), ["copy"] * 7
    assert lengths.choose(bases) == 7
    for _ in range(30):
        lengths.record_guesses(bases, held=0)
    assert lengths.choose(bases) == 0
