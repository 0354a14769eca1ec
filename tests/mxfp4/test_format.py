"""`MXFP4.dequantize` and `MXFP4.quantize`."""

import math

import pytest
import torch
from contract.harness import DEVICE, randn

from swiglu import MXFP4, mxfp4

from .harness import MAGNITUDES, assert_identical, by_table, random_weight


def every_byte_and_scale():
    """[1, 256, 512], with a row for each scale."""
    scales = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    return MXFP4(scales.view(16, 16).expand(1, 256, 16, 16), scales[:, None].expand(1, 256, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_every_code_and_scale_is_decoded_exactly(dtype):
    w = every_byte_and_scale()
    got, want = w.dequantize(dtype), by_table(w)
    assert got.dtype == dtype and got.shape == w.shape == (1, 256, 512)
    assert_identical(got, want)
    assert got[:, 255].isnan().all() and torch.equal(got[:, :255].signbit(), want[:, :255].signbit())


def test_transformers_decodes_the_same():
    """It reads the NaN scale as 2¹²⁸, so that one is left out. Its result is transposed, as gpt-oss multiplies."""
    convert = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    w = MXFP4(*(t[:, :255].contiguous().cpu() for t in every_byte_and_scale()))
    for dtype in (torch.bfloat16, torch.float32):
        assert_identical(w.dequantize(dtype), convert(*w, dtype=dtype).mT.cpu())


def test_a_weight_that_fits_the_format_survives_a_round_trip():
    w = by_table(every_byte_and_scale())[:, : mxfp4.LARGEST_SCALE + 1]
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        assert_identical(MXFP4.quantize(w.to(dtype)).dequantize(torch.float64), w)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_weight_gets_the_nearest_code_at_the_least_scale_that_holds_its_block(dtype):
    w = randn(64, 256, dtype=dtype) * torch.logspace(-3, 3, 64, device=DEVICE, dtype=dtype)[:, None]
    w4 = MXFP4.quantize(w)
    scales = (2.0 ** (w4.scales.cpu().double()[..., None] - 127)).to(DEVICE)  # A GPU's power is not exact.
    given, got = (t.view(64, 8, 32) / scales for t in (w.double(), by_table(w4)))
    amax, magnitudes = given.abs().amax(-1), torch.tensor(MAGNITUDES, device=DEVICE)
    assert ((amax >= 3.5) & (amax < 7)).all()
    assert_identical((got - given).abs(), (given.abs()[..., None] - magnitudes).abs().amin(-1))


def test_ties_go_to_the_even_code():
    w = torch.zeros(1, 32)
    w[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5])
    assert MXFP4.quantize(w).dequantize()[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, -4]


def test_only_a_block_that_is_not_finite_becomes_nan():
    w = torch.zeros(5, 64)
    w[:, 3] = torch.tensor([math.nan, math.inf, -math.inf, torch.finfo().max, 1e-45])
    got = MXFP4.quantize(w).dequantize()
    assert got[:3, :32].isnan().all() and got[3:].isfinite().all() and not got[:, 32:].any()


@pytest.mark.parametrize("chunk", [32, 200, 1000])
def test_any_strides_and_chunks_give_the_same_bytes(monkeypatch, chunk):
    w = randn(3, 64, 7).mT.requires_grad_()
    before, want = w.detach().clone(), MXFP4.quantize(w.contiguous())
    monkeypatch.setattr(mxfp4, "CHUNK", chunk)
    got = MXFP4.quantize(w)
    assert all(map(torch.equal, got, want)) and all(t.is_contiguous() for t in got) and torch.equal(w, before)


def test_quantising_leaves_its_input_alone():
    for dtype in (torch.float32, torch.float64):
        before = (w := randn(2, 32, dtype=dtype)).clone()
        MXFP4.quantize(w)
        assert torch.equal(w, before)


@pytest.mark.parametrize(("shape", "device"), [((0, 32), DEVICE), ((3, 0), DEVICE), ((2, 3, 64), "meta")])
def test_empty_and_meta_weights(shape, device):
    w4 = MXFP4.quantize(torch.empty(shape, device=device))
    assert w4.shape == w4.dequantize().shape == shape and w4.device.type == device


def test_bad_arguments():
    w = random_weight(4, 64)
    for function, error, message in [
        (lambda: MXFP4.quantize(torch.zeros(4, 48)), ValueError, r"\(4, 48\).*multiple of 32"),
        (lambda: MXFP4.quantize(torch.zeros(64)), ValueError, r"expected \[..., out, in\]"),
        (lambda: MXFP4.quantize(w.scales), TypeError, "floating-point tensor, but is torch.uint8"),
        (lambda: MXFP4.quantize(w), TypeError, "but is MXFP4"),
        (lambda: w.dequantize(torch.int8), TypeError, "floating-point dtype"),
        (lambda: w.to(torch.bfloat16), TypeError, "call dequantize"),
        (lambda: MXFP4(w.blocks, w.scales[:1]).dequantize(), ValueError, r"w.scales has shape \(1, 2\)"),
    ]:
        with pytest.raises(error, match=message):
            function()
