"""`finish_within` through real `generate`. The planning itself is tested in test_finishing.py."""

import re

import pytest
import torch
from support.hosts import STRATEGIES, TOOLS, chat, left_padded, random_llama

import maskdecode as md

ESSAY = {
    "name": "essay",
    "parameters": {
        "properties": {"title": {"type": "string"}, "text": {"type": "string", "minLength": 3}},
        "required": ["title", "text"],
    },
}
WRITE, CLOSE = md.specified("essay"), md.specified("browser_close", max_calls=1, max_thinking=0)


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile([*TOOLS, ESSAY], tiny_tokenizer, eos_token_ids=tiny_tokenizer.eos_token_id)


@pytest.fixture(scope="module")
def model(tiny_tokenizer):
    return random_llama(tiny_tokenizer)


def generate(model, guide, processor, prompts, limit=200, **options):
    """The sequences, and how many new tokens the longest has."""
    torch.manual_seed(1)
    ids, pad = left_padded(guide, prompts), guide.tokenizer.pad_token_id
    out = model.generate(
        ids, attention_mask=ids != pad, logits_processor=[processor], max_new_tokens=limit, **options
    )
    return out, out.shape[1] - ids.shape[1]


def called(guide, sequence):
    reply = guide.parse(sequence)
    assert not reply.truncated and not any(call.errors for call in reply.calls)
    return {call.name for call in reply.calls}


def smallest_budget(model, guide, choice, prompt):
    with pytest.raises(md.BudgetError, match="shortest takes") as refusal:
        generate(model, guide, guide.processor(choice, finish_within=1), [prompt])
    return int(re.search(r"takes (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_row_ends_in_time(model, guide, strategy):
    prompts = [chat(guide, "a longer question"), chat(guide, "b", turn="<tool_call>\n")]
    least = smallest_budget(model, guide, WRITE, prompts[0])
    for budget in (least, least + 13):
        processor = guide.processor([WRITE, CLOSE], finish_within=budget)
        out, _ = generate(model, guide, processor, prompts, budget, **STRATEGIES[strategy])
        half = len(out) // 2
        assert [called(guide, row) for row in out] == [{"essay"}] * half + [{"browser_close"}] * half
        assert processor.cut_short(out)[:half] == [True] * half


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_drafts(model, guide, drafter, do_sample):
    if drafter == "assistant":
        assistant = random_llama(guide.tokenizer, seed=5)
        assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=4)
        options = {"assistant_model": assistant}
    else:
        options = {"prompt_lookup_num_tokens": 8}
    prompt = chat(guide, '<tool_call>\n{"name": "essay", "arguments": {"title": "abcdefghijklmnopqrstuvw"}}')
    budget = smallest_budget(model, guide, WRITE, prompt) + 9
    processor = guide.processor(WRITE, finish_within=budget)
    out, length = generate(model, guide, processor, [prompt], do_sample=do_sample, **options)
    assert called(guide, out[0]) == {"essay"} and length <= budget
    assert processor.cut_short(out) == [True]
    if not do_sample:
        assert torch.equal(out, generate(model, guide, processor, [prompt])[0])


def test_a_budget_that_suffices_changes_nothing(model, guide):
    prompt = chat(guide, "a")
    free, length = generate(model, guide, guide.processor(CLOSE), [prompt])
    for budget in (length + 50, length, length - 1):
        processor = guide.processor(CLOSE, finish_within=budget)
        out, _ = generate(model, guide, processor, [prompt])
        assert processor.cut_short(out) == [budget < length] == [not torch.equal(out, free)]


def test_each_generate_gets_the_whole_budget(model, guide):
    prompt = chat(guide, "a")
    budget = smallest_budget(model, guide, WRITE, prompt) + 5
    processor = guide.processor(WRITE, finish_within=budget)
    first, _ = generate(model, guide, processor, [prompt])
    prefilled = chat(guide, "a", turn='<tool_call>\n{"name": "essay", "arguments": {"title": "A long one')
    for again in (prompt, prefilled, first[0].tolist() + chat(guide, "b"), prompt):
        out, length = generate(model, guide, processor, [again])
        fresh, _ = generate(model, guide, guide.processor(WRITE, finish_within=budget), [again])
        assert torch.equal(out, fresh) and called(guide, out[0]) == {"essay"} and length <= budget


def test_the_budget_wins_over_min_new_tokens(model, guide):
    processor = guide.processor(md.none(), finish_within=5)
    with pytest.warns(md.MaskdecodeWarning, match="min_new_tokens"):
        out, length = generate(model, guide, processor, [chat(guide, "a")], min_new_tokens=20)
    assert length == 5 and not guide.parse(out[0]).truncated


def test_cut_short_takes_only_the_last_sequences(model, guide):
    processor = guide.processor(CLOSE, finish_within=99)
    ids = torch.tensor([chat(guide, "a")])
    out = model.generate(ids, logits_processor=[processor], max_new_tokens=99, return_dict_in_generate=True)
    assert processor.cut_short(out) == guide.processor(CLOSE).cut_short(out) == [False]
    for wrong in (out.sequences[0], out.sequences[:, ids.shape[1] :]):
        with pytest.raises(md.MaskError, match="generate"):
            processor.cut_short(wrong)


def test_smollm2(smol_model, smol_tokenizer):
    guide = md.compile([ESSAY], smol_tokenizer)
    prompt = chat(guide, "Write a long essay on bees.")
    processor = guide.processor(WRITE, finish_within=36)
    out, _ = generate(smol_model, guide, processor, [prompt], 36)
    assert called(guide, out[0]) == {"essay"} and processor.cut_short(out) == [True]
