"""The skinny GEMMs of the experts' adapters. `swiglu::experts_project` takes a wide matrix down to the rank."""

from typing import Annotated, NamedTuple

from torch import Tensor

from swiglu.kernels.grouped import Routing
from swiglu.operands import Axes
from swiglu.ops.experts import masked, steps, wgrad
from swiglu.ops.experts.wgrad import Wgrad
from swiglu.ops.library import register
from swiglu.ops.operator import Op


class Operands(NamedTuple):
    wide: Annotated[Tensor, Axes("... n")]
    index: Annotated[Tensor, Axes("... k", steps.INDEX_DTYPES)]  # type: ignore[assignment]
    factor: Annotated[Tensor, Axes("experts rank n")]
    routing: Annotated[Tensor, Axes("routing", steps.ROUTING_DTYPES)]


class Options(NamedTuple):
    backend: str | None
    gathers: bool  # The wide matrix has a row for each token, and not for each slot.


@register
class Project(Op[Operands, Options, Tensor]):
    """Returns wide · factorᵀ for each row. Only the shape of the index is read."""

    name = "experts_project"
    outputs_are_per_token = False

    def __init__(self, t: Operands, o: Options) -> None:
        self.gathers = o.gathers
        self.linear = steps.Linear(*self._arguments(t), o.backend, gathered_rows=t.index.numel() if o.gathers else None)

    def run(self, t: Operands) -> Tensor:
        return self.linear(*self._arguments(t))

    def _arguments(self, t: Operands) -> tuple[Tensor, Tensor, Routing]:
        wide = steps.token_rows(t.wide) if self.gathers else t.wide.contiguous()
        return wide, t.factor, Routing.of(t.routing, t.index.numel(), t.factor.shape[0])

    @staticmethod
    def allocate(t: Operands, o: Options) -> Tensor:
        return t.wide.new_empty((t.index.numel(), t.factor.shape[1]))

    @classmethod
    def in_torch(cls, t: Operands, o: Options) -> Tensor:
        groups = masked.Groups(t.routing, t.index.numel(), t.factor.shape[0])
        return groups.linear(groups.gather(t.wide) if o.gathers else t.wide, t.factor)

    @staticmethod
    def flops(t: Operands, o: Options) -> int:
        return 2 * t.index.numel() * t.factor.shape[1] * t.factor.shape[2]


def project(wide: Tensor, index: Tensor, factor: Tensor, routing: Tensor, backend: str | None, gathers: bool) -> Tensor:
    """u, or its gradient."""
    return Project.call(Operands(wide, index, factor, routing), Options(backend, gathers))


def factor_gradient(
    u: Tensor,
    wide: Tensor,
    routing: Tensor,
    experts: int,
    backend: str | None,
    gathers: bool,
    weights: Tensor | None = None,
) -> Tensor:
    """Σ uᵀ · wide over each group, with each row times its routing weight if those are given."""
    return Wgrad.call(wgrad.Operands(u, wide, routing, weights), wgrad.Options(experts, backend, False, gathers))
