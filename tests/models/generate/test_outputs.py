import subprocess
import sys

import pytest
import torch
from support.hosts import TOOLS, chat, left_padded, random_llama

import maskdecode as md
from maskdecode.models.backends.transformers import outputs
from maskdecode.models.backends.transformers.outputs import Outputs

LARGE = torch.zeros(4, outputs.REUSED_FROM_BYTES // 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dropped_scores_lend_their_memory_to_later_ones(dtype):
    pool, scores = Outputs(), LARGE.to(dtype)
    pool.like(scores).fill_(7)
    again = pool.like(scores)
    assert (again.shape, again.dtype) == (scores.shape, dtype)
    assert again.eq(7).all()


@pytest.mark.parametrize(
    "keep",
    [
        lambda whole: whole,
        lambda whole: whole[1, :5],
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.from_dlpack,
    ],
)
def test_scores_that_are_kept_in_any_form_are_never_overwritten(keep):
    pool = Outputs()
    kept = keep(pool.like(LARGE).fill_(1))
    for _ in range(4):
        pool.like(LARGE).fill_(2)
    assert (kept == 1).all()


def test_kept_scores_are_not_overwritten_while_the_process_exits():
    script = """
import weakref, torch
from maskdecode.models.backends.transformers.outputs import REUSED_FROM_BYTES, Outputs
pool, scores = Outputs(), torch.zeros(REUSED_FROM_BYTES)
weakref.finalize(pool, lambda: print(pool.like(scores).fill_(2)[0].item(), kept[0].item()))
kept = pool.like(scores).fill_(1)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.0 1.0\n"


def test_large_scores_keep_their_subclass():
    class Scores(torch.Tensor):
        pass

    assert type(Outputs().like(LARGE.as_subclass(Scores))) is Scores


def test_large_scores_can_be_traced():
    pool = Outputs()
    step = torch.compile(lambda scores: pool.like(scores).copy_(scores + 1), backend="eager", fullgraph=True)
    assert step(LARGE).eq(1).all()


def test_the_batch_may_change_its_size_and_its_grad_mode():
    pool = Outputs()
    with torch.inference_mode():
        pool.like(LARGE).zero_()
    for scores in (LARGE, LARGE[:2], LARGE, LARGE.T):
        assert pool.like(scores).zero_().equal(scores)


def test_few_blocks_outlive_their_scores():
    pool = Outputs()
    kept = [pool.like(LARGE) for _ in range(6)]
    kept.clear()
    assert len(pool._idle) == 2


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}, {"output_scores": True}])
def test_generate_gives_the_same_on_reused_memory(options, tiny_tokenizer, monkeypatch):
    guide = md.compile(TOOLS, tiny_tokenizer, eos_token_ids=tiny_tokenizer.eos_token_id)
    model, ids = random_llama(tiny_tokenizer), left_padded(guide, [chat(guide, "Hi"), chat(guide, "Go on")])

    def run():
        torch.manual_seed(1)
        processor = guide.processor(md.required(max_calls=1, max_thinking=0), watch=True)
        out = model.generate(
            ids, logits_processor=[processor], max_new_tokens=30, return_dict_in_generate=True, **options
        )
        return out.sequences, out.scores

    plain = run()
    monkeypatch.setattr(outputs, "REUSED_FROM_BYTES", 0)
    torch.testing.assert_close(run(), plain, rtol=0, atol=0)
