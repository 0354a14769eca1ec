"""What shortens the first call: workers that compile backward's GEMMs ahead, and two assumptions about the DSL."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("cutlass")

import swiglu
from swiglu.activation import resolve
from swiglu.kernels import backends, plans
from swiglu.kernels.cute import cute_internals, launch, workers
from swiglu.kernels.cute.backend import CuteBackend
from swiglu.kernels.interface import Activate, Options
from swiglu.kernels.launcher import Launcher
from swiglu.ops.experts import upcoming

CPU = torch.device("cpu")


@pytest.fixture
def activation(tmp_path, monkeypatch):
    """A small kernel's launcher, with an empty cache and room for one worker."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "_arch", lambda device: "sm_90a")
    monkeypatch.setattr(launch, "_compile_in_worker", launch._compile_in_worker.__wrapped__)
    monkeypatch.setattr(workers, "capacity", lambda: 1)
    monkeypatch.setattr(workers, "_started", [])
    x = torch.empty(4, 64, dtype=torch.bfloat16)
    yield CuteBackend().activate(Activate(x, x, x), Options(resolve("gpt_oss"), None))
    workers.stop()


def test_a_worker_leaves_in_the_cache_what_this_process_would(activation, tmp_path, monkeypatch):
    activation.compile_ahead(CPU)
    assert workers._started[0].wait(120) == 0
    (theirs,) = tmp_path.rglob("*.o")
    activation.compile_ahead(CPU)
    assert len(workers._started) == 1  # It is in the cache now.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "ours"))
    assert Path(launch.object_file(activation.variant, "sm_90a")).read_bytes() == theirs.read_bytes()


def test_a_stuck_worker_delays_no_kernel_and_is_ended_at_exit(activation, monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "import time; time.sleep(100)")
    activation.compile_ahead(CPU)
    activation.compile_ahead(CPU)
    (worker,) = workers._started  # There was no room for the second.
    assert callable(launch.load.__wrapped__(activation.variant, "sm_90a")) and worker.returncode is None
    workers.stop()
    assert worker.wait(10) == -signal.SIGKILL


@pytest.mark.parametrize(
    ("program", "cores", "gpus", "room"),
    [("python3", 2, 1, 0), ("python3", 16, 1, 4), ("python3", 64, 8, 2), ("python", 224, 1, 4), ("uwsgi", 16, 1, 0)],
)
def test_workers_take_only_spare_cores_and_a_plain_interpreter(monkeypatch, program, cores, gpus, room):
    monkeypatch.setattr(sys, "executable", f"/usr/bin/{program}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert workers.capacity() == room


@pytest.mark.parametrize(
    ("trained", "transposed", "layout", "tokens", "count"),
    [
        ("x weights w w_down", False, "gate_up", 1024, 4),
        ("x weights w w_down", True, "interleaved", 64, 4),
        ("x", False, "up_gate", 1024, 2),
        ("weights", False, "gate_up", 64, 1),
        ("w_down", True, "gate_up", 64, 1),
    ],
)
def test_what_is_compiled_ahead_is_what_backward_launches(monkeypatch, trained, transposed, layout, tokens, count):
    ahead, launched = [], []
    cute = backends.BACKENDS["cute"]._replace(refusal=lambda device, dtype: None, preferred=lambda device: True)
    monkeypatch.setitem(backends.BACKENDS, "cute", cute)
    monkeypatch.setattr(launch.CuteLauncher, "compile_ahead", lambda self, device: ahead.append(self.variant))
    monkeypatch.setattr(Launcher, "__call__", lambda self, operands: launched.append(self.variant))
    for name in "_entries", "_last":
        monkeypatch.setattr(plans, name, {})
    monkeypatch.setattr(upcoming, "_seen", set())

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    w, w_down = (zeros(4, k, n).mT if transposed else zeros(4, n, k) for n, k in ((768, 256), (256, 384)))
    operands = {"x": zeros(2, tokens // 2, 256), "weights": zeros(2, tokens // 2, 2), "w": w, "w_down": w_down}
    for name in trained.split():
        operands[name].requires_grad_()
    out = swiglu.experts(index=operands["weights"].detach().long(), layout=layout, **operands)
    launched.clear()
    out.sum().backward()
    assert len(ahead) == count and ahead == [each for each in launched if "grouped" in each.host.__module__][::-1]


def test_the_dsl_can_leave_out_host_code_and_need_not(monkeypatch):
    from cutlass.base_dsl.dsl import BaseDSL

    assert cute_internals.only_for_export() == {"no_jit_engine": True}
    monkeypatch.delattr(BaseDSL, "generate_mlir")
    assert cute_internals.only_for_export() == {}


def test_the_dsl_imports_jax_only_once_it_is_used(tmp_path):
    (tmp_path / "jax.py").write_text("print('JAX'); raise ImportError")  # The real one takes a second to import.
    program = f"""
import runpy, sys
sys.path.insert(0, {str(tmp_path)!r})
with runpy.run_path({cute_internals.__file__!r})["without_jax"]():
    import cutlass
print("imported")
print(cutlass.jax.is_available(), cutlass.jax is sys.modules["cutlass.jax"])
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["imported", "JAX", "False", "True"]
