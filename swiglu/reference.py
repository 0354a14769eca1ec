"""The operators in plain torch: the definition that every kernel is held to.

These run on any device, and autograd differentiates them to any order. On float64 inputs they are the oracle.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.activation import GELU_CUBIC, GELU_LINEAR, Activation, resolve
from swiglu.layout import rows, split


def swiglu(gate: Tensor, up: Tensor, *, activation: str | Activation = "silu") -> Tensor:
    """act(gate) · (up + up_offset), computed in float32 or wider and rounded once."""
    return product(gate, up, resolve(activation)).to(gate.dtype)


def swiglu_packed(x: Tensor, *, layout: str, activation: str | Activation = "silu") -> Tensor:
    return swiglu(*split(x, layout), activation=activation)


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    w: Tensor,
    w_down: Tensor,
    b: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    layout: str,
    activation: str | Activation = "silu",
) -> Tensor:
    """out[t] = Σⱼ weights[t, j] · (the MLP of expert index[t, j] on x[t]).

    Every expert runs on every token, so no shape depends on the routing. Time and memory grow with experts · tokens.
    """
    is_chosen = rows(index) == torch.arange(w.shape[0], device=x.device)[:, None, None]  # It is [experts, tokens, k].
    is_used = is_chosen.any(2, keepdim=True)
    # These are masks and not factors of zero, so that a NaN reaches only the tokens and experts that it belongs to.
    h = _each_linear(torch.where(is_used, rows(x), 0), w, b)
    by_expert = _each_linear(swiglu_packed(h, layout=layout, activation=activation), w_down, b_down)
    share = torch.where(is_chosen, upcast(rows(weights)), 0).sum(2, keepdim=True)
    out = torch.where(is_used, share * by_expert, 0).sum(0)
    return out.to(by_expert.dtype).reshape(*x.shape[:-1], w_down.shape[1])


def _each_linear(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    return x @ w.transpose(1, 2) if b is None else torch.baddbmm(b[:, None], x, w.transpose(1, 2))


def product(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """act(gate) · (up + up_offset). Not yet rounded."""
    g, u = _operands(gate, up, activation)
    return _act(g, activation) * u


def gate_gradient(dy: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """dy · act′(gate) · (up + up_offset), and zero where the gate was capped. Not yet rounded."""
    g, u = _operands(gate, up, activation)
    d_gate = _slope(g, activation) * u * dy
    return d_gate if activation.limit is None else d_gate.masked_fill(upcast(gate) > activation.limit, 0)


def up_gradient(dy: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """dy · act(gate), and zero where up was clamped. Not yet rounded."""
    g, _ = _operands(gate, up, activation)
    d_up = _act(g, activation) * dy
    return d_up if activation.limit is None else d_up.masked_fill(upcast(up).abs() > activation.limit, 0)


def upcast(x: Tensor) -> Tensor:
    """`x` in the dtype that sums and activations are computed in."""
    return x if x.dtype == torch.float64 else x.float()


def _operands(gate: Tensor, up: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    g, u = upcast(gate), upcast(up)
    if (limit := activation.limit) is not None:
        # Not torch.clamp: whether that passes the gradient of a value exactly at the limit depends on torch's version.
        g, u = g.masked_fill(g > limit, limit), u.masked_fill(u > limit, limit).masked_fill(u < -limit, -limit)
    return g, u + activation.up_offset if activation.up_offset else u


def _act(g: Tensor, activation: Activation) -> Tensor:
    if activation.name == "relu":
        return F.relu(g)
    if activation.name == "gelu":
        return g * _normal_cdf(g)
    if activation.name == "gelu_tanh":
        return g * torch.sigmoid(g * (GELU_LINEAR + GELU_CUBIC * g * g))
    if activation.alpha == 1:
        return F.silu(g)
    # torch.sigmoid is zero below −88.7, where a bfloat16 result still has digits: gpt-oss gets there at gate −53.
    return g * F.logsigmoid(activation.alpha * g).exp()


def _slope(g: Tensor, activation: Activation) -> Tensor:
    if activation.name == "relu":
        return torch.where(g > 0, 1.0, F.relu(g))  # zero, or the NaN that came in
    if activation.name == "gelu":
        return _normal_cdf(g) + g * torch.exp(-0.5 * g * g) / math.sqrt(2 * math.pi)
    if activation.name == "gelu_tanh":
        z, g_dz = g * (GELU_LINEAR + GELU_CUBIC * g * g), g * (GELU_LINEAR + 3 * GELU_CUBIC * g * g)
    else:
        z = g_dz = activation.alpha * g
    # (g·σ(z))′ = σ(z)·(1 + g·z′·σ(−z))
    return torch.sigmoid(z) * (1 + g_dz * torch.sigmoid(-z))


def _normal_cdf(g: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-g / math.sqrt(2))
