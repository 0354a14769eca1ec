"""The public functions. Each checks its arguments and calls an operator, on each rank's shards if given DTensors."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu import checks
from swiglu.activation import Activation, resolve
from swiglu.formats import FlexTensor
from swiglu.layout import Layout
from swiglu.ops import down, elementwise, inference
from swiglu.ops import gate_up as gate_up_op
from swiglu.ops import recompute as recompute_op
from swiglu.ops.operator import Tensors, needs_grad
from swiglu.ops.products import matrix

Options = tuple[str | None, str | None]  # layout and back end


def swiglu(gate: Tensor, up: Tensor, *, activation: str | Activation = "silu", backend: str | None = None) -> Tensor:
    """act(gate) · up, element by element, computed in float32 and rounded once.

    Args:
        gate, up: Tensors of one shape, dtype and device, with any strides.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that suits the tensors.
    """
    if type(gate) is not Tensor and checks.is_dtensor(gate):
        return _on_shards((gate, up), activation, (None, backend), checks.swiglu)
    return elementwise.forward((gate, up), activation, (None, backend), checks.swiglu)


def swiglu_packed(
    x: Tensor, *, layout: Layout, activation: str | Activation = "silu", backend: str | None = None
) -> Tensor:
    """`swiglu` of the gate and up that share the last dimension of `x`: [..., 2n] to [..., n].

    Args:
        layout: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even indices. It has no default,
            because a wrong guess gives plausible garbage.
    """
    if type(x) is not Tensor and checks.is_dtensor(x):
        return _on_shards((x, None), activation, (layout, backend), checks.swiglu_packed)
    return elementwise.forward((x, None), activation, (layout, backend), checks.swiglu_packed)


def gate_up(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    *,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Tensor:
    """`swiglu(linear(x, w_gate, b_gate), linear(x, w_up, b_up))`, with the activation inside the product.

    `x` is [..., in] and the weights are [out, in], as in `nn.Linear`. They are read where they lie.
    """
    return _gate_up(_autocast(x, w_gate, w_up, b_gate, b_up), activation, None, backend, checks.gate_up)


def gate_up_packed(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Tensor:
    """`gate_up` for one weight [2·out, in] and bias [2·out], packed along their first dimension."""
    return _gate_up(_autocast(x, w, None, b, None), activation, layout, backend, checks.gate_up_packed)


def mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str | Activation = "silu",
    recompute: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`linear(gate_up(x, ...), w_down, b_down)`, saving for backward only `x` and the two pre-activations.

    Args:
        recompute: Save only `x`, and work in chunks. The step does eleven products' work in place of nine.
    """
    tensors = _autocast(x, w_gate, w_up, b_gate, b_up, w_down, b_down)
    return _any_mlp(tensors, activation, (None, backend), recompute, checks.mlp)


def mlp_packed(
    x: Tensor,
    w: Tensor,
    w_down: Tensor,
    b: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    recompute: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`mlp` for one gate-up weight and bias, packed as for `gate_up_packed`."""
    tensors = _autocast(x, w, None, b, None, w_down, b_down)
    return _any_mlp(tensors, activation, (layout, backend), recompute, checks.mlp_packed)


def mlp_fp8(
    x: Tensor,
    w: FlexTensor,
    w_up: FlexTensor | None,
    w_down: FlexTensor,
    b: Tensor | None,
    b_up: Tensor | None,
    b_down: Tensor | None,
    *,
    layout: Layout | None,
    activation: Activation,
    backend: str | None,
) -> Tensor:
    """`mlp` for inference on weights from `formats.quantize_weight`. With a layout, `w` and `b` are packed."""
    from swiglu import flex, reference
    from swiglu.layout import split

    x8 = flex.quantize(x, per_row=True, backend=backend).dequantize()
    h = [F.linear(x8, t.dequantize(), None if c is None else c.float()) for t, c in ((w, b), (w_up, b_up)) if t]
    y = reference.product(*(split(h[0], layout) if layout else h), activation).bfloat16()  # type: ignore[call-arg]
    y8 = flex.quantize(y, per_row=True, backend=backend).dequantize()
    return F.linear(y8, w_down.dequantize()[:, : y.shape[-1]], None if b_down is None else b_down.float()).to(x.dtype)


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a product as `F.linear` would see them under autocast."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    return tuple(
        t.to(torch.get_autocast_dtype(t.device.type))
        if isinstance(t, Tensor)
        and t.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not t.is_meta
        and torch.is_autocast_enabled(t.device.type)
        else t
        for t in tensors
    )


def _gate_up(
    tensors: Tensors, activation: str | Activation, layout: str | None, backend: str | None, check: Callable[..., None]
) -> Tensor:
    if type(tensors[0]) is not Tensor and checks.is_dtensor(tensors[0]):
        return _on_shards(tensors, activation, (layout, backend), check)
    keep = gate_up_op.SAVE if needs_grad(tensors) else gate_up_op.DROP
    return gate_up_op.forward(tensors, activation, (layout, backend, keep), check)[0]


def _any_mlp(
    tensors: Tensors, activation: str | Activation, options: Options, recompute: bool, check: Callable[..., None]
) -> Tensor:
    if not recompute and (run := inference.mlp.find(tensors, activation, options, check)):
        return run(*tensors)
    if checks.is_dtensor(tensors[0]):
        return _on_shards(tensors, activation, options, check, recompute)
    if recompute:
        return recompute_op.forward(tensors, activation, options, check)
    check(*tensors, *options)
    return _mlp(tensors, activation, *options)


def _mlp(tensors: Any, activation: str | Activation, layout: str | None, backend: str | None) -> Tensor:
    first, (w_down, b_down), options = tensors[:5], tensors[5:], (layout, backend)
    if not needs_grad(first):  # then y is all that a backward could need, and it is half the size of h
        return F.linear(gate_up_op.forward(first, activation, (*options, gate_up_op.DROP))[0], matrix(w_down), b_down)
    y, *h = gate_up_op.forward(first, activation, (*options, gate_up_op.PASS_ON))
    return down.forward((y.detach(), h[0], None if layout else h[1], w_down, b_down), activation, options)


def _on_shards(
    tensors: Tensors,
    activation: str | Activation,
    options: Options,
    check: Callable[..., None],
    recompute: bool = False,
) -> Tensor:
    """DTensors are checked whole, so that every rank raises, and before any collective."""
    from swiglu import distributed

    check(*tensors, *options)
    a = resolve(activation)
    return distributed.on_shards(tensors, (a.name, a.alpha, a.limit, a.up_offset, a.approx), *options, recompute)
