"""`flex.swiglu` and `flex.gate_up`, which share their output options."""

import contextlib
import itertools
import math

import pytest
import torch
from contract.harness import ACTIVATIONS, SILU, every_pair, exact, launches, unpack
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from swiglu import flex
from swiglu.flex import FlexTensor
from swiglu.kernels import costs, plans
from swiglu.kernels.triton.gemm import tiles
from swiglu.ops import gemm

from .harness import (
    DEVICE,
    E4M3,
    E5M2,
    assert_quantised,
    backends,
    bits,
    layouts,
    narrow_dtypes,
    randn,
    tensor,
    wrapped_sum,
)

# Hopper's FP8 tensor cores keep about 14 bits of their running sum.
GEMM_ERROR = 2**-8 if DEVICE == "cuda" else 2**-16
UNFUSED_ERROR = 2**-5  # The default may leave the GEMM to cuBLAS, which rounds gate and up to bfloat16.


class Call:
    """One of the two functions with its inputs, and the y that they stand for."""

    def __init__(self, kind, tokens=(5,), width=48, hidden=64, layout="gate_up", per_row=False, bias=False, dtype=E4M3):
        self.layout, self.function = layout, getattr(flex, kind)
        self.error = GEMM_ERROR if kind == "gate_up" else 2**-18
        x = flex.quantize(randn(*tokens, hidden if kind == "gate_up" else 2 * width), dtype, per_row=per_row)
        self.inputs = [x]
        if kind == "gate_up":
            self.inputs += [flex.quantize(randn(2 * width, hidden, scale=hidden**-0.5), dtype, per_row=per_row)]
            self.inputs += [randn(2 * width)] if bias else []

    def __call__(self, **options):
        return self.function(*self.inputs, layout=self.layout, **options)

    def y(self, activation=SILU):
        x, *rest = (t.dequantize(torch.float64) if isinstance(t, FlexTensor) else t.double() for t in self.inputs)
        return exact(*unpack(torch.nn.functional.linear(x, *rest) if rest else x, self.layout), activation)


# The elementwise kernel, the decode kernel and the TMA kernel.
kinds = pytest.mark.parametrize(("kind", "tokens"), [("swiglu", 5), ("gate_up", 5), ("gate_up", 140)])


@backends
def test_known_answers(backend):
    x = tensor([1, 10, -10, 2, -10, 10])
    output, actual, checksum = flex.swiglu(x, layout="gate_up", activation="gpt_oss", backend=backend)
    assert output.scale.item() == actual.item() == pytest.approx(0.09374937)
    assert output.data.float().tolist() == [28, -448, 0]  # 2.5373873 / 0.09374937 = 27.07, between 26 and 28
    assert checksum is None


@backends
@kinds
@layouts
@pytest.mark.parametrize(("per_row", "dtype"), [(False, E4M3), (True, E4M3), (True, E5M2)], ids=str)
def test_layouts_and_scales(backend, kind, tokens, layout, per_row, dtype):
    call = Call(kind, (tokens,), 144, 272, layout, per_row, bias=per_row, dtype=dtype)
    result = call(expected_scale=(scale := tensor(0.05)), checksum=True, backend=backend)
    assert_quantised(result, call.y(), call.error)
    assert result.output.scale is scale
    assert result.checksum.item() == wrapped_sum(result.output.data)


@backends
@kinds
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations_clamp_the_real_values(backend, kind, tokens, activation):
    call = Call(kind, (tokens,))
    call.inputs[0] = FlexTensor(call.inputs[0].data, 4 * call.inputs[0].scale)
    result = call(activation=activation, expected_scale=0.5, checksum=True, backend=backend)
    assert_quantised(result, call.y(activation), 4 * call.error)
    assert result.checksum.item() == wrapped_sum(result.output.data)


EVERY_TILE = [*tiles.GATE_UP_FP8, *(tile._replace(k=2 * tile.k) for tile in (*tiles.DECODE, tiles.POINTERS))]


@pytest.mark.parametrize("tile", EVERY_TILE, ids=lambda tile: tile.name)
def test_both_roundings_agree_in_every_tile(tile):
    """A checksum makes the kernels round in integer arithmetic, and not with the GPU's instruction."""
    tokens, layout = tile.m if tile.loader == "decode" else 130, "interleaved" if tile.m == 64 else "gate_up"
    call, n_tokens = Call("gate_up", (tokens,), 144, 272, layout), tensor(tokens, torch.int32)
    options = {"expected_scale": 0.01, "n_tokens": n_tokens if tile.loader == "pointers" else None, "backend": "triton"}
    with costs.forced(tile), launches() as started:
        result, in_integers = call(**options), call(checksum=True, **options)
    assert_quantised(result, call.y(), call.error)
    assert torch.equal(bits(result.output.data), bits(in_integers.output.data))
    for (launcher, _), hardware in zip(started, (True, False), strict=True):
        given = dict(zip(launcher.kernel.arg_names, launcher.constants, strict=True))
        assert (given["LOADER"], given["BM"], 2 * given["BN"], given["BK"]) == tile[:4]
        assert given["HARDWARE"] == hardware


@pytest.mark.parametrize("tile", tiles.GATE_UP_FP8, ids=lambda tile: tile.name)
def test_accumulator_promotion_in_every_tile(tile):
    call = Call("gate_up", (130,), 80, 4096 + 272, per_row=True)
    with costs.forced(tile):
        assert_quantised(call(expected_scale=0.05, backend="triton"), call.y(), min(call.error, 2**-9))


@layouts
@pytest.mark.parametrize("tokens", [130, 300])
@pytest.mark.parametrize("per_row", [(False, False), (True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("expected_scale", [None, 0.05])
def test_the_unfused_route_that_the_default_may_take(layout, tokens, per_row, expected_scale):
    calls = [Call("gate_up", (2, tokens // 2), 144, 272, layout, each, bias=True) for each in per_row]
    call = calls[0]
    call.inputs[1] = calls[1].inputs[1]
    x, scale = call.inputs[0]
    call.inputs[0] = FlexTensor(
        x, torch.cat([scale.new_ones(1), scale.flatten()])[1:].view_as(scale)
    )  # It is misaligned.
    with costs.forced(costs.ONE_GEMM), launches() as started:
        result = call(expected_scale=expected_scale, checksum=True)
    assert all(launcher.kernel.__name__ == "swiglu_quantize" for launcher, _ in started)
    assert_quantised(result, call.y(), UNFUSED_ERROR if DEVICE == "cuda" else 2**-7)
    assert result.checksum.item() == wrapped_sum(result.output.data)


@backends
@kinds
@pytest.mark.parametrize("watched", [False, True])
def test_writing_to_out_is_noticed_by_an_op_that_saved_it(backend, kind, tokens, watched):
    out, weight = randn(tokens, 48), randn(tokens, 48).requires_grad_()
    loss = (out * weight).sum()
    with FlopCounterMode(display=False) if watched else contextlib.nullcontext():
        Call(kind, (tokens,))(out_dtype=torch.bfloat16, out=out, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@backends
@layouts
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, E4M3], ids=str)
@pytest.mark.parametrize("width", [1, 77, 3420])
def test_plain_strided_inputs(backend, layout, dtype, width):
    x = randn(3, 2, 2 * width + 3, dtype=dtype)[..., 1:-2].transpose(0, 1)
    assert_quantised(flex.swiglu(x, layout=layout, backend=backend), exact(*unpack(x.double(), layout), SILU))


@backends
@pytest.mark.parametrize(("tokens", "width", "hidden"), [((), 3, 5), ((2, 40), 77, 35), ((70,), 136, 64)], ids=str)
def test_gemms_that_tma_refuses(backend, tokens, width, hidden):
    call = Call("gate_up", tokens, width, hidden, per_row=True, bias=True)
    assert_quantised(call(expected_scale=0.05, backend=backend), call.y(), call.error if backend else UNFUSED_ERROR)


@backends
@kinds
@narrow_dtypes
def test_without_an_expected_scale_nothing_is_clipped(backend, kind, tokens, dtype):
    call = Call(kind, (tokens,))
    result = call(out_dtype=dtype, saturate=False, backend=backend)
    assert_quantised(result, call.y(), call.error + (2**-8 if kind == "gate_up" else 0))  # y passes through bfloat16
    assert result.output.scale.item() == result.actual_scale.item()
    assert result.output.data.float().abs().max() == torch.finfo(dtype).max


@backends
@kinds
def test_a_small_expected_scale_clips_and_says_so(backend, kind, tokens):
    call = Call(kind, (tokens,))
    result = call(expected_scale=1e-3, backend=backend)
    assert_quantised(result, call.y(), call.error)
    assert result.actual_scale > result.output.scale
    unsaturated = call(expected_scale=1e-3, saturate=False, backend=backend).output.data.float()
    assert unsaturated[call.y().abs() > 0.47].isnan().all()
    assert not unsaturated[call.y().abs() < 0.46].isnan().any()


@backends
@kinds
def test_a_bfloat16_output_is_unscaled(backend, kind, tokens):
    call = Call(kind, (tokens,))
    result = call(out_dtype=torch.bfloat16, backend=backend)
    assert result.output.scale == 1
    torch.testing.assert_close(result.output.data.double(), call.y(), rtol=2**-8 + call.error, atol=4 * call.error)


@backends
@kinds
@pytest.mark.parametrize("expected_scale", [None, 0.05])
def test_one_nan_shows_and_spoils_nothing_else(backend, kind, tokens, expected_scale):
    call = Call(kind, (tokens,))
    data = call.inputs[0].data.view(torch.uint8)
    data[1] = 0
    clean = call(expected_scale=expected_scale, backend=backend)
    data[1, 0] = 0x7F
    output, actual, _ = call(expected_scale=expected_scale, backend=backend)
    assert actual == math.inf
    assert output.scale == clean.output.scale
    assert torch.equal(output.data.float().isnan(), call.y().isnan())
    assert torch.equal(output.data.float().nan_to_num(0), clean.output.data.float())


@backends
@kinds
@pytest.mark.parametrize("live", [-1, 0, 3, 1000])
@pytest.mark.parametrize("expected_scale", [None, 0.05])
def test_only_live_rows_are_read_counted_and_written(backend, kind, tokens, live, expected_scale):
    call = Call(kind, (tokens,), per_row=True, bias=True)
    count, y = min(max(live, 0), tokens), call.y()
    call.inputs[0].data.view(torch.uint8)[count:], call.inputs[0].scale[count:] = 0x7F, math.nan
    options = {"n_tokens": tensor(live, torch.int32), "expected_scale": expected_scale, "backend": backend}
    fresh = call(checksum=True, **options)
    buffer = torch.full((tokens, 64), 0x55, dtype=torch.uint8, device=DEVICE)
    given = call(out=(out := buffer[:, 16:].view(E4M3)), **options)

    data, scale = fresh.output
    if count:
        assert_quantised(fresh._replace(output=(data[:count], scale)), y[:count], call.error + 2**-8)
    else:
        assert fresh.actual_scale.item() == pytest.approx(1e-30, rel=1e-6, abs=0)
    assert fresh.checksum.item() == wrapped_sum(data[:count])
    assert not bits(data[count:]).any()
    assert given.output.data is out
    assert torch.equal(bits(out[:count]), bits(data[:count]))
    assert (buffer[count:] == 0x55).all() and (buffer[:, :16] == 0x55).all()


@backends
@pytest.mark.parametrize("kind", ["swiglu", "gate_up"])
def test_an_output_with_unmergeable_dimensions(backend, kind):
    call = Call(kind, (2, 3))
    out = torch.empty(3, 2, 48, dtype=E4M3, device=DEVICE).transpose(0, 1)
    assert_quantised(call(expected_scale=0.05, out=out, backend=backend), call.y(), call.error)


@backends
@pytest.mark.parametrize("dtype", [E4M3, torch.float16], ids=str)
def test_an_output_whose_rows_end_between_aligned_addresses(backend, dtype):
    call, buffer = Call("gate_up", (140,), 203, per_row=True, bias=True), tensor(7.0).repeat(140, 224).to(dtype)
    result = call(expected_scale=0.05, out_dtype=dtype, out=buffer[:, :203], backend=backend)
    assert_quantised(result, call.y(), call.error if backend else UNFUSED_ERROR)
    assert (buffer[:, 203:].float() == 7).all()


@backends
@pytest.mark.parametrize("kind", ["swiglu", "gate_up"])
def test_no_tokens(backend, kind):
    output, actual, checksum = Call(kind, (0,))(checksum=True, backend=backend)
    assert (output.data.shape, checksum.item(), actual.item()) == ((0, 48), 0, pytest.approx(1e-30, rel=1e-6, abs=0))


@backends
def test_the_checksum_wraps_and_does_not_depend_on_the_grid(backend, monkeypatch):
    monkeypatch.setattr("swiglu.kernels.triton.quantize.sm_count", lambda device: 1)
    monkeypatch.setattr("swiglu.kernels.triton.quantize.PROGRAMS_PER_SM", 4)
    plans.clear()
    x = randn(13, 2 * 8192)
    result = flex.swiglu(x, layout="gate_up", out_dtype=torch.float16, checksum=True, backend=backend)
    assert_quantised(result, exact(*unpack(x.double(), "gate_up"), SILU))
    assert bits(result.output.data).sum() > 2**31
    assert result.checksum.item() == wrapped_sum(result.output.data)


@pytest.mark.xdist_group("large")
def test_offsets_beyond_32_bits():
    x = randn(3, 64, dtype=E4M3)
    far = torch.empty(2**32 + 128, dtype=E4M3, device=DEVICE).as_strided(x.shape, (2**31 + 16, 1)).copy_(x)
    w = randn(32, 64, dtype=E4M3)
    for function in (flex.swiglu, lambda x, **options: flex.gate_up(x, w, **options)):
        got, want = (function(t, layout="gate_up", backend="triton").output.data for t in (far, x))
        assert torch.equal(bits(got), bits(want))


@every_pair(
    backends, pytest.mark.parametrize("kind", ["swiglu", "gate_up"]), pytest.mark.parametrize("measured", [False, True])
)
def test_compiled_whole_for_every_token_count(backend, kind, measured):
    def function(inputs, n_tokens, scale):
        options = {"n_tokens": n_tokens, "expected_scale": scale, "checksum": True, "backend": backend}
        return getattr(flex, kind)(*inputs, layout="gate_up", **options)

    torch.compiler.reset()
    compiler = "inductor" if backend == "triton" and DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        args = Call(kind, (tokens,), per_row=True).inputs, tensor(4, torch.int64), None if measured else tensor(0.05)
        with torch.compiler.set_stance(stance):
            got, want = compiled(*args), function(*args)
        assert torch.equal(bits(got.output.data), bits(want.output.data))
        assert (got.output.scale, *got[1:]) == (want.output.scale, *want[1:])


@pytest.mark.gpu
@kinds
@pytest.mark.parametrize("measured", [False, True])
def test_cuda_graphs_follow_the_scale_and_the_row_count(kind, tokens, measured):
    call, scale, n_tokens = Call(kind, (tokens,)), tensor(0.001), tensor(tokens, torch.int32)
    options = {"expected_scale": None if measured else scale, "n_tokens": n_tokens, "checksum": True}
    call(**options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = call(**options)
    graph.replay()
    scale.fill_(0.05), n_tokens.fill_(2)
    graph.replay()
    want = call(**options)
    assert torch.equal(bits(got.output.data), bits(want.output.data))
    assert (got.output.scale, *got[1:]) == (want.output.scale, *want[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", None])
@pytest.mark.parametrize(("tokens", "mean", "k"), list(itertools.product([16, 1024], [0.0, 1.0, 4.0], [4096, 14336])))
def test_accumulating_over_a_long_k_costs_less_than_quantising(tokens, mean, k, backend):
    """With a mean, every term has the same sign more often than not, which is the worst case for a truncated sum."""
    x, w = randn(tokens, k, dtype=torch.float32) + mean, (randn(2048, k, dtype=torch.float32) + mean) / k
    xq, wq = flex.quantize(x, per_row=True), flex.quantize(w, per_row=True)

    def y(x, w):
        return exact(*unpack(x.double() @ w.double().T, "gate_up"), SILU)

    of_stored, true = y(xq.dequantize(), wq.dequantize()), y(x, w)
    options = {"out_dtype": torch.float16, "expected_scale": true.abs().max().item() / 1e4, "backend": backend}
    got = flex.gate_up(xq, wq, layout="gate_up", **options)
    accumulation = (got.output.dequantize() - of_stored).norm()
    quantisation = (flex.quantize(of_stored.float()).dequantize() - true).norm()
    print(f"{backend}, {k=}, {tokens=}, {mean=}: {accumulation / true.norm():.2%}, {quantisation / true.norm():.2%}")
    assert accumulation < min(quantisation, 0.01 * true.norm())


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(RuntimeError, match=r"NVIDIA A100 has no FP8.*8\.9"):
        gemm.require_fp8(torch.device("cuda"), None)


def test_another_makers_gpu_never_reaches_cublas(monkeypatch):
    with FakeTensorMode():
        x, w = (torch.empty(shape, dtype=E4M3, device="cuda") for shape in ((4, 64), (32, 64)))
    monkeypatch.setattr(gemm, "addressable", lambda matrix: True)
    assert gemm.ScaledLinear(x, w, None).in_cublas
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    assert not gemm.ScaledLinear(x, w, None).in_cublas


@pytest.mark.parametrize("kind", ["swiglu", "gate_up"])
def test_bad_options(kind):
    call = Call(kind)
    for options, error, words in [
        ({"out_dtype": torch.int8}, TypeError, "must be one of"),
        ({"expected_scale": 0}, ValueError, "positive"),
        ({"expected_scale": tensor(1.0).half()}, TypeError, "torch.float16, but must be torch.float32"),
        ({"expected_scale": tensor([1.0, 2.0])}, ValueError, "expected a scalar"),
        ({"expected_scale": tensor(1.0).to("meta")}, ValueError, "on meta"),
        ({"n_tokens": 3}, TypeError, "n_tokens must be a torch.Tensor"),
        ({"n_tokens": tensor([1, 2], torch.int32)}, ValueError, r"n_tokens has shape \(2,\): expected a scalar"),
        ({"out": randn(5, 48)}, TypeError, "bfloat16.*e4m3fn"),
        ({"out": randn(5, 47, dtype=E4M3)}, ValueError, r"\(5, 47\): expected \[5, 48\]"),
        ({"out": randn(1, 48, dtype=E4M3).expand(5, 48)}, ValueError, "share memory"),
        ({"saturate": "no"}, TypeError, "saturate must be True or False"),
        ({"checksum": "no"}, TypeError, "checksum must be True or False"),
        ({"activation": "swish"}, ValueError, "unknown activation"),
        ({"backend": "cuda"}, ValueError, "unknown backend"),
    ]:
        with pytest.raises(error, match=words):
            call(**options)


def test_bad_operands():
    x = randn(4, 32).requires_grad_()
    for function in (flex.quantize, lambda x: flex.swiglu(x, layout="gate_up").output):
        with pytest.raises(RuntimeError, match="for inference"):
            function(x)
        with torch.no_grad():
            assert not function(x).data.requires_grad
    with pytest.raises(TypeError, match=r"torch\.bfloat16, but must be.*float8_e4m3fn"):
        flex.gate_up(x.detach(), randn(8, 32, dtype=E4M3), layout="gate_up")
    with pytest.raises(ValueError, match=r"\(4, 32\) but w has shape \(8, 16\)"):
        flex.gate_up(randn(4, 32, dtype=E4M3), randn(8, 16, dtype=E4M3), layout="gate_up")
