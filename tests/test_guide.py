"""What `compile` takes, and that a guide's caches never show in its masks."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.samples import OPEN_SCHEMAS, SCHEMAS, STRING, array, record, tools_of
from support.walks import encode, legal_tokens, mask_row, random_walk

import maskdecode as md
from maskdecode.runtime.engine import KEPT_CHOICES
from maskdecode_kernels.cpu.context import CACHE_WORDS, Section, Size

TOOLS = tools_of(SCHEMAS | OPEN_SCHEMAS)


def masks_along(guide, choice, tokens):
    matcher, masks = guide.matcher(choice), []
    for token in tokens:
        masks.append(mask_row(matcher, guide.vocab_size).tobytes())
        assert matcher.accept(token)
    return masks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "hermez"}, "hermes"),
        ({"undeclared_keys": True}, "pass 'forbid' or 'allow'"),
        ({"key_order": "sorted"}, "pass 'any' or 'declared'"),
        ({"vocab_size": 100}, "model.config.vocab_size"),
        ({"vocab_size": 400.0}, "model.config.vocab_size"),
        ({"vocab_size": 2**40}, "model.config.vocab_size"),
        ({"eos_token_ids": []}, "No token ends a turn"),
        ({"eos_token_ids": [10**6]}, "pass token ids from 0 to"),
        ({"eos_token_ids": "<|im_end|>"}, "pass token ids from 0 to"),
    ],
)
def test_a_wrong_option_names_its_fix(tiny_tokenizer, options, message):
    with pytest.raises(md.MaskdecodeError, match=message):
        md.compile(TOOLS, tiny_tokenizer, **options)


def test_an_unenforced_keyword_warns_once_or_raises(tiny_tokenizer):
    tools = tools_of({name: record({"tags": array(array(STRING), uniqueItems=True)}) for name in "ab"})
    with pytest.warns(md.MaskdecodeWarning, match="'uniqueItems'.*nor 1 more") as warned:
        md.compile(tools, tiny_tokenizer)
    assert [warning.filename for warning in warned] == [__file__]
    with pytest.raises(md.SchemaError, match="leave out strict=True"):
        md.compile(tools, tiny_tokenizer, strict=True)


def test_no_copy_of_a_guide_can_outlive_its_arrays(tiny_tokenizer):
    guide = md.compile(TOOLS, tiny_tokenizer)
    assert copy.copy(guide) is copy.deepcopy(guide) is guide


def test_ids_past_the_tokenizer_are_always_masked(tiny_tokenizer):
    matcher = md.compile(TOOLS, tiny_tokenizer, vocab_size=1000).matcher(md.none())
    assert max(legal_tokens(matcher)) < len(tiny_tokenizer)
    assert not matcher.accept(999)


def test_a_cached_mask_never_serves_another_choice(smol_tokenizer):
    """Tokens such as `"_` reach into the name from before it."""
    names = ["_private", "$get", "get", "get_file", ".x", *(f"tool_{number}" for number in range(40))]
    guide, rng = md.compile(tools_of(dict.fromkeys(names, record({}))), smol_tokenizer), random.Random(0)
    for _ in range(KEPT_CHOICES + 50):
        subset = rng.sample(names, 3)
        matcher = guide.matcher(md.specified(*subset))
        for token in encode(guide, f'<tool_call>\n{{"name":"{subset[0]}"'):
            row = mask_row(matcher, guide.vocab_size)
            for other in {token, *encode(guide, ['":"', '"_', '"$', "get", "tool", "_", "1", "3"])}:
                assert bool(row[other >> 5] >> (other & 31) & 1) == matcher.fork().accept(other)
            assert matcher.accept(token)


def test_masks_stay_right_when_the_cache_has_gone_round(smol_tokenizer):
    slug = {"type": "string", "pattern": "^[a-z ]*[a-z]$", "maxLength": 60}  # another mask at each length
    tools = tools_of({f"slug{number}": record({"s": slug}) for number in range(35)})
    guide = md.compile(tools, smol_tokenizer)
    turns = [
        encode(guide, [f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": {{"s": "', *"a" * 45])
        for tool in tools
    ]
    first = [masks_along(guide, md.required(), turn) for turn in turns]
    contexts = guide.engine.lexicon.contexts(guide.engine.program.state_words)
    assert contexts.shared._arrays[Section.SIZES][Size.CACHE_HEAD] > CACHE_WORDS
    assert [masks_along(guide, md.required(), turn) for turn in reversed(turns)] == first[::-1]
    assert all(masks[-44:] == first[0][-44:] for masks in first)


def test_eight_threads_get_the_masks_that_one_gets(smol_tokenizer):
    alone, shared = (md.compile(TOOLS, smol_tokenizer) for _ in range(2))
    choices = [md.specified(name) for name in SCHEMAS]
    turns = [random_walk(alone, choice, random.Random(0)) for choice in choices]

    def by_matcher_and_by_batch(guide, choice, tokens):
        batch, masks = guide.batch([choice]), []
        for token in [-1, *tokens[:-1]]:
            logits = torch.zeros(1, guide.vocab_size)
            batch.step(logits, [token])
            masks.append(np.packbits(logits.isfinite().numpy(), bitorder="little").tobytes())
        assert masks == masks_along(guide, choice, tokens)
        return masks

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(by_matcher_and_by_batch, [shared] * 16, choices * 2, turns * 2))
    assert together == [masks_along(alone, *pair) for pair in zip(choices, turns, strict=True)] * 2
