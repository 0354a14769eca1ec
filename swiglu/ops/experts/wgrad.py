"""`swiglu::experts_wgrad` and `swiglu::experts_bias_gradient`: sums over each group, for either projection."""

from typing import Annotated, NamedTuple

from torch import Tensor

from swiglu.kernels import grouped
from swiglu.kernels.grouped import Routing
from swiglu.operands import Axes
from swiglu.ops.experts import masked, steps
from swiglu.ops.library import register
from swiglu.ops.operator import Allocator, Op


def is_transposed(w: Tensor) -> bool:
    """Whether this stack of matrices lies in memory as the `mT` of a contiguous one does."""
    return bool(w.stride(1) < w.stride(2))


class Operands(NamedTuple):
    by_row: Annotated[Tensor, Axes("rows m")]
    by_token: Annotated[Tensor, Axes("... n")]
    routing: Annotated[Tensor, Axes("routing", steps.ROUTING_DTYPES)]


class Options(NamedTuple):
    experts: int
    backend: str | None
    transposed: bool


@register
class Wgrad(Op[Operands, Options, Tensor]):
    """Returns Σ by_rowᵀ · by_token for each group, contiguous: [experts, m, n], or [experts, n, m] if transposed."""

    name = "experts_wgrad"
    outputs_are_per_token = False

    def __init__(self, t: Operands, o: Options) -> None:
        out = self.allocate(t, o)
        self.options, self.new_out = o, Allocator(out).new
        operands = self._kernel_operands(t, out)
        self.gemm = steps.require(o.backend, operands, lambda backend: backend.grouped_wgrad(operands))

    def run(self, t: Operands) -> Tensor:
        out = self.new_out(t.by_row)
        self.gemm(self._kernel_operands(t, out))
        return out

    def _kernel_operands(self, t: Operands, out: Tensor) -> grouped.GroupedWgrad:
        r, out = Routing.of(t.routing, len(t.by_row), self.options.experts), out.mT if self.options.transposed else out
        return grouped.GroupedWgrad(t.by_row.contiguous(), steps.token_rows(t.by_token), out, r.offsets, r.tokens)

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        m, n = t.by_row.shape[1], t.by_token.shape[-1]
        return t.by_row.new_empty((o.experts, n, m) if o.transposed else (o.experts, m, n))

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        groups = masked.Groups(t.routing, t.by_row.shape[0], o.experts)
        by_row, by_token = groups.own(t.by_row), groups.own(groups.gather(t.by_token))
        return by_token.transpose(1, 2) @ by_row if o.transposed else by_row.transpose(1, 2) @ by_token

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return 2 * t.by_row.numel() * t.by_token.shape[-1]


class BiasOperands(NamedTuple):
    d: Annotated[Tensor, Axes("... n")]  # It has a row for each token if weights are given, and else for each slot.
    weights: Annotated[Tensor | None, Axes("... k")]
    routing: Annotated[Tensor, Axes("routing", steps.ROUTING_DTYPES)]

    @property
    def slots(self) -> int:
        return self.d.shape[0] if self.weights is None else self.weights.numel()


class BiasOptions(NamedTuple):
    experts: int
    backend: str | None


@register
class BiasGradient(Op[BiasOperands, BiasOptions, Tensor]):
    name = "experts_bias_gradient"
    outputs_are_per_token = False

    def __init__(self, t: BiasOperands, o: BiasOptions) -> None:
        self.experts, self.new_out = o.experts, Allocator(self.allocate(t, o)).new
        operands = self._kernel_operands(t)
        self.sum = steps.require(o.backend, operands, lambda backend: backend.bias_gradient(operands))

    def run(self, t: BiasOperands) -> Tensor:
        self.sum(operands := self._kernel_operands(t))
        return operands.out

    def _kernel_operands(self, t: BiasOperands) -> grouped.BiasGradient:
        r, d = Routing.of(t.routing, t.slots, self.experts), steps.token_rows(t.d)
        return grouped.BiasGradient(d, steps.dense(t.weights), self.new_out(d), r.offsets, r.slots, r.tokens)

    @staticmethod
    def allocate(t: BiasOperands, o: BiasOptions) -> Tensor:
        return t.d.new_empty((o.experts, t.d.shape[-1]))

    @classmethod
    def in_torch(cls, t: BiasOperands, o: BiasOptions) -> Tensor:
        groups = masked.Groups(t.routing, t.slots, o.experts)
        by_row = t.d if t.weights is None else groups.gather(t.d) * groups.routing_weights(t.weights)
        return groups.own(by_row).sum(1).to(t.d.dtype)
