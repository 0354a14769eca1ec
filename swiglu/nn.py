"""The gated MLP as a module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swiglu import bitsandbytes_internals as bitsandbytes
from swiglu import projections
from swiglu.activation import Activation, resolve
from swiglu.checkpointing import as_in_forward
from swiglu.functional import gate_up, gate_up_packed, mlp, mlp_packed, swiglu, swiglu_packed
from swiglu.kernels import backends
from swiglu.layout import Layout
from swiglu.modules import linear_parameters, plain_linear
from swiglu.ops.checks import flag
from swiglu.ops.elementwise import Options
from swiglu.ops.mlp import Mlp, Operands
from swiglu.ops.recompute import Recompute
from swiglu.ops.routing import route
from swiglu.torch_internals import is_dtensor, weight_and_bias
from swiglu.weights import operand_of


class GatedMLP(nn.Module):
    """down_proj(act(gate_proj(x)) · up_proj(x)), with the parameters and state dict of Llama's MLP.

    PEFT's LoRA adapters are fused too. A projection that has become anything else (hooked, quantised, adapted in
    another way) is called as a module, and only what remains is fused.

    Args:
        hidden_size: The width of the input and the output.
        intermediate_size: The width of gate and up.
        bias: Whether the three projections have biases.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        recompute: Save only the input for backward, as `swiglu.mlp` does with this option.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
        device: Where the parameters are made, as for `nn.Linear`.
        dtype: The parameters' dtype. None is torch's default.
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
        flag("bias", bias)
        flag("recompute", recompute)
        backends.check(backend)
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.activation, self.recompute, self.backend = resolve(activation), recompute, backend
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        layers, activation = (self.gate_proj, self.up_proj, self.down_proj), resolve(self.activation)
        return gated_mlp(x, *layers, None, activation, self.recompute, self.backend)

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
    first, last = linear_parameters(gate, any_weight=False), linear_parameters(down, any_weight=False)
    second = (None, None) if up is None else linear_parameters(up, any_weight=False)
    if as_in_forward(first is not None and second is not None and last is not None):
        # In a checkpoint's replay, a layer may have been hooked since the forward pass.
        (w, b), (w_down, b_down) = first or weight_and_bias(gate), last or weight_and_bias(down)
        w_up, b_up = second or weight_and_bias(up)
        operands, options = Operands(x, w, w_up, b, b_up, w_down, b_down), Options(activation, layout, backend)
        return route(Recompute, operands.for_training(), options) if recompute else route(Mlp, operands, options)
    return _beyond_plain_layers(x, gate, up, down, layout, activation, recompute, backend)


def _beyond_plain_layers(
    x: Tensor,
    gate: nn.Module,
    up: nn.Module | None,
    down: nn.Module,
    layout: Layout | None,
    activation: Activation,
    recompute: bool,
    backend: str | None,
) -> Tensor:
    """`gated_mlp` where some projection has an adapter, is in 4 bits, or has to be called."""
    expand = not torch.compiler.is_compiling() and bitsandbytes.is_worth_expanding(x, gate)
    reader = projections.plain_or_expanded if expand else plain_linear
    found = projections.read_as_in_forward((gate, down) if up is None else (gate, up, down), reader)
    if len(fusable := [each for each in found if each is not None]) == len(found):
        if (dtype := projections.four_bit_dtype(fusable[0])) is None:
            return _with_adapters(x, fusable, layout, activation, recompute, backend)

        def on_four_bits(x: Tensor) -> Tensor:
            return _with_adapters(x.to(dtype), fusable, layout, activation, False, backend).to(x.dtype)

        # The op that recomputes would have all three weights expanded at once.
        return _checkpointed_if(recompute, on_four_bits, x)
    # Only the whole MLP takes adapters, so now a projection that has one is called too.
    fuse_gate_up = all(each is not None and each.lora is None for each in found[:-1])

    def through_modules(x: Tensor) -> Tensor:
        first_half = _fused_gate_up if fuse_gate_up else _called_gate_up
        return down(first_half(x, gate, up, layout, activation, backend))

    return _checkpointed_if(recompute, through_modules, x)


def gated_mlp_in_mxfp4(
    x: Tensor,
    gate: nn.Module,
    up: nn.Module | None,
    down: nn.Module,
    layout: Layout | None,
    activation: Activation,
    recompute: bool,
    backend: str | None,
) -> Tensor:
    """`gated_mlp`, fused whole if every projection has an `MXFP4Weight`, with or without an adapter."""
    layers = (gate, down) if up is None else (gate, up, down)
    found: list[Any] = projections.read_as_in_forward(layers, projections.mxfp4_linear)
    if any(each is None for each in found):
        return gated_mlp(x, gate, up, down, layout, activation, recompute, backend)
    found = [projections.Projection(operand_of(weight), *rest) for weight, *rest in found]
    return _with_adapters(x, found, layout, activation, recompute, backend)


def _checkpointed_if(recompute: bool, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if recompute and torch.is_grad_enabled() and isinstance(x, Tensor):  # fx cannot trace a checkpoint.
        return checkpoint(function, x, use_reentrant=False)
    return function(x)


def _with_adapters(
    x: Tensor,
    found: list[projections.Projection],
    layout: Layout | None,
    activation: Activation,
    recompute: bool,
    backend: str | None,
) -> Tensor:
    names = ("gate_up", "down") if layout else ("gate", "up", "down")
    lora = {name: each.lora for name, each in zip(names, found, strict=True) if each.lora is not None}
    tensors: list[Any] = [each.weight for each in found] + [each.bias for each in found]
    options: dict[str, Any] = {"activation": activation, "recompute": recompute, "backend": backend, "lora": lora}
    return mlp_packed(x, *tensors, layout=layout, **options) if layout else mlp(x, *tensors, **options)


def _fused_gate_up(
    x: Tensor, gate: nn.Module, up: Any, layout: Layout | None, activation: Activation, backend: str | None
) -> Tensor:
    w, b, _, _ = projections.read_unchecked(gate)
    if layout:
        return gate_up_packed(x, w, b, layout=layout, activation=activation, backend=backend)
    w_up, b_up, _, _ = projections.read_unchecked(up)
    return gate_up(x, w, w_up, b, b_up, activation=activation, backend=backend)


def _called_gate_up(
    x: Tensor, gate: nn.Module, up: Any, layout: Layout | None, activation: Activation, backend: str | None
) -> Tensor:
    if layout:
        _check_packed_output(gate, h := gate(x))
        return swiglu_packed(h, layout=layout, activation=activation, backend=backend)
    g, u = gate(x), up(x)
    if isinstance(g, Tensor) and g.dtype != u.dtype:  # An adapter may answer in float32 beside a 16-bit layer.
        dtype = torch.promote_types(g.dtype, u.dtype)
        g, u = g.to(dtype), u.to(dtype)
    return swiglu(g, u, activation=activation, backend=backend)


def _check_packed_output(layer: Any, h: Tensor) -> None:
    """A layer that packs gate and up as two halves must not answer with one rank's slice of them."""
    w: Any = getattr(layer, "weight", None)
    if is_dtensor(w) and h.shape[-1] != w.shape[0] and type(w.placements[-1]).__name__ == "Shard":
        raise ValueError(
            f"gate_up_proj returned one rank's {h.shape[-1]} of its {w.shape[0]} columns, which parts gates from their "
            "ups. Gather its output, as ColwiseParallel(output_layouts=Replicate()) does"
        )
