"""Values from every kernel and tile. Only a GPU runs the inline PTX, so there each of them meets every scale."""

import pytest
import torch
from contract.harness import DEVICE, launches

import swiglu
from swiglu import MXFP4, mxfp4
from swiglu.kernels import plans
from swiglu.ops.linear import Linear, Operands, Options

from .harness import (
    ON_GPU,
    Call,
    assert_identical,
    backends,
    by_table,
    formats,
    from_codes,
    needs_triton,
)

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from swiglu.kernels.triton import launch  # noqa: E402
from swiglu.kernels.triton.gemm import tiles  # noqa: E402
from swiglu.kernels.triton.gemm.mxfp4 import decode  # noqa: E402

pytestmark = needs_triton
SCALES = torch.arange(256) if ON_GPU else torch.tensor([0, 1, 127, 254, 255])
TILES = (*tiles.QUANTIZED_GEMV, *tiles.QUANTIZED)


def name_of(tile):
    return f"{tile.m}x{tile.n}x{tile.k}-{tile.warps}"


@pytest.fixture
def tile(request, monkeypatch):
    """Every GEMM takes this tile if there is a number of tokens at which it could."""
    choices = tiles.quantized

    def only(tokens, transposed):
        return [request.param] if request.param in choices(request.param.m, transposed) else choices(tokens, transposed)

    monkeypatch.setattr(tiles, "quantized", only)
    plans.clear()
    yield request.param
    plans.clear()


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)


def kernels(started):
    """The operands' record of each launch that was given a weight's scales."""
    has_scales = (t for _, t in started if any(n.endswith("_scale") and v is not None for n, v in t._asdict().items()))
    return {type(t).__name__ for t in has_scales}


@triton.jit
def decode_all(blocks_ptr, scales_ptr, out_ptr):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    codes = tl.load(blocks_ptr + rows * 256 + tl.arange(0, 256))
    tl.store(
        out_ptr + rows * 512 + tl.arange(0, 512), decode(codes, tl.load(scales_ptr + rows * 16 + tl.arange(0, 16)))
    )


def test_every_byte_and_scale_is_decoded_exactly():
    """Each byte also takes each of the four places in a register."""
    blocks = (torch.arange(256) + torch.arange(4)[:, None, None]).expand(4, 256, 256).reshape(1024, 16, 16)
    scales = (torch.arange(1024)[:, None] + 16 * torch.arange(16)).to(torch.uint8)
    w, out = MXFP4(blocks.to(torch.uint8), scales).to(DEVICE), ones(1024, 512)
    if launch.INTERPRETED:
        launch.interpreter.correct()
    decode_all[(32,)](w.blocks, w.scales, out)
    assert_identical(out, want := by_table(w))
    assert torch.equal(out.signbit() | out.isnan(), want.signbit() | want.isnan())


def one_code_in_each_row(columns):
    """A weight with a row for each code and scale, in which all else is zero, and the value that each row holds."""
    rows = torch.arange(16 * len(SCALES))
    codes, scales = torch.zeros(len(rows), columns, dtype=torch.int64), torch.full((len(rows), columns // 32), 127)
    at = (rows * 37 + rows // 16) % columns
    codes[rows, at], scales[rows, at // 32] = rows % 16, SCALES[rows // 16]
    w = from_codes(codes.view(len(rows), -1, 32), scales)
    return w, by_table(w).sum(1)


@pytest.mark.parametrize("tile", TILES, ids=name_of, indirect=True)
def test_a_gemm_returns_every_code_and_scale_exactly(tile):
    w, want = one_code_in_each_row(1120 if ON_GPU else 160)
    got = Linear.call(Operands(ones(3, w.shape[1]), *mxfp4.as_operands("w", w)), Options("triton"))
    assert_identical(got, want.expand(3, -1))


@pytest.mark.parametrize("tile", tiles.QUANTIZED[:-1], ids=name_of, indirect=True)
def test_dgrad_returns_every_code_and_scale_exactly(tile):
    """Each column of blocks has one block that is not zero."""
    columns, rows = torch.arange(len(SCALES)), 200
    codes, scales = torch.zeros(rows, len(SCALES), 32, dtype=torch.int64), torch.full((rows, len(SCALES)), 127)
    at = columns * 37 % rows
    codes[at, columns], scales[at, columns] = (torch.arange(32) * 17 // 16 + columns[:, None]) % 16, SCALES
    w4 = from_codes(codes, scales)
    w, scales = mxfp4.as_operands("w", w4)
    assert_identical(
        Linear.call(Operands(ones(3, rows), w.T, scales.T), Options("triton")), by_table(w4).sum(0).expand(3, -1)
    )


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "DecodeExperts"), (3, "GroupedLinear"), (40, "GroupedLinear")])
def test_experts_return_every_code_and_scale_exactly(tokens, kernel):
    """The gate-up weight is zero and its bias is one, so y is all ones."""
    width = 352 if ON_GPU else 32
    w_down, want = one_code_in_each_row(width)
    w, index = MXFP4.quantize(0 * ones(1, 2 * width, 32)), torch.zeros(tokens, 1, dtype=torch.int64, device=DEVICE)
    arguments = ones(tokens, 32), index, ones(tokens, 1), w, MXFP4(*(t[None] for t in w_down)), ones(1, 2 * width)
    with launches() as started:
        got = swiglu.experts(*arguments, layout="gate_up", activation="relu", backend="triton")
    assert kernel in kernels(started)
    assert_identical(got, want.expand(tokens, -1))


DENSE = [  # Each tile meets another layout or set of adapters.
    ("mlp", None, ()),
    ("mlp", "interleaved", ("gate_up", "down")),
    ("recompute", "up_gate", ()),
    ("mlp", None, ("up",)),
    ("mlp", None, ("gate", "up", "down")),
    ("gate_up", "gate_up", ()),
    ("recompute", "gate_up", ("down",)),
    ("mlp", "interleaved", ()),
]


@pytest.mark.parametrize(("tile", "case"), list(zip(TILES, DENSE, strict=True)), indirect=["tile"], ids=str)
@formats
def test_the_dense_functions(tile, case, format):
    kind, layout, adapted = case
    with launches() as started:
        Call(kind, layout, (tile.m + 3,), adapted=adapted, format=format).verify("triton")
    assert kernels(started) == {"GateUp", "Linear"}


@pytest.mark.skipif(not launch.is_hopper(torch.device(DEVICE)), reason="only Hopper has room for it")
@formats
def test_the_tall_tile(format, monkeypatch):
    """With no SMs to fill, both GEMMs take it."""
    choose = tiles.dense_quantized
    monkeypatch.setattr(tiles, "dense_quantized", lambda *sizes, wide: choose(*sizes[:-1], 0, wide))
    with launches() as started:
        Call("mlp", "interleaved", (515,), adapted=("gate_up", "down"), format=format).verify(
            "triton", gradients=ON_GPU
        )
    assert sum(tiles.QUANTIZED_TALL.m in launcher.constants for launcher, _ in started) >= 2


@pytest.mark.parametrize(
    ("tokens", "layout", "adapted", "bias"),
    [
        (3, "interleaved", ("gate_up", "down"), True),
        (8, "up_gate", (), False),
        (20, "gate_up", ("down",), True),
        (700 if ON_GPU else 70, "interleaved", ("gate_up",), True),
    ],
    ids=str,
)
@formats
def test_sorted_experts(tokens, layout, adapted, bias, format):
    with launches() as started:
        Call("experts", layout, (tokens,), adapted=adapted, experts=2, bias=bias, format=format).verify("triton")
    assert kernels(started) == {"GroupedGateUp", "GroupedLinear", "GroupedDownBackward"}


@pytest.mark.parametrize(
    ("tokens", "k", "layout", "bias"),
    [(1, 3, "interleaved", True), (2, 1, "up_gate", False), (1, 9, "gate_up", True)],
    ids=str,
)
@formats
def test_experts_for_a_few_tokens(tokens, k, layout, bias, format):
    with launches() as started:
        call = Call("experts", layout, (tokens,), experts=8, k=k, bias=bias, format=format)
        call.verify("triton", gradients=False)
    assert kernels(started) == {"DecodeExperts"}


def moved(t, how):
    """The same bytes, where all around them is the NaN scale."""
    if how == "by columns":
        return t.transpose(0, 1).contiguous().transpose(0, 1)
    storage = t.new_full((3 * t.numel() + 8,), 255)[1:]
    if how == "off by a byte":
        return storage[: t.numel()].view(t.shape).copy_(t)
    return storage[: 2 * t.numel()].view(2 * len(t), *t.shape[1:])[::2].copy_(t)


@backends
@pytest.mark.parametrize("how", ["off by a byte", "every other row", "by columns"])
def test_any_strides_and_alignment(backend, how):
    call = Call("mlp", None, (2, 3))
    call.weights |= {name: MXFP4(*(moved(t, how) for t in call.weights[name])) for name in ("up", "down")}
    call.inputs[0] = call.inputs[0].permute(2, 1, 0).contiguous().permute(2, 1, 0)
    call.verify(backend)


def test_a_nan_scale_spoils_only_the_tokens_of_its_expert():
    call = Call("experts", leading=(6,))
    call.index[:], call.weights["gate_up"].scales[1, 5, 0] = torch.arange(6)[:, None] % 3, 255
    out = call(*call.inputs, backend="triton")
    assert torch.equal(out.isnan(), (call.index[:, :1] == 1).expand_as(out))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64, 600])
@formats
def test_no_copy_of_a_stack_is_made(tokens, format):
    call = Call("experts", leading=(tokens,), experts=64, bias=False, hidden=1024, width=1024, out=1024, format=format)
    x, routing = (t.requires_grad_() for t in call.inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(x, routing).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 64 * 1024 * 1024 // 2


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    """The stack holds more than 2³¹ bytes, of which only the last expert's are written and read."""
    call, experts = Call("experts", leading=(1,), experts=1, k=1, bias=False, hidden=2048, width=2048, out=2048), 520

    def step():
        x = call.inputs[0].clone().requires_grad_()
        return [call(*call.inputs), *torch.autograd.grad(call(x, call.inputs[1]).sum(), x)]

    want = step()
    for name, w in call.weights.items():
        call.weights[name] = MXFP4(*(t.new_empty(experts, *t.shape[1:]) for t in w))
        call.weights[name].blocks[-1], call.weights[name].scales[-1] = w
    call.index += experts - 1
    torch.testing.assert_close(step(), want, rtol=0, atol=0)


@backends
@formats
def test_the_down_projection_may_have_one_row(backend, format):
    Call("mlp", out=1, bias=False, format=format).verify(backend)
