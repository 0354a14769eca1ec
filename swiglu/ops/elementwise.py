"""`swiglu::swiglu` and its backward, for separate and packed inputs alike. Only the inputs are saved."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from swiglu import reference
from swiglu.activation import Activation
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Activate, ActivateBackward, Launch
from swiglu.layout import pack, views
from swiglu.operands import Axes
from swiglu.ops import checks
from swiglu.ops.library import register
from swiglu.ops.operator import Allocator, ByName, Op, present, saved, scatter


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... gate")]
    x_up: Annotated[Tensor | None, Axes("... up")] = None


class Options(NamedTuple):
    """Most of the ops take just these."""

    activation: Activation
    layout: str | None
    backend: str | None


def plan_activate(operands: Activate, o: Options) -> Launch[Activate]:
    options = interface.Options(o.activation, o.layout)
    return backends.require(o.backend, operands.gate, lambda backend: backend.activate(operands, options))


def plan_activate_backward(operands: ActivateBackward, o: Options) -> Launch[ActivateBackward]:
    options = interface.Options(o.activation, o.layout)
    return backends.require(o.backend, operands.gate, lambda backend: backend.activate_backward(operands, options))


@register
class Swiglu(Op[Operands, Options, Tensor]):
    name = "swiglu"
    result = Axes("... width")
    autocasts = gradients_are_gemms = False

    def __init__(self, t: Operands, o: Options) -> None:
        y = self.allocate(t, o)
        self.new_y, self.activate = Allocator(y).new, plan_activate(Activate(t.x, t.x_up, y), o)

    def run(self, t: Operands) -> Tensor:
        y = self.new_y(t.x)
        self.activate(Activate(t.x, t.x_up, y))
        return y

    infer = run

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        backends.check(o.backend)
        if o.layout:
            return checks.operands(cls.schema.fields, t, o.layout)
        # Separate inputs need no axis at all, so any one shape will do.
        up: Any = t.x_up
        checks.tensor("gate", t.x)
        checks.tensor("up", up)
        checks.beside("up", up, "gate", t.x)
        if up.shape != t.x.shape:
            raise ValueError(f"gate has shape {tuple(t.x.shape)} but up has shape {tuple(up.shape)}")

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        # Separate inputs give y the gate's memory order, as torch's own elementwise ops do.
        return t.x.new_empty((*t.x.shape[:-1], t.x.shape[-1] // 2)) if o.layout else torch.empty_like(t.x)

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        return reference.swiglu(*views(t.x, t.x_up, o.layout), activation=o.activation)

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        return {"x": t.x, "x_up": t.x_up}

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        dx, dx_up = through_activation(grads[0], Operands(**saved(ctx)), o, wanted.x, wanted.x_up)
        return {"x": dx, "x_up": dx_up}


def through_activation(dy: Tensor, t: Operands, o: Options, want_x: object, want_up: object) -> list[Tensor | None]:
    """The gradients of the activation's two operands, or None for one that is not wanted."""
    options = BackwardOptions(*o, bool(want_x), bool(want_up))
    return scatter(SwigluBackward.call(BackwardOperands(dy, *t), options), (want_x, want_up))


class BackwardOperands(NamedTuple):
    dy: Annotated[Tensor, Axes("... width")]
    x: Annotated[Tensor, Axes("... gate")]
    x_up: Annotated[Tensor | None, Axes("... up")]


class BackwardOptions(NamedTuple):
    activation: Activation
    layout: str | None
    backend: str | None
    want_x: bool
    want_up: bool


@register
class SwigluBackward(Op[BackwardOperands, BackwardOptions, list[Tensor]]):
    name = "swiglu_backward"

    def __init__(self, t: BackwardOperands, o: BackwardOptions) -> None:
        dx, dx_up = scatter(self.allocate(t, o), (o.want_x, o.want_up))
        self.new_dx, self.new_dx_up = (
            None if gradient is None else Allocator(gradient).new for gradient in (dx, dx_up)
        )
        options = Options(o.activation, o.layout, o.backend)
        self.activate_backward = plan_activate_backward(ActivateBackward(t.dy, t.x, t.x_up, dx, dx_up), options)

    def run(self, t: BackwardOperands) -> list[Tensor]:
        dx, dx_up = self.new_dx(t.x) if self.new_dx else None, self.new_dx_up(t.x) if self.new_dx_up else None
        self.activate_backward(ActivateBackward(t.dy, t.x, t.x_up, dx, dx_up))
        return present(dx, dx_up)

    @staticmethod
    def allocate(t: BackwardOperands, o: BackwardOptions) -> list[Tensor]:
        if t.x_up is None:
            return [t.x.new_empty(t.x.shape)]
        return [torch.empty_like(x) for x, wanted in ((t.x, o.want_x), (t.x_up, o.want_up)) if wanted]

    @classmethod
    def in_torch(cls, t: BackwardOperands, o: BackwardOptions) -> list[Tensor]:
        operands = t.dy, *views(t.x, t.x_up, o.layout), o.activation
        d_gate, d_up = reference.gate_gradient(*operands).to(t.x.dtype), reference.up_gradient(*operands).to(t.x.dtype)
        if o.layout:
            return [pack(d_gate, d_up, o.layout)]
        return present(d_gate if o.want_x else None, d_up if o.want_up else None)
