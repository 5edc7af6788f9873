"""A model may think where its template, its format, its prompt or its caller says so."""

import pickle
from dataclasses import replace

import pytest
from support.tiny import CHAT_TEMPLATE, build_tiny_tokenizer
from support.walks import accepts, encode

import maskdecode as md
from maskdecode.formats import HERMES

TOOLS = [{"name": "wait", "parameters": {"properties": {"seconds": {"maximum": 5, "type": "integer"}}}}]
THOUGHTLESS = CHAT_TEMPLATE[: CHAT_TEMPLATE.rindex(" ~ (")] + " }}{% endif %}"
CALL = '<tool_call>\n{"name": "wait", "arguments": {"seconds": 5}}\n</tool_call>'
THOUGHT = "<think>Hm.</think>"
ASKED = [{"role": "user", "content": "Wait."}]


def guide_for(template, **options):
    return md.compile(TOOLS, build_tiny_tokenizer(chat_template=template), **options)


@pytest.mark.parametrize("template", [THOUGHTLESS, THOUGHTLESS + "{# think twice #}", None])
def test_a_token_in_the_vocabulary_is_not_enough(template):
    guide = guide_for(template)
    for choice, turn in ((md.auto(), "Hi."), (md.required(), CALL), (md.answer(int), "5")):
        assert accepts(guide, choice, turn)
        assert not accepts(guide, choice, THOUGHT + turn)
        assert accepts(guide, replace(choice, max_thinking=20), THOUGHT + turn)
    assert not accepts(pickle.loads(pickle.dumps(guide.extend([{"name": "f"}]))), md.auto(), THOUGHT)
    assert guide.explain(THOUGHT + CALL).rule == "choice"


def test_a_template_or_a_format_that_knows_thinking_allows_it():
    own_markers = replace(HERMES, thinking=("<think>", "</think>"))
    for guide in (guide_for(CHAT_TEMPLATE), guide_for(None, format=own_markers)):
        assert accepts(guide, md.required(), THOUGHT + CALL)


def test_a_thought_that_the_prompt_has_opened_goes_on():
    guide = guide_for(THOUGHTLESS)
    matcher = guide.matcher(md.required(), after=guide.prompt(ASKED) + encode(guide, "<think>"))
    assert all(map(matcher.accept, encode(guide, "Hm. " * 50 + "</think>" + CALL)))


def test_a_model_that_does_not_think_gets_its_prefill():
    guide = guide_for(THOUGHTLESS)
    assert len(guide.prompt(ASKED, md.required())) > len(guide.prompt(ASKED))
    assert guide.prompt(ASKED, md.required(max_thinking=9)) == guide.prompt(ASKED)


def test_a_call_behind_a_permitted_thought_is_still_traced():
    turn = THOUGHT + CALL.replace("5", "7")
    found = guide_for(THOUGHTLESS).explain(turn, md.required(max_thinking=20))
    assert (found.tool, found.rule) == ("wait", "maximum")
