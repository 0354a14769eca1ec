import contextlib
import copy
import importlib
import io
import math

import pytest
import torch
import torch.nn.functional as F
from contract.harness import launches
from stored.modules import LlamaLike
from torch import nn

from swiglu import Activation, flex, patch
from swiglu.formats import quantize_weight
from swiglu.functional import mlp_fp8
from swiglu.kernels import costs, plans
from swiglu.kernels.backends import BACKENDS, defaults
from swiglu.kernels.cute.gemm import tiles as cute_tiles
from swiglu.kernels.interface import tma_can_store
from swiglu.kernels.launcher import is_hopper
from swiglu.nn import GatedMLP
from swiglu.ops import mlp_plans
from swiglu.ops.elementwise import Options
from swiglu.ops.gemm import FEW_TOKENS
from swiglu.ops.mlp import Operands
from swiglu.ops.mlp_plans import WEIGHT_ONLY_TOKENS
from swiglu.ops.operator import Allocator

from .harness import DEVICE, E4M3, backends, randn, tensor


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def gated(bias=False, width=120, **options):
    return GatedMLP(64, width, bias, device=DEVICE, dtype=torch.bfloat16, **options)


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def saved_and_loaded(module, into):
    torch.save(module.state_dict(), file := io.BytesIO())
    into.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return into


def test_the_delayed_scale_is_the_largest_recent_one_times_the_margin():
    delayed = flex.DelayedScale(history=2, margin=1.5, device=DEVICE)
    assert delayed.expected_scale is None
    predictions = []
    for actual in (math.inf, 4, 2, math.nan, 1e-30, math.inf, 1, 1):
        delayed.update(tensor(actual))
        predictions.append(delayed.expected_scale)
    assert [p.item() for p in predictions] == [1, 6, 6, 6, 6, 6, 3, 1.5]


def test_the_delayed_scales_state_dict_round_trips():
    delayed = flex.DelayedScale(device=DEVICE)
    assert saved_and_loaded(delayed, flex.DelayedScale()).expected_scale is None
    delayed.update(tensor(0.1234567))
    assert saved_and_loaded(delayed.half(), flex.DelayedScale()).expected_scale.item() == pytest.approx(0.2469134)


@pytest.mark.parametrize("options", [{"history": 0}, {"margin": 0}, {"margin": math.nan}], ids=str)
def test_a_delayed_scale_that_could_not_work_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        flex.DelayedScale(**options)


@backends
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (17,), (300,)], ids=str)
@pytest.mark.parametrize("delayed", [False, True])
def test_it_is_the_mlp_to_within_fp8s_error(backend, shape, delayed):
    mlp, x = gated(bias=True, activation="gpt_oss"), randn(*shape, 64, scale=3)
    narrow = flex.FlexMLP.from_module(mlp, delayed=delayed, backend=backend)
    for _ in range(2):  # the second call has a history
        y = narrow(x)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        assert x.numel() == 0 or 0.01 < error(y, mlp(x)) < 0.08


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("patched", [False, True])
def test_a_few_tokens_in_16_bits_are_not_quantised(backend, dtype, patched):
    """So all of their error is the weights'. The width needs padding."""
    has_cute = backend in (None, "cute") and "cute" in defaults(torch.device(DEVICE), dtype)
    most = FEW_TOKENS if has_cute and not patched else WEIGHT_ONLY_TOKENS  # Only `FlexMLP` pads the whole width.
    mlp, x = gated(bias=True).to(dtype), randn(most + 1, 64, dtype=dtype)
    rounded = copy.deepcopy(mlp).float()
    for layer in rounded.children():
        layer.weight.copy_(quantize_weight(layer.weight).dequantize()[:, : layer.in_features])
    if patched:
        (narrow := LlamaLike(64, 120, bias=True).to(DEVICE, dtype)).load_state_dict(mlp.state_dict())
        patch(narrow, fp8=True, backend=backend)
    else:
        narrow = flex.FlexMLP.from_module(mlp, backend=backend)
    want = rounded(x.float())
    for tokens in (1, most):
        with launches() as started:
            assert error(narrow(x[:tokens]), want[:tokens]) < 0.008
        assert backend == "torch" or [type(t).__name__ for _, t in started] == ["GateUp", "Linear"]
    assert error(narrow(x), want) > 0.015


@pytest.mark.parametrize(
    "tokens, hidden, width, backend, is_short",
    [
        (256, 2304, 5760, None, True),
        (257, 2304, 5760, None, False),
        (200, 2048, 5464, None, False),
        (128, 4096, 14336, "cute", True),
        (192, 4096, 14336, None, False),
        (64, 8192, 28672, None, True),
        (65, 2304, 5760, "triton", False),
    ],
)
def test_with_cute_a_small_mlp_leaves_more_tokens_unquantised(tokens, hidden, width, backend, is_short, monkeypatch):
    monkeypatch.setattr("swiglu.kernels.backends.defaults", lambda device, dtype: ["cute", "triton"])
    x, w = torch.empty(tokens, hidden, device="meta"), torch.empty(width, hidden, dtype=E4M3, device="meta")
    assert (
        mlp_plans._is_short(Operands(x, w, w, None, None, w.T, None), Options(Activation(), None, backend)) == is_short
    )


def test_one_compiled_graph_serves_both_routes():
    torch.compiler.reset()
    narrow = flex.FlexMLP.from_module(gated(bias=True))
    compiled = torch.compile(narrow, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((3, "default"), (FEW_TOKENS + 7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x := randn(tokens, 64)), narrow(x))


@backends
def test_by_default_an_outlier_is_not_clipped_and_touches_no_other_token(backend):
    mlp, x = gated(), randn(300, 64)
    narrow = flex.FlexMLP.from_module(mlp, backend=backend)
    before = narrow(x)
    x[0], x[1, 0] = 1000 * x[0], math.nan
    after = narrow(x)
    assert torch.equal(after[2:], before[2:])
    assert after[1].isnan().all()
    assert error(after[0], mlp(x[0])) < 0.1


@backends
@pytest.mark.parametrize("activation", ["silu", "relu", "gpt_oss"])
@pytest.mark.parametrize(("tokens", "delayed"), [(3, False), (300, False), (300, True)])
def test_an_inf_makes_its_token_nan_and_no_other(backend, activation, tokens, delayed):
    narrow = flex.FlexMLP.from_module(gated(activation=activation), delayed=delayed, backend=backend)
    x = randn(tokens, 64)
    x[0, 5], x[1, 7] = math.inf, -math.inf
    for _ in range(2):  # The second call has a history.
        y = narrow(x)
        assert y[:2].isnan().all() and y[2:].isfinite().all()


@pytest.mark.parametrize(("tokens", "delayed"), [(3, False), (300, True)])
def test_an_output_of_another_size(tokens, delayed):
    mlp, x = gated(bias=True), randn(2, tokens, 64)
    mlp.down_proj = nn.Linear(120, 32, device=DEVICE, dtype=torch.bfloat16)
    narrow = flex.FlexMLP.from_module(mlp, delayed=delayed)
    loaded = saved_and_loaded(narrow, flex.FlexMLP(64, 120, True, output_size=32, delayed=delayed, device=DEVICE))
    assert error(loaded(x), mlp(x)) < 0.08


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_exported(bias, strict):
    narrow, x = flex.FlexMLP.from_module(gated(bias=bias)), randn(5, 64)
    program = torch.export.export(narrow, (x,), strict=strict)
    assert "swiglu.mlp" in str(program.graph)
    assert torch.equal(program.module()(x), narrow(x))
    assert torch.equal(program.run_decompositions().module()(x), narrow(x))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_a_cuda_graph_follows_a_load(tokens):
    narrow, other = (flex.FlexMLP.from_module(gated(bias=True)) for _ in range(2))
    narrow(x := randn(tokens, 64))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = narrow(x)
    narrow.load_state_dict(other.state_dict())
    plans.clear()
    litter = [torch.full((n,), 1e9, device=DEVICE) for n in (1, 64, 256, 4096) * 50]  # This takes any freed memory.
    graph.replay()
    assert litter and torch.equal(y, other(x))


def test_vmap():
    narrow, x = flex.FlexMLP.from_module(gated()), randn(2, 3, 64)
    assert torch.equal(torch.vmap(narrow)(x), narrow(x))


@backends
@pytest.mark.parametrize("tokens", [1, 5, 130, 300])
@pytest.mark.parametrize("layout", [None, "gate_up"])
def test_weights_whose_width_was_not_padded(backend, tokens, layout):
    mlp, x = gated(bias=True, width=203), randn(tokens, 64)
    w_gate, w_up, w_down = (quantize_weight(layer.weight) for layer in mlp.children())
    b_gate, b_up, b_down = (layer.bias for layer in mlp.children())
    if layout:
        both = quantize_weight(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
        w_gate, w_up, b_gate, b_up = both, None, torch.cat([b_gate, b_up]), None
    options = {"layout": layout, "activation": mlp.activation, "backend": backend}
    got = mlp_fp8(x, w_gate, w_up, w_down, b_gate, b_up, b_down, **options)
    # With CuTe, the padded module would keep 130 tokens in 16 bits, which at this width are quantised.
    assert error(got, flex.FlexMLP.from_module(mlp, backend=backend or "torch")(x)) < 0.02


@pytest.mark.parametrize("backend", ["triton", pytest.param("cute", marks=pytest.mark.gpu)])
def test_tma_stores_the_mlps_own_y_at_an_odd_width(backend, monkeypatch):
    device = torch.device(DEVICE)
    if BACKENDS[backend].refusal(device, torch.bfloat16) or not is_hopper(device):
        pytest.skip("needs this backend, and a Hopper or the interpreter")
    mlp, x, answers = gated(bias=True, width=203), randn(300, 64), []
    want = flex.FlexMLP.from_module(mlp, backend="torch")(x)
    fused = flex.FlexMLP.from_module(mlp, backend=None if backend == "cute" else backend)  # CuTe cannot quantise rows.
    planner = importlib.import_module(f"swiglu.kernels.{backend}.gemm.gate_up")
    monkeypatch.setattr(planner, "tma_can_store", lambda *args: answers.append(tma_can_store(*args)) or answers[-1])
    new = Allocator.new
    monkeypatch.setattr(Allocator, "new", lambda *args: new(*args).fill_(math.nan))  # The padding has to be zeroed.
    plans.clear()
    try:
        with costs.forced(cute_tiles.GATE_UP_FP8[0]) if backend == "cute" else contextlib.nullcontext():
            assert error(fused(x), want) < 0.02
    finally:
        plans.clear()
    assert answers == [True]


def test_delayed_scaling_clips_a_jump_once_and_then_follows():
    mlp, x = gated(), randn(300, 64)
    narrow = flex.FlexMLP.from_module(mlp, delayed=flex.DelayedScale(history=4))
    errors = [error(narrow(size * x), mlp(size * x)) for size in (1, 1, 30, 30)]
    assert errors[2] > 0.5 and max(errors[:2] + errors[3:]) < 0.08


def test_half_the_memory_and_a_state_dict_that_round_trips():
    mlp, x = GatedMLP(256, 512, True, device=DEVICE, dtype=torch.bfloat16), randn(300, 256)
    narrow = flex.FlexMLP.from_module(mlp, delayed=True)
    assert sum(t.nbytes for t in narrow.buffers()) < 0.52 * sum(t.nbytes for t in mlp.parameters())
    narrow(x)
    loaded = saved_and_loaded(narrow, flex.FlexMLP(256, 512, True, delayed=True, device=DEVICE))
    recast = copy.deepcopy(narrow).half().cpu().to(DEVICE, torch.bfloat16)
    assert {name: t.dtype for name, t in recast.state_dict().items()} == {
        **dict.fromkeys(("gate_up_weight", "down_weight"), E4M3),
        **dict.fromkeys(("gate_up_scale", "gate_up_bias", "down_scale", "down_bias", "delayed.history"), torch.float32),
    }
    want = narrow(x)
    assert torch.equal(loaded(x), want) and torch.equal(recast(x), want)


class Phi(nn.Module):
    def __init__(self, activation_fn, twist=lambda gate, up: (gate, up)):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Linear(64, 256, device=DEVICE), nn.Linear(128, 64, False, DEVICE)
        self.activation_fn, self.twist = activation_fn, twist

    def forward(self, x):
        gate, up = self.twist(*self.gate_up_proj(x).chunk(2, -1))
        return self.down_proj(self.activation_fn(gate) * up)


@pytest.mark.parametrize(
    ("function", "name"), [(nn.SiLU(), "silu"), (nn.GELU(), "gelu"), (nn.GELU("tanh"), "gelu_tanh"), (F.relu, "relu")]
)
def test_the_activation_is_read_from_the_module(function, name):
    mlp, x = Phi(function), randn(9, 64, dtype=torch.float32)
    narrow = flex.FlexMLP.from_module(mlp)
    assert narrow.activation == Activation(name)
    assert error(narrow(x), mlp(x)) < 0.08


def test_a_module_that_computes_something_else_is_refused():
    clamped = Phi(nn.SiLU(), lambda gate, up: (gate.clamp(max=7), up.clamp(-7, 7)))
    assert flex.FlexMLP.from_module(clamped, activation=Activation(limit=7)).activation.limit == 7
    hooked = gated()
    hooked.up_proj.register_forward_hook(lambda *args: None)
    for mlp, words in [
        (clamped, "does not compute"),
        (Phi(nn.SiLU(), lambda gate, up: (up, gate)), "does not compute"),
        (Phi(nn.Mish()), "pass activation="),
        (hooked, "up_proj is not a plain"),
        (nn.Linear(4, 4), "Linear has no gate_proj"),
        (GatedMLP(24, 32), "multiple of 16"),
    ]:
        with pytest.raises(ValueError, match=words):
            flex.FlexMLP.from_module(mlp)
    with pytest.raises(ValueError, match=r"\(2, 32\).*takes \[\.\.\., 64\]"):
        flex.FlexMLP.from_module(gated())(randn(2, 32))


@pytest.mark.parametrize("delayed", [False, True])
def test_compiled(delayed):
    torch.compiler.reset()
    narrow = flex.FlexMLP.from_module(gated(bias=True), delayed=delayed)
    compiled = torch.compile(
        copy.deepcopy(narrow), fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    for tokens in (300, 310, 3):
        x = randn(tokens, 64)
        assert error(compiled(x), narrow(x)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "delayed"), [(1, False), (300, False), (300, True)])
def test_cuda_graphs(tokens, delayed):
    narrow, x = flex.FlexMLP.from_module(gated(bias=True), delayed=delayed), randn(tokens, 64)
    narrow(x)
    twin = copy.deepcopy(narrow)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = narrow(x)
    for _ in range(3):
        x.mul_(1.5)
        graph.replay()
        assert torch.equal(y, twin(x))
