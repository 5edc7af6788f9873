"""Every CUDA path has a trial before its first use, and names the cause where that fails."""

import sys

import pytest
import torch
from support.cuda import device, needs_gpu  # noqa: F401
from support.hosts import TOOLS

import maskdecode as md
from maskdecode.runtime import apply
from maskdecode.runtime.batches import cuda_batch, devices

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("error::maskdecode.MaskdecodeWarning")

GPU = torch.device("cuda", 0)


class Simulated(torch.Tensor):
    is_cpu, is_cuda = False, True


@pytest.fixture(scope="module")
def guide(tiny_tokenizer):
    return md.compile(TOOLS, tiny_tokenizer)


@pytest.fixture
def untried(device, monkeypatch):
    """A device on which nothing has had its trial."""
    for check in (devices._STEPS, apply._KERNEL):
        monkeypatch.setattr(check, "_obstacles", {})
        monkeypatch.setattr(check, "_warned", set())
    monkeypatch.setattr(cuda_batch, "_applier", cuda_batch._applier.__wrapped__)
    if device.type == "cpu":
        monkeypatch.setattr(devices, "TRIAL_STEPS", 4)
        monkeypatch.setattr(apply, "_TRIAL_WIDTHS", (200, 201))
    return device


def applies_a_mask(device):
    logits = torch.ones(3, device=device)
    md.apply_mask(logits if logits.is_cuda else logits.as_subclass(Simulated), torch.tensor([0b101]).int())
    return logits.tolist() == [1, -torch.inf, 1]


def test_cuda_kernels_pass_their_trials_once_and_draw_no_random_numbers(guide, untried, monkeypatch):
    before = torch.get_rng_state()
    for _ in range(2):
        assert devices.mask_device(GPU, guide.engine) == GPU and applies_a_mask(untried)
        assert isinstance(guide.batch([md.auto()], device="cuda"), cuda_batch.CudaBatch)
        for check in (devices._STEPS, apply._KERNEL):
            monkeypatch.setattr(check, "_trial", lambda *_: pytest.fail("a second trial"))
    assert torch.equal(torch.get_rng_state(), before)


def raising(error):
    def fail(*_):
        raise error

    return fail


def uninstall_the_bindings(patch):
    for module in ("maskdecode.runtime.batches.cuda_batch", "maskdecode_kernels.cuda.launch"):
        patch.delitem(sys.modules, module)
    patch.setitem(sys.modules, "cuda.bindings", None)


FAULTS = {
    "extra is not installed": uninstall_the_bindings,
    "OSError: no driver": lambda patch: patch.setattr(cuda_batch, "Launcher", raising(OSError("no driver"))),
    "a wrong mask": lambda patch: patch.setattr(cuda_batch, "Launcher", lambda *_: lambda *_: None),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_cuda_faults_refuse_a_batch_and_give_the_other_paths_one_warning(guide, untried, monkeypatch, cause):
    FAULTS[cause](monkeypatch)
    for _ in range(2):
        with pytest.raises(md.MaskError, match=f'{cause}.*device="cpu"'):
            guide.batch([md.auto()], device="cuda")
    with pytest.warns(md.MaskdecodeWarning, match=f"{cause}.*made on the CPU"):
        assert devices.mask_device(GPU, guide.engine) == "cpu"
    with pytest.warns(md.MaskdecodeWarning, match=f"{cause}.*applied by torch") as caught:
        assert applies_a_mask(untried)
    assert caught.pop(md.MaskdecodeWarning).filename == __file__
    assert devices.mask_device(GPU, guide.engine) == "cpu" and applies_a_mask(untried)


@pytest.mark.parametrize(
    ("target", "broken", "cause"),
    [
        ("torch.cuda.is_current_stream_capturing", lambda: True, "while a graph is captured"),
        (
            "maskdecode.runtime.batches.cuda_batch.Launcher",
            raising(torch.OutOfMemoryError()),
            "no memory left",
        ),
    ],
    ids=["graph", "memory"],
)
def test_cuda_trial_is_put_off_by_an_obstacle_that_passes(untried, target, broken, cause):
    with pytest.MonkeyPatch.context() as patch, pytest.warns(md.MaskdecodeWarning, match=cause):
        patch.setattr(target, broken)
        assert applies_a_mask(untried)
    assert apply._KERNEL.obstacle(untried) is None


@needs_gpu
@pytest.mark.parametrize("device", [GPU], ids=["gpu"])
def test_cuda_apply_mask_can_be_captured_before_its_trial(untried):
    logits, bitmask = torch.ones(3, device=GPU), torch.tensor([0b101], dtype=torch.int32, device=GPU)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(md.MaskdecodeWarning, match="graph"), torch.cuda.graph(graph):
        md.apply_mask(logits, bitmask)
    graph.replay()
    assert logits.tolist() == [1, -torch.inf, 1]


def test_cuda_logits_get_host_masks_for_a_guide_too_large_for_the_device(guide, untried):
    wide = {"name": "f", "parameters": {"properties": {f"k{key}": {"type": "null"} for key in range(8_000)}}}
    with pytest.warns(md.MaskdecodeWarning, match="too many keys"):
        assert devices.mask_device(GPU, md.compile([wide], guide.tokenizer).engine) == "cpu"
    assert devices.mask_device(GPU, guide.engine) == GPU


def test_a_cuda_batch_is_refused_where_torch_has_no_device(guide, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(md.MaskError, match="torch finds no GPU"):
        guide.batch([md.auto()], device="cuda")
