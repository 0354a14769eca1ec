"""Which code is read as a gated MLP, and which near misses are not."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import swiglu

from .forms import Casting, Clamped, Numbered, patched_and_stock, with_forward
from .small import assert_same_results


def of_gate_and_up(product, **attributes):
    return with_forward(lambda m, x: m.w2(product(m.w1(x), m.w3(x))), **attributes)


def multiplies_in_place(gate, up):
    h = F.silu(gate)
    h *= up
    return h


def scales_an_alias(gate, up):
    alias = gate
    alias *= 1.702
    return gate * torch.sigmoid(alias * 1.702) * up


def catches_the_refusal(gate, up):
    try:
        up = up.tanh()
    except Exception:
        return F.silu(gate) * up
    return F.silu(gate) * up


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate):
        return F.relu(gate)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, up):
        return up

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


READ = {
    "gelu": lambda g, u: F.gelu(g) * u,
    "gelu_tanh": lambda g, u: torch.mul(u, F.gelu(g, approximate="tanh")),
    "relu": lambda g, u: F.relu(u, inplace=True) * g,
    "silu": multiplies_in_place,
    "silu with alpha 2.0": lambda g, u: u * g * (2 * g).sigmoid(),
    "silu with limit 1.0": lambda g, u: F.silu(torch.clamp(g, None, 1)) * u.clip(-1, 1),
    "gelu with up_offset -0.5": lambda g, u: F.gelu(g.clamp(max=math.inf)) * (-0.5 + u.clamp(-math.inf, math.inf)),
}
NOT_READ = {
    "a clamp after the activation": lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7),
    "a clamp of the gate only": lambda g, u: F.silu(g.clamp(max=7)) * u,
    "a clamp of up only": lambda g, u: F.silu(g) * u.clamp(-7, 7),
    "a floor under the gate": lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7),
    "two limits": lambda g, u: F.silu(g.clamp(max=7)) * u.clamp(-8, 8),
    "a limit of zero": lambda g, u: F.silu(g.clamp(max=0)) * u.clamp(0, 0),
    "a tensor as the limit": lambda g, u: F.silu(g.clamp(max=torch.tensor(7.0))) * u.clamp(-7, 7),
    "an offset before the clamp": lambda g, u: F.silu(g.clamp(max=7)) * (u + 1).clamp(-7, 7),
    "a scaled offset": lambda g, u: F.silu(g) * torch.add(u, 1, alpha=2),
    "a sigmoid of the unclamped gate": lambda g, u: g.clamp(max=7) * torch.sigmoid(g) * u.clamp(-7, 7),
    "soft caps": lambda g, u: F.silu(7 * torch.tanh(g / 7)) * (7 * torch.tanh(u / 7)),
    "a plain sigmoid": lambda g, u: torch.sigmoid(g) * u,
    "the gate twice": lambda g, u: F.silu(g) * g,
    "a scale in place": scales_an_alias,
    "a write that the result does not show": lambda g, u: (F.silu(g) * u, u.mul_(2))[0],
    "a dropout of up": lambda g, u: F.silu(g) * F.dropout(u),
    "a cast to a fixed dtype": lambda g, u: (F.silu(g) * u).to(torch.float32),
    "a branch on the dtype": lambda g, u: F.silu(g) * (u.clamp(-9, 9) if u.dtype == torch.float16 else u),
    "a branch on a size": lambda g, u: F.silu(g) * (-u if u.shape[0] == 1 else u),
    "a branch on the type": lambda g, u: F.silu(g) * (-u if isinstance(u, torch.Tensor) else u),
    "a caught error": catches_the_refusal,
    "a backward of its own": lambda g, u: StraightThrough.apply(g) * u,
    "only a backward of its own": lambda g, u: F.silu(g) * Reversed.apply(u),
}


def reason(mlp):
    cls = type(mlp)
    with pytest.warns(UserWarning, match="changed nothing"):
        report = swiglu.patch(mlp)
    assert type(mlp) is cls
    return report.left[""]


@pytest.mark.parametrize("activation", READ)
def test_read(activation):
    mlp, stock = patched_and_stock(of_gate_and_up(READ[activation]))
    assert swiglu.patch(mlp).patched[""] == f"Custom; {activation}, fused whole"
    assert_same_results(mlp, stock)


@pytest.mark.parametrize("name", NOT_READ)
def test_not_read(name):
    late = "which clamps after the activation" in reason(of_gate_and_up(NOT_READ[name]))
    assert late == (name == "a clamp after the activation")


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: FlopCounterMode(display=False), lambda: torch.device("meta")]
)
def test_the_callers_mode_does_not_matter(mode):
    mlps = nn.Sequential(Clamped(), Casting())
    with mode():
        assert len(swiglu.patch(mlps).patched) == 2


def test_halves_of_two_projections_or_along_another_dimension():
    def two(m, x):
        return m.fc2(F.silu(m.fc1(x).chunk(2, -1)[0]) * m.fc1(x).chunk(2, -1)[1])

    def by_rows(m, x):
        gate, up = m.fc1(x).chunk(2)
        return m.fc2(F.silu(gate) * up)

    for forward in (two, by_rows):
        assert "more than" in reason(with_forward(forward, Clamped))


def test_a_cast_to_another_layers_dtype():
    mlp = with_forward(lambda m, x: m.w2((F.silu(m.w1(x)) * m.w3(x)).to(m.w1.weight.dtype)))
    assert "depends on a dtype or a weight" in reason(mlp)


def test_an_up_that_would_be_broadcast():
    layers = {"gate_proj": nn.Linear(32, 48), "up_proj": nn.Linear(32, 1), "down_proj": nn.Linear(48, 32)}
    mlp = with_forward(lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x)), nn.Module, **layers)
    assert "differ in width" in reason(mlp)


def test_a_block_with_a_norm_and_a_residual_is_reported_and_left():
    mlp = with_forward(lambda m, x: x + Numbered.forward(m, m.norm(x)), norm=nn.LayerNorm(32))
    assert "more than" in reason(mlp)


def test_a_dropout_of_another_class_is_not_taken_for_one():
    mlp = Casting()
    mlp.dropout = nn.AlphaDropout(0.0)
    assert "it computes w2(dropout(" in reason(mlp)


def test_a_module_that_is_no_mlp_is_neither_run_nor_reported():
    calls = []
    model = with_forward(lambda m, x: calls.append(x), w4=nn.Linear(32, 32))
    with pytest.warns(UserWarning, match="Found no gated MLP"):
        swiglu.patch(model)
    assert not calls
    with pytest.warns(UserWarning, match="Found no gated MLP"):
        swiglu.patch(with_forward(lambda m, x: m.w2(m.w1(x) + m.w3(x))))


def test_layers_that_are_stacks_are_reported():
    layers = {"fc1": nn.Module(), "fc2": nn.Module()}
    for layer, shape in zip(layers.values(), [(4, 96, 32), (4, 32, 48)], strict=True):
        layer.weight = nn.Parameter(torch.zeros(shape))
    assert "stack of matrices" in reason(with_forward(Clamped.forward, Clamped, **layers))
