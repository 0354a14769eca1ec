"""Compilers, transforms and modes see an op, and never the direct route."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import swiglu
from swiglu import Activation

from .harness import (
    DEVICE,
    GPT_OSS,
    KINDS,
    Op,
    all_ops,
    assert_same,
    backends,
    every_pair,
    leaves,
    ops,
    some_ops,
    step,
    verify,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "swiglu":
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


@every_pair(backends, pytest.mark.parametrize("kind", KINDS), pytest.mark.parametrize("layout", [None, "interleaved"]))
def test_one_full_graph_serves_every_token_count(backend, kind, layout):
    op = Op(kind, layout)
    compiler = "inductor" if backend == "triton" else "aot_eager"
    compiled = torch.compile(
        lambda *args: op(*args, activation="gpt_oss", backend=backend), fullgraph=True, dynamic=True, backend=compiler
    )
    verify(op, op.inputs((2, 5)), activation=GPT_OSS, function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        verify(op, op.inputs((2, 21)), activation=GPT_OSS, function=compiled)


@every_pair(backends, ops("swiglu", "mlp", layouts=(None,)), pytest.mark.parametrize("built_inside", [False, True]))
def test_a_compiled_graph_keeps_no_stale_constant(backend, op, built_inside):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def compiled(setting, *args):
        return op(*args, activation=Activation(limit=setting) if built_inside else setting, backend=backend)

    for limit in (0.5, 1.0, 2.0):
        setting = limit if built_inside else Activation(limit=limit)
        verify(op, op.inputs(), activation=Activation(limit=limit), function=lambda *a, s=setting: compiled(s, *a))


@ops("mlp", "recompute", layouts=(None,))
def test_compiled_under_autocast(op):
    def function(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return op(*args)

    inputs = op.inputs(dtype=torch.float32)
    want, dy = step(function, inputs)
    got, _ = step(torch.compile(function, fullgraph=True, backend="aot_eager"), inputs, dy)
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)


@ops(*KINDS, layouts=(None,))
def test_compiling_saves_no_more_than_eager(op):
    def saved_elements(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            function(*leaves(op.inputs(bias=False)))
        return sum(saved)

    assert 0 < saved_elements(torch.compile(op, fullgraph=True, backend="aot_eager")) <= saved_elements(op)


@backends
@some_ops
def test_dispatch_modes_see_the_ops_and_they_pass_opcheck(backend, op):
    inputs = op.inputs((3, 2))
    want, dy = step(lambda *args: op(*args, backend=backend), inputs)
    with Recorder() as recorder:
        got, _ = step(lambda *args: op(*args, backend=backend), inputs, dy)
    assert_same(got, want)
    assert [func._opname for func, _ in recorder.calls] == {
        "swiglu": ["swiglu", "swiglu_backward"],
        "gate_up": ["gate_up", "swiglu_backward"],
        "mlp": ["gate_up", "down", "down_backward"],
        "recompute": ["mlp_recompute", "mlp_recompute_backward"],
    }[op.kind]
    for func, args in recorder.calls:
        args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        torch.library.opcheck(func, args, test_utils=("test_schema", "test_faketensor"))


@some_ops
def test_inference_tensors_under_a_mode_or_a_transform(op):
    with torch.inference_mode():
        first, *rest = op.inputs((2, 3), dtype=torch.float32)
    want = op(first, *rest)
    with Recorder():
        assert_same([op(first.clone(), *rest)], [want])
    torch.testing.assert_close(
        torch.vmap(op, (0, *[0 if op.kind == "swiglu" else None] * len(rest)))(first, *rest), want
    )


@backends
@all_ops
def test_fake_and_meta_tensors(backend, op):
    inputs = op.inputs((3, 2))
    want, _ = step(op.exact, inputs)
    mode = FakeTensorMode()
    for stand_ins in ([mode.from_tensor(t) for t in inputs], [t.to("meta") for t in inputs]):
        got, _ = step(lambda *args: op(*args, backend=backend), stand_ins)
        assert [(t.shape, t.dtype, type(t)) for t in got] == [(t.shape, t.dtype, type(stand_ins[0])) for t in want]


@backends
@some_ops
def test_tensor_subclasses(backend, op):
    class Watched(torch.Tensor):
        seen = ()

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            cls.seen += (getattr(func, "namespace", None),)
            return super().__torch_function__(func, types, args, kwargs)

    a, b = op.inputs(), op.inputs()
    pair = op(*map(TwoTensor, a, b), backend=backend)
    assert_same([pair.a, pair.b], [op(*a, backend=backend), op(*b, backend=backend)])
    assert type(op(a[0].as_subclass(Watched), *a[1:], backend=backend)) is Watched
    assert "swiglu" in Watched.seen


@backends
@some_ops
@pytest.mark.parametrize("batched", [0, -1])
def test_vmap_and_per_sample_gradients(backend, op, batched):
    inputs = op.inputs((4,), dtype=torch.float32)
    batched %= len(inputs)
    in_dims = tuple(1 if i == batched else None for i in range(len(inputs)))
    inputs[batched] = torch.stack([inputs[batched], -inputs[batched], inputs[batched] / 2], 1)
    everything = tuple(range(len(inputs)))

    def transformed(function):
        per_sample = torch.vmap(torch.func.grad(lambda *args: function(*args).square().sum(), everything), in_dims)
        overall = torch.func.grad(lambda *args: torch.vmap(function, in_dims)(*args).square().sum(), everything)
        return torch.vmap(function, in_dims)(*inputs), per_sample(*inputs), overall(*inputs)

    got = transformed(lambda *args: op(*args, backend=backend))
    torch.testing.assert_close(got, transformed(op.exact), rtol=1e-3, atol=1e-3)


@ops(*KINDS, layouts=(None,))
def test_compiled_and_exported_graphs_never_drop_a_tangent(op):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return op(*args)

    inputs = tuple(op.inputs(dtype=torch.float32))
    exported = torch.export.export(Model(), inputs).module()
    with pytest.raises(RuntimeError, match="jvp"):
        torch.compile(lambda *args: torch.func.jvp(op, args, args), backend="aot_eager")(*inputs)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        exported(torch.autograd.forward_ad.make_dual(inputs[0], inputs[0]), *inputs[1:])


@some_ops
def test_an_exported_program_runs_and_trains(op):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return op(*args)

    program = torch.export.export(Model(), tuple(op.inputs()))
    assert "torch.ops.swiglu" in str(program.graph)
    verify(op, op.inputs(), function=program.module())


@backends
def test_plain_tensors_skip_the_op(backend):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(lambda *args: swiglu.swiglu(*args, backend=backend), Op("swiglu", None).inputs())
    names = {event.name for event in profile.events()}
    assert "swigluBackward" in names
    assert not any(name.startswith("swiglu::") for name in names)
