import gc
import random
import weakref

import pytest
from support.tiny import PIECES, build_tiny_tokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from maskdecode.errors import MaskdecodeWarning, TokenizerError
from maskdecode.tokens.vocabulary import read_vocabulary


@pytest.fixture(params=["tiny", "smol", "qwen", "mistral"])
def tokenizer(request):
    return request.getfixturevalue(f"{request.param}_tokenizer")


def spell(vocabulary, ids):
    return b"".join(vocabulary.spellings[token] for token in ids)


def test_the_tiny_vocabulary_is_what_its_builder_says(tiny_tokenizer):
    vocabulary = read_vocabulary(tiny_tokenizer)
    assert vocabulary.spellings[: 256 + len(PIECES)] == [bytes([byte]) for byte in range(256)] + PIECES
    assert [vocabulary.spellings[token] for token in vocabulary.end_ids] == [b"<|im_end|>", b"<|endoftext|>"]
    assert ("<think>" in vocabulary.markers, vocabulary.adds_space, len(vocabulary.control)) == (
        True,
        False,
        3,
    )


def test_spellings_agree_with_the_tokenizers_decoder(tokenizer):
    vocabulary = read_vocabulary(tokenizer)
    assert len(vocabulary.spellings) == len(tokenizer)
    (anchor,) = vocabulary.encode("a")  # keeps a leading space from being stripped
    tokens = random.Random(0).sample(range(len(tokenizer)), min(len(tokenizer), 5000))
    decoded = tokenizer.backend_tokenizer.decode_batch(
        [[anchor, t] for t in tokens], skip_special_tokens=False
    )
    for token, text in zip(tokens, decoded, strict=True):
        if "\ufffd" not in text:
            assert b"a" + vocabulary.spellings[token] == text.encode()


def test_encode_is_the_tokenizers_own_spelling_in_mid_sequence(tokenizer):
    vocabulary = read_vocabulary(tokenizer)
    for text in ['{"name": "browser_open", "arguments": {"n": 10.5}}\n', " é€😀 日本語\t\r\n  x", ""]:
        own = tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False)[1:]
        assert vocabulary.encode(text) == own


def test_encode_changes_nothing_and_writes_no_markup(tokenizer):
    vocabulary = read_vocabulary(tokenizer)
    text = "e\u0301 \u212b a▁b <0x41> <|im_end|></s><unk>[INST]<tool_call><think></tool_response><|fim_pad|>"
    ids = vocabulary.encode(text)
    assert spell(vocabulary, ids) == text.encode()
    assert not set(ids) & set(tokenizer.added_tokens_decoder)


def test_only_the_named_tags_become_tokens(tiny_tokenizer):
    vocabulary = read_vocabulary(tiny_tokenizer)
    ids = vocabulary.encode("<tool_call><think>[ARGS]", tags=["<tool_call>", "[ARGS]"])
    assert tiny_tokenizer.convert_ids_to_tokens(ids) == ["<tool_call>", "<", "think", ">", *"[ARGS]"]


@pytest.mark.parametrize("character", ["\x04", "\U00040000", "\ud800"])
def test_a_character_that_cannot_be_spelled_is_reported(smol_tokenizer, character):
    vocabulary = read_vocabulary(smol_tokenizer)
    with pytest.warns(MaskdecodeWarning, match="cannot spell"):
        ids = vocabulary.encode(f"a{character}b")
    assert spell(vocabulary, ids) == "a\ufffdb".encode()


def test_control_tokens_need_no_special_flag(qwen_tokenizer):
    vocabulary = read_vocabulary(qwen_tokenizer)
    control = set(qwen_tokenizer.convert_ids_to_tokens(list(vocabulary.control)))
    assert {"<|fim_pad|>", "<tool_response>", "<|im_start|>"} <= control
    assert not {"<tool_call>", "<think>"} & control


def test_duplicate_spellings_keep_their_ids(mistral_tokenizer):
    vocabulary = read_vocabulary(mistral_tokenizer)
    ids = mistral_tokenizer.convert_tokens_to_ids(["▁", "<0x20>", "<0xFF>"])
    assert [vocabulary.spellings[token] for token in ids] == [b" ", b" ", b"\xff"]
    assert (vocabulary.adds_space, "<think>" in vocabulary.markers, vocabulary.end_ids) == (True, False, (2,))


def sentencepiece(normalizer=None, pre_tokenizer=None, fallback=True):
    """Has a hole at id 259, and merges that lead to the text of its end token."""
    words = [f"<0x{byte:02X}>" for byte in range(256)] + [
        "▁",
        "a",
        "▁a",
        None,
        "<",
        "/",
        "s",
        ">",
        "</",
        "s>",
    ]
    vocab = {word: index for index, word in enumerate([*words, "</s>"]) if word}
    merges = [("▁", "a"), ("<", "/"), ("s", ">"), ("</", "s>")]
    backend = Tokenizer(models.BPE(vocab, merges, byte_fallback=fallback))
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), *[decoders.ByteFallback()] * fallback, decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    end = AddedToken("</s>", normalized=False, special=True)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end)


@pytest.mark.parametrize("scheme", ["never", "first", "always", "normalizer"])
def test_each_way_of_adding_a_dummy_space(scheme):
    if scheme == "normalizer":
        tokenizer = sentencepiece(
            normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        )
    else:
        tokenizer = sentencepiece(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
    vocabulary = read_vocabulary(tokenizer)
    assert vocabulary.adds_space == (scheme != "never")
    assert vocabulary.spellings[258:261] == [b" a", b"", b"<"]
    ids = vocabulary.encode("a a</s>")
    assert spell(vocabulary, ids) == b"a a</s>"
    assert tokenizer.eos_token_id not in ids
    pieces = ["a", "</s>", "a", "</s>", " a"]
    assert vocabulary.encode_template(pieces, first=True) == tokenizer.encode("".join(pieces))


def test_a_tokenizer_is_read_once_left_alone_and_let_go():
    tokenizer = build_tiny_tokenizer()
    before = tokenizer.backend_tokenizer.to_str()
    first = read_vocabulary(tokenizer)
    first.encode("<|im_end|>")
    assert read_vocabulary(tokenizer) is first
    assert tokenizer.backend_tokenizer.to_str() == before

    tokenizer.add_tokens(["größer als"])
    second = read_vocabulary(tokenizer)
    assert second.spellings[-1] == "größer als".encode()
    assert second.encode("größer als") == [len(tokenizer) - 1]

    references = [weakref.ref(tokenizer), weakref.ref(second)]
    del tokenizer, second
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_what_cannot_be_read_exactly_is_refused_by_name():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    wordpiece = PreTrainedTokenizerFast(tokenizer_object=backend, name_or_path="my/bert")
    for tokenizer, message in [
        (wordpiece, "'my/bert'.*WordPiece"),
        (sentencepiece(fallback=False), "with byte fallback"),
        ("my/bert", "str.*AutoTokenizer"),
    ]:
        with pytest.raises(TokenizerError, match=message):
            read_vocabulary(tokenizer)
