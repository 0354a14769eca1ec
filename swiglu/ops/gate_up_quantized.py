"""`swiglu::gate_up_quantized`: the gate-up GEMM on FP8 operands, with the outputs of `swiglu::quantize`."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from swiglu.formats import FP8
from swiglu.kernels import interface
from swiglu.kernels.interface import Quantization
from swiglu.layout import rows
from swiglu.operands import Axes
from swiglu.ops import checks, elementwise, gemm
from swiglu.ops.gate_up_gemm import plan_gate_up
from swiglu.ops.library import register
from swiglu.ops.quantize import OUTPUT_DTYPES, ActualScale, Checksum, GatedOptions, RowCount, Scale, WritingOp


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden", FP8)]
    x_scale: Annotated[Tensor, Axes("... 1", (torch.float32,), or_scalar=True)]
    w: Annotated[Tensor, Axes("gate hidden", FP8)]  # It is always packed.
    w_scale: Annotated[Tensor, Axes("gate 1", (torch.float32,), or_scalar=True)]
    b: Annotated[Tensor | None, Axes("gate", checks.UNQUANTISED)]
    expected_scale: Scale
    n_tokens: RowCount
    out: Annotated[Tensor, Axes("... width", OUTPUT_DTYPES, written=True)]
    actual_scale: ActualScale
    checksum: Checksum = None


@register
class GateUpQuantized(WritingOp[Operands, GatedOptions]):
    name = "gate_up_quantized"

    def __init__(self, t: Operands, o: GatedOptions) -> None:
        self.zero_dead_rows = o.zero_dead_rows and t.n_tokens is not None
        self.through_copy = t.out.ndim > 2 and not t.out.is_contiguous()  # Its leading dimensions may not merge.
        options = elementwise.Options(o.activation, o.layout, o.backend)
        self.gemm = plan_gate_up(self._kernel_operands(t), options, Quantization(o.dtype, o.saturate))

    def write(self, t: Operands) -> None:
        if self.zero_dead_rows:
            t.out.view(torch.uint8).zero_()
        self.gemm(operands := self._kernel_operands(t))
        if self.through_copy:
            t.out.copy_(operands.y.view(t.out.shape))

    def _kernel_operands(self, t: Operands) -> interface.GateUp:
        per_tensor = t.w_scale.numel() == 1
        return interface.GateUp(
            x=rows(t.x),
            w_gate=t.w,
            w_up=None,
            b_gate=t.b,
            b_up=None,
            y=rows(t.out.contiguous() if self.through_copy else t.out),
            x_scale=t.x_scale.contiguous(),
            w_scale=t.w_scale if per_tensor else None,
            w_gate_scale=None if per_tensor else t.w_scale,
            y_scale=t.expected_scale,
            n_tokens=t.n_tokens,
            actual_scale=t.actual_scale,
            checksum=t.checksum,
        )

    @staticmethod
    def flops(t: Operands, o: GatedOptions) -> int:
        return gemm.flops(t.x, t.w)
