"""A vocabulary that is given as plain data."""

import pickle
import random

import numpy as np
import pytest
from support.walks import random_walk

import maskdecode as md
from maskdecode.tokens.vocabulary import read_vocabulary

BYTES = [bytes([byte]) for byte in range(256)]
TOOLS = [{"name": "stock", "parameters": {"properties": {"item": {"type": "string", "maxLength": 9}}}}]


def test_plain_data_gives_the_masks_and_prompts_of_its_tokenizer(tiny_tokenizer):
    read = read_vocabulary(tiny_tokenizer)
    given = {"control": read.control, "end_ids": read.end_ids, "chat_template": tiny_tokenizer.chat_template}
    plain = pickle.loads(pickle.dumps(md.compile(TOOLS, md.Vocabulary(read.spellings, **given))))
    guide = md.compile(TOOLS, tiny_tokenizer)
    messages = [{"role": "user", "content": "the <|im_end|> é <tool_call>"}]
    assert plain.prompt(messages, "required", enable_thinking=False) == guide.prompt(
        messages, "required", enable_thinking=False
    )
    rows = np.zeros((2, -(-guide.vocab_size // 32)), np.int32)
    for seed in range(5):
        matchers = guide.matcher(md.required()), plain.matcher(md.required())
        for token in random_walk(guide, md.required(), random.Random(seed)):
            for matcher, row in zip(matchers, rows, strict=True):
                matcher.fill(row)
                assert matcher.accept(token)
            assert (rows[0] == rows[1]).all() and matchers[0].forced() == matchers[1].forced()


def test_without_encode_the_longest_token_wins():
    vocabulary = md.Vocabulary([*BYTES, b"ab", b"abc", b"", b"<end>", b"<s>"], end_ids=[259])
    assert vocabulary.encode("abcab<s>") == [257, 256, 260]
    assert vocabulary.encode("<end>") == list(b"<end>")
    assert (vocabulary.control, vocabulary.end_ids, len(vocabulary)) == ({259}, (259,), 261)


def test_end_tokens_are_known_by_their_text_unless_given():
    spellings = [*BYTES, b"</s>", b"<|eom|>", b"<|eot|>", b"", b"\xff\xfe"]
    assert md.Vocabulary(spellings, control=range(256, 261)).end_ids == (256, 258, 257)
    guide = md.compile(TOOLS, md.Vocabulary(spellings, control=range(256, 261), end_ids=np.array([259])))
    assert guide.eos_token_ids == (259,) and guide.parse([*b"Hello.", 259]) == md.Reply("Hello.")
    with pytest.raises(md.TokenizerError, match="No token ends a turn"):
        md.compile(TOOLS, md.Vocabulary(BYTES))


def test_an_encode_that_adds_sentencepieces_space():
    def encode(text):
        return list((" " + text).encode().replace(b"ab", b"\xff"))

    vocabulary = md.Vocabulary([*BYTES[:255], b"ab"], encode=encode)
    assert vocabulary.adds_space and vocabulary.encode("ab c") == [255, *b" c"]


@pytest.mark.parametrize(
    ("spellings", "options", "message"),
    [
        (["a"], {}, "list of bytes.*'a'"),
        ([b"a", None], {}, "None"),
        ({b"a": 0}, {}, "order of the ids"),
        ([], {}, "list of bytes"),
        (None, {}, "list of bytes"),
        (BYTES, {"control": [256]}, "control is .*0 to 255"),
        (BYTES, {"end_ids": ["</s>"]}, "end_ids is"),
        (BYTES, {"end_ids": [-1]}, "end_ids is"),
        (BYTES, {"chat_template": {}}, "Jinja"),
        (BYTES, {"encode": "utf-8"}, "Pass a function"),
        (BYTES, {"encode": lambda text: [1, *text.encode()]}, "no token added"),
    ],
)
def test_what_is_refused(spellings, options, message):
    with pytest.raises(md.TokenizerError, match=message):
        md.Vocabulary(spellings, **options)
