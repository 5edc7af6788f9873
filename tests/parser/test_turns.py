import numpy as np
import pytest
import torch
from support.tiny import CONTROL, build_tiny_tokenizer

import maskdecode as md
from maskdecode.errors import MaskError
from maskdecode.parser.turns import last_turn, open_turn

TOOLS = [{"name": "browser_open"}, {"name": "get_file"}]
USER = "<|im_start|>user\nHi<|im_end|>\n"
ASKED = USER + "<|im_start|>assistant\n"
PAD = "<|endoftext|>"


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer, vocab_size=400)


def encode(guide, text):
    return guide.tokenizer.encode(text, add_special_tokens=False)


def opened(guide, text):
    return b"".join(
        guide.engine.codec.vocabulary.spellings[token]
        for token in open_turn(guide.engine.codec, encode(guide, text))
    )


@pytest.mark.parametrize(
    ("text", "turn"),
    [
        ("", ""),
        (ASKED, ""),
        (PAD * 40 + ASKED + "Hello", "Hello"),
        (ASKED + "<think>\n\n</think>\n\n<tool_call>\n", "<think>\n\n</think>\n\n<tool_call>\n"),
        (ASKED + "\nHello", "\nHello"),  # one token holds the header's newline and the turn's
        (ASKED + "x" * 500, "x" * 500),
        (ASKED + "First<|im_end|>\n" + ASKED + "Second", "Second"),
        (ASKED + "Done<|im_end|>", ""),
        (ASKED + "Done<|im_end|>\n", ""),
        (ASKED + "Done<|im_end|>\n<|im_start|>user\nMore", ""),
        ("<|im_start|>assistants\nHello", ""),
        ("Raw text", ""),
        ("Raw text<tool_call>\n", "<tool_call>\n"),
        ('Raw text<tool_call>\n{"name":"browser_', '<tool_call>\n{"name":"browser_'),
        ('Call like <tool_call>\n{"name": "example', ""),
        ("Use <tool_call> tags.", ""),
    ],
)
def test_open_turn(guide, text, turn):
    assert opened(guide, text) == turn.encode()


@pytest.mark.parametrize(
    ("text", "turn", "ended"),
    [
        ("", "", False),
        ("<|im_end|>", "", True),
        ("Bare", "Bare", False),
        ("Bare<|im_end|>" + PAD * 2, "Bare", True),
        (ASKED, "", False),
        (PAD + ASKED + "Hello<|im_end|>" + PAD * 3, "Hello", True),
        (ASKED + "First<|im_end|>\n" + ASKED + "Second", "Second", False),
        (ASKED + "First<|im_end|>\n" + USER, "First", True),
        (ASKED + "Hello<|im_end|>\n", "Hello", True),
    ],
)
def test_last_turn_of_ids_and_of_text(guide, text, turn, ended):
    assert (
        last_turn(guide.engine.codec, text)
        == last_turn(guide.engine.codec, encode(guide, text))
        == (turn.encode(), ended)
    )


def test_markup_spelled_inside_a_string_is_text(guide):
    call = '<tool_call>\n{"name": "get_file", "arguments": {"a": "<|im_end|><|im_start|>assistant\n"}}'
    spelled = guide.engine.codec.vocabulary.encode(call, tags=["<tool_call>"])
    assert open_turn(guide.engine.codec, encode(guide, ASKED) + spelled) == spelled
    assert last_turn(guide.engine.codec, encode(guide, ASKED) + spelled) == (call.encode(), False)
    for text in (call, "One moment.\n" + call):
        assert last_turn(guide.engine.codec, text) == (text.encode(), False)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda ids: torch.tensor([ids])])
def test_any_kind_of_sequence(guide, kind):
    ids = kind([*encode(guide, ASKED + "Hi"), 399])  # the last is a logit with no token
    assert open_turn(guide.engine.codec, ids) == [*b"Hi", 399]
    assert last_turn(guide.engine.codec, ids) == (b"Hi", False)


def test_only_the_end_of_a_long_prompt_is_read(guide):
    unreadable = [None] * 100_000
    assert open_turn(guide.engine.codec, unreadable + encode(guide, ASKED * 3 + "Hi")) == list(b"Hi")


@pytest.mark.parametrize("ids", [None, b"Hi", [[1, 2]], [1.0], [-1], [400], torch.zeros(2, 3, dtype=int)])
def test_what_is_not_one_sequence_of_ids_is_refused(guide, ids):
    with pytest.raises(MaskError, match="Pass"):
        last_turn(guide.engine.codec, ids)


@pytest.mark.parametrize(
    ("control", "header"),
    [
        (["<|start_header_id|>", "<|end_header_id|>"], "<|start_header_id|>ROLE<|end_header_id|>\n\n"),
        (["<|im_sep|>"], "<|im_start|>ROLE<|im_sep|>"),
        ([], "### ROLE:\n"),
    ],
)
def test_the_header_is_learned_from_the_template(control, header):
    template = (
        "{% for m in messages %}" + header.replace("ROLE", "{{ m.role }}") + "{{ m.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}" + header.replace("ROLE", "assistant") + "{% endif %}"
    )
    guide = md.compile(TOOLS, build_tiny_tokenizer(control=control + CONTROL, chat_template=template))
    user = header.replace("ROLE", "user") + "Hi"
    assert opened(guide, user) == b""
    assert opened(guide, user + "<|im_end|>" + header.replace("ROLE", "assistant") + "Hello") == b"Hello"


def test_mistral_needs_no_template(mistral_tokenizer):
    guide = md.compile(TOOLS, mistral_tokenizer, format="mistral")
    assert opened(guide, "<s>[INST] Hi[/INST][TOOL_CALLS] [") == b"[TOOL_CALLS] ["
    assert opened(guide, "<s>[INST] Hi") == b""
    answered = "<s>[INST] Hi[/INST][TOOL_CALLS] []</s>[TOOL_RESULTS] 4[/TOOL_RESULTS] Four</s>"
    assert (
        last_turn(guide.engine.codec, encode(guide, answered))
        == last_turn(guide.engine.codec, answered)
        == (b" Four", True)
    )
    assert last_turn(guide.engine.codec, encode(guide, "<s>[TOOL_CALLS] []</s>")) == (
        b"[TOOL_CALLS] []",
        True,
    )
