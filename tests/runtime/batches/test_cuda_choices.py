"""On the device too, each row follows the tables of its own choice."""

import pytest
from support.cuda import Twins, device  # noqa: F401
from support.samples import STRING, record, tools_of
from support.walks import encode

import maskdecode as md

# ruff: noqa: F811

OPENING = '<tool_call>\n{"name": "click", "arguments": {"id'


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of({"click": record({"id": STRING, "more": {}}, "id")}), tiny_tokenizer)


def clicking(*ids):
    return md.required(values={"click": {"id": ids}})


def test_cuda_rows_in_the_same_state_keep_their_own_values(guide, device):
    twins = Twins(guide, [md.required()] * 2, device)
    for words in ("ab", "ca"):
        for row, word in enumerate(words):
            twins.both("reset", row, clicking(word), output=encode(guide, OPENING))
        twins.replay([encode(guide, f'": "{word}"}}') for word in words])
        assert not twins.cuda.failed.any()


def test_a_cuda_batch_refuses_a_choice_that_it_has_no_room_for(guide, device):
    wide = md.required(values={"click": {"more": {"properties": {f"k{n}": STRING for n in range(99)}}}})
    with pytest.raises(md.LimitError, match="among its first"):
        guide.batch([md.none()], device="cuda").reset(0, wide)
    guide.batch([wide, md.none()], device="cuda").reset(1, wide)
