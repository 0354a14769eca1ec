"""What only a GPU can show: real shapes, graphs, waits, memory, and reads out of bounds."""

import contextlib

import pytest
import torch
from contract import sanitizer
from contract.harness import assert_same, assert_same_in_a_graph, leaves, randn, step

from swiglu.bench.timing import step_memory
from swiglu.kernels import backends as table

from .harness import (
    BACKEND_NAMES,
    OSS,
    QWEN,
    Layer,
    backends,
    gemms_in,
    kernels_started,
    layers,
    poisoned,
    uneven,
    verify,
    with_groups,
)

pytestmark = pytest.mark.gpu
kernels = pytest.mark.parametrize("backend", [name for name in BACKEND_NAMES if name != "torch"])

# Each has its layer, hidden size, width, experts and k. Fewer experts than the model's keep the oracle small.
MODELS = {
    "qwen3": (QWEN, 2048, 768, 10, 8),
    "qwen3_next": (QWEN, 2048, 512, 14, 10),
    "gpt_oss": (OSS, 2880, 2880, 5, 4),
    "mixtral": (QWEN, 4096, 14336, 2, 2),
}
LARGE = ("gpt_oss", "mixtral")  # Their float64 oracles take several GB even so, and must not run side by side.
large = pytest.mark.xdist_group("large")


@pytest.fixture(autouse=True)
def empty_cache():
    yield
    torch.cuda.empty_cache()


@kernels
@pytest.mark.parametrize("model", [pytest.param(name, marks=[large] * (name in LARGE)) for name in MODELS])
@pytest.mark.parametrize("tokens", [1, 8, 67, 1031])
def test_model_shapes(backend, model, tokens):
    layer, hidden, width, experts, k = MODELS[model]
    index = uneven(tokens, k, experts)
    inputs = layer.inputs(index, experts, hidden, width)
    with gemms_in(backend) if tokens > 1 else contextlib.nullcontext():
        verify(layer, index, inputs, backend, floor=0, gradients=tokens > 8)


@kernels
@pytest.mark.parametrize(
    "layer", [QWEN, OSS, Layer("up_gate", bias=True, transposed=True)], ids=["plain", "gpt_oss", "transposed halves"]
)
@pytest.mark.parametrize(("hidden", "width"), [(248, 120), (376, 280)])
@pytest.mark.parametrize("sizes", [[70, 0, 5], [401, 0, 70], [2350, 0, 70]], ids=["small", "medium", "large"])
def test_each_table_of_tiles_with_ragged_edges(backend, layer, hidden, width, sizes):
    index = with_groups(sizes, k=2)
    with gemms_in(backend):
        verify(layer, index, layer.inputs(index, len(sizes), hidden, width), backend)


@kernels
@layers
def test_a_wide_layer_whose_rows_are_gathered_beforehand(backend, layer):
    index = with_groups([1100, 0, 63], k=3)  # The last slot is absent, so its row names no token.
    with gemms_in(backend), poisoned(integers=2**30):
        verify(layer, index, layer.inputs(index, 3, 72, 8200), backend)


@layers
@pytest.mark.parametrize(("tokens", "forward"), [(1024, "cute"), (5, "triton")])
def test_a_hoppers_default_is_cute_but_for_tiny_groups_even_for_a_sums_gradient(layer, tokens, forward):
    if "cute" not in table.defaults(torch.device("cuda"), torch.bfloat16):
        pytest.skip("needs a Hopper and CuTe DSL")
    index = uneven(tokens, 2, 8)
    inputs = layer.inputs(index, 8)
    with kernels_started() as names:
        layer.on(index, None)(*leaves(inputs)).sum().backward()
    gate_up, linear, wgrad = f"{forward} GroupedGateUp", f"{forward} GroupedLinear", "cute GroupedWgrad"
    gemms = [name for name in names if "Grouped" in name]
    assert gemms == [gate_up, linear, "cute GroupedDownBackward", wgrad, linear, wgrad]
    verify(layer, index, inputs, None)


def both_modes(layer, index, inputs, dy, backend):
    with torch.no_grad():
        out = layer.on(index, backend)(*inputs)
    return [out, *step(layer.on(index, backend), inputs, dy)[0]]


@backends
@pytest.mark.parametrize("tokens", [2, 300], ids=["decoded", "sorted"])
def test_nothing_waits_for_the_gpu(backend, tokens):
    index = uneven(tokens, 2, 8)
    inputs = OSS.inputs(index, 8)
    dy = torch.randn_like(inputs[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = both_modes(OSS, index, inputs, dy, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got[1:], verify(OSS, index, inputs, backend, dy=dy))


@backends
@layers
@pytest.mark.parametrize("tokens", [2, 300], ids=["decoded", "sorted"])
def test_a_cuda_graph_is_replayed_with_another_routing(backend, layer, tokens):
    index = uneven(tokens, 2, 8)
    inputs = layer.inputs(index, 8)
    dy = torch.randn_like(inputs[0])
    both_modes(layer, index, inputs, dy, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = both_modes(layer, index, inputs, dy, backend)
    for other in (torch.full_like(index, 5), torch.randint_like(index, -3, 11), uneven(tokens, 2, 8)):
        index.copy_(other)
        graph.replay()
        assert_same(got, both_modes(layer, index, inputs, dy, backend))


@backends
def test_the_current_stream_is_used(backend):
    index = uneven(300, 2, 6)
    inputs, late = QWEN.inputs(index, 6), torch.full_like(index, -1)
    want = QWEN.on(index, backend)(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # A launch on any other stream would find every expert absent.
        got = QWEN.on(late.copy_(index), backend)(*inputs)
    torch.cuda.synchronize()
    assert_same([got], [want])


@layers
@pytest.mark.parametrize("tokens", [1, 9, 100])
def test_layers_that_overlap_by_pdl_give_what_they_give_one_at_a_time(layer, tokens):
    """Each layer reads the one before, and reuses its freed buffers. A graph leaves no gap between their kernels."""
    indices = [uneven(tokens, 2, 8) for _ in range(24)]
    first, *rest = layer.inputs(indices[0], 8, 1024, 512)

    def chain(pause):
        outputs = [first]
        for index in indices:
            outputs.append(layer.on(index, None)(outputs[-1], *rest))
            pause()
            if len(outputs) % 3 == 0:  # This keeps the values finite, and puts one of torch's kernels in the chain.
                outputs[-1] = torch.nn.functional.normalize(outputs[-1]) * 32
        return outputs

    assert_same_in_a_graph(chain)


def test_a_step_holds_no_more_than_it_must():
    tokens, k, experts, hidden, width = 4096, 8, 16, 1024, 512
    index = uneven(tokens, k, experts)
    inputs = leaves(QWEN.inputs(index, experts, hidden, width))
    dy, y_bytes = torch.randn_like(inputs[0]), 2 * tokens * k * width
    memory = step_memory(lambda: QWEN.on(index)(*inputs), lambda out: torch.autograd.grad(out, inputs, dy))
    assert 2 * y_bytes <= memory.saved <= 2.02 * y_bytes  # That is h, and the routing.
    # The result is a quarter of y. Beside it are h, y, and either the down GEMM's rows or h's gradient.
    assert memory.peak <= 5.35 * y_bytes


@large
@kernels
@layers
def test_stacks_of_more_than_two_billion_elements(backend, layer):
    experts, size = 513, 2048  # w_down has 2³¹ + 2²² elements, and w twice as many.
    if torch.cuda.mem_get_info()[0] < 36 * 2**30:
        pytest.skip("needs 36 GiB of free GPU memory")
    picks, index = torch.tensor([0, 256, experts - 1], device="cuda"), uneven(200, 2, 3)
    small = layer.inputs(index, 3, size, size)
    large = small[:2]
    for t in small[2:]:
        stack = torch.empty_strided((experts, *t.shape[1:]), t.stride(), dtype=t.dtype, device="cuda").zero_()
        large.append(stack.index_copy_(0, picks, t))
    dy = randn(200, size)
    got, _ = step(layer.on(picks[index], backend), large, dy)
    assert not any(gradient[experts - 2].any() for gradient in got[3:])
    got = [*got[:3], *[gradient[picks] for gradient in got[3:]]]
    last = torch.tensor([[2, 1]], device="cuda")
    got.append(layer.on(picks[last], backend)(large[0][:1], large[1][:1], *large[2:]))
    del large, stack
    torch.cuda.empty_cache()
    want = [
        *verify(layer, index, small, backend, dy=dy),
        layer.on(last, backend)(small[0][:1], small[1][:1], *small[2:]),
    ]
    for g, w in zip(got, want, strict=True):
        assert (g.float() - w.float()).norm() <= 2**-7 * w.float().norm()


@kernels
@pytest.mark.parametrize("tool", [None, *sanitizer.TOOLS])
def test_ragged_groups_in_poisoned_buffers_under_the_sanitizer(backend, tool):
    assert "9 steps are finite" in sanitizer.output_of(tool, "experts.ragged", backend)
