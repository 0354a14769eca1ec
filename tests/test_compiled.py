"""The Triton kernels compile for sm_80 and sm_90, with no GPU: the interpreter accepts code that the compiler refuses.

The cases are a cover, in which every activation, dtype, layout and tile appears at least once for each GPU.
"""

import itertools

import pytest
import torch

import swiglu
from swiglu import Activation, course, flex
from swiglu.kernels import plans
from swiglu.kernels.triton.gemm import tiles

ACTIVATIONS = ("silu", "gpt_oss", "gelu_tanh", "gelu", "relu", Activation("gelu_tanh", up_offset=-0.5, approx=True))
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = (None, "gate_up", "up_gate", "interleaved")

# With a GPU the contract suite compiles and runs all of these.
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="for machines without a GPU")


@pytest.fixture(autouse=True)
def fresh_plans():
    plans.clear()
    yield
    plans.clear()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def reports(function, gpu):
    def step():
        y = function()
        if y.requires_grad:
            y.backward(torch.empty_like(y))

    compiled = course.compile_reports(step, gpu=gpu)
    for report in compiled:
        assert report.fits, report
        assert report.count(r"\.f64") == 0, report
    return compiled


def elementwise(layout, dtype, width, activation="silu"):
    options = {"activation": activation, "backend": "triton"}
    if layout:
        return swiglu.swiglu_packed(empty(4, 2 * width, dtype=dtype), layout=layout, **options)
    return swiglu.swiglu(empty(4, width, dtype=dtype), empty(4, width, dtype=dtype), **options)


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize(
    ("layout", "dtype", "activation"),
    [(*pair, ACTIVATIONS[(i + i // 6) % 6]) for i, pair in enumerate(itertools.product(LAYOUTS, DTYPES))],
    ids=str,
)
def test_elementwise_kernels_load_sixteen_bytes_at_a_time(gpu, layout, dtype, activation):
    forward, backward = reports(lambda: elementwise(layout, dtype, 768, activation), gpu)
    assert (forward.kernel, backward.kernel) == ("swiglu_forward", "swiglu_backward")
    assert set(forward.loads) == set(backward.stores) == {128}
    assert forward.spills == backward.spills == forward.shared == backward.shared == 0
    assert (forward.count("tanh.approx") > 0) == (activation is ACTIVATIONS[-1])


@pytest.mark.parametrize(("width", "bits"), [(3420, 64), (1366, 32), (77, 16)])
def test_vectors_narrow_with_the_second_halfs_alignment(width, bits):
    for report in reports(lambda: elementwise("gate_up", torch.bfloat16, width), "H100"):
        assert set(report.loads) == set(report.stores) == {bits}


def test_offsets_are_64_bits_wide_only_where_they_must_be():
    far = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1))
    for x, wide in ((far, True), (far[:2], False)):
        (report,) = reports(lambda x=x: swiglu.swiglu(x, x, backend="triton"), "H100")
        assert (report.count(r"(div|rem)\.[su]64") > 0) == wide


PORTABLE = [*tiles.DECODE, tiles.POINTERS, tiles.FLOAT32]


@pytest.mark.parametrize(
    ("gpu", "tile"),
    [*(("A100", tile) for tile in PORTABLE), *(("H100", tile) for tile in (*PORTABLE, *tiles.GATE_UP))],
    ids=lambda value: value if isinstance(value, str) else value.name,
)
@pytest.mark.parametrize("training", [False, True])
def test_every_gate_up_tile_fits_and_uses_the_tensor_cores(gpu, tile, training, monkeypatch):
    monkeypatch.setattr(tiles, "gate_up", lambda *args: tile)
    turn = [*PORTABLE, *tiles.GATE_UP].index(tile) + training
    dtype = torch.float32 if tile == tiles.FLOAT32 else DTYPES[turn % 2]
    x, w, b = (empty(*shape, dtype=dtype) for shape in ((256, 512), (1024, 512), (1024,)))
    options = {"layout": LAYOUTS[1 + turn % 3], "activation": ACTIVATIONS[turn % 6], "backend": "triton"}
    with torch.set_grad_enabled(training):
        report = reports(lambda: swiglu.gate_up_packed(x, w, b if training else None, **options), gpu)[0]
    assert report.tma == (tile.loader == "tma")
    assert bool(report.matrix) == (dtype != torch.float32)
    assert training or (report.spills == 0 and set(report.loads) <= {128})
    assert tile.loader == "tma" or report.shared <= 99 * 1024


@pytest.mark.parametrize("layout", ["gate_up", "interleaved"])
def test_the_mlps_step_is_two_kernels_without_spills(layout):
    x, w, w_down = empty(2048, 64), empty(4096, 64), empty(64, 2048)
    compiled = reports(lambda: swiglu.mlp_packed(x, w, w_down, layout=layout, backend="triton"), "H100")
    assert [report.kernel for report in compiled] == ["swiglu_gate_up", "swiglu_down_backward"]
    assert all(report.spills == 0 and report.count("wgmma.mma_async") for report in compiled)
    for report in compiled:  # a wait after every tensor-core instruction would mean that ptxas has serialised them
        assert report.count("WARPGROUP.DEPBAR", "sass") < report.count("HGMMA", "sass")
    assert set(compiled[1].loads) == {128}


def fp8(*shape, per_row=False):
    data = torch.empty(shape, dtype=torch.float8_e4m3fn)
    return flex.FlexTensor(data, torch.ones(shape[0], 1) if per_row else torch.ones(()))


@pytest.mark.parametrize("gpu", ["RTX 4090", "H100"])
def test_the_flexpoint_activation_and_quantisers(gpu):
    def calls():
        wide, options = torch.empty(8, 4096, dtype=torch.bfloat16), {"backend": "triton"}
        flex.swiglu(wide, layout="interleaved", out_dtype=torch.float8_e5m2, saturate=False, **options)
        flex.swiglu(fp8(8, 4096, per_row=True), layout="up_gate", n_tokens=torch.tensor(3), checksum=True, **options)
        flex.quantize(wide, torch.float16, scale=2.0, **options)
        return flex.quantize(wide, per_row=True, **options).data

    compiled = reports(calls, gpu)
    assert [report.kernel for report in compiled] == ["swiglu_quantize"] * 5 + ["swiglu_quantize_rows"]
    assert all(report.spills == 0 and 128 in report.loads for report in compiled)


@pytest.mark.parametrize(
    ("tokens", "hidden", "n_tokens"), [(1, 4096, None), (8192, 4096, None), (8192, 14336, None), (200, 4096, 7)]
)
@pytest.mark.parametrize("per_row", [False, True])
def test_the_fp8_gemm_uses_fp8_tensor_cores(tokens, hidden, n_tokens, per_row):
    x, w = fp8(tokens, hidden, per_row=per_row), fp8(8192, hidden, per_row=per_row)
    options = {"expected_scale": 1, "n_tokens": n_tokens and torch.tensor(n_tokens), "backend": "triton"}
    (report,) = reports(lambda: flex.gate_up(x, w, layout="gate_up", **options).output.data, "H100")
    assert report.count(r"wgmma\.mma_async.*e4m3") > 0
    assert report.spills == 0
    assert report.tma == (tokens > 64 and n_tokens is None)
