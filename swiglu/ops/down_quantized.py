"""`swiglu::down_quantized`: the down projection of a y that is already in FP8, as delayed scaling leaves it."""

from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from swiglu.formats import FP8, FlexTensor
from swiglu.operands import Axes
from swiglu.ops import gemm
from swiglu.ops.library import register
from swiglu.ops.operator import Op


class Operands(NamedTuple):
    y: Annotated[Tensor, Axes("tokens width", FP8)]
    y_scale: Annotated[Tensor, Axes("tokens 1", or_scalar=True)]
    w_down: Annotated[Tensor, Axes("out width", FP8)]
    w_down_scale: Annotated[Tensor, Axes("out 1")]
    b_down: Annotated[Tensor | None, Axes("out")]


class Options(NamedTuple):
    backend: str | None
    dtype: torch.dtype


@register
class DownQuantized(Op[Operands, Options, Tensor]):
    name = "down_quantized"

    def __init__(self, t: Operands, o: Options) -> None:
        self.linear, self.dtype = gemm.ScaledLinear(t.y, t.w_down, o.backend), o.dtype

    def run(self, t: Operands) -> Tensor:
        return self.linear(FlexTensor(t.y, t.y_scale), FlexTensor(t.w_down, t.w_down_scale), t.b_down).to(self.dtype)

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        return t.y.new_empty((t.y.shape[0], t.w_down.shape[0]), dtype=o.dtype)

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return gemm.flops(t.y, t.w_down)
