"""Routed experts with adapters: three autograd nodes, `lora_pack`, `lora_experts_gate_up` and `experts_down`, or one.

The MLP's first node packs for itself. The experts' adapters can have larger gradients than h has, so here those are
unpacked only after h's has been freed.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from torch import Tensor

from swiglu.activation import Activation
from swiglu.kernels.lora import MATRICES
from swiglu.operands import Axes, select
from swiglu.ops import elementwise
from swiglu.ops.checks import DTYPES
from swiglu.ops.composed import Call, call_alone
from swiglu.ops.experts import down, gate_up, layer, steps
from swiglu.ops.experts.down import Down
from swiglu.ops.joined import JoinedSteps
from swiglu.ops.library import composite, eager_only
from swiglu.ops.lora import experts_gate_up, pack
from swiglu.ops.lora.experts_gate_up import LoraGateUp, Outputs
from swiglu.ops.operator import ByName, Checked, Op, needs_grad, present, saved, scatter
from swiglu.torch_internals import release_saved_tensors


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden")]
    index: Annotated[Tensor, Axes("... k", steps.INDEX_DTYPES)]  # type: ignore[assignment]
    weights: Annotated[Tensor, Axes("... k", DTYPES)]
    w: Annotated[Tensor, Axes("experts gate hidden")]
    w_down: Annotated[Tensor, Axes("experts out width")]
    b: Annotated[Tensor | None, Axes("experts gate")]
    b_down: Annotated[Tensor | None, Axes("experts out")]
    w_scale: Annotated[Tensor | None, Axes("experts gate blocks")]
    w_down_scale: Annotated[Tensor | None, Axes("experts out down_blocks")]
    lora_a: Annotated[Tensor | None, Axes("experts rank hidden", DTYPES)]
    lora_b: Annotated[Tensor | None, Axes("experts gate rank", DTYPES)]
    lora_a_down: Annotated[Tensor | None, Axes("experts down_rank width", DTYPES)]
    lora_b_down: Annotated[Tensor | None, Axes("experts out down_rank", DTYPES)]


class Options(NamedTuple):
    activation: Activation
    layout: str | None
    backend: str | None
    scales: tuple[float, ...]  # These are as `pack.Options` has them.


@composite
class LoraExperts(Op[Operands, Options, Tensor]):
    name = "lora_experts"

    @classmethod
    def apply(cls, t: Operands, o: Options) -> Tensor:
        if _can_join(t) and (plan := OneNode.plan(t, o)):
            return OneNode.with_autograd(*t, (plan, t, o))[0]
        CheckedLoraExperts.once(t, o)
        f, common = _factors(t, o, call_alone), elementwise.Options(*o[:3])
        first = _first_half(t, f)._replace(weights=t.weights.detach(), factor_a_down=_detached(f.a_down))
        out = experts_gate_up.named(LoraGateUp.call(first, common), first)
        # vmap loses the mark that an output has no gradient.
        out = out._replace(y=out.y.detach(), u_down=_detached(out.u_down), weighted_u=_detached(out.weighted_u))
        return Down.call(_second_half(t, f, out), common)

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        pack.check(cls.schema.fields, t, o.layout)
        layer.Experts.check(select(layer.Operands, t), elementwise.Options(*o[:3]))


class CheckedLoraExperts(Checked):
    op = LoraExperts


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _matrices(t: Operands) -> pack.Matrices:
    return pack.Matrices(t.lora_a, None, t.lora_b, None, t.lora_a_down, t.lora_b_down)


def _factors(t: Operands, o: Options, call: Call) -> pack.Factors:
    return pack.factors(_matrices(t), pack.Options(o.scales, False, t.x.dtype, o.backend), call)


def _first_half(t: Operands, f: pack.Factors) -> experts_gate_up.Operands:
    return experts_gate_up.Operands(t.x, t.index, t.w, t.b, f.a, f.b, t.w_scale, t.weights, f.a_down)


def _second_half(t: Operands, f: pack.Factors, out: Outputs) -> down.Operands:
    adapter = out.u_down, out.weighted_u, f.a_down, f.b_down
    return down.Operands(out.y, out.h, t.index, t.weights, t.w_down, t.b_down, out.routing, *adapter, t.w_down_scale)


def _before_h(t: Operands) -> tuple[Any, ...]:
    return t.x, t.w, t.b, t.w_scale, t.lora_a, t.lora_b


def _can_join(t: Operands) -> bool:
    """Trained stacks get three nodes, since autograd then accumulates and frees w_down's gradient before w's exists."""
    return not needs_grad((t.w, t.w_down)) and needs_grad(_before_h(t))


@eager_only
class OneNode(JoinedSteps[Operands, Options]):
    """The three nodes as one. Returns `Outputs` with the result as y, then the factors."""

    name, op, saved_by_down = "lora_experts", LoraExperts, down.SAVED

    @staticmethod
    def steps(t: Operands, o: Options, call: Call) -> list[Tensor]:
        f, common = _factors(t, o, call), elementwise.Options(*o[:3])
        out = experts_gate_up.named(LoraGateUp.steps(first := _first_half(t, f), common, call), first)
        return present(call(Down, _second_half(t, f, out), common), *out[1:], *f)

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        existing, common = pack.existing(_matrices(t), separate=False), elementwise.Options(*o[:3])
        outputs, factors = outputs[: -sum(existing)], outputs[-sum(existing) :]
        first = _first_half(t, f := pack.Factors(*scatter(factors, existing)))
        kept = LoraGateUp.save(first, common, outputs, _wanted_by_halves(wanted)[0])
        second = _second_half(t, f, experts_gate_up.named(outputs, first))
        return kept | OneNode.keep_for_down(second) | _matrices(t)._asdict()

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        if (d_out := grads[0]) is None:
            return dict.fromkeys(Operands._fields)
        kept, common, (first, second) = saved(ctx), elementwise.Options(*o[:3]), _wanted_by_halves(wanted)
        release_saved_tensors(ctx)
        # Each half takes its tensors out of `kept`, so that they are freed when a node of its own would free them.
        d = down.gradients(d_out, OneNode.take_for_down(kept), common, second)
        dh, *d_down = (d.pop(name, None) for name in ("h", "factor_a", "factor_b"))
        if dh is not None and second.h:
            d |= gate_up.gradients(dh, gate_up.Operands(*map(kept.pop, gate_up.Operands._fields)), common, first)
        del dh
        d_factors = pack.Factors(d.get("factor_a"), d.get("factor_b"), None, *d_down)
        packing = pack.Options(o.scales, False, d_out.dtype, o.backend)
        return d | pack.gradients(pack.Matrices(*map(kept.get, MATRICES)), d_factors, packing)


def _wanted_by_halves(wanted: Any) -> tuple[Any, down.Operands]:
    """What `wanted` would be for each of the layer's two nodes."""
    f = pack.Factors(wanted.lora_a, wanted.lora_b, None, wanted.lora_a_down, wanted.lora_b_down)
    out = Outputs(False, any(_before_h(wanted)), False, False, False, False)
    return _first_half(wanted, f), _second_half(wanted, f, out)
