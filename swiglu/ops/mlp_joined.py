"""A small MLP in eager training, as one autograd node in the place of `gate_up` and `down`.

Its step waits for the host, so the tokens are flattened once in each direction, and not for each GEMM.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from swiglu.layout import rows
from swiglu.ops import down, gate_up, gemm
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up import GateUp
from swiglu.ops.joined import Joined
from swiglu.ops.library import eager_only
from swiglu.ops.operator import ByName, saved
from swiglu.ops.recompute import Operands, Recompute, first_half
from swiglu.torch_internals import release_saved_tensors

# One node holds the result's gradient and w_down's until it ends, where two let go of both half-way.
MOST_BYTES_HELD = 64 << 20


@eager_only
class OneNode(Joined[Operands, Options]):
    """Returns the result, and then h."""

    name, op = "mlp", Recompute

    def __init__(self, t: Operands, o: Options) -> None:
        self.shape = *t.x.shape[:-1], len(t.w_down)
        self.is_small = (math.prod(self.shape) + t.w_down.numel()) * t.x.element_size() <= MOST_BYTES_HELD
        if self.is_small:
            self.gate_up = GateUp(first_half(t, rows(t.x)), gate_up.Options(*o, keep=gate_up.PASS_ON))
            self.down = gemm.plan_linear(t.w_down, t.b_down)

    @classmethod
    def plan(cls, t: Operands, o: Options) -> Self | None:
        return plan if (plan := super().plan(t, o)) and plan.is_small else None

    def run(self, t: Operands) -> list[Tensor]:
        y, *h = self.gate_up.run(first_half(t, rows(t.x)))
        # Autograd would not let the caller change a view in place.
        return [self.down(y, t.w_down, t.b_down).view(self.shape).detach(), *h]

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        _, h, h_up, *_ = *outputs, None
        for_down = dict.fromkeys(down.SAVED) | {"h": h, "h_up": h_up, "w_down": t.w_down}
        return gate_up.saved_for_gemms(first_half(t, t.x), wanted) | for_down

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        d_out, dh = grads[:2]
        if dh is not None:  # Only a gradient of a gradient arrives through h.
            return Joined.gradient(ctx, o, wanted, *grads)
        if d_out is None:
            return dict.fromkeys(Operands._fields)
        kept, want_h = saved(ctx), wanted.x or wanted.w or wanted.w_up or wanted.b or wanted.b_up
        release_saved_tensors(ctx)
        wants: Any = False, want_h, want_h, wanted.w_down, wanted.b_down
        d = down.gradients(rows(d_out), kept, o, down.Operands(*wants))
        x, w, w_up = map(kept.get, ("x", "w", "w_up"))
        t: Any = None if x is None else rows(x), w, w_up
        d |= gate_up.linear_gradients(d["h"], d["h_up"], gate_up.Operands(*t), wanted, o.backend)
        if (dx := d["x"]) is not None and d_out.ndim != 2:
            d["x"] = dx.view(*d_out.shape[:-1], dx.shape[1])
        return d
