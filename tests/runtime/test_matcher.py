"""One sequence under the mask: its buffers, its history and its forced tokens."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from support.samples import CALLS, FORMATS, OPEN_SCHEMAS, SCHEMAS, STRING, record, tools_of, written
from support.walks import encode, legal_tokens, mask_row, random_walk, spell

import maskdecode as md

CALL = written("hermes", CALLS[1:2])
NO_THINKING = md.required(max_thinking=0)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS | OPEN_SCHEMAS), tiny_tokenizer, vocab_size=350)


def after(guide, text, choice=NO_THINKING):
    matcher = guide.matcher(choice)
    assert all(matcher.accept(token) for token in encode(guide, text))
    return matcher


def test_a_refused_token_changes_nothing(guide):
    matcher = guide.matcher(md.required())
    for token in encode(guide, CALL):
        legal = legal_tokens(matcher)
        assert not any(matcher.accept(other) for other in set(range(guide.vocab_size)) - set(legal))
        assert legal_tokens(matcher) == legal
        assert matcher.accept(token)
    matcher.rollback(len(encode(guide, CALL)))
    assert legal_tokens(matcher) == legal_tokens(guide.matcher(md.required()))


def test_after_the_end_only_end_tokens_are_legal(tiny_tokenizer):
    ends = tiny_tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    guide = md.compile(tools_of(SCHEMAS), tiny_tokenizer, eos_token_ids=ends)
    for end in ends:
        matcher = after(guide, CALL)
        assert not matcher.finished
        assert matcher.accept(end) and matcher.finished
        assert legal_tokens(matcher) == ends


@pytest.mark.parametrize("token", [-1, 350, 2**31, 2**70, 1.0, "a", None, torch.tensor([1, 2])])
def test_what_is_no_token_id_is_an_error(guide, token):
    with pytest.raises(md.MaskError, match="not a token id: those run from 0 to 349"):
        guide.matcher().accept(token)


@pytest.mark.parametrize("token", [np.int32(65), np.uint8(65), torch.tensor(65), torch.tensor([65])])
def test_a_token_may_be_any_kind_of_integer(guide, token):
    matcher = guide.matcher(md.none())
    assert matcher.accept(token) is True
    matcher.rollback(1)


@pytest.mark.parametrize(
    "row",
    [
        np.full(11, -1, np.int32),
        np.full(22, -1, np.int32)[::2],
        np.full(11, -1, np.int32)[::-1],
        np.full((11, 3), -1, np.int32)[:, 1],
        torch.full((2, 11), -1, dtype=torch.int32)[1],
        torch.full((11, 2), -1, dtype=torch.int32)[:, 0],
    ],
)
def test_a_row_may_be_an_array_or_a_tensor_with_any_stride(guide, row):
    matcher = after(guide, '<tool_call>\n{"name": "')
    matcher.fill(row)
    assert row.tolist() == mask_row(matcher, guide.vocab_size).tolist()


@pytest.mark.parametrize(
    "row",
    [
        np.zeros(10, np.int32),
        np.zeros(12, np.int32),
        np.zeros(11, np.int64),
        np.zeros(11, np.float32),
        np.zeros(11, ">i4"),
        np.zeros((2, 11), np.int32),
        np.frombuffer(bytes(44), np.int32),
        torch.zeros(10, dtype=torch.int32),
        torch.zeros(11, dtype=torch.bfloat16),
        [0] * 11,
        None,
    ],
)
def test_a_wrong_row_is_refused_and_left_alone(guide, row):
    with pytest.raises(md.MaskError, match=r"writable int32 array or tensor of shape \(11,\)"):
        guide.matcher().fill(row)
    assert row is None or not any(np.ravel(row.tolist() if hasattr(row, "tolist") else row))


def test_rollback_and_fork_return_to_the_masks_that_were(guide):
    rng = random.Random(0)
    for _ in range(10):
        choice = md.auto(max_calls=3, max_thinking=5)
        tokens, matcher, masks = random_walk(guide, choice, rng), guide.matcher(choice), []
        for token in tokens:
            masks.append(legal_tokens(matcher))
            matcher.accept(token)
        position = len(tokens)
        for _ in range(20):
            parent, matcher = matcher, rng.choice([md.Matcher.fork, copy.copy, copy.deepcopy])(matcher)
            parents_mask, target = legal_tokens(parent), rng.randrange(len(tokens))
            matcher.rollback(max(position - target, 0))
            assert all(matcher.accept(token) for token in tokens[position:target])
            position = target
            assert legal_tokens(matcher) == masks[position]
            assert legal_tokens(parent) == parents_mask


@pytest.mark.parametrize("count", [-1, 2, 0.5, None])
def test_a_rollback_past_the_start_is_an_error(guide, count):
    with pytest.raises(md.MaskError, match="this matcher has accepted 1"):
        after(guide, "<tool_call>").rollback(count)


def test_a_matcher_outlives_its_guide_but_not_its_process(tiny_tokenizer):
    matcher = md.compile(tools_of(SCHEMAS), tiny_tokenizer).matcher(NO_THINKING)
    assert matcher.accept(tiny_tokenizer.convert_tokens_to_ids("<tool_call>"))
    with pytest.raises(TypeError, match="Store its choice and tokens"):
        pickle.dumps(matcher)


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("<think>hm", "thinking"),
        ("Hello", "text"),
        ("<tool_call>", "markup"),
        ('<tool_call>\n{"name": "get', "name"),
        ('<tool_call>\n{"name": "get", "arguments": {', "arguments"),
        ('<tool_call>\n{"name": "get", "arguments": {}', "markup"),
    ],
)
def test_part_says_what_is_being_written(guide, text, part):
    assert after(guide, text, md.auto()).part == part


def test_a_matcher_goes_on_from_the_prompts_prefill(guide):
    choice = md.specified("browser_*", max_thinking=0)
    prompt = guide.prompt([{"role": "user", "content": "Hi"}], choice)
    prefill = spell(guide, prompt).rpartition(b"assistant\n")[2].decode()
    assert prefill.startswith("<tool_call>")
    matcher = guide.matcher(choice, after=prompt)
    assert legal_tokens(matcher) == legal_tokens(after(guide, prefill, choice))
    with pytest.raises(md.MaskError, match="has accepted 0"):
        matcher.rollback(1)
    with pytest.raises(md.ChoiceError, match="Build the prompt with the same choice"):
        guide.matcher(md.none(), after=prompt)


@pytest.mark.parametrize(
    ("names", "text", "forced"),
    [
        # `"` is held back, since the model might write `"_` or `"$`; `_` since it would write `_open`.
        (["*"], "", '<tool_call>\n{"name": "'),
        (["browser_*"], "", '<tool_call>\n{"name": "browser'),
        (["browser_open"], "", '<tool_call>\n{"name": "browser_open", "arguments": {"'),
        (["ping"], "", '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call'),
        (["*"], '<tool_call>\n{"name": "browser_open", "arguments": {"', "url"),
        (["*"], '<tool_call>\n{"name": "browser_open", "arguments": {"url": "a', ""),
    ],
)
def test_forced_tokens_are_the_tokenizers_own(smol_tokenizer, names, text, forced):
    page = record({"url": STRING, "tab": False}, "url")
    tools = tools_of({"browser_open": page, "browser_close": page, "ping": record({})})
    guide = md.compile(tools, smol_tokenizer)
    matcher = after(guide, text, md.specified(*names))
    legal, tokens = legal_tokens(matcher), matcher.forced()
    assert spell(guide, tokens).decode().startswith(forced)
    assert legal_tokens(matcher) == legal
    assert all(matcher.accept(token) for token in tokens)


def test_a_closing_tag_is_forced_though_a_token_could_join_its_end_to_a_newline(qwen_tokenizer):
    guide = md.compile(tools_of({"ping": record({})}), qwen_tokenizer)
    matcher = after(guide, '<tool_call>\n{"name": "ping", "arguments": {}}\n', md.required())
    assert matcher.forced() == [qwen_tokenizer.convert_tokens_to_ids("</tool_call>")]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokenizer", ["tiny_tokenizer", "smol_tokenizer", "qwen_tokenizer"])
@pytest.mark.filterwarnings("ignore::maskdecode.MaskdecodeWarning")
def test_forced_tokens_never_leave_the_templates_spelling(request, tokenizer, format):
    guide = md.compile(tools_of(SCHEMAS), request.getfixturevalue(tokenizer), format=format)
    jumps = 0
    for call in [CALLS[0], *CALLS[2:]]:
        tokens, matcher = encode(guide, written(format, [call])), guide.matcher(NO_THINKING)
        for position, token in enumerate(tokens):
            forced = matcher.forced()
            assert forced == tokens[position : position + len(forced)], spell(guide, tokens[:position])
            jumps += bool(forced)
            assert matcher.accept(token)
    assert jumps
