"""A CUDA batch does what a CPU batch does, with any tensors and any tokens, and never makes the host wait."""

import gc
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from support.cuda import Twins, device, needs_gpu  # noqa: F401
from support.samples import SCHEMAS, tools_of, written
from support.tiny import build_tiny_tokenizer
from support.walks import encode

import maskdecode as md
from maskdecode.runtime.apply import unpack
from maskdecode.runtime.batches import cuda_batch
from maskdecode.runtime.batches.cuda_batch import apply_mask_cuda

# ruff: noqa: F811

TYPES = [torch.float32, torch.float16, torch.bfloat16]
GPU = torch.device("cuda", 0)

# Each makes a tensor of this shape from one that is twice as large and more.
LAYOUTS = {
    "contiguous": lambda room, rows, width: room.flatten()[: rows * width].view(rows, width),
    "aligned rows": lambda room, rows, width: room[:rows, :width],
    "unaligned": lambda room, rows, width: room[:rows, 1 : width + 1],
    "every other": lambda room, rows, width: room[: 2 * rows : 2, : 2 * width : 2],
    "transposed": lambda room, rows, width: room.flatten()[: rows * width].view(width, rows).T,
}


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(tools_of(SCHEMAS), tiny_tokenizer)


@pytest.fixture(scope="module")
def turn(guide):
    return encode(guide, written("hermes", [("get_file", {"path": "abc"})]))


def room_for(rows, width, dtype):
    return torch.randn(2 * rows, 2 * width + 16 & -8, dtype=dtype)


@pytest.mark.filterwarnings("error::maskdecode.MaskdecodeWarning")  # as when torch stands in for the kernel
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cuda_apply_mask_writes_the_banned_scores_and_nothing_else(device, layout, dtype):
    sizes = [(2, 333, 11), (1, 300, 8), (1, 5, 1)]  # rows, width, words of the mask
    for rows, width, words in sizes + [(3, 151_936, 4_748), (70, 50_257, 1_571)] * (device.type == "cuda"):
        bitmask = torch.randint(-(2**31), 2**31, (rows, 2 * words), dtype=torch.int32)
        bitmask[:, 2::8], bitmask[:, 4::8] = 0, -1
        expected = room_for(rows, width, dtype)
        actual = expected.to(device, copy=True)
        LAYOUTS[layout](expected, rows, width).masked_fill_(~unpack(bitmask[:, ::2], width), -torch.inf)
        apply = md.apply_mask if device.type == "cuda" else apply_mask_cuda
        apply(LAYOUTS[layout](actual, rows, width), bitmask.to(device)[:, ::2])
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS, TYPES * 2, strict=False)), ids=str)
def test_cuda_step_fills_out_and_bans_ids_past_the_guide(guide, turn, device, layout, dtype):
    twins, width = Twins(guide, [md.auto(), md.required()], device), guide.vocab_size + 1_001
    for tokens in (None, [ord("a"), turn[0]]):
        scores = room_for(2, width, dtype)
        expected, logits = LAYOUTS[layout](scores.clone(), 2, width), scores.to(device, copy=True)
        out = torch.full((2, width), torch.nan, dtype=dtype, device=device)
        twins.cpu.step(expected, tokens)
        twins.cuda.step(LAYOUTS[layout](logits, 2, width), tokens, out=out)
        twins.check(out, expected)
        assert torch.equal(logits.cpu(), scores)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_cuda_reads_tokens_and_rows_from_strided_tensors(guide, turn, device, dtype):
    twins = Twins(guide, [md.required(), md.auto(), md.none()], device)
    columns = torch.tensor([[ord("a"), 2], [turn[0], -1], [turn[0], 0], [-1, -1]], dtype=dtype)
    expected = twins.scores(4)
    actual, on_device = expected.to(device, copy=True), columns.to(device)
    twins.cpu.step(expected, columns[:, 0], rows=columns[:, 1])
    twins.cuda.step(actual, on_device[:, :1], rows=on_device[:, 1])
    twins.check(actual, expected)
    twins.step([turn[1], ord("a")], rows=[0, 1])


def test_cuda_leaves_alone_a_row_that_is_out_of_range_or_named_again(guide, turn, device):
    twins = Twins(guide, [md.required()] * 2, device)
    scores = twins.scores(1).repeat(5, 1)
    out, rows = torch.empty_like(scores, device=device), torch.tensor([2, 1, -7, 1, 2**40], device=device)
    twins.cuda.step(scores.to(device), [turn[0]] * 5, rows=rows, out=out)
    is_changed = (out.cpu() != scores).any(1).tolist()
    assert is_changed in ([False, True, False, False, False], [False, False, False, True, False])
    twins.cpu.step(scores[:1], turn[:1], rows=[1])
    twins.step()


def test_cuda_fails_the_row_of_an_illegal_token_and_leaves_it_a_finite_score(guide, turn, device):
    tokens = [turn[0], ord("x"), guide.vocab_size, -2, 2**62, guide.eos_token_ids[0], guide.vocab_size - 7]
    twins = Twins(guide, [md.required()] * len(tokens), device)
    for _ in range(2):
        assert twins.step(tokens).isfinite().any(1).all()
        assert twins.cuda.failed.tolist() == [False] + [True] * 6
        tokens[0] = turn[1]


def test_cuda_overrules_a_ban_on_every_legal_token(guide, turn, device):
    twins = Twins(guide, [md.auto(), md.required(), md.required(), md.required()], device)
    legal = twins.step([-1, turn[0], turn[0], ord("x")]).isfinite()
    all_but_one = legal.clone()
    all_but_one[range(4), legal.int().argmax(1)] = False
    for banned in (all_but_one, legal & torch.tensor([[True], [True], [False], [True]]), all_but_one):
        assert twins.step(scores=twins.scores().masked_fill(banned, -torch.inf)).isfinite().any(1).all()
    assert twins.cuda.overruled.tolist() == [True, True, False, False]
    twins.both("reset", 0)
    twins.step()


def test_cuda_fails_a_row_that_the_vocabulary_cannot_continue(device):
    tokenizer = build_tiny_tokenizer()
    guide = md.compile(tools_of({"xyz": {}}), tokenizer, eos_token_ids=[tokenizer.eos_token_id, ord("z")])
    batch = guide.batch([md.required()], device="cuda")
    batch.reset(0, output=encode(guide, '<tool_call>\n{"name": "x'))
    for tokens in ([ord("y")], None):
        scores = torch.randn(1, guide.vocab_size, device=device)
        batch.step(scores, tokens)
        assert scores[0].isfinite().nonzero().flatten().tolist() == sorted(guide.eos_token_ids)
        assert batch.failed.all() and not batch.overruled.any()


def test_cuda_rows_are_reset_reordered_and_rolled_back(guide, turn, device):
    twins = Twins(guide, [md.required(), md.none(), md.specified("tree")], device, history=2)
    twins.replay([turn[:4], [ord("a")], [turn[0], ord("x")]])
    twins.both("rollback", [2, 1, 1])
    twins.both("reorder", [2, 0, 0])
    twins.step([turn[1], turn[2], -1])
    twins.both("reset", 0, md.specified("get_*"), output=turn[:5])
    twins.both("rollback", [0, 1, 0])
    twins.step([turn[5], turn[2], turn[2]])
    assert not twins.cuda.failed.any()
    twins.cuda.rollback([2, 0, 0])
    assert twins.cuda.failed.tolist() == [True, False, False]


def test_cuda_hands_a_warm_cache_on_but_never_shares_one(guide, device):
    first, second = (guide.batch([md.auto()], device="cuda") for _ in range(2))
    cache = first._cache
    assert second._cache is not cache
    del first
    gc.collect(0)
    assert guide.batch([md.none()], device="cuda")._cache is cache


def test_cuda_forgets_its_masks_and_makes_them_again(guide, turn, device):
    twins = Twins(guide, [md.required()], device)
    twins.replay([turn[:2]])
    assert twins.cuda._cache.entries.any()
    twins.cuda.forget_masks()
    assert not twins.cuda._cache.entries.any() and not twins.cuda._cache.moves.any()
    twins.replay([turn[2:4]])


def test_torch_still_declares_the_private_function_that_gives_its_stream():
    """A build without CUDA lacks the function, but has its declaration."""
    declarations = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text("utf-8")
    assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in declarations


@needs_gpu
def test_cuda_launches_on_torchs_current_stream_of_the_gpu():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert cuda_batch._stream(GPU) == stream.cuda_stream


def test_cuda_names_what_is_wrong_with_a_step(guide, device):
    batch, width = guide.batch([md.auto()] * 2, device="cuda"), guide.vocab_size
    logits = torch.zeros(2, width, device=device)
    for arguments, options, message in [
        ((logits[:1],), {}, "2 rows"),
        ((logits[:, 1:],), {}, "wide"),
        ((logits.double(),), {}, "float64"),
        ((logits.to("meta"),), {}, "logits are on meta"),
        ((logits[:1].expand(2, -1),), {}, "expanded"),
        ((logits, [1]), {}, "`tokens` needs one"),
        ((logits, logits[:, 0]), {}, "int32 or int64"),
        ((logits,), {"rows": [1, 1]}, "at most once"),
        ((logits,), {"out": logits.half()}, "`out`"),
    ]:
        with pytest.raises(md.MaskError, match=message):
            batch.step(*arguments, **options)
    batch.step(logits[:0], rows=torch.zeros(0, dtype=torch.int64, device=device))


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_cuda_never_makes_the_host_wait_for_the_gpu(guide, turn):
    batch = guide.batch([md.required()] * 2, device="cuda")
    logits, tokens = torch.randn(2, guide.vocab_size, device=GPU), torch.tensor([turn[0]] * 2, device=GPU)
    bitmask = torch.full((2, 3), -1, dtype=torch.int32, device=GPU)

    def everything():
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        batch.step(logits, tokens)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        batch.rollback(1)
        batch.reorder([1, 0])
        batch.reset(0, md.specified("tree"))
        batch.step(logits, [-1, -1], rows=[1, 0])
        md.apply_mask(logits, bitmask)

    everything()  # the first use of a kernel loads it
    torch.cuda.synchronize()
    # torch's check does not see our own launches, so the GPU is also kept busy for about a second.
    torch.cuda._sleep(2_000_000_000)
    with no_waiting():
        everything()
    assert not torch.cuda.current_stream().query()
    assert not batch.failed.any()


@needs_gpu
def test_cuda_step_is_captured_once_and_replayed_on_a_gpu_after_any_change(guide, turn):
    twins = Twins(guide, [md.required()] * 2, GPU)
    logits, tokens = twins.scores().to(GPU), torch.zeros(2, dtype=torch.int64, device=GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twins.cuda.step(logits, tokens)

    def replay(*given):
        expected = twins.scores()
        logits.copy_(expected)
        tokens.copy_(torch.tensor(given))
        graph.replay()
        twins.cpu.step(expected, given)
        twins.check(logits, expected)

    for token in turn[:8]:
        replay(token, token)
    twins.both("reset", 0, md.specified("tree"))
    twins.both("reorder", [1, 0])
    twins.both("rollback", [1, 0])
    for ahead, behind in zip(turn[7:], turn, strict=False):
        replay(ahead, behind)
    assert twins.cuda.failed.tolist() == [False, True]


@needs_gpu
def test_cuda_batches_of_one_guide_run_on_a_gpu_in_threads_and_streams_of_their_own(guide, turn):
    done = []

    def decode():
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
            Twins(guide, [md.required()] * 8, GPU).replay([[-1] * lag + turn for lag in range(8)])
        done.append(True)

    threads = [threading.Thread(target=decode) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == len(threads)
