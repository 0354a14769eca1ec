"""The gated MLP as a module."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.utils.checkpoint import checkpoint

from swiglu import backends
from swiglu.activation import Activation, resolve
from swiglu.checks import is_dtensor, packed_output
from swiglu.functional import gate_up, gate_up_packed, mlp, mlp_packed, swiglu, swiglu_packed
from swiglu.layout import Layout

_PLAIN = (nn.Parameter, Tensor)


class GatedMLP(nn.Module):
    """down_proj(act(gate_proj(x)) · up_proj(x)), with the parameters and state dict of Llama's MLP.

    A projection that has become more than a plain `nn.Linear` (a LoRA adapter, a hook, quantised weights) is called as
    a module, and only what remains is fused.

    Args:
        hidden_size: The width of the input and the output.
        intermediate_size: The width of gate and up.
        bias: Whether the three projections have biases.
        activation, recompute, backend: As for `swiglu.mlp`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        activation: str | Activation = "silu",
        recompute: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        backends.check(backend)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.recompute, self.backend = resolve(activation), recompute, backend
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        return gated_mlp(x, *layers, None, self.activation, self.recompute, self.backend)

    def extra_repr(self) -> str:
        return f"activation={self.activation}, recompute={self.recompute}, backend={self.backend!r}"


def gated_mlp(
    x: Tensor,
    gate: nn.Module,
    up: nn.Module | None,
    down: nn.Module,
    layout: Layout | None,
    activation: Activation,
    recompute: bool,
    backend: str | None,
) -> Tensor:
    """The MLP of these projections, fused as far as they now allow. With a layout, `gate` is the packed one."""
    first, last = _gate_up_operands(gate, up), plain_linear(down)
    if first and last:
        w, w_up, b, b_up = first
        w_down, b_down = last
        if layout:
            return mlp_packed(
                x, w, w_down, b, b_down, layout=layout, activation=activation, recompute=recompute, backend=backend
            )
        return mlp(x, w, w_up, w_down, b, b_up, b_down, activation=activation, recompute=recompute, backend=backend)

    def through_modules(x: Tensor) -> Tensor:
        return down(_gated(x, gate, up, layout, activation, backend))

    if recompute and torch.is_grad_enabled():
        return checkpoint(through_modules, x, use_reentrant=False)
    return through_modules(x)


def _gated(
    x: Tensor, gate: nn.Module, up: Any, layout: Layout | None, activation: Activation, backend: str | None
) -> Tensor:
    if first := _gate_up_operands(gate, up):
        w, w_up, b, b_up = first
        if layout:
            return gate_up_packed(x, w, b, layout=layout, activation=activation, backend=backend)
        return gate_up(x, w, w_up, b, b_up, activation=activation, backend=backend)
    if layout:
        packed_output(gate, h := gate(x))
        return swiglu_packed(h, layout=layout, activation=activation, backend=backend)
    g, u = gate(x), up(x)
    if g.dtype != u.dtype:  # an adapter may answer in float32 beside a 16-bit layer
        dtype = torch.promote_types(g.dtype, u.dtype)
        g, u = g.to(dtype), u.to(dtype)
    return swiglu(g, u, activation=activation, backend=backend)


def _gate_up_operands(gate: nn.Module, up: nn.Module | None) -> tuple[Any, ...] | None:
    first, second = plain_linear(gate), (None, None) if up is None else plain_linear(up)
    return (first[0], second[0], first[1], second[1]) if first and second else None


def plain_linear(layer: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias, if calling `layer` is exactly `F.linear` on them, so that a kernel may stand in for it."""
    if type(layer) is not nn.Linear or is_hooked(layer) or _has_any_global_hook():
        return None
    if "forward" in layer.__dict__ and not has_own_forward(layer):
        return None
    # `layer.weight` takes a microsecond to find this dict. DataParallel and FSDP1 do set plain attributes instead.
    own: Any = layer._parameters
    weight, bias = (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)
    return (weight, bias) if type(weight) in _PLAIN or is_dtensor(weight) else None


def has_own_forward(layer: nn.Module, slot: str = "forward") -> bool:
    """Whether the instance has no such attribute but its class's `forward`, which unwrapping often leaves there."""
    if slot not in layer.__dict__:
        return True
    method = layer.__dict__[slot]
    return isinstance(method, MethodType) and method.__func__ is type(layer).forward and method.__self__ is layer


def is_hooked(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
