"""The launches of an MLP on quantised weights, without gradients. `t` is the operands of `mlp` or `mlp_weight_only`."""

from typing import Any

import torch
from torch import Tensor

from swiglu.formats import FP8_ALIGNMENT, FlexTensor
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Quantization
from swiglu.layout import rows
from swiglu.ops import gate_up, gemm
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up_gemm import plan_gate_up
from swiglu.ops.linear import plan_linear
from swiglu.ops.operator import Allocator
from swiglu.ops.quantize import PerToken
from swiglu.weight_only import shape_of

# Up to here an FP8 MLP's time is that of reading its weights, so quantising the activations would only add launches.
WEIGHT_ONLY_TOKENS = 64
# Up to `gemm.FEW_TOKENS` the other route has six launches. CuTe's two do this much work before the host has made those.
WEIGHT_ONLY_FLOPS = 50e9


def plan_fp8(t: Any, o: Options) -> "WeightOnly | InFP8":
    """The choice is the plan's and not the caller's, so one compiled graph serves every number of tokens."""
    gemm.require_fp8(t.x.device, o.backend)
    return WeightOnly(t, o) if t.x.element_size() == 2 and _is_short(t, o) else InFP8(t, o)


def _is_short(t: Any, o: Options) -> bool:
    tokens, sizes = t.x.shape[:-1].numel(), (t.x.shape[-1], gate_up.width(t.w, o.layout), len(t.w_down))
    has_cute = o.backend in (None, "cute") and "cute" in backends.defaults(t.x.device, t.x.dtype)
    fits_cute = all(size % FP8_ALIGNMENT == 0 for size in sizes)
    is_small = tokens <= gemm.FEW_TOKENS and gemm.flops(t.x, t.w, t.w_up, t.w_down) <= WEIGHT_ONLY_FLOPS
    return tokens <= WEIGHT_ONLY_TOKENS or (has_cute and fits_cute and is_small)


def _gate_up_operands(t: Any, x: Tensor, y: Tensor, x_scale: Tensor | None = None) -> interface.GateUp:
    return interface.GateUp(
        x, t.w, t.w_up, t.b, t.b_up, y, x_scale=x_scale, w_gate_scale=t.w_scale, w_up_scale=t.w_up_scale
    )


class WeightOnly:
    """Two launches, which decode the weights as they read them. x and y stay in x's dtype."""

    def __init__(self, t: Any, o: Options) -> None:
        self.width, self.contiguous = gate_up.width(t.w, o.layout), t.x.is_contiguous()
        out_width, padded_width = shape_of(t.w_down, t.w_down_scale)
        self.is_padded = padded_width != self.width  # `quantize_weight` pads it for cuBLAS.
        y, out = (t.x.new_empty((*t.x.shape[:-1], size)) for size in (self.width, out_width))
        self.new_y, self.new_out = Allocator(y).new, Allocator(out).new
        self.gate_up = plan_gate_up(_gate_up_operands(t, t.x if self.contiguous else rows(t.x), y), o)
        self.down = plan_linear(self._down_operands(t, y, out), o.backend)

    def run(self, t: Any) -> Tensor:
        x = t.x
        self.gate_up(_gate_up_operands(t, x if self.contiguous else rows(x), y := self.new_y(x)))
        self.down(self._down_operands(t, y, out := self.new_out(x)))
        return out

    def _down_operands(self, t: Any, y: Tensor, out: Tensor) -> interface.Linear:
        w = t.w_down[:, : self.width] if self.is_padded else t.w_down
        return interface.Linear(y, w, t.w_down_scale, t.b_down, out)


class InFP8:
    """The two GEMMs in FP8, each after a per-token quantisation of its input.

    A token with an inf or a NaN gets an infinite scale, which makes its result NaN, as it would be without FP8.
    """

    def __init__(self, t: Any, o: Options) -> None:
        x, self.width = rows(t.x), gate_up.width(t.w, o.layout)
        y = x.new_empty((len(x), t.w_down.shape[1]), dtype=torch.bfloat16)
        self.new_y, self.quantize_x = Allocator(y).new, PerToken(x, o.backend)
        x8 = self.quantize_x.allocate(x)
        operands = _gate_up_operands(t, x8.data, y[:, : self.width], x8.scale)
        self.gate_up = plan_gate_up(operands, o, Quantization(torch.bfloat16, saturate=False, y_is_padded=True))
        # The 1 is made afresh in each call, since a tensor that was kept could lie in a CUDA graph's private pool.
        one = x.new_empty((), dtype=torch.float32) if len(x) <= gemm.FEW_TOKENS else None
        self.new_one, self.quantize_y = None if one is None else Allocator(one).new, PerToken(y, o.backend, one)
        self.down = gemm.ScaledLinear(self.quantize_y.allocate(y).data, t.w_down, o.backend)

    def run(self, t: Any) -> Tensor:
        x8, one = self.quantize_x(rows(t.x)), self.new_one(t.x) if self.new_one else None
        padded = self.new_y(t.x)
        y = padded if self.width == padded.shape[1] else padded[:, : self.width]
        self.gate_up(_gate_up_operands(t, x8.data, y, x8.scale))
        if y is not padded:  # This has to follow the GEMM, whose TMA stores may write into the padding.
            padded[:, self.width :].zero_()
        out = self.down(self.quantize_y(padded, one), FlexTensor(t.w_down, t.w_down_scale), t.b_down, one)
        out = out if out.dtype is t.x.dtype else out.to(t.x.dtype)
        return out if t.x.ndim == 2 else out.view(*t.x.shape[:-1], out.shape[1])
