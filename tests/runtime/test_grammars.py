"""Custom tools and turns of bare text: the mask, the parser and the loop, in every format."""

import pickle
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis.extra.lark import from_lark
from lark import Lark
from support.budgets import Finisher
from support.cuda import Twins, device  # noqa: F401
from support.grammars import EDITS, SAMPLES, SUMS
from support.syntaxes import SYNTAXES, turn_in
from support.walks import accepts, encode, legal_tokens, random_walk, spell

import maskdecode as md
from maskdecode.formats import FORMATS, Format, Markers
from maskdecode.testing import ScriptedModel

# ruff: noqa: F811

WRAPPED = Format(
    "wrapped", "<act>", "", '{"name": "', '", "arguments": ', "}</act>", None, text=Markers("<say>", "</say>")
)
THINKING = replace(FORMATS["hermes"], name="thinking", thinking=Markers("<think>", "</think>"))
AROUND_TEXT = {
    THINKING: ("<think>\nHm.\n</think>\n\n", ""),
    FORMATS["llama3"]: ("", ""),
    FORMATS["harmony"]: ("<|channel|>final<|message|>", ""),
    WRAPPED: ("<say>", "</say>"),
}
PIECES = [b"===", b" edits\n", b"done", b"\n\n", b"\n+", b'"}', b"\\n", b"<th", b"ab", "é".encode(), b"  "]
MARKERS = "</s> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] <|channel|> <|message|> <|end|>"
EDIT = SAMPLES["edits"]
PATCH = EDIT.valid[0]

each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
pytestmark = pytest.mark.filterwarnings("ignore:The mask cannot enforce 'x-grammar'")


@pytest.fixture(scope="module")
def vocabulary():
    spellings = [*(bytes([byte]) for byte in range(256)), *PIECES, *MARKERS.encode().split()]
    first = 256 + len(PIECES)
    return md.Vocabulary(spellings, control=range(first, len(spellings)), end_ids=[first])


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([EDIT.tool], tiny_tokenizer)


def walk_within(guide, choice, budget, rng):
    """Random scores, under the mask and a budget."""
    matcher, ids = guide.matcher(choice), []
    finisher = Finisher(matcher, budget)
    while not matcher.finished:
        scores = np.full(guide.vocab_size, -np.inf, np.float32)
        legal = rng.sample(legal := legal_tokens(matcher), min(len(legal), 3))
        scores[legal] = [rng.random() for _ in legal]
        finisher.restrict(scores)
        ids.append(int(scores.argmax()))
        assert finisher.accept(ids[-1])
    assert len(ids) <= budget
    return ids


def walks(guide, choice):
    rng = random.Random(0)
    return [random_walk(guide, choice, rng), *(walk_within(guide, choice, 170, rng) for _ in range(2))]


# Custom tools


@each_sample
@pytest.mark.parametrize("format", SYNTAXES, ids=lambda format: format.name)
def test_a_custom_tools_input_is_held_to_its_grammar(vocabulary, format, sample):
    guide, choice = md.compile([sample.tool], vocabulary, format=format), md.required(max_calls=1)
    assert [gap.keyword for gap in guide.unenforced] == ["x-grammar"] * sample.nests
    for text in sample.valid + sample.invalid:
        turn = turn_in(format, ("write", {"input": text}))
        (call,) = guide.parse(turn).calls
        assert accepts(guide, choice, turn) == (not call.errors) == (text in sample.valid), turn
    (call,) = guide.parse(walk_within(guide, choice, 170, random.Random(format.name)), choice).calls
    assert sample.is_valid(call.arguments["input"]) and not call.errors


@each_sample
def test_texts_that_lark_generates_pass(vocabulary, sample):
    guides = [md.compile([sample.tool], vocabulary, format=format) for format in ("hermes", "qwen-xml")]

    @settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(from_lark(Lark(sample.in_lark)))
    def passes(text):
        for guide in guides:
            turn = turn_in(guide.engine.codec.format, ("write", {"input": text}))
            assert accepts(guide, md.required(), turn)
            assert [(call.arguments, call.errors) for call in guide.parse(turn).calls] == [
                ({"input": text}, [])
            ]
        assert accepts(guides[0], md.text(grammar=sample.definition), text)

    passes()


def test_both_shapes_are_read_and_the_model_is_shown_the_grammar(guide, tiny_tokenizer):
    format = {"type": "grammar", "grammar": {"syntax": "lark", "definition": EDITS}}
    nested = md.compile([{"type": "custom", "custom": {"name": "write", "format": format}}], tiny_tokenizer)
    for each in (nested, pickle.loads(pickle.dumps(guide)), md.compile(guide.tools, tiny_tokenizer)):
        assert each.tools == guide.tools
        assert not accepts(each, md.required(), turn_in(FORMATS["hermes"], ("write", {"input": "x"})))
    assert tiny_tokenizer.decode(guide.prompt([{"role": "user", "content": "Go."}])).count("hunk~1..3") == 1
    for choice in ({"type": "custom", "name": "write"}, {"type": "custom", "custom": {"name": "write"}}):
        assert md.as_choice(choice) == md.specified("write")


@pytest.mark.parametrize(
    ("format", "valid"),
    [
        (None, ["", "12", "12\n", "x"]),
        ({"type": "text"}, ["", "12", "12\n", "x"]),
        ({"type": "grammar", "syntax": "regex", "definition": r"\d+|(?i)X"}, ["12", "x"]),
    ],
)
def test_the_text_and_regex_formats(tiny_tokenizer, format, valid):
    guide = md.compile([{"type": "custom", "name": "write", "format": format}], tiny_tokenizer, strict=True)
    turns = {text: turn_in(FORMATS["hermes"], ("write", {"input": text})) for text in ["", "12", "12\n", "x"]}
    assert [text for text, turn in turns.items() if accepts(guide, md.required(), turn)] == valid


def test_a_nesting_grammar_is_listed_checked_in_full_and_refused_if_strict(tiny_tokenizer):
    with pytest.warns(md.MaskdecodeWarning, match="'sum' nests in itself"):
        guide = md.compile([SAMPLES["sums"].tool], tiny_tokenizer)
    unbalanced = "(" * 40 + "1" + ")" * 39
    turn = turn_in(FORMATS["hermes"], ("write", {"input": unbalanced}))
    assert accepts(guide, md.required(), turn) and "/input" in guide.parse(turn).calls[0].errors[0]
    assert guide.parse(unbalanced, md.text(grammar=SUMS)).errors
    with pytest.raises(md.SchemaError, match="nests"):
        md.compile([SAMPLES["sums"].tool], tiny_tokenizer, strict=True)
    with pytest.raises(md.SchemaError, match="nests"):
        md.compile([], tiny_tokenizer, strict=True).matcher(md.text(grammar=SUMS))


@pytest.mark.parametrize(
    ("format", "error", "message"),
    [
        ({"syntax": "lark", "definition": 'start: "a"\n  | b'}, md.SchemaError, "tool 'write', line 2: 'b'"),
        ({"syntax": "regex", "definition": "(?=a)"}, md.SchemaError, "look-around"),
        ({"syntax": "lark", "definition": 'start: "a"~20000'}, md.LimitError, "too large"),
        ({"syntax": "ebnf", "definition": "a"}, md.SchemaError, '"lark", "gbnf" or "regex"'),
        ({"syntax": "lark"}, md.SchemaError, "definition"),
        ({"type": "json"}, md.SchemaError, "format of tools"),
    ],
)
def test_a_bad_format_is_refused(tiny_tokenizer, format, error, message):
    with pytest.raises(error, match=message):
        md.compile(
            [{"type": "custom", "name": "write", "format": {"type": "grammar"} | format}], tiny_tokenizer
        )


def test_a_grammar_combines_with_other_keywords(tiny_tokenizer):
    def grammar(definition):
        return {"x-grammar": {"syntax": "lark", "definition": definition}}

    choice = md.answer(
        {"type": "string", "pattern": "b", "not": grammar('start: "ab"'), **grammar("start: /[ab]{2}/")}
    )
    guide = md.compile([], tiny_tokenizer, strict=True)
    texts = ['"aa"', '"ab"', '"ba"', '"bb"', '"b"']
    assert [text for text in texts if accepts(guide, choice, text)] == ['"ba"', '"bb"']
    assert [text for text in texts if not guide.parse(text, choice).errors] == ['"ba"', '"bb"']


def test_histories_hold_custom_calls_in_both_shapes(guide):
    asked, text = {"role": "user", "content": "Go."}, '{"a": 1}'  # which stays text
    result = {"role": "tool", "tool_call_id": "c", "content": "OK"}
    as_function = {"id": "c", "function": {"name": "write", "arguments": {"input": text}}}
    as_custom = {"id": "c", "type": "custom", "custom": {"name": "write", "input": text}}
    items = [
        {"type": "custom_tool_call", "call_id": "c", "name": "write", "input": text},
        {"type": "custom_tool_call_output", "call_id": "c", "output": "OK"},
    ]
    expected = guide.prompt([asked, {"role": "assistant", "tool_calls": [as_function]}, result])
    assert guide.prompt([asked, {"role": "assistant", "tool_calls": [as_custom]}, result]) == expected
    assert guide.prompt([asked, *items]) == expected


def test_a_conversation_runs_a_custom_tool_but_no_text_that_the_mask_bent(guide, tmp_path):
    bent = PATCH.replace("create", "delete")
    model = ScriptedModel(
        [*({"name": "write", "arguments": {"input": text}} for text in (bent, PATCH)), "Done."]
    )
    conversation, ran = md.Conversation(model, guide), []
    reply = conversation.run("Go.", {"write": lambda input: ran.append(input)}, max_new_tokens=200)
    (refused,) = reply.refused
    assert ran == [PATCH] and refused.arguments == {"input": bent}
    assert "'delete a b.py" in refused.errors[0]
    conversation.save(tmp_path / "saved.json")
    assert md.Conversation.load(tmp_path / "saved.json", model, guide).messages == conversation.messages


# Bare text


@each_sample
@pytest.mark.parametrize("format", AROUND_TEXT, ids=lambda format: format.name)
def test_bare_text_is_held_to_its_grammar(vocabulary, format, sample):
    guide, choice = (
        md.compile([{"name": "ping"}], vocabulary, format=format),
        md.text(grammar=sample.definition),
    )
    before, after = AROUND_TEXT[format]
    for text in sample.valid + sample.invalid:
        turn = before + text + after
        assert accepts(guide, choice, turn) == (text in sample.valid), turn
        assert guide.parse(turn, choice).value == (text if text in sample.valid else None)
    for ids in walks(guide, choice):
        reply = guide.parse(ids, choice)
        assert not reply.errors and sample.is_valid(reply.value), spell(guide, ids)


@pytest.mark.parametrize("pattern", [r"[\s\S]*", r"\n\n\n ?é?", r"[^a]{40,45}", "<t?[a-z>]*", "\ud7ff?", ""])
@pytest.mark.parametrize("format", AROUND_TEXT, ids=lambda format: format.name)
def test_whatever_passes_a_pattern_is_read_back(vocabulary, format, pattern):
    guide, choice = (
        md.compile([{"name": "ping"}], vocabulary, format=format),
        md.text(pattern=pattern, max_thinking=4),
    )
    for ids in walks(guide, choice):
        stream = guide.stream(choice=choice)
        pieces = [delta.get("content", "") for token in ids for delta in stream.feed(token)]
        assert re.fullmatch(pattern, stream.reply.value), spell(guide, ids)
        assert "".join(pieces) == stream.reply.value == guide.parse(ids, choice).value


@pytest.mark.parametrize("pattern", ["[a-z ]+", r"[\s\S]*", "é{1,40}", r"[^\n]*\n[^\n]"])
def test_masks_of_bare_text_are_those_of_stepping_through_each_token(smol_tokenizer, pattern):
    guide = md.compile([], smol_tokenizer)
    matcher, rng = guide.matcher(md.text(pattern=pattern)), random.Random(0)
    for _ in range(3):
        legal = set(legal_tokens(matcher))
        for token in [*range(300), *rng.sample(range(guide.vocab_size), 700)]:
            assert matcher.fork().accept(token) == (token in legal)
        assert matcher.accept(rng.choice(sorted(legal - set(guide.eos_token_ids) or legal)))


def test_a_text_does_not_end_within_a_character(vocabulary):
    matcher = md.compile([], vocabulary).matcher(md.text(pattern="aé?"))
    assert matcher.accept(ord("a")) and legal_tokens(matcher) == [0xC3, 256 + PIECES.index("é".encode()), 267]
    assert matcher.accept(0xC3) and legal_tokens(matcher) == [0xA9]


def test_bare_text_behind_thinking(vocabulary):
    guide, choice = md.compile([], vocabulary, format=THINKING), md.text(pattern=r"[\s\S]*")
    reply = guide.parse("<think>\nHm.\n</think>\n\n\n  a \n", choice)
    assert (reply.thinking, reply.value) == ("Hm.", "\n  a \n")
    assert not accepts(guide, choice, "<think>")  # it would be read as thinking
    labels = md.text(one_of=["\nyes", "<thin"])
    assert accepts(guide, labels, "<thin") and accepts(guide, labels, "<think></think>\n\n\nyes")
    matcher = guide.matcher(labels)
    assert all(map(matcher.accept, encode(guide, "<think></think>")))
    assert Finisher(matcher, 7).fits(ord("<"))
    assert Finisher(guide.matcher(md.text(one_of=["\nyes"], max_thinking=1)), 30).fits(ord("<"))
    assert not accepts(guide, md.text(one_of=["yes"], max_thinking=0), "<think></think>yes")


def test_a_space_that_the_tokenizer_adds_is_not_part_of_the_text(mistral_tokenizer):
    guide, choice = md.compile([], mistral_tokenizer), md.text(one_of=["yes", "no"])
    ids = [*mistral_tokenizer.encode("yes", add_special_tokens=False), mistral_tokenizer.eos_token_id]
    assert all(map(guide.matcher(choice).accept, ids)) and guide.parse(ids, choice).value == "yes"


def test_bare_text_that_looks_like_a_call_is_none(guide):
    turn = turn_in(FORMATS["hermes"], ("write", {"input": PATCH}))
    reply = guide.parse(turn, md.text(pattern=r"[\s\S]+"))
    assert (reply.value, reply.calls) == (turn, [])


@pytest.mark.parametrize(
    ("choice", "wanted", "value", "steered"),
    [
        (md.text(one_of=["billing", "bug", "sales"]), "Sales", "sales", []),
        (md.text(one_of=["bug", "sales"]), "bug", "bug", []),
        (md.text(one_of=["bug", "sales"]), "bugs", "bug", ["bugs"]),
        (md.text(pattern="[ab]"), "c", "a", ["c"]),
    ],
)
def test_a_bent_text_is_handed_back_with_a_report(guide, choice, wanted, value, steered):
    conversation = md.Conversation(ScriptedModel([wanted]), guide)
    conversation.user("Go.")
    reply = conversation.step(choice)
    assert (reply.value, reply.errors, reply.refused) == (value, [], [])
    assert [entry.wanted for entry in reply.steered] == steered


def test_explain_says_where_a_text_leaves_its_grammar(guide):
    explanation = guide.explain("=== edits\nmove x", md.text(grammar=EDITS))
    assert (explanation.offset, explanation.expected) == (10, ("c", "remove "))
    assert "'move x' cannot follow" in explanation.reason


def test_texts_join_with_other_choices(guide):
    choice = md.auto() & md.text(pattern="[a-c]+") & md.text(one_of=["ab", "ad"])
    assert [text for text in ("ab", "ad", "a", '"ab"') if accepts(guide, choice, text)] == ["ab"]
    assert pickle.loads(pickle.dumps(choice)) == choice
    assert repr(md.text(pattern="a", max_thinking=0)) == "text(pattern='a', max_thinking=0)"


@pytest.mark.parametrize(
    "make",
    [
        md.text,
        lambda: md.text(pattern="a", one_of=["a"]),
        lambda: md.text(pattern=re.compile("a")),
        lambda: md.text(one_of="yes"),
        lambda: md.text(one_of=[]),
        lambda: md.text(one_of=[1]),
        lambda: md.text(one_of=["<think>"]),
        lambda: md.text(pattern="a") & md.answer(str),
        lambda: md.auto(answer=md.text(pattern="a").answer),
        lambda: md.auto(answer=md.text(pattern="a")),
    ],
)
def test_a_bad_text_choice_is_refused(guide, make):
    with pytest.raises(md.ChoiceError):
        guide.matcher(make())


@pytest.mark.parametrize(
    ("choice", "turn", "start"),
    [
        (md.required(), turn_in(FORMATS["hermes"], ("write", {"input": PATCH})), '"input": "'),
        (md.text(grammar=EDITS, max_thinking=0), PATCH, "=== edits"),
        (md.text(one_of=["very good", "very bad"], max_thinking=0), "very bad", "very "),
        (md.text(pattern="a[^a]{40,}"), "<think>Hm.</think>\n\na" + "é" * 40, ""),
    ],
    ids=["custom", "grammar", "listed", "counted"],
)
def test_drafts_are_legal_and_hold_what_a_grammar_forces(guide, choice, turn, start):
    context = guide.prompt([{"role": "user", "content": f"Write this:\n{PATCH}"}])
    matcher = guide.matcher(choice)
    assert start.encode() in spell(guide, matcher.draft(64, context=context))
    for token in encode(guide, turn):
        assert all(map(matcher.fork().accept, matcher.draft(8, context=context)))
        assert matcher.accept(token)


def test_a_draft_of_bare_text_copies_from_the_context(guide):
    matcher = guide.matcher(md.text(grammar=EDITS, max_thinking=0))
    assert all(map(matcher.accept, encode(guide, PATCH[:20])))
    context = guide.prompt([{"role": "user", "content": f"Write this:\n{PATCH}"}])
    assert spell(guide, matcher.draft(10, context=context)).startswith(PATCH[20:30].encode())


def test_cuda_follows_bare_text(vocabulary, device):
    guide = md.compile([], vocabulary, format=THINKING)
    twins = Twins(guide, [md.text(pattern=" ?aé*"), md.text(one_of=["<t", "no"])], device)
    twins.replay([[*encode(guide, turn), guide.eos_token_ids[0]] for turn in (" aé", "<t")])
    assert twins.cuda.finished.all()
