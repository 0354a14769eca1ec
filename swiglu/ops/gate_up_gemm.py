"""The gate-up GEMM with its epilogue, for every op that needs one: a backend's fused kernel, or else two steps."""

from typing import Any

import torch
from torch import Tensor

from swiglu.formats import FlexTensor
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Activate, GateUp, Launch, Quantization, Quantize, Refusal
from swiglu.layout import rows
from swiglu.operands import require_only
from swiglu.ops import gemm
from swiglu.ops.elementwise import Options, plan_activate
from swiglu.ops.linear import plan_linear
from swiglu.ops.operator import present


def plan_gate_up(t: GateUp, o: Options, quantization: Quantization | None = None) -> Launch[GateUp]:
    """`quantization` is given if, and only if, x and the weights are FP8."""
    only_if_faster = o.backend is None
    if t.is_weight_only and not t.x.numel():  # Its plain GEMMs spare the kernels a call with nothing to multiply.
        return UnfusedWeightOnly(t, o)
    if quantization:
        gemm.require_fp8(t.x.device, o.backend)
        # cuBLAS cannot skip dead rows, and rounds h to bfloat16, which a float16 output would show.
        only_if_faster &= t.n_tokens is None and quantization.dtype != torch.float16
        only_if_faster &= gemm.ScaledLinear(t.x, t.w_gate, o.backend).in_cublas
    options = interface.Options(o.activation, o.layout, quantization, only_if_faster)
    fused = backends.offer(o.backend, t.x, lambda backend: backend.gate_up(t, options))
    if not isinstance(fused, Refusal):
        return fused
    if t.is_weight_only:
        return UnfusedWeightOnly(t, o)
    return UnfusedFP8(t, o, quantization, fused) if quantization else Unfused(t, o)


class Unfused:
    """cuBLAS, and then the elementwise kernel."""

    def __init__(self, t: GateUp, o: Options) -> None:
        known = "x", "w_gate", "w_up", "b_gate", "b_up", "y", "h_gate", "h_up", "u", "factor_gate", "factor_up"
        require_only(t, known, "the unfused gate-up GEMM")
        self.activate = plan_activate(self._activate_operands(t), o)

    def __call__(self, t: GateUp) -> None:
        operands = self._activate_operands(t)
        gemm.adapted_linear(t.x, t.w_gate, t.b_gate, t.u, t.factor_gate, out=operands.gate)
        if t.w_up is not None:
            gemm.adapted_linear(t.x, t.w_up, t.b_up, t.u, t.factor_up, out=operands.up)
        self.activate(operands)

    @staticmethod
    def _activate_operands(t: GateUp) -> Activate:
        if t.h_gate is not None:
            return Activate(t.h_gate, t.h_up, t.y)
        h, *h_up = [t.y.new_empty((*t.y.shape[:-1], w.shape[0])) for w in present(t.w_gate, t.w_up)]
        return Activate(h, h_up[0] if h_up else None, t.y)


class UnfusedWeightOnly(Unfused):
    """A backend's plain GEMM takes cuBLAS's place."""

    def __init__(self, t: GateUp, o: Options) -> None:
        super().__init__(t._replace(w_gate_scale=None, w_up_scale=None), o)
        self.gemms = [plan_linear(each, o.backend) for each in self._linear_operands(t, self._activate_operands(t))]

    def __call__(self, t: GateUp) -> None:
        operands = self._activate_operands(t)
        for launch, each in zip(self.gemms, self._linear_operands(t, operands), strict=True):
            launch(each)
        self.activate(operands)

    @staticmethod
    def _linear_operands(t: Any, h: Any) -> list[interface.Linear]:
        x = gemm.matrix(t.x)
        gate = interface.Linear(x, t.w_gate, t.w_gate_scale, t.b_gate, h.gate, t.u, t.factor_gate)
        up = interface.Linear(x, t.w_up, t.w_up_scale, t.b_up, h.up, t.u, t.factor_up)
        return [gate] if t.w_up is None else [gate, up]


class UnfusedFP8:
    """torch's scaled GEMM, and then the elementwise kernel that activates and quantises."""

    def __init__(self, t: GateUp, o: Options, quantization: Quantization, why: Refusal) -> None:
        scales = "x_scale", "w_scale", "w_gate_scale", "w_up_scale", "y_scale", "actual_scale"
        known = "x", "w_gate", "w_up", "b_gate", "b_up", "y", "n_tokens", "checksum", *scales
        require_only(t, known, "the unfused FP8 gate-up GEMM")
        self.linear = gemm.ScaledLinear(t.x, t.w_gate, o.backend)
        h, *h_up = [
            t.y.new_empty((*t.y.shape[:-1], len(w)), dtype=self.linear.dtype) for w in present(t.w_gate, t.w_up)
        ]
        operands = self._quantize_operands(t, h, h_up[0] if h_up else None)
        options = interface.Options(o.activation, o.layout, quantization)
        quantize = backends.offer(o.backend, t.x, lambda backend: backend.quantize(operands, options))
        if isinstance(quantize, Refusal):
            raise RuntimeError(f"{why.reason}. Use backend=None")
        self.quantize = quantize

    def __call__(self, t: GateUp) -> None:
        h = self._pre_activation(t, t.w_gate, t.w_gate_scale, t.b_gate)
        h_up = None if t.w_up is None else self._pre_activation(t, t.w_up, t.w_up_scale, t.b_up)
        self.quantize(self._quantize_operands(t, h, h_up))

    def _pre_activation(self, t: GateUp, w: Tensor, channel_scales: Tensor | None, b: Tensor | None) -> Tensor:
        w_scale = t.w_scale if channel_scales is None else channel_scales
        assert t.x_scale is not None and w_scale is not None
        h = self.linear(FlexTensor(rows(t.x), t.x_scale.view(-1, 1)), FlexTensor(w, w_scale), b)
        return h.view(*t.y.shape[:-1], len(w))

    @staticmethod
    def _quantize_operands(t: GateUp, h: Tensor, h_up: Tensor | None) -> Quantize:
        return Quantize(h, h_up, None, t.y_scale, t.n_tokens, t.y, t.actual_scale, t.checksum)
