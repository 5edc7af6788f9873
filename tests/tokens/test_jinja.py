"""A template that is given as text is rendered as transformers renders it."""

import importlib.metadata

import pytest
from jinja2 import TemplateError
from support.tiny import build_tiny_tokenizer

import maskdecode as md
from maskdecode.tokens.template import ChatTemplate

PARAMETERS = {"type": "object", "properties": {"z": {"type": "string", "description": "<é>"}}, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": "stock", "description": "A & B", "parameters": PARAMETERS}}
]
CALL = {
    "id": "a1B2c3D4e",
    "type": "function",
    "function": {"name": "stock", "arguments": {"z": "é", "a": [1.0]}},
}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Nuts?", "name": None},
    {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "content": "5", "tool_call_id": CALL["id"], "name": "stock"},
]
CASES = [
    (HISTORY[:2], None, {}),
    (HISTORY, TOOLS, {"add_generation_prompt": True, "enable_thinking": False}),
    ([HISTORY[1], {"role": "assistant", "content": "There are "}], None, {"continue_final_message": True}),
]


@pytest.fixture(scope="module")
def both(tiny_tokenizer):
    return ChatTemplate(md.Vocabulary.from_tokenizer(tiny_tokenizer)), ChatTemplate(build_tiny_tokenizer())


def outcome(template, source, messages, tools, options):
    try:
        return template.render(messages, tools, chat_template=source, **options)
    except (TemplateError, TypeError, ValueError):
        return None


def test_real_templates(both):
    folder = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
    rendered = 0
    for path in sorted(folder.glob("*.jinja"))[::5]:  # compiling one takes a tenth of a second
        for case in CASES:
            ours, theirs = (outcome(template, path.read_text("utf-8"), *case) for template in both)
            assert ours == theirs, path.name
            rendered += ours is not None
    assert rendered > 50


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ eos_token }} {{ pad_token }} {{ bos_token }}.", "<|im_end|> <|endoftext|> ."),
        ("{{ dict(a=1) }} {{ dict.fromkeys('a') }} {{ namespace(self=2).self }}", "{'a': 1} {'a': None} 2"),
        ("{{ {'b': 1, 'a': 'é'} | tojson(sort_keys=true, separators=(',', ':')) }}", '{"a":"é","b":1}'),
        ("{% generation %}\n{% set a = 1 %}{{ a }}{% endgeneration %}{{ a }}", "1"),
        ("{{ rich }}", "<object>"),
        ("{{ raise_exception('No.') }}", None),
        ("{{ messages.append(1) }}", None),
        ("{{ dict.clear(messages[0]) }}", None),
        ("{{ namespace(__html__=1) }}", None),
    ],
)
def test_what_a_template_is_given(both, source, text):
    assert [outcome(template, source, HISTORY, None, {"rich": object()}) for template in both] == [text] * 2
