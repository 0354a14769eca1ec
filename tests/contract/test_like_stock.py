"""What works with `F.linear` and `F.silu` works here, and does no more work."""

import contextlib
import io
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)
from torch.utils.flop_counter import FlopCounterMode

import swiglu
from swiglu.nn import GatedMLP
from swiglu.ops import gemm, recompute

from .harness import DEVICE, KINDS, Op, assert_same, backends, frobenius, leaves, ops, randn, some_ops, step, verify

TOKENS, HIDDEN, WIDTH = 5, 32, 48
ONE_GEMM = 2 * TOKENS * HIDDEN * WIDTH


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def gemms_run(function):
    """How many GEMMs' work `function` does on the direct route, where the torch backend leaves them all to aten."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        function()
    first = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    operands = [event.input_shapes[first[event.name] :] for event in profile.events() if event.name in first]
    return sum(2 * m * k * n for (m, k), (_, n), *_ in operands) / ONE_GEMM


def gemms_counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops() / ONE_GEMM


def recompute_everything():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.PREFER_RECOMPUTE)


@ops("mlp", "recompute", layouts=(None, "gate_up"))
@pytest.mark.parametrize("count", [gemms_run, gemms_counted])
@pytest.mark.parametrize("context", [noop_context_fn, recompute_everything])
def test_a_checkpointed_step_is_eleven_gemms_as_stocks_is(op, count, context):
    x, *weights = leaves(op.inputs(dtype=torch.float32, bias=False))

    def layer(x):
        return x + op(x, *weights, backend="torch")

    assert count(lambda: checkpoint(layer, x, use_reentrant=False, context_fn=context).sum().backward()) == 11


@backends
@some_ops
def test_a_replay_that_has_to_go_on_past_the_op(backend, op):
    def function(*args):
        return op(*args, backend=backend).mul_(2).sin()

    want, dy = step(function, inputs := op.inputs((20,)))
    assert_same(step(lambda *args: checkpoint(function, *args, use_reentrant=False), inputs, dy)[0], want)


@contextlib.contextmanager
def hook_on(layer):
    with layer.register_forward_hook(lambda *args: None):
        yield


WATCHERS = {
    "gate_proj": lambda mlp: hook_on(mlp.gate_proj),
    "down_proj": lambda mlp: hook_on(mlp.down_proj),
    "FlopCounterMode": lambda mlp: FlopCounterMode(display=False),
}


@pytest.mark.parametrize("watcher", WATCHERS.values(), ids=WATCHERS)
@pytest.mark.parametrize("watched", ["forward", "backward", "one of two forwards"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_hook_that_only_one_pass_of_a_checkpoint_sees(watcher, watched, recompute):
    mlp, (x,) = GatedMLP(16, 24, recompute=recompute, device=DEVICE), leaves([randn(3, 16, dtype=torch.float32)])
    inputs = [x, *mlp.parameters()]
    want = torch.autograd.grad(mlp(mlp(mlp(x))).sum(), inputs)
    with watcher(mlp) if watched == "forward" else contextlib.nullcontext():
        y = checkpoint(lambda x: mlp(mlp(x)), x, use_reentrant=False)
    with watcher(mlp) if watched != "backward" else contextlib.nullcontext():
        y = checkpoint(mlp, y, use_reentrant=False)
    with watcher(mlp) if watched == "backward" else contextlib.nullcontext():
        y.sum().backward()
    torch.testing.assert_close([t.grad for t in inputs], list(want))


@pytest.mark.parametrize(
    ("kind", "asked", "gemms"),
    [("gate_up", 0, 2), ("gate_up", 1, 1), ("mlp", 0, 3), ("mlp", 1, 2), ("mlp", 3, 1), ("recompute", 0, 5)],
)
@pytest.mark.parametrize("how", ["grad", "backward"])
def test_a_gradient_that_is_not_asked_for_is_not_computed(kind, asked, gemms, how):
    op = Op(kind, None)
    inputs = leaves(op.inputs(dtype=torch.float32, bias=False))
    (_, *want), dy = step(op.exact, inputs)
    y, got = op(*inputs, backend="torch"), []
    if how == "grad":
        assert gemms_run(lambda: got.extend(torch.autograd.grad(y, inputs[asked], dy))) == gemms
    else:
        assert gemms_run(lambda: y.backward(dy, inputs=[inputs[asked]])) == gemms
        got.append(inputs[asked].grad)
    torch.testing.assert_close(got[0], want[asked], rtol=1e-4, atol=1e-4)


@ops("gate_up", "mlp", layouts=(None, "gate_up"))
def test_frozen_weights_need_no_saved_input(op):
    x, *weights = op.inputs()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()) or t, lambda t: t):
        op(x.requires_grad_(), *weights)
    assert saved and x.data_ptr() not in saved


@some_ops
def test_flops_are_counted(op):
    inputs = op.inputs(dtype=torch.float32)
    assert gemms_counted(lambda: step(op, inputs)) == {"swiglu": 0, "gate_up": 6, "mlp": 9, "recompute": 11}[op.kind]
    with torch.inference_mode():
        assert gemms_counted(lambda: op(*inputs)) == gemms_counted(lambda: op.exact(*inputs))


@backends
@some_ops
def test_batched_gradients(backend, op):
    inputs = leaves(op.inputs((2, 1), 16, 16, dtype=torch.float32))

    def jacobians(function):
        y = function(*inputs)
        batched = torch.autograd.grad(y, inputs, torch.stack([torch.ones_like(y), y.detach()]), is_grads_batched=True)
        return batched, torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=True)

    torch.testing.assert_close(jacobians(lambda *a: op(*a, backend=backend)), jacobians(op.exact), rtol=1e-3, atol=1e-4)


@some_ops
@pytest.mark.parametrize("forward_too", [False, True])
def test_compiled_autograd_in_one_graph(op, forward_too):
    torch.compiler.reset()
    want, dy = step(op, inputs := leaves(op.inputs(dtype=torch.float32)))
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    y = (compiler(lambda *args: op(*args)) if forward_too else op)(*inputs)
    with torch._dynamo.compiled_autograd._enable(compiler):
        y.backward(dy)
    torch.testing.assert_close([t.grad for t in inputs], want[1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ["module", "exported first", "no_grad"])
def test_onnx(route):
    runtime = pytest.importorskip("onnxruntime")
    activations = ("silu", "gpt_oss", "gelu", "gelu_tanh")
    mlps = [GatedMLP(16, 24, True, activation=a, recompute=a == "gelu") for a in activations]
    model = nn.Sequential(*mlps, Wrapped(lambda x: swiglu.swiglu_packed(x, layout="interleaved"))).eval()
    x = torch.randn(2, 3, 16)
    with torch.set_grad_enabled(route != "no_grad"):
        exported = torch.export.export(model, (x,)) if route == "exported first" else model
        proto = torch.onnx.export(exported, (x,), dynamo=True, verbose=False).model_proto
    session = runtime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(got), model(x).detach())


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("grad", "fused"), [(False, "swiglu.mlp"), (True, "swiglu.gate_up")])
def test_export_keeps_a_modules_fused_gemm(strict, grad, fused):
    mlp, x = GatedMLP(16, 24, device=DEVICE), randn(3, 16, dtype=torch.float32)
    with torch.set_grad_enabled(grad):
        program = torch.export.export(mlp, (x,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert fused in str(program.run_decompositions().graph) and "aten.linear" not in str(program.graph)
    got, want = (step(function, [x], x)[0] for function in (program.module(), mlp))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_symbolic_trace(wrapped, recompute):
    mlp, x = GatedMLP(16, 24, True, recompute=recompute, device=DEVICE), randn(3, 16, dtype=torch.float32)
    if wrapped:
        mlp.up_proj = nn.Sequential(mlp.up_proj, nn.Tanh())
    traced = torch.fx.symbolic_trace(mlp)
    assert_same(step(traced, [x], x)[0], step(mlp, [x], x)[0])
    assert torch.equal(torch.fx.symbolic_trace(traced)(x), mlp(x))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert traced(x).dtype == torch.bfloat16


@some_ops
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_tensors(op, layout):
    inputs, nested = op.inputs((7,), dtype=torch.float32), 2 if op == Op("swiglu", None) else 1
    offsets = torch.tensor([0, 2, 7], device=DEVICE)

    def nest(t):
        if layout is torch.jagged:
            return torch.nested.nested_tensor_from_jagged(t, offsets)
        return torch.nested.as_nested_tensor([t[:2], t[2:]])

    def function(*args):
        x = [nest(t) for t in args[:nested]]
        y = op(*x, *args[nested:])
        assert y.layout is layout and (layout is torch.strided or y.shape[:2] == x[0].shape[:2])
        return y.values() if layout is torch.jagged else torch.cat(y.unbind())

    verify(op, inputs, function=function)


def test_a_jagged_tensor_in_a_compiled_module():
    torch.compiler.reset()
    mlp, values = GatedMLP(16, 24, device=DEVICE), randn(7, 16, dtype=torch.float32)
    x = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 2, 7], device=DEVICE))
    y = torch.compile(lambda x: x + mlp(x), fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(y.values(), values + mlp(values))


@pytest.mark.parametrize(
    "call",
    [
        lambda: GatedMLP(16, 32, "gelu"),
        lambda: GatedMLP(16, 32, recompute="no"),
        lambda: swiglu.flex.FlexMLP(16, 32, "gelu"),
        lambda: swiglu.flex.FlexMLP(16, 32, delayed="no"),
        lambda: swiglu.flex.quantize(randn(2, 2), per_row="no"),
        lambda: swiglu.mlp(*Op("mlp", None).inputs(), recompute="no"),
        lambda: swiglu.mlp_packed(*Op("mlp", "gate_up").inputs(), layout="gate_up", recompute="no"),
    ],
)
def test_a_string_is_never_taken_for_true(call):
    with pytest.raises(TypeError, match="must be True or False"):
        call()


def test_a_replaced_linear_forward_is_called(monkeypatch):
    mlp, x = GatedMLP(16, 24, device=DEVICE), randn(3, 16, dtype=torch.float32)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x.new_ones(len(x), self.out_features))
    assert (mlp(x) == 1).all()


def test_autocast_is_asked_about_the_tensors_own_device(monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: asked.append(kind) or kind == "mps")
    with torch._subclasses.FakeTensorMode():
        x, w = torch.empty(2, 8, device="mps"), torch.empty(4, 8, device="mps")
        monkeypatch.setattr(torch.Tensor, "to", lambda self, dtype: self.new_empty(self.shape, dtype=dtype))
        assert swiglu.gate_up(x, w, w).dtype == torch.get_autocast_dtype("mps")
    assert set(asked) == {"mps"}


@pytest.mark.gpu
def test_autocast_casts_a_weight_once_for_its_region_and_still_trains_it():
    mlp, x = GatedMLP(256, 512, device=DEVICE), randn(1, 256)
    with torch.autocast(DEVICE, torch.bfloat16):
        want = torch.autograd.grad(mlp(x).sum(), list(mlp.parameters()))
    with torch.autocast(DEVICE, torch.bfloat16):
        with torch.no_grad():
            first = mlp(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                assert torch.equal(mlp(x), first)
        assert_same(torch.autograd.grad(mlp(x).sum(), list(mlp.parameters())), want)
    assert "aten::_to_copy" not in {event.name for event in profile.events()}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_recompute_where_cublas_cannot_write_its_accumulator(dtype, monkeypatch):
    monkeypatch.setattr(recompute, "MAX_COLUMNS", 256)
    op = Op("recompute", None)
    inputs = op.inputs((72,), 1008, 64, dtype)
    if dtype == torch.float16:
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    else:
        monkeypatch.setattr(gemm, "writes_accumulator", lambda device, dtype: False)
    got, dy = step(op, inputs)
    want, _ = step(op.exact, [t.double() for t in inputs], dy)
    assert max(map(frobenius, got, want)) < 2**-7


@pytest.mark.parametrize(
    ("hip", "capability", "can"), [(None, (9, 0), True), (None, (7, 5), False), ("7", (9, 4), False)]
)
def test_which_gpus_can_write_a_bfloat16_gemms_accumulator(hip, capability, can, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert gemm.writes_accumulator(torch.device("cuda"), torch.bfloat16) == can


@pytest.mark.parametrize("shape", [(8192, 4096, 14336), (4096, 2048, 8192), (16384, 896, 4864), (6000, 2560, 9728)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_recomputes_chunks_fit_a_third_of_an_unfused_mlps_memory(shape, has_bias):
    (tokens, hidden, width), (most, copy_late) = shape, recompute.chunking(*shape, has_bias)
    columns = max(chunk.stop - chunk.start for chunk in recompute._chunks(width, most))
    y_and_weights = max(tokens, 2 * hidden) if copy_late else tokens + 2 * hidden
    ours = tokens * hidden + columns * (2 * tokens + y_and_weights)
    assert 3 * ours <= 4 * tokens * width - 2 * hidden * width - tokens * hidden


@backends
@ops("recompute")
def test_recompute_with_a_late_copy_of_the_weights(backend, op, monkeypatch):
    monkeypatch.setattr(recompute, "chunking", lambda *args, has_bias: recompute.Chunking(256, copy_late=True))
    verify(op, op.inputs((73,), 592, 64, bias=False), backend=backend, floor=0)


@pytest.mark.gpu
@backends
@ops(*KINDS, layouts=(None,))
@pytest.mark.parametrize("warm", [False, True])
def test_as_a_new_threads_first_cuda_call(backend, op, warm):
    inputs, results = op.inputs((256 + warm,), 256, 128), []
    for t in [torch.empty(257, 256, dtype=torch.bfloat16, device=DEVICE) for _ in range(8)]:
        del t  # The allocator keeps these, so the thread will not call CUDA to allocate.
    if warm:
        op(*inputs, backend=backend)
    thread = threading.Thread(target=lambda: results.append(op(*inputs, backend=backend)))
    thread.start()
    thread.join()
    assert_same(results, [op(*inputs, backend=backend)])
