"""The public functions. Each names its arguments as an op's operands and options, and hands them to that op."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from swiglu.activation import PRESETS, Activation, resolve
from swiglu.formats import FlexTensor
from swiglu.layout import LAYOUTS, Layout
from swiglu.layout import check as check_layout
from swiglu.lora import LoRA, by_projection
from swiglu.mxfp4 import MXFP4
from swiglu.ops import elementwise, mlp_weight_only
from swiglu.ops import gate_up as gate_up_op
from swiglu.ops import mlp as mlp_op
from swiglu.ops.checks import flag
from swiglu.ops.elementwise import Options, Swiglu
from swiglu.ops.experts import layer as experts_op
from swiglu.ops.experts.layer import Experts
from swiglu.ops.gate_up import GateUp
from swiglu.ops.lora import experts as lora_experts
from swiglu.ops.lora import mlp as lora_mlp
from swiglu.ops.mlp import Mlp
from swiglu.ops.recompute import Recompute
from swiglu.ops.routing import route
from swiglu.weight_only import FORMS, Quantized, as_operands

# All of a call's weights are of one kind, and the ops' checks see to that.
Weight = Tensor | MXFP4 | FlexTensor | Quantized

# Making the record takes a tenth of a small call's time, so those of the named activations are made once.
_USUAL_OPTIONS = {
    (name, layout): Options(activation, layout, None)
    for name, activation in PRESETS.items()
    for layout in (None, *LAYOUTS)
}


def _options(activation: str | Activation, layout: Layout | None, backend: str | None) -> Options:
    if type(activation) is str and backend is None and activation in PRESETS:
        return _USUAL_OPTIONS[activation, layout]
    return Options(resolve(activation), layout, backend)


def swiglu(gate: Tensor, up: Tensor, *, activation: str | Activation = "silu", backend: str | None = None) -> Tensor:
    """act(gate) · up, element by element, computed in float32 and rounded once.

    Args:
        gate: What the activation is applied to, with any shape and strides.
        up: What multiplies the result. It has the gate's shape, dtype and device, and any strides.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    return route(Swiglu, elementwise.Operands(gate, up), _options(activation, None, backend))


def swiglu_packed(
    x: Tensor, *, layout: Layout, activation: str | Activation = "silu", backend: str | None = None
) -> Tensor:
    """`swiglu` of the gate and up that share the last dimension of `x`: [..., 2n] to [..., n].

    Args:
        x: Gate and up, [..., 2n], with any strides.
        layout: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even indices. It has no default, because a
            wrong guess gives plausible garbage.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    if layout not in LAYOUTS:
        check_layout(layout)
    return route(Swiglu, elementwise.Operands(x), _options(activation, layout, backend))


def gate_up(
    x: Tensor,
    w_gate: Weight,
    w_up: Weight,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    *,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Tensor:
    """`swiglu(linear(x, w_gate, b_gate), linear(x, w_up, b_up))`, with the activation in the GEMM's epilogue.

    The result is [..., out]. The weights are read where they lie, and may both be `MXFP4` or `FlexTensor`.

    Args:
        x: The input, [..., in]. All the tensors have one dtype and device.
        w_gate: The gate's weight, [out, in], as in `nn.Linear`.
        w_up: Up's weight, of the same shape.
        b_gate: The gate's bias, [out], or None.
        b_up: Up's bias, [out], or None.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    if isinstance(w_gate, FORMS):
        (w, w_scale), (up, up_scale) = as_operands("w_gate", w_gate), as_operands("w_up", w_up)
        operands = gate_up_op.Operands(x, w, up, b_gate, b_up, w_scale=w_scale, w_up_scale=up_scale)
    else:
        operands = gate_up_op.Operands(x, w_gate, w_up, b_gate, b_up)  # type: ignore[arg-type]
    return route(GateUp, operands, gate_up_op.Options(resolve(activation), None, backend))


def gate_up_packed(
    x: Tensor,
    w: Weight,
    b: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    backend: str | None = None,
) -> Tensor:
    """`gate_up` for one weight [2·out, in] and bias [2·out], packed along their first dimension.

    Args:
        x: The input, [..., in]. All the tensors have one dtype and device.
        w: The weights of gate and up, [2·out, in].
        b: Their biases, [2·out], or None.
        layout: The order of the rows of `w` and `b`: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even
            indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    check_layout(layout)
    if isinstance(w, FORMS):
        w, w_scale = as_operands("w", w)
        operands = gate_up_op.Operands(x, w, b=b, w_scale=w_scale)
    else:
        operands = gate_up_op.Operands(x, w, b=b)
    return route(GateUp, operands, gate_up_op.Options(resolve(activation), layout, backend))


def mlp(
    x: Tensor,
    w_gate: Weight,
    w_up: Weight,
    w_down: Weight,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    activation: str | Activation = "silu",
    lora: Mapping[str, LoRA] | None = None,
    recompute: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`linear(gate_up(x, ...), w_down, b_down)`, saving for backward only `x` and the two pre-activations.

    The three weights may all be `MXFP4`, or all `FlexTensor`.

    Args:
        x: The input, [..., hidden]. All the tensors have one dtype and device.
        w_gate: The gate's weight, [width, hidden], as in `nn.Linear`.
        w_up: Up's weight, of the same shape.
        w_down: The down projection's weight, [out, width]. In most models, out is hidden.
        b_gate: The gate's bias, [width], or None.
        b_up: Up's bias, [width], or None.
        b_down: The down projection's bias, [out], or None.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        lora: A `LoRA` for any of `"gate"`, `"up"` and `"down"`.
        recompute: Save only `x`, and work in chunks. The step does eleven GEMMs' work in place of nine.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    operands = mlp_op.Operands(x, w_gate, w_up, b_gate, b_up, w_down, b_down)  # type: ignore[arg-type]
    return _mlp(operands, _options(activation, None, backend), recompute, lora)


def mlp_packed(
    x: Tensor,
    w: Weight,
    w_down: Weight,
    b: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    lora: Mapping[str, LoRA] | None = None,
    recompute: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`mlp` for one gate-up weight and bias, packed as for `gate_up_packed`.

    Args:
        x: The input, [..., hidden]. All the tensors have one dtype and device.
        w: The weights of gate and up, [2·width, hidden].
        w_down: The down projection's weight, [out, width]. In most models, out is hidden.
        b: The biases of gate and up, [2·width], or None.
        b_down: The down projection's bias, [out], or None.
        layout: The order of the rows of `w` and `b`: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the gate at even
            indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        lora: A `LoRA` for `"gate_up"`, for `"down"` or for both.
        recompute: Save only `x`, and work in chunks. The step does eleven GEMMs' work in place of nine.
        backend: `"torch"`, `"triton"`, `"cute"`, `"pallas"`, or None for the fastest that can take the tensors.
    """
    check_layout(layout)
    operands = mlp_op.Operands(x, w, None, b, None, w_down, b_down)  # type: ignore[arg-type]
    return _mlp(operands, _options(activation, layout, backend), recompute, lora)


def _mlp(operands: mlp_op.Operands, options: Options, recompute: bool, lora: Mapping[str, LoRA] | None) -> Tensor:
    """`Mlp.apply` goes on to choose between its own op, and autograd nodes for training."""
    is_quantized = isinstance(operands.w, FORMS)
    if recompute is False and lora is None and not is_quantized:
        return route(Mlp, operands, options)
    flag("recompute", recompute)
    t: Any = _weight_only(operands, options.layout) if is_quantized else operands
    if lora is not None and any(adapters := by_projection(lora, packed=options.layout is not None)):
        (a, b, scale, p), (a_up, b_up, up_scale, up_p), (a_down, b_down, down_scale, down_p) = _filled(adapters)
        fields: Any = *t[:7], a, a_up, b, b_up, a_down, b_down, *(t[7:] if is_quantized else ())
        adapted = lora_mlp.Operands(*fields)
        settings = lora_mlp.Options(*options, bool(recompute), (scale, up_scale, down_scale), (p, up_p, down_p))
        return route(lora_mlp.LoraMlp, adapted, settings)
    if is_quantized:
        return route(mlp_weight_only.MlpWeightOnly, t, mlp_weight_only.Options(*options, bool(recompute)))
    return route(Recompute, operands.for_training(), options) if recompute else route(Mlp, operands, options)


def _weight_only(t: mlp_op.Operands, layout: str | None) -> mlp_weight_only.Operands:
    (w, w_scale), (w_down, down_scale) = as_operands("w" if layout else "w_gate", t.w), as_operands("w_down", t.w_down)
    w_up, up_scale = (None, None) if layout else as_operands("w_up", t.w_up)
    return mlp_weight_only.Operands(t.x, w, w_up, t.b, t.b_up, w_down, t.b_down, w_scale, up_scale, down_scale)


def _filled(adapters: list[LoRA | None]) -> list[tuple[Any, Any, float, float]]:
    return [(None, None, 1.0, 0.0) if each is None else each for each in adapters]


def experts(
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    w: Weight,
    w_down: Weight,
    b: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    layout: Layout,
    activation: str | Activation = "silu",
    lora: Mapping[str, LoRA] | None = None,
    backend: str | None = None,
) -> Tensor:
    """A mixture of experts: for each token, the weighted sum of `mlp_packed` with each of its k chosen experts.

    It saves for backward only its inputs, the pre-activations and the sorted routing. Both stacks of weights may be
    `MXFP4` or `FlexTensor`.

    Args:
        x: The input, [..., hidden].
        index: Each token's experts, [..., k], in int32 or int64. A value outside 0 to experts − 1 adds nothing, and its
            routing weight gets a gradient of zero. An expert may be chosen twice by one token, or by none.
        weights: The routing weights, [..., k], in x's dtype or float32. They are used as they are, and not normalised.
        w: The weights of gate and up, [experts, 2·width, hidden]. A transposed view is read where it lies.
        w_down: The down projections' weights, [experts, out, width], which may be a transposed view too.
        b: The biases of gate and up, [experts, 2·width], or None.
        b_down: The down projections' biases, [experts, out], or None.
        layout: The order of each expert's rows of `w` and `b`: `"gate_up"`, `"up_gate"`, or `"interleaved"` with the
            gate at even indices.
        activation: `"silu"`, `"gelu_tanh"`, `"gelu"`, `"relu"`, `"gpt_oss"` or an `Activation`.
        lora: A `LoRA` for `"gate_up"`, for `"down"` or for both, with two matrices for each expert, and no dropout.
        backend: `"torch"`, `"triton"`, `"cute"`, or None for the fastest. A step that the named backend has no kernel
            for goes to the fastest that has one.
    """
    if layout not in LAYOUTS:
        check_layout(layout)
    w_scale = w_down_scale = None
    if isinstance(w, FORMS):
        (w, w_scale), (w_down, w_down_scale) = as_operands("w", w), as_operands("w_down", w_down)
    operands = experts_op.Operands(x, index, weights, w, w_down, b, b_down, w_scale, w_down_scale)  # type: ignore[arg-type]
    options = _options(activation, layout, backend)
    if lora is not None and any(adapters := by_projection(lora, packed=True)):
        (a, b, scale, p), _, (a_down, b_down, down_scale, down_p) = _filled(adapters)
        if p or down_p:
            raise ValueError("experts takes no adapter with dropout, as PEFT does not: pass dropout=0")
        adapted = lora_experts.Operands(*operands, a, b, a_down, b_down)
        return route(lora_experts.LoraExperts, adapted, lora_experts.Options(*options, (scale, 1.0, down_scale)))
    return route(Experts, operands, options)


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
    up, up_scale = w_up or (None, None)
    operands = mlp_op.Operands(x, w.data, up, b, b_up, w_down.data, b_down, w.scale, up_scale, w_down.scale)
    return route(Mlp, operands, Options(activation, layout, backend))
