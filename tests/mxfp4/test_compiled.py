"""The weight-only kernels compile for sm_80 and sm_90 with no GPU, at the sizes of gpt-oss-20b and of a dense MLP.

The cases are a cover, in which every kernel and every tile appears for some GPU. FP8 needs sm_89 or newer.
"""

import sys

import pytest
import torch

import swiglu
from swiglu.course.reports import compiler
from swiglu.course.runtime import worker
from swiglu.formats import E4M3, FlexTensor
from swiglu.kernels import plans

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="for machines without a GPU")
pytest.importorskip("swiglu.kernels.triton.backend")


def empty(*shape, dtype=torch.bfloat16):
    """No kernel runs, so these pages are never touched."""
    return torch.empty(shape, dtype=dtype)


def fp8_weight(*shape):
    return FlexTensor(empty(*shape, dtype=E4M3), empty(*shape[:-1], 1, dtype=torch.float32))


def mxfp4_weight(*shape):
    blocks = (*shape[:-1], shape[-1] // 32)
    return swiglu.MXFP4(empty(*blocks, 16, dtype=torch.uint8), empty(*blocks, dtype=torch.uint8))


def run(model, tokens, backward):
    weight = fp8_weight if model.startswith("FP8") else mxfp4_weight
    if model.endswith("dense"):
        x, weights = empty(tokens, 4096).requires_grad_(backward), (weight(28672, 4096), weight(4096, 14336))
        out = swiglu.mlp_packed(x, *weights, layout="gate_up", backend="triton")
    else:
        x, routing = (
            empty(tokens, 2880).requires_grad_(backward),
            (empty(tokens, 4, dtype=torch.int64), empty(tokens, 4)),
        )
        parameters = weight(32, 5760, 2880), weight(32, 2880, 2880), empty(32, 5760), empty(32, 2880)
        out = swiglu.experts(x, *routing, *parameters, layout="interleaved", activation="gpt_oss", backend="triton")
    if backward:
        out.backward(torch.empty_like(out))


@pytest.fixture
def compiled(monkeypatch):
    def report(gpu, model, tokens, kernel):
        """That of the last launch of this kernel. Backward's are `dgrad` and `grouped_down_backward`."""
        for name, module in list(sys.modules.items()):
            for question in ("is_hopper", "has_pdl"):
                if name.startswith("swiglu.kernels.triton.") and hasattr(module, question):
                    monkeypatch.setattr(module, question, lambda device: gpu == "H100")
        plans.clear()
        calls = compiler._calls_without_data(run, (model, tokens, "dgrad" in kernel or "backward" in kernel), {})
        *_, call = (c for c in calls if c.kernel.fn.__name__ == f"swiglu_{kernel.replace('dgrad', 'linear')}")
        return worker.compiling(compiler._compile, [call], gpu)[0]

    yield report
    plans.clear()


def assert_sound(report, is_tall=False):
    assert report.shared <= (227 if is_tall else 99) * 1024 and report.spills == 0
    assert report.matrix and report.load_bits == 128 and report.count(r"cp\.async\.cg") > 0
    assert report.count("griddepcontrol.wait") == (report.gpu == "H100")


@pytest.mark.parametrize(
    "case",
    [
        ("H100", "experts", 1, "decode_gate_up"),
        ("A100", "experts", 1, "decode_down"),
        ("H100", "experts", 8, "grouped_gate_up"),
        ("A100", "experts", 64, "grouped_linear"),
        ("A100", "dense", 1, "linear"),
        ("H100", "dense", 16, "linear"),
    ],
    ids=str,
)
def test_a_few_tokens_meet_weights_that_stay_in_registers(compiled, case):
    report = compiled(*case)
    assert_sound(report)
    # A thread's weights for one step would take eight of these stores or more, and its scales take up to four.
    loop = report.sass[report.sass.index(".BF16_V2") : report.sass.rindex("HMMA")]
    assert loop.count("STS.128") <= 4


@pytest.mark.parametrize(
    "case",
    [
        ("H100", "experts", 512, "grouped_gate_up"),
        ("A100", "experts", 512, "grouped_down_backward"),
        ("H100", "experts", 128, "grouped_dgrad"),
        ("A100", "dense", 128, "gate_up"),
        ("H100", "dense", 64, "linear"),
        ("H100", "dense", 64, "dgrad"),
        ("H100", "dense", 512, "gate_up"),
    ],
    ids=str,
)
def test_many_tokens_feed_the_tensor_cores_through_a_pipeline(compiled, case):
    report = compiled(*case)
    assert_sound(report, is_tall=case[:3] == ("H100", "dense", 512))
    if report.gpu == "H100":  # A wait after every tensor-core instruction would mean that ptxas has serialised them.
        assert report.count("WARPGROUP.DEPBAR", "sass") < report.count("HGMMA", "sass")


@pytest.mark.parametrize(
    "case",
    [
        ("FP8 dense", 1, "linear"),
        ("FP8 dense", 64, "gate_up"),
        ("FP8 experts", 1, "decode_down"),
        ("FP8 experts", 512, "grouped_down_backward"),
    ],
    ids=str,
)
def test_fp8_is_converted_by_the_gpus_own_instruction(compiled, case):
    assert_sound(report := compiled("H100", *case))
    assert report.count("cvt.rn.f16x2.e4m3x2") > 0 and "F2F." not in report.sass
