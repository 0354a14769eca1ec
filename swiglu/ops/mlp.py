"""`swiglu::mlp`: the whole MLP without gradients, on weights in 16 or more bits, or in FP8.

It is one op, so that decoding pays the host for one call, and so that a compiled or exported graph runs the same
kernels as an eager call. A call that needs gradients becomes two autograd nodes instead, `gate_up` and `down`, which
`mlp_joined.py` joins if it is small.

With scales for its weights it is in FP8, by one of the two routes in `mlp_plans.py`.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from swiglu.formats import E4M3, FP8_ALIGNMENT
from swiglu.kernels import backends, interface
from swiglu.layout import rows
from swiglu.operands import Axes, require_only, select
from swiglu.ops import checks, down, gate_up, gemm, recompute
from swiglu.ops.down import Down
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up import GateUp
from swiglu.ops.gate_up_gemm import plan_gate_up
from swiglu.ops.library import register
from swiglu.ops.linear import linear
from swiglu.ops.mlp_joined import OneNode
from swiglu.ops.mlp_plans import plan_fp8
from swiglu.ops.operator import Allocator, ByName, Checked, Op, needs_grad
from swiglu.ops.recompute import Recompute

SCALE = (torch.float32,)


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden")]
    w: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    w_down: Annotated[Tensor, Axes("out width")]  # In FP8, its width is padded to a multiple of 16.
    b_down: Annotated[Tensor | None, Axes("out", summand=True)]
    w_scale: Annotated[Tensor | None, Axes("gate 1", SCALE)] = None
    w_up_scale: Annotated[Tensor | None, Axes("up 1", SCALE)] = None
    w_down_scale: Annotated[Tensor | None, Axes("out 1", SCALE)] = None

    def for_training(self) -> recompute.Operands:
        require_only(self, recompute.Operands._fields, "the MLP's backward")
        return select(recompute.Operands, self)


_FP8_DTYPES: dict[str, checks.Dtypes] = dict.fromkeys(("x", "b", "b_up", "b_down"), checks.UNQUANTISED)
_FP8_DTYPES |= dict.fromkeys(("w", "w_up", "w_down"), (E4M3,))


def _gate_up_operands(t: Operands, x: Tensor, y: Tensor) -> interface.GateUp:
    return interface.GateUp(x, t.w, t.w_up, t.b, t.b_up, y)


@register
class Mlp(Op[Operands, Options, Tensor]):
    name = "mlp"
    result = Axes("... out")

    def __init__(self, t: Operands, o: Options) -> None:
        self.fp8, self.contiguous = None if t.w_scale is None else plan_fp8(t, o), t.x.is_contiguous()
        if not self.fp8:
            y = t.x.new_empty((*t.x.shape[:-1], gate_up.width(t.w, o.layout)))
            self.new_y, self.gate_up = Allocator(y).new, plan_gate_up(_gate_up_operands(t, rows(t.x), y), o)
            self.down = gemm.plan_linear(t.w_down, t.b_down)

    def run(self, t: Operands) -> Tensor:
        if self.fp8:
            return self.fp8.run(t)
        y = self.new_y(t.x)
        self.gate_up(_gate_up_operands(t, t.x if self.contiguous else rows(t.x), y))
        return self.down(y, t.w_down, t.b_down)

    infer = run

    @classmethod
    def apply(cls, t: Operands, o: Options) -> Tensor:
        if not needs_grad(t):
            return cls.call(t, o)
        if t.w_scale is not None:
            checks.for_inference(cls.schema.fields, t)
        trained = t.for_training()
        first_half = recompute.first_half(trained, t.x)
        if needs_grad(first_half) and (plan := OneNode.plan(trained, o)):
            return OneNode.with_autograd(*trained, (plan, trained, o))[0]
        CheckedMlp.once(trained, o)
        return two_nodes(first_half, t.w_down, None, t.b_down, o)

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        backends.check(o.backend)
        if t.w_scale is None:
            return checks.operands(cls.schema.fields, t, o.layout)
        width = gate_up.width(t.w, o.layout)
        if t.w_down.shape[-1] == width + -width % FP8_ALIGNMENT:
            t = t._replace(w_down=t.w_down[..., :width])
        checks.for_inference(cls.schema.fields, t)
        checks.operands(cls.schema.fields, t, o.layout, _FP8_DTYPES)

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        return Recompute.allocate(select(recompute.Operands, t), o)

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        return Recompute.in_torch(t.for_training(), o) if t.w_scale is None else super().in_torch(t, o)

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return Recompute.flops(select(recompute.Operands, t), o)

    # These two are reached if the call could not tell that gradients would follow: under vmap, or in an exported graph.

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        return Recompute.save(t.for_training(), o, outputs, select(recompute.Operands, wanted)) if any(wanted) else {}

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        return Recompute.gradient(ctx, o, select(recompute.Operands, wanted), *grads)


class CheckedMlp(Checked):
    op = Recompute


def two_nodes(
    first_half: gate_up.Operands, w_down: Tensor, scale: Tensor | None, b: Tensor | None, o: Options
) -> Tensor:
    """The MLP for training, on operands that have been checked. It saves x and the pre-activations, h."""
    if not needs_grad(first_half):  # Then y is all that backward could need, and it is half the size of h.
        return linear(GateUp.apply(first_half, gate_up.Options(*o)), w_down, scale, b, None, None, o.backend)
    y, h, *h_up = GateUp.call(first_half, gate_up.Options(*o, keep=gate_up.PASS_ON))
    return Down.call(down.Operands(y.detach(), h, h_up[0] if h_up else None, w_down, b, w_down_scale=scale), o)
