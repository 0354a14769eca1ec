"""Streams, graphs, devices and compilations: the parts of the contract that only a GPU can show."""

import functools

import pytest
import torch

from swiglu.bench.timing import step_memory

from .harness import Op, assert_same, backends, leaves, ops, product_ops, some_ops, step, verify

pytestmark = pytest.mark.gpu


@backends
@some_ops
@pytest.mark.parametrize("tokens", [4, 1024])
def test_cuda_graphs(backend, op, tokens):
    inputs, fresh = op.inputs((tokens,), 256, 128), op.inputs((tokens,), 256, 128)
    want, dy = step(lambda *args: op(*args, backend=backend), fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture fails on any host synchronisation, and misses work on another stream
        got, _ = step(lambda *args: op(*args, backend=backend), inputs, dy)
    for t, values in zip(inputs, fresh, strict=True):
        t.copy_(values)
    graph.replay()
    assert_same(got, want)


@backends
@some_ops
def test_the_current_stream_is_used(backend, op):
    inputs = op.inputs((64,))
    want = op(*inputs, backend=backend)
    late = torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a launch on any other stream would read the zeros
        got = op(late.copy_(inputs[0]), *inputs[1:], backend=backend)
    torch.cuda.synchronize()
    assert_same([got], [want])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@backends
@some_ops
def test_tensors_on_another_device_than_the_current_one(backend, op):
    for _ in range(2):
        verify(op, [t.to("cuda:1") for t in op.inputs((64,))], backend=backend)
    assert torch.cuda.current_device() == 0


@ops("swiglu", "gate_up", layouts=(None, "gate_up"))
def test_fifty_token_counts_compile_a_handful_of_variants(op, monkeypatch):
    from triton import knobs

    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["fn"].name))
    first, *rest = op.inputs((2500,), 1024, 256, torch.float16, bias=False)
    for tokens in (n * n for n in range(1, 51)):
        sliced = [t[:tokens] for t in (first, *rest)] if op.kind == "swiglu" else [first[:tokens], *rest]
        step(lambda *args: op(*args, activation="relu", backend="triton"), sliced)
    assert len(compiled) <= (4 if op.kind == "swiglu" else 8), compiled


def test_kernels_have_readable_names_and_packed_backward_is_one_kernel():
    op = functools.partial(Op("swiglu", "gate_up"), backend="triton")
    (x,) = leaves(op.func.inputs())
    dy = torch.randn_like(op(x))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(op(x), x, dy)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert kernels == ["swiglu_forward", "swiglu_backward"]


@pytest.mark.parametrize("tokens", [1024, 8192])
def test_recomputing_never_needs_more_memory(tokens):
    def working(op):
        inputs = leaves(op.inputs((tokens,), 14336, 4096, bias=False))
        dy = torch.randn_like(inputs[0])
        return step_memory(lambda: op(*inputs), lambda y: torch.autograd.grad(y, inputs, dy)).working

    assert working(Op("recompute", None)) <= working(Op("mlp", None))


@product_ops
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 4096, 14336), (300, 896, 4864), (4099, 2048, 8192)])
def test_model_shapes(op, tokens, hidden, width):
    inputs = op.inputs((tokens,), width, hidden, bias=False)
    dy = torch.randn_like(op(*inputs))
    assert_same(verify(op, inputs, dy=dy, floor=0), step(op, inputs, dy)[0])
