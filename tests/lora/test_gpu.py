"""What only a GPU can show: real shapes, graphs, waits and memory."""

import pytest
import torch
from experts.harness import BACKEND_NAMES, gemms_in, kernels_started

from swiglu.bench.timing import step_memory
from swiglu.kernels import backends as table

from .harness import DENSE, LIKE_OSS, ROUTED, Dense, Routed, assert_same, both, every_route, leaves, step, usual, verify

pytestmark = pytest.mark.gpu
backends = pytest.mark.parametrize("backend", [*BACKEND_NAMES, None])


@pytest.mark.parametrize("backend", ["triton", None])
@pytest.mark.parametrize(
    ("case", "tokens", "hidden", "width"),
    [
        pytest.param(DENSE, 4099, 1024, 3072, id="mlp"),
        pytest.param(DENSE, 5, 896, 4864, id="mlp, few tokens"),
        pytest.param(ROUTED, 1031, 2048, 768, id="qwen3"),
        pytest.param(ROUTED, 3, 2048, 768, id="qwen3, few tokens"),
        pytest.param(Routed((16, 16), LIKE_OSS), 531, 2880, 2880, id="gpt_oss", marks=pytest.mark.xdist_group("large")),
    ],
)
def test_model_shapes_give_the_same_bits_each_time(backend, case, tokens, hidden, width):
    t = case.inputs((tokens,), hidden, width)
    got = verify(case, t, backend, floor=0 if tokens > 100 else 1)
    for _ in range(3):
        assert_same(step(case.on(backend), t), got)


def test_a_hoppers_default_adds_the_adapters_in_cutes_gemms():
    if "cute" not in table.defaults(torch.device("cuda"), torch.bfloat16):
        pytest.skip("needs a Hopper and CuTe DSL")
    with kernels_started(adapted=True) as names:
        step(DENSE.on(None), DENSE.inputs((4096,), 896, 4864))
    assert names == ["cute GateUp", "cute DownBackward"]
    with gemms_in("cute", adapted=True):
        step(ROUTED.on(None), ROUTED.inputs((1031,), 2048, 768))


@backends
@every_route
def test_nothing_waits_for_the_gpu(backend, case):
    t = case.inputs()
    dy = torch.randn_like(t["x"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = step(case.on(backend), t, dy=dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, step(case.on(backend), t, dy=dy))


@backends
@every_route
def test_a_cuda_graph_is_replayed_with_other_adapters_tokens_and_routing(backend, case):
    t, fresh = case.inputs(), case.inputs()
    dy = torch.randn_like(t["x"])
    want, graph = step(case.on(backend), fresh, dy=dy), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture fails on any wait for the GPU, and misses work on another stream.
        got = step(case.on(backend), t, dy=dy)
    for name, values in fresh.items():
        t[name].copy_(values)
    graph.replay()
    assert_same(got, want)


def test_each_replay_of_a_cuda_graph_draws_new_masks():
    """The output is linear in down's B, so that matrix times its gradient is the adapter's share of the loss."""
    case = Dense(dropouts={"gate": 0.5, "up": 0.5, "down": 0.5})
    t = case.inputs(dtype=torch.float32)
    t["w_down"].zero_()
    dy, graph, outputs = torch.ones_like(t["x"]), torch.cuda.CUDAGraph(), []
    step(case.on(None), t, dy=dy)
    with torch.cuda.graph(graph):
        got = step(case.on(None), t, dy=dy)
    for _ in range(2):
        graph.replay()
        outputs.append(got["out"].clone())
        torch.testing.assert_close((got["B_down"] * t["B_down"]).sum(), got["out"].sum(), rtol=1e-3, atol=1e-2)
    assert not torch.equal(*outputs)


@both
def test_inductor_in_one_graph(case):
    torch.compiler.reset()
    verify(case, case.inputs(), function=torch.compile(case.on(None), fullgraph=True))


@every_route
def test_a_step_saves_little_beyond_the_pre_activations(case):
    tokens, hidden, width = 4096, 1024, 2048
    t = leaves(case.inputs((tokens,), hidden, width))
    dy, needed = torch.randn_like(t["x"]), [t[name] for name in usual(t)]
    memory = step_memory(lambda: case(t), lambda out: torch.autograd.grad(out, needed, dy))
    h_bytes = 0 if getattr(case, "recompute", False) else 2 * tokens * (2 if case is ROUTED else 1) * 2 * width
    assert h_bytes <= memory.saved <= h_bytes + 4 * 2**20
