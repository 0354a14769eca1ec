"""`swiglu::mlp_recompute`: the whole MLP, saving only its inputs and never holding all of the pre-activations.

Forward works through chunks of tokens. Backward works through chunks of the intermediate width instead: a chunk's rows
of each weight gradient are then one complete GEMM over all tokens, rounded once, and the only sum across chunks is the
input's gradient, which is kept in float32.

Each chunk's rows of the two weights are copied side by side, so that one GEMM adds to that sum and not two. On an H100
the copies cost less than they save: the step is 2 to 5% faster.
"""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swiglu.activation import Activation
from swiglu.kernels import backends, interface
from swiglu.kernels.interface import Activate, Launch
from swiglu.layout import rows, split
from swiglu.operands import Axes, by_name, unpacked
from swiglu.ops import checks, down, elementwise, gate_up, gemm
from swiglu.ops.elementwise import Options
from swiglu.ops.gate_up import GateUp
from swiglu.ops.library import register
from swiglu.ops.operator import ByName, Op, present, saved

# Backward takes this many columns at a time. Thinner chunks would make the GEMMs wait for memory.
MIN_COLUMNS, MAX_COLUMNS = 1024, 2048
# Forward takes as many tokens as make a y of 32 MiB in 16 bits, and likewise no fewer than MIN_TOKENS.
ELEMENTS = 2**24
MIN_TOKENS = 2048
TILE = 256


class Operands(NamedTuple):
    x: Annotated[Tensor, Axes("... hidden")]
    w: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    w_down: Annotated[Tensor, Axes("out width")]
    b_down: Annotated[Tensor | None, Axes("out", summand=True)]


def first_half(t: "Operands | BackwardOperands", x: Tensor) -> gate_up.Operands:
    return gate_up.Operands(x, w=t.w, w_up=t.w_up, b=t.b, b_up=t.b_up)


def _chunks(size: int, most: int) -> list[slice]:
    """Near-equal parts of one side of y, in whole tiles."""
    most -= most % TILE
    count = max(1, -(-size // most))
    step = max(1, -(-size // (count * TILE))) * TILE
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


class Chunking(NamedTuple):
    columns: int
    copy_late: bool  # The weights are copied only once y has been freed, and h takes two GEMMs.


def chunking(tokens: int, hidden: int, width: int, has_bias: bool) -> Chunking:
    """The fastest way for backward to stay within a third of the working memory of an unfused MLP.

    That one's peak holds gate, up, y and dy, less the gradients that are still to come. Ours holds the second half of
    a float32 dx, and a chunk of h, of y and of the two weights. Both are counted in 16-bit elements. At few tokens the
    weights' gradients outweigh either, and no chunk is thin enough, so the fastest of all is taken.
    """
    budget = (4 * tokens * width - 2 * hidden * width - tokens * hidden) // 3 - tokens * hidden
    columns, copy_late = budget // max(3 * tokens + 2 * hidden, 1), False
    if columns < MAX_COLUMNS and not has_bias:  # Writing to one half of h, cuBLAS would round before it adds a bias.
        columns, copy_late = budget // max(2 * tokens + max(tokens, 2 * hidden), 1), True
    return Chunking(min(columns, MAX_COLUMNS), copy_late) if columns >= MIN_COLUMNS else Chunking(MAX_COLUMNS, False)


@register
class Recompute(Op[Operands, Options, Tensor]):
    name = "mlp_recompute"
    result = Axes("... out")

    def __init__(self, t: Operands, o: Options) -> None:
        x, self.options = rows(t.x), o
        chunks = _chunks(len(x), max(MIN_TOKENS, ELEMENTS // max(t.w_down.shape[1], 1)))
        self.chunks = [(tokens, GateUp(first_half(t, x[tokens]), gate_up.Options(*o))) for tokens in chunks]

    def run(self, t: Operands) -> Tensor:
        out, x = self.allocate(t, self.options), rows(t.x)
        for tokens, plan in self.chunks:
            gemm.linear(plan.run(first_half(t, x[tokens]))[0], t.w_down, t.b_down, out=rows(out)[tokens])
        return out

    @classmethod
    def check(cls, t: Operands, o: Options) -> None:
        checks.operands(cls.schema.fields, t, o.layout)
        backends.check(o.backend)

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        return t.x.new_empty((*t.x.shape[:-1], t.w_down.shape[0]))

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        return F.linear(GateUp.in_torch(first_half(t, t.x), gate_up.Options(*o))[0], t.w_down, t.b_down)

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return gemm.flops(t.x, t.w, t.w_up, t.w_down)

    @staticmethod
    def save(t: Operands, o: Options, outputs: Sequence[Tensor], wanted: Operands) -> ByName:
        return {name: getattr(t, name) for name in BackwardOperands._fields[1:]}

    @staticmethod
    def gradient(ctx: Any, o: Options, wanted: Operands, *grads: Any) -> ByName:
        gradients = {"b_down": gemm.bias_gradient(grads[0], wanted.b_down)}
        if names := tuple([name for name in BackwardOperands._fields[1:] if getattr(wanted, name)]):
            others = RecomputeBackward.call(BackwardOperands(grads[0], **saved(ctx)), BackwardOptions(*o, names))
            gradients.update(zip(names, others, strict=True))
        return gradients


class BackwardOperands(NamedTuple):
    d_out: Annotated[Tensor, Axes("... out")]
    x: Annotated[Tensor, Axes("... hidden")]
    w: Annotated[Tensor, Axes("gate hidden")]
    w_up: Annotated[Tensor | None, Axes("up hidden")]
    b: Annotated[Tensor | None, Axes("gate")]
    b_up: Annotated[Tensor | None, Axes("up")]
    w_down: Annotated[Tensor, Axes("out width")]


class BackwardOptions(NamedTuple):
    activation: Activation
    layout: str | None
    backend: str | None
    wanted: tuple[str, ...]  # The op returns the gradients of the operands with these names.

    @property
    def needs_dh(self) -> bool:
        return self.wanted != ("w_down",)


@register
class RecomputeBackward(Op[BackwardOperands, BackwardOptions, list[Tensor]]):
    name = "mlp_recompute_backward"
    outputs_are_per_token = False

    def __init__(self, t: BackwardOperands, o: BackwardOptions) -> None:
        self.options, (tokens, hidden), width = o, rows(t.x).shape, t.w_down.shape[1]
        self.chunks: list[tuple[slice, Launch[Any]]] = []
        d_out, stacked = gemm.matrix(t.d_out.contiguous()), Options(o.activation, "gate_up", o.backend)
        most, self.copy_late = chunking(tokens, hidden, width, has_bias=bool(present(t.b, t.b_up)))
        for columns in _chunks(width, most):
            operands = self._kernel_operands(d_out, t.w_down[:, columns])
            if isinstance(operands, Activate):
                self.chunks.append((columns, elementwise.plan_activate(operands, stacked)))
            else:
                self.chunks.append((columns, down.plan_down_backward(operands, stacked)))
            del operands

    def _kernel_operands(self, d_out: Tensor, w_down: Tensor) -> interface.DownBackward | Activate:
        """A chunk's h, and its y if that is needed. The kernel writes h's gradient over h."""
        h, y_shape = d_out.new_empty((len(d_out), 2 * w_down.shape[1])), (len(d_out), w_down.shape[1])
        if not self.options.needs_dh:
            return Activate(h, None, h.new_empty(y_shape))
        y = h.new_empty(y_shape) if "w_down" in self.options.wanted else None
        return interface.DownBackward(d_out, w_down, gate=h, up=None, d_gate=h, d_up=None, y=y)

    def run(self, t: BackwardOperands) -> list[Tensor]:
        o, x, d_out, dx = self.options, gemm.matrix(t.x), gemm.matrix(t.d_out.contiguous()), None
        gradients = {name: _new_like(getattr(t, name)) for name in o.wanted if name != "x"}
        views, d = unpacked(t, o.layout), unpacked(by_name(BackwardOperands, gradients.get), o.layout)
        for columns, activation in self.chunks:
            weights = [w[columns] for w in present(views.w, views.w_up)]
            operands = self._kernel_operands(d_out, t.w_down[:, columns])
            halves = split(h := operands.gate, "gate_up")
            if self.copy_late:
                for half, w in zip(halves, weights, strict=True):
                    gemm.linear(x, w, None, out=half)
            else:
                weights = [torch.cat(weights)]
                gemm.linear(x, weights[0], _stacked(views.b, views.b_up, columns), out=h)
            activation(operands)
            if "w_down" in gradients and operands.y is not None:
                torch.mm(d_out.T, operands.y, out=d.w_down[:, columns])
            del operands
            for half, dw, db in zip(halves, (d.w, d.w_up), (d.b, d.b_up), strict=True):
                if dw is not None:
                    torch.mm(half.T, x, out=dw[columns])
                if db is not None:
                    torch.sum(half, 0, out=db[columns])
            if "x" in o.wanted:
                dx = gemm.add_dgrad_unrounded(dx, h, torch.cat(weights) if self.copy_late else weights[0])
            del h, halves, half, weights  # They go before the next chunk's are made.
        if dx is not None:
            gradients["x"] = dx.to(x.dtype).view(t.x.shape)
        return [gradients[name] for name in o.wanted]

    @staticmethod
    def allocate(t: BackwardOperands, o: BackwardOptions) -> list[Tensor]:
        return [_new_like(getattr(t, name)) for name in o.wanted]

    @classmethod
    def in_torch(cls, t: BackwardOperands, o: BackwardOptions) -> list[Tensor]:
        first = first_half(t, t.x)
        operands = down.BackwardOperands(t.d_out, *gate_up.pre_activations(first), t.w_down)
        *dh, y = down.DownBackward.in_torch(operands, down.BackwardOptions(o.activation, o.layout, None, want_y=True))
        wanted = by_name(gate_up.Operands, lambda name: name in o.wanted)
        gradients = gate_up.linear_gradients(dh[0], None if o.layout else dh[1], first, wanted, None)
        gradients["w_down"] = gemm.wgrad(t.d_out, y, "w_down" in o.wanted)
        return present(*[gradients[name] for name in o.wanted])

    @staticmethod
    def flops(t: BackwardOperands, o: BackwardOptions) -> int:
        again, dy = gemm.flops(t.x, t.w, t.w_up), gemm.flops(t.x, t.w_down) * o.needs_dh
        wgrads = gemm.flops(t.x, *[getattr(t, name) for name in ("w", "w_up", "w_down") if name in o.wanted])
        return again + dy + wgrads + again * ("x" in o.wanted)


def _new_like(t: Tensor) -> Tensor:
    return t.new_empty(t.shape)


def _stacked(b_gate: Tensor | None, b_up: Tensor | None, columns: slice) -> Tensor | None:
    if not (given := present(b_gate, b_up)):
        return None
    return torch.cat([torch.zeros_like(given[0][columns]) if b is None else b[columns] for b in (b_gate, b_up)])
