"""An exercise that asks the reader to predict the compiler expects what the compiler does."""

import pytest
import torch

pytest.importorskip("triton")

from cells import run_cell

from swiglu.course import compile_report, solution
from swiglu.course.exercises.ch03 import LOAD_BITS


@pytest.mark.parametrize(
    ("case", "dtype", "start", "n", "block", "warps"),
    [
        ("a", torch.float32, 0, 2**20, 256, 4),
        ("b", torch.bfloat16, 0, 2**20, 4096, 8),
        ("c", torch.bfloat16, 0, 1000, 1024, 4),
        ("d", torch.bfloat16, 8, 2**20, 1024, 4),
    ],
)
def test_the_load_widths_of_exercise_03_3(case, dtype, start, n, block, warps):
    kernel = run_cell(solution("03.1").text).__globals__["squared_relu_kernel"]
    x = torch.empty(start + n, dtype=dtype, device="meta")[start:]
    assert compile_report(kernel, x, x, x, n, BLOCK=block, num_warps=warps).load_bits == LOAD_BITS[case]
