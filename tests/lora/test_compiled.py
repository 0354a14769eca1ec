"""The Triton kernels compile with adapters, for sm_80 and sm_90 and with no GPU. tests/cute has the same for CuTe.

The cases are a cover. A rank of 16 or 32 is one step, which shares a persistent kernel's pipeline and so takes the most
shared memory. 48 is a loop of short steps, and 512 is the most that gate and up have together.
"""

import sys

import pytest
import torch
from experts.harness import with_groups

from swiglu import course
from swiglu.kernels import plans
from swiglu.kernels.interface import Refusal
from swiglu.kernels.triton.backend import TritonBackend
from swiglu.kernels.triton.gemm import tiles

from .harness import LIKE_OSS, Dense, Routed, step

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="for machines without a GPU")

SPILLS = {"swiglu_down_backward": 64, "swiglu_lora_skinny": 16}  # These are bytes, and the other kernels spill none.


@pytest.fixture
def compiled(monkeypatch):
    """Returns the reports of a function's kernels, without those that the backend plans under the names in `but`."""

    def reports(gpu, function, but=()):
        for module in [module for name, module in sys.modules.items() if name.startswith("swiglu.kernels.triton")]:
            for name in {"is_hopper", "has_pdl"} & set(vars(module)):
                monkeypatch.setattr(module, name, lambda device: gpu == "H100")
        for name in but:
            monkeypatch.setattr(TritonBackend, name, lambda *args: Refusal("it is left to torch"))
        found = course.compile_reports(function, gpu=gpu)
        for report in found:
            assert report.fits and (gpu == "H100" or report.shared <= 99 * 1024), report
            assert report.spills <= SPILLS.get(report.kernel, 0), report
            assert report.count(r"\.f64") == 0, report
        return found

    plans.clear()
    yield reports
    plans.clear()


@pytest.mark.parametrize(
    ("gpu", "tile", "case"),
    [
        ("H100", tiles.GATE_UP[0], Dense((16, 16, 0))),
        ("H100", tiles.GATE_UP[1], Dense((256, 256, 0))),
        ("H100", tiles.GATE_UP[2], Dense((40, 0), "interleaved")),
        ("A100", tiles.DECODE[-1], Dense((32, 0), "up_gate")),
        ("A100", tiles.POINTERS, Dense((64, 64, 0))),
        ("A100", tiles.FLOAT32, Dense((256, 256, 0))),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_the_gate_up_gemm(compiled, gpu, tile, case, monkeypatch):
    monkeypatch.setattr(tiles, "gate_up", lambda *args: tile)
    t = case.inputs((256,), 256, 512, torch.float32 if tile == tiles.FLOAT32 else torch.bfloat16)
    (report,) = compiled(gpu, lambda: case(t, backend="triton"), but=["lora_pack", "lora_skinny"])
    assert report.kernel == "swiglu_gate_up" and report.tma == (tile.loader == "tma")


@pytest.mark.parametrize(("ranks", "but"), [((16, 16, 32), []), ((0, 0, 256), ["lora_skinny", "gate_up"])], ids=str)
def test_a_step_of_the_mlp(compiled, ranks, but):
    case = Dense(ranks)
    t = case.inputs((256,), 256, 512)
    reports = compiled("H100", lambda: step(case.on("triton"), t)["out"], but=["lora_pack", *but])
    assert "swiglu_down_backward" in [report.kernel for report in reports]


@pytest.mark.parametrize(
    ("gpu", "case"), [("H100", Routed((16, 256))), ("A100", Routed((256, 40), LIKE_OSS))], ids=["H100", "A100"]
)
def test_a_step_of_experts(compiled, gpu, case):
    t = case.inputs((400,), 256, 256, index=with_groups([200] * 4, k=2))
    reports = compiled(gpu, lambda: step(case.on("triton"), t)["out"], but=["sort", "combine", "weights_gradient"])
    names = {report.kernel.removeprefix("swiglu_") for report in reports}
    assert {"lora_pack", "lora_skinny", "grouped_gate_up", "grouped_linear", "grouped_down_backward"} <= names
