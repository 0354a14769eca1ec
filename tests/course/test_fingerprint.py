import linecache
import os
import subprocess
import sys

import pytest

from swiglu.bench.fingerprint import Kernels
from swiglu.course.profiles.fingerprint import fingerprint

CELL = '''
import dataclasses
import torch
import triton
import triton.language as tl

SCALE = tl.constexpr(2.0)
DEVICE = "cpu"

@triton.jit
def helper(x):
    return x * tl.sigmoid(x) * SCALE

@triton.heuristics({"BLOCK": lambda args: 64})
@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    """Some words."""
    tl.store(x, helper(tl.load(x)))  # a comment

@dataclasses.dataclass
class Launcher:
    programs: int

    @staticmethod
    def launch(x):
        kernel[(1,)](x)

def unrelated():
    return 1

def build(width, device=DEVICE):
    names = [f"{unrelated:>{width}}" for unrelated in "ab"]
    return {names[0]: lambda: Launcher.launch(torch.ones(width))}
'''


def hash_of(cell):
    """The fingerprint of `build`, defined as a notebook defines it."""
    filename, scope = f"cell-{hash(cell)}.py", {"__name__": "__main__"}
    linecache.cache[filename] = (len(cell), None, cell.splitlines(keepends=True), filename)
    exec(compile(cell, filename, "exec"), scope)
    return fingerprint([scope["build"]])


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("# a comment", "# another\n\n", False),
        ("Some words.", "Other words.", False),
        ("helper(tl.load(x))", "helper(\n  tl.load( x ),\n)", False),
        ("return 1", "return 2", False),
        ('"cpu"', '"cuda"', False),
        ("x * tl.sigmoid(x)", "tl.sigmoid(x)", True),
        ("(2.0)", "(3.0)", True),
        ("args: 64", "args: 128", True),
        ("[(1,)]", "[(2,)]", True),
        ("torch.ones", "torch.randn", True),
    ],
)
def test_only_the_code_that_runs_matters(old, new, matters):
    assert old in CELL
    assert (hash_of(CELL.replace(old, new)) != hash_of(CELL)) == matters


def test_it_is_the_same_on_every_python_version():
    assert hash_of(CELL) == "05f3cc9f4f19f2ec"


def test_package_kernels_hash_alike_in_both_triton_modes_and_include_their_helpers():
    script = """
import triton
from swiglu.course.profiles.fingerprint import fingerprint
from swiglu.kernels.triton import activation, forward

kernels = lambda module: [k for k in vars(module).values() if isinstance(k, triton.KernelInterface)]
own = [k for k in kernels(forward) if k.fn.__module__ == forward.__name__]
assert any(fingerprint(own) == fingerprint([*own, helper]) for helper in kernels(activation))
print(fingerprint(own), fingerprint([forward]))
"""
    compiled, interpreted = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": mode})
        for mode in "01"
    )
    assert compiled == interpreted


def test_values_count_in_order_and_other_objects_are_refused():
    assert fingerprint([64, 32]) != fingerprint([32, 64])
    with pytest.raises(TypeError, match="not a object"):
        fingerprint([object()])


def test_a_path_stands_for_the_kernels_in_its_file(tmp_path):
    def of(text):
        (tmp_path / "kernels.py").write_text(f"import not_installed\n{text}")
        return fingerprint([tmp_path / "kernels.py"])

    assert of(CELL) == of(CELL.replace("return 1", "return 2").replace("a comment", "another"))
    assert of(CELL) != of(CELL.replace("tl.sigmoid", "tl.exp"))


def test_a_folder_of_kernels_is_a_source(tmp_path):
    def of(text):
        (tmp_path / "kernels.py").write_text(text)
        return fingerprint([64, Kernels(tmp_path)])

    assert of(CELL) == of(CELL.replace("a comment", "another")) != of(CELL.replace("return 1", "return 2"))
