"""`swiglu::mlp`: the whole MLP without gradients, on weights in 16 or more bits, or in FP8.

It is one op, so that decoding pays the host for one call, and so that a compiled or exported graph runs the same
kernels as an eager call. A call that needs gradients becomes two autograd nodes instead, `gate_up` and `down`.

With scales for its weights, x and y are quantised per token on their way into each GEMM. A token with an inf or a NaN
gets an infinite scale, which makes its result NaN, as it would be without FP8.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.formats import E4M3, FP8_ALIGNMENT, FlexTensor
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Quantization
from swiglu.layout import rows
from swiglu.operands import Axes
from swiglu.ops import checks, down, gate_up, gemm, recompute
from swiglu.ops.down import Down
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up import GateUp
from swiglu.ops.gate_up_gemm import plan_gate_up
from swiglu.ops.library import register
from swiglu.ops.operator import Allocator, Gradients, Op, Tensors, needs_grad
from swiglu.ops.quantize import PerToken
from swiglu.ops.recompute import Recompute

SCALE = (torch.float32,)


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden")]
    w: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    w_down: Annotated[Tensor, Axes("out width")]  # In FP8, its width is padded to a multiple of 16.
    b_down: Annotated[Tensor | None, Axes("out")]
    w_scale: Annotated[Tensor | None, Axes("gate 1", SCALE)] = None
    w_up_scale: Annotated[Tensor | None, Axes("up 1", SCALE)] = None
    w_down_scale: Annotated[Tensor | None, Axes("out 1", SCALE)] = None

    def without_scales(self) -> recompute.Operands:
        return recompute.Operands(self.x, self.w, self.w_up, self.b, self.b_up, self.w_down, self.b_down)


_FP8_DTYPES: dict[str, checks.Dtypes] = dict.fromkeys(("x", "b", "b_up", "b_down"), checks.UNQUANTISED)
_FP8_DTYPES |= dict.fromkeys(("w", "w_up", "w_down"), (E4M3,))


@register
class Mlp(Op[Operands, Options, Tensor]):
    name = "mlp"
    result = Axes("... out")

    def __init__(self, t: Operands, o: Options) -> None:
        self.fp8, self.contiguous = t.w_scale is not None, t.x.is_contiguous()
        leading, dtype = ((len(rows(t.x)),), torch.bfloat16) if self.fp8 else (t.x.shape[:-1], t.x.dtype)
        y = t.x.new_empty((*leading, gate_up.width(t.w, o.layout)), dtype=dtype)
        self.new_y = Allocator(y)
        if not self.fp8:
            self.gate_up = plan_gate_up(self._gate_up_operands(t, y), o)
            return
        self.padding = t.w_down.shape[1] - y.shape[1]
        self.quantize_x, self.quantize_y = PerToken(rows(t.x), o.backend), PerToken(self._padded(y), o.backend)
        operands = self._gate_up_operands(t, y, self.quantize_x.allocate(t.x))
        self.gate_up = plan_gate_up(operands, o, Quantization(torch.bfloat16, saturate=False))
        self.down = gemm.ScaledLinear(self.quantize_y.allocate(y).data, t.w_down, o.backend)

    def run(self, t: Operands) -> Tensor:
        y = self.new_y(t.x)
        if t.w_down_scale is None:
            self.gate_up(self._gate_up_operands(t, y))
            return gemm.linear(y, t.w_down, t.b_down)
        self.gate_up(self._gate_up_operands(t, y, self.quantize_x(rows(t.x))))
        out = self.down(self.quantize_y(self._padded(y)), FlexTensor(t.w_down, t.w_down_scale), t.b_down)
        return out.to(t.x.dtype).view(*t.x.shape[:-1], out.shape[1])

    def _gate_up_operands(self, t: Operands, y: Tensor, x8: FlexTensor | None = None) -> interface.GateUp:
        x, x_scale = x8 or (t.x if self.contiguous else rows(t.x), None)
        return interface.GateUp(
            x, t.w, t.w_up, t.b, t.b_up, y, x_scale=x_scale, w_gate_scale=t.w_scale, w_up_scale=t.w_up_scale
        )

    def _padded(self, y: Tensor) -> Tensor:
        return F.pad(y, (0, self.padding)) if self.padding else y

    @classmethod
    def apply(cls, t: Operands, o: Options) -> Tensor:
        if not needs_grad(t):
            return cls.call(t, o)
        if t.w_scale is not None:
            checks.for_inference(cls.schema.fields, t)
        cls.check(t, o)
        return two_nodes(t, o)

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        backends.check(o.backend)
        if t.w_scale is None:
            return checks.operands(cls.schema.fields, t, o.layout)
        width = gate_up.width(t.w, o.layout)
        if t.w_down.shape[-1] == width + -width % FP8_ALIGNMENT:
            t = Operands(*t[:5], t.w_down[..., :width], *t[6:])
        checks.for_inference(cls.schema.fields, t)
        checks.operands(cls.schema.fields, t, o.layout, _FP8_DTYPES)

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        return Recompute.allocate(t.without_scales(), o)

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        return Recompute.in_torch(t.without_scales(), o) if t.w_scale is None else super().in_torch(t, o)

    @staticmethod
    def autocasts(t: Operands) -> bool:
        return t.w_scale is None

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return Recompute.flops(t.without_scales(), o)

    # These two are reached if the call could not tell that gradients would follow: under vmap, or in an exported graph.

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> Tensors:
        if t.w_scale is not None:
            raise RuntimeError(
                "FP8 is for inference, but an operand requires a gradient: call it under torch.no_grad()"
            )
        return Recompute.save(t.without_scales(), o, outputs, wanted.without_scales())

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> Gradients:
        return Recompute.gradient(ctx, o, wanted.without_scales(), *grads)


def two_nodes(t: Operands, o: Options) -> Tensor:
    """The MLP for training. It saves x and the pre-activations, h."""
    first_half = gate_up.Operands(t.x, t.w, t.w_up, t.b, t.b_up)
    if not needs_grad(first_half):  # Then y is all that backward could need, and it is half the size of h.
        return gemm.linear(GateUp.apply(first_half, gate_up.Options(*o)), t.w_down, t.b_down)
    y, h, *h_up = GateUp.call(first_half, gate_up.Options(*o, keep=gate_up.PASS_ON))
    return Down.call(down.Operands(y.detach(), h, h_up[0] if h_up else None, t.w_down, t.b_down), o)
