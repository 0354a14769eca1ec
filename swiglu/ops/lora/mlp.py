"""The dense MLP with adapters. In training it is two autograd nodes, `lora_gate_up` and `down`, or both as one.

Each node also finds the gradients that pass through its u, so the adapter's share of the input's gradient is summed in
dgrad's accumulator. Dropout lies between the input and u, so with it autograd has to follow u itself.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from swiglu.activation import Activation
from swiglu.kernels import backends
from swiglu.lora import padded
from swiglu.operands import Axes, select
from swiglu.ops import down, elementwise, gate_up, gemm
from swiglu.ops.checks import DTYPES
from swiglu.ops.composed import Call
from swiglu.ops.down import Down
from swiglu.ops.gate_up import GateUp
from swiglu.ops.joined import JoinedSteps
from swiglu.ops.library import composite, eager_only
from swiglu.ops.linear import linear
from swiglu.ops.lora import gate_up as lora_gate_up
from swiglu.ops.lora import pack
from swiglu.ops.lora.gate_up import LoraGateUp
from swiglu.ops.operator import ByName, Checked, Op, needs_grad, saved
from swiglu.torch_internals import is_exporting, is_transformed, release_saved_tensors


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden")]
    w: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    w_down: Annotated[Tensor, Axes("out width")]
    b_down: Annotated[Tensor | None, Axes("out")]
    lora_a: Annotated[Tensor | None, Axes("rank hidden", DTYPES)]
    lora_a_up: Annotated[Tensor | None, Axes("up_rank hidden", DTYPES)]
    lora_b: Annotated[Tensor | None, Axes("gate rank", DTYPES)]
    lora_b_up: Annotated[Tensor | None, Axes("up up_rank", DTYPES)]
    lora_a_down: Annotated[Tensor | None, Axes("down_rank width", DTYPES)]
    lora_b_down: Annotated[Tensor | None, Axes("out down_rank", DTYPES)]
    w_scale: Annotated[Tensor | None, Axes("gate blocks")] = None
    w_up_scale: Annotated[Tensor | None, Axes("up blocks")] = None
    w_down_scale: Annotated[Tensor | None, Axes("out down_blocks")] = None


class Options(NamedTuple):
    activation: Activation
    layout: str | None
    backend: str | None
    recompute: bool
    scales: tuple[float, ...]  # These and the dropouts are the gate's, the up's and the down projection's.
    dropouts: tuple[float, ...]


@composite
class LoraMlp(Op[Operands, Options, Tensor]):
    name = "lora_mlp"

    @classmethod
    def apply(cls, t: Operands, o: Options) -> Tensor:
        if not o.recompute and _trains_h_without_dropout(t, o) and (plan := OneNode.plan(t, o)):
            return OneNode.with_autograd(*t, (plan, t, o))[0]
        CheckedLoraMlp.once(t, o)
        # torch.func forbids the hooks that a checkpoint is made of, and an exported program cannot hold one.
        if not (o.recompute and needs_grad(t)) or is_transformed() or is_exporting():
            return _adapted(t, o)
        # Keeping the generator's state takes time, and a compiled checkpoint cannot be told not to.
        keep_state = any(o.dropouts) or torch.compiler.is_compiling()
        return checkpoint(
            lambda *tensors: _adapted(Operands(*tensors), o), *t, use_reentrant=False, preserve_rng_state=keep_state
        )

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        backends.check(o.backend)
        pack.check(cls.schema.fields, t, o.layout)


class CheckedLoraMlp(Checked):
    op = LoraMlp


def _trains_h_without_dropout(t: Operands, o: Options) -> bool:
    """If h needs no gradient, y is all that backward could need, and it is half the size."""
    return not any(o.dropouts) and needs_grad(_before_h(t))


def _before_h(t: Operands) -> tuple[Any, ...]:
    return t.x, t.w, t.w_up, t.b, t.b_up, t.w_scale, t.w_up_scale, t.lora_a, t.lora_a_up, t.lora_b, t.lora_b_up


def _adapted(t: Operands, o: Options) -> Tensor:
    if not _trains_h_without_dropout(t, o):
        return _followed_by_autograd(t, o)
    outputs = LoraGateUp.call(select(lora_gate_up.Operands, t), _first_options(o))
    out = lora_gate_up.named(outputs, t, o)
    if is_transformed():  # vmap loses the mark that an output has no gradient.
        out = out._replace(y=out.y.detach(), u_down=None if out.u_down is None else out.u_down.detach())
    return Down.call(_second_half(t, out), elementwise.Options(*o[:3]))


def _first_options(o: Options) -> lora_gate_up.Options:
    return lora_gate_up.Options(o.activation, o.layout, o.backend, o.scales)


def _second_half(t: Operands, out: lora_gate_up.Outputs) -> down.Operands:
    return down.Operands(
        out.y, out.h, out.h_up, t.w_down, t.b_down, out.u_down, out.factor_a_down, out.factor_b_down, t.w_down_scale
    )


@eager_only
class OneNode(JoinedSteps[Operands, Options]):
    """The two nodes as one. Returns the result in the place of `lora_gate_up`'s y."""

    name, op, saved_by_down = "lora_mlp", LoraMlp, down.SAVED

    @staticmethod
    def steps(t: Operands, o: Options, call: Call) -> list[Tensor]:
        outputs = LoraGateUp.steps(t, _first_options(o), call)
        result = call(Down, _second_half(t, lora_gate_up.named(outputs, t, o)), elementwise.Options(*o[:3]))
        return [result, *outputs[1:]]

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        out = lora_gate_up.named(outputs, t, o)
        return lora_gate_up.saved_for_gradients(t, out, wanted) | OneNode.keep_for_down(_second_half(t, out))

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        if grads[0] is None:
            return dict.fromkeys(Operands._fields)
        kept, want_h = saved(ctx), any(_before_h(wanted))
        release_saved_tensors(ctx)
        wants: Any = False, want_h, want_h, wanted.w_down, wanted.b_down, False, wanted.lora_a_down, wanted.lora_b_down
        d = down.gradients(grads[0], OneNode.take_for_down(kept), elementwise.Options(*o[:3]), down.Operands(*wants))
        return d | lora_gate_up.gradients(d["h"], d["h_up"], d["factor_a"], d["factor_b"], kept, o, wanted)


def _followed_by_autograd(t: Operands, o: Options) -> Tensor:
    """The factors come from a node of their own, and each u from torch's ops."""
    common, (*first_dropouts, down_dropout) = elementwise.Options(o.activation, o.layout, o.backend), o.dropouts
    matrices = pack.Matrices(t.lora_a, t.lora_a_up, t.lora_b, t.lora_b_up, t.lora_a_down, t.lora_b_down)
    f = pack.factors(matrices, pack.Options(o.scales, o.layout is None, t.x.dtype, o.backend))
    u = None if f.a is None else _dropped_u(t, f.a, first_dropouts) if any(first_dropouts) else _u(t.x, f.a)
    first_half = gate_up.Operands(t.x, t.w, t.w_up, t.b, t.b_up, u, f.b, f.b_up, t.w_scale, t.w_up_scale)
    if down_dropout or not needs_grad(first_half):
        y = GateUp.apply(first_half, gate_up.Options(*common))
        u = None if f.a_down is None else F.linear(F.dropout(y, down_dropout), f.a_down)
        return linear(y, t.w_down, t.w_down_scale, t.b_down, u, f.b_down, o.backend)
    y, h, *h_up = GateUp.call(first_half, gate_up.Options(*common, keep=gate_up.PASS_ON))
    y = y.detach()
    u = None if f.a_down is None else F.linear(y, f.a_down.detach())
    second_half = down.Operands(
        y, h, h_up[0] if h_up else None, t.w_down, t.b_down, u, f.a_down, f.b_down, t.w_down_scale
    )
    return Down.call(second_half, common)


def _u(x: Tensor, factor_a: Tensor) -> Tensor:
    """x has the caller's strides, which cuBLAS may be unable to follow."""
    return F.linear(gemm.matrix(x), factor_a).view(*x.shape[:-1], factor_a.shape[0])


def _dropped_u(t: Operands, factor_a: Tensor, dropouts: list[float]) -> Tensor:
    """Gate and up each draw a mask of their own."""
    adapters = [
        (padded(a.shape[0]), p) for a, p in zip((t.lora_a, t.lora_a_up), dropouts, strict=True) if a is not None
    ]
    parts = factor_a.split([rank for rank, _ in adapters])
    return torch.cat([_u(F.dropout(t.x, p), a) for a, (_, p) in zip(parts, adapters, strict=True)], -1)
