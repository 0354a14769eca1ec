"""`course.setup`, each time in a fresh process that sees no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


def python(code):
    env = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | {"CUDA_VISIBLE_DEVICES": ""}
    preamble = f"import sys, torch; sys.path.append({str(Path(__file__).parent)!r})\n"
    done = subprocess.run([sys.executable, "-c", preamble + code], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_it_chooses_the_interpreter_and_guards_a_bare_launch():
    lines = python("""
from swiglu import course
assert "triton" not in sys.modules
print(course.setup())
course.setup()
from samples import ROWS, cell
try:
    cell(ROWS, "up, mask)", "up)")(torch.ones(1, 4), torch.ones(1, 4))
except course.OutOfBounds:
    print("stopped")
import swiglu
x, w_gate, w_up = (torch.ones(128, 64, dtype=torch.bfloat16) for _ in range(3))
assert (swiglu.gate_up(x, w_gate, w_up, backend="triton") == 4096).all()
""")
    said = [
        "Kernels run in Triton's interpreter, on the CPU: right answers, but no speed.",
        "Known-answer check passed.",
    ]
    assert lines == [*said, "cpu", *said, "stopped"]


def test_a_gpu_without_fp8_is_left_alone_when_fp8_is_needed():
    lines = python("""
from swiglu import course
from swiglu.course.profiles import records
torch.version.cuda, torch.cuda.is_available, torch.cuda.get_device_capability = "12.8", lambda: True, lambda: (8, 6)
print(course.setup(fp8=True), records.has_gpu())
""")
    assert "this GPU has no FP8" in lines[0] and lines[1:] == ["Known-answer check passed.", "cpu False"]


def test_triton_was_imported_too_early():
    assert "Restart the notebook's kernel" in python("import triton\nfrom swiglu import course\ncourse.setup()")[0]


def test_without_triton_the_torch_exercises_still_work():
    lines = python("""
sys.modules["triton"] = None
from swiglu import course
from swiglu.course import cases, grading
from swiglu.course.grading import verdict
print(course.setup(), course.trace(torch.add, torch.ones(2), torch.ones(2)).bytes)
for kind in grading.Function, grading.Kernel:
    print(verdict.grade(kind("Add", lambda a, b: a + b, cases.vectors()), torch.add).message)
""")
    assert "no wheel for macOS" in lines[0]
    assert lines[1:] == ["cpu 24", "5 cases", lines[0]]
