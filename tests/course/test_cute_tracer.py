import os
import time
from dataclasses import replace

import pytest
import torch

pytest.importorskip("cutlass")

from cells import Edit, run_cell

import swiglu
from swiglu import course
from swiglu.course import exercises, solution
from swiglu.course.cases import randn
from swiglu.course.cute import Unsupported, exercise
from swiglu.course.grading import Wrong
from swiglu.course.grading.verdict import grade
from swiglu.course.runtime import worker

CELL = """
import cutlass
from cutlass import Constexpr, cute
from swiglu.kernels.cute.activation import gated

ROWS = 4

@cute.kernel
def kernel(gate: cute.Tensor, up, y, where, shape, tv, activation: Constexpr):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    gate, up, y, where = [cute.composition(t[None, block], tv)[thread, None] for t in (gate, up, y, where)]
    if cute.elem_less(where[0], shape):
        gates, ups = gate.load().to(cutlass.Float32), up.load().to(cutlass.Float32)
        y.store(gated(gates, ups, activation).to(y.element_type))

@cute.jit
def launcher(gate, up, y, activation: Constexpr, rows: Constexpr = ROWS):
    tile, tv = cute.make_layout_tv(cute.make_layout((rows, 8), stride=(8, 1)), cute.make_layout((1, 8)))
    tiles = [cute.zipped_divide(t, tile) for t in (gate, up, y, cute.make_identity_tensor(y.shape))]
    kernel(*tiles, y.shape, tv, activation).launch(grid=(cute.size(tiles[0], mode=[1]), 1, 1), block=(8 * rows, 1, 1))
"""
SCALAR = """
import cutlass
from cutlass import cute

@cute.kernel
def kernel(x, y):
    i = cute.arch.thread_idx()[0]
    BODY

@cute.jit
def launcher(x, y):
    kernel(x, y).launch(grid=(1, 1, 1), block=(cute.size(y), 1, 1))
"""
SILU = swiglu.Activation()


def scalar(body, x):
    y = torch.zeros_like(x)
    course.trace(run_cell(SCALAR.replace("BODY", body)), x, y)
    return y


@pytest.mark.parametrize(
    ("dtype", "activation"),
    [
        (torch.bfloat16, SILU),
        (torch.float16, swiglu.Activation("gelu_tanh")),
        (torch.float32, swiglu.Activation("gelu")),
        (torch.float32, swiglu.Activation(alpha=1.702, limit=2.0, up_offset=1.0)),
    ],
)
def test_values_agree_with_float64_on_a_ragged_strided_matrix(dtype, activation):
    gate, up = randn(7, 216, dtype=dtype, scale=3)[:, 8:208], randn(7, 200, dtype=dtype)
    gate[0, 0] = torch.nan
    t = course.trace(run_cell(CELL), gate, up, torch.empty_like(up), activation=activation)
    expected = swiglu.swiglu(gate.double(), up.double(), activation=activation)
    torch.testing.assert_close(t.result["y"], expected.to(dtype), equal_nan=True)
    assert t["y"].written_once and t.bytes == 3 * up.nbytes and t.widths("load") == {128: 2 * up.nbytes}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = x[i] // 7 - abs(x[i])", lambda x: x // 7 - x.abs()),
        ("y[i] = max(x[i] * x[i], 90) ^ (x[i] >> 2)", lambda x: (x * x).clamp(min=90) ^ (x >> 2)),
        ("y[i] = x[(i * 3 + 1) % 40]", lambda x: x[(torch.arange(40) * 3 + 1) % 40]),
        ("y[i] = (x[i].to(cutlass.Float32) * 0.3).to(cutlass.Int32)", lambda x: (x * 0.3).int()),
        ("for j in range(i):\n        y[i] += x[j]", lambda x: (x.cumsum(0) - x).int()),
    ],
)
def test_integers_and_loops_of_differing_lengths(body, expected):
    x = torch.arange(-20, 20, dtype=torch.int32) * 3
    assert torch.equal(scalar(body, x), expected(x))


def test_an_exact_exponential_with_its_directed_rounding():
    x = torch.linspace(-80, 80, 64)
    torch.testing.assert_close(scalar("y[i] = cute.math.exp(x[i])", x), x.double().exp().float(), rtol=3e-7, atol=0)


def test_threads_and_sectors():
    x = randn(8, 64, dtype=torch.bfloat16)
    t = course.trace(run_cell(CELL), x, x, torch.empty_like(x), SILU)
    assert t["y"].owner((5, 17)) == (1,) and t.threads(1)["y"].owner((5, 17)) == (10,) and t.sector_use == 1
    down_the_columns = run_cell(CELL.replace("stride=(8, 1)", "stride=(1, rows)"))
    x = randn(32, 64, dtype=torch.bfloat16)
    assert course.trace(down_the_columns, x, x, torch.empty_like(x), SILU, 32).sector_use == 0.5


def test_a_stray_access_is_stopped_before_it_happens():
    memory = torch.zeros(4, 64, dtype=torch.bfloat16)
    x = torch.ones(4, 64, dtype=torch.bfloat16)
    with pytest.raises(course.OutOfBounds, match=r"Thread 7 of block 0 was about to store to y \+ 56, out of bounds"):
        course.trace(run_cell(CELL.replace("y.shape, tv", "gate.shape, tv")), x, x, memory[:, :56], SILU)
    assert not memory.any()


def test_a_false_promise_of_alignment_is_caught():
    body = "p = cute.make_ptr(x.element_type, (x.iterator + 1).toint(), x.memspace, assumed_align=16)\n"
    with pytest.raises(course.OutOfBounds, match="not a multiple of 16"):
        scalar(body + "    cute.make_tensor(y.iterator, 4).store(cute.make_tensor(p, 4).load())", torch.zeros(8))


def test_what_is_not_simulated_is_refused():
    with pytest.raises(Unsupported, match="does not handle shfl"):
        scalar("y[i] = cute.arch.shuffle_sync_bfly(x[i], 1)", torch.zeros(32))


def answer(*edits):
    return Edit(*edits).apply(solution("10.5").text)


def test_a_verdict_says_when_values_were_not_checked(monkeypatch):
    monkeypatch.setattr(exercise.CuteKernel, "_has_gpu", lambda self: False)
    assert "simulated on the CPU" in grade(exercises.find("10.5"), answer()).message
    verdict = grade(replace(exercises.find("10.5"), simulate=False), answer())
    assert verdict and "values were NOT checked" in verdict.message
    verdict = grade(exercises.find("10.5"), answer("    left =", "    cute.arch.sync_threads()\n    left ="))
    assert verdict.status == "failed" and "does not handle bar" in verdict.message


def test_a_blank_in_a_kernel_is_not_attempted():
    assert grade(exercises.find("10.5"), answer("length - 8 * vector", "...")).status == "not attempted"


def test_a_compiled_answer_reaches_another_process_and_is_graded_there():
    def on_a_simulated_gpu(grader, launcher):
        def run(launcher, tensors):
            course.trace(launcher, *tensors.values())
            return tensors

        exercise._run_on_gpu = run
        grader.grade_on_gpu(launcher)

    wrong, x = answer("gate[i], up[i]", "up[i], up[i]"), torch.empty(8)
    course.compile_report(wrong, x, x, x)
    with pytest.raises(Wrong, match=r'(?s)"ragged", on the GPU.*out\[8\] is'):
        worker.isolated(on_a_simulated_gpu, exercises.find("10.5"), wrong, seconds=100)


@pytest.mark.parametrize(
    ("call", "seconds", "words"), [(os._exit, 100, "died with status 9"), (time.sleep, 1, "no answer")]
)
def test_a_crash_or_a_hang_is_only_reported(call, seconds, words):
    with pytest.raises(worker.WorkerError, match=words):
        worker.isolated(call, 9, seconds=seconds)


@pytest.mark.gpu
def test_a_stray_access_on_the_gpu_leaves_this_process_its_gpu():
    stray = answer("y[i] =", "y[cutlass.Int32(i) + left * 2**27] =")
    verdict = grade(replace(exercises.find("10.5"), simulate=False), stray)
    assert verdict.status == "failed" and "on the GPU" in verdict.message
    assert torch.ones(4, device="cuda").sum().item() == 4
