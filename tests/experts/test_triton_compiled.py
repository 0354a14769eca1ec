"""The Triton kernels for routed experts compile for sm_80 and sm_90, with no GPU.

The cases are a cover, in which every kernel appears for each GPU, and every tile and layout appears somewhere.
"""

import pytest
import torch

from swiglu import course
from swiglu.activation import resolve
from swiglu.kernels import grouped
from swiglu.kernels.interface import Options
from swiglu.kernels.triton.experts import (
    bias_gradient,
    combine,
    decode,
    gate_up,
    linear,
    sort,
    weights_gradient,
    wgrad,
)
from swiglu.kernels.triton.gemm import planning

from .triton_cases import Case

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="for machines without a GPU")

GPT_OSS = {"layout": "interleaved", "activation": "gpt_oss", "transposed": True}


@pytest.fixture
def compiled(monkeypatch):
    def report(gpu, kernel, rows, dtype=torch.bfloat16, **options):
        for module in (gate_up, linear, wgrad):
            monkeypatch.setattr(module, "is_hopper", lambda device: gpu == "H100")
        for module in (planning, weights_gradient, bias_gradient):
            monkeypatch.setattr(module, "has_pdl", lambda device: gpu == "H100")
        return course.compile_report(getattr(Case([rows], 512, 256, dtype, **options), kernel), gpu=gpu)

    return report


def assert_sound(report):
    assert report.fits and (report.gpu == "H100" or report.shared <= 99 * 1024)
    assert report.spills == report.count(r"\.f64|\b(atom|red)\.") == 0
    assert report.count("griddepcontrol.wait") == (report.gpu == "H100")


@pytest.mark.parametrize(
    ("gpu", "kernel", "rows", "options"),
    [
        ("A100", "gate_up", 200, GPT_OSS),
        ("A100", "gate_up", 4, {"layout": "up_gate", "transposed": True}),
        ("A100", "linear", 28, {"dtype": torch.float16}),
        ("A100", "down_backward", 200, {}),
        ("A100", "wgrad", 200, {"transposed": True}),
        ("H100", "gate_up", 200, {"extras": False}),
        ("H100", "linear", 200, {"transposed": True}),
        ("H100", "down_backward", 12, GPT_OSS),
        ("H100", "wgrad", 200, {}),
    ],
    ids=str,
)
def test_a_grouped_gemm_feeds_the_tensor_cores_through_a_pipeline(compiled, gpu, kernel, rows, options):
    report = compiled(gpu, kernel, rows, **options)
    assert report.kernel == f"swiglu_grouped_{kernel}"
    assert_sound(report)
    assert report.matrix and report.load_bits == 128
    assert kernel == "down_backward" or report.count(r"ld\.global\.v4") == 0  # That one's epilogue has plain loads.
    if gpu == "H100":  # A wait after every tensor-core instruction would mean that ptxas has serialised them.
        assert report.count("WARPGROUP.DEPBAR", "sass") < report.count("HGMMA", "sass")


def test_float32_stays_off_the_tensor_cores(compiled):
    report = compiled("A100", "linear", 200, torch.float32)
    assert_sound(report)
    assert not report.matrix and report.load_bits == 128


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("kernel", ["weights_gradient", "bias_gradient"])
def test_the_sums_load_sixteen_bytes_at_a_time(compiled, gpu, kernel):
    report = compiled(gpu, kernel, 200)
    assert_sound(report)
    assert 128 in report.loads and 16 not in report.loads  # The other loads are of indices and of float32 scalars.


@pytest.mark.parametrize("kernel", ["down_backward", "weights_gradient", "bias_gradient"])
def test_the_number_of_tokens_is_not_compiled_in(compiled, kernel):
    gpu = "A100" if kernel == "down_backward" else "H100"
    assert compiled(gpu, kernel, 200).ptx == compiled(gpu, kernel, 254).ptx  # These are 101 and 128 tokens.


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def reports(monkeypatch, module, gpu, planner, operands, *options):
    monkeypatch.setattr(module, "has_pdl", lambda device: gpu == "H100")
    return course.compile_reports(lambda: planner(operands, *options)(operands), gpu=gpu)


@pytest.mark.parametrize(("gpu", "tokens", "experts"), [("H100", 2, 128), ("A100", 999, sort.MOST_EXPERTS)])
def test_the_sort_fits(monkeypatch, gpu, tokens, experts):
    parts = [empty(size, dtype=torch.int32) for size in grouped.Routing.sizes(8 * tokens, experts)]
    operands = grouped.Sort(empty(tokens, 8, dtype=torch.int64), *parts)
    for report in reports(monkeypatch, sort, gpu, sort.plan_sort, operands, experts):
        assert report.fits and report.shared <= 99 * 1024
        assert report.count("griddepcontrol.wait") == (gpu == "H100")


@pytest.mark.parametrize(("gpu", "k"), [("H100", 10), ("A100", 40)])
def test_the_combine_loads_sixteen_bytes_at_a_time(monkeypatch, gpu, k):
    index, rows = empty(3, k, dtype=torch.int64), empty(3 * k, dtype=torch.int32)
    operands = grouped.Combine(empty(3 * k, 2880), empty(3, k), index, empty(64, 2880), empty(3, 2880), rows)
    (report,) = reports(monkeypatch, combine, gpu, combine.plan_combine, operands)
    assert_sound(report)
    assert report.load_bits == 128


def decoding(monkeypatch, gpu, k, transposed, x):
    """Both kernels' reports for one token of gpt-oss's size."""
    monkeypatch.setattr(decode, "is_hopper", lambda device: gpu == "H100")
    w, w_down = (empty(32, 2880, n).mT if transposed else empty(32, n, 2880) for n in (5760, 2880))
    routing = empty(1, k, dtype=torch.int64), empty(1, k)
    operands = grouped.DecodeExperts(x, *routing, w, None, None, None, w_down, None, empty(k, 2880), empty(1, 2880))
    return reports(monkeypatch, decode, gpu, decode.plan_decode, operands, Options(resolve("gpt_oss"), "interleaved"))


@pytest.mark.parametrize(("gpu", "k", "transposed"), [("A100", 4, True), ("H100", 1, True), ("H100", 6, False)])
def test_the_decode_kernels_fit(monkeypatch, gpu, k, transposed):
    for report in decoding(monkeypatch, gpu, k, transposed, empty(1, 2880)):
        assert_sound(report)
        assert report.load_bits == 128


def test_decoding_the_last_position_of_any_prompt_compiles_once(monkeypatch):
    short, long = (decoding(monkeypatch, "H100", 6, False, empty(1, n, 2880)[:, -1]) for n in (5, 9))
    assert [report.ptx for report in short] == [report.ptx for report in long]
