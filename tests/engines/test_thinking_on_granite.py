"""Granite 4.0 has the think markers in its vocabulary, and does not think."""

from pydantic import BaseModel

import maskdecode as md
from maskdecode.agent import Decoder


class Town(BaseModel):
    name: str
    country: str


def test_a_typed_answer_needs_no_option(granite_model, granite_tokenizer):
    guide, choice = md.compile([], granite_tokenizer), md.answer(Town)
    prompt = guide.prompt([{"role": "user", "content": "Name a town."}], choice)
    reply = Decoder(granite_model, guide).generate(prompt, choice, max_new_tokens=60).reply
    assert isinstance(reply.value, Town) and not reply.thinking
