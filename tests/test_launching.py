"""Choosing a backend, and starting its kernels, on machines that are not as they should be."""

import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from contract.harness import Op, launches
from triton import knobs

import swiglu
from swiglu import Activation
from swiglu.kernels import backends, interface, plans
from swiglu.kernels.interface import Activate, Backend, Options, Refusal, takes
from swiglu.kernels.triton import launch
from swiglu.kernels.triton.forward import plan_forward
from swiglu.operands import fields, pairs
from swiglu.ops import elementwise, mlp
from swiglu.ops.gate_up_gemm import plan_gate_up


def python(script, **changes):
    environment = {name: value for name, value in (os.environ | changes).items() if value is not None}
    return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=300)


def test_a_misspelt_or_missing_kernel_is_an_error():
    with pytest.raises(TypeError, match=r"Typo\.gateup is none of the kernels"):
        type("Typo", (Backend,), {"gateup": lambda self, operands, options: None})
    with pytest.raises(TypeError, match="abstract"):
        type("Empty", (Backend,), {})()


def test_a_kernel_never_ignores_an_operand():
    x, planner = torch.ones(2), takes("gate", "y")(lambda operands, options: print)
    assert planner(Activate(x, None, x), None) is print
    assert planner(Activate(x, x, x), None) == Refusal("its kernel takes no up")


def test_nor_does_the_unfused_route_or_the_backward():
    x, options = torch.ones(2, 2), elementwise.Options(Activation(), None, "torch")
    with pytest.raises(NotImplementedError, match="takes no checksum"):
        plan_gate_up(interface.GateUp(x, x, x, None, None, x, checksum=x), options)
    with pytest.raises(NotImplementedError, match="takes no w_down_scale"):
        mlp.Operands(x, x, x, None, None, x, None, w_down_scale=x).for_training()


@pytest.mark.parametrize(("width", "quantised", "may"), [(203, True, False), (203, False, True), (208, True, True)])
def test_tma_writes_past_a_row_only_into_the_ops_own_padding(width, quantised, may):
    y = torch.empty(4, 224, dtype=torch.float16)[:, :width]
    options = Options(Activation(), None, interface.Quantization(y.dtype) if quantised else None)
    assert interface.tma_can_store(interface.GateUp(y, y, y, None, None, y), options) == may


def test_backends_are_asked_once_for_each_signature(monkeypatch):
    asked, offer = [], backends.offer
    monkeypatch.setattr(backends, "offer", lambda *args: asked.append(args) or offer(*args))
    op, counts = Op("mlp", None), []
    for tokens, clear in ((1, True), (2, False), (1, False), (2, False), (1, True)):
        if clear:
            plans.clear()
        op(*op.inputs((tokens,)))
        counts.append(len(asked))
        asked.clear()
    assert [count > 0 for count in counts] == [True, True, False, False, True]


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_compiled_mlp_runs_the_same_kernels(tokens):
    def kernels(function):
        function(*inputs)
        activity = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[activity.CUDA if inputs[0].is_cuda else activity.CPU]) as profile:
            with launches() as started:
                function(*inputs)
            inputs[0].sum().item()
        on_gpu = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        gemms = [event.name for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
        return [launcher for launcher, _ in started], on_gpu, gemms

    def call(*inputs):
        return swiglu.mlp(*inputs, backend=None if inputs[0].is_cuda else "triton")

    torch.compiler.reset()
    inputs = Op("mlp", None).inputs((tokens,), 256, 128)
    assert kernels(torch.compile(call, fullgraph=True)) == kernels(call)


class Compiled:
    """Stands for Triton's compiled kernel, which unloads its code when it is freed."""

    function, packed_metadata = 1, ()

    def __init__(self):
        self.calls = []

    def run(self, *args):
        self.calls.append(args)


@pytest.fixture
def mocked(monkeypatch):
    """A launcher, its operands, and a weak reference to each kernel that `kernel[grid]` has compiled for it."""
    operands, compiled = Activate(*torch.ones(3, 64)), []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args, **options: compiled.append(weakref.ref(kernel := Compiled())) or kernel

    launcher = plan_forward(operands, Options(Activation(), None))
    launcher.kernel = Kernel()
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    return launcher, operands, compiled


def test_a_launcher_keeps_its_kernel_loaded_and_passes_fresh_addresses(mocked):
    launcher, operands, compiled = mocked
    launcher(operands)
    gc.collect()
    launcher(others := Activate(*torch.ones(3, 64)))
    (kernel,) = (reference() for reference in compiled)
    assert kernel.calls[0][9:12] == tuple(t.data_ptr() for t in others)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
@pytest.mark.parametrize(
    ("hook", "listening"),
    [(None, False), (print, True), (SimpleNamespace(calls=[]), False), (SimpleNamespace(calls=[print]), True)],
)
def test_launch_hooks_of_every_kind(mocked, name, hook, listening, monkeypatch):
    launcher, operands, compiled = mocked
    monkeypatch.setattr(knobs.runtime, name, hook)
    launcher(operands)
    launcher(operands)
    assert len(compiled) == (2 if listening else 1)


@pytest.mark.gpu
def test_a_launch_hook_sees_a_warm_call(monkeypatch):
    x, seen = torch.ones(64, device="cuda"), []
    for hook in (None, None, lambda metadata: seen.append(metadata.get()["name"])):
        monkeypatch.setattr(knobs.runtime, "launch_enter_hook", hook)
        swiglu.swiglu(x, x, backend="triton")
    assert seen == ["swiglu_forward"]


def test_a_missing_c_compiler_is_named(monkeypatch, tmp_path):
    assert backends._missing_build_tool.__wrapped__() is None
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "needs a C compiler" in backends._missing_build_tool.__wrapped__()


@pytest.mark.gpu
def test_the_default_works_with_no_c_compiler(tmp_path):
    script = """
import torch, swiglu
mlp = swiglu.nn.GatedMLP(128, 256, device="cuda", dtype=torch.bfloat16)
for tokens in (1, 300):
    mlp(x := torch.randn(tokens, 128, device="cuda", dtype=torch.bfloat16)).sum().backward()
    with torch.no_grad():
        assert (swiglu.flex.FlexMLP.from_module(mlp)(x) - mlp(x)).norm() < 0.1 * mlp(x).norm()
swiglu.swiglu(x, x, backend="triton")
"""
    result = python(script, CC=None, PATH=str(tmp_path), TRITON_CACHE_DIR=str(tmp_path))
    assert "backend='triton' cannot run" in result.stderr and "C compiler" in result.stderr, result.stderr[-2000:]


def test_an_interpreter_that_is_asked_for_too_late_is_named():
    script = """
import os, torch, triton, swiglu
os.environ["TRITON_INTERPRET"] = "1"
swiglu.swiglu(torch.ones(2), torch.ones(2), backend="triton")
"""
    assert "changed after Triton had been imported" in python(script, TRITON_INTERPRET=None).stderr


def test_the_interpreters_corrections_load_only_to_interpret():
    script = "import sys, swiglu.kernels.triton.backend; assert 'swiglu.kernels.triton.interpreter' not in sys.modules"
    assert python(script, TRITON_INTERPRET=None).returncode == 0


def test_every_pair_is_a_gate_followed_by_an_up():
    records = [record for record in vars(interface).values() if "y" in getattr(record, "_fields", ())]
    assert len(records) == 6
    assert all("up" in fields(record)[i + 1].axes for record in records for i in pairs(record))
