"""`apply_mask` against torch's own way of doing it."""

import numpy as np
import pytest
import torch

import maskdecode as md
from maskdecode.runtime.apply import unpack

LAYOUTS = {
    "contiguous": lambda rows, width, dtype: torch.ones(rows, width, dtype=dtype),
    "last of three": lambda rows, width, dtype: torch.ones(rows, 3, width, dtype=dtype)[:, -1],
    "offset": lambda rows, width, dtype: torch.ones(rows, width + 3, dtype=dtype)[:, 1:-2],
    "every other": lambda rows, width, dtype: torch.ones(rows, 2 * width, dtype=dtype)[:, ::2],
    "transposed": lambda rows, width, dtype: torch.ones(width, rows, dtype=dtype).T,
}


def random_masks(rows, words):
    """With words that are empty and full among them, which take shortcuts."""
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, words)).astype(np.int32)
    masks[:, 1::4], masks[:, 2::4] = 0, -1
    return masks


def legal_of(masks, width):
    bits = np.unpackbits(np.ascontiguousarray(masks).view(np.uint8), axis=-1, count=width, bitorder="little")
    return torch.from_numpy(bits.astype(bool))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 31, 32, 33, 333])
def test_it_bans_what_the_mask_lacks_and_touches_nothing_else(dtype, layout, width):
    logits, masks = LAYOUTS[layout](3, width, dtype), random_masks(3, -(-width // 32))
    logits.copy_(torch.randn(3, width, generator=torch.Generator().manual_seed(0)))
    expected = logits.masked_fill(~legal_of(masks, width), -torch.inf)
    md.apply_mask(logits, torch.from_numpy(masks))
    assert torch.equal(logits, expected)
    whole = logits if logits._base is None else logits._base
    logits.fill_(1)
    assert (whole == 1).all()


@pytest.mark.parametrize(
    "masks", [random_masks(1, 4)[0], random_masks(1, 4), random_masks(2, 8)[:, ::2], random_masks(2, 2)]
)
def test_a_mask_may_be_shared_strided_or_short(masks):
    logits = np.ones((2, 100), np.float32)
    md.apply_mask(logits, masks)
    assert torch.equal(torch.from_numpy(logits == 1), legal_of(masks, 100).expand(2, -1))


def test_one_row_of_logits_needs_no_batch():
    logits = torch.tensor([0.5, torch.nan, torch.inf, 2])
    md.apply_mask(logits, np.array([0b1100], np.int32))
    assert logits.tolist() == [-torch.inf, -torch.inf, torch.inf, 2]


@pytest.mark.parametrize("width", [50, 64, 100])
def test_other_devices_unpack_the_same_bits(width):
    masks = random_masks(3, 2)
    assert torch.equal(unpack(torch.from_numpy(masks), width), legal_of(masks, width))


ROW = np.zeros((1, 2), np.int32)


@pytest.mark.parametrize(
    ("logits", "masks", "message"),
    [
        (torch.ones(1, 64, dtype=torch.float64), ROW, "not float64"),
        ([[1.0] * 64], ROW, "not list"),
        (torch.ones(1, 1, 64), ROW, r"not \(1, 1, 64\)"),
        (torch.ones(1, 64), ROW.astype(np.int64), "int32 tensor or array, not int64"),
        (torch.ones(1, 64), [[0, 0]], "not list"),
        (torch.ones(1, 32), ROW, r"shape \(1, 1\), not \(1, 2\)"),
        (torch.ones(3, 64), ROW.repeat(2, 0), r"shape \(3, 2\), not \(2, 2\)"),
        (torch.ones(1, 64).expand(2, -1), ROW, "share memory"),
        (np.ones((1, 64), np.float32)[:, ::-1], ROW, "reversed"),
        (np.frombuffer(bytes(256), np.float32), ROW, "read-only"),
    ],
)
def test_wrong_buffers_are_refused(logits, masks, message):
    with pytest.raises(md.MaskError, match=message):
        md.apply_mask(logits, masks)
