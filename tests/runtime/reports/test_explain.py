"""`guide.explain`: where the mask stops a turn, by which rule, and what may come there."""

import warnings

import pytest
from support.agent_models import call_text
from support.syntaxes import SYNTAXES, turn_in

import maskdecode as md

LINE = {"type": "object", "properties": {"sku": {"enum": ["A1", "B2"]}}, "required": ["sku"]}
PROPERTIES = {
    "amount": {"type": "integer", "minimum": 10, "maximum": 100},
    "file": {"enum": ["report_final.txt", "report_old.txt"]},
    "note": {"type": "string", "maxLength": 4},
    "lines": {"type": "array", "items": LINE, "maxItems": 2},
}
TOOLS = [
    {"name": "refund", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["amount"]}},
    {"name": "ping"},
]
PING = call_text("ping")


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.mark.parametrize("text", [PING, PING + "<|im_end|>", f"<think>\nhm\n</think>\n\nSure.\n{PING}", ""])
def test_a_turn_that_passes_needs_no_explanation(guide, text):
    assert guide.explain(text, md.auto()) is None
    assert guide.explain(guide.tokenizer.encode(text)) is None


FAULTY = [
    ({"amount": 250}, "0}", "/amount", "maximum"),
    ({"amount": 7}, "}}", "/amount", "minimum"),
    ({"amount": "50"}, '"50', "/amount", "type"),
    ({"file": "report_draft.txt"}, "draft", "/file", "enum"),
    ({"note": "ab"}, "}}", "", "required"),
    ({}, "}}", "", "required"),
    ({"note": "abcde"}, 'e"', "/note", "maxLength"),
    ({"colour": "red"}, "colour", "", "additionalProperties"),
    ({"amount": 50, "lines": [{"sku": "A1"}, {"sku": "C3"}]}, "C3", "/lines/1/sku", "enum"),
    ({"lines": [{}], "amount": 50}, "}]", "/lines/0", "required"),
    ({"amount": 50, "lines": [{"sku": "A1"}] * 3}, ', {"sku": "A1"}]', "/lines", "maxItems"),
]


@pytest.mark.parametrize(("arguments", "refused", "path", "rule"), FAULTY)
def test_it_names_the_keyword_and_the_place(guide, arguments, refused, path, rule):
    text = f"Voilà.\n{PING}\n" + call_text("refund", **arguments)
    found = guide.explain(text, md.auto())
    assert (found.tool, found.path, found.rule) == ("refund", path, rule)
    assert text[found.offset :].startswith(refused)


@pytest.fixture(scope="module", params=SYNTAXES, ids=lambda format: format.name)
def syntax(request, tiny_tokenizer):
    with warnings.catch_warnings(action="ignore"):  # the template writes another
        return request.param, md.compile(TOOLS, tiny_tokenizer, format=request.param)


@pytest.mark.parametrize(
    ("arguments", "path", "rule"), [(case[0], *case[2:]) for case in FAULTY if case[3] != "type"]
)
def test_it_finds_the_place_in_every_syntax(syntax, arguments, path, rule):
    format, guide = syntax
    before = [("ping", {})] * (format.separator is not None)
    found = guide.explain(turn_in(format, *before, ("refund", arguments)))
    assert (found.tool, found.path, found.rule) == ("refund", path, rule)


def test_it_knows_the_tools_and_values_of_the_turn(syntax):
    format, guide = syntax
    turn = turn_in(format, ("refund", {"note": "ab", "amount": 60}))
    assert guide.explain(turn, md.auto(values={"refund": {"amount": [50, 60]}})) is None
    found = guide.explain(turn, md.auto(values={"refund": {"amount": {"maximum": 50}}}))
    assert (found.tool, found.path, found.rule) == ("refund", "/amount", "maximum")
    found = guide.explain(turn, md.auto("ping"))
    assert (found.tool, found.rule, found.offset) == ("refund", "choice", turn.index("refund"))


def test_it_reads_as_sentences(guide):
    found = guide.explain(call_text("refund", file="report_draft.txt", amount=50))
    assert [text.partition('"')[0] for text in found.expected] == ["final.txt", "old.txt"]
    stop, rule, options = str(found).splitlines()
    assert stop.startswith("The mask stops 'draft.txt") and stop.endswith("""{"file": "report_'.""")
    assert rule.startswith("Rule 'enum' of 'refund' at /file: 'report_draft.txt' is not one of")
    assert options.startswith("What may come there: 'final.txt")
    assert "'0' to '9'" in str(guide.explain(call_text("refund", amount=7)))


@pytest.mark.parametrize(
    ("text", "choice", "offset", "tool", "rule"),
    [
        (PING, md.none(), 0, None, "choice"),
        ("No.", md.required(max_thinking=0), 0, None, "choice"),
        ("", md.required(), 0, None, "choice"),
        ("<think>\nhm\n</think>\n\nNo.", md.none(max_thinking=0), 0, None, "choice"),
        (PING, md.specified("refund"), PING.index("ping"), "ping", "choice"),
        (call_text("pong"), md.auto(), PING.index("ping") + 1, "pong", "catalog"),
        (PING.replace("name", "tool"), md.auto(), PING.index("name"), None, "format"),
        (PING.removesuffix("</tool_call>"), md.auto(), PING.index("</"), None, "format"),
    ],
)
def test_it_blames_the_choice_the_catalog_or_the_format(guide, text, choice, offset, tool, rule):
    found = guide.explain(text, choice)
    assert (found.offset, found.tool, found.path, found.rule) == (offset, tool, None, rule)


def test_it_blames_the_choice_for_one_call_too_many(guide):
    found = guide.explain(f"{PING}\n{PING}", md.auto(max_calls=1))
    assert (found.rule, found.may_end) == ("choice", True)
    assert "max_calls=1" in found.reason


def test_it_blames_the_order_of_keys(tiny_tokenizer):
    guide = md.compile(TOOLS, tiny_tokenizer, key_order="declared")
    found = guide.explain(call_text("refund", note="ab", amount=50))
    assert (found.path, found.rule) == ("/note", "key_order")


@pytest.mark.parametrize(
    ("rest", "path", "rule"), [('"amount": 250', "/amount", "schema"), ('"note": "ab', "/note", "format")]
)
def test_it_names_the_place_in_a_text_that_breaks_off(guide, rest, path, rule):
    found = guide.explain('<tool_call>\n{"name": "refund", "arguments": {' + rest)
    assert (found.tool, found.path, found.rule) == ("refund", path, rule)


def test_cuts_and_slips_of_a_turn_are_explained_or_pass(syntax):
    format, guide = syntax
    text = turn_in(format, ("refund", {"amount": 50, "lines": [{"sku": "A1"}], "note": "é"}))
    for place in range(SYNTAXES.index(format), len(text), len(SYNTAXES)):
        for broken in (text[:place], text[:place] + text[place + 1 :], text[:place] + "é" + text[place:]):
            matcher = guide.matcher(md.required())
            passes = all(map(matcher.accept, [*guide.tokenizer.encode(broken), guide.eos_token_ids[0]]))
            found = guide.explain(broken, md.required())
            assert (found is None) == passes
            assert passes or (found.offset <= len(broken) and found.reason in str(found))


def test_bad_input_is_refused(guide):
    with pytest.raises(md.MaskError):
        guide.explain(None)
    with pytest.raises(md.ChoiceError):
        guide.explain(PING, md.specified("pong"))


@pytest.mark.parametrize(
    ("schema", "text", "path", "rule"),
    [
        (TOOLS[0]["parameters"], '{"note": "a", "amount": 250}', "/amount", "maximum"),
        (TOOLS[0]["parameters"], '{"note": "a"}', "", "required"),
        (PROPERTIES["lines"], '[{"sku": "C3"}]', "/0/sku", "enum"),
        (PROPERTIES["amount"], "250", "", "maximum"),
        (PROPERTIES["amount"], "7", "", "minimum"),
        (PROPERTIES["amount"], '"50"', "", "type"),
        (PROPERTIES["amount"], "Fifty.", None, "choice"),
    ],
)
def test_it_explains_an_answer(guide, schema, text, path, rule):
    for choice in (md.answer(schema), md.auto(answer=schema)):
        found = guide.explain(text, choice)
        assert (found.tool, found.path, found.rule) == (None, path, rule)


def test_it_tells_a_call_from_an_answer_that_begins_alike(syntax):
    format, guide = syntax
    choice = md.auto(answer={"type": "object", "additionalProperties": {"type": "string"}})
    found = guide.explain(turn_in(format, ("refund", {"amount": 250})), choice)
    assert (found.tool, found.path, found.rule) == ("refund", "/amount", "maximum")
    found = guide.explain('{"name": 5}', choice)
    assert (found.tool, found.path, found.rule) == (None, "/name", "type")


def test_a_valid_answer_needs_no_explanation(guide):
    assert guide.explain("<think>\nhm\n</think>\n\n50", md.answer(int)) is None
